"""Models of a service's `volumes` and `tmpfs` entries."""

from typing import Annotated, Any, Self

from pydantic import model_validator

from orchestrator.environment.compose.validation import ComposeModel, NoEffect
from orchestrator.environment.compose.values import Boolean, ByteCount, ContainerPath, reject, shown

# The long-syntax equivalent of each option in `SOURCE:TARGET:OPTIONS`.
_MOUNT_OPTIONS: dict[str, dict[str, Any]] = {
    "ro": {"read_only": "true"},
    "rw": {"read_only": "false"},
    **{label: {"bind": {"selinux": label}} for label in ("z", "Z")},
    **{mode: {"consistency": mode} for mode in ("cached", "delegated", "consistent")},
}
# The engine mounts every tmpfs with these options.
_DEFAULT_TMPFS_OPTIONS = "", "rw", "noexec", "nosuid", "nodev"


class ComposeBindOptions(ComposeModel):
    create_host_path: Boolean = True
    propagation: Annotated[Any, reject("mount propagation is", allowed=["rprivate"])] = None
    selinux: NoEffect = None


class ComposeVolumeOptions(ComposeModel):
    nocopy: Annotated[Any, reject("a volume without the image's content is")] = None
    subpath: Annotated[Any, reject("mounting part of a volume is")] = None


class ComposeTmpfsOptions(ComposeModel):
    size: ByteCount = 0
    mode: Annotated[Any, reject("a file mode is")] = None


class ComposeMount(ComposeModel):
    type: str
    source: str = ""
    target: ContainerPath
    read_only: Boolean = False
    bind: ComposeBindOptions | None = None
    volume: ComposeVolumeOptions | None = None
    tmpfs: ComposeTmpfsOptions | None = None
    consistency: NoEffect = None

    @classmethod
    def expand_short_syntax(cls, text: str) -> Any:
        """Expand `TARGET` or `SOURCE:TARGET[:OPTIONS]`."""
        if ":" not in text:
            return {"type": "volume", "target": text}
        source, _, remainder = text.partition(":")
        target, _, options = remainder.partition(":")
        mount_type = "bind" if source.startswith(("/", ".", "~")) else "volume"
        mount = {"type": mount_type, "source": source, "target": target}
        for option in filter(None, options.split(",")):
            if option not in _MOUNT_OPTIONS:
                raise ValueError(f"the mount option {shown(option)} is not supported")
            mount |= _MOUNT_OPTIONS[option]
        return mount

    @model_validator(mode="after")
    def _check_supported(self) -> Self:
        if self.type not in ("bind", "volume", "tmpfs"):
            raise ValueError(f"the type {shown(self.type)} is not supported")
        if self.source.endswith(("docker.sock", "podman.sock")):
            raise ValueError("the engine's socket is not supported")
        if self.type == "tmpfs" and (self.read_only or self.source):
            raise ValueError("'read_only' and 'source' are not supported for the type 'tmpfs'")
        if self.type != "tmpfs" and self.tmpfs:
            raise ValueError(f"'tmpfs' is not supported for the type {shown(self.type)}")
        return self


def expand_tmpfs_entry(text: str) -> dict[str, Any]:
    """Return the long syntax of a `PATH[:OPTIONS]` entry of a service's `tmpfs` key."""
    target, _, options = text.partition(":")
    tmpfs_options = {}
    for option in options.split(","):
        if option.startswith("size="):
            tmpfs_options["size"] = option.removeprefix("size=")
        elif option not in _DEFAULT_TMPFS_OPTIONS:
            raise ValueError(f"the tmpfs option {shown(option)} is not supported")
    return {"type": "tmpfs", "target": target, "tmpfs": tmpfs_options}
