"""Recognises a task that has not ended and will not go on by itself."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from orchestrator.ouroboros.policy.values import count, field_of
from orchestrator.text import one_line

FINAL = frozenset({"completed", "failed", "cancelled", "rejected_duplicate"})
BUDGET_CODES = ("budget_exhausted", "budget_paused")
_ACTIVE = frozenset({"requested", "scheduled", "running", "interrupted", "cancel_requested"})
_OWNER_CODES = ("owner_paused", "authority_paused")
_SLEEP_CODE = "model_sleeping"
_WAKE_CONDITIONS = ("wake_at", "tasks", "runs", "services")


class PauseKind(Enum):
    BUDGET = auto()  # the task or the server has reached its cost cap
    OWNER = auto()  # only the owner can end it, by a resume or by an answer to the agent's question
    SLEEP = auto()  # the agent waits for any message, which another task could still send
    UNKNOWN = auto()  # a status or reason code that this release does not know


class Pause(NamedTuple):
    kind: PauseKind
    description: str


def find_pause(task: Mapping[str, Any]) -> Pause | None:
    """Return what keeps the task with this record from going on. A wait with a deadline of its own is no pause."""
    status = field_of(task, "status")
    if not status or status in FINAL:
        return None
    if status not in _ACTIVE:
        return Pause(PauseKind.UNKNOWN, f"the server reports the unknown status {one_line(status, 80)}")
    code = field_of(task, "reason_code")
    # After a kill, a held task still reads as running.
    if code and (status == "scheduled" or field_of(task, "current_stop", "state") == "held"):
        return _find_queued_pause(code, _get_object(task, "resource_limit"))
    wait = _get_object(task, "owner_wait")
    if wait.get("state") != "waiting" or wait.get("wait_deadline_at"):
        return None
    if wait.get("reason") == "owner":
        return Pause(PauseKind.OWNER, "the agent waits for an answer from its owner")
    return _find_endless_sleep(wait) if wait.get("reason") == "sleep" else None


def is_held_at_boot(task: Mapping[str, Any]) -> bool:
    """Whether a server that has just booted holds this task until its owner resumes it."""
    # Some versions show a held task as running, with only a reason code. Nothing can have resumed it since the boot.
    has_reason = task.get("status") == "running" and field_of(task, "reason_code")
    pause = find_pause({**task, "status": "scheduled"} if has_reason else task)
    return pause is not None and pause.kind is not PauseKind.UNKNOWN


def is_only_task(task: Mapping[str, Any], state: Mapping[str, Any]) -> bool:
    """Whether the server with this `/api/state` is running nothing but `task`, which could end its pause."""
    return bool(state) and count(state.get("running_count")) <= (task.get("status") != "scheduled")


def _find_queued_pause(code: str, limit: Mapping[str, Any]) -> Pause | None:
    if code in BUDGET_CODES:
        return Pause(PauseKind.BUDGET, "the task reached a cost cap (OUROBOROS_PER_TASK_COST_USD or TOTAL_BUDGET)")
    if limit.get("auto_resume"):
        return None
    if code == _SLEEP_CODE:
        return _find_endless_sleep(limit)
    if code in _OWNER_CODES or code.endswith("_hold"):
        return Pause(PauseKind.OWNER, f"the server has paused the task: {one_line(code, 80)}")
    return Pause(PauseKind.UNKNOWN, f"the server has paused the task for the unknown reason {one_line(code, 80)}")


def _find_endless_sleep(wait: Mapping[str, Any]) -> Pause | None:
    sleep = _get_object(wait, "sleep")
    if any(sleep.get(condition) for condition in _WAKE_CONDITIONS):
        return None
    return Pause(PauseKind.SLEEP, f"the agent sleeps until a message comes ({_SLEEP_CODE})")


def _get_object(record: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    value = record.get(name)
    return value if isinstance(value, Mapping) else {}
