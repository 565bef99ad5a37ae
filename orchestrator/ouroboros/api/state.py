"""What `/api/state` says about whether the server can take work."""

from collections.abc import Mapping
from typing import Any

from orchestrator.errors import NotReady
from orchestrator.ouroboros.policy.values import count
from orchestrator.text import one_line


def supervisor_state_is_ready(state: Mapping[str, Any]) -> bool:
    """Check whether a server can accept tasks.

    Args:
        state: The JSON body of `GET /api/state`.

    Returns:
        True if the supervisor is ready, reports no error, and has a live worker.
    """
    workers = count(state.get("workers_total"))
    alive = count(state.get("workers_alive", workers))
    return bool(state.get("supervisor_ready")) and not state.get("supervisor_error") and min(workers, alive) > 0


def is_idle(state: Mapping[str, Any]) -> bool:
    return supervisor_state_is_ready(state) and not (
        count(state.get("pending_count")) or count(state.get("running_count"))
    )


def raise_if_failed(state: Mapping[str, Any]) -> None:
    if error := state.get("supervisor_error"):
        raise NotReady(f"the server's supervisor failed: {one_line(str(error), 500)}")
