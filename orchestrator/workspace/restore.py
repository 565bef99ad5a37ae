"""Puts kept files into the caller's folder. What that replaces is kept in its turn."""

import math
import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from orchestrator.errors import InputError
from orchestrator.files.disk import disk_errors
from orchestrator.files.tree import Tree, overlaps
from orchestrator.text import one_line
from orchestrator.workspace.apply import apply
from orchestrator.workspace.changes import Changes
from orchestrator.workspace.kept import FILES, Kept
from orchestrator.workspace.repository import git_paths
from orchestrator.workspace.rules import folded, is_git_name, is_within, upwards
from orchestrator.workspace.sync import Sync, signature


def kept_paths(kept: Kept) -> list[str]:
    if not (kept.path / FILES).is_dir():
        return []
    return sorted(entry.path for entry in Tree(kept.path).walk(FILES, max_bytes=math.inf) if not entry.is_folder)


def restore(kept: Kept, paths: Sequence[str] = (), to: Path | None = None) -> dict[str, list[str]]:
    """Restore all of its files, or those under `paths`. Returns the paths `written`, `deleted` and `refused`."""
    if not (kept.pending or (kept.path / FILES).is_dir()):
        return {"written": [], "deleted": [], "refused": []}
    origin = Tree(_destination(kept, to))
    replaced = Kept.new(kept.home, str(origin.root), kept.sandbox)
    with disk_errors("restore files"):
        changes, sync = _of_the_task(kept, origin) if kept.pending else _of_the_caller(kept, origin)
        if paths:
            _select(changes, {str(PurePosixPath(path)).removeprefix(f"{kept.origin}/") for path in paths})
        written, deleted = [path for path, e in changes.changed.items() if not e.is_folder], list(changes.gone)
        try:
            refused = apply(changes, sync, origin, replaced, callers_own=not kept.pending)
        finally:
            replaced.announce()
    return {
        "written": sorted(set(written) - set(refused)),
        "deleted": sorted(path for path in deleted if not origin.exists(path)),
        "refused": sorted([*refused, *changes.unsafe]),
    }


def _destination(kept: Kept, to: Path | None) -> Path:
    if to is None:
        if not (kept.origin and os.path.isdir(kept.origin)):
            raise InputError(f"the folder that {kept.id} came from is not there", hint="name a folder with --to")
        return Path(kept.origin)
    to = Path(os.path.realpath(to))
    try:
        to.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot restore to {to}: {error.strerror}") from None
    if overlaps(to, kept.path):
        raise InputError(f"{to} overlaps {kept.path}, where the files are kept", hint="name another folder")
    return to


def _of_the_task(kept: Kept, origin: Tree) -> tuple[Changes, Sync]:
    sync = Sync(**kept.pending or {})
    sync.protected += [folded(path) for paths in git_paths(origin.root) for path in paths]
    return Changes.find(Tree(kept.path), FILES, sync, math.inf), sync


def _of_the_caller(kept: Kept, origin: Tree) -> tuple[Changes, Sync]:
    """Their files take their places again, whatever stands there now."""
    changes = Changes(Tree(kept.path), FILES, math.inf)
    changes.changed = {entry.path: entry for entry in changes.tree.walk(FILES, max_bytes=math.inf)}
    for old in origin.entries(changes.changed):
        if old.is_folder != changes.changed[old.path].is_folder:
            inside = origin.walk(old.path, skip=lambda entry: is_git_name(entry.name)) if old.is_folder else ()
            changes.gone += [old.path, *(f"{old.path}/{entry.path}" for entry in inside)]
    now = {old.path: signature(old.stat) for old in origin.entries([*changes.changed, *changes.gone])}
    return changes, Sync(str(origin.root), callers=now)


def _select(changes: Changes, paths: set[str]) -> None:
    if "." in paths:
        return
    if unknown := paths - {*changes.changed, *changes.gone}:
        raise InputError(f"nothing is kept at {one_line(min(unknown))}", hint="--show lists the paths")
    above = {folder for path in paths for folder in upwards(path)}
    changes.changed = {path: e for path, e in changes.changed.items() if path in above or is_within(path, paths)}
    changes.gone = [
        path for path in changes.gone if is_within(path, paths) or (path in above and path in changes.changed)
    ]
