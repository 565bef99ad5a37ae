"""Finds the tasks in a folder, and checks them all before anything starts."""

import logging
import os
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from orchestrator.batch.tasks import values
from orchestrator.batch.tasks.harbor.reader import CONFIG, OLDER_CONFIG, TaskReader
from orchestrator.batch.tasks.task import Task
from orchestrator.environment.compose.document import unset
from orchestrator.errors import InputError
from orchestrator.text import one_line, printable

MAX_DEPTH = 4
MAX_FOLDERS = 200_000
MAX_SHOWN = 1_000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskFolders:
    """`tasks` includes those that cannot run, so that a selection can leave them out. The rest is by id."""

    path: Path
    tasks: list[Task]
    faults: Mapping[str, list[str]]
    ignored: Mapping[str, list[str]]

    def check(self, chosen: Iterable[Task]) -> None:
        """Raise one error with every fault of the tasks that are to run."""
        ids = [task.id for task in chosen]
        if refused := [each for each in ids if self.faults[each]]:
            rows = [f"\n  {one_line(each)}: {one_line(fault, 1000)}" for each in refused for fault in self.faults[each]]
            more = f"\n  and {len(rows) - MAX_SHOWN:,} more faults" * (len(rows) > MAX_SHOWN)
            flags = " ".join(f"--exclude{'=' if each[0] == '-' else ' '}{shlex.quote(each)}" for each in refused)
            count = f"{len(refused):,} task{'s' * (len(refused) > 1)}"
            raise InputError(
                f"{count} in {one_line(str(self.path))} cannot run{''.join(rows[:MAX_SHOWN])}{more}",
                hint=printable(flags) if len(refused) < len(self.tasks) else "",
            )
        for stray, number in Counter(stray for each in ids for stray in self.ignored[each]).most_common(10):
            first = next(each for each in ids if stray in self.ignored[each])
            others = f" and {number - 1:,} more" * (number > 1)
            log.warning("%s%s: %s, which is ignored", one_line(first), others, stray)


def load_folder(path: Path, variables: Mapping[str, str]) -> list[Task]:
    """One task folder, or all those under `path`. Raises one InputError that lists each fault of each task."""
    found = scan_folder(path, variables)
    found.check(found.tasks)
    return found.tasks


def scan_folder(path: Path, variables: Mapping[str, str | None]) -> TaskFolders:
    """In `variables`, None stands for a provider's key, which no task is given."""
    tasks: dict[str, Task] = {}
    faults, ignored = {}, {}
    allowed = {name: value for name, value in variables.items() if value is not None}
    withheld = variables.keys() - allowed.keys()
    for folder in _task_folders(Path(os.path.abspath(path))):
        try:
            name = values.text(folder.name, values.MAX_ID)
        except ValueError:
            raise InputError(f"the name of the task {one_line(str(folder))} is not UTF-8", hint="rename it") from None
        if name in tasks:
            both = f"{one_line(str(tasks[name].folder))} and {one_line(str(folder))}"
            raise InputError(f"two tasks have the id {one_line(name)}: {both}", hint="rename one of the folders")
        reader = TaskReader(folder, allowed)
        faults[name], ignored[name] = [_explained(fault, withheld) for fault in reader.faults], reader.ignored
        tasks[name] = Task(
            name,
            reader.task.instruction if reader.task else "",
            timeout=reader.task.agent.timeout if reader.task else None,
            tags=reader.config.tags if reader.config else (),
            folder=folder.resolve(),
            variables=dict(sorted(reader.variables.used.items())),
        )
    return TaskFolders(path, list(tasks.values()), faults, ignored)


def _explained(fault: str, withheld: Collection[str]) -> str:
    for name in withheld:
        fault = fault.replace(str(unset(name)), f"needs {name}, and no provider's key enters a task's container")
    return fault


def _task_folders(top: Path) -> list[Path]:
    """In the order of their paths. A task's own folders are not searched, nor are hidden ones."""
    found, older, lacking = [], [], []
    seen: set[str] = set()
    waiting = [(top, 0)]
    while waiting:
        folder, depth = waiting.pop()
        try:
            names = set(os.listdir(folder))
        except OSError as error:
            raise InputError(f"cannot read the folder {one_line(str(folder))}: {error.strerror}") from None
        if CONFIG in names:
            found.append(folder)
        elif OLDER_CONFIG in names:
            older.append(folder)
        elif {"instruction.md", "tests"} <= names:
            # It is listed with the fault that task.toml is missing. To pass over it would shrink the run in silence.
            lacking.append(folder)
        elif depth < MAX_DEPTH and (real := os.path.realpath(folder)) not in seen:
            seen.add(real)
            inner = (folder / name for name in names if not name.startswith("."))
            waiting += [(each, depth + 1) for each in inner if os.path.isdir(each)]
        if len(seen) + len(found) + len(waiting) > MAX_FOLDERS:
            raise InputError(f"{one_line(str(top))} holds more than the limit of {MAX_FOLDERS:,} folders")
    if older and not found:
        source = os.path.commonpath(older)
        raise InputError(
            f"{one_line(str(min(older)))} is a task of Terminal-Bench 1 (task.yaml), and must be converted first",
            hint=printable(f"harbor task migrate -i {shlex.quote(source)} -o NEW-FOLDER"),
        )
    if not found + lacking:
        raise InputError(
            f"{one_line(str(top))} holds no tasks: there is no {CONFIG} in it or in the {MAX_DEPTH} levels below",
            hint="name a task file, or a folder of Harbor's tasks",
        )
    return sorted(found + lacking + older)
