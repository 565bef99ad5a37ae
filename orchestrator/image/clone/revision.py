"""Which commit a clone would be built from now, at the cost of one `git status`."""

import os
from contextlib import suppress
from pathlib import Path

from orchestrator.image.clone.source import Untracked, open_source
from orchestrator.image.clone.status import read_status

_latest: dict[object, tuple[object, str]] = {}


def _status(folder: Path, untracked: Untracked) -> tuple[str, dict[tuple[str, str], object]]:
    """HEAD, or "" if git cannot tell, and a stamp of each file that differs from it."""
    status = read_status(folder, untracked=untracked != "exclude", may_fail=True)
    edits: dict[tuple[str, str], object] = dict.fromkeys(status.changes)
    for state, path in edits:
        with suppress(OSError):
            found = os.lstat(folder / path)
            edits[state, path] = found.st_ino, found.st_size, found.st_ctime_ns
    return status.head, edits


def current_commit(folder: Path, untracked: Untracked, withheld: tuple[Path, ...]) -> str:
    """`Source.commit`. Making that of uncommitted edits takes several more calls, so the latest is remembered."""
    head, edits = status = _status(folder, untracked)
    if head and not edits:
        return head
    key = folder.absolute(), untracked, withheld
    seen, commit = _latest.get(key, (None, ""))
    if seen != status:
        with open_source(folder, untracked, withheld) as source:
            commit = source.commit
        if head and _status(folder, untracked) == status:
            _latest[key] = status, commit
    return commit
