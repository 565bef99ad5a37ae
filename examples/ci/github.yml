# For .github/workflows/ of an Ouroboros repository. It needs two variables: ORCHESTRATOR_PACKAGE, the wheel or Git URL
# to install, and BENCHMARK_REPOSITORY, which holds tasks.jsonl and settings.json. If that repository is private, it
# also needs the secret BENCHMARK_TOKEN, a token that can read it.
name: Benchmark

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  benchmark:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          # The tasks are checked out apart, so that no check file goes into the server's image.
          path: ouroboros
          persist-credentials: false
      - uses: actions/checkout@v4
        with:
          repository: ${{ vars.BENCHMARK_REPOSITORY }}
          # The job's own token reads no other private repository.
          token: ${{ secrets.BENCHMARK_TOKEN || github.token }}
          path: bench
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        run: pip install "$PACKAGE"
        env:
          PACKAGE: ${{ vars.ORCHESTRATOR_PACKAGE }}

      - uses: actions/cache/restore@v4
        id: images
        with:
          path: images.tar
          key: orchestrator-${{ runner.arch }}-${{ hashFiles('ouroboros/requirements*') }}
      - name: Load or build the images
        run: |
          orchestrator image load images.tar --if-exists
          test -f images.tar || orchestrator image save images.tar --repo ouroboros
      - uses: actions/cache/save@v4
        if: steps.images.outputs.cache-hit != 'true'
        with:
          path: images.tar
          key: ${{ steps.images.outputs.cache-primary-key }}

      # Spends nothing, and fails by name if this commit has changed something that orchestrator relies on.
      - name: Try the checkout against the scripted model
        run: orchestrator doctor --repo ouroboros
      - name: Run the tasks
        run: |
          orchestrator run bench/tasks.jsonl --repo ouroboros --settings bench/settings.json --out run --max-cost 20 --min-pass-rate 80%
        env:
          OPENROUTER_API_KEY: ${{ secrets.OPENROUTER_API_KEY }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: run
          path: run
