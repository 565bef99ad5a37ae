"""The lanes of a run, as the controller sees them."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Protocol

from orchestrator.agent import Spent
from orchestrator.batch.attempt.job import Answer, Work
from orchestrator.batch.events import LaneChanged, Notice
from orchestrator.batch.records import ATTEMPTS
from orchestrator.waiting import cancel_on


@dataclass(frozen=True)
class LaneClosed:
    """A lane's last message. `error` is what broke it, if it was not dismissed."""

    lane: int
    error: BaseException | None = None


@dataclass(frozen=True)
class Capacity:
    """So many lanes can now work at once."""

    lanes: int


Message = Answer | Spent | LaneChanged | Notice | LaneClosed | Capacity
Post = Callable[[Message], None]


class Lanes(Protocol):
    """No call blocks. Lanes answer by posting messages, and an attempt's evidence is in place before its record."""

    def give(self, lane: int, work: Work) -> None:
        """Have an idle lane do this work and post its answer."""

    def dismiss(self, lane: int) -> None:
        """Have a lane that was given work close, and post `LaneClosed`."""

    def cancel(self) -> None:
        """Have every lane give up what it is doing."""


class Runner(Protocol):
    """Where a run's lanes are: on this host, or on a cluster."""

    def describe(self) -> dict[str, Any]:
        """The fields of the manifest that say which agent the lanes have."""

    def capacity(self) -> int: ...

    def lanes(self, folder: Path, post: Post, *, lanes: int, jobs: int) -> AbstractContextManager[Lanes]:
        """For `lanes` lanes that have `jobs` jobs before them."""


class AnyLane(Protocol):
    def do(self, work: Work, evidence: Path) -> Answer: ...

    def close(self) -> None: ...


class LocalLanes:
    """Each lane is a thread of this process, and is made from its index."""

    def __init__(self, make_lane: Callable[[int], AnyLane], folder: Path, post: Post) -> None:
        self._make_lane, self._folder, self._post = make_lane, folder, post
        self._cancel = threading.Event()
        self._queues: dict[int, SimpleQueue[Work | None]] = {}

    def give(self, lane: int, work: Work) -> None:
        if lane not in self._queues:
            self._queues[lane] = SimpleQueue()
            # A daemon, so that a second Ctrl-C need not wait for it. Its containers then end with this process.
            threading.Thread(target=self._serve, args=[lane, self._queues[lane]], daemon=True).start()
        self._queues[lane].put(work)

    def dismiss(self, lane: int) -> None:
        self._queues.pop(lane).put(None)

    def cancel(self) -> None:
        self._cancel.set()

    def _serve(self, index: int, queue: "SimpleQueue[Work | None]") -> None:
        try:
            with cancel_on(self._cancel), closing(self._make_lane(index)) as lane:
                for work in iter(queue.get, None):
                    self._post(lane.do(work, self._folder / ATTEMPTS))
        except BaseException as error:
            self._post(LaneClosed(index, error))
        else:
            self._post(LaneClosed(index))
