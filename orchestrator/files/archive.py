"""Folders as tar streams. Any stream may be hostile, and any folder may have been written by a sandbox."""

import itertools
import os
import shutil
import tarfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO

from orchestrator.files.tree import MAX_BYTES, Entry, over_limit

_MAX_HEADER = 1 << 16
# What reading a damaged or hostile stream, gzipped or not, can raise.
ARCHIVE_ERRORS = (OSError, EOFError, ValueError, OverflowError, RecursionError, tarfile.TarError, zlib.error)


def write(stream: IO[bytes], *walks: Iterable[Entry], public: bool = False) -> None:
    """Write the folders, links and regular files that `walks` find. With `public`, anybody may read them all."""
    with tarfile.open(fileobj=stream, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for entry in itertools.chain(*walks):
            member = tarfile.TarInfo(entry.path)
            member.mode = (0o755 if entry.is_folder else 0o644) if public else entry.stat.st_mode & 0o777
            member.mtime, member.linkname = int(entry.stat.st_mtime), entry.target
            if entry.is_folder or entry.is_link:
                member.type = tarfile.DIRTYPE if entry.is_folder else tarfile.SYMTYPE
                tar.addfile(member)
            elif file := entry.open():
                with file:
                    member.size = entry.stat.st_size
                    tar.addfile(member, file)


class _Bounded:
    """`tarfile` reads a header of any length into memory, so each member may take only what it has declared."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream, self.left = stream, _MAX_HEADER

    def read(self, size: int) -> bytes:
        content = self.stream.read(size)
        self.left -= len(content)
        if self.left < 0:
            raise ValueError("a header is too long")
        return content


Members = Iterator[tuple[tarfile.TarInfo, IO[bytes] | None]]


def members(stream: IO[bytes], limit: int = MAX_BYTES) -> Members:
    """Each member in turn, with its content if it is a file. Raises one of `ARCHIVE_ERRORS`."""
    bounded, size = _Bounded(stream), 0
    tar = tarfile.open(fileobj=bounded, mode="r|")  # type: ignore[call-overload]  # noqa: SIM115
    for count, member in enumerate(iter(tar.next, None), 1):
        tar.members.clear()
        if tar.pax_headers or member.issparse() or member.size < 0:
            raise ValueError("it uses tar features that we never write")
        if excess := over_limit(member.name.count("/"), count, size := size + member.size, limit):
            raise ValueError(f"it is over the limit of {excess}")
        bounded.left = member.size + _MAX_HEADER
        yield member, tar.extractfile(member) if member.isfile() else None
    # gzip checks its sum only at the very end.
    while bounded.read(tarfile.RECORDSIZE):
        pass


def unpack(found: Members, target: Path, folders: Collection[str] = ("",)) -> None:
    """Into `folders` of `target`, which are new. Each thing goes into a folder made here, so no link is followed."""
    made = set(folders)
    for folder in folders:
        (target / folder).mkdir(parents=True)
    for member, content in found:
        (parent, slash, name), path = member.name.rpartition("/"), target / member.name
        if parent not in made or name in ("", ".", "..") or (slash and not parent):
            raise ValueError(f"{member.name} has no place in it")
        if content:
            with path.open("xb") as file:
                shutil.copyfileobj(content, file)
            path.chmod(member.mode & 0o775 | 0o400)
            os.utime(path, (member.mtime, member.mtime))
        elif member.isdir():
            path.mkdir()
            made.add(member.name)
        elif member.issym():
            path.symlink_to(member.linkname)
        else:
            raise ValueError(f"{member.name} is not a file, folder or symbolic link")
