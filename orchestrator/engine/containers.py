"""Containers and the volumes between them."""

import struct
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import IO, Any

from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_fixed

from orchestrator.engine.connection import Engine, NoAnswer, Refused, translated
from orchestrator.engine.lifeline import Lifeline
from orchestrator.engine.spec import ContainerSpec, config, volume_options
from orchestrator.errors import EngineError
from orchestrator.waiting import cancel_on, cancellable, poll

_MISSING, _CONFLICT, _UNCHANGED = 404, 409, 304
_FRAME = struct.Struct(">4xI")
# Podman accepts a second call for the same volume, but not two at once.
_creating_volume = threading.Lock()


class _AttachLost(NoAnswer):
    """A container could not be attached to, and has been removed."""


@dataclass(frozen=True)
class ContainerState:
    status: str
    exit_code: int | None = None
    oom_killed: bool = False
    finished: str = ""
    port: int = 0

    @property
    def running(self) -> bool:
        return self.status in ("running", "paused")


def explain_other_directory(path: Path) -> str:
    """Return the error message for a mount source at which the engine has another directory than the host."""
    return f"the engine sees another folder at {path}; use one that it shares with this machine"


def _unframed(stream: bytes) -> bytes:
    """The content of a log's frames. The SDK's own reader copies the rest of the log for each line."""
    content, view, position = bytearray(), memoryview(stream), 0
    while (start := position + _FRAME.size) <= len(stream):
        position = start + _FRAME.unpack_from(stream, position)[0]
        content += view[start:position]
    return bytes(content)


# Names are unique to a sandbox, so asking twice is safe for every call that carries one.
_again_if_unanswered = retry(
    retry=retry_if_exception_type(NoAnswer),
    stop=stop_after_attempt(4),
    wait=wait_fixed(0.1),
    reraise=True,
)


