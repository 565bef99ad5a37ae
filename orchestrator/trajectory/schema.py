"""The fields of ATIF that are read back. A file may come from another program, so all others are ignored."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any

from pydantic import Field, TypeAdapter


@dataclass(slots=True)
class AtifPart:
    type: str = "text"
    text: str | None = None


@dataclass(slots=True)
class AtifFacts:
    """What this package writes under `extra`."""

    kind: str = ""
    seconds: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0
    status: int | None = None
    error: str = ""
    finish: str = ""
    empty: bool = False
    is_error: bool = False
    rewritten: bool = False


@dataclass(slots=True)
class AtifReference:
    trajectory_id: str | None = None


@dataclass(slots=True)
class AtifResult:
    source_call_id: str | None = None
    content: str | list[AtifPart] | None = None
    subagent_trajectory_ref: list[AtifReference] | None = None
    extra: AtifFacts | None = None


@dataclass(slots=True)
class AtifObservation:
    results: list[AtifResult]


@dataclass(slots=True)
class AtifToolCall:
    tool_call_id: str
    function_name: str
    arguments: dict[str, Any]


@dataclass(slots=True)
class AtifMetrics:
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cost_usd: Annotated[float, Field(allow_inf_nan=False)] | None = None


@dataclass(slots=True)
class AtifStep:
    source: str
    message: str | list[AtifPart]
    timestamp: datetime | None = None
    model_name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[AtifToolCall] | None = None
    observation: AtifObservation | None = None
    metrics: AtifMetrics | None = None
    is_copied_context: bool | None = None
    extra: AtifFacts | None = None


@dataclass(slots=True)
class AtifTrajectory:
    steps: list[AtifStep]
    trajectory_id: str | None = None
    notes: str | None = None
    extra: AtifFacts | None = None
    subagent_trajectories: list["AtifTrajectory"] | None = None


# Plain classes with slots, since a report reads a million of these and pydantic models take longer to make.
ATIF = TypeAdapter(AtifTrajectory)
