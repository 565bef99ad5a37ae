"""What a run folder holds, and how to read it.

manifest.json               a `Manifest`
results.jsonl               one `Attempt` a line, only ever appended to
spending.json               all known spending, with evolution and attempts that a kill lost
attempts/<attempt id>/      the files named by `Evidence`; any of them may be absent
    work.tar.gz             what the set-up and the agent changed, for a check to run on again
"""

from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from orchestrator.errors import InputError
from orchestrator.network.calls import ModelUse

FORMAT = 1
# How attempts are judged. An attempt that names no rules is from 0.1.0.
RULES = 2
MANIFEST = "manifest.json"
RESULTS = "results.jsonl"
SPENDING = "spending.json"
ATTEMPTS = "attempts"
SCRATCH = "scratch"
KEPT_WORK = "work.tar.gz"
UNREADABLE = "what the agent left cannot be checked"


class Mode(StrEnum):
    """How servers are assigned: one per task (`fresh`), one per lane (`shared`), or an evolving one per lane."""

    FRESH = "fresh"
    SHARED = "shared"
    EVOLVE = "evolve"


class Outcome(StrEnum):
    """The result of an attempt."""

    PASSED = "passed"
    FAILED = "failed"
    COMPLETED = "completed"
    TIMEOUT = "timeout"
    ERROR = "error"
    CANCELLED = "cancelled"

    @property
    def scored(self) -> bool:
        """Whether the outcome is final. After an error or a cancellation, the task runs again."""
        return self not in (Outcome.ERROR, Outcome.CANCELLED)


class Revision(StrEnum):
    """How a score was replaced: by `--rescore` or by `--redo`."""

    RESCORED = "rescored"
    REDONE = "redone"


class Evidence(StrEnum):
    """An attempt's files. Their content comes from a sandbox: untrusted, and not always UTF-8."""

    TASK = "task.txt"
    PATCH = "patch.diff"
    ANSWER = "answer.txt"
    SERVER_LOG = "server.log"
    CHECK_LOG = "check.log"
    SETUP_LOG = "setup.log"
    BUILD_LOG = "build.log"
    CALLS = "calls.jsonl"
    TRAJECTORY = "trajectory.json"


class Key(NamedTuple):
    """The identity of one score. For a held-out task, `against` is the lineage and generation."""

    id: str
    repeat: int = 0
    against: tuple[int, int] | None = None


class Attempt(BaseModel, frozen=True):
    """The record of one attempt at one task, as stored in a line of `results.jsonl`."""

    attempt: str = Field(pattern=r"^[0-9a-z-]{1,64}$", description="Unique in the run; names the evidence folder.")
    id: str = Field(description="The task's id, as written.")
    repeat: int = Field(default=0, description="Which of the task's repeats, from 0.")
    outcome: Outcome
    reason: str = ""
    checked: bool = Field(default=False, description="The task has a check, whether or not it got to run.")
    tags: tuple[str, ...] = ()
    started_at: datetime
    seconds: float = Field(default=0.0, description="The whole attempt: server start, set-up, agent and check.")
    agent_seconds: float | None = Field(default=None, description="From submission to the task's end.")
    cost_usd: float | None = Field(default=None, description="None is unknown, which is not 0.")
    cost_final: bool = Field(default=True, description="False if the server was still adding to the cost.")
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    models: dict[str, ModelUse] = Field(default_factory=dict, description="By the name of each model that answered.")
    agent_model: str = Field(default="", description="The model that answered the agent's own conversation.")
    timed_out: bool = Field(default=False, description="The agent was stopped at its deadline.")
    crashed: bool = Field(default=False, description="The agent broke down by itself; the last such try is `failed`.")
    task_fault: bool = Field(default=False, description="An error of the task itself; it is not retried.")
    work_kept: bool = Field(default=False, description="The agent's try counts, and its work is in the folder.")
    work_of: str = Field(default="", description="If only the check ran, the attempt in which the agent worked.")
    revision: Revision | None = Field(default=None, description="Whether `--rescore` or `--redo` asked for it.")
    replaces: str = Field(default="", description="With `revision`, the attempt whose score was withdrawn.")
    rules: int = Field(default=1, description="The version of the rules by which it was judged.")
    check_exit: int | None = None
    reward: float | None = Field(default=None, description="The check's score; 1 is a pass. None if it gave none.")
    rewards: dict[str, float] = Field(default_factory=dict, description="Each score, if the check gave several.")
    lane: int = Field(default=0, description="In evolve mode, also the lineage.")
    generation: int | None = Field(default=None, description="Cycles absorbed before the task; None if not evolving.")
    commit: str = Field(default="", description="The server's HEAD when it took the task.")
    held_out: bool = Field(default=False, description="Scored against a generation's snapshot, outside its lineage.")
    image_id: str = Field(default="", description="Of the task's own image, if it has one.")
    host: str = ""
    tree: str = Field(default="", description="On a cluster, the digest of the source that this host built.")
    dependencies_sha256: str = Field(default="", description="On a cluster, that of its dependencies.")

    @property
    def key(self) -> Key:
        """The identity of the score that this attempt is for."""
        return Key(self.id, self.repeat, (self.lane, self.generation or 0) if self.held_out else None)

    @property
    def failed_before_its_check(self) -> bool:
        """Whether no check could have given another score."""
        return self.outcome is Outcome.FAILED and (self.crashed or self.reason.startswith(UNREADABLE))

    @property
    def rated(self) -> bool:
        """Whether this belongs in a pass rate's denominator. A task with no check never does: it cannot pass."""
        return self.checked and self.outcome.scored


