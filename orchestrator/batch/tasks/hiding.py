"""Keeps checks away from agents, and a run's own files out of the user's folders."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.batch.tasks.paths import paths_of
from orchestrator.batch.tasks.task import Task
from orchestrator.errors import InputError
from orchestrator.files.git import git
from orchestrator.snapshots.snapshot import is_snapshot
from orchestrator.text import one_line


@dataclass(frozen=True)
class Places:
    """A run's own paths. No workspace may overlap those that are `off_limits`, or show a `private` file."""

    run: Path
    clone: Path | None
    clone_has_untracked: bool
    off_limits: Mapping[str, Path]
    private: Sequence[Path | None]


def private_paths(tasks: Iterable[Task], *files: Path | None) -> set[Path]:
    """Every check file and task folder, and each of `files`, both under its own name and where a link leads."""
    # A task's paths already have no link among their folders.
    named = {each.path for task in tasks for each in paths_of(task, "check_files", "folder")}
    named |= {_real(f.parent) / f.name for f in files if f}
    return named | {_real(path) for path in named if os.path.islink(path)}


def hidden_in_workspaces(tasks: Sequence[Task], private: Collection[Path]) -> dict[str, tuple[str, ...]]:
    """By task id, the private paths that lie inside the task's workspace, relative to it."""
    workspaces = {str(task.workspace) for task in tasks if task.workspace}
    inside = defaultdict(list)
    for path in map(str, private):
        for folder in workspaces.intersection(_at_and_above(path)):
            if folder == path:
                raise InputError(f"{one_line(path)} is both a workspace and a check file, so it cannot be hidden")
            inside[folder].append(os.path.relpath(path, folder))
    shared = {folder: tuple(sorted(paths)) for folder, paths in inside.items()}
    return {task.id: shared[str(task.workspace)] for task in tasks if str(task.workspace) in shared}


def refuse_private_attachments(tasks: Sequence[Task], private: Collection[Path], places: Places) -> None:
    secret = {*map(str, private), *(str(_real(path)) for path in (places.run, *places.off_limits.values()))}
    for path in {path for task in tasks for path in task.attachments}:
        if not secret.isdisjoint(_at_and_above(str(_real(path)))):
            raise InputError(
                f"the attachment {one_line(str(path))} is part of a check, or of the run's or a server's own files",
                hint="attach a copy, if the agent is meant to see it",
            )


def refuse_overlaps(tasks: Sequence[Task], places: Places) -> None:
    """Find now what would fail every attempt, or have the run write into a folder that it measures."""
    if places.clone and places.run.is_relative_to(_real(places.clone)):
        raise InputError(f"the run folder {places.run} lies inside the clone", hint="--out outside it")
    folders = {path for task in tasks for path in task.check_files}
    _refuse("the check file", folders, {"the run folder": places.run})
    folders = {each.path for task in tasks for each in paths_of(task, "image", "folder")}
    _refuse("the folder", folders, {"the run folder": places.run, **places.off_limits})
    others = {
        "the run folder": places.run,
        **({"the clone": places.clone} if places.clone else {}),
        **places.off_limits,
    }
    _refuse("the workspace", {task.workspace for task in tasks if task.workspace}, others)


def refuse_checks_in_clone(private: Collection[Path], places: Places) -> None:
    """The agent can read its own repository."""
    if not places.clone:
        return
    clone = _real(places.clone)
    inside = {os.path.relpath(path, clone) for path in map(str, private) if path.startswith(f"{clone}/")}
    if not inside:
        return
    untracked = ("--others", "--exclude-standard") if places.clone_has_untracked else ()
    listing = ("ls-files", "-z", "--cached", *untracked)
    for name in inside if is_snapshot(clone) else os.fsdecode(git(clone, *listing)).split("\0"):
        if not inside.isdisjoint(_at_and_above(name)):
            raise InputError(
                f"{clone / one_line(name)} holds a check, and agents can read the clone",
                hint="keep the task file and check files outside the clone",
            )


def _refuse(noun: str, paths: Collection[Path], others: Mapping[str, Path]) -> None:
    for what, other in others.items():
        theirs = f"{_real(other)}/"
        for path in paths:
            if (ours := f"{str(path).rstrip('/')}/").startswith(theirs) or theirs.startswith(ours):
                raise InputError(f"{noun} {one_line(str(path))} overlaps {what}, {other}", hint="move one of them")


def _at_and_above(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition("/")[0]


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
