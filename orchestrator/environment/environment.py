"""A sealed container of any image, with no server in it."""

import io
import math
import os
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Self

from orchestrator.engine.connection import connect
from orchestrator.engine.containers import create_volume, remove_volume
from orchestrator.engine.folder import Folder
from orchestrator.engine.spec import Bind
from orchestrator.engine.spec import DiskVolume as DiskVolume
from orchestrator.environment import transfer
from orchestrator.environment.container import RUNTIME, Sink
from orchestrator.environment.gateway import Gateway
from orchestrator.environment.router import MAX_SERVICES, Router
from orchestrator.environment.service import RunningService
from orchestrator.environment.spec import MAIN, EnvironmentSpec, NetworkPolicy, Service
from orchestrator.errors import InputError, OrchestratorError, SandboxError
from orchestrator.files.disk import disk_errors
from orchestrator.files.tree import Tree
from orchestrator.image.dockerfile import Dockerfile, holding
from orchestrator.image.volume import Overlay, runtime_volume
from orchestrator.network.audit import Row
from orchestrator.network.route import Route
from orchestrator.options import SandboxOptions
from orchestrator.sandbox import limits
from orchestrator.sandbox.cleanup import side_by_side
from orchestrator.sandbox.commands import MAX_OUTPUT, TIMED_OUT, Completed, argv_of, text_of
from orchestrator.waiting import cancel_on

FILES = f"{RUNTIME}/files"
MAX_READ = 100 << 20


@dataclass(frozen=True)
class Additions:
    """What an agent needs in the main container.

    routes: providers that it reaches through a gateway, which holds the keys and records the calls.
    port: of its loopback, which the controller can then call through that gateway.
    folders: to be made before anything runs, each with its mode.
    files: appear read-only under `FILES`, with the gateway's certificate authority as `ca.pem`.
    overlays: each on one of `volumes`.
    """

    routes: Sequence[Route] = ()
    port: int = 0
    volumes: Sequence[DiskVolume] = ()
    folders: Mapping[str, int] = field(default_factory=dict)
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    overlays: Sequence[Overlay] = ()


NOTHING_MORE = Additions()


