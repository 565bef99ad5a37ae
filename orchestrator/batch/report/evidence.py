"""Reads an attempt's files for a report or a viewer."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import TypeAdapter

from orchestrator.batch.records import ATTEMPTS, Attempt, Evidence
from orchestrator.batch.report import words
from orchestrator.batch.report.summary import Run
from orchestrator.errors import SandboxError
from orchestrator.files.tree import Tree
from orchestrator.network.calls import CallRecord
from orchestrator.ouroboros.prompts import OUROBOROS
from orchestrator.text import one_line, printable
from orchestrator.trajectory.atif import encode, trajectory_of
from orchestrator.trajectory.conversation import Conversation, conversation_of
from orchestrator.trajectory.schema import ATIF

# The files that a reader sees as text, in that order. The other two are shown as the conversation.
TITLES = {
    Evidence.PATCH: "Diff",
    Evidence.ANSWER: "Answer",
    Evidence.CHECK_LOG: "Check output",
    Evidence.SERVER_LOG: "Server log",
    Evidence.SETUP_LOG: "Set-up output",
    Evidence.BUILD_LOG: "Build log",
}
RECORDED = (Evidence.TRAJECTORY, Evidence.CALLS)
TITLES |= {kind: kind.name.capitalize() for kind in Evidence if kind not in (*TITLES, *RECORDED)}
# Twice what the gateway stores of an attempt.
MAX_RECORD_BYTES = 512 << 20
_CONVERSATION = TypeAdapter(Conversation)


def open_evidence(folder: Path, attempt: str, kind: Evidence) -> BinaryIO | None:
    # A run folder may come from another machine. A link in it must not put a file of this one in a report.
    with suppress(SandboxError):
        return Tree(folder).open(f"{ATTEMPTS}/{attempt}/{kind}")
    return None


def excerpt(folder: Path, attempt: Attempt, kind: Evidence, limit: int) -> tuple[str, int] | None:
    """Inert text of at most `limit` bytes of a file, and how many it leaves out; None if there is no such file."""
    if (file := open_evidence(folder, attempt.attempt, kind)) is None:
        return None
    with file:
        omitted = max(0, os.fstat(file.fileno()).st_size - limit)
        file.seek(omitted if keeps_end(kind) else 0)
        return printable(file.read(limit).decode(errors="replace")), omitted


def keeps_end(kind: Evidence) -> bool:
    """A log says what went wrong at its end."""
    return kind.endswith(".log")


class Recording:
    """What a run folder has of an attempt's model calls: its trajectory, or else the calls to make one from."""

    def __init__(self, folder: Path, attempt: Attempt) -> None:
        self._folder, self._attempt = folder, attempt.work_of or attempt.attempt
        self.kind, self.data = next(self._files(), (None, b""))

    def _files(self) -> Iterator[tuple[Evidence | None, bytes]]:
        for kind in RECORDED:
            if file := open_evidence(self._folder, self._attempt, kind):
                with file:
                    size = os.fstat(file.fileno()).st_size
                    yield kind, file.read() if size <= MAX_RECORD_BYTES else b""

    def atif(self) -> bytes:
        return _as_atif(self.kind, self.data)

    def conversation(self, room: int | None = None) -> Conversation:
        if self.kind is None:
            return Conversation()
        for kind, data in chain([(self.kind, self.data)], islice(self._files(), 1, None)):
            with suppress(ValueError, OverflowError):
                return read_conversation(_as_atif(kind, data), room)
        return Conversation(note=f"{self.kind} is damaged, or over {MAX_RECORD_BYTES >> 20} MiB.")


def _as_atif(kind: Evidence | None, data: bytes) -> bytes:
    return atif_of(data.splitlines()) if data and kind is Evidence.CALLS else data


def atif_of(calls: CallRecord | Iterable[bytes]) -> bytes:
    """Calls with no trajectory are those of Ouroboros: of a run from before trajectories, or of one under way."""
    return encode(trajectory_of(calls, OUROBOROS))


def read_conversation(atif: bytes, room: int | None = None) -> Conversation:
    return conversation_of(ATIF.validate_json(atif), room)


def facts(attempt: Attempt) -> dict[str, str]:
    found = {
        "Reward": None if attempt.reward is None else f"{attempt.reward:g}",
        **{f"Reward {one_line(name, 60)}": f"{value:g}" for name, value in list(attempt.rewards.items())[:20]},
        "Started": attempt.started_at.strftime("%Y-%m-%d %H:%M:%S %Z"),
        "Agent": None if attempt.agent_seconds is None else words.duration(attempt.agent_seconds),
        "Tokens in": attempt.prompt_tokens and f"{attempt.prompt_tokens:,}",
        "Tokens out": attempt.completion_tokens and f"{attempt.completion_tokens:,}",
        "Check exit": attempt.check_exit,
        "Work of": attempt.work_of,
        "Lane": attempt.lane,
        "Generation": attempt.generation,
        "Commit": attempt.commit[:12],
        "Host": attempt.host,
        "Rules": "those of 0.1.0" if attempt.rules == 1 else None,
    }
    for name, use in list(attempt.models.items())[: words.MODELS_SHOWN]:
        found[f"Model {one_line(name, 100)}"] = words.use(use)
    return {label: one_line(str(value)) for label, value in found.items() if value not in (None, "")}


def details(run: Run, attempt: Attempt, limit: int, conversation: Conversation) -> dict[str, Any]:
    """What the page shows of an open attempt, with `limit` bytes of each file."""
    found = ((kind, excerpt(run.folder, attempt, kind, limit)) for kind in TITLES)
    return {
        "reason": printable(attempt.reason[:limit]),
        "facts": facts(attempt),
        "criteria": run.criteria(attempt),
        "files": [
            {"name": kind, "title": TITLES[kind], "text": part[0], "omitted": part[1], "end": keeps_end(kind)}
            for kind, part in found
            if part
        ],
        "conversation": _CONVERSATION.dump_python(conversation, mode="json", exclude_defaults=True),
    }
