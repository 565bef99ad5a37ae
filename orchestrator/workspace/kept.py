"""The state folder's store of work that would otherwise be lost. Only its user removes anything from it."""

import json
import logging
import os
import secrets
import shlex
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from orchestrator.errors import InputError
from orchestrator.files import durable
from orchestrator.files.locks import private_folder
from orchestrator.files.tree import Entry, Tree, remove_tree
from orchestrator.text import one_line, printable

log = logging.getLogger(__name__)
FORMAT = 1
FILES, HELD_BACK, UNCHECKED = "files", "held-back", "unchecked"
_STORE, _MANIFEST = "kept", "kept.json"


@dataclass
class Kept:
    """What one copy back, restore or ended sandbox has left. Its folder exists only once there is something in it."""

    path: Path
    origin: str | None
    sandbox: str
    created: float
    # How many files and links lie in `files`. They are the caller's own, unless `pending` is set.
    files: int = 0
    # For a task's changes that have not been applied: their `Sync`, whose `copy` is what the task deleted.
    pending: dict[str, Any] | None = None
    # For each path that may not come back: its file in `held-back`, or what else it was.
    held_back: dict[str, str] = field(default_factory=dict)
    # For each repository of the workspace: the bare repository here that has its new commits.
    commits: dict[str, str] = field(default_factory=dict)
    format: int = FORMAT

    @classmethod
    def new(cls, home: Path, origin: str | None, sandbox: str) -> Self:
        return cls(home.absolute() / _STORE / secrets.token_hex(4), origin, sandbox, time.time())

    @classmethod
    def all(cls, home: Path) -> list[Self]:
        """Oldest first."""
        found = []
        for path in (home.absolute() / _STORE).glob("*/"):
            try:
                fields = json.loads((path / _MANIFEST).read_bytes())
                if fields["format"] != FORMAT:
                    raise ValueError("it is from a newer release")
                found.append(cls(path, **fields))
            except (OSError, ValueError, TypeError, KeyError) as error:
                log.warning("%s holds kept work, but its %s cannot be read: %s", path, _MANIFEST, one_line(str(error)))
        return sorted(found, key=lambda kept: kept.created)

    @classmethod
    def named(cls, home: Path, name: str) -> Self:
        """The only one whose id starts so."""
        matches = [kept for kept in cls.all(home) if name and kept.id.startswith(name)]
        if len(matches) != 1:
            problem = "several ids start with" if matches else "nothing is kept under the id"
            raise InputError(f"{problem} '{one_line(name)}'", hint="`orchestrator restore` lists what is kept")
        return matches[0]

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def home(self) -> Path:
        return self.path.parents[1]

    @property
    def deleted(self) -> list[str]:
        return sorted(self.pending["copy"]) if self.pending else []

    def folder(self, name: str) -> Tree:
        """A folder in it, made if need be."""
        if not self.path.exists():
            private_folder(self.home, _STORE, self.id)
            self.save()
        (self.path / name).mkdir(exist_ok=True)
        return Tree(self.path / name)

    def save(self) -> None:
        if self.path.exists():
            fields = {name: value for name, value in vars(self).items() if name != "path"}
            durable.replace(self.path / _MANIFEST, json.dumps(fields).encode())

    def add_files(self, entries: Iterable[Entry]) -> None:
        """Keep all of these, as the first thing in it, or none. Nobody may write to them again."""
        try:
            with Tree(self.path / FILES).batch() as files:
                for number, entry in enumerate(entries):
                    if not number:
                        self.folder(FILES)
                    files.adopt(entry)
                    self.files += not entry.is_folder
            self.save()
        except BaseException:
            self.files = 0
            remove_tree(self.path)
            raise

    def hold_back(self, entry: Entry) -> None:
        """Under a name that means nothing to git, and never as a link: a shell's prompt may run git in here."""
        held = self.folder(HELD_BACK)
        if entry.is_file:
            name = f"{len(self.held_back) + 1}-{entry.name[-50:]}"
            held.put(entry, name)
            self.held_back[entry.path] = f"{HELD_BACK}/{name}"
        else:
            self.held_back[entry.path] = f"a link to {entry.target}" if entry.is_link else "a special file"

    def fetch_commands(self) -> list[str]:
        """The commands that give the caller the task's commits."""
        commands = []
        for place, name in self.commits.items():
            source = str(self.path / name)
            if self.origin and os.path.lexists(Path(self.origin, place, ".git")):
                ours = f"refs/remotes/task-{self.id}"
                refs = f"refs/heads/*:{ours}/*", f"refs/tags/*:{ours}-tags/*"
                commands.append(["git", "-C", str(Path(self.origin, place)), "fetch", "--no-tags", source, *refs])
            else:
                commands.append(["git", "clone", source, f"task-{self.id}-{name.removesuffix('.git')}"])
        return [shlex.join(command) for command in commands]

    def describe(self) -> list[str]:
        """A sentence for each kind of thing in it, with the way to get it."""
        lines, files = [], self.path / FILES
        origin, restore = self.origin or "a workspace", f"orchestrator restore {self.id}"
        if self.pending:
            lines.append(
                f"a task's changes had not come back to {origin} when sandbox {self.sandbox} ended "
                f"({self.files} written, {len(self.deleted)} deleted); they are kept in {files}; apply them: {restore}"
            )
        elif self.files:
            lines.append(
                f"{self.files} replaced or deleted file(s) of {origin} had content that is in no commit at its HEAD; "
                f"it is kept in {files}; put it back: {restore}"
            )
        if self.held_back:
            lines.append(
                f"{len(self.held_back)} path(s) cannot come back to {origin}, such as "
                f"{one_line(next(iter(self.held_back)))}; they are kept in {self.path}; list them: {restore} --show"
            )
        if (self.path / UNCHECKED).exists():
            lines.append(
                f"the copy of {origin} in sandbox {self.sandbox} could not be compared with it, so all of it is kept "
                f"in {self.path / UNCHECKED}, as the task left it; do not run git there"
            )
        lines += [f"the task's commits and stashes are kept; get them: {command}" for command in self.fetch_commands()]
        return [printable(line).replace("\n", "\\n") for line in lines]

    def announce(self) -> None:
        for line in self.describe():
            log.warning("%s", line)
