"""A whole run as one call."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from importlib.util import find_spec
from typing import Any

from orchestrator.batch.controller import Controller
from orchestrator.batch.events import Notice, Observer, RunEnded
from orchestrator.batch.evolve.schedule import EvolveSchedule
from orchestrator.batch.frozen import FrozenLanes, frozen_inputs
from orchestrator.batch.lanes import Runner
from orchestrator.batch.options import Execution, RunOptions
from orchestrator.batch.records import Key, Mode
from orchestrator.batch.runner import LocalRunner, fit_tasks, for_agent
from orchestrator.batch.schedule import Schedule
from orchestrator.batch.store.folder import RunFolder, hold, peek
from orchestrator.batch.store.manifest import describe, with_options
from orchestrator.batch.store.revisions import refuse_bad_redo
from orchestrator.batch.tasks import Task, shell
from orchestrator.batch.tasks.batch import Batch, Tasks, gather
from orchestrator.batch.tasks.harbor import read_task
from orchestrator.batch.tasks.hiding import Places
from orchestrator.errors import InputError
from orchestrator.image.dockerfile import ImageSource, prepare_ahead
from orchestrator.ouroboros.api.task_fields import TASK_FIELDS
from orchestrator.ouroboros.boot.guards import live_folders
from orchestrator.waiting import raise_if_cancelled


def run(tasks: Tasks, options: RunOptions, observer: Observer = lambda _: None) -> RunEnded:
    """Run a benchmark and record it in `options.out`. An existing run in that directory is resumed.

    Args:
        tasks: A task file, a directory of Harbor tasks, or a list of `Task`.
        options: The run's options. `out` is required.
        observer: Receives each `RunStarted`, `LaneChanged`, `AttemptEnded`, `Notice` and `RunEnded` event, in order but
            not always on the same thread.

    Returns:
        The final event, with the run directory and the count of each outcome.

    Raises:
        InputError: The tasks or options are invalid, or conflict with the run in `options.out`.
        InfrastructureError: The engine is unreachable, or the server's image could not be built.
        KeyboardInterrupt: Ctrl-C was pressed. Attempts in progress are cancelled and recorded first.
        Cancelled: The event passed to `cancel_on` was set. Attempts are recorded as for Ctrl-C.
    """
    options = _for_agent(tasks, options)
    batch, execution = choose_tasks(tasks, options), options.execution
    with _open_runner(options, observer) as runner, hold(execution.folder) as folder:
        if shell.host_bash() is None and isinstance(runner, LocalRunner):
            fixed = _fixed_ids(folder, execution)
            shell.refuse_faults(
                [t for t in (*batch.tasks, *batch.held_out) if t.id not in fixed], runner.parse_in_image
            )
        count = execution.lanes or min(runner.capacity(), len(batch.tasks) * batch.repeat)
        if execution.mode is Mode.EVOLVE and not execution.lanes:
            # The number of lineages is part of an experiment, so it must not depend on the machine.
            count = folder.manifest.lanes if folder.manifest else 1
        schedule = begin(folder, runner.describe(), batch, options, count)
        if execution.rescore:
            left = f" {schedule.left_out:,} with no score are left for a run without --rescore." * bool(
                schedule.left_out
            )
            observer(Notice(f"Attempts to check again: {schedule.check_only:,}.{left}"))
        paid = schedule.waiting - schedule.check_only
        # A run that has reached its cap can still be rescored.
        controller = Controller(folder, schedule, execution, options.budget.max_cost if paid else None, observer)
        waiting = _waiting(batch, folder)
        with (
            frozen_inputs(batch.contents, waiting, options.state.home) as inputs,
            prepare_ahead(() if execution.cluster or not paid else _images(waiting), options),
            runner.lanes(folder.path, controller.post, lanes=count, jobs=paid) as lanes,
            closing(FrozenLanes(lanes, inputs, controller.post)) as frozen,
        ):
            ended = controller.drive(frozen)
    if controller.interrupted:
        raise_if_cancelled()
        raise KeyboardInterrupt
    return ended


def choose_tasks(tasks: Tasks, options: RunOptions) -> Batch:
    """Also refuses other options or tasks than those of the run in the folder, before anything is built."""
    if options.selection.held_out and options.execution.mode is not Mode.EVOLVE:
        raise InputError("held-out tasks are scored against generations", hint="--mode evolve, or no --held-out")
    off_limits = {"our own state": options.state.home, **live_folders()}
    options = _for_agent(tasks, options)
    private = options.paths.settings, options.policy.from_live
    folder, clone = options.execution.folder, options.find_clone() if options.execution.agent == "ouroboros" else None
    places = Places(folder, clone, options.code.untracked == "include", off_limits, private)
    earlier, execution = peek(places.run), options.execution
    if (execution.rescore or execution.redo) and not earlier:
        raise InputError(f"there is no run in {places.run} to rescore or redo", hint="--out with that run's folder")
    fixed = _fixed_ids(earlier, execution) if earlier else ()
    batch = gather(
        tasks,
        options.selection,
        places,
        fixed,
        TASK_FIELDS,
        options.policy.task_variables(),
        partial(fit_tasks, execution),
    )
    refuse_bad_redo(execution, batch)
    if earlier and earlier.manifest:
        scoring = options.values(score="value")
        earlier.check(with_options(earlier.manifest, scoring, batch, execution.mode, execution.lanes), batch, execution)
    return batch


def begin(folder: RunFolder, agent: Mapping[str, Any], batch: Batch, options: RunOptions, lanes: int) -> Schedule:
    """Begin the run, or continue the one in the folder if it is the same."""
    execution = options.execution
    wanted = describe(agent, options.values(score="value"), batch, execution.mode, lanes)
    folder.begin(wanted, batch, execution, options.state.home)
    paid = set(execution.redo) if execution.rescore else None
    if execution.mode is Mode.EVOLVE:
        return EvolveSchedule(batch, lanes, execution.retries, folder.history, folder.path, paid)
    return Schedule(batch, lanes, execution.retries, folder.history, paid)


def _for_agent(tasks: Tasks, options: RunOptions) -> RunOptions:
    return for_agent(
        options,
        has_folders=os.path.isdir(tasks)
        if isinstance(tasks, str | os.PathLike)
        else any(task.folder for task in tasks),
    )


def _images(tasks: Iterable[Task]) -> Iterator[ImageSource]:
    for task in tasks:
        if task.own_image:
            yield task.own_image
        elif task.folder:
            described = read_task(task.folder, task.variables)
            for each in filter(None, [described, described.verifier_environment]):
                yield from (service.image for service in each.environment.services.values())


def _fixed_ids(folder: RunFolder, execution: Execution) -> set[str]:
    """The tasks that may not change."""
    return set() if execution.rescore else folder.scored_ids.difference(execution.redo)


def _waiting(batch: Batch, folder: RunFolder) -> list[Task]:
    scored, repeats = folder.history.scored, range(batch.repeat)
    return [*(task for task in batch.tasks if any(Key(task.id, n) not in scored for n in repeats)), *batch.held_out]


def _open_runner(options: RunOptions, observer: Observer) -> AbstractContextManager[Runner]:
    if not options.execution.cluster:
        return nullcontext(LocalRunner(options))
    if find_spec("distributed") is None:
        raise InputError("--cluster needs Dask, which is not installed", hint="pip install 'orchestrator[cluster]'")
    from orchestrator.batch.cluster.controller.runner import ClusterRunner

    return ClusterRunner(options, observer)
