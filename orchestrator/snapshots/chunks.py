"""Copies of a folder that store equal content once, also the start of a log that has grown since.

index.gz         JSON lines: the format, then a `IndexRow` for each file, folder and link
chunks/<sha256>  the files' content in pieces of 64 KiB, as hard links to the same pieces in other copies

Each copy has all its own chunks and no others, so it can be moved or removed alone. Any copy may be hostile.
"""

import gzip
import hashlib
import json
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from orchestrator.errors import SandboxError
from orchestrator.files.archive import ARCHIVE_ERRORS
from orchestrator.files.disk import disk_errors, require_room
from orchestrator.files.tree import MAX_BYTES, Entry, Tree, over_limit
from orchestrator.text import one_line

INDEX, CHUNKS = "index.gz", "chunks"
SIZE = 64 << 10
_HEADER = b'{"format": 1}\n'
_MAX_ROW = 32 << 20
_NAME = re.compile(r"[0-9a-f]{64}")
_ZEROS = bytes(SIZE)
# In place of the name of a chunk of zeros, which is not stored.
_HOLE = ""


class IndexRow(NamedTuple):
    """`stamp` is the inode and change time of the original. While they stay the same, so does its content."""

    path: str
    mode: int
    size: int
    mtime_ns: int
    target: str
    chunks: list[str]
    stamp: list[int]


def save(tree: Tree, copy: Path, others: Sequence[Path] = ()) -> None:
    """Store `tree`, which nothing is writing to, in the folder `copy`. It shares chunks with the copies `others`.

    A file that has not changed since the first of those was made is not read.
    """
    before: dict[str, IndexRow] = {}
    with suppress(SandboxError):
        before = {row.path: row for other in others[:1] for row in rows(other)}
    with disk_errors(f"copy files to {copy}"):
        (copy / CHUNKS).mkdir(0o700, parents=True)
        # By the file system's clock, which is coarse: a file as young as this can change again and keep its stamp.
        began = (copy / CHUNKS).stat().st_ctime_ns
        with gzip.open(copy / INDEX, "wb", 1) as index:
            index.write(_HEADER)
            for entry in tree.walk(skip=lambda entry: not (entry.is_file or entry.is_folder or entry.is_link)):
                found, old = entry.stat, before.get(entry.path)
                stamp = [found.st_ino, found.st_ctime_ns] if found.st_ctime_ns < began else []
                if old and stamp and old.stamp == stamp and all(_share(name, copy, others) for name in old.chunks):
                    names = old.chunks
                else:
                    names = list(_store(entry, copy, others)) if entry.is_file else []
                size = found.st_size if entry.is_file else 0
                row = IndexRow(entry.path, found.st_mode, size, found.st_mtime_ns, entry.target, names, stamp)
                index.write(json.dumps(row).encode() + b"\n")


def _store(entry: Entry, copy: Path, others: Sequence[Path]) -> Iterator[str]:
    if (file := entry.open()) is None:
        raise SandboxError(f"cannot read {one_line(entry.path)}")
    with file:
        for offset in range(0, entry.stat.st_size, SIZE):
            content = file.read(min(SIZE, entry.stat.st_size - offset))
            name = _HOLE if content == _ZEROS else hashlib.sha256(content).hexdigest()
            if not _share(name, copy, others):
                require_room(copy, len(content))
                (copy / CHUNKS / name).write_bytes(content)
            yield name


def _share(name: str, copy: Path, others: Iterable[Path]) -> bool:
    """Whether `copy` has this chunk, once it has taken it from any of `others` that does."""
    if name == _HOLE or os.path.lexists(target := f"{copy}/{CHUNKS}/{name}"):
        return True
    for other in others:
        with suppress(FileNotFoundError, NotADirectoryError):
            link_or_copy(f"{other}/{CHUNKS}/{name}", target)
            return True
    return False


def link_or_copy(source: Path | str, target: Path | str) -> None:
    """Not every file system has hard links, and each limits how many a file can have."""
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copyfile(source, target, follow_symlinks=False)


@contextmanager
def _unless_damaged(copy: Path) -> Iterator[None]:
    try:
        with disk_errors(f"read {copy}"):
            yield
    except (*ARCHIVE_ERRORS, TypeError, AttributeError) as error:
        raise SandboxError(f"the copy in {copy} is damaged: {one_line(str(error))}") from None


def rows(copy: Path) -> Iterator[IndexRow]:
    """A folder comes before its content, and nothing lies below a link."""
    folders, size, names = {""}, 0, 0
    with _unless_damaged(copy):
        if (file := Tree(copy).open(INDEX)) is None:
            raise ValueError(f"it has no {INDEX}")
        with file, gzip.open(file) as index:
            if index.readline(len(_HEADER)) != _HEADER:
                raise ValueError("its format is unknown to this release")
            for count, line in enumerate(iter(lambda: index.readline(_MAX_ROW), b""), 1):
                row = IndexRow(*json.loads(line))
                parent, slash, name = row.path.rpartition("/")
                if parent not in folders or name in ("", ".", "..") or (slash and not parent):
                    raise ValueError(f"{row.path} has no place in it")
                is_whole = row.size >= 0 and len(row.chunks) == -(-row.size // SIZE)
                if not (is_whole and all(each == _HOLE or _NAME.fullmatch(each) for each in row.chunks)):
                    raise ValueError(f"{row.path} has wrong chunks")
                size, names = size + row.size, names + len(row.path)
                if excess := over_limit(row.path.count("/"), count, size, MAX_BYTES, names):
                    raise ValueError(f"it is over the limit of {excess}")
                if stat.S_ISDIR(row.mode):
                    folders.add(row.path)
                yield row


def restore(copy: Path, target: Path) -> None:
    """Write the copy's files into the empty folder `target`."""
    stored = Tree(copy)
    target.mkdir(parents=True, exist_ok=True)
    with _unless_damaged(copy), disk_errors(f"copy files to {target}"):
        for row in rows(copy):
            if stat.S_ISDIR(row.mode):
                (target / row.path).mkdir()
            elif stat.S_ISLNK(row.mode):
                (target / row.path).symlink_to(row.target)
            else:
                _restore_file(row, stored, target / row.path)


def _restore_file(row: IndexRow, stored: Tree, path: Path) -> None:
    require_room(path.parent, SIZE * sum(name != _HOLE for name in row.chunks))
    with path.open("xb") as file:
        for number, name in enumerate(row.chunks):
            if name != _HOLE:
                content = stored.read(f"{CHUNKS}/{name}", SIZE) or b""
                if hashlib.sha256(content).hexdigest() != name:
                    raise ValueError(f"a chunk of {row.path} is missing or altered")
                file.seek(number * SIZE)
                file.write(content)
        file.truncate(row.size)
    # No setuid or setgid bit, and nothing that the world may write.
    path.chmod(row.mode & 0o775 | 0o400)
    os.utime(path, ns=(row.mtime_ns, row.mtime_ns))


def names_in(copy: Path) -> set[str]:
    """The paths of a copy's chunks, relative to it."""
    return {f"{CHUNKS}/{name}" for name in os.listdir(copy / CHUNKS)}


def complete(copy: Path, others: Sequence[Path]) -> None:
    """Give a copy that came without some of its chunks those of `others`."""
    if (copy / CHUNKS).is_symlink() or not (copy / CHUNKS).is_dir():
        raise SandboxError(f"the copy in {copy} is damaged: it has no {CHUNKS} folder")
    for row in rows(copy):
        if not all(_share(name, copy, others) for name in row.chunks):
            raise SandboxError(f"a chunk of {one_line(row.path)} was neither sent nor here already")
