"""Runs a command for the controller.

Each has a supervisor, which adopts its orphans, so that a time-out finds the whole tree. When a command ends by
itself, what it has left in the background lives on.
"""

from __future__ import annotations

import ctypes
import os
import select
import signal
import time
from contextlib import suppress

from . import processes
from .accounts import account_of, read_table
from .channel import CHUNK, DATA, END, ERRORS, Stream, in_background

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

LIBC = ctypes.CDLL(None, use_errno=True)
_PR_SET_CHILD_SUBREAPER = 36
_KILLED = 128 + signal.SIGKILL
# The most that a pipe can hold.
_PIPE_BYTES = 1 << 20
_STATUS = 3
# After a command exits, a child such as `tee` may still hold its output. `docker exec` waits 2 s for end of file, and
# up to 4 s while output arrives.
_DRAIN_IDLE_TIMEOUT = 2
_DRAIN_TIMEOUT = 4
_running: dict[int, _Command] = {}


def run(stream: Stream, request: dict[str, Any]) -> None:
    """The stream brings the input, and takes a number for `end`, both outputs and then the exit code."""
    (stdin, feed), *pipes = (os.pipe() for _ in range(4))
    inner = [stdin, *(write for _, write in pipes)]
    try:
        if not (supervisor := os.fork()):
            _supervise(request, inner)
    except OSError:
        for descriptor in feed, *(read for read, _ in pipes):
            os.close(descriptor)
        raise
    finally:
        for descriptor in inner:
            os.close(descriptor)
    # Until the command's process exists, `end` would find nothing to kill.
    os.read(pipes[-1][0], 1)
    command = _Command(stream, supervisor, *(read for read, _ in pipes))
    _running[supervisor] = command
    with suppress(OSError):
        stream.tell(number=supervisor)
    if not in_background(command.listen, feed):
        os.close(feed)
        # At the process limit. The result is exit code 137, not a timeout.
        command.kill(is_requested=False)
    command.report()


def end(number: int) -> bool:
    """Kill the command `number` and its descendants. Return False, and kill nothing, if it has already exited."""
    command = _running.get(number)
    return command is not None and command.kill(is_requested=True)


class _Command:
    def __init__(self, stream: Stream, supervisor: int, stdout: int, stderr: int, status: int) -> None:
        self._stream = stream
        self._supervisor = supervisor
        self._status = status
        # The frame kind of each output pipe that has not reached end of file.
        self._kinds = {stdout: DATA, stderr: ERRORS}
        self._is_killed = False

    def kill(self, *, is_requested: bool) -> bool:
        """Kill the process tree. Return whether the controller's request (`is_requested`) ended a running command."""
        with suppress(ProcessLookupError):
            # A running supervisor would exit with the command, and its other descendants would move to PID 1.
            os.kill(self._supervisor, signal.SIGSTOP)
            self._is_killed = is_requested
            processes.kill(lambda: processes.descendants(self._supervisor))
            os.kill(self._supervisor, signal.SIGCONT)
        return self._is_killed

    def listen(self, feed: int) -> None:
        """What a command has left in the background may hold its input open, and never read it."""
        os.set_blocking(feed, False)
        writable = select.poll()
        writable.register(feed, select.POLLOUT)
        with suppress(OSError):
            while (received := self._stream.receive()) and received[0] != END:
                rest = memoryview(received[1])
                while rest and not self._stream.closed:
                    if writable.poll(50):
                        rest = rest[os.write(feed, rest) :]
        os.close(feed)

    def report(self) -> None:
        """Send the output and then the exit code, and close the stream."""
        while self._status not in self._forward_output(None, self._status):
            pass
        _running.pop(self._supervisor, None)
        status = os.read(self._status, 1)
        os.close(self._status)
        self._drain_output()
        with suppress(OSError):
            self._stream.tell(exit_code=status[0] if status else _KILLED, is_killed=self._is_killed)
        self._stream.close()
        # Discard later output. Closing the pipes would kill a background server with SIGPIPE when it logs.
        while self._kinds:
            self._forward_output(None)

    def _drain_output(self) -> None:
        """Forward the output of an exited command until end of file, `_DRAIN_IDLE_TIMEOUT` or `_DRAIN_TIMEOUT`."""
        # A slow reader can block this call, so the timeouts start after it.
        self._forward_output(0, max_bytes=_PIPE_BYTES)
        deadline = time.monotonic() + _DRAIN_TIMEOUT
        while self._kinds and not self._is_killed and (remaining := deadline - time.monotonic()) > 0:
            if not self._forward_output(min(remaining, _DRAIN_IDLE_TIMEOUT)):
                return

    def _forward_output(self, timeout: float | None, *other_descriptors: int, max_bytes: int = CHUNK) -> set[int]:
        """Poll the output pipes and `other_descriptors`, forward one read of each pipe, and return the ready ones."""
        poller = select.poll()
        for descriptor in *self._kinds, *other_descriptors:
            poller.register(descriptor, select.POLLIN)
        ready = {descriptor for descriptor, _ in poller.poll(None if timeout is None else timeout * 1000)}
        for descriptor in sorted(ready & self._kinds.keys()):
            if chunk := os.read(descriptor, max_bytes):
                with suppress(OSError):
                    self._stream.send(self._kinds[descriptor], chunk)
            else:
                del self._kinds[descriptor]
                os.close(descriptor)
        return ready


def _supervise(request: dict[str, Any], descriptors: list[int]) -> NoReturn:
    try:
        for number, descriptor in enumerate(descriptors):
            os.dup2(descriptor, number, inheritable=number != _STATUS)
        os.closerange(_STATUS + 1, 1 + max(map(int, os.listdir("/proc/self/fd"))))
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        if not (command := os.fork()):
            _execute(request)
        os.closerange(0, _STATUS)
        while (ended := os.wait())[0] != command:
            pass
        if request.get("is_service"):
            processes.kill(lambda: processes.descendants(os.getpid()))
        code = os.waitstatus_to_exitcode(ended[1])
        os.write(_STATUS, bytes([code if code >= 0 else 128 - code]))
    finally:
        os._exit(0)


def _execute(request: dict[str, Any]) -> NoReturn:
    argv, code = request["argv"], 126
    try:
        os.write(_STATUS, b"\0")
        os.setsid()
        for number in signal.SIGPIPE, signal.SIGXFSZ:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        account = account_of(request["user"], read_table("/etc/passwd"), read_table("/etc/group"))
        for stream in range(3):
            # Or it could not open /dev/stdout.
            os.fchown(stream, account.uid, -1)
        os.chdir(request["cwd"])
        os.setgroups(account.groups)
        os.setgid(account.gid)
        os.setuid(account.uid)
        code = 127
        os.execvpe(argv[0], argv, {"HOME": account.home, **request["env"]})
    except (OSError, LookupError, ValueError, OverflowError) as error:
        where = request["cwd"] if code == 126 else argv[0]
        words = f"{where}: {error.strerror}" if isinstance(error, OSError) else str(error)
        os.write(2, f"{words}\n".encode(errors="replace"))
        code = code if isinstance(error, FileNotFoundError) else 126
    finally:
        os._exit(code)
