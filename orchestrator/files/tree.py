"""Access to a folder that a sandbox can write: no link is followed, no special file opened, and all is bounded."""

import errno
import math
import os
import secrets
import stat
import subprocess
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, islice
from pathlib import Path
from typing import BinaryIO

from orchestrator.errors import LimitExceeded, SandboxError
from orchestrator.files.disk import CHUNK, disk_errors, require_room
from orchestrator.files.entry import NEW_FILE, UnlessGone, look, open_file, opened
from orchestrator.files.entry import Entry as Entry
from orchestrator.text import one_line

MAX_DEPTH = 128
MAX_ENTRIES = 2_000_000
MAX_BYTES = 16 << 30
MAX_PATH_BYTES = 256 << 20

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_NO_NAMES = frozenset(("", ".", ".."))


def _give_like(like: os.stat_result | None, name: str, parent: int) -> None:
    """Only root can give a file away, but anybody can give one to a group of theirs."""
    if like and (like.st_uid, like.st_gid) != (os.geteuid(), os.getegid()):
        with suppress(OSError):
            os.chown(name, -1 if os.geteuid() else like.st_uid, like.st_gid, dir_fd=parent, follow_symlinks=False)


def over_limit(depth: int, entries: int, size: int, max_bytes: float, names: int = 0) -> str:
    """The limit that a walk or an archive has passed, or ""."""
    if depth <= MAX_DEPTH and entries <= MAX_ENTRIES and size <= max_bytes and names <= MAX_PATH_BYTES:
        return ""
    for value, limit, unit in (
        (depth, MAX_DEPTH, "levels"),
        (entries, MAX_ENTRIES, "files"),
        (size, max_bytes, "bytes"),
        (names, MAX_PATH_BYTES, "bytes of paths"),
    ):
        if value > limit:
            return f"{limit:,} {unit}"
    return ""


def overlaps(one: Path, other: Path) -> bool:
    one, other = one.resolve(), other.resolve()
    return one.is_relative_to(other) or other.is_relative_to(one)