class Environment:
    """`image` is a name, the folder of a Dockerfile as a `Path`, or a whole `EnvironmentSpec`.

    It is started by `start` or `with`, and ends with `stop` or with this process. Any thread may call it.
    """

    def __init__(
        self,
        image: str | Path | Dockerfile | EnvironmentSpec,
        options: SandboxOptions | None = None,
        additions: Additions = NOTHING_MORE,
    ) -> None:
        source = Dockerfile(image) if isinstance(image, Path) else image
        self.spec = source if isinstance(source, EnvironmentSpec) else EnvironmentSpec({MAIN: Service(source)})
        self.options, self._additions = options or SandboxOptions(), additions
        self._order = _start_order(self.spec)
        self.gateway: Gateway | None = None
        self.name, self._pid = "", os.getpid()
        self._services: dict[str, RunningService] = {}
        self._volumes: list[str] = []
        self._held, self._stopping = ExitStack(), threading.Lock()
        self.is_running = False

    def start(self, ready_timeout: float = 600) -> Self:
        """Build or pull what is missing, start every service and wait until it is healthy. A failure leaves nothing."""
        if self.is_running:
            raise SandboxError(f"sandbox {self.name} is already running")
        self.is_running, self._pid, self._services = True, os.getpid(), {}
        try:
            # Another thread's `stop` waits, or it would miss what is started after it.
            with self._stopping, disk_errors("start an environment"):
                self._start(ready_timeout)
        except BaseException:
            with suppress(OrchestratorError):
                self.stop()
            raise
        return self

    def _start(self, seconds: float) -> None:
        spec, options, more, engine = self.spec, self.options, self._additions, connect()
        images = {name: self._held.enter_context(holding(each.image, options)) for name, each in spec.services.items()}
        runtime = DiskVolume(runtime_volume(options).ensure(options.state), RUNTIME)
        self.folder = folder = Folder.new(options.state.home)
        self._held.callback(folder.release)
        self._held.callback(self._remove)
        self.name, self._router = folder.name, Router(spec.services, options.network, spec.network)
        self._volumes = sorted(
            {folder.resource(f"volume-{v}") for s in spec.services.values() for v in s.volumes.values()}
        )
        self.gateway = gateway = Gateway(folder, more.routes, more.port, options) if more.routes or more.port else None
        self._router.routes = gateway.sockets if gateway else {}
        for name in self._volumes:
            create_volume(engine, name, folder.labels)
        self._volumes += [folder.resource(name) for overlay in more.overlays for name in overlay.volumes]
        mounts = [runtime, *more.volumes, *(overlay.mount(folder) for overlay in more.overlays)]
        for name in self._order:
            arguments = spec.services[name], images[name], folder, self._router, options.limits
            self._services[name] = RunningService(name, *arguments, is_main=name == spec.main)
        ports = {*options.network.forward_port, *(port for host, port in self._router.routes if host == "127.0.0.1")}
        started: dict[str, Future[None]] = {}

        def start(name: str) -> None:
            service = self._services[name]
            for other, condition in service.service.depends_on.items():
                started[other].result()
                self._services[other].wait_until(condition, seconds)
            if name != spec.main:
                service.start([runtime], {}, [])
                return
            plan = {"loopback": sorted(ports), "inward": gateway.inward if gateway else {}, "folders": more.folders}
            service.start(mounts, gateway.mounts if gateway else {}, self._files(), **plan)

        def await_health(name: str) -> None:
            started[name].result()
            self._services[name].wait_until("service_healthy", seconds)

        with ThreadPoolExecutor(2 * len(self._order) + 1) as threads:
            for name in self._order:
                started[name] = threads.submit(copy_context().run, start, name)
            rest = [threads.submit(copy_context().run, await_health, name) for name in self._order]
            if gateway:
                wait([started[spec.main]])
                gateway.start()
        for future in rest:
            future.result()
        if gateway and not more.port:
            gateway.port()

    def _files(self) -> list[Bind]:
        authority = self.gateway.authority if self.gateway else ""
        if not (files := {**self._additions.files, **({"ca.pem": authority.encode()} if authority else {})}):
            return []
        (place := self.folder.path / "files").mkdir()
        place.chmod(0o755)
        for name, content in files.items():
            Tree(place).write(name, content)
        return [Bind(place, FILES)]

    @cancel_on(None)
    def stop(self) -> None:
        """End every process, and remove the containers and all that they wrote. It is safe to call twice."""
        with self._stopping:
            # A forked child that unwinds its parent's `with` block must not end its parent's containers.
            if self._pid == os.getpid():
                self.is_running = False
                self._held.close()

    def _remove(self) -> None:
        """If the engine is lost, hanging up still ends the containers, and `gc` removes them later."""
        gateway, boxes = self.gateway, [service.container for service in self._services.values()]
        with ExitStack() as lifelines:
            for box in boxes:
                lifelines.callback(box.hang_up)
            if gateway:
                gateway.hang_up()
        containers = [*(box.container for box in boxes), *(gateway.containers.values() if gateway else ())]
        side_by_side(lambda container: container.remove(), containers)
        for name in (*self._volumes, *(gateway.volumes if gateway else ())):
            remove_volume(connect(), name)
        self.folder.remove()

    def __enter__(self) -> Self:
        return self if self.is_running else self.start()

    def __exit__(self, *_exception: object) -> None:
        self.stop()

    def service(self, name: str = "") -> RunningService:
        """The main one, unless another is named."""
        if not self._services:
            raise SandboxError("the environment has not been started")
        if (found := self._services.get(name or self.spec.main)) is None:
            raise InputError(f"there is no service {name!r}", hint=", ".join(self._services))
        return found

    def check(self) -> None:
        """Raise `SandboxDied` if one of its containers has ended."""
        for name in self._order:
            self.service(name).container.check()

    def exec(
        self,
        command: str | Sequence[str],
        *,
        input: str | bytes = b"",
        user: str | int = "",
        env: Mapping[str, str] = {},
        cwd: str | None = None,
        timeout: float | None = 600,
        on_output: Sink | None = None,
        max_output: int = MAX_OUTPUT,
        service: str = "",
    ) -> Completed:
        """Run a command as the image's user, in its folder and with its variables. A string runs in `sh`.

        A time-out kills all that it has started; otherwise what it leaves in the background lives on. `on_output`
        gets each piece of output as it comes, and whether it is from the standard error. Of each stream, the result
        has at most `max_output` bytes, from its end.
        """
        where, kept, began = self.service(service), (bytearray(), bytearray()), time.time()
        if not (argv := argv_of(command)):
            raise InputError("the command is empty")
        if timeout is not None and (not isinstance(timeout, int | float) or math.isnan(timeout)):
            raise InputError(f"`timeout` must be a number of seconds or None, not {timeout!r}")
        if not isinstance(max_output, int) or max_output < 0:
            raise InputError(f"`max_output` must be a number of bytes, not {max_output!r}")

        def keep(content: bytes, is_error: bool) -> None:
            kept[is_error].extend(content)
            del kept[is_error][: -max_output - 1]
            if on_output:
                on_output(content, is_error)

        feed = [_bytes_of(input, "input")] if input else ()
        invocation = where.command(argv, str(user), cwd or "", env)
        code = where.container.run(invocation, keep, feed, timeout, sink_may_block=on_output is not None)
        stdout, stderr = (text_of(bytes(each), max_output) for each in kept)
        killed = code == 137 and "memory" in self.breaches(began, wait=0.25, service=service)
        return Completed(TIMED_OUT if code is None else code, stdout, stderr, code is None, killed)

    def read_file(self, path: str, *, limit: int = MAX_READ, user: str | int = 0, service: str = "") -> bytes:
        where, content = self.service(service), io.BytesIO()
        transfer.read_file(where.container, where.absolute(path), content, str(user) or where.user, limit)
        return content.getvalue()

    def write_file(self, path: str, content: str | bytes, *, user: str | int = "", service: str = "") -> None:
        """Its folder is made if need be."""
        where, data = self.service(service), io.BytesIO(_bytes_of(content, "content"))
        transfer.write_file(where.container, where.absolute(path), data, str(user) or where.user)

    def upload(self, source: Path | str, target: str, *, user: str | int = "", service: str = "") -> None:
        """Copy a file to `target`, or a folder's content into it."""
        where = self.service(service)
        transfer.upload(
            where.container, Path(source), where.absolute(target), str(user) or where.user, self.folder.path
        )

    def download(self, source: str, target: Path | str, *, exclude: Sequence[str] = (), service: str = "") -> None:
        """Copy a file to `target`, or a folder's content into it, less what matches a pattern in `exclude`."""
        where = self.service(service)
        patterns = [exclude] if isinstance(exclude, str) else exclude
        transfer.download(where.container, where.absolute(source), Path(target).absolute(), patterns)

    def set_network(self, policy: NetworkPolicy | None) -> None:
        """From now on. None is what the options give."""
        self.service()
        self._router.set_policy(policy)

    def logs(self, service: str = "") -> str:
        """The end of what a service's own process has written."""
        return self.service(service).process.output.decode(errors="replace")

    def audit(self) -> list[Row]:
        """The connections that it has made or been refused, and the calls that its gateway has seen."""
        self.service()
        rows = [*self._router.rows, *(self.gateway.audit() if self.gateway and self.is_running else ())]
        return sorted(rows, key=lambda row: row["time"])

    def breaches(self, since: float = 0, *, wait: float = 0, service: str = "") -> dict[str, str]:
        """What has happened at each limit that a process or the network has run into after the time `since`."""
        box = self.service(service).container
        time.sleep(wait)
        ago = box.ask("breaches")["ago"]
        return self._router.get_breaches(since) | {
            limit: what
            for limit, what in limits.breaches(box.limits).items()
            if time.time() - ago.get(limit, 1e12) >= since
        }


def _bytes_of(content: str | bytes, name: str) -> bytes:
    if not isinstance(content, str | bytes | bytearray | memoryview):
        raise InputError(f"`{name}` must be text or bytes, not {type(content).__name__}")
    return content.encode() if isinstance(content, str) else content


def _start_order(spec: EnvironmentSpec) -> list[str]:
    if len(spec.services) > MAX_SERVICES:
        raise InputError(f"an environment may have at most {MAX_SERVICES} services")
    try:
        order = [*TopologicalSorter({name: each.depends_on for name, each in spec.services.items()}).static_order()]
    except CycleError as error:
        raise InputError(f"services depend on each other in a circle: {', '.join(error.args[1])}") from None
    if missing := {spec.main, *order} - spec.services.keys():
        raise InputError(f"there is no service {min(missing)!r}")
    return order
