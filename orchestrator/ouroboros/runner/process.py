"""`IsolatedServer.proc`: the liveness members of `subprocess.Popen`, for a server in a sandbox."""

import signal
from typing import NoReturn

from orchestrator.errors import InputError
from orchestrator.sandbox.handle import Handle

_KILLED_EXIT_CODE = 128 + signal.SIGKILL


class ServerProcess:
    """Report whether a server's sandbox has exited, and with which code. This is the type of `IsolatedServer.proc`."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self.returncode: int | None = None

    def poll(self) -> int | None:
        """Return None while the sandbox runs, else its exit code. After `stop`, an unread code is 137."""
        if self.returncode is None:
            self.returncode = self._read_exit_code()
        return self.returncode

    def _read_exit_code(self) -> int | None:
        if self._handle.stopped:
            return _KILLED_EXIT_CODE
        state = self._handle.containers["sandbox"].state()
        if state.running:
            return None
        return _KILLED_EXIT_CODE if state.exit_code is None else state.exit_code

    @property
    def pid(self) -> NoReturn:
        raise InputError(
            "proc.pid is not available: the server runs in a container's PID namespace",
            hint="server.exec() to inspect its processes, and server.stop() to end them",
        )
