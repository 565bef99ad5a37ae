"""What a benchmark asks of any agent, and of the environment that it works in."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, Protocol

from pydantic import BaseModel, Field, model_validator

from orchestrator.environment.task import Workplace
from orchestrator.errors import LimitReached, NotReady, OrchestratorError, SandboxDied, SandboxUnreachable
from orchestrator.files.tree import Tree
from orchestrator.network.calls import CallRecord, ModelCall
from orchestrator.options.fields import Duration, Group, OptionalDuration, Pairs, option
from orchestrator.sandbox.commands import CheckImage, Completed
from orchestrator.text import one_line
from orchestrator.trajectory.profile import UNKNOWN_AGENT, AgentProfile

_Rate = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Price(BaseModel, frozen=True, extra="forbid"):
    """Dollars for a million tokens. Cached tokens cost as much as other input unless they have their own rate."""

    input: _Rate
    output: _Rate
    cache_read: _Rate | None = None
    cache_write: _Rate | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        if isinstance(value, Mapping | Price):
            return value
        rates = str(value).split("/")
        if not 2 <= len(rates) <= len(cls.model_fields):
            raise ValueError("a price is INPUT/OUTPUT[/CACHE_READ[/CACHE_WRITE]], in dollars for a million tokens")
        return dict(zip(cls.model_fields, rates, strict=False))


class Budget(Group, frozen=True, title="Budget"):
    """The spending cap of a run, and the prices of models."""

    max_cost: float | None = option(
        None, "Stop when the whole run has spent this many dollars.", "no", gt=0, allow_inf_nan=False
    )
    price: Pairs[Price] = option({}, "MODEL=INPUT/OUTPUT: dollars per million tokens, if no price is known.", "no")


class Timeouts(Group, frozen=True, title="Timeouts"):
    """The timeouts of an attempt's steps. Each is a number of seconds, or a string such as "10m"."""

    timeout: Duration = option(1800.0, "Agent timeout for a task that sets none. Default: 30m.", "value")
    grace: OptionalDuration = option(None, "Time to answer after --timeout. Default: the server's, 2m.", "value")
    setup_timeout: Duration = option(600.0, "Timeout of a task's setup. Default: 10m.", "no")
    check_timeout: Duration = option(600.0, "Timeout of a task's check. Default: 10m.", "value")
    evolve_timeout: Duration = option(3600.0, "Timeout of an evolution cycle. Default: 1h.", "no")
    cost_wait: Duration = option(30.0, "Time to wait for a finished task's final cost. Default: 30s.", "no")


@dataclass(frozen=True)
class Spent:
    """Dollars spent since the last such message. `unpriced` names something that was used at an unknown cost.

    `failure` has the status and the words with which a provider has failed a call.
    """

    usd: float
    unpriced: str = ""
    failure: tuple[int, str] | None = None

    @classmethod
    def on(cls, call: ModelCall) -> "Spent":
        failure = (call.status or 0, call.error) if call.error and not call.refused else None
        return cls(call.cost_usd or 0, f"{call.provider}::{call.model}" * (call.cost_usd is None), failure)


class Ending(Enum):
    """What the agent or its server says. `batch.attempt.fairness` weighs it against the gateway's record."""

    ANSWERED = auto()
    GAVE_UP = auto()
    OUT_OF_TIME = auto()
    AT_LIMIT = auto()  # its sandbox was ended at a limit on memory, processes or disk
    CRASHED = auto()  # its server or a worker died, or gave up on its model
    FAULT = auto()  # of the engine, the host or the gateway


@dataclass(frozen=True)
class Models:
    """The models that the user's settings name, each with or without its `provider::`."""

    main: str = ""
    fallbacks: tuple[str, ...] = ()
    others: tuple[str, ...] = ()


