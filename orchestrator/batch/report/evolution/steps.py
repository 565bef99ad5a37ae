"""Each generation beside the one before it: what was changed, and which held-out tasks it gained or lost."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from pydantic import ValidationError

from orchestrator.batch.lineages import GENERATIONS, LINEAGES, RECORD, GenerationRecord
from orchestrator.batch.records import Attempt, Outcome
from orchestrator.errors import OrchestratorError
from orchestrator.files.tree import Tree
from orchestrator.snapshots.manifest import MANIFEST, MAX_MANIFEST, SnapshotManifest

_MAX_RECORD = 1 << 20


@dataclass(frozen=True)
class GenerationStep:
    """The change from one generation of a lineage to the next.

    Attributes:
        record: The stored record of the change, or None if the run directory has none.
        compared: The number of held-out tasks that were scored on both generations.
    """

    lineage: int
    generation: int
    commit: str
    after_task: str
    record: GenerationRecord | None
    passed: int
    rated: int
    compared: int
    gained: list[str]
    lost: list[str]

    @property
    def path(self) -> str:
        """The generation's path, relative to the run directory."""
        return _path(self.lineage, self.generation)


def read_steps(
    folder: Path, kept: list[tuple[int, int]], attempts: list[Attempt], standing: list[Attempt]
) -> list[GenerationStep]:
    """For each lineage and generation that was `kept`, or that only the ledger knows."""
    commits = {(a.lane, a.generation): a.commit for a in attempts if a.generation is not None and a.commit}
    tasks = {attempt.attempt: attempt.id for attempt in attempts}
    passes: dict[tuple[int, int], dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for attempt in standing:
        if (against := attempt.key.against) and attempt.rated:
            passes[against][attempt.id].append(attempt.outcome is Outcome.PASSED)
    steps: list[GenerationStep] = []
    tree = Tree(folder)
    for pair in sorted({*kept, *commits}):
        now, record = passes[pair], _record(tree, _path(*pair))
        before = passes[pair[0], steps[-1].generation] if steps and steps[-1].lineage == pair[0] else {}
        changes = {id: fmean(now[id]) - fmean(before[id]) for id in now if id in before}
        step = GenerationStep(
            *pair,
            commit=record.commit if record else commits.get(pair) or _head(tree, _path(*pair)),
            after_task=tasks.get(record.after, "") if record else "",
            record=record,
            passed=sum(map(sum, now.values())),
            rated=sum(map(len, now.values())),
            compared=len(changes),
            gained=[id for id, change in changes.items() if change > 0],
            lost=[id for id, change in changes.items() if change < 0],
        )
        steps.append(step)
    return steps


def _path(lineage: int, generation: int) -> str:
    return f"{LINEAGES}/{lineage}/{GENERATIONS}/{generation}"


def _record(run: Tree, path: str) -> GenerationRecord | None:
    """No score rests on it, so a damaged one does not keep a report from being written."""
    with suppress(OrchestratorError, OSError, ValidationError):
        return GenerationRecord.model_validate_json(run.read(f"{path}/{RECORD}", _MAX_RECORD) or b"")
    return None


def _head(run: Tree, path: str) -> str:
    with suppress(OrchestratorError, OSError):
        return SnapshotManifest.parse(run.read(f"{path}/{MANIFEST}", MAX_MANIFEST) or b"", run.root).head
    return ""
