"""A copy of a lineage's data root from just before its latest attempt.

Every step leaves a whole copy on disk, so a kill at any point loses nothing.
"""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import SandboxError
from orchestrator.files.durable import sync, sync_tree
from orchestrator.files.tree import Tree, remove_tree
from orchestrator.sandbox.commits import WhilePaused, at_once
from orchestrator.snapshots import chunks

DATA_ROOT = "data"
# A copy whose name does not end so holds the data root's files as they are.
CHUNKED = ".chunked"
SPARE = "spare"
_KEPT = "before"


@dataclass(frozen=True)
class Checkpoint:
    """Lies in `folder`, as `before.<serial number>.<attempt id>.chunked`."""

    folder: Path

    @property
    def data_root(self) -> Path:
        return self.folder / DATA_ROOT

    @property
    def latest(self) -> Path | None:
        return max(self.folder.glob(f"{_KEPT}.*.*"), key=_serial, default=None)

    @property
    def attempt(self) -> str:
        """The attempt that the copy precedes; empty if there is no copy."""
        return latest.name.split(".")[2] if (latest := self.latest) else ""

    def save(self, attempt: str, while_paused: WhilePaused = at_once) -> None:
        serial = _serial(latest) + 1 if (latest := self.latest) else 0
        with self.spare() as draft:
            self.copy_data_root(draft, while_paused)
            sync_tree(draft)
            draft.rename(self.folder / f"{_KEPT}.{serial}.{attempt}{CHUNKED}")
        sync(self.folder)
        self.tidy()

    def copy_data_root(self, target: Path, while_paused: WhilePaused) -> None:
        def take() -> None:
            remove_tree(target)
            self.copy(Tree(self.data_root, unlock=True), target)

        while_paused(take)

    def copy(self, tree: Tree, target: Path) -> None:
        """Store `tree` as chunks, sharing those that the checkpoint has."""
        chunks.save(tree, target, self._to_share())

    def complete(self, copy: Path) -> None:
        """Add the checkpoint's chunks to a copy that was sent without them."""
        chunks.complete(copy, self._to_share())

    def write_to(self, target: Path) -> None:
        """Write the files of the copy into an empty folder."""
        if (latest := self.latest) and latest.suffix == CHUNKED:
            chunks.restore(latest, target)
        elif latest:
            Tree(latest).copy_to(Tree(target))

    def restore(self) -> None:
        """Put the copy in the data root's place."""
        if self.latest:
            self.refill(lambda data: self.write_to(data.root))

    def refill(self, fill: Callable[[Tree], object]) -> None:
        """Put what `fill` writes in the data root's place."""
        with self.spare() as draft:
            draft.mkdir(parents=True)
            fill(Tree(draft))
            # A killed controller's sandbox may still be writing. Its mount follows the old folder to its new name.
            with suppress(FileNotFoundError):
                self.data_root.rename(self._spare())
            draft.rename(self.data_root)
        self.tidy()

    @contextmanager
    def spare(self) -> Iterator[Path]:
        """A free name in the lineage's folder. What is left there is removed after the block, or by `tidy`."""
        path = self._spare()
        try:
            yield path
        finally:
            with suppress(SandboxError):
                remove_tree(path)

    def tidy(self) -> None:
        # A killed sandbox may have had the data root under an alias.
        left = {path for name in (SPARE, _KEPT, DATA_ROOT) for path in self.folder.glob(f"{name}.*")}
        for path in left - {self.latest, self.folder / self.data_root.resolve().name}:
            with suppress(SandboxError):
                remove_tree(path)

    def _spare(self) -> Path:
        return self.folder / f"{SPARE}.{secrets.token_hex(4)}"

    def _to_share(self) -> list[Path]:
        return [latest] if (latest := self.latest) and latest.suffix == CHUNKED else []


def chunks_of(checkpoint: Path | None) -> set[str]:
    """The paths of its chunks, relative to it."""
    return chunks.names_in(checkpoint) if checkpoint and checkpoint.suffix == CHUNKED and checkpoint.is_dir() else set()


def _serial(path: Path) -> int:
    return int(path.name.split(".")[1])
