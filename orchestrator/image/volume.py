"""Volumes that are filled once and then mounted read-only: the runtime of every environment, and parts of images."""

import posixpath
import secrets
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Self

from orchestrator.engine import images
from orchestrator.engine.connection import Refused, connect
from orchestrator.engine.containers import (
    Container,
    create_volume,
    list_volumes,
    remove_volume,
    volume_labels,
    volume_path,
)
from orchestrator.engine.folder import Folder, temporary_container
from orchestrator.engine.spec import ContainerSpec, DiskVolume
from orchestrator.errors import EngineError
from orchestrator.image.assets import ASSETS
from orchestrator.image.base import base_image
from orchestrator.image.layer import KIND_LABEL, Layer, content_tag
from orchestrator.options import SandboxOptions, State

_FILLING = "orchestrator.filling"
_WORKS = "orchestrator.works"
_DONE = "-done"
_OVERLAID = {"/opt/venv": "original", "/repo": "repo"}
_TOP_LAYERS = {"repo": 1, "repo-difference": 2, "gateway": 1}


@dataclass(frozen=True)
class Volume(Layer):
    """A step whose script fills `/volume`. `ensure` returns the volume's name.

    Labels cannot be changed, so a second, empty volume says that the first is whole. With an `identity`, one volume
    serves every parent for which that is the same.
    """

    identity: str = ""

    @cached_property
    def tag(self) -> str:
        inputs = sorted((name, content.hex()) for name, content in self._inputs.items())
        return content_tag(self.kind, self.identity, inputs) if self.identity else super().tag

    @property
    def name(self) -> str:
        return self.tag.replace(":", "-")

    def find(self) -> str | None:
        filled, done = (volume_labels(connect(), self.name + end) for end in ("", _DONE))
        return self.name if filled and filled == done else None

    @property
    def _activity(self) -> str:
        return f"copying files that containers share into the volume {self.name}"

    def _make_volumes(self) -> list[DiskVolume]:
        remove_volume(connect(), self.name + _DONE)
        create_volume(connect(), self.name, {KIND_LABEL: self.kind, _FILLING: secrets.token_hex(8)})
        return [DiskVolume(self.name, "/volume", writable=True)]

    def _save(self, container: Container) -> str:
        create_volume(connect(), self.name + _DONE, volume_labels(connect(), self.name) or {})
        return self.name


@cache
def _init_files() -> dict[str, bytes]:
    folder = Path(__file__).parents[1] / "environment/init"
    files = {f"init/{file.name}": file.read_bytes() for file in sorted(folder.glob("*.py"))}
    return files | {"watch.py": (ASSETS / "runtime/watch.py").read_bytes()}


def _tools(options: SandboxOptions) -> Layer:
    """Its Python is that of the sandboxes' base, so that their dependencies fit it."""
    return Layer("tools", Layer("base", base_image(options.state, options.build.base_image)))


def runtime_volume(options: SandboxOptions) -> Volume:
    return Volume("runtime", _tools(options), files=_init_files())


def _kind(image: str) -> str:
    """Empty for an image that we did not build. One that a user built on ours has our label, but not our name."""
    engine = connect()
    is_ours = any(tag.startswith("orchestrator-") for tag in images.layers_of(engine, image)[1])
    return str(images.settings_of(engine, image).get("Labels", {}).get(KIND_LABEL, "")) if is_ours else ""


def _copy_of(kind: str, image: str) -> Volume:
    """One serves all images that differ only in their top layers, which write to neither /usr nor /opt/venv."""
    layers = images.layers_of(connect(), image)[0]
    return Volume(kind, image, identity=" ".join(layers[: len(layers) - _TOP_LAYERS.get(_kind(image), 0)]))


def server_volumes(image: str) -> tuple[Volume, Volume]:
    """The dependencies and the repo of an image."""
    return _copy_of("libraries", image), Volume("source", image)


