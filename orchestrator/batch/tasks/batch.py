"""The tasks that one run takes: read, checked and chosen. That needs no engine and writes nothing."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from orchestrator.agent import ANY_FIELDS, ServerFields
from orchestrator.batch.options import Selection
from orchestrator.batch.tasks import hiding, shell, values
from orchestrator.batch.tasks.digest import Contents
from orchestrator.batch.tasks.harbor import scan_folder
from orchestrator.batch.tasks.loader import load_tasks
from orchestrator.batch.tasks.selection import select
from orchestrator.batch.tasks.task import Task
from orchestrator.errors import InputError
from orchestrator.text import one_line

Tasks = str | os.PathLike[str] | Sequence[Task]
MAX_SCORES = 2_000_000


@dataclass(frozen=True)
class Batch:
    """With each task's digest and what its workspace must hide, by id."""

    tasks: Sequence[Task]
    repeat: int
    digests: dict[str, str]
    hidden: dict[str, tuple[str, ...]]
    held_out: Sequence[Task]
    held_out_digests: dict[str, str]
    contents: Contents
    # The ids that the filters did not take.
    left_out: Collection[str] = ()


def gather(
    tasks: Tasks,
    selection: Selection,
    places: hiding.Places,
    scored: Collection[str] = (),
    server: ServerFields = ANY_FIELDS,
    variables: Mapping[str, str | None] = {},
    adapt: Callable[[list[Task]], list[Task]] = list,
) -> Batch:
    """`variables` is for Harbor's task folders; a provider's key has None there. `adapt` fits tasks to their agent."""

    def read(source: Tasks, choose: Callable[[list[Task]], list[Task]]) -> tuple[list[Task], list[Task]]:
        """All its tasks, and those that are chosen. One of Harbor's that cannot run is a fault only if it is."""
        folders = None
        if not isinstance(source, str | os.PathLike):
            found = _checked(source, scored, server)
        elif os.path.isdir(source):
            found = (folders := scan_folder(Path(source), variables)).tasks
        else:
            found = load_tasks(source, scored=scored, fields=selection.field, server=server)
        taken = choose(found)
        if folders:
            folders.check(taken)
        return found, adapt(_with_defaults(taken, selection, server))

    file = Path(tasks) if isinstance(tasks, str | os.PathLike) else None
    choose = partial(select, ids=selection.id, tags=selection.tag, limit=selection.limit, exclude=selection.exclude)
    every, chosen = read(tasks, choose)
    repeat = selection.repeat
    if len(chosen) * repeat > MAX_SCORES:
        raise InputError(f"{len(chosen):,} tasks, {repeat:,} times each, is over the limit of {MAX_SCORES:,}")
    held_out = read(selection.held_out, list)[1] if selection.held_out else []
    if both := {task.id for task in held_out} & {task.id for task in every}:
        raise InputError(f"{one_line(min(both))} is the id of both a task and a held-out task", hint="rename one")
    used = [*chosen, *held_out]
    hiding.refuse_overlaps(used, places)
    has_checks = any(task.is_checked for task in every)
    checks = hiding.private_paths([*every, *held_out], file if has_checks else None, selection.held_out)
    hiding.refuse_checks_in_clone(checks, places)
    private = checks | hiding.private_paths((), file, *places.private)
    hiding.refuse_private_attachments(used, private, places)
    hidden = hiding.hidden_in_workspaces(used, private)
    contents = Contents(private)
    digests = contents.digests(chosen)
    left_out = {task.id for task in every} - digests.keys()
    return Batch(chosen, repeat, digests, hidden, held_out, contents.digests(held_out), contents, left_out)


def _with_defaults(tasks: list[Task], selection: Selection, server: ServerFields) -> list[Task]:
    flag = "--image"
    try:
        if selection.image is not None:
            image = values.image(Path.cwd(), selection.image)
            tasks = [task if task.image or task.folder else replace(task, image=image) for task in tasks]
        flag = "--server"
        if bare := [name for name, value in selection.server.items() if value is None]:
            raise ValueError(f"takes NAME=VALUE, and {one_line(bare[0])} has no value")
        if default := values.server(selection.server.items(), server):
            tasks = [replace(task, server={**default, **task.server}) for task in tasks]
    except ValueError as error:
        raise InputError(f"{flag} {error}") from None
    return tasks


def _checked(tasks: Sequence[Task], scored: Collection[str], server: ServerFields) -> list[Task]:
    """Give tasks that were made in Python what a task file guarantees: distinct ids, real paths, sound commands."""
    found: dict[str, Task] = {}
    for task in tasks:
        if task.id in found:
            raise InputError(f"two tasks have the id {one_line(task.id)}")
        for path in filter(None, (task.workspace, task.folder, *task.check_files, *task.attachments)):
            if not os.path.exists(path):
                raise InputError(f"task {one_line(task.id)}: {path} does not exist")
        files, attached = (
            tuple(Path(path).parent.resolve() / Path(path).name for path in paths)
            for paths in (task.check_files, task.attachments)
        )
        workspace, folder = (path and Path(path).resolve() for path in (task.workspace, task.folder))
        try:
            editable = values.patterns(task.editable if isinstance(task.editable, str) else list(task.editable))
            if "\0" in task.setup + task.check + task.solution:
                raise ValueError("a command holds a NUL")
            image = task.image and values.image(Path.cwd(), os.fspath(task.image))
            if isinstance(task.image, Path) and not isinstance(image, Path):
                raise ValueError(f"{task.image} does not exist")
            values.attachments(attached, workspace)
            expected = "" if task.expected == "" else values.expected(str(task.expected))
            fields = values.server(task.server.items(), server)
        except ValueError as error:
            raise InputError(f"task {one_line(task.id)}: {error}") from None
        task = replace(task, attachments=attached, expected=expected, server=fields)
        found[task.id] = replace(
            task, workspace=workspace, check_files=files, editable=editable, image=image, folder=folder
        )
    if not found:
        raise InputError("there are no tasks")
    shell.refuse_faults([task for task in found.values() if task.id not in scored], shell.host_bash())
    return list(found.values())
