"""What one step has changed in a workspace, exactly: content, holes, modes, times, links and git's own files.

It is two files. `NAME.jsonl` has a `Change` a line, and `NAME.data` the content of the files among them.
"""

import errno
import json
import math
import os
import shutil
import stat
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

from orchestrator.errors import LimitExceeded
from orchestrator.files.disk import CHUNK, disk_errors, require_room
from orchestrator.files.tree import Entry, Tree

MAX_PATH = 2048
# By path, what tells whether it has changed. The workspace itself is "".
Listing = dict[str, tuple[int, ...]]


class Change(NamedTuple):
    """What is now at `path`; nothing, if `mode` is 0. `target` is where a link leads, or a file's first name."""

    path: str
    mode: int = 0
    mtime_ns: int = 0
    size: int = 0
    target: str = ""
    # Where its content begins in the data, and the start and length of each stretch that is not a hole.
    offset: int = 0
    extents: Sequence[Sequence[int]] = ()


def list_files(workspaces: Tree, under: str) -> Listing:
    return {entry.path: _signature(entry.stat) for entry in _walk(workspaces, under)}


@dataclass(frozen=True)
class ChangeLog:
    folder: Path
    name: str

    def record(self, workspaces: Tree, under: str, before: Listing) -> Listing:
        """Write down how a folder that a sandbox can write differs from `before`. Returns how it is now."""
        now: Listing = {}
        first_names: dict[int, Change] = {}
        with disk_errors("keep the agent's work"), self._file("jsonl", "wb") as index, self._file("data", "wb") as data:
            for entry in _walk(workspaces, under):
                found = entry.stat
                now[entry.path] = _signature(found)
                if now[entry.path] == before.get(entry.path):
                    continue
                change = Change(entry.path, found.st_mode, found.st_mtime_ns, found.st_size, entry.target, data.tell())
                if entry.is_file and (first := first_names.get(found.st_ino)):
                    change = first._replace(path=entry.path, target=first.path)
                elif entry.is_file:
                    require_room(self.folder, entry.disk_bytes)
                    change = change._replace(extents=_save_content(entry, data))
                    if found.st_nlink > 1:
                        first_names[found.st_ino] = change
                index.write(json.dumps(change).encode() + b"\n")
            for path in sorted(before.keys() - now.keys() - {""}, reverse=True):
                index.write(json.dumps([path]).encode() + b"\n")
        return now

    def __iter__(self) -> Iterator[Change]:
        """A folder comes before what it holds, and what has gone comes last."""
        if (self.folder / f"{self.name}.jsonl").exists():
            with self._file("jsonl", "rb") as index:
                yield from (Change(*json.loads(line)) for line in index)

    def chunks(self, change: Change) -> Iterator[tuple[int, bytes]]:
        """A file's content, and where in the file each part belongs."""
        with self._file("data", "rb") as data:
            data.seek(change.offset)
            for start, length in change.extents:
                for position in range(start, start + length, CHUNK):
                    yield position, data.read(min(CHUNK, start + length - position))

    def content(self, change: Change) -> bytes:
        """Of a link, or of a file whose `size` the caller has found small enough."""
        if stat.S_ISLNK(change.mode):
            return os.fsencode(change.target)
        content = bytearray(change.size)
        for position, chunk in self.chunks(change):
            content[position : position + len(chunk)] = chunk
        return bytes(content)

    def _file(self, suffix: str, mode: str) -> BinaryIO:
        return (self.folder / f"{self.name}.{suffix}").open(mode)  # type: ignore[return-value]


