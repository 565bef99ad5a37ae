"""A snapshot that has been saved: found, started from, moved and removed."""

import hashlib
import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from orchestrator.errors import DataRootError, InputError
from orchestrator.files.digest import listing
from orchestrator.files.locks import locked, private_folder, scratch_folder
from orchestrator.files.tree import Tree, overlaps
from orchestrator.image.build import Image, Layout, build_image
from orchestrator.options import SandboxOptions
from orchestrator.sandbox import commits, data_root
from orchestrator.snapshots import chunks, export, packs, store
from orchestrator.snapshots.manifest import CHUNKED, DATA, MANIFEST, PLAIN, SOURCE, SnapshotManifest
from orchestrator.text import one_line

# In a data root: the id of the snapshot that filled it.
RESTORED = f"{data_root.OURS}/snapshot"


@dataclass(frozen=True)
class Snapshot:
    """An immutable copy of a server's repository and data root, from which other servers can start.

    Create one with `IsolatedServer.snapshot`, or load one with `Snapshot.open`.

    Attributes:
        path: The snapshot's directory.
        manifest: The content of its `snapshot.json`.
        options: The options with which it was opened.
    """

    path: Path
    manifest: SnapshotManifest = field(repr=False)
    options: SandboxOptions = field(repr=False, compare=False)

    @classmethod
    def open(cls, reference: Path | str, options: SandboxOptions | None = None) -> Self:
        """Load a snapshot. An exported file is imported on first use.

        Args:
            reference: The snapshot's name, its directory or its exported file. A `Path` is never treated as a name.
            options: Options whose `home` is the state directory to search.

        Returns:
            The snapshot.

        Raises:
            InputError: The snapshot does not exist, is damaged, or has a newer format.
        """
        options = options or SandboxOptions()
        path = locate(reference, options)
        if path.is_file():
            with export.reading(path) as (manifest, _):
                imported = store.store_of(options.state.home) / f"imported-{manifest.id}"
            with locked(imported.with_name(".import.lock")):
                path = imported if imported.exists() else cls.import_file(path, imported.name, options=options).path
        return cls(path, SnapshotManifest.load(path), options)

    @classmethod
    def all(cls, options: SandboxOptions | None = None, *, folder: Path | str | None = None) -> list[Self]:
        """List the stored snapshots. A damaged one is skipped, with a message on standard error.

        Args:
            options: Options whose `home` is the state directory to search.
            folder: A directory to search instead of the state directory.

        Returns:
            The snapshots, oldest first.
        """
        options = options or SandboxOptions()
        found = []
        for path in store.members(store.store_of(options.state.home, folder)):
            try:
                if (path / MANIFEST).exists():
                    found.append(cls.open(path, options))
            except InputError as error:
                options.state.note(one_line(error.cause, 400))
        return sorted(found, key=lambda snapshot: snapshot.manifest.created)

    @classmethod
    def import_file(
        cls,
        file: Path | str,
        name: str | None = None,
        *,
        folder: Path | str | None = None,
        options: SandboxOptions | None = None,
    ) -> Self:
        """Unpack a file that `export` wrote.

        Args:
            file: The exported file.
            name: The name of the new snapshot. The default is its name when it was exported.
            folder: The directory in which to store it. The default is in the state directory.
            options: Options whose `home` is the state directory.

        Returns:
            The imported snapshot.

        Raises:
            InputError: `file` is damaged, or `name` is invalid or in use.
        """
        options, file = options or SandboxOptions(), Path(file)
        place = store.store_of(options.state.home, folder)
        with export.reading(file) as (manifest, unpack):
            manifest = manifest.model_copy(update={"name": name or manifest.name, "image_id": "", "format": PLAIN})
            with store.adding(place, manifest.name) as draft:
                unpack(draft)
                if data_root.head(Tree(draft / DATA)) != manifest.head:
                    raise InputError(f"the repo in {file} is not at the commit that its {MANIFEST} names")
                if manifest.commit:
                    packs.index(draft / SOURCE, manifest.commit, file)
                    packs.share(draft / SOURCE, place)
                manifest.save(draft)
        return cls(place / manifest.name, manifest, options)

    @property
    def name(self) -> str:
        """The name of the snapshot's directory."""
        return self.path.name

    @property
    def id(self) -> str:
        """An identifier that stays the same when the snapshot is moved or renamed."""
        return self.manifest.id

    @property
    def head(self) -> str:
        """The commit that the repo was at."""
        return self.manifest.head

    def identity(self) -> dict[str, Any]:
        """Return the snapshot's `name`, `id`, `created` and `head` as JSON-compatible values."""
        return {"name": self.name, **self.manifest.model_dump(mode="json", include={"id", "created", "head"})}

    def digest(self) -> str:
        """Return the SHA-256 of the data root's files and links, including evolved commits.

        Moving or exporting the snapshot does not change the digest.
        """
        with self._as_plain() as plain:
            rows = [(path, *what.partition(" ")) for path, what in listing(plain._data.root).items()]
        found = {path: f"link {value}" if kind == "link" else value for path, kind, _, value in rows if value}
        return hashlib.sha256(json.dumps(found, sort_keys=True).encode()).hexdigest()

    def export(self, target: Path | str) -> Path:
        """Write the whole snapshot as one file.

        Args:
            target: The file to write.

        Returns:
            The path of the file.

        Raises:
            InputError: `target` overlaps the snapshot, or the snapshot has been removed or replaced.
        """
        self._require_unchanged()
        if overlaps(Path(target), self.path):
            raise InputError(f"{target} overlaps the snapshot itself", hint="name a file outside it")
        with self._as_plain() as plain:
            export.write(plain.path, Path(target))
        return Path(target)

    def export_bundle(self, target: Path | str) -> Path:
        """Write the commits made since the clone's HEAD as a git bundle.

        Args:
            target: The file to write.

        Returns:
            The path of the bundle.

        Raises:
            InputError: There are no commits to export.
        """
        return self._export_commits(Path(target), "bundle")

    def export_patch(self, target: Path | str) -> Path:
        """Write the commits made since the clone's HEAD as patches for `git am`.

        Args:
            target: The file to write.

        Returns:
            The path of the file.

        Raises:
            InputError: There are no commits to export.
        """
        return self._export_commits(Path(target), "patch")

    def remove(self) -> None:
        """Delete the snapshot. Servers that were started from it are not affected."""
        if self.path.exists():
            self._require_unchanged()
            store.remove(self.path)

    def image(self, options: SandboxOptions, layout: Layout | None = None) -> Image:
        """Find the image that the snapshot's server ran, or rebuild it from the snapshot's git objects.

        Args:
            options: Options for the build.
            layout: The layout of the repository in the image. The default is `Layout()`.

        Returns:
            The image.

        Raises:
            BuildError: The image could not be built.
        """
        self._require_unchanged()
        if not self.manifest.commit:
            return build_image(None, options)
        with packs.as_repository(self.path / SOURCE, self.manifest.commit) as bare:
            verify = partial(packs.verify, bare, self.path)
            image = build_image(bare, options, layout=layout or Layout(), before_building=verify)
            return replace(image, head=self.manifest.clone_head)

    def restore(self, data: Tree, masks: Collection[str] = ()) -> None:
        """Copy the snapshot into a data root, unless it was already restored there. No file is overwritten.

        Args:
            data: The data root to fill.
            masks: Names of top-level files that are not restored.

        Raises:
            DataRootError: `data` already has an entry with a name that the snapshot uses.
        """
        if data.read(RESTORED, 1 << 16) == self.id.encode():
            return
        self._require_unchanged()
        data.root.mkdir(parents=True, exist_ok=True)
        # A copy that fails leaves nothing that would be in the way of the next.
        with scratch_folder(data.root, ".restoring-") as draft:
            self.copy_data(draft)
            self._require_unchanged()
            names = set(os.listdir(draft)) - set(masks)
            if in_the_way := sorted(filter(data.exists, names)):
                raise DataRootError(
                    f"the data root {data.root} is not empty, and did not come from snapshot {self.name}",
                    details={"in the way": one_line(", ".join(in_the_way))},
                    hint="name an empty folder, or none",
                )
            for path in (*masks, RESTORED):
                Tree(draft).remove(path)
            for name in names:
                (draft / name).rename(data.root / name)
        data.write(RESTORED, self.id.encode())

    def copy_data(self, target: Path | str) -> Path:
        """Write the saved data root as plain files.

        Args:
            target: A new or empty directory.

        Returns:
            The path of the directory.

        Raises:
            InputError: `target` is not empty, or overlaps the snapshot.
        """
        target = Path(target)
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InputError(f"{target} is not an empty folder", hint="name a new one")
        if overlaps(target, self.path):
            raise InputError(f"{target} overlaps the snapshot itself", hint="name a folder outside it")
        if self.manifest.format == CHUNKED:
            chunks.restore(self.path, target)
        else:
            self._data.copy_to(Tree(target))
        return target

    @contextmanager
    def _as_plain(self) -> Iterator[Self]:
        """This snapshot with its data root as plain files."""
        if self.manifest.format == PLAIN:
            yield self
            return
        with scratch_folder(private_folder(self.options.state.home, "scratch")) as scratch:
            self.copy_data(scratch / DATA)
            packs.link(self.path / SOURCE, scratch / SOURCE)
            manifest = self.manifest.model_copy(update={"format": PLAIN})
            manifest.save(scratch)
            yield replace(self, path=scratch, manifest=manifest)

    @property
    def _data(self) -> Tree:
        if (self.path / DATA).is_symlink() or not (self.path / DATA).is_dir():
            raise InputError(f"the snapshot {self.path} has lost its {DATA} folder")
        return Tree(self.path / DATA)

    def _export_commits(self, target: Path, form: commits.Form) -> Path:
        self._require_unchanged()
        # The bare image: reading a stranger's commits must not first install what that stranger asks for.
        image = replace(build_image(None, self.options), head=self.manifest.clone_head)
        limits, home, borrowed = self.options.limits, self.options.state.home, packs.files_of(self.path / SOURCE)
        with self._as_plain() as plain:
            return commits.export_commits(plain._data, image, limits, home, target, form, borrowed)

    def _require_unchanged(self) -> None:
        with suppress(InputError):
            if SnapshotManifest.load(self.path).id == self.id:
                return
        raise InputError(f"the snapshot {self.path} has been removed or replaced")


def locate(reference: Path | str, options: SandboxOptions) -> Path:
    """A name in our state folder wins over a file of that name; a `Path` is always a path."""
    if (
        isinstance(reference, str)
        and store.is_name(reference)
        and (store.store_of(options.state.home) / reference).is_dir()
    ):
        return store.store_of(options.state.home) / reference
    path = Path(reference).expanduser()
    if not (reference and (path.is_file() or path.is_dir())):
        raise InputError(f"there is no snapshot {one_line(str(reference))}", hint="`orchestrator snapshot ls`")
    return path.resolve()


def is_snapshot(path: Path) -> bool:
    """Whether a path given in place of a clone is a snapshot's folder."""
    return (path / MANIFEST).is_file() and not (path / ".git").exists()
