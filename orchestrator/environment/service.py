"""A service at work: its container's settings, its own process, and its health."""

import os
import posixpath
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from orchestrator.engine import images
from orchestrator.engine.connection import connect
from orchestrator.engine.containers import Container
from orchestrator.engine.folder import Folder
from orchestrator.engine.spec import HOSTNAME, Bind, ContainerSpec, DiskVolume
from orchestrator.environment.container import INIT, RUNTIME, Background, Invocation, ServiceContainer
from orchestrator.environment.router import ROUTER, Router
from orchestrator.environment.spec import Condition, HealthCheck, Service
from orchestrator.environment.transfer import upload
from orchestrator.errors import InputError, NotReady
from orchestrator.options import Limits
from orchestrator.sandbox.diagnostics import last_lines
from orchestrator.sandbox.launch import WEEK
from orchestrator.sandbox.limits import watch_plan
from orchestrator.waiting import poll

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_WAIT = ("sh", "-c", "sleep infinity")
_ONLY_WAITS = ((), _WAIT, ("sleep", "infinity"), ("tail", "-f", "/dev/null"))
_SETTLE_SECONDS = 10


def _health_check_of(settings: Mapping[str, Any]) -> HealthCheck | None:
    check = settings.get("Healthcheck", {})
    kind, *words = check.get("Test") or ["NONE"]
    times = {"interval": "Interval", "timeout": "Timeout", "start_period": "StartPeriod"}
    given = {name: check[key] / 1e9 for name, key in times.items() if check.get(key)}
    command = ["/bin/sh", "-c", *words] if kind == "CMD-SHELL" else words
    return HealthCheck(command, retries=check.get("Retries") or 3, **given)


def _text(value: object, what: str) -> str:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{what} must be a string or a path, not {type(value).__name__}")
    return os.fsdecode(value)


