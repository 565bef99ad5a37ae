"""A snapshot as one file: a gzipped tar that begins with the manifest. Any such file may be hostile."""

import gzip
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from orchestrator.errors import InputError
from orchestrator.files import archive, durable
from orchestrator.files.tree import Tree
from orchestrator.snapshots.manifest import DATA, MANIFEST, MAX_MANIFEST, SOURCE, SnapshotManifest
from orchestrator.snapshots.packs import PACK
from orchestrator.text import one_line


def _belongs(path: str, is_file: bool) -> bool:
    folder, _, name = path.partition("/")
    return bool(folder == DATA or (folder == SOURCE and is_file and PACK.fullmatch(name)))


def write(folder: Path, target: Path) -> None:
    tree = Tree(folder)
    rest = tree.walk(skip=lambda entry: entry.path != SOURCE and not _belongs(entry.path, entry.is_file))
    # Most of the bytes are packs, which are compressed already.
    with durable.writing(target, 0o600) as file, gzip.GzipFile("", "wb", 1, file) as stream:
        first = tree.walk(skip=lambda entry: entry.path != MANIFEST)
        archive.write(cast(IO[bytes], stream), first, (entry for entry in rest if "/" in entry.path))


@contextmanager
def reading(path: Path) -> Iterator[tuple[SnapshotManifest, Callable[[Path], None]]]:
    """The file's manifest, and a function that unpacks the rest into a folder."""

    def checked() -> archive.Members:
        for member, content in members:
            if not _belongs(member.name, member.isfile()):
                raise ValueError(f"{member.name} has no place in a snapshot")
            yield member, content

    try:
        with gzip.open(path) as file:
            members = archive.members(cast(IO[bytes], file))
            first, content = next(members, (None, None))
            if not (first and content and first.name == MANIFEST and first.size <= MAX_MANIFEST):
                raise ValueError(f"it does not begin with {MANIFEST}")
            yield SnapshotManifest.parse(content.read(), path), lambda to: archive.unpack(checked(), to, (DATA, SOURCE))
    except InputError:
        raise
    except archive.ARCHIVE_ERRORS as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise InputError(f"cannot read {path} as a snapshot: {one_line(cause)}") from None
