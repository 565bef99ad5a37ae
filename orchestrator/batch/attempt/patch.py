"""The agent's edits, as a patch for the original workspace.

Git sees only the files' bytes, in a repository of ours, so no attribute, filter or submodule has a say.
"""

import os
import stat
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path, PurePosixPath

from orchestrator.batch.attempt.changes import Change, ChangeLog
from orchestrator.files.git import NO_USER_CONFIG, git
from orchestrator.files.tree import Tree
from orchestrator.text import one_line
from orchestrator.workspace.rules import is_git_name

MAX_NEW_FILE = 8 << 20
MAX_CONTENT = 64 << 20
MAX_FILES = 20_000
_MOST_NAMED = 200
_MAX_IGNORE_FILE = 1 << 16
_IGNORE = ".gitignore"
_git = partial(git, env=NO_USER_CONFIG | {"XDG_CONFIG_HOME": os.devnull})


def make_patch(original: Path, changes: ChangeLog, scratch: Path) -> bytes:
    """From `original` to what the agent left, for each file that it changed. Lines at the top name what is left out."""
    tree, old, new = Tree(original), dict[str, os.stat_result](), dict[str, Change]()
    for change in changes:
        if change.path and not any(map(is_git_name, change.path.split("/"))):
            if (found := tree.stat(change.path)) and _is_blob(found.st_mode):
                old[change.path] = found
            if _is_blob(change.mode):
                new[change.path] = change
    if not (old or new):
        return b""
    scratch.mkdir()
    _git(scratch, "init", "-q", "--template=")
    left_out = dict.fromkeys(_ignored(new.keys() - old.keys(), tree, changes, new, scratch), "ignored")
    sizes = {
        path: (old[path].st_size if path in old else 0) + (new[path].size if path in new else 0) for path in old | new
    }
    chosen, room = set[str](), MAX_CONTENT
    # By-products are new and large, so they are the first to go.
    for path in sorted(sizes.keys() - left_out.keys(), key=lambda path: (path not in old, sizes[path], path)):
        if sizes[path] > (room if path in old else min(room, MAX_NEW_FILE)) or len(chosen) == MAX_FILES:
            left_out[path] = f"{new[path].size:,} bytes" if path in new else "deleted"
        else:
            chosen.add(path)
            room -= sizes[path]
    before = (chosen & old.keys()).union(*(_in_the_way(path, tree) for path in chosen - old.keys()))
    stream = [
        _commit("before"),
        *(_file(path, *_original(original / path)) for path in before),
        _commit("after"),
        *(_file(path, new[path].mode, changes.content(new[path])) for path in chosen & new.keys()),
    ]
    _git(scratch, "-c", "core.compression=0", "fast-import", "--quiet", "--depth=0", stdin=b"".join(stream))
    return _note(left_out) + _git(scratch, "diff-tree", "-p", "-M", "--binary", "before", "after")


def _is_blob(mode: int) -> bool:
    return stat.S_ISREG(mode) or stat.S_ISLNK(mode)


def _ignored(
    added: Collection[str], tree: Tree, changes: ChangeLog, new: dict[str, Change], scratch: Path
) -> list[str]:
    """Those that a `.gitignore` names, as the agent left it, and Python's bytecode."""
    if not added:
        return []
    rules = Tree(scratch)
    for path in {str(folder / _IGNORE) for each in added for folder in PurePosixPath(each).parents}:
        if _IGNORE in path.split("/")[:-1]:
            continue
        if change := new.get(path):
            rules.write(path, changes.content(change) if change.size <= _MAX_IGNORE_FILE else b"")
        elif file := tree.open(path):
            with file:
                rules.write(path, file.read(_MAX_IGNORE_FILE))
    rules.write(".git/info/exclude", b"__pycache__/\n")
    # The leading dot keeps a name from being taken for a pathspec's magic.
    asked = b"".join(b"./" + os.fsencode(path) + b"\0" for path in added)
    found = _git(scratch, "check-ignore", "--no-index", "--stdin", "-z", stdin=asked, may_fail=True)
    return [os.fsdecode(path)[2:] for path in found.split(b"\0") if path]


def _in_the_way(path: str, tree: Tree) -> Iterator[str]:
    """The original's files above or below a new one. The set-up may have removed them, and the patch has to."""
    for above in map(str, PurePosixPath(path).parents[:-1]):
        if (found := tree.stat(above)) and _is_blob(found.st_mode):
            yield above
    if (found := tree.stat(path)) and stat.S_ISDIR(found.st_mode):
        below = tree.walk(path, skip=lambda entry: is_git_name(entry.name))
        yield from (f"{path}/{entry.path}" for entry in below if not entry.is_folder)


def _original(path: Path) -> tuple[int, bytes]:
    return path.lstat().st_mode, os.fsencode(os.readlink(path)) if path.is_symlink() else path.read_bytes()


def _commit(branch: str) -> bytes:
    return f"commit refs/heads/{branch}\ncommitter - <> 0 +0000\ndata 0\n".encode()


def _file(path: str, mode: int, content: bytes) -> bytes:
    kind = b"120000" if stat.S_ISLNK(mode) else b"100755" if mode & 0o100 else b"100644"
    quoted = b"".join(b"\\%03o" % byte for byte in os.fsencode(path))
    return b'M %b inline "%b"\ndata %d\n%b\n' % (kind, quoted, len(content), content)


def _note(left_out: dict[str, str]) -> bytes:
    named = sorted(left_out, key=lambda path: (left_out[path] == "ignored", path.count("/"), path))[:_MOST_NAMED]
    lines = [f"# Left out: {one_line(path)} ({left_out[path]})\n" for path in named]
    more = [f"# Left out: {len(left_out) - len(named):,} more files\n"] if len(left_out) > len(named) else []
    return "".join(lines + more).encode()
