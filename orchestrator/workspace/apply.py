"""Applies changes to the caller's folder, after keeping whatever they would destroy."""

import logging
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

from orchestrator.errors import SandboxError
from orchestrator.files.disk import CHUNK, DiskFull, disk_errors, require_room
from orchestrator.files.tree import Entry, Tree
from orchestrator.text import one_line
from orchestrator.workspace.changes import Changes
from orchestrator.workspace.history import CommittedFiles
from orchestrator.workspace.kept import Kept
from orchestrator.workspace.sync import Sync, own_signature, signature

log = logging.getLogger(__name__)


def apply(changes: Changes, sync: Sync, origin: Tree, kept: Kept, *, callers_own: bool = False) -> list[str]:
    """Bring `origin` and `sync` up to date. Returns the paths that the folder could not take.

    A file that the caller has changed meanwhile is never deleted. If both changed it, the caller's gets a new name.
    With `callers_own`, the changes were never in a sandbox: their links and owners are taken as they are.
    """
    require_room(origin.root, sum(entry.disk_bytes for entry in changes.changed.values()))
    with origin.batch() as origin, changes.tree.batch() as source:
        update = _Update(changes, source, sync, origin, callers_own)
        # A whole first pass, so that a failure to keep something leaves the caller's folder as it was.
        kept.add_files(update.at_risk())
        update.delete()
        return [entry.path for entry in changes.walk(changes.changed) if not update.put(entry)]


@dataclass
class _Update:
    changes: Changes
    source: Tree
    sync: Sync
    origin: Tree
    callers_own: bool
    _equal: set[str] = field(default_factory=set)
    _folders: dict[str, os.stat_result | None] = field(default_factory=dict)

    def at_risk(self) -> Iterator[Entry]:
        """The caller's files that are about to go and that git does not have. Equal files leave the changes."""
        history, changed = CommittedFiles(self.origin.root), self.changes.changed
        # Where the file system ignores case, a renamed file is found under its new name too, and is about to go.
        leaving = set()
        for old in self.origin.entries(dict.fromkeys([*self.changes.gone, *changed])):
            if not (old.is_file or old.is_link):
                continue
            if old.path not in changed:
                leaving.add(old.stat.st_ino)
            if old.stat.st_ino not in leaving and self._is_same(old, changed[old.path]):
                self._equal.add(old.path)
                self.sync.copy[old.path] = own_signature(changed.pop(old.path))
                self.sync.callers[old.path] = signature(old.stat)
            elif not (self.sync.is_edited(old.path, old.stat) or history.has(old)):
                yield old

    def _is_same(self, old: Entry, new: Entry) -> bool:
        if (old.stat.st_mode, old.stat.st_size) != (new.stat.st_mode, new.stat.st_size):
            return False
        if old.is_link:
            return old.target == new.target
        with ExitStack() as stack:
            found = old.open(), self.source.open(f"{self.changes.under}/{new.path}")
            files = [stack.enter_context(file) for file in found if file]
            size = min(CHUNK, old.stat.st_size + 1)
            while len(files) == 2 and (chunk := files[0].read(size)) == files[1].read(size):
                if not chunk:
                    return True
        return False

    def delete(self) -> None:
        for path in sorted(set(self.changes.gone) - self._equal, reverse=True):
            self.sync.copy.pop(path, None)
            if not self.sync.is_edited(path, self.origin.stat(path)):
                self.origin.remove(path)
                if not self.origin.exists(path):
                    self.sync.callers.pop(path, None)

    def put(self, entry: Entry) -> bool:
        """False if the caller's folder cannot take it: for its name, its rights, or a folder that is in the way."""
        found = self.changes.changed[entry.path]
        # A running task has swapped it since it was judged. The next look will find that.
        if (stat.S_IFMT(entry.stat.st_mode), entry.target) != (stat.S_IFMT(found.stat.st_mode), found.target):
            return True
        try:
            with disk_errors("bring a workspace back"):
                old = self.origin.stat(entry.path)
                if self.sync.is_edited(entry.path, old):
                    aside = one_line(self.origin.set_aside(entry.path))
                    log.warning("%s was also changed by the task; yours is now %s", one_line(entry.path), aside)
                self.origin.put(entry, like=self._owner(entry, old))
        except DiskFull:
            raise
        except (SandboxError, OSError):
            return False
        self.sync.copy[entry.path] = own_signature(entry)
        self.sync.callers[entry.path] = signature(self.origin.stat(entry.path))
        return True

    def _owner(self, entry: Entry, old: os.stat_result | None) -> os.stat_result | None:
        """A file stays its owner's. What root adds to somebody's folder is theirs too."""
        if self.callers_own and not entry.is_folder:
            return entry.stat
        if old or os.geteuid():
            return old
        folder = entry.path.rpartition("/")[0]
        if folder not in self._folders:
            self._folders[folder] = self.origin.stat(folder) if folder else self.origin.root.stat()
        return self._folders[folder]
