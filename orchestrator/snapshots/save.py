"""Makes a snapshot of a sandbox that runs, or of a data root that none is using."""

import filecmp
import mmap
import os
import secrets
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from orchestrator.engine import images
from orchestrator.engine.connection import connect
from orchestrator.errors import DataRootError, InputError
from orchestrator.files.disk import disk_errors
from orchestrator.files.subfolder import inside
from orchestrator.files.tree import Tree, remove_tree
from orchestrator.image.build import Image
from orchestrator.network.route import SHORTEST_KEY
from orchestrator.options import SandboxOptions
from orchestrator.sandbox import data_root
from orchestrator.sandbox.commits import WhilePaused
from orchestrator.sandbox.handle import Handle
from orchestrator.snapshots import packs, store
from orchestrator.snapshots.manifest import DATA, SOURCE, SnapshotManifest
from orchestrator.snapshots.snapshot import RESTORED, Snapshot
from orchestrator.text import one_line

# Several, since the snapshots of several servers may take turns in one folder.
_SHARED_WITH = 8


@dataclass(frozen=True)
class SnapshotSource:
    """What is to be saved. `tidy` may change the copy."""

    label: str
    data: Tree
    image: Image
    masks: Collection[str]
    while_paused: WhilePaused
    keys: Collection[str] = field(default=(), repr=False)
    tidy: Callable[[Tree], None] = lambda _: None

    @classmethod
    def of_sandbox(cls, handle: Handle) -> "SnapshotSource":
        record = handle.record
        if handle.stopped and handle.is_throwaway:
            raise InputError(
                f"sandbox {handle.name} has been stopped, and its temporary data root went with it",
                hint="take the snapshot before `stop`, or give the server a data root",
            )
        if handle.stopped:
            return cls.of_data_root(record.data_root, record.image, record.masks, handle.name)
        return cls(handle.name, handle.data, record.image, record.masks, handle.while_paused)

    @classmethod
    def of_data_root(cls, root: Path, image: Image, masks: Collection[str], label: str = "data") -> "SnapshotSource":
        root = root.resolve()
        if not Tree(root).exists(inside(root, data_root.OWNER)):
            raise DataRootError(f"no sandbox has used {root} as its data root")

        def while_taken(copy: Callable[[], None]) -> None:
            with data_root.taken(root):
                if image.commit:
                    data_root.bind_to_code(Tree(root), image)
                copy()

        return cls(label, Tree(root), image, masks, while_taken)


def has_image(image: Image) -> bool:
    return images.find(connect(), image.id) is not None


@disk_errors("take a snapshot")
def save(source: SnapshotSource, name: str | None, folder: Path | str | None, options: SandboxOptions) -> Snapshot:
    place, image, identifier = store.store_of(options.state.home, folder), source.image, secrets.token_hex(8)
    name = f"{source.label}-{identifier[:6]}" if name is None else name
    if place.is_relative_to(source.data.root):
        raise InputError(f"{place} lies in the data root that is to be saved", hint="choose a folder outside it")
    with store.adding(place, name) as draft:
        (draft / SOURCE).mkdir()
        if image.commit:
            packs.fetch(image.id, draft / SOURCE, place, options.state.home)
        copy = Tree(draft / DATA)

        def take() -> None:
            remove_tree(copy.root)
            source.data.copy_to(copy, skip=lambda entry: entry.path in (*source.masks, data_root.OWNER, RESTORED))

        source.while_paused(take)
        source.tidy(copy)
        _refuse_keys(copy, source)
        _share_with_earlier(copy, place)
        manifest = SnapshotManifest(
            id=identifier,
            name=name,
            created=datetime.now(UTC),
            head=data_root.head(copy),
            clone_head=image.head,
            commit=image.commit,
            image_id=image.id,
        )
        manifest.save(draft)
    return Snapshot(place / name, manifest, options)


def _share_with_earlier(copy: Tree, place: Path) -> None:
    """Make each file a hard link to its equal in one of the newest snapshots in `place`."""
    ages = {}
    for folder in store.members(place):
        with suppress(InputError, OSError):
            ages[folder] = SnapshotManifest.load(folder).created
    earlier = [Tree(folder) for folder in sorted(ages, key=ages.__getitem__, reverse=True)[:_SHARED_WITH]]

    def looks(found: os.stat_result | None) -> object:
        return found and (found.st_mode, found.st_size, found.st_mtime_ns)

    spare = copy.root.with_name("link")
    for path, found in [(entry.path, entry.stat) for entry in copy.walk() if entry.is_file] if earlier else ():
        for other in earlier:
            twin = other.root / DATA / path
            # The other snapshot may be removed meanwhile, and not every file system has hard links.
            with suppress(OSError):
                if looks(other.stat(f"{DATA}/{path}")) == looks(found) and filecmp.cmp(twin, copy.root / path, False):
                    os.link(twin, spare, follow_symlinks=False)
                    spare.replace(copy.root / path)
                    break


def _refuse_keys(copy: Tree, source: SnapshotSource) -> None:
    wanted = [key.encode() for key in source.keys if len(key) >= SHORTEST_KEY]
    for entry in copy.walk() if wanted else ():
        if entry.stat.st_size and (file := entry.open()):
            with file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                if any(content.find(key) >= 0 for key in wanted):
                    raise DataRootError(
                        f"{source.data.root / one_line(entry.path)} holds a key, which no snapshot may",
                        hint="remove the key from that file, and take the snapshot again",
                    )
