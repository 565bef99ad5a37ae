"""What an engine says about itself, and what follows for the way that we reach its containers. Pure."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self


class Reach(StrEnum):
    """Where the engine's containers are, seen from this process."""

    NATIVE = "on this network"
    # A rootless Docker, or an engine beside the container that we run in. Sockets in a shared folder lead across.
    APART = "on another network of this machine"
    # Its published ports appear on our loopback, and it has a name for that loopback.
    VM = "in a virtual machine"
    REMOTE = "on another machine"


@dataclass(frozen=True)
class Host:
    """The machine that the engine runs containers on."""

    version: str
    architecture: str
    cpus: int
    memory: int
    name: str
    kernel: str
    desktop: bool
    podman: bool
    # Such as `rootless`, `selinux` and `userns`.
    security: frozenset[str]
    cgroup_version: str
    storage: str
    runtime: str
    containerd_store: bool = False

    @classmethod
    def of(cls, info: Mapping[str, Any]) -> Self:
        security = {each.split(",")[0].removeprefix("name=") for each in info.get("SecurityOptions") or []}
        return cls(
            version=info["ServerVersion"],
            architecture=info["Architecture"],
            cpus=info["NCPU"],
            memory=info["MemTotal"],
            name=info["Name"],
            kernel=info["KernelVersion"],
            desktop="Docker Desktop" in info["OperatingSystem"],
            podman="BuildahVersion" in info,
            # Podman 4 says so only in a field of its own.
            security=frozenset(security | {"rootless"} if info.get("Rootless") else security),
            cgroup_version=info.get("CgroupVersion", "1"),
            storage=info.get("Driver", ""),
            runtime=info.get("DefaultRuntime", ""),
            containerd_store="io.containerd.snapshotter" in str(info.get("DriverStatus")),
        )

    @property
    def rootless(self) -> bool:
        return "rootless" in self.security

    @property
    def saves_slowly(self) -> bool:
        """Whether it is Docker's own store, with a driver that cannot tell what a container has changed."""
        return self.storage == "fuse-overlayfs" and not (self.podman or self.containerd_store)

    @property
    def name_of_our_loopback(self) -> str:
        """For a container in a virtual machine."""
        return "host.containers.internal" if self.podman else "host.docker.internal"

    def reach(self, system: str, name: str, kernel: str, *, in_container: bool) -> Reach:
        """From a process on the operating `system` called `name`, which may be in a container of this engine."""
        if in_container:
            return Reach.APART
        if system != "Linux" or self.desktop or (name != self.name and self.name.startswith(("colima", "lima-"))):
            return Reach.VM
        if kernel != self.kernel:
            return Reach.REMOTE
        # To a rootless Podman the host's network is the real one; to a rootless Docker it is a namespace of its own.
        return Reach.APART if name != self.name or (self.rootless and not self.podman) else Reach.NATIVE

    def maps_caller_to_root(self, system: str) -> bool:
        """Docker Desktop for Linux shares folders through a user namespace, as a rootless engine does."""
        return self.rootless or (self.desktop and system == "Linux" and "microsoft" not in self.kernel.lower())
