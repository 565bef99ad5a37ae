"""Digests that tell whether a task is still the one that a run scored."""

import hashlib
import json
import os
import stat
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from orchestrator.batch.tasks.paths import Copied, TaskPath, paths_of
from orchestrator.batch.tasks.task import Task
from orchestrator.errors import InputError, SandboxError
from orchestrator.files.digest import digest
from orchestrator.files.tree import MAX_BYTES, Entry, over_limit
from orchestrator.text import one_line

# Merely looking at a folder, with `git status` or by importing from it, rewrites these.
_VOLATILE = frozenset({".git", "__pycache__", ".DS_Store"})


class Content(NamedTuple):
    """`followed` is empty unless a check would get something else than the folder as it lies there."""

    plain: str
    followed: str = ""


class Contents:
    """What each source held when it was first asked for. The paths in `hidden` count only as check files."""

    def __init__(self, hidden: Collection[Path] = ()) -> None:
        self.hidden = frozenset(map(os.fspath, hidden))
        self._known: dict[TaskPath, Content] = {}

    def of(self, source: TaskPath) -> Content:
        if source not in self._known:
            self._known[source] = self._read(source)
        return self._known[source]

    def is_copy(self, source: TaskPath, copy: Path) -> bool:
        """Whether `copy` holds what the digests name."""
        plain, followed = self.of(source)
        return _followed_digest(copy) == followed if followed else self._read(source._replace(path=copy)).plain == plain

    def digests(self, tasks: Iterable[Task]) -> dict[str, str]:
        return {task.id: self._digest(task) for task in tasks}

    def _digest(self, task: Task) -> str:
        checks = [(task.place_of(each.path), self.of(each)) for each in paths_of(task, "check_files")]
        parts: list[object] = [
            task.description,
            task.setup,
            task.check,
            task.timeout and float(task.timeout),
            task.workspace and self.of(TaskPath(task.workspace, Copied.WITH_HISTORY)).plain,
            [(place, content.plain) for place, content in checks],
            *sorted(set(task.editable)),
        ]
        # Only where they are used, so that other tasks keep the digests that run folders have for them.
        later = {name: [self.of(each) for each in paths_of(task, name)] for name in ("image", "folder")}
        named = {"image name": isinstance(task.image, str) and task.image, "variables": sorted(task.variables.items())}
        attached = sorted((each.path.name, self.of(each)) for each in paths_of(task, "attachments"))
        asked: dict[str, object] = {"attachments": attached, "expected": task.is_scored_on_its_answer and task.expected}
        asked["server"] = bool(task.server) and json.dumps(dict(task.server), sort_keys=True)
        if used := {name: value for name, value in (later | named | asked).items() if value}:
            parts.append(used)
        followed = [content.followed for _, content in checks]
        return _sha256(parts) + (f"+{_sha256(followed)}" if any(followed) else "")

    def _read(self, source: TaskPath) -> Content:
        root, is_plain, is_followed = source.path, True, source.copied is Copied.THROUGH_LINKS

        def skip(entry: Entry) -> bool:
            nonlocal is_plain
            if _is_volatile(entry, source.copied) or (not is_followed and f"{root}/{entry.path}" in self.hidden):
                return True
            is_plain &= entry.is_file or entry.is_folder
            return False

        with _reading(root):
            plain = digest(root, skip)
        return Content(plain, _followed_digest(root) if is_followed and not is_plain else "")


def _is_volatile(entry: Entry, copied: Copied) -> bool:
    """A repository further down in an image's files may be what the task is about, so its history counts."""
    if copied is Copied.AS_IT_IS and entry.path != ".git" and ".git" in entry.path.split("/")[-2:]:
        return entry.name == "index"
    return entry.name in _VOLATILE


def task_digests(tasks: Iterable[Task], ignore: Collection[Path] = ()) -> dict[str, str]:
    """Each task's digest by id, over all that can change its outcome. Tags and where files lie do not count.

    The paths in `ignore` are left out of workspaces, but not out of check files.
    """
    return Contents(ignore).digests(tasks)


def same_task(one: str, other: str) -> bool:
    """Whether two digests agree. One of 0.1.0 lacks the part after the `+`, which covers the targets of links."""
    return one == other or one == other.partition("+")[0] or other == one.partition("+")[0]


def follow(root: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """The files and folders at and under a check file, through its links. A folder comes before its content."""
    entries = size = 0

    def visit(path: Path, above: tuple[tuple[int, int], ...]) -> Iterator[tuple[Path, os.stat_result]]:
        nonlocal entries, size
        found = path.stat()
        entries, size = entries + 1, size + found.st_size
        if excess := over_limit(len(above), entries, size, MAX_BYTES):
            raise InputError(f"with what its links lead to, {one_line(str(root))} is over the limit of {excess}")
        if (identity := (found.st_dev, found.st_ino)) in above:
            raise InputError(f"the links at {one_line(str(path))} lead in a circle")
        if stat.S_ISREG(found.st_mode):
            yield path, found
        elif stat.S_ISDIR(found.st_mode):
            yield path, found
            for child in sorted(path.iterdir()):
                if child.name not in _VOLATILE and child.exists():
                    yield from visit(child, (*above, identity))

    return visit(root, ())


def _followed_digest(root: Path) -> str:
    with _reading(root):
        return _sha256([(str(p.relative_to(root)), stat.S_ISREG(s.st_mode) and digest(p)) for p, s in follow(root)])


def _sha256(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


@contextmanager
def _reading(root: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SandboxError) as error:
        raise InputError(f"cannot read {root}: {getattr(error, 'strerror', error)}") from error
