"""What an environment is made of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from orchestrator.errors import InputError
from orchestrator.image.dockerfile import ImageSource

MAIN = "main"
NetworkMode = Literal["no-network", "allowlist", "public"]
Condition = Literal["service_started", "service_healthy", "service_completed_successfully"]


def _require_lists(owner: object, *names: str) -> None:
    """A string would be taken letter by letter."""
    for name in names:
        if isinstance(getattr(owner, name), str | bytes):
            raise InputError(f"a {type(owner).__name__}'s `{name}` must be a list of strings, not one string")


@dataclass(frozen=True)
class NetworkPolicy:
    """`hosts` are names, `*.` patterns, addresses or ranges. Only an `allowlist` has any."""

    mode: NetworkMode = "no-network"
    hosts: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.mode not in get_args(NetworkMode):
            raise InputError(f"there is no network mode {self.mode!r}", hint=", ".join(get_args(NetworkMode)))
        _require_lists(self, "hosts")
        if any("://" in host for host in self.hosts):
            raise InputError("a NetworkPolicy's `hosts` must be names or addresses, not URLs")
        object.__setattr__(self, "hosts", tuple(host.lower() for host in self.hosts))


@dataclass(frozen=True)
class HealthCheck:
    """As Docker's, in seconds. With an empty `command` there is none, even if the image has one."""

    command: Sequence[str]
    interval: float = 30
    timeout: float = 30
    start_period: float = 0
    start_interval: float = 5
    retries: int = 3

    def __post_init__(self) -> None:
        _require_lists(self, "command")


@dataclass(frozen=True)
class Service:
    """One container. What is None or empty is as its image has it; `cpus`, `memory` and `disk` as the options do.

    aliases: more names by which the other services reach it.
    extra_hosts: lines for its `/etc/hosts`, as the address of each name.
    volumes: by the path of each, the name of a volume that services share. It lasts as long as the environment.
    files: by the path of each, a file or folder of the task that is copied there before the container starts.
    tmpfs: paths that are kept in memory. `tmpfs_sizes` has the limits of some, in bytes.
    has_network: False cuts it off from the other services too.
    """

    image: ImageSource
    entrypoint: Sequence[str] | None = None
    command: Sequence[str] | None = None
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    user: str = ""
    workdir: str = ""
    hostname: str = ""
    aliases: Sequence[str] = ()
    extra_hosts: Mapping[str, str] = field(default_factory=dict)
    health_check: HealthCheck | None = None
    depends_on: Mapping[str, Condition] = field(default_factory=dict)
    volumes: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, Path] = field(default_factory=dict)
    tmpfs: Sequence[str] = ()
    tmpfs_sizes: Mapping[str, int] = field(default_factory=dict)
    has_network: bool = True
    cpus: float | None = None
    memory: int | None = None
    disk: int | None = None
    shm_size: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.image, ImageSource):
            raise InputError(f"an image must be a name or a Dockerfile, not {self.image!r}")
        _require_lists(self, "entrypoint", "command", "aliases", "tmpfs")
        for name in "env", "extra_hosts", "depends_on", "volumes", "files":
            if not isinstance(getattr(self, name), Mapping):
                raise InputError(f"a Service's `{name}` must be a dict")
        for condition in self.depends_on.values():
            if condition not in get_args(Condition):
                raise InputError(f"there is no condition {condition!r}", hint=", ".join(get_args(Condition)))
        for name in "memory", "disk", "shm_size":
            if isinstance(getattr(self, name), str):
                raise InputError(f"a Service's `{name}` must be a number of bytes")


@dataclass(frozen=True)
class EnvironmentSpec:
    """Commands run in the service `main`. Without a `command` of its own it only waits, under its entry point."""

    services: Mapping[str, Service]
    network: NetworkPolicy | None = None  # None: what the options give
    main: str = MAIN
