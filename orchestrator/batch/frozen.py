"""Lanes that are given copies of a task's files, never the user's own."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from orchestrator.batch.attempt.job import Job, Work
from orchestrator.batch.lanes import LaneClosed, Lanes, Post
from orchestrator.batch.records import Outcome
from orchestrator.batch.store.inputs import FrozenInputs
from orchestrator.batch.tasks.digest import Contents
from orchestrator.batch.tasks.paths import paths_of
from orchestrator.batch.tasks.task import Task
from orchestrator.errors import OrchestratorError
from orchestrator.files.locks import private_folder, scratch_folder
from orchestrator.text import one_line
from orchestrator.waiting import Cancelled, cancel_on

# How long the first attempt waits for the copies of later ones. The rest are made while it runs.
_HEAD_START_SECONDS = 1
_THREADS = 8


@contextmanager
def frozen_inputs(contents: Contents, waiting: Sequence[Task], home: Path) -> Iterator[FrozenInputs]:
    """They lie in the state folder, since a run folder gets shared and a repository's settings may hold a token."""
    ended = threading.Event()
    with scratch_folder(private_folder(home, "inputs")) as folder, ThreadPoolExecutor(1) as thread:
        inputs = FrozenInputs(contents, folder)

        def copy_ahead() -> None:
            with suppress(Cancelled), cancel_on(ended):
                inputs.copy_ahead(waiting)

        try:
            wait([thread.submit(copy_ahead)], _HEAD_START_SECONDS)
            yield inputs
        finally:
            ended.set()


class FrozenLanes:
    """Passes work on to `lanes`. A job whose files are no longer those of its digest is an error, and costs nothing."""

    def __init__(self, lanes: Lanes, inputs: FrozenInputs, post: Post) -> None:
        self._lanes, self._inputs, self._post = lanes, inputs, post
        self._threads, self._lock, self._cancel = ThreadPoolExecutor(_THREADS), threading.Lock(), threading.Event()
        self._open: set[int] = set()
        self._held: dict[int, Task] = {}

    def give(self, lane: int, work: Work) -> None:
        if isinstance(work, Job) and paths_of(work.task):
            self._threads.submit(self._give_copies, lane, work)
        else:
            with self._lock:
                self._pass_on(lane, work)

    def dismiss(self, lane: int) -> None:
        with self._lock:
            if lane in self._open:
                self._open.remove(lane)
                self._lanes.dismiss(lane)
            else:
                self._post(LaneClosed(lane))

    def cancel(self) -> None:
        with self._lock:
            self._cancel.set()
            self._lanes.cancel()

    def close(self) -> None:
        self._cancel.set()
        self._threads.shutdown(cancel_futures=True)

    def _pass_on(self, lane: int, work: Work) -> None:
        self._open.add(lane)
        self._lanes.give(lane, work)

    def _give_copies(self, lane: int, job: Job) -> None:
        try:
            with cancel_on(self._cancel):
                task = self._inputs.take(job.task)
            # Only now, so that a copy which both tasks use is not made again.
            if before := self._held.get(lane):
                self._inputs.release(before)
            self._held[lane] = job.task
            with self._lock:
                if self._cancel.is_set():
                    raise Cancelled
                self._pass_on(lane, replace(job, task=task))
        except Cancelled:
            self._post(job.answer(lane, Outcome.CANCELLED, "the run was stopped", cost_usd=0))
        except (OrchestratorError, OSError) as error:
            cause = error.cause if isinstance(error, OrchestratorError) else f"cannot copy the task's files: {error}"
            self._post(job.answer(lane, Outcome.ERROR, one_line(cause, 500), cost_usd=0))
        except BaseException as error:
            self._post(LaneClosed(lane, error))
