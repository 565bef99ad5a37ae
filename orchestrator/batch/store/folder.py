"""A run folder, held by the one controller that may write to it."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from orchestrator.batch.options import Execution
from orchestrator.batch.records import (
    ATTEMPTS,
    MANIFEST,
    RESULTS,
    SCRATCH,
    SPENDING,
    Attempt,
    Manifest,
    Revision,
    Spending,
    read_attempts,
    read_manifest,
    read_spending,
)
from orchestrator.batch.schedule import History
from orchestrator.batch.store.manifest import continued
from orchestrator.batch.store.revisions import withdraw
from orchestrator.batch.tasks.batch import Batch
from orchestrator.batch.tasks.definitions import keep_definitions
from orchestrator.batch.tasks.digest import same_task
from orchestrator.batch.tasks.task import Task
from orchestrator.errors import InfrastructureError, InputError, SandboxError
from orchestrator.files import durable
from orchestrator.files.tree import remove_tree

_LOCK = ".lock"
_SECONDS_BETWEEN_SAVES = 1.0
_LONGEST_LINE = 4 << 20


class RunFolder:
    """Reading it changes nothing, so a refused run leaves it as it was."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = read_manifest(path) if (path / MANIFEST).exists() else None
        self.history = History(read_attempts(path), self.manifest.withdrawn if self.manifest else {})
        self.spent = self._saved = max(read_spending(path), self.history.cost_usd)
        self._saved_at = 0.0

    def check(self, wanted: Manifest, batch: Batch, asked: Execution) -> Manifest:
        """The manifest with which the run would go on. Raises if the run here is another."""
        if (old := self.manifest) is None:
            return wanted
        fixed = [] if asked.rescore else [task for task in self.changed(batch) if task.id not in asked.redo]
        return continued(old, wanted, fixed, self.path)

    def changed(self, batch: Batch) -> list[Task]:
        """The tasks whose score here is for another digest."""
        if (old := self.manifest) is None:
            return []
        before, now = old.tasks | old.held_out, batch.digests | batch.held_out_digests
        # A task with no score yet may change: that is how a broken set-up is mended.
        ids = self.scored_ids
        scored = (task for task in (*batch.tasks, *batch.held_out) if task.id in ids)
        return [task for task in scored if not same_task(before.get(task.id, ""), now[task.id])]

    @property
    def scored_ids(self) -> set[str]:
        return {key.id for key in (*self.history.scored, *self.history.awaiting(Revision.RESCORED))}

    def begin(self, wanted: Manifest, batch: Batch, asked: Execution, home: Path) -> None:
        """Write the manifest, unless the run here is another, and clear away what a killed controller left."""
        manifest = self.check(wanted, batch, asked)
        if (old := self.manifest) and (asked.rescore or asked.redo):
            # In one write with the new digests, so that no kill leaves an old score standing for a new check.
            changed = {task.id for task in self.changed(batch)}
            update = withdraw(self.path, old, self.history, batch, changed, asked, home)
            manifest = manifest.model_copy(update=update)
            self.history = History(read_attempts(self.path), manifest.withdrawn)
        if manifest != self.manifest:
            durable.replace(self.path / MANIFEST, manifest.model_dump_json(indent=1).encode() + b"\n")
            self.manifest = manifest
        keep_definitions(self.path, [*batch.tasks, *batch.held_out])
        (self.path / ATTEMPTS).mkdir(exist_ok=True)
        self._mend_last_line()
        durable.sync(self.path)
        lost = set(os.listdir(self.path / ATTEMPTS)) - self.history.attempts
        for path in (self.path / SCRATCH, *(self.path / ATTEMPTS / name for name in lost)):
            with suppress(SandboxError):
                remove_tree(path)

    def append(self, attempt: Attempt) -> None:
        with (self.path / RESULTS).open("ab") as ledger:
            ledger.write(attempt.model_dump_json().encode() + b"\n")
            ledger.flush()
            os.fsync(ledger.fileno())

    def charge(self, usd: float) -> None:
        self.spent += usd
        if time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_SAVES:
            self.save_spending()

    def save_spending(self) -> None:
        if self.spent != self._saved:
            durable.replace(self.path / SPENDING, Spending(usd=round(self.spent, 9)).model_dump_json().encode())
            self._saved, self._saved_at = self.spent, time.monotonic()

    def _mend_last_line(self) -> None:
        """Give a whole record its newline, and cut a torn one off, exactly as `read_attempts` has counted them."""
        with (self.path / RESULTS).open("a+b") as ledger:
            size = ledger.seek(0, os.SEEK_END)
            ledger.seek(max(0, size - _LONGEST_LINE))
            if not (last := ledger.read().rpartition(b"\n")[2]):
                return
            try:
                Attempt.model_validate_json(last)
                ledger.write(b"\n")
            except ValueError:
                ledger.truncate(size - len(last))


def peek(path: Path) -> RunFolder | None:
    """The run that is there, only to be read."""
    with suppress(OSError):  # `hold` reports it
        if (path / MANIFEST).is_file():
            return RunFolder(path)
    return None


@contextmanager
def hold(path: Path) -> Iterator[RunFolder]:
    """Open a run folder, or make one. The lock ends with this process, however that ends."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        names = os.listdir(path)
        if MANIFEST not in names and any(not name.startswith(".") for name in names):
            raise InputError(f"{path} holds other files and is not a run folder", hint="--out with a new folder")
        lock = FileLock(path / _LOCK).acquire(blocking=False)
    except Timeout:
        raise InputError(f"another controller is running in {path}", hint="wait for it, or stop it") from None
    except OSError as error:
        raise InputError(f"cannot use {path} as a run folder: {error.strerror}") from None
    with lock:
        try:
            yield RunFolder(path)
        except BrokenPipeError:
            raise
        except OSError as error:
            cause = f"cannot keep the run in {path}: {error.strerror or error}"
            raise InfrastructureError(cause, hint="mend that and run the same command; no score is lost") from error
        finally:
            with suppress(OSError):
                (path / SCRATCH).rmdir()
