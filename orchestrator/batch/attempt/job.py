"""What the controller asks of a lane. All of it can be pickled."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from orchestrator.batch.records import RULES, Attempt, Key, Outcome, Revision
from orchestrator.batch.tasks import Task

SLEPT = "the host slept during the attempt"


@dataclass(frozen=True)
class Job:
    """One attempt to be made.

    `hidden` has the paths in the task's workspace that the agent must not get. `after` is the lane's last scored
    attempt, which tells a lineage what it may keep. A held-out task has the lineage's generation in `against`.
    `earlier` is an attempt with no score whose kept work is to be checked, if it still fits the task. `folder_name` is
    the workspace's own name, which its copy on a cluster's worker lacks. With `check_only` the agent never works.
    `revision` and `replaces` go into the record.
    """

    attempt: str
    task: Task
    repeat: int = 0
    hidden: tuple[str, ...] = ()
    after: str = ""
    against: int | None = None
    earlier: Attempt | None = None
    folder_name: str = ""
    allowance: float | None = None  # the dollars that are left under the run's cap
    is_last_try: bool = False
    check_only: bool = False
    revision: Revision | None = None
    replaces: str = ""

    def __post_init__(self) -> None:
        name = self.folder_name or (self.task.workspace and self.task.workspace.name) or "workspace"
        object.__setattr__(self, "folder_name", name)

    def key(self, lane: int) -> Key:
        return Key(self.task.id, self.repeat, None if self.against is None else (lane, self.against))

    def answer(self, lane: int, outcome: Outcome, reason: str = "", **fields: Any) -> Attempt:
        task = self.task
        fields = {"started_at": datetime.now(UTC), "generation": self.against, "rules": RULES, **fields}
        fields |= {"id": task.id, "checked": task.is_checked, "tags": task.tags, "held_out": self.against is not None}
        fields |= {"revision": self.revision, "replaces": self.replaces}
        return Attempt(attempt=self.attempt, repeat=self.repeat, lane=lane, outcome=outcome, reason=reason, **fields)

    def is_answered_by(self, answer: "Answer") -> bool:
        return isinstance(answer, Attempt) and answer.attempt == self.attempt


@dataclass(frozen=True)
class Finished:
    """The answer to `Finish`. It is not recorded."""

    lane: int
    outcome: Outcome
    reason: str = ""


@dataclass(frozen=True)
class Finish:
    """The lane has had its last task, and is to end whatever the attempt `after` has set going."""

    after: str

    def answer(self, lane: int, outcome: Outcome, reason: str = "", **_fields: Any) -> Finished:
        return Finished(lane, outcome, reason)

    def is_answered_by(self, answer: "Answer") -> bool:
        return isinstance(answer, Finished)


Work = Job | Finish
Answer = Attempt | Finished
