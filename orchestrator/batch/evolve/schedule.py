"""What a lineage does once it has had its tasks: it ends its last cycle, and then meets the held-out tasks."""

import math
from collections import defaultdict, deque
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from orchestrator.batch.attempt.job import Finish, Finished, Work
from orchestrator.batch.evolve.generations import Generations
from orchestrator.batch.lineages import SETTLED
from orchestrator.batch.records import Attempt, Key, Outcome
from orchestrator.batch.schedule import History, Schedule
from orchestrator.batch.tasks.batch import Batch
from orchestrator.files import durable
from orchestrator.files.tree import Tree


class EvolveSchedule(Schedule):
    """The schedule of an evolve run. Its total grows as generations appear in `folder`."""

    # Lineages have a queue each, dealt in turn, so that none depends on which lane is faster.
    has_queue_for_each_lane = True

    def __init__(
        self,
        batch: Batch,
        lanes: int,
        retries: int,
        history: History,
        folder: Path,
        paid: Collection[str] | None = None,
    ) -> None:
        super().__init__(batch, lanes, retries, history, paid)
        self._folder, self._held_out = folder, batch.held_out
        self._tasks |= {task.id: task for task in batch.held_out}
        # As often as one lineage meets any other task.
        self._repeat = math.ceil(batch.repeat / lanes)
        self._held_out_queues: defaultdict[int, deque[Key]] = defaultdict(deque)
        self._seen: set[tuple[int, int]] = set()
        self._given_up: set[int] = set()
        for lane in range(lanes):
            self._find_generations(lane)

    @property
    def waiting(self) -> int:
        return (
            super().waiting
            + sum(map(len, self._held_out_queues.values()))
            + sum(map(self._is_unsettled, range(self.lanes)))
        )

    def next_work(self, lane: int) -> Work | None:
        if job := super().next_work(lane):
            return job
        if self._is_unsettled(lane):
            return Finish(self._history.last_scored[lane])
        if not self._held_out_queues[lane]:
            return None
        key = self._held_out_queues[lane].popleft()
        return replace(self._job(key, lane), against=key.against and key.against[1])

    def settle(self, attempt: Attempt) -> bool:
        self._find_generations(attempt.lane)
        return super().settle(attempt)

    def finished(self, answer: Finished) -> None:
        lane = answer.lane
        self._find_generations(lane)
        if answer.outcome.scored:
            durable.replace(self._lineage(lane) / SETTLED, self._history.last_scored[lane].encode())
        elif answer.outcome is Outcome.ERROR:
            # It is not tried again until the run is resumed, since a try may take as long as a whole cycle.
            self._given_up.add(lane)
            self.unfinished = f"lineage {lane} did not end its last cycle: {answer.reason}"

    def _again(self, attempt: Attempt) -> None:
        if attempt.held_out:
            # A generation that does not boot must not use up the run's errors before the others have had their turn.
            waiting = [*self._held_out_queues[attempt.lane], attempt.key]
            waiting.sort(key=lambda key: key.against == attempt.key.against)
            self._held_out_queues[attempt.lane] = deque(waiting)
        else:
            super()._again(attempt)

    def _lineage(self, lane: int) -> Path:
        return Generations(self._folder, lane).lineage

    def _is_unsettled(self, lane: int) -> bool:
        last, lineage = self._history.last_scored.get(lane), self._lineage(lane)
        # Ending a cycle calls the model.
        if self._paid is not None or not last or lane in self._given_up or not lineage.is_dir():
            return False
        return Tree(lineage).read(SETTLED, 1 << 16) != last.encode()

    def _find_generations(self, lane: int) -> None:
        for number in Generations(self._folder, lane).numbers() if self._held_out else ():
            if (lane, number) in self._seen:
                continue
            self._seen.add((lane, number))
            keys = [Key(task.id, turn, (lane, number)) for task in self._held_out for turn in range(self._repeat)]
            withdrawn = (key for key in self._history.withdrawn if key.against == (lane, number))
            for key in keys + [key for key in withdrawn if key.id in self._tasks and key.repeat >= self._repeat]:
                self._total += 1
                if key in self._history.scored:
                    self._outcomes[self._history.scored[key]] += 1
                elif self._admit(key):
                    self._held_out_queues[lane].append(key)
