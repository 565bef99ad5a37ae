"""What a container is to be, and the engine's words for that."""

import hashlib
import resource
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from orchestrator.engine.connection import Engine
from orchestrator.options import Limits

HOSTNAME = "sandbox"
_CPU_PERIOD = 100_000
_MOST = 1 << 20
# Docker's default ones less MKNOD, which a package manager and sudo need. Process 1 keeps the last to itself.
_OF_ROOT = (
    *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "NET_BIND_SERVICE", "NET_RAW"),
    *("SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT", "NET_ADMIN"),
)
_TUN = {"PathOnHost": "/dev/net/tun", "PathInContainer": "/dev/net/tun", "CgroupPermissions": "rw"}
_PROXIES = ("http_proxy", "https_proxy", "ftp_proxy", "HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY")


@dataclass(frozen=True)
class Bind:
    source: Path
    target: str
    writable: bool = False


@dataclass(frozen=True)
class DiskVolume:
    """Mount an engine volume in a container.

    Attributes:
        name: The volume's name. If empty, the volume is anonymous and belongs to its container.
        target: The mount point.
        writable: Whether the container may write to it. Without `options`, a writable volume is initialized from the
            image's content at `target`.
        options: Driver options, with which the engine mounts a file system on the volume.
    """

    name: str
    target: str
    writable: bool = False
    options: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ContainerSpec:
    """A container to create. With `limits` it is sealed; without, it is a build step that runs as root."""

    image: str
    command: Sequence[str]
    labels: Mapping[str, str]
    limits: Limits | None
    network: Literal["none", "bridge", "host"] = "none"
    workdir: str = "/"
    binds: Sequence[Bind] = ()
    # Small volumes in memory, by name, and where each is mounted.
    volumes: Mapping[str, str] = field(default_factory=dict)
    scratch: Sequence[str] = ()
    # A file to be its /etc/hosts, in place of the engine's. Its own name is then `HOSTNAME`.
    hosts: Path | None = None
    published: int | None = None
    read_only: bool = False
    # Containers that share sockets and folders have the same one.
    family: str = ""
    disk_volumes: Sequence[DiskVolume] = ()
    # Its process 1 is root, makes its own network, and talks to us through its output. It may write to no host folder.
    as_root: bool = False
    # Variables of the image that process 1 must not get.
    unset: Sequence[str] = ()
    hostname: str = HOSTNAME
    shm_size: int | None = None
    # In place of `scratch`, each with its size or 0.
    tmpfs: Mapping[str, int] = field(default_factory=dict)

    @property
    def runtime(self) -> str | None:
        return self.limits.runtime if self.limits else None


def _user(engine: Engine, plan: ContainerSpec) -> tuple[int, int]:
    return engine.user if plan.limits else (0, 0)


def volume_options(engine: Engine, plan: ContainerSpec) -> dict[str, str]:
    uid, gid = _user(engine, plan)
    # Podman takes `size` for a disk quota.
    return {"type": "tmpfs", "device": "tmpfs", "o": f"nr_blocks=256,nr_inodes=1024,mode=0700,uid={uid},gid={gid}"}


def _mounts(engine: Engine, plan: ContainerSpec) -> dict[str, Any]:
    driver = {"Name": "local", "Options": volume_options(engine, plan)}
    volume = {"Labels": plan.labels, "NoCopy": True, "DriverConfig": driver}
    volumes: list[dict[str, Any]] = [
        {"Type": "volume", "Source": n, "Target": t, "VolumeOptions": volume} for n, t in plan.volumes.items()
    ]
    for each in plan.disk_volumes:
        on_disk = {"Labels": plan.labels if each.name else {}, "NoCopy": not each.writable}
        if each.options:
            on_disk |= {"NoCopy": True, "DriverConfig": {"Name": "local", "Options": each.options}}
        place = {"Source": each.name, "Target": each.target, "ReadOnly": not each.writable}
        volumes.append({"Type": "volume", **place, "VolumeOptions": on_disk})
    hosts = [Bind(plan.hosts, "/etc/hosts")] if plan.hosts else []
    binds = [(str(engine.shared(bind.source)), bind.target, bind.writable) for bind in (*plan.binds, *hosts)]
    if "selinux" in engine.host.security:
        # Only this older form can ask for a folder to be given the container's label.
        relabelled = [f"{source}:{target}:{'rw' if writable else 'ro'},Z" for source, target, writable in binds]
        return {"Mounts": volumes, "Binds": relabelled}
    plain = [{"Type": "bind", "Source": s, "Target": t, "ReadOnly": not writable} for s, t, writable in binds]
    return {"Mounts": [*plain, *volumes]}


