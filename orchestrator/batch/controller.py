"""Hands out jobs, writes the ledger, and decides when to stop. All of it happens on one thread."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from queue import Empty, SimpleQueue

from orchestrator.agent import Spent
from orchestrator.batch.attempt.job import SLEPT, Finished, Job, Work
from orchestrator.batch.events import AttemptEnded, Notice, Observer, RunEnded, RunStarted, Stop
from orchestrator.batch.lanes import Capacity, LaneClosed, Lanes, Message
from orchestrator.batch.options import MAX_LANES, Execution
from orchestrator.batch.records import Attempt, Outcome
from orchestrator.batch.schedule import Schedule
from orchestrator.batch.store.folder import RunFolder
from orchestrator.text import one_line
from orchestrator.waiting import CANCEL_SECONDS, is_cancelled


class Controller:
    def __init__(
        self, folder: RunFolder, schedule: Schedule, execution: Execution, max_cost: float | None, observer: Observer
    ) -> None:
        self._folder, self._schedule, self._observer = folder, schedule, observer
        self._execution, self._max_cost = execution, max_cost
        self._inbox: SimpleQueue[Message | Stop] = SimpleQueue()
        self._open: set[int] = set()
        self._expected: dict[int, Work] = {}
        self._errors_in_a_row = 0
        self._failed_statuses: set[int] = set()
        self._stop: Stop | None = None
        self._reason = ""
        self._cancelled = self.interrupted = False

    def post(self, message: Message) -> None:
        """For lanes, on any thread."""
        self._inbox.put(message)

    def drive(self, lanes: Lanes) -> RunEnded:
        """Return once every lane has closed."""
        self._lanes = lanes
        folder, schedule = self._folder, self._schedule
        count = schedule.lanes if self._execution.lanes else max(1, min(schedule.lanes, schedule.waiting))
        self._observer(RunStarted(folder.path, self._execution.mode, count, schedule.tally(folder.spent)))
        try:
            with self._catching_signals():
                self._charge(Spent(0))
                for lane in range(schedule.lanes):
                    self._feed(lane)
                while self._open:
                    self._handle(self._next())
        finally:
            lanes.cancel()
            for lane in self._expected:
                lanes.dismiss(lane)
            folder.save_spending()
        ended = RunEnded(folder.path, schedule.tally(folder.spent), *self._ending())
        self._observer(ended)
        return ended

    def _next(self) -> Message | Stop:
        while self.interrupted or not is_cancelled():
            with suppress(Empty):
                return self._inbox.get(timeout=CANCEL_SECONDS)
        self.interrupted = True
        return Stop.INTERRUPTED

    def _ending(self) -> tuple[Stop | None, str]:
        if self._schedule.waiting:
            return self._stop, self._reason
        return (Stop.ERRORS if self._schedule.unfinished else None), self._schedule.unfinished

    def _handle(self, message: Message | Stop) -> None:
        match message:
            case Attempt() | Finished():
                # Anything else is a second answer to the same work.
                if (work := self._expected.get(message.lane)) and work.is_answered_by(message):
                    self._record(message) if isinstance(message, Attempt) else self._schedule.finished(message)
                    self._feed(message.lane)
            case Spent():
                self._charge(message)
                if message.failure:
                    self._tell_of_failure(*message.failure)
            case LaneClosed(lane, error):
                self._open.discard(lane)
                if error:
                    raise error
            case Capacity(lanes):
                if self._execution.lanes is None and not self._schedule.has_queue_for_each_lane:
                    self._observer(Notice(f"The workers now have room for {lanes} at once."))
                    for lane in range(min(lanes, MAX_LANES)):
                        if lane not in self._open:
                            self._feed(lane)
            case Stop():
                again = "" if is_cancelled() else "; Ctrl-C again leaves at once"
                self._observer(Notice(f"Stopping. Checks that are under way finish{again}."))
                self._halt(message, "interrupted", cancel=True)
            case _:
                self._observer(message)

    def _feed(self, lane: int) -> None:
        if self._stop is None and (work := self._schedule.next_work(lane)):
            if isinstance(work, Job):
                allowance = self._max_cost and round(self._max_cost - self._folder.spent, 9)
                work = replace(work, allowance=allowance, is_last_try=self._schedule.is_last_try(work, lane))
            self._lanes.give(lane, work)
            self._open.add(lane)
            self._expected[lane] = work
        elif self._expected.pop(lane, None):
            self._lanes.dismiss(lane)

    def _record(self, attempt: Attempt) -> None:
        self._folder.append(attempt)
        again = self._schedule.settle(attempt)
        if attempt.outcome.scored:
            self._errors_in_a_row = 0
        elif attempt.task_fault and attempt.agent_seconds is None:
            pass  # An image that does not build costs nothing, and says nothing about the next task.
        elif attempt.outcome is Outcome.ERROR and attempt.reason != SLEPT and not attempt.crashed:
            self._errors_in_a_row += 1
            if self._errors_in_a_row >= self._execution.max_errors:
                # Attempts under way go on: they are paid for, and their lanes may be sound.
                self._halt(Stop.ERRORS, f"{self._errors_in_a_row} errors in a row; the last: {attempt.reason}")
        self._observer(AttemptEnded(attempt, again and self._stop is None, self._schedule.tally(self._folder.spent)))

    def _charge(self, spent: Spent) -> None:
        self._folder.charge(spent.usd)
        if (cap := self._max_cost) is None:
            return
        if spent.unpriced:
            reason = f"the cap cannot be kept without a --price for {one_line(spent.unpriced)}"
            self._halt(Stop.SPENDING_CAP, reason, cancel=True)
        elif round(self._folder.spent, 9) >= cap:
            self._halt(Stop.SPENDING_CAP, f"the run has reached its cap of ${cap:g}", cancel=True)

    def _tell_of_failure(self, status: int, error: str) -> None:
        """Once for each status. Without it, a run is silent for as long as its servers try again."""
        if status not in self._failed_statuses:
            self._failed_statuses.add(status)
            words = f"{status or 'no answer'}: {one_line(error.removeprefix(f'{status}: '), 300)}"
            self._observer(Notice(f"A model call failed ({words}). The server may keep trying for minutes."))

    def _halt(self, stop: Stop, reason: str, *, cancel: bool = False) -> None:
        if self._stop is None:
            self._stop, self._reason = stop, reason
        if cancel and not self._cancelled:
            self._cancelled = True
            self._lanes.cancel()

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """The first Ctrl-C or SIGTERM becomes a message, so that it cannot land in the middle of a record."""

        def interrupt(*_: object) -> None:
            if self.interrupted:
                raise KeyboardInterrupt
            self.interrupted = True
            self._inbox.put(Stop.INTERRUPTED)

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, interrupt) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
