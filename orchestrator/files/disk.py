"""Keeps what a sandbox has written from filling the host's disk, or from running there."""

import errno
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.errors import LimitExceeded

# What a copy leaves free on its disk, or a tenth of a small disk.
RESERVE = 256 << 20
CHUNK = 1 << 20


class DiskFull(LimitExceeded):
    """A disk of the host cannot take what had to be written."""


@contextmanager
def disk_errors(action: str) -> Iterator[None]:
    """Turn a full or failing disk into an error of ours."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO):
            raise
        raise DiskFull(f"cannot {action}: {error.strerror}", hint="free some space; `orchestrator gc`") from None


def require_room(folder: Path, needed: int) -> None:
    disk = os.statvfs(folder)
    room = disk.f_bavail * disk.f_frsize - min(RESERVE, disk.f_blocks * disk.f_frsize // 10)
    if needed > max(room, 0):
        raise DiskFull(f"the disk of {folder} has no room for {needed:,} more bytes", hint="free some space")


def _extents(file: int, found: os.stat_result) -> Iterator[tuple[int, int]]:
    """The stretches of a file that are not holes, up to the size that it had when it was found."""
    end = 0
    try:
        while (start := os.lseek(file, end, os.SEEK_DATA)) < found.st_size:
            end = max(os.lseek(file, start, os.SEEK_HOLE), start + 1)
            yield start, min(end, found.st_size)
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise


def copy_content(source: int, found: os.stat_result, target: int) -> None:
    position, has_holes = 0, found.st_blocks * 512 < found.st_size
    for position, end in _extents(source, found) if has_holes else [(0, found.st_size)]:
        while position < end and (chunk := os.pread(source, min(end - position, CHUNK), position)):
            position += os.pwrite(target, chunk, position)
    if position < found.st_size:
        os.ftruncate(target, found.st_size)
    # No setuid or setgid bit, and nothing that the world may write.
    os.fchmod(target, found.st_mode & 0o775 | 0o400)
    os.utime(target, ns=(found.st_mtime_ns, found.st_mtime_ns))


def clear_setuid(root: Path) -> None:
    """Clear the setuid and setgid bits of the files in a folder that no sandbox is using, however deep or locked.

    With one of them, a sandbox's program would run as its owner for any user of this machine who can reach it.
    """
    locked = ["-type", "d", "!", "-perm", "-500", "-execdir", "chmod", "u+rx", "{}", ";"]
    armed = ["-type", "f", "(", "-perm", "-4000", "-o", "-perm", "-2000", ")", "-execdir", "chmod", "ug-s", "{}", "+"]
    with suppress(subprocess.TimeoutExpired):
        command = ["find", str(root.resolve()), "-xdev", *locked, "-o", *armed]
        subprocess.run(command, env={"PATH": os.defpath}, capture_output=True, timeout=120)
