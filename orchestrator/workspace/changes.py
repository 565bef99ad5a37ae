"""How a copy differs from what it was, and which of that may come back."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Self

from orchestrator.files.tree import MAX_BYTES, Entry, Tree
from orchestrator.workspace import rules
from orchestrator.workspace.sync import FOLDER, Sync, own_signature


@dataclass
class Changes:
    """Those of the folder `under` in `tree`. The `parent` of these entries is closed: `walk` finds them again."""

    tree: Tree
    under: str
    max_bytes: float = MAX_BYTES
    changed: dict[str, Entry] = field(default_factory=dict)
    unsafe: dict[str, Entry] = field(default_factory=dict)
    gone: list[str] = field(default_factory=list)
    # The places that have a `.git`, each ending in a slash; the top is "".
    repositories: list[str] = field(default_factory=list)
    protected: set[str] = field(default_factory=set)

    @classmethod
    def find(cls, tree: Tree, under: str, sync: Sync, max_bytes: float = MAX_BYTES) -> Self:
        changes, now = cls(tree, under, max_bytes), {}

        def is_git(entry: Entry) -> bool:
            if entry.name == ".git":
                changes.repositories.append(entry.path.removesuffix(".git"))
            return rules.is_git_name(entry.name)

        for entry in tree.walk(under, skip=is_git, max_bytes=max_bytes):
            now[entry.path] = found = own_signature(entry)
            if found != sync.copy.get(entry.path):
                changes.changed[entry.path] = entry
        changes.protected = {*sync.protected, *rules.planted_git_paths(sync.callers, now)}
        unsafe = {path for path, entry in changes.changed.items() if not changes.is_safe(entry)}
        unsafe |= rules.links_into({path: e.target for path, e in changes.changed.items() if e.is_link}, unsafe)
        changes.unsafe = {path: changes.changed.pop(path) for path in sorted(unsafe)}
        # If what took the place of a file or folder does not come back, then that stays.
        changes.gone = [
            path
            for path, was in sync.copy.items()
            if (path not in now or (now[path] == FOLDER) != (was == FOLDER))
            and not (rules.is_within(path, unsafe) or rules.is_under(path, changes.protected))
        ]
        return changes

    def is_safe(self, entry: Entry) -> bool:
        plain = rules.link_stays_inside(entry.path, entry.target) if entry.is_link else entry.is_file or entry.is_folder
        return plain and not rules.is_under(entry.path, self.protected)

    def walk(self, paths: Collection[str]) -> Iterator[Entry]:
        """These paths as they are now, which under a running task may differ from what was found."""
        wanted = {each for folder in {path.rpartition("/")[0] for path in paths} for each in rules.upwards(folder)}
        if paths:
            found = self.tree.walk(
                self.under, skip=lambda e: e.path not in paths and e.path not in wanted, max_bytes=self.max_bytes
            )
            yield from (entry for entry in found if entry.path in paths)