@dataclass(frozen=True)
class Result:
    """How an agent's work ended. `error` is what broke it off; the other fields still hold what was known by then.

    `calls` are the model calls as they stood at the end, and `calls_at_deadline` when the working time ran out.
    """

    ending: Ending = Ending.FAULT
    reason: str = ""
    answer: str = ""
    seconds: float | None = None
    models: Models = Models()
    calls: Sequence[ModelCall] = ()
    calls_at_deadline: Sequence[ModelCall] | None = None
    error: BaseException | None = None
    needs_model: bool = True
    profile: AgentProfile = UNKNOWN_AGENT


@dataclass(frozen=True)
class Assignment:
    """A task as an agent gets it: to be done in a `folder` of its environment, in `seconds` and `allowance` dollars.

    `attachments` are the paths of files in that folder. `server` has fields that only this kind of agent knows.
    With `wants_final_answer`, it is scored on a last line that starts with `FINAL ANSWER:`.
    """

    id: str
    instruction: str
    folder: str
    seconds: float
    allowance: float | None = None
    attachments: Sequence[str] = ()
    server: Mapping[str, Any] = field(default_factory=dict)
    wants_final_answer: bool = False
    # Whether it gets time to answer after its working time, if the run names none.
    has_grace: bool = True
    # For the oracle alone: a folder with `solve.sh`, and its variables.
    solution: Path | None = None
    solution_env: Mapping[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class ServerFields:
    """The fields that an agent accepts in a task's `server`.

    Attributes:
        names: The field names that are valid only under `server`.
        checked: Validates a field's name and value, and returns the value in JSON-compatible form. The message of its
            `ValueError` continues a sentence that begins with "'server'".
    """

    names: frozenset[str] = frozenset()
    checked: Callable[[str, object], object] = lambda _name, value: value


ANY_FIELDS = ServerFields()


class AgentEnvironment(Protocol):
    """Where a task is set up and worked on. A sandbox's `Handle` is one, and a `TaskEnvironment` another."""

    @property
    def calls(self) -> CallRecord: ...
    @property
    def workspaces(self) -> Tree: ...
    def head(self) -> str: ...
    def exec(self, command: str | Sequence[str], *, cwd: str | None = None, timeout: float = 600) -> Completed: ...
    def logs(self, tail: int | None = None) -> str: ...
    def breaches(self, since: float, *, wait: float) -> dict[str, str]: ...
    def audit(self) -> list[dict[str, Any]]: ...


class Session(Protocol):
    """An agent that is ready in its environment."""

    @property
    def environment(self) -> AgentEnvironment: ...

    def work(self, assignment: Assignment) -> Result:
        """The agent has stopped when this returns, and the environment's `calls` are those of this task."""

    def is_reusable(self) -> bool:
        """Whether it can take another task, if need be after a short wait."""

    def close(self) -> None: ...


class Agent(Protocol):
    """Making one checks its input and builds what it needs. Many lanes then call it at once."""

    def describe(self) -> dict[str, Any]:
        """The fields of a run's manifest that say what is being measured."""

    def check_image(self) -> CheckImage:
        """What its work is checked in. It is asked with no session open, too."""

    def start_ahead(self, lanes: int, total: int) -> AbstractContextManager[object]:
        """A block in which `lanes` lanes will open `total` sessions, each for one task."""

    def open(self, on_spent: Callable[[Spent], None], *, shared: bool = False) -> Session:
        """A session that nobody has used. A `shared` one is going to take several tasks."""

    def open_in(self, place: Workplace, on_spent: Callable[[Spent], None]) -> Session:
        """A session for one task in its own image. Its environment is a `TaskEnvironment`."""


def ending_by(error: BaseException) -> Ending:
    if isinstance(error, LimitReached) and error.limit in ("memory", "pids", "disk"):
        return Ending.AT_LIMIT
    crashed = error.by_itself if isinstance(error, SandboxDied) else isinstance(error, NotReady | SandboxUnreachable)
    return Ending.CRASHED if crashed else Ending.FAULT


def warn_if_it_fails(remove: Callable[[], object]) -> None:
    """A sandbox that cannot be removed changes no result: it ends with this process, and `gc` clears it away."""
    try:
        remove()
    except OrchestratorError as error:
        logging.getLogger(__name__).warning("could not remove a sandbox: %s", one_line(error.cause))
