"""The host folder that a sandbox keeps its state in: who may use it, and which code it belongs to."""

import hashlib
import json
import os
import re
import stat
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Protocol

from orchestrator.engine.connection import connect
from orchestrator.engine.containers import Container, Listed, list_containers
from orchestrator.engine.folder import DATA_LABEL, HOME_LABEL, NAME_LABEL
from orchestrator.errors import DataRootError, SandboxError
from orchestrator.files import alias, subfolder
from orchestrator.files.locks import LockedFolder
from orchestrator.files.tree import Tree, overlaps
from orchestrator.files.untrusted_json import parse_json
from orchestrator.image.build import Image
from orchestrator.sandbox.record import Record
from orchestrator.text import one_line
from orchestrator.waiting import poll

FORMAT = 1
OURS = ".orchestrator"
GIT = f"{OURS}/git"
# Names the sandbox that uses the data root now. The launcher reads it back through the mount.
OWNER = f"{OURS}/owner"
_ORIGIN = f"{OURS}/origin.json"
# Below this, a ref for each commit that the repo was taken back from.
DROPPED = "refs/orchestrator/dropped"
_UNSAVED = "refs/orchestrator/unsaved"
_COMMIT = "[0-9a-f]{40}"
_PREDECESSOR_SECONDS = 20


class Readable(Protocol):
    """A data root to look into: a `Tree`, or one that only its container has."""

    def stat(self, path: str) -> os.stat_result | None: ...
    def open(self, path: str) -> BinaryIO | None: ...
    def text(self, path: str, limit: int = ...) -> str: ...


def refuse_overlap(root: Path, others: Mapping[str, Path]) -> None:
    for what, other in others.items():
        if overlaps(root, other):
            raise DataRootError(f"the data root {root} overlaps {what}, {other}", hint="choose a folder of its own")


def label(root: Path) -> str:
    """The same for one folder, under whatever path a controller's container has it."""
    root = alias.own_name(root)
    return hashlib.sha256(bytes(connect().on_host(root) or root)).hexdigest()


def users(root: Path) -> list[Listed]:
    """The containers that have this data root mounted."""
    return list_containers(connect(), f"{DATA_LABEL}={label(root)}")


@contextmanager
def taken(root: Path) -> Iterator[None]:
    """Have a caller's data root to oneself, once every container that used it has ended."""
    try:
        alias.finish_renaming(root)
        root.mkdir(parents=True, exist_ok=True)
        folder = LockedFolder.take(root)
    except OSError as error:
        raise DataRootError(f"cannot use {root} as a data root: {error.strerror}") from None
    if folder is None:
        raise DataRootError(f"the data root {root} is in use by another sandbox", hint="`orchestrator ls`")
    try:
        _await_predecessor(root)
        with _moving(root):
            subfolder.empty_subfolders(root)
        yield
    finally:
        folder.release()


def place_to_mount(root: Path, sandbox: str, staying: Collection[str]) -> Path:
    """Move a taken data root's content to where it can be mounted, without the files `staying`, and return that."""
    with _moving(root):
        alias.drop_aliases(root)
        # The host has changed files since an earlier sandbox saw them, or may have swapped the whole folder.
        may_be_stale = connect().caches_folders and Tree(root).exists(OURS)
        if may_be_stale and alias.give_alias(root, fresh := alias.alias_of(root, sandbox)):
            root = fresh
        if not staying:
            return root
        subfolder.fill_subfolder(root, sandbox, staying)
        return subfolder.content_folder(root, sandbox)


def put_back(record: Record) -> None:
    """Undo `place_to_mount` for a sandbox that has ended. Whoever has taken the data root since does so instead."""
    root = record.data_root
    if record.data_folder != root and (folder := LockedFolder.take(root)):
        try:
            with suppress(OSError, SandboxError):
                if record.data_folder != root:
                    subfolder.empty_subfolders(root)
                    alias.drop_aliases(root)
        finally:
            folder.release()


