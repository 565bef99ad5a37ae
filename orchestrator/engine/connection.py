"""The connection to the engine, what is known about its host, and the translation of its errors."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path

import docker
import docker.errors
import urllib3.exceptions
from docker.constants import DEFAULT_UNIX_SOCKET
from docker.context import ContextAPI
from docker.context.config import get_current_context_name
from docker.credentials import StoreError

from orchestrator.engine.host import Host, Reach
from orchestrator.engine.own_container import OwnContainer, own_id
from orchestrator.errors import EngineError
from orchestrator.text import one_line

# What a root caller's sandboxes run as: the conventional "nonroot" user, who owns nothing on a host.
NONROOT = 65532
_TIMEOUT = 120
_CHOOSERS = ("DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CONFIG", "DOCKER_CERT_PATH", "DOCKER_TLS_VERIFY")


class Refused(EngineError):
    """The engine answered with an error."""

    status: int | None = None


class NoAnswer(EngineError):
    """The engine's answer did not arrive, so the call may or may not have taken effect."""


@contextmanager
def translated(action: str, *, ignore: tuple[int, ...] = ()) -> Iterator[None]:
    """Turn the SDK's errors into ours. A refusal with a status in `ignore` just ends the block."""
    try:
        yield
    except docker.errors.APIError as error:
        if error.status_code not in ignore:
            refusal = Refused(f"the engine could not {action}: {error.explanation}")
            refusal.status = error.status_code
            raise refusal from None
    except (docker.errors.DockerException, urllib3.exceptions.HTTPError, OSError, StoreError) as error:
        if isinstance(helper := error.__cause__ or error, StoreError):
            raise EngineError(
                f"cannot {action}: the credential helper in Docker's config.json failed: {one_line(str(helper))}",
                hint="put it on PATH, or remove `credsStore` or `credHelpers` from that file",
            ) from None
        raise NoAnswer(f"the engine did not answer when asked to {action}", details={"error": str(error)}) from None


def _endpoint() -> str:
    if named := os.environ.get("DOCKER_HOST"):
        return named
    # The SDK would take the default engine in place of a context that does not exist.
    name = os.environ.get("DOCKER_CONTEXT") or get_current_context_name()
    if (context := ContextAPI.get_context(name)) is None:
        raise EngineError(f"the Docker context {name} does not exist", hint="`docker context ls`")
    return str(context.Host or DEFAULT_UNIX_SOCKET).removeprefix("http+")


def _remedy(endpoint: str) -> str:
    """What to try when nothing answers at `endpoint`."""
    if endpoint.startswith("ssh:"):
        return "run orchestrator on that machine; a sandbox needs folders that the engine shares with us"
    path = endpoint.removeprefix("unix://")
    if os.path.exists(path) and not os.access(path, os.R_OK | os.W_OK):
        return f"join the group that owns {path} and log in again, or use a rootless engine"
    runtime = os.environ.get("XDG_RUNTIME_DIR", "/run")
    usual = [f"{runtime}/docker.sock", f"{runtime}/podman/podman.sock"]
    usual += map(os.path.expanduser, ["~/.docker/run/docker.sock", "~/.colima/default/docker.sock"])
    for other in usual:
        if os.path.exists(other) and os.path.realpath(other) != os.path.realpath(path):
            return f"start that engine, or use the one here: export DOCKER_HOST=unix://{other}"
    if own_id():
        return "give this container the engine's socket: -v /var/run/docker.sock:/var/run/docker.sock"
    return "start Docker, or name an engine with DOCKER_HOST or `docker context use`"


class Engine:
    """One engine, as chosen by `DOCKER_HOST` or the current Docker context."""

    def __init__(self) -> None:
        self.endpoint = "the current Docker context"
        try:
            self.endpoint = _endpoint()
            self.api = docker.from_env(timeout=_TIMEOUT, max_pool_size=64).api
        # The SDK lets a malformed address or context file through as a ValueError.
        except (docker.errors.DockerException, ImportError, ValueError) as error:
            raise EngineError(
                f"no container engine answers at {self.endpoint}",
                details={"error": str(error)},
                hint=_remedy(self.endpoint),
            ) from None
        self.api.trust_env = False

    @cached_property
    def host(self) -> Host:
        with translated("describe itself"):
            return Host.of(self.api.info())

    @cached_property
    def own_container(self) -> OwnContainer | None:
        """The container that we run in, if it is one of this engine's."""
        if found := own_id():
            with translated("inspect the container that we run in", ignore=(404,)):
                return OwnContainer.of(self.api.inspect_container(found))
        return None

    @cached_property
    def reach(self) -> Reach:
        here = os.uname()
        return self.host.reach(here.sysname, here.nodename, here.release, in_container=bool(self.own_container))

    @property
    def caches_folders(self) -> bool:
        """Whether a container may see what used to be at a path of ours, after we have deleted or swapped it."""
        return self.reach is Reach.VM

    @property
    def reads_through_fuse(self) -> bool:
        """Whether a process serves each sandbox its image's files, which belong to another user than the sandbox's."""
        return self.host.storage == "fuse-overlayfs" and 0 not in self.user

    def require_usable(self) -> None:
        """Refuse an engine on which a sandbox cannot work, although images can be built and moved there."""
        if self.reach is Reach.REMOTE:
            raise EngineError(
                f"the engine at {self.endpoint} is on another machine, {self.host.name}, and cannot see our folders",
                hint="run orchestrator on that machine, or make it a worker for `run --cluster`",
            )
        if "userns" in self.host.security:
            raise EngineError(
                f"the engine at {self.endpoint} remaps users, so a sandbox could not write to its data root",
                hint="use a rootless engine, or one without userns-remap",
            )

    def on_host(self, path: Path) -> Path | None:
        """The engine's name for a resolved path of ours; None if only the container that we run in has it."""
        return self.own_container.on_host(path) if self.own_container else path

    def shared(self, path: Path) -> Path:
        """The engine's name for a resolved path that is to be mounted."""
        if found := self.on_host(path):
            return found
        raise self.cannot_see(path)

    def cannot_see(self, path: Path, error: str = "") -> EngineError:
        choose = "put --home, the data root and the run's folder"
        if self.own_container:
            mounts = sorted(
                str(point) for point, source in self.own_container.mounts.items() if source and point.is_dir()
            )
            hint = f"{choose} on a volume or bind mount of this container (it has {', '.join(mounts) or 'none'})"
        elif self.reach is Reach.VM:
            hint = f"{choose} under your home folder, or share this one in the settings of the engine's virtual machine"
        else:
            hint = f"{choose} in a folder that the engine has at the same path"
        return EngineError(f"the engine at {self.endpoint} cannot see {path}", details={"error": error}, hint=hint)

    @property
    def user(self) -> tuple[int, int]:
        """The uid and gid inside a container whose files the caller can delete."""
        # In a container of the engine's, our own uid already means what it will mean in a sandbox.
        if not self.own_container and self.host.maps_caller_to_root(os.uname().sysname):
            return 0, 0
        return (os.getuid(), os.getgid()) if os.getuid() or self.host.rootless else (NONROOT, NONROOT)

    @property
    def owner(self) -> int | None:
        """Who must be given a host file before a container can write it, if that is not the caller."""
        return NONROOT if self.user[0] == NONROOT != os.getuid() else None


@cache
def _connect(_pid: int, _choice: tuple[str | None, ...]) -> Engine:
    return Engine()


def connect() -> Engine:
    """The engine that the environment names now. Each process keeps one connection to it."""
    return _connect(os.getpid(), tuple(map(os.environ.get, _CHOOSERS)))
