"""What a copy and the caller's folder held when they last agreed."""

import os
import stat
from dataclasses import dataclass, field

from orchestrator.files.tree import Entry

FOLDER = "folder"


def signature(found: os.stat_result | None) -> str:
    if found is None:
        return ""
    return FOLDER if stat.S_ISDIR(found.st_mode) else f"{found.st_mode} {found.st_size} {found.st_mtime_ns}"


def own_signature(entry: Entry) -> str:
    """With the change time, which a task cannot set back."""
    return FOLDER if entry.is_folder else f"{signature(entry.stat)} {entry.stat.st_ctime_ns}"


@dataclass
class Sync:
    origin: str | None
    # The signature of each path in the copy, and in the caller's folder.
    copy: dict[str, str] = field(default_factory=dict)
    callers: dict[str, str] = field(default_factory=dict)
    # Where the caller's git has its hooks, filters or settings, folded.
    protected: list[str] = field(default_factory=list)
    # The signatures of what could not come back and has been kept, and the commits that need no keeping.
    held: dict[str, str] = field(default_factory=dict)
    commits: list[str] = field(default_factory=list)
    # A throwaway copy ends with its sandbox. Of any other, things are kept in the state folder `home`.
    throwaway: bool = False
    home: str | None = None
    format: int = 1

    def is_edited(self, path: str, found: os.stat_result | None) -> bool:
        """Whether what is `found` in the caller's folder is a file that they have made or changed since."""
        return signature(found) not in ("", FOLDER, self.callers.get(path))
