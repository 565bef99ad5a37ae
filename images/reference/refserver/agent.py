"""The worker process. It reads one JSON job per line from stdin, and writes one JSON result per line to stdout."""

import json
import os
import sys
import time
from pathlib import Path

from . import faults, files, ledger, tools
from .files import Json
from .providers import Model, ProviderUnavailable, Reply

MAX_ROUNDS = 200
COST_LIMIT_FIELDS = {"resource_limit": {"scope": "root"}}
PROMOTION_PROMPT = (
    "A task has ended. Should the server change its own code because of it? "
    'Answer with JSON only: {"promote": true or false, "objective": "what to change"}'
)


def get_stop_flag_path(task_id: str) -> Path:
    return files.RESULTS_DIRECTORY / task_id / "finalize.flag"


def run_task(task: Json) -> Json:
    """Alternate model calls and tool calls until `task` ends or is paused, and return its outcome."""
    description = task["description"]
    faults.inject_worker_task_faults(description)
    if faults.get_fault_value("unknown-status", description):
        return _make_outcome("hibernating", "", "The task is in a state that no runner knows.", 0)
    if faults.get_fault_value("unknown-pause", description):
        return _make_outcome("scheduled", "awaiting_moon", "The task is paused for a reason that no runner knows.", 0)
    model = Model(os.environ["OUROBOROS_MODEL"])
    working_directory = Path(task["workspace_root"] or files.REPO_DIRECTORY)
    messages = [{"role": "user", "content": description}]
    round_count = 0
    while ledger.get_remaining_budget() > 0:
        task_cost = ledger.sum_costs(ledger.read_costs(task["task_id"]))
        if task_cost >= float(os.environ["OUROBOROS_PER_TASK_COST_USD"]):
            return _make_outcome("scheduled", "budget_paused", "The task is paused.", round_count) | COST_LIMIT_FIELDS
        round_count += 1
        finalization_reason = _get_finalization_reason(task, round_count)
        tool_schemas = {} if finalization_reason else tools.SCHEMAS
        try:
            reply = _call_model(model, task, messages, tool_schemas)
        except ProviderUnavailable as error:
            message = f"The model could not be reached: {error}"
            return _make_outcome("failed", "provider_unavailable", message, round_count)
        if finalization_reason or not reply.calls:
            return _make_outcome("completed", finalization_reason or "final_message", reply.text, round_count)
        outputs = {call.id: tools.call_tool(call.name, call.arguments, working_directory) for call in reply.calls}
        messages.append(reply.message)
        messages.extend(model.dialect.make_tool_result_messages(outputs))
    return _make_outcome("failed", "budget_exhausted", "The budget is spent.", round_count)


def request_evolution_decision(task: Json) -> Json:
    """Ask the model whether the completed `task` should trigger an evolution cycle. Return `{}` on failure."""
    messages = [{"role": "user", "content": PROMOTION_PROMPT}]
    try:
        model = Model(os.environ["OUROBOROS_MODEL"])
        reply = _call_model(model, task, messages, {})
        return dict(json.loads(reply.text))
    except (ProviderUnavailable, TypeError, ValueError):
        return {}


def _get_finalization_reason(task: Json, round_count: int) -> str:
    """Return the reason code if this round must produce the final answer, or "" if the task may continue."""
    if get_stop_flag_path(task["task_id"]).exists():
        return "owner_requested_finalization"
    if task["deadline"]:
        remaining_seconds = task["deadline"] - time.time()
        if remaining_seconds <= int(os.environ["OUROBOROS_FINALIZATION_GRACE_SEC"]):
            return "deadline_local"
    return "round_limit" if round_count >= MAX_ROUNDS else ""


def _call_model(model: Model, task: Json, messages: list[Json], tool_schemas: dict[str, Json]) -> Reply:
    """Request one reply from `model`, and record the call in the ledger."""
    task_id = task["task_id"]
    attempt = {
        "attempt_id": files.generate_id(),
        "task_id": task_id,
        "root_task_id": task_id,
        "model": model.ledger_name,
    }
    ledger.record_call(attempt, "dispatched")
    try:
        reply = model.request_reply(messages, tool_schemas)
    except ProviderUnavailable:
        ledger.record_call(attempt, "unresolved")
        raise
    ledger.record_call(attempt, "settled", **reply.usage)
    return reply


def _make_outcome(status: str, reason_code: str, result: str, round_count: int) -> Json:
    return {"status": status, "reason_code": reason_code, "result": result, "total_rounds": round_count}


def main() -> None:
    faults.inject_worker_boot_faults()
    files.log_event("worker_ready")
    handlers = {"solve": run_task, "decide": request_evolution_decision}
    for line in sys.stdin:
        job, task = json.loads(line)
        result = handlers[job](task)
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
