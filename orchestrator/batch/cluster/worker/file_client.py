"""A worker's side of moving files, and the lane that has its files brought and taken away."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from orchestrator.batch.attempt.job import Answer, Job, Work
from orchestrator.batch.attempt.verdict import judge_error
from orchestrator.batch.cluster.messages import CodeUnderTest, Fetch, LookUp, Store, TaskFileNames
from orchestrator.batch.cluster.transfer import CHUNK, SENT_WHOLE, WHOLE, pack, restore_modes, unpack
from orchestrator.batch.evolve.backup import LineagePart
from orchestrator.batch.lanes import AnyLane
from orchestrator.batch.records import ATTEMPTS, Attempt
from orchestrator.batch.tasks.paths import TaskPath, moved, paths_of
from orchestrator.errors import OrchestratorError
from orchestrator.files.durable import sync_tree
from orchestrator.files.git import NO_USER_CONFIG, git
from orchestrator.files.locks import locked, private_folder
from orchestrator.files.tree import Entry, remove_tree
from orchestrator.network.calls import usage_of
from orchestrator.waiting import Cancelled

_KEPT_SECONDS = 7 * 86400


class FileClient:
    """The folders that it fetches are kept for every worker and run that shares `home`."""

    def __init__(self, ask: Callable[[LookUp | Fetch | Store], Any], home: Path, folder: Path) -> None:
        self.ask, self.folder = ask, folder
        self._cache = private_folder(home, "cluster", "cache")
        for path in self._cache.iterdir():
            with suppress(OSError, OrchestratorError):
                if path.stat().st_mtime < time.time() - _KEPT_SECONDS:
                    # In one step, or another worker could take the remains for the whole.
                    remove_tree(path.rename(folder / "stale"))

    def cached(self, name: str, finish: Callable[[Path], None] = lambda _: None) -> Path:
        path = self._cache / name
        with nullcontext() if path.exists() else locked(self._cache / f"{name}.lock"):
            if not path.exists():
                draft = self.folder / name
                remove_tree(draft)
                self.fetch(name, draft)
                finish(draft)
                sync_tree(draft)
                draft.rename(path)
            os.utime(path)
        return path

    def code(self, code: CodeUnderTest) -> dict[str, object]:
        """The option that names the server under test on this host."""
        if not code.commit:
            return {"snapshot": str(self.cached(code.name))}
        return {"repo": self.cached(code.name, lambda draft: _make_clone(draft, code)) / "clone"}

    def fetch(self, what: str | LineagePart, target: Path) -> None:
        with tempfile.TemporaryFile(dir=self.folder) as packed:
            while packed.write(self.ask(Fetch(what, packed.tell()))) == CHUNK:
                pass
            unpack(packed, target)

    def pack(self, path: Path, skip: Callable[[Entry], bool] = lambda _: False) -> IO[bytes]:
        return pack(path, self.folder, skip)

    def store(self, lane: int, path: Path, packed: IO[bytes] | None = None) -> None:
        """Send a folder under `folder` to the same place in the run folder."""
        with packed or self.pack(path) as packed:
            while True:
                self.ask(Store(lane, str(path.relative_to(self.folder)), chunk := packed.read(CHUNK)))
                if len(chunk) < CHUNK:
                    return


def _make_clone(folder: Path, code: CodeUnderTest) -> None:
    """Uncommitted edits are uncommitted here too, so that results and bundles name the user's own commit."""
    parts, edited = list(folder.iterdir()), code.commit != code.head
    repository = folder / "clone" / (".git" if edited else "")
    (repository / "refs").mkdir(parents=True)
    for part in parts:
        part.rename(repository / part.name)
    (repository / "HEAD").write_text(f"{code.head}\n")
    (repository / "config").write_text(f"[core]\nbare = {not edited}\nautocrlf = false\n")
    if edited:
        git(folder / "clone", "read-tree", "--reset", "-u", code.commit, env=NO_USER_CONFIG)


class RemoteLane:
    """A lane whose files are fetched before its work, and are all in the run folder before its answer leaves."""

    def __init__(self, index: int, lane: AnyLane, files: FileClient, built: dict[str, str]) -> None:
        self._index, self._lane, self._files, self._built = index, lane, files, built
        self.close = lane.close

    def do(self, work: Work, evidence: Path) -> Answer:
        answer, earlier = None, work.earlier.attempt if isinstance(work, Job) and work.earlier else ""
        try:
            if earlier:
                self._files.fetch(f"{ATTEMPTS}/{earlier}", evidence / earlier)
            answer = self._lane.do(self._localised(work) if isinstance(work, Job) else work, evidence)
            if isinstance(answer, Attempt):
                self._files.store(self._index, evidence / answer.attempt)
        except (OrchestratorError, OSError, Cancelled) as error:
            outcome, reason = judge_error(error)
            free = usage_of([])
            spent = answer.model_dump(include=set(free)) if isinstance(answer, Attempt) else free
            answer = work.answer(self._index, outcome, f"its files did not arrive: {reason}", **spent)
        if earlier:
            shutil.rmtree(evidence / earlier, ignore_errors=True)
        if isinstance(answer, Attempt):
            shutil.rmtree(evidence / answer.attempt, ignore_errors=True)
            return answer.model_copy(update=self._built)
        return answer

    def _localised(self, job: Job) -> Job:
        task = job.task
        if not paths_of(task):
            return job
        offer: TaskFileNames = self._files.ask(LookUp(job))

        def whole(source: TaskPath) -> Path:
            return self._files.cached(offer.others[source], restore_modes) / WHOLE / source.path.name

        workspace = self._files.cached(offer.workspace) if offer.workspace else None
        # The check files lie in their folder as they will in the workspace.
        checks = tuple(self._files.cached(offer.check_files).iterdir()) if offer.check_files else ()
        task = replace(task, workspace=workspace, check_files=checks, **moved(task, whole, *SENT_WHOLE))
        return replace(job, task=task)
