"""Commands in containers: beside a running server, or alone in a throwaway one."""

import re
import secrets
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

from orchestrator.engine.connection import connect
from orchestrator.engine.containers import Container
from orchestrator.engine.folder import temporary_container
from orchestrator.engine.host import Reach
from orchestrator.engine.spec import Bind, ContainerSpec
from orchestrator.errors import EngineError, SandboxDied
from orchestrator.files.disk import clear_setuid, disk_errors
from orchestrator.files.tree import Tree
from orchestrator.image.volume import shared_programs
from orchestrator.network.topology import PRIVATE
from orchestrator.options import Limits
from orchestrator.sandbox import diagnostics
from orchestrator.sandbox.launch import (
    DEFAULT_VARIABLES,
    LAUNCHER,
    USER_VARIABLES,
    Launch,
    account_files,
    control_folder,
    hosts_file,
    launcher_plan,
)
from orchestrator.sandbox.limits import ending, verdict, watch_plan
from orchestrator.waiting import Cancelled, cancel_on, cancellable, poll, raise_if_cancelled

MAX_OUTPUT = 16 << 20
CUT = "[earlier output was cut]\n"
TIMED_OUT = 124
_OUTPUT, _STREAMS = "/run/output", ("stdout", "stderr")
_EXIT_STATUS = re.compile(rb"launcher: exit status (\d{1,3})\nlauncher: verdict: ")
_INSIDE_CHARACTER = bytes(range(0x80, 0xC0))


@dataclass(frozen=True)
class Completed:
    """The result of a command, whether or not it succeeded.

    A stream over the output limit, 16 MiB by default, is reduced to a truncation marker and its end.

    Attributes:
        exit_code: The command's exit status.
        stdout: Its standard output.
        stderr: Its standard error.
        timed_out: Whether it was killed at its timeout.
        oom_killed: Whether it was killed at the memory limit.
    """

    exit_code: int
    stdout: str
    stderr: str
    timed_out: bool = False
    oom_killed: bool = False
    # The limit that ended a command of `run_once`, in the words of `LimitReached`.
    limit: str = ""

    @property
    def output(self) -> str:
        """`stdout` followed by `stderr`."""
        between = "\n" if self.stdout and self.stderr and not self.stdout.endswith("\n") else ""
        return self.stdout + between + self.stderr


@dataclass(frozen=True)
class CheckImage:
    """The image that a check runs in, and the variables that the agent had."""

    id: str
    env: Mapping[str, str] = field(default_factory=dict, repr=False)


def argv_of(command: str | Sequence[str]) -> list[str]:
    return ["sh", "-c", command] if isinstance(command, str) else list(command)


def text_of(output: bytes, most: int = MAX_OUTPUT, *, cut: bool = False) -> str:
    if cut or len(output) > most:
        return CUT + output[len(output) + len(CUT) - most :].lstrip(_INSIDE_CHARACTER).decode(errors="replace")
    return output.decode(errors="replace")


def _kept_end(file: BinaryIO) -> str:
    """What the launcher's `keep_end` has written."""
    total = int.from_bytes(file.read(8))
    ring, oldest = file.read(min(total, MAX_OUTPUT)), total % MAX_OUTPUT
    return text_of(ring[oldest:] + ring[:oldest], cut=total > MAX_OUTPUT)


def run_beside(container: Container, command: str | Sequence[str], cwd: str | None, timeout: float) -> Completed:
    started = time.monotonic()
    # The limit inside the container ends the command; ours is for a command that has defeated that one.
    # The digits of its grace are by what a cancelled command is found.
    grace = f"--kill-after=2.0{secrets.randbelow(10**12):012}"
    argv = [*LAUNCHER, "timeout", grace, str(timeout), *argv_of(command)]
    ended = threading.Event()

    def run() -> tuple[int | None, bytes, bytes]:
        try:
            return container.exec(argv, cwd, timeout + 5, MAX_OUTPUT + 1)
        finally:
            ended.set()

    def end() -> bool | None:
        container.exec(["pkill", "-f", "--", grace], None, 10, 100)
        return ended.wait(0.2) or None

    raise_if_cancelled()
    try:
        code, stdout, stderr = cancellable(run)
    except Cancelled:
        # The command may not have begun yet, or may use its grace.
        with cancel_on(None), suppress(EngineError):
            poll(end, 5)
        raise
    late = code in (None, TIMED_OUT, 137) and time.monotonic() - started >= timeout
    return Completed(TIMED_OUT if late or code is None else code, text_of(stdout), text_of(stderr), late)


