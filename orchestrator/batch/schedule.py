"""Which task each lane takes next, and where the run stands."""

import secrets
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from orchestrator.batch.attempt.job import Finished, Job, Work
from orchestrator.batch.events import Tally
from orchestrator.batch.records import Attempt, Key, Outcome, Revision
from orchestrator.batch.tasks.batch import Batch


class History:
    """What a run needs to remember of its ledger."""

    def __init__(self, attempts: Iterable[Attempt] = (), revisions: Mapping[str, Revision] = {}) -> None:
        """`revisions` has what is to become of each attempt whose score is withdrawn."""
        self._revisions = revisions
        # For each task that is waiting to be rescored or redone, the attempt that had its score.
        self.withdrawn: dict[Key, Attempt] = {}
        self.scored: dict[Key, Outcome] = {}
        self.errored: set[Key] = set()
        self.crashes: Counter[Key] = Counter()
        self.last_scored: dict[int, str] = {}
        # For each task with no score, its latest attempt that has kept the agent's work.
        self.kept: dict[Key, Attempt] = {}
        self._last_worked: dict[int, str] = {}
        self.attempts: set[str] = set()
        self.cost_usd = 0.0
        self.unknown_costs = 0
        for attempt in attempts:
            self.add(attempt)

    def add(self, attempt: Attempt) -> None:
        self.attempts.add(attempt.attempt)
        self.cost_usd += attempt.cost_usd or 0
        self.unknown_costs += attempt.cost_usd is None
        if not (attempt.held_out or attempt.work_of):
            self._last_worked[attempt.lane] = attempt.attempt
        if attempt.outcome.scored:
            self.kept.pop(attempt.key, None)
            self.crashes.pop(attempt.key, None)
        elif attempt.work_kept and attempt.revision is not Revision.RESCORED:
            self.kept[attempt.key] = attempt
        if attempt.outcome is Outcome.ERROR:
            self.errored.add(attempt.key)
            self.crashes[attempt.key] += attempt.crashed
        elif attempt.outcome.scored and attempt.key not in self.scored:
            if attempt.attempt in self._revisions:
                self.withdrawn[attempt.key] = attempt
            else:
                self.scored[attempt.key] = attempt.outcome
                self.withdrawn.pop(attempt.key, None)
            # A lineage keeps what it has learned from work that is scored later, unless it has gone on without it.
            if (worked := attempt.work_of or attempt.attempt) == self._last_worked.get(attempt.lane):
                self.last_scored[attempt.lane] = worked

    def revision(self, key: Key) -> Revision | None:
        return self._revisions[self.withdrawn[key].attempt] if key in self.withdrawn else None

    def awaiting(self, revision: Revision) -> list[Key]:
        return [key for key in self.withdrawn if self.revision(key) is revision]


class Schedule:
    """The lanes share one queue, so their number can change while the run goes on."""

    has_queue_for_each_lane = False

    def __init__(
        self, batch: Batch, lanes: int, retries: int, history: History, paid: Collection[str] | None = None
    ) -> None:
        """`paid` has the ids of the only tasks on which the agent may work; None is all."""
        self._paid = paid
        # The waiting tasks that it leaves out for that reason, and those that need no agent.
        self.left_out = self.check_only = 0
        self.lanes, self._retries, self._history, self._hidden = lanes, retries, history, batch.hidden
        tasks = batch.tasks
        self._tasks = {task.id: task for task in tasks}
        # Why the run is not complete although nothing is waiting, if no task's outcome says so.
        self.unfinished = ""
        self._outcomes: Counter[Outcome] = Counter()
        self._errors: Counter[Key] = Counter()
        self._queues: defaultdict[int, deque[Key]] = defaultdict(deque)
        troubled = []
        keys = [Key(task.id, repeat) for task in tasks for repeat in range(batch.repeat)]
        beyond = [k for k in history.withdrawn if k.id in self._tasks and k.repeat >= batch.repeat and not k.against]
        self._total = len(keys) + len(beyond)
        for turn, key in enumerate(keys + beyond):
            if key in history.scored:
                self._outcomes[history.scored[key]] += 1
            elif not self._admit(key):
                continue
            elif key in history.withdrawn:
                self._queue(history.withdrawn[key].lane).append(key)
            elif key in history.errored and not self.has_queue_for_each_lane:
                troubled.append(key)
            else:
                self._queue(turn % lanes).append(key)
        # Last, or a few broken tasks would stop the run at each resume, before it got to the others.
        self._queue(0).extend(troubled)

    @property
    def waiting(self) -> int:
        return sum(map(len, self._queues.values()))

    def tally(self, spent: float) -> Tally:
        return Tally(self._total, dict(self._outcomes), round(spent, 6), self._history.unknown_costs)

    def next_work(self, lane: int) -> Work | None:
        queue = self._queue(lane)
        return self._job(queue.popleft(), lane) if queue else None

    def settle(self, attempt: Attempt) -> bool:
        """Take note of an attempt at a job from `next_work`. Returns whether its task is waiting again."""
        self._history.add(attempt)
        self._errors[attempt.key] += attempt.outcome is Outcome.ERROR and not attempt.crashed
        if attempt.outcome.scored or attempt.task_fault or self._errors[attempt.key] > self._retries:
            del self._errors[attempt.key]
            self._outcomes[attempt.outcome] += 1
            return False
        self._again(attempt)
        return True

    def is_last_try(self, job: Job, lane: int) -> bool:
        """Whether one more crash would be the agent's failure."""
        return self._history.crashes[job.key(lane)] >= self._retries

    def finished(self, answer: Finished) -> None:
        """Take note of the answer to a `Finish`, which only a subclass gives out."""

    def _admit(self, key: Key) -> bool:
        """Whether a task with no score is to be given out. Counts it."""
        if self._is_check_only(key):
            self.check_only += 1
        elif not (self._paid is None or key.id in self._paid):
            self.left_out += 1
            return False
        return True

    def _is_check_only(self, key: Key) -> bool:
        if self._history.revision(key) is Revision.RESCORED:
            return True
        return key in self._history.kept and not (self._paid is None or key.id in self._paid)

    def _job(self, key: Key, lane: int) -> Job:
        history, task, hidden = self._history, self._tasks[key.id], self._hidden.get(key.id, ())
        old, revision = history.withdrawn.get(key), history.revision(key)
        earlier = old if revision is Revision.RESCORED else history.kept.get(key)
        job = Job(secrets.token_hex(8), task, key.repeat, hidden, history.last_scored.get(lane, ""), earlier=earlier)
        return replace(job, check_only=self._is_check_only(key), revision=revision, replaces=old.attempt if old else "")

    def _again(self, attempt: Attempt) -> None:
        queue = self._queue(attempt.lane)
        # At the back, a retry comes after a passing fault has had time to pass.
        (queue.appendleft if self.has_queue_for_each_lane else queue.append)(attempt.key)

    def _queue(self, lane: int) -> deque[Key]:
        return self._queues[lane if self.has_queue_for_each_lane else 0]
