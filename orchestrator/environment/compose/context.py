"""The state shared by the steps that read one Compose file."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.environment.compose.values import shown


@dataclass(frozen=True)
class ComposeContext:
    """Paths in the file are relative to `directory`, and must resolve to a path under `root`."""

    directory: Path
    root: Path
    variables: Mapping[str, str]
    errors: list[str] = field(default_factory=list)

    @contextmanager
    def collect_errors(self, location: str) -> Iterator[None]:
        """Catch a ValueError from the block, and append it to `errors` with the prefix `location`."""
        try:
            yield
        except ValueError as error:
            self.errors.append(f"{location}: {error}")

    def find_path(self, path: str | Path) -> Path | None:
        """Resolve `path` and its symbolic links. Return None if the result is outside `root`."""
        resolved = Path(os.path.realpath(self.directory / path))
        return resolved if resolved.is_relative_to(self.root) and not str(path).startswith("~") else None

    def resolve_path(self, path: str | Path) -> Path:
        """Resolve `path` and its symbolic links. Raise ValueError if the result is outside `root`."""
        if resolved := self.find_path(path):
            return resolved
        raise ValueError(f"{shown(path)} is outside the task's directory")