def run_once(
    image: str,
    command: str | Sequence[str],
    *,
    folder: Path,
    limits: Limits,
    home: Path,
    timeout: float,
    at: str = "/work",
    env: Mapping[str, str] = {},
) -> Completed:
    """Run a command in a sealed container with no network or key. It starts in `folder`, which is mounted `at`."""
    # Refuse an unusable engine or `home` by its own name, before an error can name a path that is internal.
    connect().require_usable()
    connect().shared(home.resolve())
    with disk_errors("run a command"), ExitStack() as stack:
        stack.callback(clear_setuid, folder)
        own, container = stack.enter_context(temporary_container(home, "command"))
        Tree(folder, connect().owner).hand_over()
        control, output = control_folder(own, {}), Tree(own.path / "output", connect().owner)
        output.root.mkdir()
        for stream in _STREAMS:
            output.write(stream, b"")
        # Held open, since the command could put something else under these names.
        files = [stack.enter_context((output.root / stream).open("rb")) for stream in _STREAMS]
        writable = Bind(folder.resolve(), at, True), Bind(output.root, _OUTPUT, True)
        binds = [control, *account_files(control), *writable]
        spec = ContainerSpec(
            image, LAUNCHER, own.labels, limits, workdir=at, binds=binds, scratch=[PRIVATE], hosts=hosts_file(control)
        )
        spec = replace(spec, disk_volumes=shared_programs(image))
        plan = launcher_plan(
            limits,
            argv_of(command),
            USER_VARIABLES | dict(env),
            defaults=DEFAULT_VARIABLES,
            output=[(f"{_OUTPUT}/{stream}", MAX_OUTPUT) for stream in _STREAMS],
            ttl=timeout + 60,
            sign_off=True,
            watch=watch_plan(limits, at, _OUTPUT),
        )
        stack.callback(container.bring_up(Launch(spec, plan).start).close)
        ended = container.wait(timeout)
        state, log = container.state(), container.logs(stdout=False)
        last_words, told = verdict(log), _EXIT_STATUS.findall(log)
        if refusal := diagnostics.refusal(last_words):
            raise refusal
        code = state.exit_code if ended else TIMED_OUT
        limit = diagnostics.limit_reached(state, last_words)
        # A container that the engine has killed or lost has an exit code too, but it is not the command's. One that
        # ended as the engine crashed has the launcher's last words, and the code 255.
        if code is None or (ended and (not limit or (told and int(told[-1]) != code))):
            raise SandboxDied(f"the container {container.name} was ended from outside while its command ran")
        if not ended:
            container.remove()
        limit = limit if ending(limits, limit) else ""
        stdout, stderr = map(_kept_end, files)
        return Completed(code, stdout, stderr, not ended, state.oom_killed or limit == "memory", limit)


def require_shared(folder: Path, image: str, limits: Limits, home: Path) -> None:
    """Fail now, and not after paid work, if `run_once` could not use folders under this one."""
    engine = connect()
    engine.shared(folder.resolve())
    if engine.reach is not Reach.NATIVE and not engine.own_container:
        with tempfile.TemporaryDirectory(prefix=".probe-", dir=folder) as probe:
            run_once(image, "touch seen", folder=Path(probe), limits=limits, home=home, timeout=60)
            if not Tree(Path(probe)).exists("seen"):
                raise engine.cannot_see(folder)
