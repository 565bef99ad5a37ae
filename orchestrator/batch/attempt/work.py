"""An agent's work apart from its sandbox: what set-up and agent changed in the workspace, and how the agent ended."""

import gzip
import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self, cast

from pydantic import BaseModel, Field

from orchestrator.batch.attempt.changes import ChangeLog
from orchestrator.batch.records import KEPT_WORK, Outcome
from orchestrator.batch.tasks.task import Task
from orchestrator.files import archive, durable
from orchestrator.files.digest import digest
from orchestrator.files.disk import disk_errors
from orchestrator.files.git import git_lines
from orchestrator.files.tree import Tree, remove_tree

MAX_KEPT = 256 << 20
_FORMAT = 1
_NOTES = "work.json"


class WorkNotes(BaseModel, frozen=True):
    format: int = Field(default=_FORMAT, ge=_FORMAT, le=_FORMAT)
    given: str = Field(description="The digest of what the agent was given.")
    path: str = Field(pattern=r"^/workspaces/[0-9a-z-]+/[^/]+$", description="Where the agent saw the workspace.")
    outcome: Outcome = Field(description="With `reason`, the verdict before any check.")
    reason: str
    obstacles: list[str]


def digest_of_staged(task: Task, staged: Path) -> list[object]:
    """The part of `digest_of_given` that takes reading files."""

    def content(folder: Path) -> str:
        return digest(folder, lambda entry: entry.name in (".git", "__pycache__", ".DS_Store"))

    image = [content(task.image) if isinstance(task.image, Path) else task.image] if task.image else []
    return [content(staged), git_lines(staged, "rev-parse", "-q", "--verify", "HEAD", may_fail=True), *image]


def digest_of_given(task: Task, staged: list[object]) -> str:
    """Work fits a task for as long as this stays the same. The check is no part of it, and so can be mended."""
    given = [task.instruction, task.setup, task.timeout and float(task.timeout), *staged]
    return hashlib.sha256(
        json.dumps([*given, dict(task.server)] if task.server else given, sort_keys=True).encode()
    ).hexdigest()


def read_notes(evidence: Path) -> WorkNotes | None:
    """Those of an attempt's kept work. None if it has none that can be read to its end."""
    if not (evidence.is_dir() and (file := Tree(evidence).open(KEPT_WORK))):
        return None
    with suppress(*archive.ARCHIVE_ERRORS), file, gzip.open(file) as packed:
        members = archive.members(cast(IO[bytes], packed), MAX_KEPT)
        [notes] = (content.read() for member, content in members if content and member.name == _NOTES)
        return WorkNotes.model_validate_json(notes)
    return None


def changes_in(folder: Path) -> tuple[ChangeLog, ChangeLog]:
    """Those of the set-up, and those of the agent."""
    return ChangeLog(folder, "setup"), ChangeLog(folder, "agent")


@dataclass(frozen=True)
class AgentWork:
    folder: Path
    notes: WorkNotes

    def keep(self, evidence: Path) -> bool:
        """False if it is over the limit."""
        Tree(self.folder).write(_NOTES, self.notes.model_dump_json().encode())
        if sum(path.stat().st_size for path in self.folder.iterdir()) > MAX_KEPT:
            return False
        with (
            disk_errors("keep the agent's work"),
            durable.replacing(evidence / KEPT_WORK) as file,
            gzip.GzipFile("", "wb", 1, file) as packed,
        ):
            archive.write(cast(IO[bytes], packed), Tree(self.folder).walk())
        return True

    @classmethod
    def load(cls, evidence: Path, folder: Path) -> Self | None:
        """Unpack an attempt's work into a new `folder`. None if it has none that can be read."""
        if not (evidence.is_dir() and (file := Tree(evidence).open(KEPT_WORK))):
            return None
        try:
            with disk_errors("unpack the agent's work"), file, gzip.open(file) as packed:
                members = archive.members(cast(IO[bytes], packed), MAX_KEPT)
                archive.unpack((each for each in members if each[0].isfile()), folder)
            return cls(folder, WorkNotes.model_validate_json((folder / _NOTES).read_bytes()))
        except archive.ARCHIVE_ERRORS:
            remove_tree(folder)
            return None
