"""Locks that end with their process, and the private folders that they protect."""

import fcntl
import math
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from orchestrator.errors import InputError, SandboxError
from orchestrator.files import descriptors
from orchestrator.files.disk import disk_errors
from orchestrator.files.tree import remove_tree
from orchestrator.waiting import poll


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a lock file, after waiting for it for as long as it takes."""
    from filelock import FileLock, Timeout  # slow to import, and short commands take no lock

    lock = FileLock(path)

    def acquired() -> object:
        with suppress(Timeout):
            return lock.acquire(blocking=False)
        return None

    poll(acquired, math.inf)
    try:
        yield
    finally:
        lock.release()


def lock_folder(path: Path) -> int | None:
    """Lock a folder until the descriptor is given to `descriptors.close`, or this process dies. None: it is taken."""
    descriptor = descriptors.keep_from_children(os.open(path, os.O_RDONLY | os.O_DIRECTORY))
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        descriptors.close(descriptor)
        return None
    return descriptor


def private_folder(home: Path, *parts: str) -> Path:
    """A folder under `home` that other users cannot enter."""
    try:
        home.mkdir(parents=True, exist_ok=True)
        (home / parts[0]).mkdir(mode=0o700, exist_ok=True)
        home.joinpath(*parts).mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot use {home} for our state: {error.strerror}", hint="--home DIR") from None
    return home.joinpath(*parts).resolve()


class LockedFolder:
    """A folder that is in use for as long as a process holds its lock. Without one, anybody may remove it."""

    def __init__(self, path: Path, lock: int | None = None) -> None:
        self.path, self._lock = path, lock

    @classmethod
    def take(cls, path: Path) -> Self | None:
        """None if it is in use, or gone."""
        with suppress(FileNotFoundError):
            if (lock := lock_folder(path)) is not None:
                if path.exists():
                    return cls(path, lock)
                descriptors.close(lock)
        return None

    @classmethod
    def create(cls, parent: Path, prefix: str = "") -> Self:
        with disk_errors(f"make a folder in {parent}"):
            # Until it is locked, another process can take it for abandoned and remove it.
            while True:
                with suppress(FileExistsError):
                    (path := parent / f"{prefix}{secrets.token_hex(3)}").mkdir(0o700)
                    if folder := cls.take(path):
                        return folder

    def release(self) -> None:
        if self._lock is not None:
            descriptors.close(self._lock)
            self._lock = None

    def remove(self) -> None:
        try:
            remove_tree(self.path)
        finally:
            self.release()


@contextmanager
def scratch_folder(parent: Path, prefix: str = "") -> Iterator[Path]:
    """A new folder that is removed after the block, or by the next caller if this process is killed."""
    remove_abandoned(parent, prefix)
    folder = LockedFolder.create(parent, prefix)
    try:
        yield folder.path
    finally:
        folder.remove()


def remove_abandoned(parent: Path, prefix: str = "") -> None:
    """Remove the scratch folders of processes that were killed."""
    for abandoned in filter(None, map(LockedFolder.take, parent.glob(f"{prefix}*"))):
        with suppress(SandboxError):
            abandoned.remove()
