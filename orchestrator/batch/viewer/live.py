"""A run folder as it stands now. Nothing here writes to it, so a run may go on meanwhile."""

import io
import os
import re
import threading
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from orchestrator.batch.records import ATTEMPTS, MANIFEST, RESULTS, RULES, SPENDING, Attempt, Evidence, Outcome
from orchestrator.batch.report.evidence import Recording, atif_of, open_evidence, read_conversation
from orchestrator.batch.report.page import write_served_page
from orchestrator.batch.report.summary import Run, read_run
from orchestrator.batch.tasks.definitions import read_definitions
from orchestrator.network.calls import CallRecord
from orchestrator.text import one_line
from orchestrator.trajectory.atif import NO_REPLY
from orchestrator.trajectory.conversation import Conversation

_LONGEST_TASK = 1 << 20


class RunState(NamedTuple):
    """`unfinished` are the attempts with a folder and no line in the ledger: under way, or lost to a kill."""

    version: str
    run: Run
    unfinished: list[Attempt]
    by_id: dict[str, Attempt]


class LiveRun:
    """`home` is the controller's, where its gateways record the calls of the attempts that are under way."""

    def __init__(self, folder: Path, home: Path) -> None:
        self.folder, self._home, self._lock = folder, home, threading.Lock()
        self._state = self._read(self._version())

    def state(self) -> RunState:
        with self._lock:
            if (version := self._version()) != self._state.version:
                self._state = self._read(version)
            return self._state

    def page(self) -> str:
        state = self.state()
        write_served_page(out := io.StringIO(), state.run, state.unfinished, state.version)
        return out.getvalue()

    def conversation(self, attempt: Attempt) -> Conversation:
        if (recording := Recording(self.folder, attempt)).kind is None and attempt in self.state().unfinished:
            for folder in self._home.glob("sandboxes/*/*/calls"):
                # The sandbox may be removed at any moment.
                with suppress(OSError):
                    if (record := CallRecord.find(folder, attempt.attempt)) and record.calls():
                        return _under_way(read_conversation(atif_of(record)))
        return recording.conversation()

    def _version(self) -> str:
        marks = []
        for name in MANIFEST, RESULTS, SPENDING, ATTEMPTS:
            with suppress(OSError):
                found = (self.folder / name).stat()
                marks += [found.st_mtime_ns, found.st_size]
        return "-".join(map(str, marks))

    def _read(self, version: str) -> RunState:
        run, names = read_run(self.folder), set[str]()
        by_id = {attempt.attempt: attempt for attempt in run.attempts}
        with suppress(OSError):
            names = {name for name in os.listdir(self.folder / ATTEMPTS) if re.fullmatch("[0-9a-z-]{1,64}", name)}
        ids: dict[str, set[str]] = {}
        for row in read_definitions(self.folder) if names - by_id.keys() else ():
            ids.setdefault(str(row.get("description")), set()).add(row["id"])
        found = [self._unfinished(name, ids) for name in sorted(names - by_id.keys())]
        unfinished = [attempt for attempt in found if attempt]
        # A folder is made just before its task is written, so such a state must be read again.
        version = version if all(found) else f"{version}-{len(unfinished)}"
        return RunState(version, run, unfinished, by_id | {attempt.attempt: attempt for attempt in unfinished})

    def _unfinished(self, name: str, ids: dict[str, set[str]]) -> Attempt | None:
        """Its task is known only by the description."""
        if (file := open_evidence(self.folder, name, Evidence.TASK)) is None:
            return None
        with file:
            began, text = os.fstat(file.fileno()).st_mtime, file.read(_LONGEST_TASK).decode(errors="replace")
        id = min(ids[text]) if len(ids.get(text, ())) == 1 else one_line(text, 60)
        started_at = datetime.fromtimestamp(began, UTC)
        return (
            Attempt(attempt=name, id=id, outcome=Outcome.CANCELLED, started_at=started_at, rules=RULES)
            if text
            else None
        )


def _under_way(conversation: Conversation) -> Conversation:
    """An open call has not gone wrong yet."""
    for thread in conversation.threads:
        thread.turns[:] = [replace(t, error="", note="waiting") if t.error == NO_REPLY else t for t in thread.turns]
    return conversation
