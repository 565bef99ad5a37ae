"""Keeps a folder's content in a subfolder, which can be mounted without some of the folder's files.

    root/settings.json                      stays, and is in no mount
    root/state -> .sandbox-NAME/data/state  a link for each entry, so that the caller's paths still work
    root/.sandbox-NAME/note.json            the names that stay
    root/.sandbox-NAME/data/                what is mounted

Every step is one rename or link, so `empty_subfolders` can undo whatever a kill has interrupted.
"""

import fcntl
import json
import os
import secrets
import stat
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from orchestrator.files.tree import Tree, remove_tree
from orchestrator.files.untrusted_json import parse_json

MAX_LINKS = 10_000
_FORMAT = 1
_PREFIX, _CONTENT, _NOTE = ".sandbox-", "data", "note.json"


def content_folder(root: Path, name: str) -> Path:
    return root / f"{_PREFIX}{name}" / _CONTENT


def inside(root: Path, path: str) -> str:
    """Where `path` of a folder is just now, for a `Tree`, which follows no link."""
    return next((f"{subfolder}/{_CONTENT}/{path}" for subfolder in _subfolders(root)), path)


def fill_subfolder(root: Path, name: str, staying: Collection[str]) -> None:
    """Move all but `staying` to `content_folder`. Nothing may be using `root`."""
    content, names = content_folder(root, name), set(os.listdir(root)) - set(staying)
    content.mkdir(parents=True)
    Tree(content.parent).write(_NOTE, json.dumps({"format": _FORMAT, "staying": list(staying)}).encode())
    try:
        for each in names:
            _move(root / each, content / each)
    except OSError:
        empty_subfolders(root)
        raise
    update_links(root)


def update_links(root: Path) -> None:
    """Link what has appeared in a subfolder, and drop the links to what has gone."""
    for subfolder in _subfolders(root):
        with suppress(OSError), _locked(root, subfolder) as staying, os.scandir(root / subfolder / _CONTENT) as listing:
            names = {entry.name for entry in islice(listing, MAX_LINKS) if not entry.name.startswith(_PREFIX)}
            present = set(os.listdir(root))
            _unlink(root, subfolder, present - names)
            for name in names - present - staying:
                (root / name).symlink_to(f"{subfolder}/{_CONTENT}/{name}")


def empty_subfolders(root: Path) -> None:
    """Give `root` its content back. Nothing may be using it. An entry whose name is taken gets another."""
    for subfolder in _subfolders(root):
        with suppress(FileNotFoundError), _locked(root, subfolder) as staying:
            _unlink(root, subfolder, os.listdir(root))
            content = root / subfolder / _CONTENT
            content.chmod(0o700)
            # What a sandbox wrote under a name that stays must never pass for the caller's file.
            for name in set(os.listdir(content)) - staying:
                is_free = not (os.path.lexists(root / name) or name.startswith(_PREFIX))
                _move(content / name, root / (name if is_free else f"from-sandbox-{secrets.token_hex(4)}-{name[:50]}"))
            remove_tree(root / subfolder)


def _subfolders(root: Path) -> list[str]:
    """A sandbox that had all of `root` mounted can have left links under such names."""
    tree = Tree(root)
    with suppress(FileNotFoundError, NotADirectoryError):
        names = [name for name in os.listdir(root) if name.startswith(_PREFIX)]
        return [name for name in names if tree.is_folder(f"{name}/{_CONTENT}") and tree.exists(f"{name}/{_NOTE}")]
    return []


@contextmanager
def _locked(root: Path, subfolder: str) -> Iterator[set[str]]:
    """Yields the names that stay. Any process that has the sandbox's handle may be updating the links."""
    if (note := Tree(root).open(f"{subfolder}/{_NOTE}")) is None:
        raise FileNotFoundError
    with note:
        fcntl.flock(note, fcntl.LOCK_EX)
        try:
            stored = parse_json(note.read(1 << 20))
            staying = stored.get("staying") if isinstance(stored, dict) else None
            yield set(map(str, staying)) if isinstance(staying, list) else set()
        finally:
            # A child that was forked meanwhile has the descriptor too.
            fcntl.flock(note, fcntl.LOCK_UN)


def _unlink(root: Path, subfolder: str, names: Collection[str]) -> None:
    for name in names:
        if os.path.islink(root / name) and os.readlink(root / name) == f"{subfolder}/{_CONTENT}/{name}":
            os.unlink(root / name)


def _move(source: Path, target: Path) -> None:
    """Only root can move a folder that it may not write to."""
    mode = source.lstat().st_mode
    if read_only := stat.S_ISDIR(mode) and not mode & stat.S_IWUSR:
        source.chmod(mode | stat.S_IWUSR)
    source.rename(target)
    if read_only:
        target.chmod(mode)
