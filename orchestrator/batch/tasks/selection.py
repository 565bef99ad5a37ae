"""Narrows a task file to the tasks that a run takes."""

from collections.abc import Collection, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

from orchestrator.batch.tasks.task import Task
from orchestrator.errors import InputError
from orchestrator.text import one_line


def select(
    tasks: Sequence[Task],
    ids: Collection[str] = (),
    tags: Collection[str] = (),
    limit: int | None = None,
    exclude: Collection[str] = (),
) -> list[Task]:
    """The first `limit` tasks, in file order, that have one of `ids` and one of `tags`. An empty filter takes all.

    `exclude` has the ids, or glob patterns for them, of tasks to leave out before any are counted.
    """
    if limit is not None and limit < 1:
        raise InputError(f"the limit must be at least 1, not {limit}")
    wanted_ids = require_known("id", ids, {task.id for task in tasks})
    wanted_tags = require_known("tag", tags, {tag for task in tasks for tag in task.tags})
    chosen = [
        task
        for task in tasks
        if (not ids or task.id in wanted_ids) and (not tags or not wanted_tags.isdisjoint(task.tags))
    ]
    if ids and tags and not chosen:
        raise InputError("none of the tasks with those ids has one of those tags")
    excluded = _matching(exclude, {task.id for task in tasks})
    if excluded and not (chosen := [task for task in chosen if task.id not in excluded]):
        raise InputError("every task is excluded")
    return chosen[:limit]


def _matching(patterns: Collection[str], ids: set[str]) -> set[str]:
    """An id stands for itself alone, even if it holds a `*` or a `[`."""
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matches = {pattern} if pattern in ids else {id for id in ids if fnmatchcase(id, pattern)}
        found |= matches or require_known("id", [pattern], ids)
    return found


def require_known(noun: str, wanted: Collection[str], present: set[str]) -> set[str]:
    """A misspelt filter would shrink the run without a word, so each name must match."""
    names = {wanted} if isinstance(wanted, str) else set(wanted)
    if missing := sorted(names - present):
        near = get_close_matches(missing[0], present, n=1)
        raise InputError(
            f"no task has the {noun} {one_line(', '.join(map(repr, missing)))}",
            hint=one_line(repr(near[0])) if near else "",
        )
    return names