@dataclass(frozen=True)
class Tree:
    """Read and write files in a directory that a sandbox may have modified, without following symbolic links.

    Attributes:
        root: The directory. A sandbox must not be able to replace this path itself.
        owner: The user id that owns new files, or None to leave the owner unchanged.
        unlock: If true, a walk restores the owner's read permission on what it finds.
    """

    root: Path
    owner: int | None = None
    unlock: bool = False
    _last_folder: dict[str, int] | None = field(default=None, compare=False, repr=False)

    @contextmanager
    def batch(self) -> Iterator["Tree"]:
        """The same tree, for one thread. It is faster for paths in order, since the last folder stays open."""
        last: dict[str, int] = {}
        try:
            yield replace(self, _last_folder=last)
        finally:
            for descriptor in last.values():
                os.close(descriptor)

    def _open_folder(self, path: str, *, create: bool) -> int:
        descriptor = os.open(self.root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for folder in filter(None, path.split("/")):
                if create and not os.access(folder, os.F_OK, dir_fd=descriptor):
                    self._make_folder(folder, descriptor)
                descriptor, above = os.open(folder, _FOLDER, dir_fd=descriptor), descriptor
                os.close(above)
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor

    def _parent(self, path: str, *, create: bool = False) -> AbstractContextManager[tuple[int, str]]:
        if not _NO_NAMES.isdisjoint(path.split("/")) or "\0" in path:
            raise SandboxError(f"{one_line(path)} is not a path inside {self.root}")
        folder, _, name = path.rpartition("/")
        if not create and self._last_folder and folder in self._last_folder:
            return nullcontext((self._last_folder[folder], name))
        return self._opening_parent(path, create)

    @contextmanager
    def _opening_parent(self, path: str, create: bool) -> Iterator[tuple[int, str]]:
        folder, _, name = path.rpartition("/")
        last = {} if self._last_folder is None else self._last_folder
        try:
            if folder not in last:
                if last:
                    os.close(last.popitem()[1])
                last[folder] = self._open_folder(folder, create=create)
            yield last[folder], name
        except OSError as error:
            if create and error.errno in (errno.ELOOP, errno.ENOTDIR, errno.EISDIR):
                raise SandboxError(
                    f"cannot write {one_line(path)} in {self.root}: something else is in the way"
                ) from None
            raise
        finally:
            if last and self._last_folder is None:
                os.close(last[folder])

    def _give(self, name: str, parent: int) -> None:
        if self.owner is not None:
            os.chown(name, self.owner, self.owner, dir_fd=parent, follow_symlinks=False)

    def _make_folder(self, name: str, parent: int) -> None:
        with suppress(FileExistsError):
            os.mkdir(name, dir_fd=parent)
            self._give(name, parent)

    @contextmanager
    def _replacing(self, path: str) -> Iterator[tuple[int, str]]:
        """A fresh name to make something under, which then takes the place of `path` in one step."""
        with self._parent(path, create=True) as (parent, name):
            draft = f".{secrets.token_hex(8)}.tmp"
            try:
                yield parent, draft
                self._give(draft, parent)
                os.rename(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
            except BaseException:
                with suppress(OSError):
                    os.unlink(draft, dir_fd=parent)
                raise

    def stat(self, path: str) -> os.stat_result | None:
        with UnlessGone(), self._parent(path) as (parent, name):
            return os.stat(name, dir_fd=parent, follow_symlinks=False)
        return None

    def entries(self, paths: Iterable[str]) -> Iterator[Entry]:
        """Those of `paths` that exist, as a walk would find them."""
        with self.batch() as tree:
            for path in paths:
                with UnlessGone(), tree._parent(path) as (parent, name):
                    if entry := look(name, path, parent, unlock=self.unlock):
                        yield entry

    def is_folder(self, path: str) -> bool:
        found = self.stat(path)
        return found is not None and stat.S_ISDIR(found.st_mode)

    def exists(self, path: str) -> bool:
        """Check whether a path exists.

        Args:
            path: A path relative to `root`.

        Returns:
            True if there is a file, directory or link at `path`.
        """
        return self.stat(path) is not None

    def open(self, path: str) -> BinaryIO | None:
        """A regular file to read and close, or None if there is no such file. It may grow without end."""
        with UnlessGone(), self._parent(path) as (parent, name):
            return open_file(name, parent)
        return None

    def read(self, path: str, limit: int) -> bytes | None:
        """Read a regular file.

        Args:
            path: A path relative to `root`.
            limit: The maximum size in bytes.

        Returns:
            The content, or None if there is no regular file at `path`.

        Raises:
            LimitExceeded: The file is larger than `limit`.
        """
        if (file := self.open(path)) is None:
            return None
        with file:
            if (size := os.fstat(file.fileno()).st_size) > limit:
                raise LimitExceeded(f"{self.root / one_line(path)} is over the limit of {limit:,} bytes")
            return file.read(size)

    def text(self, path: str, limit: int = 1 << 16) -> str:
        """Read a small regular file as text.

        Args:
            path: A path relative to `root`.
            limit: The maximum size in bytes.

        Returns:
            The text without surrounding whitespace, or "" if there is no regular file at `path`.

        Raises:
            LimitExceeded: The file is larger than `limit`.
        """
        return (self.read(path, limit) or b"").decode(errors="replace").strip()

    def write(self, path: str, data: bytes | Iterable[bytes], mode: int = 0o644) -> None:
        """Create or atomically replace a file.

        Args:
            path: A path relative to `root`.
            data: The content, whole or in chunks.
            mode: The permission bits.
        """
        with (
            self._replacing(path) as (parent, draft),
            opened(draft, NEW_FILE, parent) as descriptor,
        ):
            with open(descriptor, "wb", closefd=False) as file:
                file.writelines([data] if isinstance(data, bytes) else data)
            os.fchmod(descriptor, mode)

    def make_folder(self, path: str) -> None:
        with self._parent(path, create=True) as (parent, name):
            self._make_folder(name, parent)

    def remove(self, path: str) -> None:
        """Remove a file, a link or an empty folder. A folder that holds something stays."""
        with UnlessGone(), self._parent(path) as (parent, name):
            if not stat.S_ISDIR(os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode):
                os.unlink(name, dir_fd=parent)
            else:
                with suppress(OSError):
                    os.rmdir(name, dir_fd=parent)

    def set_aside(self, path: str) -> str:
        """Give a file a new name in its folder, and return that."""
        with self._parent(path) as (parent, name):
            aside = f"{name[:50]}.yours-{secrets.token_hex(4)}"
            os.rename(name, aside, src_dir_fd=parent, dst_dir_fd=parent)
        return aside

    def put(self, entry: Entry, path: str | None = None, *, like: os.stat_result | None = None) -> None:
        """Copy a folder (not its content), link or regular file that a walk has found. Other kinds are left out.

        The copy gets the owner and group of `like`.
        """
        if entry.is_folder:
            with self._parent(path or entry.path, create=True) as (parent, name):
                self._make_folder(name, parent)
                _give_like(like, name, parent)
        elif entry.is_link or entry.is_file:
            if entry.disk_bytes > CHUNK:
                require_room(self.root, entry.disk_bytes)
            with suppress(FileNotFoundError), self._replacing(path or entry.path) as (parent, draft):
                entry.copy(draft, parent)
                _give_like(like, draft, parent)

    def adopt(self, entry: Entry, path: str | None = None) -> None:
        """`put`, with its owner, something that nobody will write to again. Where it can, it makes a hard link."""
        if entry.is_file and entry.stat.st_nlink == 1 and entry.stat.st_mode & 0o6402 == 0o400:
            with self._parent(path or entry.path, create=True) as (parent, name), suppress(OSError):
                os.link(entry.name, name, src_dir_fd=entry.parent, dst_dir_fd=parent, follow_symlinks=False)
                return
        self.put(entry, path, like=entry.stat)

    def walk(
        self,
        under: str = "",
        *,
        skip: Callable[[Entry], bool] = lambda _: False,
        max_bytes: float = MAX_BYTES,
        first: Callable[[str], bool] | None = None,
    ) -> Iterator[Entry]:
        """Everything below a folder, with paths relative to it; a folder comes before its content.

        Names that are `first` come before the others of their folder.
        """
        entries = size = names = 0

        def visit(folder: int, prefix: str, depth: int) -> Iterator[Entry]:
            nonlocal entries, size, names
            with os.scandir(folder) as listing:
                # Past the limit the order no longer matters, and memory does.
                items = sorted(islice(listing, MAX_ENTRIES + 1), key=lambda e: not first(e.name)) if first else ()
                for item in chain(items, listing):
                    entry = look(item.name, prefix + item.name, folder, unlock=self.unlock)
                    if entry is None or skip(entry):
                        continue
                    names += len(entry.path)
                    entries += 1
                    size += entry.stat.st_size if entry.is_file else 0
                    if excess := over_limit(depth, entries, size, max_bytes, names):
                        cause = f"{self.root / under} is over the limit of {excess}"
                        raise LimitExceeded(cause, details={"at": one_line(entry.path)})
                    yield entry
                    if entry.is_folder:
                        yield from enter(entry.name, folder, entry.path + "/", depth + 1)

        def enter(name: str | Path, parent: int | None, prefix: str, depth: int) -> Iterator[Entry]:
            try:
                with opened(name, _FOLDER if parent is not None else os.O_RDONLY, parent) as folder:
                    yield from visit(folder, prefix, depth)
            except OSError as error:
                # Passing over a folder in silence would make its files look deleted.
                if error.errno != errno.ENOENT or not prefix:
                    where = self.root / under / one_line(prefix)
                    raise SandboxError(f"cannot read the folder {where}: {error.strerror}") from None

        if under:
            with self._parent(under) as (parent, name):
                look(name, under, parent, unlock=self.unlock)
                yield from enter(name, parent, "", 1)
        else:
            yield from enter(self.root, None, "", 1)

    def copy_to(self, other: "Tree", under: str = "", *, skip: Callable[[Entry], bool] = lambda _: False) -> None:
        other.root.mkdir(parents=True, exist_ok=True)
        with disk_errors(f"copy files to {other.root}"):
            other.put_all(self.walk(under, skip=skip))

    def put_all(self, entries: Iterable[Entry]) -> None:
        """`put` each entry of a walk. Nothing may be reading this tree, since a new file is written in place."""
        unchecked = 0
        for _, siblings in groupby(entries, lambda entry: entry.path[: -len(entry.name)]):
            with ExitStack() as stack:
                parent = None
                for entry in siblings:
                    if (unchecked := unchecked + entry.disk_bytes) > CHUNK:
                        require_room(self.root, unchecked)
                        unchecked = 0
                    if parent is None:
                        parent, _ = stack.enter_context(self._parent(entry.path, create=True))
                    if entry.is_folder:
                        self._make_folder(entry.name, parent)
                    elif entry.is_link or entry.is_file:
                        try:
                            entry.copy(entry.name, parent)
                            self._give(entry.name, parent)
                        except FileExistsError:
                            self.put(entry)
                        except FileNotFoundError:
                            continue

    def hand_over(self, skip: Callable[[Entry], bool] = lambda _: False) -> None:
        """Give everything to `owner`. A file with a second name may have it outside the tree, and is left alone."""
        if self.owner is None:
            return
        os.chown(self.root, self.owner, self.owner)
        for entry in self.walk(skip=skip, max_bytes=math.inf):
            if entry.stat.st_uid != self.owner and (entry.is_folder or entry.stat.st_nlink == 1):
                self._give(entry.name, entry.parent)


def remove_tree(path: Path) -> None:
    """Remove a folder however deep it is and whatever its modes are; `shutil.rmtree` manages neither."""
    for command in ("rm", "-rf"), ("chmod", "-R", "u+rwX"), ("rm", "-rf"):
        if not os.path.lexists(path):
            return
        result = subprocess.run([*command, path.absolute()], capture_output=True, text=True, errors="replace")
    if os.path.lexists(path):
        raise SandboxError(f"cannot remove {path}: {one_line(result.stderr)}")
