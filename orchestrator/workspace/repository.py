"""The git folder of a workspace's copy: the original's history, but none of its remotes, settings or hooks."""

import os
import re
import subprocess
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from orchestrator.files.git import NO_USER_CONFIG, git, git_lines, start_git
from orchestrator.files.tree import Entry, Tree

_SHARED = ("objects", "refs", "packed-refs", "shallow", "info")
_PER_WORK_TREE = ("HEAD", "index", "sharedindex.")
_KEPT_SETTINGS = r"^(core\.(repositoryformatversion|filemode|autocrlf|eol)|extensions\.objectformat)$"
_OBEYED = r"^(core\.hookspath|include\.path|includeif\..*\.path)$"
# Inodes and change times differ in a copy; told so, git does not read every file again.
_CONFIG = """
[core]
    bare = false
    checkStat = minimal
    trustCtime = false
    protectNTFS = false
[user]
    name = sandbox
    email = sandbox@localhost
"""
_SMALL_FILE = 32 << 10
_BATCH = 1000
# The copy lives for one task. A pack spares a file for each object, but is hashed twice more.
_UNCOMPRESSED, _PACKED = ("-c", "core.compression=0"), ("-c", "core.bigFileThreshold=1")


def _only(names: tuple[str, ...]) -> Callable[[Entry], bool]:
    return lambda entry: (
        not entry.path.startswith(names) or (entry.path.endswith("alternates") and "/info/" in entry.path)
    )


def _inside(origin: Path, paths: Iterable[Path]) -> list[str]:
    resolved = {Path(os.path.realpath(origin / os.path.expanduser(path))) for path in paths}
    return sorted(str(path.relative_to(origin)) for path in resolved if path.is_relative_to(origin) and path != origin)


def git_folders(origin: Path) -> list[Path]:
    """The folder of this work tree, and the one that it shares with the repository's other work trees."""
    return [origin / line for line in git_lines(origin, "rev-parse", "--git-dir", "--git-common-dir")]


def git_paths(origin: Path) -> tuple[list[str], list[str]]:
    """Where, besides `.git`, a work tree holds its own git folder; and where it holds hooks and included settings."""
    if not (origin / ".git").exists():
        return [], []
    listing = git_lines(origin, "config", "--show-origin", "--get-regexp", _OBEYED, may_fail=True)
    obeyed = []
    for source, _, setting in (line.removeprefix("file:").partition("\t") for line in listing):
        key, _, value = setting.partition(" ")
        obeyed.append(Path(value) if key == "core.hookspath" else Path(source).parent / os.path.expanduser(value))
    return _inside(origin, git_folders(origin)), _inside(origin, obeyed)


def is_work_tree(folder: Path) -> bool:
    """Whether git takes this very folder for the top of one."""
    top = git(folder, "rev-parse", "--is-inside-work-tree", "--show-cdup", may_fail=True)
    return top.split() == [b"true"]


@cache
def _stages_into_one_pack() -> bool:
    """An older `update-index` writes a pack for each file."""
    return tuple(map(int, re.findall(rb"\d+", git(Path("/"), "version"))[:2])) >= (2, 37)


