"""MkDocs hook that publishes each repository file to which a page links, such as `../examples/ci/github.yml`.

Those files are outside `docs/`, so the links would otherwise work only when the pages are read in the repository.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

_SOURCE_LINK = re.compile(r"\]\(\.\./((?:examples|tests)/[^)#]+)\)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add a page under `source/` for each linked file. A link to a missing file gets none, and fails validation."""
    project_root = Path(config.docs_dir).parent
    linked_paths = set()
    for page_file in files.documentation_pages():
        linked_paths.update(_SOURCE_LINK.findall(page_file.content_string))
    for linked_path in sorted(linked_paths):
        source = project_root / linked_path
        if not source.is_file():
            continue
        language = source.suffix.removeprefix(".")
        content = f"# `{linked_path}`\n\n````{language}\n{source.read_text()}````\n"
        page_path = f"source/{linked_path}.md"
        files.append(File.generated(config, page_path, content=content, inclusion=InclusionLevel.NOT_IN_NAV))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Point each link to a repository file at its page under `source/`."""
    return _SOURCE_LINK.sub(r"](source/\1.md)", markdown)