@contextmanager
def _moving(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"cannot move {one_line(str(error.filename))} within the data root {root}: {error.strerror}"
        raise DataRootError(cause, hint="keep the settings file outside the data root") from None


def _await_predecessor(root: Path) -> None:
    """A killed controller frees its lock a moment before its sandbox ends, and one started by `up` holds none."""
    name = ""

    def free() -> bool | None:
        nonlocal name
        for found in users(root):
            if found.status in ("running", "paused", "restarting"):
                name = found.labels[NAME_LABEL]
                record = Record.load(Path(found.labels[HOME_LABEL], name))
                if record and record.expires:
                    return False
                if found.status == "paused":
                    # Paused through the engine, it cannot notice that its controller has died.
                    Container(connect(), found.name).resume()
                return None
        return True

    if not poll(free, _PREDECESSOR_SECONDS):
        raise DataRootError(f"the data root {root} is in use by sandbox {name}", hint=f"orchestrator down {name}")


def bind_to_code(data: Tree, image: Image) -> None:
    """Record which commit the data root grows from. Its own commits borrow that commit's objects."""
    stored = data.read(_ORIGIN, 1 << 16)
    if stored is None:
        data.write(_ORIGIN, json.dumps({"format": FORMAT, "commit": image.commit, "tree": image.tree}).encode())
        return
    origin = parse_json(stored)
    afresh = f"or delete {data.root / OURS} to drop the code that evolved there"
    if not isinstance(origin, dict) or origin.get("format") != FORMAT:
        raise DataRootError(f"{data.root / _ORIGIN} is damaged or from a newer release", hint=f"upgrade, {afresh}")
    if origin.get("commit") != image.commit:
        raise DataRootError(
            f"the data root {data.root} grew from other code than this clone's",
            details={"it grew from": one_line(str(origin.get("commit"))), "the clone is at": image.commit},
            hint=f"use a clone at that commit or another data root, {afresh}",
        )


def make_git_mount_source(data: Tree) -> None:
    """Create `GIT`, which is mounted as the repo's `.git`. The caller holds the lock, so no sandbox can replace it.

    Raises:
        DataRootError: an earlier sandbox has put something else there, such as a symbolic link to a host directory.
    """
    data.make_folder(GIT)
    status = data.stat(GIT)
    if not (status and stat.S_ISDIR(status.st_mode)):
        raise DataRootError(f"{data.root / GIT} is not a directory", hint="delete it to start from the clone's commit")


def _git_text(data: Readable, path: str) -> str:
    """git's files are read and written by hand, since the sandbox writes git's settings."""
    return data.text(f"{GIT}/{path}", 16 << 20)


def commit_at(data: Readable, ref: str) -> str:
    """The commit that `HEAD` or a full name such as `refs/heads/main` stands for, or ""."""
    found = _git_text(data, ref)
    if match := re.fullmatch(r"ref: (refs(?:/[^/.\0][^/\0]{0,250})+)", found):
        ref, found = match[1], _git_text(data, match[1])
    if not found:
        packed = (line.partition(" ") for line in _git_text(data, "packed-refs").splitlines())
        found = next((commit for commit, _, name in packed if name == ref), "")
    return found if re.fullmatch(_COMMIT, found) else ""


def head(data: Readable) -> str:
    """The commit that the sandbox's repo is at, or ""."""
    return commit_at(data, "HEAD")


def list_tips(data: Tree) -> set[str]:
    """Return the commits of `HEAD`, of every branch and of the refs under `DROPPED`."""
    prefixes = ("refs/heads", DROPPED)
    packed = (line.partition(" ") for line in _git_text(data, "packed-refs").splitlines())
    tips = {name: commit for commit, _, name in packed if name.startswith(prefixes)}
    for prefix in prefixes:
        if data.exists(f"{GIT}/{prefix}"):
            loose = [f"{prefix}/{entry.path}" for entry in data.walk(f"{GIT}/{prefix}") if entry.is_file]
            tips |= {name: _git_text(data, name) for name in loose}
    return {commit for commit in (head(data), *tips.values()) if re.fullmatch(_COMMIT, commit)}


def has_changed(data: Tree, image: Image) -> bool:
    """Whether the next start would run other code than the image's."""
    return head(data) not in ("", image.commit) or bool(commit_at(data, _UNSAVED))


def earlier_heads(data: Tree) -> list[str]:
    """The commits that the repo has been at, newest first, less those that it was taken back from."""
    moves = re.findall(rf"^({_COMMIT}) ({_COMMIT}) ", _git_text(data, "logs/HEAD"), re.M)
    origin = parse_json(data.read(_ORIGIN, 1 << 16) or b"")
    first = re.findall(_COMMIT, str(origin.get("commit"))) if isinstance(origin, dict) else []
    visited = dict.fromkeys(commit for move in reversed(moves) for commit in reversed(move) if int(commit, 16))
    return [each for each in visited if each not in first and not commit_at(data, f"{DROPPED}/{each}")] + first


def keep_dropped(data: Tree, commit: str) -> None:
    if commit:
        data.write(f"{GIT}/{DROPPED}/{commit}", f"{commit}\n".encode())


def drop_edits(data: Tree) -> None:
    """Have the next start leave the saved uncommitted edits out. They stay in the repo, under `DROPPED`."""
    keep_dropped(data, commit_at(data, _UNSAVED))
    data.remove(f"{GIT}/{_UNSAVED}")
    if commit_at(data, _UNSAVED):
        lines = _git_text(data, "packed-refs").splitlines()
        data.write(f"{GIT}/packed-refs", "".join(f"{each}\n" for each in lines if not each.endswith(_UNSAVED)).encode())


def check_out(data: Tree, branch: str, commit: str) -> None:
    """Have the next start run `commit`, on `branch`. What the repo is at now stays in it, under `DROPPED`."""
    for left in {head(data), commit_at(data, f"refs/heads/{branch}")} - {commit}:
        keep_dropped(data, left)
    drop_edits(data)
    data.write(f"{GIT}/refs/heads/{branch}", f"{commit}\n".encode())
    data.write(f"{GIT}/HEAD", f"ref: refs/heads/{branch}\n".encode())
