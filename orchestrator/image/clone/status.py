"""How a work tree differs from its HEAD, found without writing to the repository."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from orchestrator.files.git import git

UNTRACKED = "??"
# An edit to a file that is marked `assume-unchanged` or `skip-worktree`.
OVERLOOKED = "!!"
_HEAD = "# branch.oid "
_FLAGS = "--porcelain=v2", "--branch", "--no-ahead-behind", "--no-renames", "--ignore-submodules=dirty", "-z"
# How many fields come before the path in each kind of row: changed, unmerged, untracked.
_FIELDS = {"1": 8, "u": 10, "?": 1}
_CLONES_REMEMBERED = 8


@dataclass(frozen=True)
class Status:
    """`head` is "" if git cannot tell. `changes` has git's two letters, `UNTRACKED` or `OVERLOOKED`, and a path."""

    head: str
    changes: list[tuple[str, str]]


@dataclass(frozen=True)
class _Index:
    content: bytes
    # git does not trust the entry of a file that is as young as the index, so a copy needs the original's time.
    mtime_ns: int

    @classmethod
    def read(cls, path: Path) -> "_Index":
        with path.open("rb") as file:
            return cls(file.read(), os.fstat(file.fileno()).st_mtime_ns)

    def write(self, path: Path) -> None:
        path.write_bytes(self.content)
        os.utime(path, ns=(self.mtime_ns, self.mtime_ns))


@dataclass(frozen=True)
class _Known:
    """A clone's index as we found it, our copy as git has since refreshed it, and the paths that we unmarked there."""

    original: _Index
    copy: _Index
    marked: frozenset[str]


# The latest used comes last.
_known: dict[Path, _Known] = {}


def _index_path(folder: Path) -> Path:
    pointer = folder / ".git"
    if pointer.is_file():
        return folder / os.fsdecode(pointer.read_bytes()).removeprefix("gitdir: ").rstrip("\r\n") / "index"
    return pointer / "index"


def _unmark(folder: Path, env: dict[str, str]) -> frozenset[str]:
    """Make git look at the files that it was told to overlook, but not miss those that a sparse checkout leaves out."""
    rows = os.fsdecode(git(folder, "ls-files", "-v", "-z", env=env, may_fail=True)).split("\0")[:-1]
    marked = [row[2:] for row in rows if row[0] == "h" or (row[0] in "Ss" and os.path.lexists(folder / row[2:]))]
    for flag in ("--no-assume-unchanged", "--no-skip-worktree") if marked else ():
        git(folder, "update-index", flag, "-z", "--stdin", stdin=os.fsencode("\0".join([*marked, ""])), env=env)
    return frozenset(marked)


def _git_status(folder: Path, *flags: str, may_fail: bool) -> tuple[bytes, frozenset[str]]:
    """git reads every file of a new or copied clone, at each status, until it may write the index. It gets a copy."""
    path = _index_path(folder.absolute())
    if not path.is_file():
        return git(folder, "status", *flags, may_fail=may_fail), frozenset()
    original = _Index.read(path)
    with tempfile.TemporaryDirectory(prefix="orchestrator-") as scratch:
        copy = Path(scratch, "index")
        env = {"GIT_INDEX_FILE": str(copy), "GIT_OPTIONAL_LOCKS": "1"}
        if (known := _known.get(path)) and known.original == original:
            known.copy.write(copy)
            marked = known.marked
        else:
            original.write(copy)
            marked = _unmark(folder, env)
        output = git(folder, "status", *flags, env=env, may_fail=may_fail)
        _known.pop(path, None)
        _known[path] = _Known(original, _Index.read(copy), marked)
    for oldest in list(_known)[:-_CLONES_REMEMBERED]:
        _known.pop(oldest, None)
    return output, marked


def read_status(folder: Path, *, untracked: bool, may_fail: bool = False) -> Status:
    """Without `untracked`, overlooked edits are left out too."""
    show = f"--untracked-files={'all' if untracked else 'no'}"
    output, marked = _git_status(folder, *_FLAGS, show, may_fail=may_fail)
    head, changes = "", []
    for row in os.fsdecode(output).split("\0"):
        if row.startswith(_HEAD):
            head = row.removeprefix(_HEAD)
        elif row[:1] in _FIELDS:
            state, path = UNTRACKED if row[0] == "?" else row[2:4], row.split(" ", _FIELDS[row[0]])[-1]
            if not (path in marked and state[0] == "."):
                changes.append((state, path))
            elif untracked:
                changes.append((OVERLOOKED, path))
    return Status(head, changes)