class RunningService:
    def __init__(
        self, name: str, service: Service, image: str, folder: Folder, router: Router, limits: Limits, *, is_main: bool
    ) -> None:
        self.name, self.service, self.image, self._folder, self._router = name, service, image, folder, router
        self._settings = settings = images.settings_of(connect(), image)
        self._hostname = service.hostname or (HOSTNAME if is_main else name)
        of_image = dict(each.partition("=")[::2] for each in settings.get("Env", ()))
        self.env = {"PATH": _PATH, "HOSTNAME": self._hostname, **of_image, **service.env}
        self._unset = [variable for variable in of_image if variable != "PATH"]
        self.user: str = service.user or settings.get("User", "")
        self.workdir: str = service.workdir or settings.get("WorkingDir", "/")
        entrypoint = settings.get("Entrypoint", ()) if service.entrypoint is None else service.entrypoint
        usual = () if service.entrypoint is not None else _WAIT if is_main else settings.get("Cmd", ())
        self._argv = (*filter(None, entrypoint), *(usual if service.command is None else service.command))
        own = {"cpus": service.cpus, "memory": service.memory, "disk": max(service.disk or 0, limits.disk)}
        limits = limits.model_copy(update={limit: value for limit, value in own.items() if value})
        container = Container(connect(), folder.resource(f"service-{name}"))
        label = folder.name if is_main else f"{folder.name}'s service {name}"
        self.container = ServiceContainer(container, label, limits, partial(router.serve, name))
        self.process = Background()
        self._is_healthy = False

    def command(self, argv: Sequence[str], user: str = "", cwd: str = "", env: Mapping[str, str] = {}) -> Invocation:
        words = [_text(word, f"argument {number} of the command") for number, word in enumerate(argv)]
        variables = {name: _text(value, f"the variable {name}") for name, value in {**self.env, **env}.items()}
        return Invocation(words, user or self.user, self.absolute(cwd), variables)

    def absolute(self, path: str) -> str:
        return posixpath.join(self.workdir, path) if path else self.workdir

    def start(
        self, mounts: Sequence[DiskVolume], sockets: Mapping[str, str], binds: Sequence[Bind], **more: Any
    ) -> None:
        """`more` is added to the plan of its process 1."""
        service, folder, limits = self.service, self._folder, self.container.limits
        paths = [*self._settings.get("Volumes", ()), *service.volumes, *service.tmpfs]
        if any(RUNTIME.strip("/") in path.split("/") for path in paths):
            raise InputError(f"the service {self.name} has a volume in {RUNTIME}, which is ours")
        shared = [DiskVolume(folder.resource(f"volume-{name}"), path, True) for path, name in service.volumes.items()]
        spec = ContainerSpec(
            self.image,
            INIT,
            folder.labels,
            limits,
            binds=binds,
            volumes=sockets,
            tmpfs={path: service.tmpfs_sizes.get(path, 0) for path in service.tmpfs},
            family=folder.name,
            disk_volumes=[*mounts, *shared],
            as_root=True,
            unset=self._unset,
            hostname=self._hostname,
            shm_size=service.shm_size,
        )
        address = self._router.addresses[self.name] if service.has_network else ""
        hosts = ["127.0.0.1 localhost", "::1 localhost ip6-localhost", f"{address or '127.0.0.1'} {self._hostname}"]
        hosts += [f"{where} {name}" for name, where in service.extra_hosts.items()]
        files = {"/etc/hosts": "\n".join(hosts), "/etc/resolv.conf": f"nameserver {ROUTER}"}
        files["/etc/hostname"] = self._hostname
        written = [
            *(path for path in paths if path not in service.tmpfs),
            *(each.target for each in mounts if each.writable),
        ]
        plan: dict[str, Any] = {"files": {path: f"{text}\n" for path, text in files.items()}, "ttl": limits.ttl or WEEK}
        plan |= {"address": address, "router": ROUTER, "loopback": [], "inward": {}, "folders": {}, **more}
        plan["folders"] = {self.workdir: 0, **more.get("folders", {})}
        self.container.start(spec, plan | {"watch": watch_plan(limits, *written)})
        for target, source in service.files.items():
            upload(self.container, source, target, "0", folder.path)
        if self._argv not in _ONLY_WAITS:
            self.process.start(self.container, replace(self.command(self._argv), is_service=True))

    def wait_until(self, condition: Condition, seconds: float) -> None:
        check = self.service.health_check or _health_check_of(self._settings)
        if condition == "service_completed_successfully":
            if not poll(lambda: self.process.has_ended or None, seconds, shortest=0.02):
                raise self._failure(f"did not end within {seconds:g} s")
            if self.process.exit_code:
                raise self._failure(f"exited {self.process.exit_code}")
        elif self._is_healthy or (self._argv in _ONLY_WAITS and not (check and check.command)):
            return
        elif condition == "service_healthy" and check and check.command:
            self.await_health(check)
            self._is_healthy = True
        else:
            # Commands come sooner here than under Compose, which is slow enough to hide a missing health check.
            self.container.ask("settle", seconds=_SETTLE_SECONDS)
            if self.process.exit_code:
                raise self._failure(f"exited {self.process.exit_code}")

    def await_health(self, check: HealthCheck) -> None:
        """It asks more often than `check` says, and gives up no sooner."""
        output, tries = bytearray(), 0
        deadline = time.monotonic() + check.start_period + check.retries * check.interval

        def keep(content: bytes, _is_error: bool) -> None:
            output[:] = (output + content)[-4096:]

        def is_healthy() -> bool | None:
            nonlocal tries
            output.clear()
            tries += 1
            if self.container.run(self.command(check.command), keep, timeout=check.timeout) == 0:
                return True
            if self.process.exit_code:
                raise self._failure(f"exited {self.process.exit_code}")
            if tries >= check.retries and time.monotonic() > deadline:
                raise self._failure(": ".join(filter(None, ["did not become healthy", last_lines(bytes(output), 1)])))
            return None

        poll(is_healthy, float("inf"), shortest=min(check.interval, 0.25), longest=check.interval)

    def _failure(self, what: str) -> NotReady:
        self.container.check()
        return NotReady(
            f"the service {self.name} {what}", details={"last output": last_lines(bytes(self.process.output))}
        )
