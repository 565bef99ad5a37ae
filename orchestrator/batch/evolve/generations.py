"""The snapshots of a lineage, one for each generation."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.batch.evolve.checkpoint import Checkpoint
from orchestrator.batch.lineages import DIFF, GENERATIONS, LINEAGES, RECORD, GenerationRecord, generation_numbers
from orchestrator.errors import InputError
from orchestrator.files.durable import sync, sync_tree
from orchestrator.files.tree import Tree, remove_tree
from orchestrator.server import Server
from orchestrator.snapshots import packs
from orchestrator.snapshots.manifest import CHUNKED, DATA, SOURCE, SnapshotManifest

_DRAFT = "spare.snapshot"
# From one commit to another: fields of a `GenerationRecord`, and the diff.
Changes = Callable[[str, str], tuple[dict[str, Any], bytes]]


@dataclass(frozen=True)
class Generations:
    """Those of the lineage `lane` in the run folder `run`. One that has its number is whole, and never changes."""

    run: Path
    lane: int

    @property
    def lineage(self) -> Path:
        return self.run / LINEAGES / str(self.lane)

    def path(self, number: int) -> Path:
        return self.lineage / GENERATIONS / str(number)

    def numbers(self) -> list[int]:
        return generation_numbers(self.run, self.lane)

    def before(self, number: int) -> int | None:
        return max((each for each in self.numbers() if each < number), default=None)

    def keep(self, number: int, server: Server, changes: Changes | None = None, after: str = "") -> None:
        """Save the server, which must be idle, unless this generation has been saved. `after` is an attempt."""
        if (place := self.path(number)).exists():
            return
        draft = place.with_name(_DRAFT)
        remove_tree(draft)
        saved = server.snapshot(_DRAFT, folder=place.parent)
        # As plain files, each generation would hold all of every log and every folder again.
        Checkpoint(self.lineage).copy(Tree(draft / DATA), draft)
        remove_tree(draft / DATA)
        # The name that it is given when it has been exported and imported.
        name = f"lineage-{self.lane}-generation-{number}"
        saved.manifest.model_copy(update={"name": name, "format": CHUNKED}).save(draft)
        fields, diff = {"commit": saved.head, "after": after}, b""
        if changes and (earlier := self.before(number)) is not None:
            parent = self._head(earlier)
            found, diff = changes(parent, saved.head)
            fields |= found | {"parent": parent}
        Tree(draft).write(RECORD, GenerationRecord.model_validate(fields).model_dump_json(indent=1).encode())
        if diff:
            Tree(draft).write(DIFF, diff)
        sync_tree(draft)
        draft.rename(place)
        sync(place.parent)
        sync(self.lineage)

    def _head(self, number: int) -> str:
        """Empty if that snapshot is damaged, which is no reason to stop the lineage."""
        try:
            return SnapshotManifest.load(self.path(number)).head
        except InputError:
            return ""

    def packs(self) -> Path | None:
        """A folder with the clone's packs, which are good for every generation."""
        return next(filter(packs.files_of, (self.path(number) / SOURCE for number in self.numbers())), None)

    def complete(self, draft: Path) -> None:
        """Add to a generation what it was sent without."""
        if SnapshotManifest.load(draft).format == CHUNKED:
            Checkpoint(self.lineage).complete(draft)
        if not os.path.lexists(draft / SOURCE) and (shared := self.packs()):
            packs.link(shared, draft / SOURCE)