class Replay:
    """Makes changes again, in a folder that no sandbox is using. Files go to `owner`, if any."""

    def __init__(self, root: Path, owner: int | None) -> None:
        self.tree, self._owner = Tree(root), owner
        self._folder_modes: dict[str, int] = {}

    def apply(self, changes: ChangeLog, without: Collection[str] = ()) -> None:
        made: set[str] = set()
        known_folder = ""
        with disk_errors("restore the agent's work"):
            for change in changes:
                parent, _, name = change.path.rpartition("/")
                if not change.path:
                    # A container cannot start in a folder that it may not enter.
                    self._folder_modes[""] = change.mode | 0o700
                # Nothing is written through a link, whatever the list says.
                elif change.path not in without and (parent == known_folder or self._is_folder(parent)):
                    if name in ("", ".", "..") or change.path.startswith("/"):
                        raise ValueError("a path leads out of the workspace")
                    known_folder = parent
                    self._make(change, changes, made)

    def finish(self) -> None:
        """Give the folders their modes. Only root could write in some of them afterwards."""
        for path, mode in sorted(self._folder_modes.items(), reverse=True):
            if self._is_folder(path):
                (self.tree.root / path).chmod(stat.S_IMODE(mode))

    def _is_folder(self, path: str) -> bool:
        return not path or bool((found := self.tree.stat(path)) and stat.S_ISDIR(found.st_mode))

    def _make(self, change: Change, changes: ChangeLog, made: set[str]) -> None:
        path = self.tree.root / change.path
        if not change.mode:
            self.tree.remove(change.path)
            return
        was_folder = not path.is_symlink() and path.is_dir()
        if not was_folder:
            path.unlink(missing_ok=True)
        if stat.S_ISDIR(change.mode):
            path.mkdir(exist_ok=True)
            self._folder_modes[change.path] = change.mode
            return
        if was_folder:
            shutil.rmtree(path)
        if stat.S_ISLNK(change.mode):
            path.symlink_to(change.target)
        elif change.target in made and (first := self.tree.stat(change.target)) and stat.S_ISREG(first.st_mode):
            path.hardlink_to(self.tree.root / change.target)
        elif stat.S_ISREG(change.mode):
            self._write(path, change, changes)
            self._set_attributes(path, change)
            made.add(change.path)
        elif stat.S_ISFIFO(change.mode):
            os.mkfifo(path)
            self._set_attributes(path, change)

    def _write(self, path: Path, change: Change, changes: ChangeLog) -> None:
        require_room(self.tree.root, sum(length for _, length in change.extents))
        with path.open("xb") as file:
            for position, chunk in changes.chunks(change):
                file.seek(position)
                file.write(chunk)
            try:
                file.truncate(change.size)
            except OSError as error:
                if error.errno not in (errno.EFBIG, errno.EINVAL):
                    raise
                raise LimitExceeded(f"a file of {change.size:,} bytes is more than this disk allows") from None

    def _set_attributes(self, path: Path, change: Change) -> None:
        if self._owner is not None:
            os.chown(path, self._owner, self._owner)
        path.chmod(stat.S_IMODE(change.mode))
        os.utime(path, ns=(change.mtime_ns, change.mtime_ns))


def _signature(found: os.stat_result) -> tuple[int, ...]:
    """With the change time, which a task cannot set back."""
    if stat.S_ISDIR(found.st_mode):
        return (found.st_mode,)
    return found.st_mode, found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino


@contextmanager
def _unlocked(entry: Entry, needed: int) -> Iterator[None]:
    """Let a user who is not root read what a task has locked, and lock it again."""

    def change_mode(mode: int) -> None:
        # Python says in one of these ways that the name has just become a link.
        with suppress(OSError, NotImplementedError, ValueError):
            os.chmod(entry.name, stat.S_IMODE(mode), dir_fd=parent, follow_symlinks=False)

    with ExitStack() as stack:
        if entry.stat.st_mode & needed != needed and os.geteuid():
            stack.callback(os.close, parent := os.dup(entry.parent))
            change_mode(entry.stat.st_mode | needed)
            stack.callback(change_mode, entry.stat.st_mode)
        yield


def _walk(workspaces: Tree, under: str) -> Iterator[Entry]:
    """A folder and all that it holds. There is nothing if it has gone, or has become something else."""

    def is_elsewhere(entry: Entry) -> bool:
        return not (
            entry.path.startswith(f"{under}/") or (entry.is_folder and f"{under}/".startswith(f"{entry.path}/"))
        )

    workspaces.root.chmod(workspaces.root.stat().st_mode | 0o700)
    entered: list[ExitStack] = []
    try:
        for entry in workspaces.walk(skip=is_elsewhere, max_bytes=math.inf):
            while len(entered) > entry.path.count("/"):
                entered.pop().close()
            if entry.is_folder:
                entered.append(ExitStack())
                entered[-1].enter_context(_unlocked(entry, 0o500))
            if len(os.fsencode(entry.path)) > MAX_PATH:
                raise LimitExceeded(f"a path is over the limit of {MAX_PATH:,} bytes")
            if len(entry.path) >= len(under):
                yield replace(entry, path=entry.path[len(under) + 1 :])
    finally:
        for stack in reversed(entered):
            stack.close()


def _save_content(entry: Entry, data: BinaryIO) -> list[tuple[int, int]]:
    with _unlocked(entry, 0o400):
        file = entry.open()
    if file is None:
        return []
    extents, position, size = [], 0, entry.stat.st_size
    with file:
        while position < size and (stretch := _next_data(file.fileno(), position)):
            position = start = stretch[0]
            end = min(stretch[1], size)
            while position < end and (chunk := os.pread(file.fileno(), min(CHUNK, end - position), position)):
                position += data.write(chunk)
            if position == start:
                break
            extents.append((start, position - start))
    return extents


def _next_data(file: int, position: int) -> tuple[int, int] | None:
    """The start and end of the next stretch that is not a hole."""
    try:
        start = os.lseek(file, position, os.SEEK_DATA)
        return start, os.lseek(file, start, os.SEEK_HOLE)
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        return None
