"""Writes that no reader sees half done, and that survive a power cut."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from orchestrator.errors import InputError
from orchestrator.files.disk import disk_errors
from orchestrator.files.tree import Tree


def sync(path: Path) -> None:
    """Flush a file's content, or a folder's names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file to write, which then takes the place of `path`. After a crash that has its old content or all the new."""
    draft = path.with_name(f".{path.name[:200]}.{secrets.token_hex(4)}")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def replace(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


@contextmanager
def writing(path: Path, mode: int = 0o666, hint: str = "") -> Iterator[BinaryIO]:
    """`replacing`, for a file that the caller has named."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with disk_errors(f"write {path}"), replacing(path, mode) as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}", hint=hint) from None


def sync_tree(root: Path) -> None:
    """Flush a folder that nothing else is writing to. A file with a second name was flushed under its first."""
    for entry in Tree(root).walk():
        if entry.is_folder or (entry.is_file and entry.stat.st_nlink == 1):
            sync(root / entry.path)
    sync(root)
    sync(root.parent)