class FirstCommit:
    """Makes a repository of a folder that is being filled. git stages files while later ones are still being copied."""

    def __init__(self, copy: Path) -> None:
        self._copy = copy
        self._staging: subprocess.Popen[bytes] | None = None
        self._waiting: list[str] = []
        self._staged = self._size = 0
        self._has_ignores = os.path.exists(default_list("ignore"))
        git(copy, "init", "-q", "--template=", "--initial-branch=main", env=NO_USER_CONFIG)
        _configure(Tree(copy / ".git"))

    def add(self, entry: Entry) -> None:
        """Take note of what has been copied. In each folder, `is_rules` files must come first."""
        self._size += entry.stat.st_size
        self._has_ignores |= is_rules(entry.name)
        if entry.is_file and entry.stat.st_size < _SMALL_FILE:
            self._waiting.append(entry.path)
            if len(self._waiting) >= _BATCH and _stages_into_one_pack():
                self._stage()

    def _stage(self) -> None:
        paths, self._waiting = self._waiting, []
        if self._has_ignores:
            # With `./`, no name is taken for a pattern's magic.
            asked = os.fsencode("".join(f"./{path}\0" for path in paths))
            flags = "--no-index", "-z", "--stdin"
            found = git(self._copy, "check-ignore", *flags, stdin=asked, env=NO_USER_CONFIG, may_fail=True)
            ignored = set(os.fsdecode(found).split("\0"))
            paths = [path for path in paths if f"./{path}" not in ignored]
        self._staging = self._staging or start_git(
            self._copy, *_PACKED, *_UNCOMPRESSED, "update-index", "--add", "-z", "--stdin", env=NO_USER_CONFIG
        )
        assert self._staging.stdin
        with suppress(BrokenPipeError):
            self._staging.stdin.write(os.fsencode("".join(f"{path}\0" for path in paths)))
            self._staging.stdin.flush()
        self._staged += len(paths)

    def commit(self, *, files: int = 0, mean_file_size: float = 0) -> None:
        """`files` counts the files and links that the folder has. `mean_file_size` is for one filled without `add`."""
        if self._staging:
            self._stage()
            self._staging.communicate()
        # This also does, or says what is wrong with, whatever the staging failed at.
        if not self._staging or self._staging.returncode or self._staged != files:
            packed = _PACKED if (self._size / files if files else mean_file_size) < _SMALL_FILE else ()
            git(self._copy, *packed, *_UNCOMPRESSED, "add", "-A", env=NO_USER_CONFIG)
        git(self._copy, "-c", "gc.auto=0", "commit", "-q", "--allow-empty", "-m", "Start", env=NO_USER_CONFIG)

    def close(self) -> None:
        if self._staging and self._staging.returncode is None:
            self._staging.kill()
            self._staging.communicate()


def is_rules(name: str) -> bool:
    """Whether a file tells git how to add those beside and below it."""
    return name.lower() in (".gitignore", ".gitattributes")


def default_list(name: str) -> str:
    """The user's `ignore` or `attributes` file, which git reads unless it is told of another."""
    return os.path.expanduser(f"{os.environ.get('XDG_CONFIG_HOME') or '~/.config'}/git/{name}")


def give_repository(copy: Path, origin: Path | None, *, mean_file_size: float = 0) -> None:
    """Make `copy` the top of a git work tree: with `origin`'s history if that is one, else with a first commit."""
    if origin is None or not (origin / ".git").exists():
        FirstCommit(copy).commit(mean_file_size=mean_file_size)
        return
    target = Tree(copy / ".git")
    own, shared = git_folders(origin)
    Tree(shared).copy_to(target, skip=_only(_SHARED))
    Tree(own).copy_to(target, skip=_only(_PER_WORK_TREE))
    if (shared / "reftable").is_dir():
        _write_refs_as_files(origin, target)
    for line in git_lines(origin, "-c", "core.quotePath=false", "count-objects", "-v"):
        if line.startswith("alternate: "):
            Tree(Path(line.removeprefix("alternate: "))).copy_to(
                Tree(target.root / "objects"), skip=lambda e: e.path == "info"
            )
    for line in git_lines(origin, "config", "--local", "--get-regexp", _KEPT_SETTINGS, may_fail=True):
        git(copy.parent, "config", "--file", target.root / "config", *line.split(" ", 1))
    _configure(target)


def _write_refs_as_files(origin: Path, target: Tree) -> None:
    """A sandbox's git may be too old for reftables, and `commits.py` reads only files."""
    target.remove("refs/heads")
    target.write("packed-refs", git(origin, "for-each-ref", "--format=%(objectname) %(refname)"))
    branch = git(origin, "symbolic-ref", "-q", "HEAD", may_fail=True)
    target.write("HEAD", b"ref: " + branch if branch else git(origin, "rev-parse", "HEAD"))


def _configure(git_folder: Tree) -> None:
    with (git_folder.root / "config").open("a") as config:
        config.write(_CONFIG)
