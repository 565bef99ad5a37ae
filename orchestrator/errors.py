"""Every error that the package raises.

OrchestratorError                (a RuntimeError)
├── InputError                   (also a ValueError) the caller can fix it; exit status 2
│   ├── SettingsError
│   ├── SourceError              the clone
│   ├── DataRootError
│   └── TaskRefused              the server turned a task down
└── InfrastructureError          never a task's result; exit status 3
    ├── EngineError
    ├── BuildError
    └── SandboxError
        ├── SandboxDied
        ├── SandboxUnreachable
        ├── NotReady
        ├── LimitExceeded
        │   └── LimitReached     (also a SandboxDied)
        └── RuntimeAttestationRefused
"""

import sys
from collections.abc import Mapping
from typing import Any


class OrchestratorError(RuntimeError):
    """The base class of the package's errors.

    Args:
        cause: A one-line description of the failure.
        hint: A suggested fix, printed after `try:`.
        details: Additional text by label, such as `last output`.
    """

    def __init__(self, cause: str, *, hint: str = "", details: Mapping[str, str] | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.hint = hint
        self.details = dict(details or {})

    def __str__(self) -> str:
        rows = {f"{label}:": text for label, text in {**self.details, "try": self.hint}.items() if text}
        width = max(map(len, rows), default=0)
        indent = "\n" + " " * (width + 3)
        return self.cause + "".join(f"\n  {key:{width}} {indent.join(text.splitlines())}" for key, text in rows.items())


class InputError(OrchestratorError, ValueError):
    """The caller's input is invalid. Nothing was started or changed."""


class SettingsError(InputError):
    """The server's settings are unreadable, unsafe or not the pinned ones."""


class SourceError(InputError):
    """The clone cannot be built into an image in its current state."""


class DataRootError(InputError):
    """The data root is in use, overlaps a protected directory, or was created from another commit."""


class TaskRefused(InputError):
    """The server answered a request about a task with a client error."""

    status = 0


class InfrastructureError(OrchestratorError):
    """The engine, an image or a sandbox failed."""


class EngineError(InfrastructureError):
    """The container engine is unreachable or refused a call."""


class BuildError(InfrastructureError):
    """An image could not be pulled or built. For a task's image, `log` has the build's output."""

    log = ""


class SandboxError(InfrastructureError):
    """A sandbox failed, or is in the wrong state for the call."""


class SandboxDied(SandboxError):
    """One of a sandbox's containers has ended."""

    exit_code: int | None = None
    oom_killed = False
    # A program in the sandbox ended, and not the container from outside.
    by_itself = False


class SandboxUnreachable(SandboxError):
    """The containers run, but the server did not answer, as while it re-executes itself."""


class NotReady(SandboxError):
    """The server runs but cannot take work."""


class LimitExceeded(SandboxError):
    """A sandbox produced more than a stated limit allows."""


class LimitReached(SandboxDied, LimitExceeded):
    """A sandbox has ended at `limit`: `memory`, `pids`, `disk`, `ttl`, or `room` if the host's disk is nearly full."""

    limit = ""


class RuntimeAttestationRefused(SandboxError):
    """The running server is not the code that was asked for."""

    attestation: Mapping[str, Any] = {}


def require_posix() -> None:
    """Call this before importing the rest, which needs file locks, user ids and Unix sockets."""
    if sys.platform.startswith("win"):
        raise InfrastructureError("orchestrator does not run on Windows itself", hint="install and run it inside WSL 2")
