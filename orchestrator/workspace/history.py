"""Which files of the caller's folder their own git could give back."""

import hashlib
import os
from functools import cache, partial
from pathlib import Path

from orchestrator.files.disk import CHUNK
from orchestrator.files.git import git
from orchestrator.files.tree import Entry


def blob_id(entry: Entry, digits: int) -> str:
    """git's id for the very bytes of a file or link, in a repository whose ids are this long. "" if it has none."""
    digest = hashlib.new("sha1" if digits == 40 else "sha256", usedforsecurity=False)
    if entry.is_link:
        target = os.fsencode(entry.target)
        digest.update(b"blob %d\0%b" % (len(target), target))
    elif file := entry.open():
        with file:
            digest.update(b"blob %d\0" % entry.stat.st_size)
            while chunk := file.read(min(CHUNK, entry.stat.st_size + 1)):
                digest.update(chunk)
    else:
        return ""
    return digest.hexdigest()


def _committed(origin: Path, place: str) -> dict[str, str]:
    rows = os.fsdecode(git(origin / place, "ls-tree", "-rz", "HEAD", may_fail=True)).split("\0")[:-1]
    return {place + path: about for about, _, path in (row.partition("\t") for row in rows)}


class CommittedFiles:
    """Bytes are compared, since git's own word for "unchanged" trusts times, flags in the index and lossy filters."""

    def __init__(self, origin: Path) -> None:
        self._origin = origin
        self._committed = cache(partial(_committed, origin))
        self._places = {"": ""}

    def _place(self, folder: str) -> str:
        """The innermost repository around a folder."""
        if folder not in self._places:
            is_top = os.path.lexists(self._origin / folder / ".git")
            self._places[folder] = f"{folder}/" if is_top else self._place(folder.rpartition("/")[0])
        return self._places[folder]

    def has(self, entry: Entry) -> bool:
        """Whether the commit at HEAD has this content at this path, and is right about whether it is executable."""
        committed = self._committed(self._place(entry.path.rpartition("/")[0])).get(entry.path)
        if committed is None:
            return False
        mode, _, blob = committed.split(" ")
        is_executable = entry.is_file and bool(entry.stat.st_mode & 0o100)
        return (mode == "100755") == is_executable and blob == blob_id(entry, len(blob))