def _selinux_level(engine: Engine, plan: ContainerSpec) -> list[str]:
    """Containers can use each other's sockets only at the same level. Each family has one, and stays confined."""
    if "selinux" not in engine.host.security or not plan.family:
        return []
    low, high = divmod(int.from_bytes(hashlib.sha256(plan.family.encode()).digest()) % (512 * 512), 512)
    return [f"label=level:s0:c{low},c{512 + high}"]


def _ulimits(engine: Engine) -> list[dict[str, Any]]:
    # A core dump would put the gateway's keys on a disk.
    limits = {"core": 0}
    if engine.host.podman and not engine.host.rootless:
        # Given one limit, Podman drops its configured ones for constants that a locked-down host refuses.
        for name, kind in {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}.items():
            ours = resource.getrlimit(kind)[1]
            limits[name] = ours if 0 < ours < _MOST else _MOST
    return [{"Name": name, "Soft": value, "Hard": value} for name, value in limits.items()]


def _network(engine: Engine, plan: ContainerSpec) -> str:
    own = engine.own_container
    return f"container:{own.id}" if own and plan.network == "host" else plan.network


def _skips_network_setup(engine: Engine, plan: ContainerSpec) -> bool:
    """Docker spends half of a start on setting up even no network. runc alone makes the same empty namespace with its
    loopback, but no hosts file; other runtimes may leave the loopback down."""
    is_runc = not engine.host.podman and (plan.runtime or engine.host.runtime) == "runc"
    return plan.network == "none" and (plan.hosts is not None or plan.as_root) and is_runc


def config(engine: Engine, plan: ContainerSpec) -> dict[str, Any]:
    uid, gid = (0, 0) if plan.as_root else _user(engine, plan)
    ports = [f"{plan.published}/tcp"] if plan.published else []
    host: dict[str, Any] = {
        "NetworkMode": _network(engine, plan),
        **_mounts(engine, plan),
        "Tmpfs": dict.fromkeys(plan.scratch, "mode=1777,size=64m"),
        "PortBindings": {port: [{"HostIp": "127.0.0.1", "HostPort": ""}] for port in ports},
        "ReadonlyRootfs": plan.read_only,
        "Runtime": plan.runtime,
        "LogConfig": {"Type": "json-file"},
    }
    if plan.limits:
        host |= {
            "CapDrop": ["ALL"],
            "SecurityOpt": ["no-new-privileges", *_selinux_level(engine, plan)],
            "Memory": plan.limits.memory,
            "MemorySwap": plan.limits.memory,
            # Not NanoCpus, which an engine that cannot enforce it refuses, so that it could not be waived.
            "CpuPeriod": _CPU_PERIOD,
            "CpuQuota": round(min(plan.limits.cpus, engine.host.cpus) * _CPU_PERIOD),
            "PidsLimit": plan.limits.pids,
            "Ulimits": _ulimits(engine),
            "LogConfig": {"Type": "json-file", "Config": {"max-size": str(plan.limits.log_size // 2), "max-file": "2"}},
        }
    if plan.as_root:
        host |= {"CapAdd": _OF_ROOT, "SecurityOpt": _selinux_level(engine, plan), "Devices": [_TUN]}
        host |= {"LogConfig": {"Type": "none"}, "ShmSize": plan.shm_size or 64 << 20}
        host["Tmpfs"] = {path: f"size={size}" if size else "" for path, size in plan.tmpfs.items()}
    if plan.network == "none":
        host["Sysctls"] = {"net.ipv4.ip_unprivileged_port_start": "0"}
    return {
        "Image": plan.image,
        "Entrypoint": list(plan.command[:1]),
        "Cmd": list(plan.command[1:]),
        "Hostname": plan.hostname if plan.hosts or plan.as_root else "",
        "User": f"{uid}:{gid}",
        # Podman hands its own proxies to a container, and a build step would save them, passwords and all.
        "Env": [f"{name}=" for name in (*plan.unset, *(_PROXIES if engine.host.podman else ()))],
        "WorkingDir": plan.workdir,
        "Labels": plan.labels,
        "OpenStdin": True,
        "StdinOnce": True,
        "AttachStdin": True,
        "Healthcheck": {"Test": ["NONE"]},
        "ExposedPorts": {port: {} for port in ports},
        "NetworkDisabled": _skips_network_setup(engine, plan),
        "HostConfig": host,
    }