@dataclass(frozen=True)
class Container:
    """A container by its name, whether or not it exists."""

    engine: Engine
    name: str

    @_again_if_unanswered
    def create(self, plan: ContainerSpec) -> None:
        if self.engine.host.podman:
            self._create_volumes(plan)
        try:
            with translated(f"create {self.name}", ignore=(_CONFLICT,)):
                self.engine.api.create_container_from_config(config(self.engine, plan), self.name)
                return
        except Refused as refusal:
            # Podman has no status of its own for a name that is taken.
            if "already in use" not in refusal.cause:
                raise self._explained(refusal, plan) from None
        # An earlier try got through. The engine reserves the name before the container can be found by it.
        if not poll(lambda: self.state().status != "missing" or None, 30):
            raise EngineError(f"the engine holds the name {self.name} but has no such container")

    def _create_volumes(self, plan: ContainerSpec) -> None:
        """Left to itself, Podman makes a mount's volume on the disk, with no limit and no label."""
        for name in plan.volumes:
            create_volume(self.engine, name, plan.labels, volume_options(self.engine, plan))

    def _explained(self, refusal: Refused, plan: ContainerSpec) -> EngineError:
        """A refusal that names a folder of ours means that the engine does not have it."""
        sources = [bind.source for bind in plan.binds if bind.source.exists()]
        # A source inside another also matches that one, as its prefix.
        match sorted(source for source in sources if str(self.engine.shared(source)) in refusal.cause):
            case [missing]:
                return self.engine.cannot_see(missing, refusal.cause)
            case [outer, *_]:
                return EngineError(explain_other_directory(outer), details={"error": refusal.cause})
        return refusal

    def attach(self, *, with_output: bool = False) -> Lifeline:
        try:
            # Output that nobody reads would block the container. Podman sends it unless told not to.
            streams = {"stdin": 1, "stdout": int(with_output), "stderr": int(with_output), "stream": 1}
            with translated(f"attach to {self.name}"):
                return Lifeline(self.engine.api.attach_socket(self.name, params=streams))
        except NoAnswer as error:
            # The engine may have attached and seen the connection drop, which closes the container's input for good.
            self.remove()
            raise _AttachLost(error.cause, details=error.details) from None

    @retry(retry=retry_if_exception_type(_AttachLost), stop=stop_after_attempt(4), reraise=True)
    def bring_up(self, steps: Callable[["Container"], Lifeline]) -> Lifeline:
        """Take the `steps` that create, attach and start it; all of them again if the reply to `attach` is lost."""
        return steps(self)

    @_again_if_unanswered
    def start(self) -> None:
        with translated(f"start {self.name}", ignore=(_UNCHANGED,)):
            self.engine.api.start(self.name)

    @_again_if_unanswered
    def state(self) -> ContainerState:
        with translated(f"inspect {self.name}", ignore=(_MISSING,)):
            found = self.engine.api.inspect_container(self.name)
            state = found["State"]
            ports = [
                int(b["HostPort"]) for bound in (found["NetworkSettings"]["Ports"] or {}).values() for b in bound or []
            ]
            return ContainerState(
                state["Status"], state["ExitCode"], state["OOMKilled"], state["FinishedAt"], *ports[:1]
            )
        return ContainerState("missing")

    @_again_if_unanswered
    def set_modes(self, modes: Mapping[str, str]) -> None:
        """As root, who has no capability there. That the container has already ended is left for others to find."""
        script = " && ".join(f"/bin/chmod {mode} {path}" for path, mode in modes.items())
        try:
            with translated(f"run a command in {self.name}"):
                run = self.engine.api.exec_create(self.name, ["/bin/sh", "-c", script], user="0", workdir="/")
                complaint = self.engine.api.exec_start(run["Id"]).decode(errors="replace").strip()
        except Refused as refusal:
            complaint = refusal.cause
        if complaint and self.state().running:
            raise EngineError(f"cannot set the modes of folders in {self.name}", details={"error": complaint})

    def memory_used(self) -> int:
        with translated(f"measure {self.name}"):
            usage: Any = self.engine.api.stats(self.name, stream=False)
        return int(usage["memory_stats"].get("usage", 0))

    def wait(self, seconds: float) -> bool:
        """Whether the container ended within `seconds`."""
        deadline = time.monotonic() + seconds

        # No answer is how the time runs out, but also how a lost answer looks.
        def ended() -> bool | None:
            with suppress(NoAnswer), translated(f"wait for {self.name}", ignore=(_MISSING,)):
                self.engine.api.wait(self.name, timeout=max(deadline - time.monotonic(), 0.01))  # type: ignore[arg-type]
                return True
            return not self.state().running or None

        return bool(poll(lambda: cancellable(ended), seconds))

    @_again_if_unanswered
    def terminate(self) -> None:
        try:
            with translated(f"signal {self.name}", ignore=(_MISSING, _CONFLICT)):
                self.engine.api.kill(self.name, "TERM")
        except Refused:
            # Podman has no status of its own for a container that has just ended.
            if self.state().running:
                raise

    @_again_if_unanswered
    def resume(self) -> None:
        if self.state().status == "paused":
            with translated(f"resume {self.name}"):
                self.engine.api.unpause(self.name)

    @_again_if_unanswered
    @cancel_on(None)
    def remove(self) -> None:
        try:
            with translated(f"remove {self.name}", ignore=(_MISSING,)):
                self.engine.api.remove_container(self.name, force=True, v=True)
        except Refused as refusal:
            # A conflict means that someone else is removing it.
            if refusal.status != _CONFLICT or not poll(lambda: self.state().status == "missing" or None, 30):
                raise

    @_again_if_unanswered
    def logs(self, tail: int | None = None, *, stdout: bool = True, stderr: bool = True) -> bytes:
        with translated(f"read the log of {self.name}", ignore=(_MISSING, _CONFLICT)):
            api = self.engine.api
            # The SDK's own `logs` inspects the container first, which doubles the cost.
            query = {"stdout": int(stdout), "stderr": int(stderr), "tail": "all" if tail is None else tail}
            url = f"{api.base_url}/v{api.api_version}/containers/{self.name}/logs"
            with api.get(url, params=query, timeout=api.timeout, stream=True) as response:
                api._raise_for_status(response)  # type: ignore[attr-defined]
                return _unframed(response.raw.read())
        return b""

    def follow(self, tail: int | None = None) -> Iterator[bytes]:
        """The container's output as it comes, until it ends."""
        with translated(f"follow the log of {self.name}"):
            yield from self.engine.api.logs(self.name, stream=True, follow=True, tail="all" if tail is None else tail)

    def exec(
        self, command: Sequence[str], cwd: str | None, seconds: float, keep: int
    ) -> tuple[int | None, bytes, bytes]:
        """Run a command; return its exit code (None if it outlasts `seconds`) and each stream's last `keep` bytes."""
        api = self.engine.api
        kept = bytearray(), bytearray()
        with translated(f"run a command in {self.name}"):
            run = api.exec_create(self.name, list(command), workdir=cwd)["Id"]
            stream: Any = api.exec_start(run, stream=True, demux=True)
            watchdog = threading.Timer(seconds, stream.close)
            watchdog.daemon = True
            watchdog.start()
            try:
                for chunks in stream:
                    for buffer, chunk in zip(kept, chunks, strict=True):
                        buffer += chunk or b""
                        del buffer[:-keep]
            finally:
                watchdog.cancel()
                stream._response.close()
            poll(lambda: not api.exec_inspect(run)["Running"] or None, 1, shortest=0.02)
            return api.exec_inspect(run)["ExitCode"], bytes(kept[0]), bytes(kept[1])

    def upload(self, tar: IO[bytes]) -> None:
        with translated(f"copy files into {self.name}"):
            self.engine.api.put_archive(self.name, "/", tar)

    def download(self, path: str) -> Iterator[bytes]:
        """A path of the container, as a tar stream."""
        with translated(f"copy {path} out of {self.name}"):
            yield from self.engine.api.get_archive(self.name, path)[0]


