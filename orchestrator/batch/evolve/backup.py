"""Keeps a lineage that lives on a cluster's worker in the run folder too, so that it outlasts that worker.

Each side leaves out the chunks of the checkpoint that both have, and the clone's packs once the other has them.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol

from orchestrator.batch.evolve.checkpoint import DATA_ROOT, Checkpoint, chunks_of
from orchestrator.batch.evolve.generations import Generations
from orchestrator.files.tree import Entry, remove_tree
from orchestrator.sandbox.commits import WhilePaused
from orchestrator.snapshots import chunks
from orchestrator.snapshots.manifest import SOURCE
from orchestrator.waiting import cancel_on

BUNDLE, ROLLBACKS = "evolved.bundle", "rollbacks.jsonl"
# The files that lie directly in a lineage's folder and are written by its lane.
RECORDS = (BUNDLE, ROLLBACKS)


@dataclass(frozen=True)
class LineagePart:
    """A generation's number, `DATA_ROOT`, or None for all the rest, where each generation is an empty folder.

    The worker already has the checkpoint of that name, and with `has_packs` a generation.
    """

    lane: int
    part: int | str | None = None
    checkpoint: str = ""
    has_packs: bool = False


class Remote(Protocol):
    """The run folder, seen from a worker."""

    def fetch(self, what: LineagePart, target: Path) -> None: ...
    def pack(self, path: Path, skip: Callable[[Entry], bool] = ...) -> IO[bytes]: ...
    def store(self, lane: int, path: Path, packed: IO[bytes] | None = None) -> None: ...


def leaving_out(known: Collection[str], *, packs: bool = False) -> Callable[[Entry], bool]:
    return lambda entry: entry.path in known or (packs and entry.path == SOURCE)


class Backup:
    def __init__(self, generations: Generations, remote: Remote) -> None:
        self._generations, self._remote = generations, remote
        self._lane, self._lineage = generations.lane, generations.lineage
        self._checkpoint = Checkpoint(self._lineage)
        self._sent: set[Path] | None = None
        # The chunks of the run folder's checkpoint.
        self._known: set[str] = set()

    def fetch(self, generation: int | None) -> None:
        """Take the lineage over, the first time; and fetch a generation that is only an empty folder here."""
        checkpoint, generations = self._checkpoint, self._generations
        if self._sent is None:
            remove_tree(self._lineage)
            self._remote.fetch(LineagePart(self._lane), self._lineage)
            with checkpoint.spare() as copy:
                self._fetch(DATA_ROOT, copy)
                if any(copy.iterdir()):
                    checkpoint.complete(copy)
                    chunks.restore(copy, checkpoint.data_root)
            self._known = chunks_of(checkpoint.latest)
            self._sent = {*filter(None, [checkpoint.latest]), *map(generations.path, generations.numbers())}
        if generation is not None and not any((place := generations.path(generation)).glob("*")):
            with checkpoint.spare() as draft:
                self._fetch(generation, draft)
                generations.complete(draft)
                draft.rename(place)

    def _fetch(self, part: int | str, target: Path) -> None:
        latest, has_packs = self._checkpoint.latest, self._generations.packs() is not None
        self._remote.fetch(LineagePart(self._lane, part, latest.name if latest else "", has_packs), target)

    def store(self, while_paused: WhilePaused | None = None) -> None:
        """Send what is new. With `while_paused`, send the server's data root too."""
        if self._sent is None:
            return
        checkpoint, generations = self._checkpoint, self._generations
        # A generation must not arrive before the state that it came from.
        if (latest := checkpoint.latest) and latest not in self._sent:
            # Should this fail, there is no telling which checkpoint the run folder has.
            known, self._known = self._known, set()
            self._send(latest, leaving_out(known))
            self._known = chunks_of(latest)
            self._sent.add(latest)
        places = [generations.path(number) for number in generations.numbers()]
        for place in [each for each in places if each not in self._sent]:
            self._send(place, leaving_out(self._known, packs=not self._sent.isdisjoint(places)))
            self._sent.add(place)
        self._send(self._lineage, lambda entry: entry.path not in RECORDS)
        if while_paused and checkpoint.data_root.exists():
            with checkpoint.spare() as copy:
                with cancel_on(None):
                    checkpoint.copy_data_root(copy, while_paused)
                self._remote.store(self._lane, checkpoint.data_root, self._remote.pack(copy, leaving_out(self._known)))

    def _send(self, place: Path, skip: Callable[[Entry], bool]) -> None:
        self._remote.store(self._lane, place, self._remote.pack(place, skip))
