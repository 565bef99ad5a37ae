"""Decides which scores `--rescore` and `--redo` withdraw, and refuses those that cannot be made anew."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from orchestrator.batch.attempt import files
from orchestrator.batch.attempt.job import Job
from orchestrator.batch.attempt.work import digest_of_given, digest_of_staged, read_notes
from orchestrator.batch.options import Execution
from orchestrator.batch.records import ATTEMPTS, Attempt, Manifest, Mode, Revision, read_attempts, standing
from orchestrator.batch.schedule import History
from orchestrator.batch.tasks.batch import Batch
from orchestrator.batch.tasks.definitions import definition, read_definitions
from orchestrator.batch.tasks.selection import require_known
from orchestrator.batch.tasks.task import Task
from orchestrator.errors import InputError
from orchestrator.files.locks import private_folder, scratch_folder
from orchestrator.text import one_line

_SHOWN = 20
_GIVEN = ("description", "setup", "timeout", "attachments", "server", "image")


def refuse_bad_redo(execution: Execution, batch: Batch) -> None:
    if filtered := [id for id in execution.redo if id in batch.left_out]:
        raise InputError(
            f"task {one_line(filtered[0])} cannot be redone, since --id, --tag, --exclude or --limit leaves it out",
            hint="filters that take it, or none",
        )
    ids = require_known("id", execution.redo, {*batch.digests, *batch.held_out_digests})
    if execution.mode is Mode.EVOLVE and (learned := ids & batch.digests.keys()):
        raise InputError(
            f"task {one_line(min(learned))} cannot be redone, since its lineage has learned from it",
            hint="--rescore if only its check was wrong, or --out with a new folder",
        )


def withdraw(
    folder: Path, old: Manifest, history: History, batch: Batch, changed: Collection[str], asked: Execution, home: Path
) -> dict[str, Any]:
    """The manifest's fields that say which scores no longer stand. `changed` has the ids with a new digest."""
    scores = defaultdict(list)
    current = standing(read_attempts(folder), old.withdrawn).values()
    for attempt in (*(each for each in current if each.outcome.scored), *history.withdrawn.values()):
        scores[attempt.id].append(attempt)
    redo = set(asked.redo)
    # The same command again, after a kill or an error, must not pay for what it has already redone.
    is_resumed = redo == set(old.redoing) and any(key.id in redo for key in history.awaiting(Revision.REDONE))
    withdrawn = {
        attempt.attempt: Revision.REDONE
        for id in (redo.intersection(changed) if is_resumed else redo)
        for attempt in scores[id]
    }
    kept, refused = _KeptWork(folder, batch, home), {}
    for task in (task for task in (*batch.tasks, *batch.held_out) if task.id in changed and task.id not in redo):
        for attempt in (each for each in scores[task.id] if old.withdrawn.get(each.attempt) is not Revision.REDONE):
            if why := kept.obstacle(task, attempt):
                refused[task.id] = f"task {one_line(task.id, 80)}: {why}"
            elif attempt.work_kept:
                withdrawn[attempt.attempt] = Revision.RESCORED
    if lines := [*refused.values()]:
        more = [f"and {len(lines) - _SHOWN:,} more"] if len(lines) > _SHOWN else []
        raise InputError(
            "\n  ".join(["some changed tasks cannot be rescored", *lines[:_SHOWN], *more]),
            hint="--redo ID to have the agent work again, --exclude ID to keep the old score, or undo the change",
        )
    return {"withdrawn": old.withdrawn | withdrawn, "redoing": tuple(sorted(redo)) or old.redoing}


class _KeptWork:
    def __init__(self, folder: Path, batch: Batch, home: Path) -> None:
        self._folder, self._batch, self._home = folder, batch, home
        self._before: Mapping[str, Mapping[str, Any]] = {row["id"]: row for row in read_definitions(folder)}
        self._staged: dict[object, list[object]] = {}

    def obstacle(self, task: Task, attempt: Attempt) -> str:
        """Why the attempt cannot be scored as one at this task; "" if it can."""
        if task.folder:
            return "it was verified in its live container, which is gone"
        before, now = self._before.get(task.id), definition(task)
        if before and (names := [name for name in _GIVEN if before.get(name) != now.get(name)]):
            return f"its {' and '.join(names)} changed, and the agent worked with the old"
        if not attempt.work_kept and attempt.checked and task.is_checked and attempt.failed_before_its_check:
            return ""
        if not (attempt.work_kept and (notes := read_notes(self._folder / ATTEMPTS / attempt.attempt))):
            return "the agent's work was not kept"
        return "" if notes.given == self._given(task) else "the files that the agent gets have changed"

    def _given(self, task: Task) -> str:
        job = Job("", task, hidden=self._batch.hidden.get(task.id, ()))
        if (key := (task.workspace, task.attachments, task.image)) not in self._staged:
            with scratch_folder(private_folder(self._home, "inputs")) as scratch:
                self._staged[key] = digest_of_staged(task, files.stage(job, scratch / "workspace"))
        return digest_of_given(task, self._staged[key])
