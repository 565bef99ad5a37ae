"""`IsolatedServer.stop_grace_sec`: the time between SIGTERM and SIGKILL for the server's process."""

import math

from orchestrator.errors import InputError
from orchestrator.network.topology import PRIVATE
from orchestrator.sandbox.handle import GracePeriod

# The grace period that the launcher applies by itself.
DEFAULT_GRACE_SECONDS = 5.0


def validate_grace(grace_seconds: float) -> None:
    """Raise `InputError` unless `grace_seconds` is a finite number, 0 or more."""
    if not isinstance(grace_seconds, int | float) or not 0 <= grace_seconds < math.inf:
        raise InputError(f"stop_grace_sec must be a finite number of seconds, 0 or more, not {grace_seconds!r}")


def make_grace_period(grace_seconds: float) -> GracePeriod | None:
    """Return the argument of `Handle.stop` that applies `grace_seconds`."""
    validate_grace(grace_seconds)
    if grace_seconds == DEFAULT_GRACE_SECONDS:
        return None
    return GracePeriod(grace_seconds, pid_file=f"{PRIVATE}/server.pid")
