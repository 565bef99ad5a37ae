"""Keeps track of which lane has which slot. Dask decides where a slot is; the controller, which task a lane takes."""

import asyncio
import secrets
from collections import Counter
from dataclasses import dataclass
from typing import Any

from orchestrator.agent import Spent
from orchestrator.batch.attempt.job import Finished, Job, Work
from orchestrator.batch.cluster.controller.link import Link
from orchestrator.batch.cluster.messages import Assign, Dismiss, Expect, Signal, SlotTaken
from orchestrator.batch.cluster.worker import relay
from orchestrator.batch.events import LaneChanged, Notice, Phase
from orchestrator.batch.lanes import Capacity, LaneClosed, Post
from orchestrator.batch.records import Attempt, Outcome
from orchestrator.errors import OrchestratorError

# A lost worker is no fault of its tasks, unless it keeps happening to the same one.
_LOSSES_FORGIVEN = 2


@dataclass
class _Assignment:
    """Where a lane is. `work` is what it has under way."""

    link: Link
    slot: str
    work: Work | None
    dismissed: bool = False


class ClusterLanes:
    """`give`, `dismiss` and `cancel` are for the controller's thread. All else happens on the loop's."""

    def __init__(self, client: Any, run: str, loop: asyncio.AbstractEventLoop, post: Post, jobs: int) -> None:
        self._client, self._run, self._loop, self._post = client, run, loop, post
        self._links: list[Link] = []
        self._unscored = jobs
        self._begun: set[Link] = set()
        self._assignments: dict[int, _Assignment] = {}
        self._waiting: dict[int, Work] = {}
        self._asked: dict[str, Any] = {}
        self._taken: dict[str, Any] = {}
        self._losses: Counter[object] = Counter()
        self._cancelled = False

    def give(self, lane: int, work: Work) -> None:
        self._loop.call_soon_threadsafe(self._give, lane, work)

    def dismiss(self, lane: int) -> None:
        self._loop.call_soon_threadsafe(self._dismiss, lane)

    def cancel(self) -> None:
        self._loop.call_soon_threadsafe(self._cancel)

    def admit(self, link: Link) -> None:
        self._links.append(link)
        self._post(Capacity(self._threads))
        self.ask_for_slots()

    def lose(self, link: Link) -> None:
        """The link has ended. Its lanes take their next work, which may be the same task, wherever Dask places them."""
        if link not in self._links:
            return
        self._links.remove(link)
        self._begun.discard(link)
        for lane, assigned in list(self._assignments.items()):
            if assigned.link is link:
                self._vacate(lane)
                self._post(LaneChanged(lane, Phase.IDLE))
                if assigned.dismissed:
                    self._post(LaneClosed(lane))
                elif work := assigned.work:
                    key = (work.task.id, work.repeat) if isinstance(work, Job) else lane
                    self._losses[key] += 1
                    outcome = Outcome.CANCELLED if self._losses[key] <= _LOSSES_FORGIVEN else Outcome.ERROR
                    self._post(work.answer(lane, outcome, "its worker was lost", host=link.host))
        # A slot may be tied to no other worker than this one. Dask forgets a future that is dropped.
        self._asked.clear()
        self.ask_for_slots()

    def fail(self, error: OrchestratorError) -> None:
        self._post(LaneClosed(-1, error))

    def work_of(self, link: Link, lane: int) -> Work | None:
        return self._assignments[lane].work if self.holds(link, lane) else None

    def holds(self, link: Link, lane: int) -> bool:
        return lane in self._assignments and self._assignments[lane].link is link

    def handle(self, link: Link, message: object) -> None:
        match message:
            case SlotTaken(slot):
                self._slot(link, slot)
            case Attempt(lane=lane) | Finished(lane) if (work := self.work_of(link, lane)) and work.is_answered_by(
                message
            ):
                self._assignments[lane].work = None
                self._unscored -= message.outcome.scored
                self._post(message)
            case LaneClosed(lane) if self.holds(link, lane):
                self._vacate(lane)
                self._post(message)
                self.ask_for_slots()
            case LaneChanged() | Notice() | Spent():
                self._post(message)

    def ask_for_slots(self) -> None:
        """One for each waiting lane, as far as threads are free: a slot that Dask has queued may be slow to move."""
        self._asked = {slot: future for slot, future in self._asked.items() if not future.done()}
        wanted = min(len(self._waiting), self._threads - len(self._assignments)) - len(self._asked)
        if slots := [f"lane-{secrets.token_hex(8)}" for _ in range(wanted)]:
            workers = [link.address for link in self._links]
            futures = self._client.map(relay.hold_slot, [self._run] * wanted, slots, key=slots, workers=workers)
            self._asked.update(zip(slots, futures, strict=True))

    @property
    def _threads(self) -> int:
        return sum(link.threads for link in self._links)

    def _give(self, lane: int, work: Work) -> None:
        if assigned := self._assignments.get(lane):
            assigned.work = work
            assigned.link.send(Assign(lane, work))
        else:
            self._waiting[lane] = work
            if self._cancelled:
                self._cancel()
            elif len(self._waiting) == 1:
                # After the calls that are already on their way, so that one request serves them all.
                self._loop.call_later(0.05, self.ask_for_slots)

    def _dismiss(self, lane: int) -> None:
        if assigned := self._assignments.get(lane):
            assigned.dismissed = True
            assigned.link.send(Dismiss(lane))
        else:
            self._waiting.pop(lane, None)
            self._post(LaneClosed(lane))

    def _cancel(self) -> None:
        for link in () if self._cancelled else self._links:
            link.send(Signal.CANCEL)
        self._cancelled = True
        while self._waiting:
            lane, work = self._waiting.popitem()
            self._post(work.answer(lane, Outcome.CANCELLED, "the run was stopped", cost_usd=0.0))

    def _slot(self, link: Link, slot: str) -> None:
        """Dask may run a task twice, or after it was dropped. Only a slot's first showing counts."""
        future = self._asked.pop(slot, None)
        if future is None or not self._waiting:
            link.free(slot)
            return
        if link not in self._begun:
            self._begun.add(link)
            # The other workers take at least one job for each of their threads.
            link.send(Expect(link.threads, max(1, self._unscored - self._threads + link.threads)))
        lane = next(iter(self._waiting))
        self._taken[slot], self._assignments[lane] = future, _Assignment(link, slot, None)
        self._give(lane, self._waiting.pop(lane))

    def _vacate(self, lane: int) -> None:
        assigned = self._assignments.pop(lane)
        assigned.link.free(assigned.slot)
        del self._taken[assigned.slot]
