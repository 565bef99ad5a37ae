"""The server's evolution state, read from and seeded into its data root."""

import json
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.files.subfolder import inside
from orchestrator.files.tree import Tree
from orchestrator.files.untrusted_json import parse_json
from orchestrator.ouroboros.policy.values import count
from orchestrator.sandbox.data_root import GIT

STATE = "state/state.json"
CAMPAIGN = "state/evolution_campaign.json"
COUNTER = "state/post_task_evolution_counter.json"
REQUEST = "state/post_task_evolution_request.json"
# Without it, a server that has restarted gives itself a chat turn, which counts as a task. Each boot removes it.
NO_CHAT_TURN = "state/owner_restart_no_resume.flag"
RESTART_MARKER = "state/pending_restart_verify.json"
# The number is the process ID of the claim's holder, and is above the maximum on Linux.
CLAIMED_RESTART_MARKER = "state/pending_restart_verify.claimed.4194305.json"
# With these files, the next boot moves the repository to a candidate commit, or exits if that move has failed.
_PENDING_ADOPTION = (f"{GIT}/ouroboros-body-adoption", "state/body_adoption/handoff.json")
_MAX_STATE_FILE = 32 << 20


def read_state(data_root: Path | str, name: str) -> dict[str, Any]:
    """One of the server's state files; empty if it is missing, torn or not an object."""
    root = Path(data_root)
    value = parse_json(Tree(root).read(inside(root, name), _MAX_STATE_FILE) or b"")
    return value if isinstance(value, dict) else {}


def end_requested_cycle(data: Tree) -> None:
    """Keep the next boot from starting the cycle that a task had asked for. A standing campaign goes on."""
    if (state := read_state(data.root, STATE)).get("post_task_autostop"):
        data.write(STATE, json.dumps(state | {"evolution_mode_enabled": False, "post_task_autostop": False}).encode())


def abandon_cycle(data: Tree, reason: str) -> None:
    """Close the open transaction as the server closes one whose commit is gone, and start no other in its place."""
    campaign = read_state(data.root, CAMPAIGN)
    if isinstance(opened := campaign.pop("active_transaction", None), dict):
        closed = opened | {"cycle_outcome": "abandoned", "abandoned_reason": reason, "restart_required": False}
        campaign["transaction_history"] = [*transactions(campaign), closed]
        # Or the next cycle that is absorbed would tick off what this one was for.
        campaign.pop("post_task_backlog_id", None)
        data.write(CAMPAIGN, json.dumps(campaign).encode())
    for path in RESTART_MARKER, CLAIMED_RESTART_MARKER, REQUEST, *_PENDING_ADOPTION:
        data.remove(path)
    end_requested_cycle(data)


def set_absorbed_cycles(data: Tree, number: int) -> None:
    if (campaign := read_state(data.root, CAMPAIGN)) or number:
        # The server takes a paused campaign up again, but would replace one without a status, and count from 0.
        campaign = {"id": secrets.token_hex(4), "status": "paused", **campaign, "absorbed_cycles_done": number}
        data.write(CAMPAIGN, json.dumps(campaign).encode())


def turn_evolution_off(data: Tree) -> None:
    if (state := read_state(data.root, STATE)).get("evolution_mode_enabled"):
        data.write(STATE, json.dumps(state | {"evolution_mode_enabled": False}).encode())


def transactions(campaign: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The campaign's ended transactions, oldest first. The server keeps only the last 50."""
    history = campaign.get("transaction_history")
    return [entry for entry in history if isinstance(entry, dict)] if isinstance(history, list) else []


def summarise(campaign: Mapping[str, Any], counter: Mapping[str, Any]) -> dict[str, Any]:
    ended = transactions(campaign)
    return {
        "present": bool(campaign),
        **{key: str(campaign.get(key) or "") for key in ("status", "source")},
        "active_transaction": isinstance(campaign.get("active_transaction"), dict),
        "absorbed_cycles_done": count(campaign.get("absorbed_cycles_done")),
        "history_len": len(ended),
        "newest_outcome": str(ended[-1].get("cycle_outcome") or "") if ended else "",
        "post_task_counter": count(counter.get("n")),
    }


def campaign_summary(data_root: Path | str) -> dict[str, Any]:
    """Read the state of a server's evolution campaign.

    Args:
        data_root: The server's data root.

    Returns:
        A dict with `present`, `status`, `source`, `active_transaction`, `absorbed_cycles_done`, `history_len`,
        `newest_outcome` and `post_task_counter`.
    """
    return summarise(read_state(data_root, CAMPAIGN), read_state(data_root, COUNTER))


def absorbed_cycles_done(data_root: Path | str) -> int:
    """Count the evolution cycles that a server has absorbed.

    Args:
        data_root: The server's data root.

    Returns:
        The count, or 0 if there is no campaign.
    """
    return count(read_state(data_root, CAMPAIGN).get("absorbed_cycles_done"))


def absorb_idle_reason(campaign: Mapping[str, Any], history_len_at_start: int = 0) -> str:
    """Explain why an idle server has absorbed no cycle.

    | Reason | Meaning |
    |---|---|
    | `campaign_paused`, `campaign_stopped`, `campaign_completed` | The campaign is not active |
    | `no_promotion` | There is no campaign, although a task was counted |
    | `no_decision` | There is no campaign, and no task was counted |
    | `cycle_no_op`, `cycle_not_absorbed` | A cycle has ended since the wait began |
    | `cycle_not_enqueued` | No cycle has ended since the wait began |

    Args:
        campaign: The result of `campaign_summary`.
        history_len_at_start: The summary's `history_len` when the wait began.

    Returns:
        One of the reasons above.
    """
    status, absent = campaign.get("status"), not campaign.get("present")
    reasons = {
        f"campaign_{status}": status in ("paused", "stopped", "completed"),
        "no_promotion": absent and campaign.get("post_task_counter"),
        "no_decision": absent,
        "cycle_not_enqueued": count(campaign.get("history_len")) <= count(history_len_at_start),
        "cycle_no_op": campaign.get("newest_outcome") == "no_op",
    }
    return next((reason for reason, holds in reasons.items() if holds), "cycle_not_absorbed")
