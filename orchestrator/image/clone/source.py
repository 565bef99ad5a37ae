"""A clone as it stands, as one commit, read without changing a byte of it."""

import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Literal

from orchestrator.errors import SourceError
from orchestrator.files.git import git, git_lines
from orchestrator.image.clone.status import OVERLOOKED, UNTRACKED, read_status
from orchestrator.text import one_line

Untracked = Literal["refuse", "include", "exclude"]

_DOTENV = re.compile(r"(?!.*\.(example|sample|template|dist)$)(\.env(\..*)?|\.envrc|\.netrc|\.git-credentials)", re.I)
_KEY_FILE = re.compile(r".*\.(env|pem|key|p12|pfx)|id_(rsa|dsa|ecdsa|ed25519)|\.(pypirc|npmrc)", re.I)
_RECENT_COMMITS = 100
_DOUBTFUL = {
    UNTRACKED: ("untracked files", "`git add` or ignore them"),
    OVERLOOKED: ("edits to files marked assume-unchanged or skip-worktree", "unmark them with `git update-index`"),
}


def _listed(paths: Collection[str]) -> str:
    more = f"\nand {len(paths) - 10} more" if len(paths) > 10 else ""
    return "\n".join(map(one_line, sorted(paths)[:10])) + more


def _is_secret_file(path: str) -> bool:
    return bool(_DOTENV.fullmatch(path.rpartition("/")[2]))


@dataclass(frozen=True)
class Source:
    """`commit` holds the tracked files as they stand. It is `head` unless some are edited, and then a child of it."""

    folder: Path
    git_folder: Path
    head: str
    commit: str
    tree: str
    # Objects that we make go here, so that the clone gets none.
    scratch: Path

    @property
    def _env(self) -> dict[str, str]:
        return {"GIT_OBJECT_DIRECTORY": str(self.scratch), "GIT_INDEX_FILE": str(self.scratch / "index")}

    def _git(self, *arguments: str | Path, stdin: bytes = b"", may_fail: bool = False) -> bytes:
        return git(self.folder, *arguments, stdin=stdin, env=self._env, may_fail=may_fail)

    def read(self, path: str) -> bytes | None:
        found = self._git("cat-file", "--batch", "--follow-symlinks", stdin=os.fsencode(f"{self.commit}:{path}\n"))
        header, _, content = found.partition(b"\n")
        return content[:-1] if header.split()[1:2] == [b"blob"] else None

    def recent_commits(self) -> list[str]:
        """`head` and its nearest ancestors, newest first."""
        return git_lines(self.folder, "rev-list", "--first-parent", f"--max-count={_RECENT_COMMITS}", self.head)

    def check_content(self, withheld: Collection[Path]) -> None:
        """Refuse a commit that would put a secret into an image, or that an image cannot hold whole."""
        rows = os.fsdecode(self._git("ls-tree", "-rz", self.commit)).split("\0")[:-1]
        modes = {row.partition("\t")[2]: row[:6] for row in rows}
        named = {os.path.relpath(path, self.folder) for path in withheld}
        if found := [path for path in modes if path in named or _is_secret_file(path)]:
            raise SourceError(
                f"{self.folder} tracks files that hold secrets, which every task could read",
                details={"files": _listed(found)},
                hint="take them out of the repository and its history",
            )
        if found := [path for path, mode in modes.items() if mode == "160000"]:
            raise SourceError(f"{self.folder} has submodules, which are not supported", details={"at": _listed(found)})

    def _files(self, commit: str) -> dict[str, bytes]:
        """Each path with its object's id."""
        rows = (row.partition(b"\t") for row in self._git("ls-tree", "-rz", commit).split(b"\0")[:-1])
        return {os.fsdecode(path): fields.split()[2] for fields, _, path in rows}

    def has_secret_files(self, commit: str) -> bool:
        return any(map(_is_secret_file, self._files(commit)))

    def _objects(self, commit: str) -> dict[bytes, bytes]:
        """The lines of `rev-list` by id, less what a partial clone lacks and what only past files of secrets held."""
        present = set(self._files(commit).values())
        listed = self._git("rev-list", "--objects", "--missing=allow-any", commit).split(b"\n")[:-1]
        lines = {line.partition(b" ")[0]: line + b"\n" for line in listed}
        doubtful = [name for name, line in lines.items() if _is_secret_file(os.fsdecode(line[len(name) + 1 : -1]))]
        # A folder may have such a name too, as a virtual environment does.
        kinds = self._git("cat-file", "--batch-check=%(objecttype)", stdin=b"".join(n + b"\n" for n in doubtful))
        secret = {name for name, kind in zip(doubtful, kinds.split(), strict=True) if kind == b"blob"} - present
        return {name: line for name, line in lines.items() if name not in secret}

    def write_objects(self, target: Path, commit: str, *, without: str | None = None) -> None:
        """Lay out `target/objects` with what `commit` needs, less what an image of the commit `without` has."""
        had = self._objects(without) if without else {}
        wanted = b"".join(line for name, line in self._objects(commit).items() if name not in had)
        (target / "objects/pack").mkdir(parents=True)
        # The clone's own deltas are kept; no time goes into finding more.
        self._git("pack-objects", "-q", "--window=0", "--delta-base-offset", target / "objects/pack/pack", stdin=wanted)
        if (self.git_folder / "shallow").exists():
            shutil.copyfile(self.git_folder / "shallow", target / "shallow")

    def _with_edits(self, changed: list[str], removed: list[str]) -> "Source":
        self._git("read-tree", self.head)
        for paths, flags in (removed, ["--force-remove"]), (changed, ["--add", "--remove", "--replace"]):
            if paths:
                self._git(
                    "update-index", *flags, "-z", "--stdin", stdin=b"".join(os.fsencode(p) + b"\0" for p in paths)
                )
        tree = self._git("write-tree", "--missing-ok").decode().strip()
        if tree == self.tree:
            return self
        commit = self._git("commit-tree", "-p", self.head, "-m", "Uncommitted edits of the clone", tree)
        return replace(self, commit=commit.decode().strip(), tree=tree)