@dataclass(frozen=True)
class Listed:
    name: str
    labels: Mapping[str, str]
    status: str
    created: float


@_again_if_unanswered
def list_containers(engine: Engine, label: str) -> list[Listed]:
    with translated("list containers"):
        rows = engine.api.containers(all=True, filters={"label": label})
    return [
        Listed(row["Names"][0].lstrip("/"), row["Labels"], row["State"], row["Created"]) for row in rows if row["Names"]
    ]


@_again_if_unanswered
def list_volumes(engine: Engine, label: str) -> list[Listed]:
    with translated("list volumes"):
        rows = engine.api.volumes(filters={"label": label})["Volumes"] or []
    return [
        Listed(row["Name"], row["Labels"], "", datetime.fromisoformat(row["CreatedAt"]).timestamp()) for row in rows
    ]


@_again_if_unanswered
def create_volume(engine: Engine, name: str, labels: Mapping[str, str], options: Mapping[str, str] = {}) -> None:
    with _creating_volume, translated(f"create the volume {name}"):
        engine.api.create_volume(name, "local", dict(options), dict(labels))


@_again_if_unanswered
def volume_labels(engine: Engine, name: str) -> Mapping[str, str] | None:
    """None if there is no such volume."""
    with translated(f"inspect the volume {name}", ignore=(_MISSING,)):
        return engine.api.inspect_volume(name)["Labels"] or {}
    return None


@_again_if_unanswered
def volume_path(engine: Engine, name: str) -> str:
    """Where its files are on the engine's host."""
    with translated(f"inspect the volume {name}"):
        return str(engine.api.inspect_volume(name)["Mountpoint"])


@_again_if_unanswered
def remove_volume(engine: Engine, name: str) -> None:
    with translated(f"remove the volume {name}", ignore=(_MISSING,)):
        engine.api.remove_volume(name)
