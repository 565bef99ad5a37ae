"""Digests of what a folder holds. Run folders store them, so their form must never change."""

import hashlib
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from orchestrator.errors import InputError
from orchestrator.files.tree import Entry, Tree
from orchestrator.text import one_line


def file_sha256(file: BinaryIO | None, path: object) -> str:
    if file is None:
        raise InputError(f"cannot read {one_line(str(path))}")
    digest = hashlib.sha256()
    with file:
        # hashlib.file_digest clears a 256 KiB buffer for each file, which outweighs hashing a small one.
        while chunk := file.read(1 << 16):
            digest.update(chunk)
    return digest.hexdigest()


def _file(mode: int, sha256: str) -> str:
    return f"{'program' if mode & stat.S_IXUSR else 'file'} {sha256}"


def listing(root: Path, skip: Callable[[Entry], bool] = lambda _: False, *, modes: bool = False) -> dict[str, str]:
    """By path: `file SHA256`, `program SHA256`, `link TARGET`, `folder` or `special`; with `modes`, after its mode."""
    found = {}
    for entry in Tree(root).walk(skip=skip):
        what = f"link {entry.target}" if entry.is_link else "folder" if entry.is_folder else "special"
        if entry.is_file:
            what = _file(entry.stat.st_mode, file_sha256(entry.open(), root / entry.path))
        found[entry.path] = f"{entry.stat.st_mode} {what}" if modes else what
    return found


def digest(root: Path, skip: Callable[[Entry], bool] = lambda _: False, *, modes: bool = False) -> str:
    """Of the names, bytes, links and executable bits at or under `root`. Where `root` lies does not count."""
    if root.is_file():
        rows = {"": _file(root.stat().st_mode, file_sha256(root.open("rb"), root))}
    elif root.is_dir():
        rows = {"": "folder"} | {f"/{path}": what for path, what in listing(root, skip, modes=modes).items()}
    else:
        raise InputError(f"{one_line(str(root))} is neither a file nor a folder")
    # A folder comes before its content, which is in reverse order of names.
    order = sorted(rows, key=lambda path: [*((0, part) for part in path.split("/")), (1, "")], reverse=True)
    return hashlib.sha256(os.fsencode("".join(f"{path}\0{rows[path]}\0" for path in order))).hexdigest()
