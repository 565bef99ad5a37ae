"""What the controller and a worker's process say to each other, beside the messages of any lane."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from orchestrator.batch.attempt.job import Job, Work
from orchestrator.batch.evolve.backup import LineagePart
from orchestrator.batch.tasks.paths import TaskPath
from orchestrator.errors import OrchestratorError
from orchestrator.ouroboros.portable import PortableOptions


class Signal(Enum):
    ALIVE = auto()  # renews the lease, and is echoed
    CANCEL = auto()
    FINISH = auto()


@dataclass(frozen=True)
class CodeUnderTest:
    """The server under test, under the name `name`: git objects with these commits, or without them a snapshot."""

    name: str
    head: str = ""
    commit: str = ""


@dataclass(frozen=True)
class Setup:
    """A worker's first message. `runner` is `LocalRunner`, or a stand-in that simulates lanes."""

    version: str
    portable: PortableOptions
    code: CodeUnderTest | None
    runner: Callable[..., Any]


@dataclass(frozen=True)
class Ready:
    host: str
    agent: dict[str, Any]


@dataclass(frozen=True)
class Unfit:
    error: OrchestratorError


@dataclass(frozen=True)
class SlotTaken:
    """Dask has begun the task `slot` on this worker."""

    slot: str


@dataclass(frozen=True)
class Expect:
    """Comes before a worker's first job: it may get up to `lanes` lanes, and about `jobs` jobs at most."""

    lanes: int
    jobs: int


@dataclass(frozen=True)
class Assign:
    """The job's paths are the controller's."""

    lane: int
    work: Work


@dataclass(frozen=True)
class Dismiss:
    lane: int


@dataclass(frozen=True)
class LookUp:
    """Asks for a job's `TaskFileNames`."""

    job: Job


class TaskFileNames(NamedTuple):
    """The names under which to fetch a job's workspace, its check files ("" for none), and each of its other paths."""

    workspace: str
    check_files: str
    others: dict[TaskPath, str]


@dataclass(frozen=True)
class Fetch:
    """Asks for a chunk of a named folder, or of a lineage. A short one is the last."""

    what: str | LineagePart
    offset: int


@dataclass(frozen=True)
class Store:
    """The next chunk of what is to lie at `place` in the run folder. A short one is the last."""

    lane: int
    place: str
    chunk: bytes


@dataclass(frozen=True)
class Request:
    id: int
    request: LookUp | Fetch | Store


@dataclass(frozen=True)
class Response:
    id: int
    value: Any = None
    error: OrchestratorError | None = None
