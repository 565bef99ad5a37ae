"""What the server's status and reason codes say about how a task ended."""

from orchestrator.agent import Ending
from orchestrator.ouroboros.api.client import TaskRecord, is_settled
from orchestrator.ouroboros.api.pauses import BUDGET_CODES, PauseKind, find_pause
from orchestrator.ouroboros.policy.values import field_of
from orchestrator.text import one_line

_OUT_OF_TIME_CODES = ("deadline_local", "deadline_exhausted", "finalization_grace")
_CRASH_CODE_PREFIXES = ("provider_", "llm_api_error", "worker_", "workers_", "workspace_unusable", "task_exception")


def is_reflecting(task: TaskRecord) -> bool:
    return field_of(task, "root_phase_checkpoint", "post_task_synthesis") == "running"


def classify_ending(task: TaskRecord, *, is_budget_shared: bool, has_worked: bool) -> tuple[Ending, str]:
    """Return how a task ended, and why.

    Args:
        task: its last record from `Routes.watch`.
        is_budget_shared: other tasks have drawn on the server's budget too.
        has_worked: a model has answered one of its calls.
    """
    status, code = field_of(task, "status"), field_of(task, "reason_code")
    if not is_settled(task):
        return Ending.OUT_OF_TIME, "cancelled at its deadline"
    if code in BUDGET_CODES:
        # A budget that is the task's alone is part of the test, once the task has had any of it.
        is_task_cap = field_of(task, "resource_limit", "scope") == "root"
        if not has_worked or (is_budget_shared and not is_task_cap):
            setting = "OUROBOROS_PER_TASK_COST_USD" if is_task_cap else "TOTAL_BUDGET"
            return Ending.FAULT, f"the server's budget is exhausted; raise {setting} in its settings"
    if pause := find_pause(task):
        return Ending.GAVE_UP if has_worked and pause.kind is not PauseKind.UNKNOWN else Ending.FAULT, pause.description
    if code in _OUT_OF_TIME_CODES:
        return Ending.OUT_OF_TIME, f"its working time ran out ({code})"
    reason = one_line(f"the server reports {status}: {code}" if code else f"the server reports {status}")
    has_crashed = field_of(task, "outcome_axes", "execution", "status") == "infra_failed"
    if has_crashed or code.startswith(_CRASH_CODE_PREFIXES) or status not in ("completed", "failed"):
        return Ending.CRASHED, reason
    return Ending.ANSWERED if status == "completed" else Ending.GAVE_UP, reason
