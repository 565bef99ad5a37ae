"""One name in an open folder, where a sandbox may swap it for something else at any moment."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from orchestrator.files.disk import copy_content

# Opening a FIFO blocks, and a name can become one between a look and the opening.
_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENXIO, errno.EACCES, errno.EOPNOTSUPP, errno.ENAMETOOLONG)


class UnlessGone:
    """Ends the block if its file has gone, is out of reach, or has turned into something else."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> bool:
        return isinstance(error, OSError) and error.errno in _NOT_THERE


@contextmanager
def opened(name: str | Path, flags: int, parent: int | None = None) -> Iterator[int]:
    descriptor = os.open(name, flags, 0o600, dir_fd=parent)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def open_file(name: str, parent: int) -> BinaryIO | None:
    with UnlessGone(), opened(name, _FILE, parent) as file:
        if stat.S_ISREG(os.fstat(file).st_mode):
            return open(os.dup(file), "rb")
    return None


@dataclass(frozen=True, slots=True)
class Entry:
    """Something found by `Tree.walk`. `parent` is open only until the walk goes on."""

    path: str
    name: str
    stat: os.stat_result
    parent: int
    # Where a link leads. It is read once, so that what was checked is what gets copied.
    target: str = ""

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.stat.st_mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.stat.st_mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.stat.st_mode)

    @property
    def disk_bytes(self) -> int:
        """What a copy takes, since holes stay holes."""
        return min(self.stat.st_size, self.stat.st_blocks * 512) + 4096

    def open(self) -> BinaryIO | None:
        return open_file(self.name, self.parent) if self.is_file else None

    def copy(self, name: str, parent: int) -> None:
        """Copy a link or a regular file to a name that is free. This runs for every file, so it is kept plain."""
        if self.is_link:
            os.symlink(self.target, name, dir_fd=parent)
            return
        source = os.open(self.name, _FILE, dir_fd=self.parent)
        try:
            if not stat.S_ISREG(os.fstat(source).st_mode):
                raise FileNotFoundError
            target = os.open(name, NEW_FILE, 0o600, dir_fd=parent)
            try:
                copy_content(source, self.stat, target)
            finally:
                os.close(target)
        finally:
            os.close(source)


def look(name: str, path: str, parent: int, *, unlock: bool) -> Entry | None:
    try:
        found = os.stat(name, dir_fd=parent, follow_symlinks=False)
        if stat.S_ISLNK(found.st_mode):
            return Entry(path, name, found, parent, os.readlink(name, dir_fd=parent))
        needed = 0o500 if stat.S_ISDIR(found.st_mode) else 0o400
        if unlock and found.st_mode & needed != needed:
            # Python says so in one of these ways if the name has just become a link.
            with suppress(NotImplementedError, ValueError):
                os.chmod(name, found.st_mode & 0o777 | needed, dir_fd=parent, follow_symlinks=False)
            return look(name, path, parent, unlock=False)
        return Entry(path, name, found, parent)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.EINVAL):
            return None
        raise
