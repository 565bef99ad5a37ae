"""The files and folders that a task names. Digests, frozen copies and a cluster's transfers all start from here."""

from collections.abc import Callable
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.batch.tasks.task import Task


class Copied(Enum):
    """How a copy is made. The smallest kind comes first."""

    THROUGH_LINKS = auto()  # with what its links lead to in their place
    AS_IT_IS = auto()  # with its links, its modes and any `.git`
    WITH_HISTORY = auto()  # also with the git history that it borrows from elsewhere


class TaskPath(NamedTuple):
    path: Path
    copied: Copied


PATH_FIELDS = {
    "workspace": Copied.WITH_HISTORY,
    "check_files": Copied.THROUGH_LINKS,
    "attachments": Copied.THROUGH_LINKS,
    "image": Copied.AS_IT_IS,
    "folder": Copied.AS_IT_IS,
}


def paths_of(task: Task, *fields: str) -> list[TaskPath]:
    """Those in `fields`, or else all."""
    found = []
    for name in fields or PATH_FIELDS:
        paths = value if isinstance(value := getattr(task, name), tuple) else (value,)
        found += [TaskPath(path, PATH_FIELDS[name]) for path in paths if isinstance(path, Path)]
    return found


def moved(task: Task, to: Callable[[TaskPath], Path], *fields: str) -> dict[str, Any]:
    """The changes to the task that put other paths in `fields`, or else in all."""
    changes: dict[str, Any] = {}
    for name in fields or PATH_FIELDS:
        if paths := tuple(map(to, paths_of(task, name))):
            changes[name] = paths if isinstance(getattr(task, name), tuple) else paths[0]
    return changes
