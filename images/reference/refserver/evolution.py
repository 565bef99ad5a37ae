"""The evolution cycle and its state files: request, transaction, commit, restart, absorb."""

import os
import time

from . import faults, files, ledger, owner, repo, settings
from .files import Json

COUNTER_PATH = files.STATE_DIRECTORY / "post_task_evolution_counter.json"
REQUEST_PATH = files.STATE_DIRECTORY / "post_task_evolution_request.json"
CAMPAIGN_PATH = files.STATE_DIRECTORY / "evolution_campaign.json"
RESTART_VERIFY_PATH = files.STATE_DIRECTORY / "pending_restart_verify.json"
SHUTDOWN_ENTRY_PATH = files.STATE_DIRECTORY / "shutdown_entry.json"
NO_RESUME_FLAG_PATH = files.STATE_DIRECTORY / "owner_restart_no_resume.flag"

MAX_HISTORY_LENGTH = 50
BUDGET_RESERVE_USD = 2
MAX_NO_OP_CYCLES = 3
SHUTDOWN_SECONDS = 2


def record_completed_task() -> bool:
    """Count a completed task against the cadence. Return True if an evolution decision is due."""
    cadence = os.environ["OUROBOROS_POST_TASK_EVOLUTION_CADENCE"]
    if not _is_post_task_evolution_enabled() or cadence == "off":
        return False
    if not cadence.startswith("every_n:"):
        return True
    task_count = int(files.read_json(COUNTER_PATH).get("n", 0)) + 1
    files.write_json(COUNTER_PATH, {"n": task_count})
    period = max(1, int(cadence.removeprefix("every_n:")))
    return task_count % period == 0


def request_cycle(decision: Json, task_id: str) -> None:
    """Write the request file if the model's `decision` has both `promote` and `objective`."""
    if decision.get("promote") and decision.get("objective"):
        request = {
            "schema_version": 1,
            "ts": files.get_timestamp(),
            "source": "post_task",
            "origin_task_id": task_id,
            "objective": decision["objective"],
            "requires_plan_review": False,
        }
        files.write_json(REQUEST_PATH, request)


def is_cycle_requested() -> bool:
    return REQUEST_PATH.exists() or bool(files.read_json(owner.STATE_PATH).get("post_task_autostop"))


def consume_cycle_request() -> None:
    """Activate the campaign from the request file, if the owner's state allows it, and delete the file."""
    if not REQUEST_PATH.exists() or not _is_post_task_evolution_enabled() or _read_active_transaction():
        return
    objective = files.read_json(REQUEST_PATH).get("objective")
    if not objective or owner.list_unconfirmed_controls() or faults.get_fault_value("ignores-requests"):
        return
    state = files.read_json(owner.STATE_PATH)
    if state.get("owner_chat_id") and not state.get("evolution_owner_stopped"):
        campaign = {"id": files.generate_id(), "cycles_done": 0, "absorbed_cycles_done": 0}
        campaign |= files.read_json(CAMPAIGN_PATH)
        campaign |= {"status": "active", "source": "post_task", "objective": objective}
        files.write_json(CAMPAIGN_PATH, campaign)
        files.update_json(owner.STATE_PATH, evolution_mode_enabled=True, post_task_autostop=True)
    REQUEST_PATH.unlink()


def begin_cycle() -> Json | None:
    """Open a transaction if one is due, and return the body of its task."""
    state = files.read_json(owner.STATE_PATH)
    campaign = files.read_json(CAMPAIGN_PATH)
    is_enabled = state.get("evolution_mode_enabled") and state.get("owner_chat_id")
    if not is_enabled or campaign.get("status") != "active" or campaign.get("active_transaction"):
        return None
    recent_transactions = campaign.get("transaction_history", [])[-MAX_NO_OP_CYCLES:]
    recent_outcomes = [transaction["cycle_outcome"] for transaction in recent_transactions]
    if ledger.get_remaining_budget() < BUDGET_RESERVE_USD:
        pause_campaign("the budget reserve is reached")
        return None
    if recent_outcomes == ["no_op"] * MAX_NO_OP_CYCLES and not state.get("post_task_autostop"):
        pause_campaign(f"{MAX_NO_OP_CYCLES} cycles in a row made no commit")
        return None
    task_id = files.generate_id()
    transaction = {
        "transaction_id": files.generate_id(),
        "task_id": task_id,
        "base_head": repo.get_head_commit(),
        "commit_sha": "",
        "cycle_outcome": "",
        "restart_verified": False,
    }
    files.update_json(CAMPAIGN_PATH, active_transaction=transaction)
    return {"task_id": task_id, "description": f"Improve your own code. {campaign.get('objective', '')}"}


