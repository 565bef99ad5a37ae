"""The schema of a Compose file: every key that is read, rejected or without effect."""

import ipaddress
import os
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from orchestrator.environment.compose.mounts import ComposeMount, expand_tmpfs_entry
from orchestrator.environment.compose.validation import ComposeModel, NoEffect
from orchestrator.environment.compose.values import (
    Arguments,
    Boolean,
    ByteCount,
    HostName,
    ListOf,
    NamedEntries,
    Number,
    Seconds,
    Variables,
    check_name,
    normalize_container_path,
    parse_list,
    reject,
    require_string,
    shown,
)
from orchestrator.environment.spec import Condition

_DEFAULT_CAPABILITIES = {
    *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD"),
    *("NET_BIND_SERVICE", "NET_RAW", "SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
}
_ARCHITECTURE_ALIASES = {"x86_64": "amd64", "aarch64": "arm64"}


def _check_platform(platform: str) -> str:
    system, architecture, *_ = [*platform.lower().split("/"), ""]
    if system == "windows":
        raise ValueError("Windows is not supported")
    machine = os.uname().machine
    host_architecture = _ARCHITECTURE_ALIASES.get(machine, machine)
    if _ARCHITECTURE_ALIASES.get(architecture, architecture) not in ("", host_architecture):
        raise ValueError(f"emulating {shown(platform)} on {host_architecture} is not supported")
    return platform


def _check_capabilities(capabilities: tuple[str, ...]) -> tuple[str, ...]:
    requested = {capability.upper().removeprefix("CAP_") for capability in capabilities}
    if additional := sorted(requested - _DEFAULT_CAPABILITIES):
        names = ", ".join(map(shown, additional))
        raise ValueError(f"capabilities beyond Docker's default ones ({names}) are not supported")
    return capabilities


def _check_network_mode(mode: str) -> str:
    if mode == "host":
        raise ValueError("the host's network is not supported")
    if mode not in ("none", "bridge", "default", ""):
        raise ValueError(f"{shown(mode)} is not supported")
    return mode


def _normalize_working_directory(path: str) -> str:
    return path if path in ("", "/") else normalize_container_path(path)


def _parse_extra_hosts(value: Any) -> dict[str, str]:
    """Accept a mapping, or a list of NAME=ADDRESS or NAME:ADDRESS strings."""
    if isinstance(value, dict):
        value = [f"{name}={require_string(address)}" for name, address in value.items()]
    hosts = {}
    for row in map(require_string, parse_list(value)):
        name, _, address = row.partition("=" if "=" in row else ":")
        if address == "host-gateway":
            raise ValueError("access to the host is not supported")
        try:
            hosts[check_name(name)] = str(ipaddress.ip_address(address.strip("[]").partition("%")[0]))
        except ValueError:
            raise ValueError(f"expected NAME=ADDRESS, got {shown(row)}") from None
    return hosts


def _parse_link(value: Any) -> tuple[str, str]:
    """Split `SERVICE[:ALIAS]` into the service and its alias."""
    service_name, _, alias = require_string(value).partition(":")
    return service_name, check_name(alias or service_name)


def _parse_health_test(value: Any) -> Any:
    return ["CMD-SHELL", value] if isinstance(value, str) else value


_Platform = Annotated[str, AfterValidator(_check_platform)]
_Link = Annotated[tuple[str, str], BeforeValidator(_parse_link)]
_TmpfsEntry = Annotated[ComposeMount, BeforeValidator(lambda value: expand_tmpfs_entry(require_string(value)))]
_Unsupported = Annotated[Any, reject("it is")]
_Devices = Annotated[Any, reject("the host's devices are")]
_HostNamespace = Annotated[Any, reject("the host's namespaces are")]
_Resolver = Annotated[Any, reject("a custom resolver is")]
_SecuritySetting = Annotated[Any, reject("other security settings are")]
_KernelSetting = Annotated[Any, reject("kernel settings are")]
_Terminal = Annotated[Any, reject("a terminal or open stdin for a service is")]
_Replicas = Annotated[Any, reject("replicas are", allowed=["1"])]
_PidsLimit = Annotated[Any, reject("a process limit other than --pids is", allowed=["0", "-1"])]
_FixedAddress = Annotated[Any, reject("fixed addresses are")]
_CacheBypass = Annotated[Any, reject("bypassing the image cache is")]


class ComposeBuild(ComposeModel):
    context: str = ""
    dockerfile: str = ""
    args: Variables = Field(default_factory=dict)
    target: str = ""
    platforms: ListOf[_Platform] = ()
    no_cache: _CacheBypass = None
    pull: _CacheBypass = None
    labels: NoEffect = None
    tags: NoEffect = None
    cache_from: NoEffect = None
    cache_to: NoEffect = None

    @classmethod
    def expand_short_syntax(cls, text: str) -> Any:
        return {"context": text}


class ComposeEnvFile(ComposeModel):
    path: str
    required: Boolean = True

    @classmethod
    def expand_short_syntax(cls, text: str) -> Any:
        return {"path": text}


class ComposeHealthCheck(ComposeModel):
    test: Annotated[tuple[str, ...], BeforeValidator(_parse_health_test)] = ()
    disable: Boolean = False
    retries: Number = 0
    interval: Seconds = 0
    timeout: Seconds = 0
    start_period: Seconds = 0
    start_interval: Seconds = 0

    @property
    def is_disabled(self) -> bool:
        return self.disable or self.test[:1] == ("NONE",)

    @model_validator(mode="after")
    def _check_test(self) -> Self:
        has_command = len(self.test) > 1 and self.test[0] in ("CMD", "CMD-SHELL")
        if not (has_command or self.is_disabled):
            raise ValueError("'test' must be a command, or a list that starts with CMD, CMD-SHELL or NONE")
        return self


class ComposeDependency(ComposeModel):
    condition: Condition = "service_started"
    required: Boolean = True
    restart: NoEffect = None


class ComposeAttachment(ComposeModel):
    """An entry of a service's `networks`."""

    aliases: ListOf[HostName] = ()
    ipv4_address: _FixedAddress = None
    ipv6_address: _FixedAddress = None
    priority: NoEffect = None


class ComposeLimits(ComposeModel):
    cpus: Number = 0
    memory: ByteCount = 0
    pids: _PidsLimit = None


class ComposeReservations(ComposeModel):
    devices: Annotated[Any, reject("GPUs and other devices are")] = None
    cpus: NoEffect = None
    memory: NoEffect = None


class ComposeResources(ComposeModel):
    limits: ComposeLimits = Field(default_factory=ComposeLimits)
    reservations: ComposeReservations | None = None


class ComposeDeploy(ComposeModel):
    resources: ComposeResources = Field(default_factory=ComposeResources)
    replicas: _Replicas = None
    mode: Annotated[Any, reject("jobs are", allowed=["replicated", "global"])] = None
    restart_policy: Annotated[Any, reject("restarting a service is")] = None
    labels: NoEffect = None


class ComposeStorageOptions(ComposeModel):
    size: ByteCount = 0


class ComposeService(ComposeModel):
    is_default: Boolean = Field(False, alias="x-default")
    profiles: ListOf[str] = ()
    image: str | None = None
    build: ComposeBuild | None = None
    entrypoint: Arguments | None = None
    command: Arguments | None = None
    env_file: ListOf[ComposeEnvFile] = ()
    environment: Variables = Field(default_factory=dict)
    user: str | None = None
    working_dir: Annotated[str, AfterValidator(_normalize_working_directory)] | None = None
    hostname: HostName | None = None
    container_name: HostName | None = None
    extra_hosts: Annotated[dict[str, str], BeforeValidator(_parse_extra_hosts)] = Field(default_factory=dict)
    healthcheck: ComposeHealthCheck | None = None
    links: ListOf[_Link] = ()
    depends_on: NamedEntries[ComposeDependency] = Field(default_factory=dict)
    networks: NamedEntries[ComposeAttachment] = Field(default_factory=dict)
    network_mode: Annotated[str, AfterValidator(_check_network_mode)] = ""
    volumes: ListOf[ComposeMount] = ()
    tmpfs: ListOf[_TmpfsEntry] = ()
    cpus: Number = 0
    cpu_count: Number = 0
    mem_limit: ByteCount = 0
    memswap_limit: ByteCount = 0
    shm_size: ByteCount = 0
    storage_opt: ComposeStorageOptions = Field(default_factory=ComposeStorageOptions)
    deploy: ComposeDeploy = Field(default_factory=ComposeDeploy)

    # Accepted only with a value that describes what every service gets.
    platform: _Platform = ""
    cap_add: Annotated[ListOf[str], AfterValidator(_check_capabilities)] = ()
    scale: _Replicas = None
    pids_limit: _PidsLimit = None
    ipc: Annotated[Any, reject("shared namespaces are", allowed=["private", "shareable"])] = None
    runtime: Annotated[Any, reject("GPUs and other runtimes are", allowed=["runc"])] = None
    pull_policy: Annotated[
        Any, reject("pulling an image again is", allowed=["missing", "if_not_present", "build", "never"])
    ] = None

    # Rejected unless empty or false.
    privileged: Annotated[Any, reject("privileged services are")] = None
    restart: Annotated[Any, reject("restarting a service is")] = None
    gpus: Annotated[Any, reject("GPUs are")] = None
    use_api_socket: Annotated[Any, reject("the engine's socket is")] = None
    tty: _Terminal = None
    stdin_open: _Terminal = None
    devices: _Devices = None
    device_cgroup_rules: _Devices = None
    pid: _HostNamespace = None
    uts: _HostNamespace = None
    userns_mode: _HostNamespace = None
    cgroup: _HostNamespace = None
    cgroup_parent: _HostNamespace = None
    dns: _Resolver = None
    dns_search: _Resolver = None
    dns_opt: _Resolver = None
    security_opt: _SecuritySetting = None
    cap_drop: _SecuritySetting = None
    read_only: _SecuritySetting = None
    group_add: _SecuritySetting = None
    sysctls: _KernelSetting = None
    ulimits: _KernelSetting = None
    oom_score_adj: _KernelSetting = None
    extends: _Unsupported = None
    secrets: _Unsupported = None
    configs: _Unsupported = None
    volumes_from: _Unsupported = None
    external_links: _Unsupported = None
    post_start: _Unsupported = None
    pre_stop: _Unsupported = None
    mac_address: _Unsupported = None
    cpuset: _Unsupported = None

    # Metadata, and settings of Compose's own commands.
    labels: NoEffect = None
    annotations: NoEffect = None
    logging: NoEffect = None
    attach: NoEffect = None
    develop: NoEffect = None
    # Services reach all of each other's ports, and no task runs on the host.
    ports: NoEffect = None
    expose: NoEffect = None
    # PID 1 is always an init process, and a service is stopped only after the agent's work has ended.
    init: NoEffect = None
    stop_signal: NoEffect = None
    stop_grace_period: NoEffect = None
    # Priorities on a contended host, which are not limits. Containers have no swap.
    cpu_shares: NoEffect = None
    mem_reservation: NoEffect = None
    mem_swappiness: NoEffect = None


class ComposeNetwork(ComposeModel):
    internal: Boolean = False
    external: Annotated[Any, reject("the host's networks are")] = None
    driver: Annotated[Any, reject("drivers other than 'bridge' are", allowed=["bridge"])] = None
    driver_opts: _Unsupported = None
    ipam: _FixedAddress = None
    enable_ipv6: _Unsupported = None
    name: NoEffect = None
    labels: NoEffect = None
    attachable: NoEffect = None


class ComposeVolume(ComposeModel):
    name: str = ""
    external: Annotated[Any, reject("external volumes are")] = None
    driver: Annotated[Any, reject("drivers other than 'local' are", allowed=["local"])] = None
    driver_opts: Annotated[Any, reject("host mounts and other driver options are")] = None
    labels: NoEffect = None


_Section = dict[str, dict[str, Any] | None]


class ComposeFile(ComposeModel):
    """The top level. Each entry of a section is validated separately, after interpolation and profile selection."""

    services: _Section = Field(default_factory=dict)
    networks: _Section = Field(default_factory=dict)
    volumes: _Section = Field(default_factory=dict)
    include: _Unsupported = None
    secrets: _Unsupported = None
    configs: _Unsupported = None
    models: _Unsupported = None
    version: NoEffect = None
    name: NoEffect = None
