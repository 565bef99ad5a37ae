"""Takes a data root whose server no longer boots back to a state that does.

Each state is first booted in a throwaway copy. So nothing is changed in vain, and a kill leaves nothing to undo.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from pydantic import BaseModel, Field

from orchestrator.errors import (
    DataRootError,
    LimitReached,
    NotReady,
    OrchestratorError,
    RuntimeAttestationRefused,
    SandboxDied,
    SandboxError,
)
from orchestrator.files.disk import DiskFull
from orchestrator.files.durable import sync_tree
from orchestrator.files.locks import private_folder, scratch_folder
from orchestrator.files.subfolder import inside
from orchestrator.files.tree import Tree
from orchestrator.files.untrusted_json import parse_json
from orchestrator.ouroboros.boot.data_root import make_idle
from orchestrator.ouroboros.boot.guards import file_to_mask
from orchestrator.ouroboros.boot.inputs import LAYOUT
from orchestrator.ouroboros.evolution.campaign import abandon_cycle, set_absorbed_cycles, turn_evolution_off
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.sandbox import commits, data_root
from orchestrator.snapshots.snapshot import RESTORED

_ROLLBACKS = f"{data_root.OURS}/rollbacks.jsonl"
_MAX_RECORDS = 64 << 20


class Rollback(BaseModel, frozen=True):
    """The record of one rollback, as stored in `rollbacks.jsonl`. `cause` and `output` come from a sandbox."""

    format: int = 1
    at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    commit: str = Field(description="Where the repo stood when the server did not boot.")
    cause: str
    output: str = Field(description="The server's last lines.")
    restored: str = Field(description="The commit that the server goes on from.")
    data_restored: bool = Field(default=False, description="The rest of the data root had to go back too.")
    generation: int | None = Field(default=None, description="In a lineage, the generation that goes on.")
    after: str = Field(default="", description="In a lineage, the last scored attempt.")

    def append_to(self, folder: Tree, path: str) -> None:
        """Unless it is the last line already, as when a kill came between the record and the change."""
        lines = (folder.read(path, _MAX_RECORDS) or b"").splitlines(keepends=True)
        last, own = parse_json(b"".join(lines[-1:])), self.model_dump(exclude={"at", "cause", "output"})
        if not (isinstance(last, dict) and own.items() <= last.items()):
            folder.write(path, [*lines, self.model_dump_json().encode() + b"\n"])


@dataclass(frozen=True)
class EarlierState:
    """A commit to go back to. `fill` writes the data root of that time; without it, today's data stays.

    `generation` is the number of absorbed cycles that the server is to count from, if not its own.
    """

    commit: str
    fill: Callable[[Path], object] | None = None
    generation: int | None = None

    def rollback(self, data: Tree, failure: OrchestratorError) -> Rollback:
        return Rollback(
            commit=data_root.head(data),
            cause=failure.cause,
            output=failure.details.get("last output", ""),
            restored=self.commit,
            data_restored=self.fill is not None,
            generation=self.generation,
        )

    def apply(self, data: Tree) -> None:
        """Change a data root so that it boots this commit."""
        abandon_cycle(data, "the server did not boot")
        if self.generation is not None:
            set_absorbed_cycles(data, self.generation)
        data_root.check_out(data, LAYOUT.branch, self.commit)

    def write(self, target: Tree, failed: Tree) -> None:
        """Write the data root of that time into an empty folder, with the commits that `failed` has made since."""
        assert self.fill
        self.fill(target.root)
        # The git folder may be the very thing that is broken.
        with suppress(SandboxError, OSError):
            commits.copy_dropped(failed, target)
        if marker := failed.read(RESTORED, 1 << 16):
            target.write(RESTORED, marker)
        self.apply(target)


def is_boot_failure(error: BaseException) -> bool:
    """Whether a server's own code or data can be the cause."""
    if isinstance(error, LimitReached) and error.limit in ("room", "ttl"):
        return False
    return isinstance(error, SandboxDied | NotReady | RuntimeAttestationRefused)


def _failure_to_boot(server: IsolatedServer, fill: Callable[[Tree], None], timeout: float) -> OrchestratorError | None:
    """Boot a sibling on the throwaway data root that `fill` writes. It gets no work, so it calls no model."""
    with scratch_folder(private_folder(server.options.state.home, "scratch")) as scratch:
        (copy := Tree(scratch / "data")).root.mkdir()
        fill(copy)
        if any(copy.root.iterdir()):
            make_idle(copy)
            turn_evolution_off(copy)
        try:
            server.sibling(copy.root).start(timeout).stop()
        except OrchestratorError as error:
            if not is_boot_failure(error):
                raise
            return error
    return None


def _copy(server: IsolatedServer, copy: Tree) -> None:
    root = server.data_root.resolve()
    keyed = server.settings_path and file_to_mask(root, server.settings_path)
    Tree(root, unlock=True).copy_to(copy, skip=lambda entry: entry.path == keyed)


def first_that_boots(
    server: IsolatedServer, states: Iterable[EarlierState], timeout: float = 180
) -> EarlierState | None:
    """Of these states of a stopped server's data root. None if not even a new server boots: it is not their fault."""

    def fill(state: EarlierState, copy: Tree) -> None:
        if state.fill:
            state.write(copy, Tree(server.data_root))
        else:
            _copy(server, copy)
            state.apply(copy)

    if _failure_to_boot(server, lambda _: None, timeout):
        return None
    for state in states:
        try:
            if not _failure_to_boot(server, partial(fill, state), timeout):
                return state
        except SandboxError as error:
            # What is in the way of today's data root need not be in an earlier one.
            if state.fill or isinstance(error, DiskFull):
                raise
    return None


def roll_back(server: IsolatedServer, ready_timeout: float = 180) -> Rollback | None:
    """Reset the repository in a stopped server's data root to the newest commit that boots.

    The rest of the data root is kept. Skipped commits and uncommitted edits are saved as git refs.

    Args:
        server: A stopped server with a data root that the caller supplied.
        ready_timeout: Timeout of each trial boot, in seconds.

    Returns:
        The record of the rollback, or None if the server already boots.

    Raises:
        DataRootError: No server has used the data root, or it is in use.
        SandboxError: No earlier commit boots either. Nothing was changed.
    """
    data = Tree(server.data_root.resolve())
    if not data.exists(inside(data.root, data_root.GIT)):
        raise DataRootError(f"no server has used {data.root} as its data root")
    with data_root.taken(data.root):
        if not (failure := _failure_to_boot(server, partial(_copy, server), ready_timeout)):
            return None
        if not (state := first_that_boots(server, _earlier_commits(data), ready_timeout)):
            failure.details["rollback"] = "no earlier commit boots either, so nothing was changed"
            raise failure
        rollback = state.rollback(data, failure)
        rollback.append_to(data, _ROLLBACKS)
        state.apply(data)
        sync_tree(data.root / data_root.OURS)
    return rollback


def _earlier_commits(data: Tree) -> Iterator[EarlierState]:
    """The present one too, since it may boot without its uncommitted edits."""
    return map(EarlierState, filter(None, dict.fromkeys([data_root.head(data), *data_root.earlier_heads(data)])))
