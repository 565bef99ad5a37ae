"""Tries a benchmark's tasks with the oracle and with no agent, before anything is paid for."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from orchestrator.batch.events import Observer
from orchestrator.batch.options import RunOptions
from orchestrator.batch.records import Attempt, Outcome, read_attempts, read_manifest, standing
from orchestrator.batch.report import write_reports
from orchestrator.batch.run import choose_tasks, run
from orchestrator.batch.runner import has_solution
from orchestrator.batch.store.folder import peek
from orchestrator.batch.tasks import loader
from orchestrator.batch.tasks.batch import Batch, Tasks


class Flaw(StrEnum):
    CANNOT_PASS = "cannot pass"
    PASSES_WITH_NO_WORK = "passes with no work"
    VARIES = "varies"
    # These two only say what could not be tried.
    NO_SOLUTION = "has no solution"
    NO_CHECK = "has no check"


@dataclass(frozen=True)
class Finding:
    id: str
    flaw: Flaw
    detail: str = ""


@dataclass(frozen=True)
class Validation:
    """`folder` holds the runs `oracle` and `nop`."""

    folder: Path
    tasks: int
    findings: Sequence[Finding]

    @property
    def passed(self) -> bool:
        return all(each.flaw in (Flaw.NO_SOLUTION, Flaw.NO_CHECK) for each in self.findings)


@contextmanager
def _warning_once() -> Iterator[None]:
    """The task file is read for each agent."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        was_seen = record.getMessage() in seen
        seen.add(record.getMessage())
        return not was_seen

    loader.log.addFilter(is_new)
    try:
        yield
    finally:
        loader.log.removeFilter(is_new)


@_warning_once()
def validate(
    tasks: Tasks,
    options: RunOptions,
    watching: Callable[[], AbstractContextManager[Observer]] = lambda: nullcontext(lambda _: None),
) -> Validation:
    """Each agent gets each task `options.repeat` times, in a run of its own under `options.out`.

    Runs that are already there are continued, and the tasks that have changed since are tried anew.
    """
    folder, attempts = options.execution.folder, defaultdict[tuple[str, str], list[Attempt]](list)
    chosen = _as_they_are_now(tasks, options.replace(agent="nop", out=folder / "nop")).tasks
    checked = [task for task in chosen if task.is_checked]
    solved = [task.id for task in checked if has_solution(task)]
    for agent, ids in ("oracle", solved), ("nop", [task.id for task in checked]):
        if ids:
            # Broken tasks are what it is looking for, so no number of errors stops it.
            own = {"id": ids, "tag": (), "exclude": (), "limit": None, "max_errors": 1 << 30}
            trial = options.replace(agent=agent, out=(out := folder / agent), **own)
            if earlier := peek(out):
                trial = trial.replace(redo=[task.id for task in earlier.changed(_as_they_are_now(tasks, trial))])
            with watching() as observer:
                run(tasks, trial, observer)
            write_reports(out)
            found = standing(read_attempts(out), read_manifest(out).withdrawn)
            tried = set(ids)
            for attempt in (each for each in found.values() if each.id in tried):
                attempts[agent, attempt.id].append(attempt)
    findings = [
        Finding(task.id, *found)
        for task in chosen
        for found in (
            flaws(attempts["oracle", task.id], attempts["nop", task.id]) if task.is_checked else [(Flaw.NO_CHECK, "")]
        )
    ]
    return Validation(folder, len(chosen), findings)


def _as_they_are_now(tasks: Tasks, options: RunOptions) -> Batch:
    """With `rescore`, tasks that differ from those in the run folder are not refused."""
    return choose_tasks(tasks, options.replace(rescore=peek(options.execution.folder) is not None))


def flaws(oracle: Sequence[Attempt], nop: Sequence[Attempt]) -> list[tuple[Flaw, str]]:
    """Of one task, from all its attempts. The oracle has made none if the task has no solution."""
    found = []
    if not oracle:
        found.append((Flaw.NO_SOLUTION, ""))
    if oracle and not any(each.outcome is Outcome.PASSED for each in oracle):
        found.append((Flaw.CANNOT_PASS, oracle[0].reason))
    elif not oracle and not any(each.outcome.scored for each in nop):
        found.append((Flaw.CANNOT_PASS, f"with no work: {nop[0].reason}" if nop else ""))
    if any(each.outcome is Outcome.PASSED for each in nop):
        found.append((Flaw.PASSES_WITH_NO_WORK, ""))
    for who, attempts in ("with its solution", oracle), ("with no work", nop):
        results = [each.outcome + ("" if each.reward is None else f" ({each.reward:g})") for each in attempts]
        if len(set(results)) > 1:
            found.append((Flaw.VARIES, f"{who}: {', '.join(sorted(results))}"))
    return found
