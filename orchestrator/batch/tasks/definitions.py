"""The text, commands and tags of a run's tasks, as its folder keeps them. Digests alone decide what has changed."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from orchestrator.batch.tasks.task import Task
from orchestrator.files.tree import Tree
from orchestrator.files.untrusted_json import parse_json

DEFINITIONS = "wording.jsonl"


def definition(task: Task) -> dict[str, Any]:
    """Of `variables` it has only the names, since a value may be a secret."""
    later: dict[str, Any] = {name: list(getattr(task, name)) for name in ("editable", "tags", "variables")}
    later["image"] = f"the folder {task.image.name}" if isinstance(task.image, Path) else task.image
    later["folder"] = task.folder is not None
    later["attachments"] = sorted(path.name for path in task.attachments)
    later |= {"expected": task.is_scored_on_its_answer and task.expected, "server": dict(task.server)}
    first = {name: getattr(task, name) for name in ("id", "description", "setup", "check", "timeout")}
    return first | {name: value for name, value in later.items() if value}


def keep_definitions(folder: Path, tasks: Iterable[Task]) -> None:
    """Add those that the folder lacks, or has in another form."""
    kept = {row["id"]: row for row in read_definitions(folder)}
    if new := [row for row in map(definition, tasks) if kept.get(row["id"]) != row]:
        with (folder / DEFINITIONS).open("a", encoding="ascii") as file:
            # A kill may have cut the last line short.
            file.write("\n" if file.tell() else "")
            file.writelines(json.dumps(row) + "\n" for row in new)


def read_definitions(folder: Path) -> Iterator[dict[str, Any]]:
    """Oldest first, so a task's last one holds."""
    if file := Tree(folder).open(DEFINITIONS):
        with file:
            yield from (r for r in map(parse_json, file) if isinstance(r, dict) and isinstance(r.get("id"), str))
