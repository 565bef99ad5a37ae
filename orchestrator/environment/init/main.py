"""Sets the container up, does what the controller asks, and ends with it.

Root in the container can neither signal process 1, nor trace or slow a process that has a capability which it lacks.
When process 1 exits, the kernel ends every other. It imports nothing once a command has run.
"""

from __future__ import annotations

import ctypes
import os
import signal
import threading
import time
from contextlib import suppress

from watch import Watch

from . import commands, network, processes
from .channel import CHUNK, Channel, Stream, in_background
from .commands import LIBC

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_PR_SET_DUMPABLE, _PR_CAPBSET_DROP, _NET_ADMIN = 4, 24, 12
_TICK = 0.1
# As for a sandbox's launcher: a crashed engine may never close the lifeline, or send a plan.
_SILENCE, _PLAN_SECONDS = 300, 45
_REFUSED = 78


def _end(code: int, last_words: str = "") -> NoReturn:
    try:
        if last_words:
            os.set_blocking(2, False)
            os.write(2, f"launcher: {last_words}\n".encode(errors="replace"))
    finally:
        os._exit(code)


def _write_all(content: bytes) -> None:
    rest = memoryview(content)
    while rest:
        rest = rest[os.write(1, rest) :]


def _withhold_net_admin() -> None:
    """From all that this thread starts, and the threads that it makes. Old engines let it be inherited too."""
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    failed = LIBC.prctl(_PR_CAPBSET_DROP, _NET_ADMIN, 0, 0, 0) or LIBC.capget(header, sets)
    sets[2] = sets[5] = 0
    if failed or LIBC.capset(header, sets):
        _end(_REFUSED, f"cannot drop a capability: {os.strerror(ctypes.get_errno())}")


class Init:
    def __init__(self) -> None:
        self._channel = Channel(_write_all, self._serve, 2)
        self._silence, self._expires = float(_SILENCE - _PLAN_SECONDS), float("inf")
        self._watch: Watch | None = None

    def run(self) -> NoReturn:
        in_background(self._listen)
        while True:
            time.sleep(_TICK)
            # Counted in ticks, which a sleeping laptop does not make.
            self._silence += _TICK
            if self._silence > _SILENCE:
                _end(137)
            if time.clock_gettime(time.CLOCK_BOOTTIME) > self._expires:
                _end(137, "verdict: ttl")
            if self._watch and (limit := self._watch.look()):
                _end(137, f"verdict: {limit}")

    def _listen(self) -> None:
        try:
            while received := os.read(0, CHUNK):
                self._silence = 0
                self._channel.feed(received)
        finally:
            _end(137)

    def _serve(self, stream: Stream, request: dict[str, Any]) -> None:
        match request.pop("do"):
            case "begin":
                self._begin(request)
            case "run":
                commands.run(stream, request)
                return
            case "end":
                stream.tell(is_killed=commands.end(request["number"]))
                return
            case "settle":
                processes.settle(request["seconds"])
            case "kill":
                processes.kill(lambda: processes.running(**request))
            case "stat":
                with suppress(OSError):
                    found = os.stat(request["path"])
                    stream.tell(fields=tuple(found), mtime_ns=found.st_mtime_ns)
                    return
            case "breaches":
                noted = self._watch.last_breach if self._watch else {}
                stream.tell(ago={limit: time.monotonic() - moment for limit, moment in noted.items()})
                return
        stream.tell(done=True)

    def _begin(self, plan: dict[str, Any]) -> None:
        self._expires, watched = time.clock_gettime(time.CLOCK_BOOTTIME) + plan["ttl"], plan["watch"]
        try:
            for path, text in plan["files"].items():
                os.makedirs(os.path.dirname(path), exist_ok=True)
                with open(path, "w", encoding="utf-8") as file:
                    file.write(text)
            for path, mode in plan["folders"].items():
                os.makedirs(path, exist_ok=True)
                if mode:
                    os.chmod(path, mode)
            watch = Watch(watched["roots"], watched["disk"], "", time.time_ns())
            if ignored := watch.cgroup.unenforced(watched["enforced"]):
                _end(_REFUSED, " ".join(["verdict: unenforced", *ignored]))
            self._watch = watch
            if address := plan["address"]:
                tun = network.make_interface(address, plan["router"])
                network.Interface(self._channel, tun, address, plan["router"]).start()
            for port in plan["loopback"]:
                in_background(network.serve_loopback, self._channel, network.listen(("127.0.0.1", port)))
            for path, port in plan["inward"].items():
                in_background(network.serve_inward, network.listen(path), port)
                os.chmod(path, 0o666)
        except OSError as error:
            _end(_REFUSED, f"cannot set the container up: {error}")


def main() -> NoReturn:
    try:
        LIBC.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
        # Process 1 gets no signal from inside for which it has no handler. Ignoring its children collects them.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        threading.stack_size(512 << 10)
        _withhold_net_admin()
        Init().run()
    except BaseException as error:
        _end(_REFUSED, repr(error))
