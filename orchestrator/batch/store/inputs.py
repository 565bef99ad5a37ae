"""Private copies of the tasks' files, each compared with its digest, so that an edit in mid-run changes no score."""

import os
import stat
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from itertools import count
from pathlib import Path

from orchestrator.batch.tasks.digest import Contents, follow
from orchestrator.batch.tasks.paths import Copied, TaskPath, moved, paths_of
from orchestrator.batch.tasks.task import Task
from orchestrator.errors import InputError, OrchestratorError
from orchestrator.files.disk import copy_content, require_room
from orchestrator.files.tree import Entry, Tree, remove_tree
from orchestrator.text import one_line
from orchestrator.waiting import raise_if_cancelled
from orchestrator.workspace.repository import git_paths, give_repository

# The most disk that copies take before a lane asks for them. The workspaces of a large benchmark would fill any disk.
AHEAD_BYTES = 1 << 30


@dataclass(frozen=True, slots=True)
class FrozenTask(Task):
    """A task whose paths are copies. `places` has where the check finds each of its files."""

    places: Mapping[Path, str] = field(default_factory=dict, hash=False)

    def place_of(self, check_file: Path) -> str:
        return self.places.get(check_file) or Task.place_of(self, check_file)


@dataclass
class _Copy:
    lock: threading.Lock = field(default_factory=threading.Lock)
    path: Path | None = None
    users: int = 0


class FrozenInputs:
    """One copy of each source in `folder`, however many tasks share it, for as long as it has a user. Any thread."""

    def __init__(self, contents: Contents, folder: Path) -> None:
        self._contents, self._folder = contents, folder
        self._copies: dict[TaskPath, _Copy] = {}
        self._numbers = count()

    def copy_ahead(self, tasks: Iterable[Task]) -> None:
        """Copy as much as `AHEAD_BYTES` allows, check files first, and keep it. `take` reports what fails here."""
        disk = os.statvfs(self._folder)
        room = min(AHEAD_BYTES, disk.f_bavail * disk.f_frsize // 10)
        sources = dict.fromkeys(source for task in tasks for source in paths_of(task))
        for source in sorted(sources, key=lambda source: source.copied.value):
            raise_if_cancelled()
            with suppress(OrchestratorError, OSError):
                if (size := _size(source, room)) <= room:
                    room -= size
                    self._take(source)

    def take(self, task: Task) -> Task:
        """The task with copies for its paths, which stay until `release`."""
        copies: dict[TaskPath, Path] = {}
        try:
            for source in dict.fromkeys(paths_of(task)):
                copies[source] = self._take(source)
        except BaseException:
            self._release(copies)
            raise
        places = {copies[each]: task.place_of(each.path) for each in paths_of(task, "check_files")}
        task = replace(task, **moved(task, copies.__getitem__))
        return FrozenTask(**{each.name: getattr(task, each.name) for each in fields(Task)}, places=places)

    def release(self, task: Task) -> None:
        self._release(set(paths_of(task)))

    def _take(self, source: TaskPath) -> Path:
        with (copy := self._copies.setdefault(source, _Copy())).lock:
            copy.path = copy.path or self._make(source)
            copy.users += 1
            return copy.path

    def _release(self, sources: Iterable[TaskPath]) -> None:
        for source in sources:
            with (copy := self._copies[source]).lock:
                copy.users -= 1
                if copy.path and not copy.users:
                    unused, copy.path = copy.path, None
                    with suppress(OrchestratorError):
                        remove_tree(unused.parent)

    def _make(self, source: TaskPath) -> Path:
        # A build may take names from that of its folder.
        target = self._folder / str(next(self._numbers)) / source.path.name
        target.parent.mkdir()
        try:
            borrowed: list[Path] = []
            if source.copied is Copied.THROUGH_LINKS:
                _copy_through_links(source.path, target)
            else:
                borrowed = self._copy_folder(source, target)
            if not self._contents.is_copy(source, target):
                raise InputError(f"{one_line(str(source.path))} has changed since the run began")
            for top in borrowed:
                for path in (".git", *git_paths(source.path / top)[0]):
                    remove_tree(target / top / path)
                give_repository(target / top, source.path / top)
        except BaseException:
            remove_tree(target.parent)
            raise
        return target

    def _copy_folder(self, source: TaskPath, target: Path) -> list[Path]:
        """Returns the work trees in it whose history lies elsewhere, and so has yet to be copied."""
        origin, has_history = source.path, source.copied is Copied.WITH_HISTORY
        modes, special, borrowed = {"": origin.stat().st_mode}, [], []

        def noted(entries: Iterable[Entry]) -> Iterator[Entry]:
            for entry in entries:
                raise_if_cancelled()
                if has_history and entry.name == ".git" and _is_borrowed(origin / entry.path, origin):
                    borrowed.append(Path(entry.path).parent)
                if entry.is_folder or (entry.is_file and (entry.stat.st_mode & 0o002 or not has_history)):
                    modes[entry.path] = entry.stat.st_mode
                elif not (entry.is_file or entry.is_link):
                    special.append(entry.path)
                yield entry

        target.mkdir()
        Tree(target).put_all(noted(Tree(origin).walk(skip=lambda e: f"{origin}/{e.path}" in self._contents.hidden)))
        for path in special:  # A digest names each, though not its kind.
            os.mkfifo(target / path)
        for path, mode in reversed(modes.items()):
            (target / path).chmod(mode & 0o1777 | (0o500 if stat.S_ISDIR(mode) else 0o400))
        return borrowed


def _is_borrowed(git: Path, workspace: Path) -> bool:
    """Whether a copy of this `.git` would still read the original's repository, or find none."""
    if git.is_symlink():
        return git.exists()
    if git.is_dir():
        return (git / "objects/info/alternates").exists()
    named = Path(Tree(git.parent).text(".git").removeprefix("gitdir: "))
    is_elsewhere = named.is_absolute() or not (git.parent / named).resolve().is_relative_to(workspace)
    return is_elsewhere and (git.parent / named).is_dir()


def _copy_through_links(origin: Path, target: Path) -> None:
    for path, found in follow(origin):
        raise_if_cancelled()
        copy = target / path.relative_to(origin)
        if stat.S_ISDIR(found.st_mode):
            copy.mkdir()
            continue
        require_room(copy.parent, found.st_size)
        with path.open("rb", 0) as old, copy.open("xb", 0) as new:
            copy_content(old.fileno(), found, new.fileno())


def _size(source: TaskPath, enough: int) -> int:
    """What a copy takes of a disk. Counting stops above `enough`."""
    total = 4096
    sizes = (
        (entry.disk_bytes for entry in Tree(source.path).walk())
        if source.copied is not Copied.THROUGH_LINKS
        else (found.st_size + 4096 for _, found in follow(source.path))
    )
    for size in sizes:
        if (total := total + size) > enough:
            break
    return total
