"""Where a run folder keeps its generations, and what it records of how each came about."""

import os
from pathlib import Path

from pydantic import BaseModel, Field

LINEAGES = "lineages"
GENERATIONS = "generations"
# In a lineage's folder: the scored attempt whose cycle is known to have ended.
SETTLED = "settled"
# Beside a generation's snapshot, so that they appear with it and travel with it.
RECORD, DIFF = "generation.json", "changes.diff"


class CommitLine(BaseModel, frozen=True):
    """The id and subject line of a commit."""

    commit: str
    subject: str


class GenerationRecord(BaseModel, frozen=True):
    """The stored record of the change from the previous generation. Its text comes from a sandbox."""

    format: int = 1
    commit: str = ""
    parent: str = Field(default="", description="The commit of the generation before; empty for the first.")
    after: str = Field(default="", description="The last scored attempt before it.")
    objective: str = ""
    commits: list[CommitLine] = Field(default_factory=list, description="Newest first.")
    commits_omitted: int = 0
    files_changed: int | None = Field(default=None, description="None if git could not tell.")
    insertions: int = 0
    deletions: int = 0
    diff_cut: bool = False
    cost_usd: float | None = Field(default=None, description="Of the model calls since that attempt's task ended.")
    cost_final: bool = True


def generation_numbers(run: Path, lane: int) -> list[int]:
    folder = run / LINEAGES / str(lane) / GENERATIONS
    return sorted(int(name) for name in os.listdir(folder) if name.isdecimal()) if folder.is_dir() else []