def _changes(folder: Path, untracked: Untracked, withheld: Collection[Path]) -> tuple[list[str], list[str]]:
    """The paths to take from the work tree, and those that are no longer tracked."""
    rows = read_status(folder, untracked=untracked != "exclude").changes

    def is_secret(path: str) -> bool:
        name = PurePosixPath(path).name
        return bool(_DOTENV.fullmatch(name) or _KEY_FILE.fullmatch(name)) or folder / path in withheld

    rows = [(state, path) for state, path in rows if not (state in _DOUBTFUL and is_secret(path))]
    for doubtful, (what, remedy) in _DOUBTFUL.items() if untracked == "refuse" else ():
        if found := [path for state, path in rows if state == doubtful]:
            raise SourceError(
                f"{folder} has {what}, which may be new code or secrets",
                details={"files": _listed(found)},
                hint=f"{remedy}, or choose --untracked include or --untracked exclude",
            )
    return [path for state, path in rows if state != "D."], [path for state, path in rows if state == "D."]


@contextmanager
def open_source(folder: Path, untracked: Untracked = "refuse", withheld: Collection[Path] = ()) -> Iterator[Source]:
    """Read a clone, or a bare repository. Files in `withheld` never go in."""
    folder = folder.resolve()
    if not folder.is_dir():
        raise SourceError(f"the clone {folder} is not a folder")
    if not ((folder / ".git").exists() or (folder / "objects").is_dir()):
        raise SourceError(f"{folder} is not the top folder of a git repository")
    try:
        bare, common, head, tree = git_lines(
            folder, "rev-parse", "--is-bare-repository", "--git-common-dir", "HEAD", "HEAD^{tree}"
        )
    except SourceError as error:
        raise SourceError(f"{folder} has no commit that git can read", details={"error": error.cause}) from None
    with tempfile.TemporaryDirectory(prefix="orchestrator-") as scratch:
        source = Source(folder, folder / common, head, head, tree, Path(scratch))
        (source.scratch / "info").mkdir()
        (source.scratch / "info/alternates").write_bytes(os.fsencode(source.git_folder / "objects") + b"\n")
        changed, removed = ([], []) if bare == "true" else _changes(folder, untracked, withheld)
        yield source._with_edits(changed, removed) if changed or removed else source
