"""The git objects that a snapshot's commits build on. With them it needs neither the clone nor the image."""

import filecmp
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from orchestrator.engine.folder import temporary_container
from orchestrator.engine.spec import ContainerSpec
from orchestrator.errors import InputError, SourceError
from orchestrator.files import archive
from orchestrator.files.disk import CHUNK
from orchestrator.files.git import git
from orchestrator.files.tree import Tree
from orchestrator.snapshots.chunks import link_or_copy
from orchestrator.snapshots.manifest import SOURCE, SnapshotManifest
from orchestrator.snapshots.store import members

# Nothing else is ever shown to git on the host: no settings, hooks or alternates.
PACK = re.compile(r"pack-[0-9a-f]{40}\.pack|shallow")
_INDEX = re.compile(r"pack-[0-9a-f]{40}\.idx")


def _is_ours(name: str) -> bool:
    return bool(PACK.fullmatch(name) or _INDEX.fullmatch(name))


def files_of(source: Path) -> list[Path]:
    return sorted(path for path in source.glob("*") if _is_ours(path.name) and path.is_file() and not path.is_symlink())


def link(source: Path, target: Path) -> None:
    """Give the folder `target` the packs of `source`."""
    target.mkdir(exist_ok=True)
    for path in files_of(source):
        link_or_copy(path, target / path.name)


def fetch(image_id: str, source: Path, store: Path, home: Path) -> None:
    """Fill `source` with the image's packs, sharing them with the snapshots in `store` that have them too."""
    for other in members(store):
        with suppress(InputError, OSError):
            if SnapshotManifest.load(other).image_id == image_id and files_of(other / SOURCE):
                link(other / SOURCE, source)
                return
    for path in files_of(source):
        path.unlink()
    _download(image_id, source, home)
    share(source, store)


def _download(image_id: str, source: Path, home: Path) -> None:
    """From a container that never runs, since on a rootless engine a sandbox can change its own copy."""
    with temporary_container(home, "source") as (folder, container), tempfile.TemporaryFile(dir=folder.path) as tar:
        container.create(ContainerSpec(image_id, ["true"], folder.labels, None))
        tar.writelines(container.download("/opt/source"))
        tar.seek(0)
        for member, content in archive.members(tar):
            place, _, name = member.name.rpartition("/")
            if content and place in ("source", "source/objects/pack") and _is_ours(name):
                Tree(source).write(name, iter(partial(content.read, CHUNK), b""))


def share(source: Path, store: Path) -> None:
    """Replace each file with a hard link to an equal one in `store`."""
    for path in files_of(source):
        for twin in (other / SOURCE / path.name for other in members(store)):
            with suppress(OSError):
                if not twin.is_symlink() and filecmp.cmp(twin, path, shallow=False):
                    os.link(twin, source / "link")
                    os.replace(source / "link", path)
                    break


@contextmanager
def as_repository(source: Path, commit: str) -> Iterator[Path]:
    """A bare repository of our own making, with these packs and its HEAD at `commit`."""
    with tempfile.TemporaryDirectory(prefix="orchestrator-") as scratch:
        bare = Path(scratch)
        for folder in "objects/pack", "refs":
            (bare / folder).mkdir(parents=True)
        (bare / "HEAD").write_text(f"{commit}\n")
        (bare / "config").write_text("[core]\nbare = true\n")
        for path in files_of(source):
            (bare / ("" if path.name == "shallow" else "objects/pack") / path.name).symlink_to(path)
        yield bare


def verify(bare: Path, snapshot: Path) -> None:
    """Check that each index is true to its pack. With a false one, other code would be cached as a known commit's."""
    try:
        for pack in bare.glob("objects/pack/*.pack"):
            git(bare, "-c", "pack.writeReverseIndex=false", "index-pack", "--verify", pack)
    except SourceError as error:
        raise InputError(f"the code in {snapshot} is damaged", details={"error": error.cause}) from None


def index(source: Path, commit: str, file: Path) -> None:
    """Index packs that came from elsewhere. A foreign index could pass any content off as a known commit."""
    try:
        with as_repository(source, commit) as bare:
            for pack in source.glob("*.pack"):
                git(bare, "-c", "pack.writeReverseIndex=false", "index-pack", pack)
        with as_repository(source, commit) as bare:
            git(bare, "rev-list", "--quiet", "--objects", "--no-walk", "HEAD")
    except SourceError as error:
        raise InputError(f"the code in {file} is damaged", details={"error": error.cause}) from None
