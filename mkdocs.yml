site_name: orchestrator
site_description: Throwaway Ouroboros servers in sealed containers, and benchmarks on top of them
# Links end in .html, so the built site also works from a file:// URL.
use_directory_urls: false

theme:
  name: readthedocs
  # highlight.js loads from a CDN, and would remove the links in signatures.
  highlightjs: false
  navigation_depth: 2
extra_css: [site.css]

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Setup:
      - Laptops: laptops.md
      - CI: ci.md
      - Farms: farms.md
      - Configuration: configuration.md
      - Troubleshooting: troubleshooting.md
  - Servers:
      - Running a server: servers.md
      - Workspaces: workspaces.md
      - Server settings: settings.md
      - Model providers: providers.md
      - Pools: pools.md
      - Snapshots: snapshots.md
      - Ouroboros versions: versions.md
      - Reference server: reference-server.md
  - Benchmarks:
      - Running a benchmark: batch.md
      - Task files: task-files.md
      - Checks: checks.md
      - Outcomes: outcomes.md
      - Model calls and cost: model-calls.md
      - Evolving servers: evolve.md
      - Terminal-Bench: terminal-bench.md
      - Public benchmarks: public-benchmarks.md
  - Results:
      - Run directory: run-folder.md
      - Reports: reports.md
      - Viewer: viewer.md
  - Containers:
      - Environments: environments.md
      - Other servers: other-servers.md
      - Images: images.md
      - Network: network.md
      - Limits: limits.md
      - Security: security.md
  - Integrations:
      - asyncio: asyncio.md
      - pytest: pytest.md
      - Harbor: harbor.md
      - Inspect: inspect.md
      - Migrating from Ouroboros' runner: migrating.md
  - Background:
      - Architecture: architecture.md
      - Performance: performance.md
      - The drill: drill.md
      - Glossary: glossary.md
  - API reference:
      - Servers: api/servers.md
      - Environments and images: api/environments.md
      - Options: api/options.md
      - Benchmarks: api/benchmarks.md
      - Reports: api/reports.md
      - Errors and cancellation: api/errors.md
      - Ouroboros helpers: api/ouroboros.md
      - asyncio: api/asyncio.md
      - Scripted model: api/demo.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true

hooks:
  - scripts/manual/source_pages.py

extra:
  # Members of exported classes that only other modules of the package call.
  # They are not public: the API reference omits them, and tests/test_public_api.py does not check them.
  internal_members: &internal_members
    Environment: [folder, gateway, service]
    IsolatedServer: [of]
    LaunchOptions: [alternatives, find_clone]
    ModelUse: [of]
    OptionSet: [alternatives, extract_group, find_similar_name, get_groups, settings_customise_sources, values]
    Overlay: [held, mount, volumes]
    Plan: [narrow, pin_slots]
    Policy: [plan, task_variables]
    Rollback: [append_to]
    Server: [handle]
    ServerProcess: [__init__]
    SnapshotManifest: [load, parse, save]
    State: [note]
    Task: [place_of]
    Tree: [adopt, batch, copy_to, entries, hand_over, is_folder, make_folder, open, put, put_all, remove, set_aside, stat, walk]
    Workspace: [all_in, copy_in, keep_changes]
    Wrapper: [around]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions:
              - scripts/manual/api_extension.py:
                  internal_members: *internal_members
            filters: ["!^_", "!^model_config$"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