def end_cycle() -> bool:
    """Update the transaction of a finished evolution task. Return True if the server must restart on its commit."""
    transaction = files.read_json(CAMPAIGN_PATH)["active_transaction"]
    if files.read_json(owner.STATE_PATH).get("post_task_autostop"):
        files.update_json(owner.STATE_PATH, evolution_mode_enabled=False, post_task_autostop=False)
    head_commit = repo.get_head_commit()
    if head_commit == transaction["base_head"]:
        repo.run_git("stash", "--include-untracked")
        _close_transaction(transaction, "no_op")
        return False
    transaction |= {"commit_sha": head_commit, "cycle_outcome": "waiting_for_restart"}
    files.update_json(CAMPAIGN_PATH, active_transaction=transaction)
    verification = {"expected_sha": head_commit, "expected_branch": "ouroboros", "reason": "evolution"}
    files.write_json(RESTART_VERIFY_PATH, verification)
    return settings.is_enabled("OUROBOROS_EVOLUTION_AUTO_RESTART", "true") and not repo.is_dirty()


def prepare_restart() -> bool:
    """Record the commit that the next boot runs. Return False if the restart must be aborted."""
    if repo.find_checkout_error():
        return False
    if not repo.install_dependencies():
        if _read_active_transaction():
            pause_campaign("the restart failed: dependencies could not be installed")
        return False
    head_commit = repo.get_head_commit()
    branch = repo.run_git("branch", "--show-current")
    files.update_json(owner.STATE_PATH, current_sha=head_commit, current_branch=branch)
    if faults.get_fault_value("ignores-no-resume"):
        files.write_json(SHUTDOWN_ENTRY_PATH, {"cause": "restart_requested"})
        NO_RESUME_FLAG_PATH.unlink(missing_ok=True)
        time.sleep(SHUTDOWN_SECONDS)
    return True


def verify_restart() -> bool:
    """Close the transaction that the previous process left open. Return True if the server must start a chat turn."""
    should_resume = RESTART_VERIFY_PATH.exists() and not NO_RESUME_FLAG_PATH.exists()
    if transaction := _read_active_transaction():
        commit = transaction["commit_sha"]
        is_absorbed = bool(commit) and repo.run_git("merge-base", commit, "HEAD") == commit
        _close_transaction(transaction, "absorbed" if is_absorbed else "abandoned")
    for marker_path in files.STATE_DIRECTORY.glob(f"{RESTART_VERIFY_PATH.stem}.*"):
        marker_path.unlink()
    NO_RESUME_FLAG_PATH.unlink(missing_ok=True)
    return should_resume


def pause_campaign(reason: str) -> None:
    files.update_json(CAMPAIGN_PATH, status="paused", pause_reason=reason)
    files.update_json(owner.STATE_PATH, evolution_mode_enabled=False)


def get_state_fields() -> Json:
    """Return the evolution fields of `/api/state`."""
    state = files.read_json(owner.STATE_PATH)
    campaign = files.read_json(CAMPAIGN_PATH)
    is_enabled = bool(state.get("evolution_mode_enabled"))
    return {
        "sha": (state.get("current_sha") or "")[:8],
        "branch": state.get("current_branch"),
        "evolution_enabled": is_enabled,
        "evolution_cycle": campaign.get("cycles_done", 0),
        "evolution_state": {
            "enabled": is_enabled,
            "status": "running" if is_enabled else "disabled",
            "detail": "Evolution is on." if is_enabled else "Evolution mode is off.",
            "campaign": campaign,
            "owner_chat_bound": bool(state.get("owner_chat_id")),
        },
    }


def _is_post_task_evolution_enabled() -> bool:
    return settings.is_enabled("OUROBOROS_POST_TASK_EVOLUTION") and os.environ["OUROBOROS_RUNTIME_MODE"] != "light"


def _read_active_transaction() -> Json | None:
    return files.read_json(CAMPAIGN_PATH).get("active_transaction")


def _close_transaction(transaction: Json, outcome: str) -> None:
    campaign = files.read_json(CAMPAIGN_PATH)
    del campaign["active_transaction"]
    is_absorbed = outcome == "absorbed"
    closed_transaction = transaction | {"cycle_outcome": outcome, "restart_verified": is_absorbed}
    history = [*campaign.get("transaction_history", []), closed_transaction]
    campaign["transaction_history"] = history[-MAX_HISTORY_LENGTH:]
    campaign["cycles_done"] = campaign.get("cycles_done", 0) + 1
    campaign.setdefault("absorbed_cycles_done", 0)
    if is_absorbed:
        campaign["absorbed_cycles_done"] += 1
    files.write_json(CAMPAIGN_PATH, campaign)