@dataclass(frozen=True)
class Overlay:
    """Mount the directory `inside` of the volume `lower` at `target`, with a writable layer for one container."""

    lower: str
    inside: str
    target: str

    @property
    def volumes(self) -> tuple[str, str]:
        """The container's own: one for its changes, and one in which the kernel prepares them."""
        name = posixpath.basename(self.target)
        return name, f"{name}-work"

    @property
    def held(self) -> DiskVolume:
        """Only a volume that a container mounts is safe from pruning."""
        return DiskVolume(self.lower, f"/run/image/{self.volumes[0]}")

    def mount(self, folder: Folder) -> DiskVolume:
        upper, work = map(folder.resource, self.volumes)
        create_volume(connect(), work, folder.labels)
        path = volume_path(connect(), self.lower)
        layers = f"lowerdir={path}/{self.inside},upperdir={path.replace(self.lower, upper)}"
        options = {"type": "overlay", "device": "overlay", "o": f"{layers},workdir={path.replace(self.lower, work)}"}
        return DiskVolume(upper, self.target, True, options)


@dataclass(frozen=True)
class SharedFiles:
    """Copies of parts of an image, to be mounted over those parts.

    fuse-overlayfs is slow, and gives each container a file cache of its own. Other drivers need none of this.
    """

    programs: Sequence[DiskVolume] = ()
    overlays: Sequence[Overlay] = ()

    @classmethod
    def of(cls, image: str, state: State, *, has_own_base: bool) -> Self:
        """Missing volumes are filled. With `has_own_base`, /usr may have places that a sandbox can write to."""
        if not _shares(image):
            return cls()
        wanted = {} if has_own_base else {"/usr": _copy_of("programs", image)}
        if _kind(image).startswith("repo") and _can_overlay(image, state):
            libraries, source = server_volumes(image)
            # An edit is to cost only its difference, not another copy of the repo.
            wanted |= {"/opt/venv": libraries} | ({"/repo": source} if _kind(image) == "repo" else {})
        fill([*wanted.values()], state)
        names = {target: volume.name for target, volume in wanted.items()}
        overlays = [Overlay(names[target], inside, target) for target, inside in _OVERLAID.items() if target in names]
        return cls([DiskVolume(names["/usr"], "/usr")] if "/usr" in names else [], overlays)


def fill(volumes: Sequence[Volume], state: State) -> None:
    """Those that are missing, all at once."""
    with ThreadPoolExecutor() as threads:
        fillings = [threads.submit(copy_context().run, each.ensure, state) for each in volumes if not each.find()]
    for filling in fillings:
        filling.result()


def _shares(image: str) -> bool:
    return connect().reads_through_fuse and "selinux" not in connect().host.security and bool(_kind(image))


def shared_programs(image: str) -> list[DiskVolume]:
    """The copy of an image's /usr, if `SharedFiles.of` has made one."""
    name = _shares(image) and _copy_of("programs", image).find()
    return [DiskVolume(name, "/usr")] if name else []


def can_share_by_overlay(image: str, state: State) -> bool:
    return _shares(image) and _can_overlay(image, state)


def _can_overlay(image: str, state: State) -> bool:
    """An engine often has fuse-overlayfs because it cannot. The answer is kept as the label of an empty volume."""
    engine = connect()
    name = content_tag("overlay", engine.host.kernel).replace(":", "-")
    if not (labels := volume_labels(engine, name)):
        labels = {KIND_LABEL: "overlay", _FILLING: "", _WORKS: _try_overlay(image, state)}
        create_volume(engine, name, labels)
    return labels[_WORKS] == "yes"


def _try_overlay(image: str, state: State) -> str:
    with temporary_container(state.home, "trial") as (folder, container):
        overlay = Overlay(folder.resource("lower"), ".", "/trial")
        try:
            create_volume(connect(), overlay.lower, folder.labels)
            container.create(ContainerSpec(image, ["true"], folder.labels, None, disk_volumes=[overlay.mount(folder)]))
            container.start()
        except Refused as refusal:
            if "mount" not in refusal.cause:
                raise
            return "no"
        finally:
            container.remove()
            for name in "lower", *overlay.volumes:
                remove_volume(connect(), folder.resource(name))
    return "yes"


def prune_volumes(kinds: Collection[str], made_by: float) -> list[str]:
    """Remove those that no container uses."""
    removed, every = [], list_volumes(connect(), _FILLING)
    old = (each for each in every if each.labels[KIND_LABEL] in kinds and each.created <= made_by)
    for name in sorted({each.name.removesuffix(_DONE) for each in old}):
        try:
            remove_volume(connect(), name)
        except EngineError:
            continue
        remove_volume(connect(), name + _DONE)
        removed.append(name)
    return removed
