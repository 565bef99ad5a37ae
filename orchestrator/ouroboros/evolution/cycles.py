"""Whether an evolution cycle is under way, and the wait for one to be absorbed."""

import time
from dataclasses import dataclass
from typing import Any, Self

from orchestrator.ouroboros.api.client import RunningServer
from orchestrator.ouroboros.api.state import is_idle, raise_if_failed, supervisor_state_is_ready
from orchestrator.ouroboros.evolution.campaign import (
    CAMPAIGN,
    COUNTER,
    REQUEST,
    absorb_idle_reason,
    read_state,
    summarise,
    transactions,
)
from orchestrator.ouroboros.policy.values import count, field_of
from orchestrator.text import one_line
from orchestrator.waiting import poll

# What one of a caller's `idle_polls` stands for, however often we look.
IDLE_PERIOD = 5.0
# A supervisor takes a request within about a second.
CYCLE_START_TIMEOUT = 12.0
# In `evolution_state`, for a cycle whose task is in the queue and will stay there.
_PAUSED_STATUSES = ("budget_stopped", "state_unknown")


@dataclass(frozen=True)
class Observation:
    requested: bool
    campaign: dict[str, Any]
    state: dict[str, Any]

    @classmethod
    def of(cls, server: RunningServer, timeout: float = 10) -> Self:
        # The files first: once they show an absorb, any state read later is that of the new process.
        data = server.handle.data
        seen = cls(data.exists(REQUEST), read_state(data.root, CAMPAIGN), server.state(timeout))
        raise_if_failed(seen.state)
        return seen

    @property
    def in_cycle(self) -> bool:
        """A campaign that was paused in a cycle stays in it for good."""
        return isinstance(self.campaign.get("active_transaction"), dict)

    @property
    def is_quiet(self) -> bool:
        """Whether the server is idle, with no cycle running or on its way."""
        # Between taking a request and opening a transaction, the only sign of the cycle is `evolution_enabled`.
        coming = self.campaign.get("status") == "active" and (self.in_cycle or self.state.get("evolution_enabled"))
        return is_idle(self.state) and not (self.requested or coming)

    @property
    def is_cycle_waiting(self) -> bool:
        """Whether a cycle is requested or paused, although the server has nothing else to do."""
        if self.is_quiet or not supervisor_state_is_ready(self.state) or count(self.state.get("running_count")):
            return False
        if field_of(self.state, "evolution_state", "status") in _PAUSED_STATUSES:
            return True
        return is_idle(self.state) and not self.in_cycle

    @property
    def server_reason(self) -> str:
        """The server's own account of where evolution stands."""
        parts = [field_of(self.state, "evolution_state", name) for name in ("status", "detail")]
        parts.append(field_of(self.campaign, "pause_reason"))
        return one_line(": ".join(filter(None, parts)), 500) or "the server gives no reason"


class CycleStartMonitor:
    """Tells a cycle that cannot start from one that the supervisor will start on its next pass."""

    def __init__(self) -> None:
        self._waiting_since: float | None = None

    def is_blocked(self, observation: Observation) -> bool:
        if not observation.is_cycle_waiting:
            self._waiting_since = None
            return False
        self._waiting_since = self._waiting_since or time.monotonic()
        return time.monotonic() > self._waiting_since + CYCLE_START_TIMEOUT


def _ids(campaign: dict[str, Any]) -> list[str]:
    return [str(entry.get("transaction_id") or entry) for entry in transactions(campaign)]


def wait_for_absorb(
    server: RunningServer, prev_sha: str, prev_absorbed: int, timeout: float, idle_grace: float, idle_polls: int
) -> dict[str, Any]:
    root = server.handle.data.root
    known = set(_ids(read_state(root, CAMPAIGN)))
    proof_from = time.monotonic() + idle_grace
    needed = (max(1, idle_polls) - 1) * IDLE_PERIOD
    last: dict[str, Any] = {}
    monitor = CycleStartMonitor()

    def look() -> str | None:
        nonlocal proof_from
        seen = Observation.of(server, min(timeout + 1, 10))
        summary = summarise(seen.campaign, read_state(root, COUNTER))
        sha, cycles = str(seen.state.get("sha") or ""), summary["absorbed_cycles_done"]
        last.update(new_sha=sha, cycles=cycles, campaign=summary)
        if cycles > prev_absorbed and sha not in ("", prev_sha) and supervisor_state_is_ready(seen.state):
            return "absorbed"
        if monitor.is_blocked(seen):
            last["detail"] = seen.server_reason
            return "cycle_not_started"
        if cycles > prev_absorbed or not seen.is_quiet:
            proof_from = max(proof_from, time.monotonic() + 0.5)
        if time.monotonic() < proof_from + needed:
            return None
        return absorb_idle_reason(summary, sum(each in known for each in _ids(seen.campaign)))

    reason = poll(look, timeout) or "timeout"
    return {"absorbed": reason == "absorbed", "reason": reason, **last}
