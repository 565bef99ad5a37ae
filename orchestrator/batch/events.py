"""What a run tells whoever watches it.

Events arrive one at a time and in order, though not always on the same thread. Their text is untrusted.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from orchestrator.batch.records import Attempt, Mode, Outcome


class Phase(StrEnum):
    """The step that a lane is executing."""

    STARTING = "starting"
    SETUP = "setup"
    WORKING = "working"
    CHECKING = "checking"
    EVOLVING = "evolving"
    IDLE = "idle"


class Stop(StrEnum):
    """The reason why a run ended before all tasks were scored."""

    INTERRUPTED = "interrupted"
    ERRORS = "errors"
    SPENDING_CAP = "spending_cap"


@dataclass(frozen=True)
class Tally:
    """The progress of the selected tasks, including work from before a resume. Each repeat counts as a task.

    Attributes:
        total: The number of selected tasks.
        outcomes: The number of scored tasks by outcome. `error` counts tasks with no retries left until the run is
            resumed.
        cost_usd: All known spending, including errors and evolution.
        unknown_costs: The number of attempts whose cost is missing from `cost_usd`.
    """

    total: int
    outcomes: Mapping[Outcome, int]
    cost_usd: float = 0.0
    unknown_costs: int = 0

    @property
    def done(self) -> int:
        """The number of tasks in `outcomes`."""
        return sum(self.outcomes.values())


@dataclass(frozen=True)
class RunStarted:
    """The event that is sent before the first attempt starts."""

    folder: Path
    mode: Mode
    lanes: int
    tally: Tally


@dataclass(frozen=True)
class LaneChanged:
    """The event that is sent when a lane enters a phase. `lane` starts at 0. `task_id` is empty between tasks."""

    lane: int
    phase: Phase
    task_id: str = ""


@dataclass(frozen=True)
class AttemptEnded:
    """The event that is sent after an attempt has been appended to `results.jsonl`."""

    attempt: Attempt
    will_retry: bool
    tally: Tally


@dataclass(frozen=True)
class Notice:
    """An event with a message for the user, such as the start of a new generation."""

    text: str


@dataclass(frozen=True)
class RunEnded:
    """The last event of a run, and the result of `run`.

    Attributes:
        folder: The run directory.
        tally: The final count of each outcome, and the cost.
        stop: Why the run ended early, or None if it finished.
        reason: A message that explains `stop`.
    """

    folder: Path
    tally: Tally
    stop: Stop | None = None
    reason: str = ""


Event = RunStarted | LaneChanged | AttemptEnded | Notice | RunEnded
Observer = Callable[[Event], None]