class Manifest(BaseModel, frozen=True):
    """What a run's numbers were measured on."""

    format: int = FORMAT
    created_at: datetime
    mode: Mode = Mode.FRESH
    lanes: int = 1
    repeat: int = 1
    commit: str = ""
    tree: str = Field(default="", description="Digest of the source as it stood, uncommitted edits included.")
    snapshot: dict[str, Any] | None = Field(default=None, description="What the servers started from, if not a clone.")
    model: str = Field(default="", description="The main model; empty in a run that 0.1.0 began.")
    image_id: str = ""
    dependencies_sha256: str = ""
    settings_sha256: str = ""
    settings: dict[str, Any] = Field(default_factory=dict, description="With placeholders for keys.")
    withheld_settings: tuple[str, ...] = Field(default=(), description="Settings whose value may be a secret.")
    grants: dict[str, Any] = Field(default_factory=dict)
    conditions: dict[str, Any] = Field(default_factory=dict, description="Options that can change a score.")
    tasks: dict[str, str] = Field(default_factory=dict, description="Id to digest, of every task ever selected.")
    held_out: dict[str, str] = Field(default_factory=dict, description="The same for held-out tasks.")
    withdrawn: dict[str, Revision] = Field(default_factory=dict, description="Attempts whose score no longer stands.")
    redoing: tuple[str, ...] = Field(default=(), description="The ids that the latest `--redo` named.")
    versions: dict[str, str] = Field(default_factory=dict)


class Spending(BaseModel):
    usd: float = Field(ge=0, allow_inf_nan=False)


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{folder} is not a run folder: cannot read {MANIFEST} ({error.strerror})") from error
    try:
        # The version comes first, since another format may fail validation for any reason.
        if (found := _Version.model_validate_json(data).format) != FORMAT:
            raise InputError(f"{path} has format {found}; this version reads format {FORMAT}")
        return Manifest.model_validate_json(data)
    except ValidationError as error:
        raise InputError(f"{path} is damaged: {_first_fault(error)}") from error


def read_attempts(folder: Path) -> Iterator[Attempt]:
    """Stream the ledger, less a last line that a crash cut short."""
    path = folder / RESULTS
    if not path.exists():
        return
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                yield Attempt.model_validate_json(line)
            except ValidationError as error:
                if line.endswith(b"\n"):
                    raise InputError(
                        f"{path}, line {number}, is damaged: {_first_fault(error)}",
                        hint="mend the line, or delete it to run its task again",
                    ) from error


def read_spending(folder: Path) -> float:
    """The dollars that the run is known to have spent; 0 if it has noted none."""
    try:
        return Spending.model_validate_json((folder / SPENDING).read_bytes()).usd
    except FileNotFoundError:
        return 0.0
    except ValidationError as error:
        raise InputError(f"{folder / SPENDING} is damaged: {_first_fault(error)}") from error


def standing(attempts: Iterable[Attempt], withdrawn: Collection[str] = ()) -> dict[Key, Attempt]:
    """The attempt that speaks for each task: its first scored one or the newest to replace that, else its latest.

    With a manifest's `withdrawn`, a task that is waiting to be rescored or redone has no score.
    """
    result: dict[Key, Attempt] = {}
    for attempt in attempts:
        earlier = result.get(attempt.key)
        if attempt.attempt in withdrawn:
            result.pop(attempt.key, None)
        elif earlier is None or not earlier.outcome.scored or (attempt.replaces and attempt.outcome.scored):
            result[attempt.key] = attempt
    return result


class _Version(BaseModel):
    format: int


def _first_fault(error: ValidationError) -> str:
    fault = error.errors(include_input=False)[0]
    return ": ".join([*map(str, fault["loc"]), fault["msg"]])
