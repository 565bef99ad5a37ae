"""One container of an environment, and the calls that its process 1 answers."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from orchestrator.engine.containers import Container
from orchestrator.engine.lifeline import Lifeline
from orchestrator.engine.spec import ContainerSpec
from orchestrator.environment.init.channel import CHUNK, DATA, END, ERRORS, HEARTBEAT, MESSAGE, Channel, Stream
from orchestrator.errors import EngineError, InputError, LimitExceeded, OrchestratorError, SandboxDied, SandboxError
from orchestrator.files.untrusted_json import parse_json
from orchestrator.options import Limits
from orchestrator.sandbox import diagnostics
from orchestrator.sandbox.limits import verdict
from orchestrator.waiting import CANCEL_SECONDS, cancel_on, raise_if_cancelled

# All that is ours in a container lies here, on read-only volumes but for `state` and `sockets`.
RUNTIME = "/.orchestrator"
TOOLS = f"{RUNTIME}/bin"
# For the end of a PATH: `sh`, `bash` and `env`, for an image that lacks them.
SHELLS = f"{RUNTIME}/shell"
INIT = (f"{RUNTIME}/libexec/init", "-I", "-S", "-X", "utf8", "-c", "from init.main import main; main()")
_ANSWER_SECONDS = 60

# Is given each piece of output, and whether it is from the standard error.
Sink = Callable[[bytes, bool], None]


@dataclass(frozen=True)
class Invocation:
    """When one that `is_service` ends, so does all that it has started."""

    argv: Sequence[str]
    user: str
    cwd: str
    env: Mapping[str, str] = field(repr=False)
    is_service: bool = False


def tool(name: str, *arguments: str, user: str = "0") -> Invocation:
    """One of the runtime's programs, which none of the image's variables can disturb."""
    return Invocation([f"{TOOLS}/{name}", *arguments], user, "/", {"PATH": TOOLS})


class ServiceContainer:
    """`serve` gets what the container asks of the network."""

    def __init__(self, container: Container, name: str, limits: Limits, serve: Callable[[Stream, Any], None]) -> None:
        self.container, self._name, self.limits = container, name, limits
        self._channel = Channel(self._write, serve, 1)
        self._lifeline: Lifeline | None = None
        self._reader = threading.Thread(target=self._read, name="channel", daemon=True)
        self._last_words, self._is_ready, self._is_stopped = b"", False, False

    def start(self, spec: ContainerSpec, plan: Mapping[str, Any]) -> None:
        def attach(container: Container) -> Lifeline:
            container.create(spec)
            return container.attach(with_output=True)

        self._lifeline = self.container.bring_up(attach)
        self._reader.start()
        self.container.start()
        self._lifeline.keep_alive(HEARTBEAT)
        self.ask("begin", **plan)
        self._is_ready = True

    def hang_up(self) -> None:
        """This ends the container, even if the engine answers no more."""
        self._is_stopped = True
        if self._lifeline:
            self._lifeline.hang_up()
            if self._reader.is_alive():
                self._reader.join()
            self._lifeline.close()

    def check(self) -> None:
        if self._is_stopped:
            raise SandboxError(f"sandbox {self._name} has been stopped")
        if not self._channel.closed:
            return
        self.container.wait(5)
        words = verdict(self._last_words)
        died = diagnostics.death(
            self._name, "sandbox", self.container.state(), words, self.limits, was_ready=self._is_ready
        )
        died.details["last output"] = "" if words else diagnostics.last_lines(self._last_words)
        raise died

    def ask(self, do: str, **request: Any) -> dict[str, Any]:
        with self._open(do, request) as stream:
            return self._answer(stream)

    def run(
        self,
        command: Invocation,
        sink: Sink,
        feed: Iterable[bytes] = (),
        timeout: float | None = None,
        *,
        sink_may_block: bool = False,
    ) -> int | None:
        """Its exit code, or None if its time ran out. Unless it has ended by itself, its whole tree is killed."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        failures: list[BaseException] = []
        with self._open("run", vars(command) | {"argv": list(command.argv), "env": dict(command.env)}) as stream:
            with cancel_on(None):
                number = self._answer(stream)["number"]
            feeder = threading.Thread(target=_feed, args=[stream, feed, failures], daemon=True)
            feeder.start() if feed else feeder.run()

            def expire() -> None:
                if not stream.closed:
                    with suppress(OrchestratorError):
                        self.ask("end", number=number)

            # While this thread is in the sink, another has to keep the time.
            timer = threading.Timer(min(deadline - time.monotonic(), threading.TIMEOUT_MAX), expire)
            timer.daemon = True
            try:
                if sink_may_block and timeout is not None:
                    timer.start()
                if (status := self._follow(stream, sink, deadline)) is None:
                    # A command that exited before the deadline reports its status once its output is drained.
                    is_killed = self.ask("end", number=number).get("is_killed")
                    status = self._follow(stream, sink, time.monotonic() + (1 if is_killed else _ANSWER_SECONDS))
            except BaseException:
                with cancel_on(None), suppress(SandboxError):
                    self.ask("end", number=number)
                raise
            finally:
                timer.cancel()
        if failures:
            raise failures[0]
        if status is None or status.get("is_killed"):
            return None
        return int(status.get("exit_code", 137))

    def _open(self, do: str, request: Mapping[str, Any]) -> Stream:
        raise_if_cancelled()
        self.check()
        try:
            return self._channel.open(do=do, **request)
        except ValueError as error:
            raise InputError(f"the command and its variables are too long: {error}") from None

    def _follow(self, stream: Stream, sink: Sink, deadline: float) -> dict[str, Any] | None:
        """Pass output to `sink` and return the command's status message, or None at `deadline`."""
        while received := self._receive(stream, deadline):
            if received[0] == MESSAGE:
                return _message(received[1])
            sink(received[1], received[0] == ERRORS)
        return None

    def _answer(self, stream: Stream) -> dict[str, Any]:
        if not (received := self._receive(stream, time.monotonic() + _ANSWER_SECONDS)):
            raise SandboxError(f"sandbox {self._name} did not answer in {_ANSWER_SECONDS} s")
        return _message(received[1])

    def _receive(self, stream: Stream, deadline: float) -> tuple[int, bytes] | None:
        # All of a closed stream has arrived, however late it is read.
        while (left := deadline - time.monotonic()) > 0 or stream.closed:
            raise_if_cancelled()
            with suppress(TimeoutError):
                if received := stream.receive(min(left, CANCEL_SECONDS)):
                    return received
                self.check()
                raise LimitExceeded(f"sandbox {self._name} is at a limit, and could not start a process")
        return None

    def _write(self, content: bytes) -> None:
        assert self._lifeline
        try:
            self._lifeline.send(content)
        except EngineError:
            # Half a frame may have gone out.
            self._lifeline.hang_up()
            raise BrokenPipeError from None

    def _read(self) -> None:
        assert self._lifeline
        try:
            with suppress(ValueError):
                for is_error, content in self._lifeline.output():
                    if is_error:
                        self._last_words = (self._last_words + content)[-4096:]
                    else:
                        self._channel.feed(content)
        finally:
            self._channel.close()
            self._lifeline.hang_up()


class Background:
    """A command that runs while its caller goes on. The end of its output is kept."""

    def __init__(self, keep: int = 1 << 20) -> None:
        self.output, self._keep = bytearray(), keep
        self.exit_code: int | None = None

    @property
    def has_ended(self) -> bool:
        return self.exit_code is not None

    def start(self, container: ServiceContainer, command: Invocation) -> None:
        def keep(content: bytes, _is_error: bool) -> None:
            self.output += content
            del self.output[: -self._keep]

        def run() -> None:
            try:
                self.exit_code = container.run(command, keep)
            except OrchestratorError:
                self.exit_code = 137

        threading.Thread(target=run, name="background", daemon=True).start()


def _message(content: bytes) -> dict[str, Any]:
    if not isinstance(message := parse_json(content), dict):
        raise SandboxDied("a sandbox's first process has sent nonsense")
    return message


def _feed(stream: Stream, feed: Iterable[bytes], failures: list[BaseException]) -> None:
    try:
        for content in feed:
            for start in range(0, len(content), CHUNK):
                stream.send(DATA, content[start : start + CHUNK])
    except BrokenPipeError:
        pass
    except BaseException as error:
        failures.append(error)
    with suppress(BrokenPipeError):
        stream.send(END)
