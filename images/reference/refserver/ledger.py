"""The costs of model calls. All workers append to one file. A call's cost is None if its response reported none."""

import json
import os

from . import files

LEDGER_PATH = files.STATE_DIRECTORY / "usage_attempts.jsonl"


def record_call(attempt: files.Json, state: str, **usage: object) -> None:
    """Append a row for a call. `state` is `dispatched`, then `settled` or `unresolved`; the last row takes effect."""
    with LEDGER_PATH.open("a") as ledger:
        ledger.write(json.dumps({**attempt, "state": state, **usage}) + "\n")


def read_costs(task_id: str | None = None) -> list[float | None]:
    """Return the cost of each call of `task_id`, or of all tasks if it is None."""
    if not LEDGER_PATH.exists():
        return []
    complete_lines = LEDGER_PATH.read_text().split("\n")[:-1]
    latest_rows = {row["attempt_id"]: row for row in map(json.loads, complete_lines)}
    return [row.get("cost_usd") for row in latest_rows.values() if task_id in (None, row["task_id"])]


def sum_costs(costs: list[float | None]) -> float:
    total = sum((cost or 0.0 for cost in costs), 0.0)
    return round(total, 6)


def get_budget() -> float:
    return float(os.environ["TOTAL_BUDGET"])


def get_remaining_budget() -> float:
    """Return the unspent budget in USD. A budget of zero is unlimited."""
    budget = get_budget()
    if budget > 0:
        return budget - sum_costs(read_costs())
    return float("inf")


def get_cost_fields(task_id: str, *, settled: bool) -> files.Json:
    costs = read_costs(task_id)
    total = sum_costs(costs)
    unknown_count = costs.count(None)
    common_fields = {"cost_final": settled and not unknown_count, "unknown_unmetered": unknown_count}
    return {"cost_usd": total, **common_fields, "cost_breakdown": {"own_usd": total, **common_fields}}
