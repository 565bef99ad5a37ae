"""Describes a run, and refuses to continue one that was measuring something else."""

import json
import platform
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from orchestrator.batch.records import Manifest, Mode
from orchestrator.batch.tasks import Task
from orchestrator.batch.tasks.batch import Batch
from orchestrator.batch.tasks.definitions import definition, read_definitions
from orchestrator.errors import InputError
from orchestrator.text import one_line, portless

_DIFFERENCES_SHOWN = 20


def describe(agent: Mapping[str, Any], options: Mapping[str, Any], batch: Batch, mode: Mode, lanes: int) -> Manifest:
    """`agent` is what it says of itself. `options` are those whose value can change a score."""
    fields = {name: value for name, value in agent.items() if name in Manifest.model_fields}
    fields["conditions"] = to_jsonable_python(options) | fields.get("conditions", {})
    fields |= {"repeat": batch.repeat, "tasks": batch.digests, "held_out": batch.held_out_digests}
    fields["versions"] = {"orchestrator": version("orchestrator"), "python": platform.python_version()}
    return Manifest(created_at=datetime.now(UTC), mode=mode, lanes=lanes, **fields)


def with_options(old: Manifest, options: Mapping[str, Any], batch: Batch, mode: Mode, lanes: int | None) -> Manifest:
    """As much of `describe` as is known before the agent is built. The rest is taken to be as in `old`."""
    known = {"conditions": old.conditions | to_jsonable_python(options), "mode": mode, "lanes": lanes or old.lanes}
    return old.model_copy(update=known | {"tasks": batch.digests, "held_out": batch.held_out_digests})


def continued(old: Manifest, new: Manifest, changed: Sequence[Task], folder: Path) -> Manifest:
    """The manifest of the run `old`, with the tasks of `new`. `changed` are the scored tasks with a new digest."""
    # An option that the release which began the run did not record is held fixed from now on.
    options = {name: value for name, value in new.conditions.items() if name.isidentifier()}
    old = old.model_copy(update={"conditions": options | old.conditions, "model": old.model or new.model})
    new = new.model_copy(update={"model": new.model or old.model})
    # An earlier release may have recorded a value that is now withheld.
    settings = {name: value for name, value in old.settings.items() if name not in new.withheld_settings}
    old = old.model_copy(update={"settings": settings, "withheld_settings": new.withheld_settings})
    lines = [*differences(old, new)]
    remedy = "--rescore for a changed check, --redo ID for a changed task, " if changed and not lines else ""
    crossed = sorted(old.tasks.keys() & new.held_out.keys() | old.held_out.keys() & new.tasks.keys())
    lines += [f"task {one_line(id, 80)}: whether it is held out" for id in crossed]
    before = {row["id"]: row for row in read_definitions(folder)} if changed else {}
    for task in changed:
        pair = (side | {"tags": None} for side in (before.get(task.id, {}), definition(task)))
        found = [*_differences(*pair)] if task.id in before else ["its digest"]
        files = (
            "its files or variables"
            if task.folder or task.image or task.attachments
            else "its workspace or check files"
        )
        lines += [f"task {one_line(task.id, 80)}: {line}" for line in found or [files]]
    if lines:
        more = [f"and {len(lines) - _DIFFERENCES_SHOWN:,} more"] if len(lines) > _DIFFERENCES_SHOWN else []
        raise InputError(
            "the run in this folder was started with other code, settings or tasks",
            details={"changed": "\n".join(lines[:_DIFFERENCES_SHOWN] + more)},
            hint=f"{remedy}undo the change, or --out with a new folder",
        )
    grown = {"tasks": old.tasks | new.tasks, "repeat": max(old.repeat, new.repeat), "lanes": old.lanes}
    return old.model_copy(update=grown | {"held_out": old.held_out | new.held_out})


def differences(old: Manifest, new: Manifest) -> Iterator[str]:
    """A line for each way in which the two do not measure the same thing."""
    return _differences(_measured(old), _measured(new))


def _measured(manifest: Manifest) -> dict[str, Any]:
    """What must stay the same. An image may be rebuilt, a key rotated, and a local model given another port."""
    return {
        "mode": manifest.mode,
        "lanes": manifest.lanes if manifest.mode is Mode.EVOLVE else None,
        **{f"snapshot {name}": manifest.snapshot.get(name) for name in ("id", "sha256") if manifest.snapshot},
        "model": manifest.model,
        "commit": manifest.commit,
        "source tree": manifest.tree,
        "dependencies": manifest.dependencies_sha256,
        **manifest.conditions,
        **{f"setting {name}": value for name, value in manifest.settings.items()},
    }


def _comparable(name: str, value: str) -> str:
    """`--set` gives as text what a file may give as a number. In an option, another port is another model."""
    return (portless(value) if name.startswith("setting ") else value).strip('"')


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for name in {**old, **new}:
        before, now = (json.dumps(side[name], sort_keys=True) if name in side else "unset" for side in (old, new))
        if _comparable(name, before) != _comparable(name, now):
            # A long text is shown from a little before its first difference.
            same = sum(1 for _ in takewhile(bool, map(eq, before, now)))
            shown = (one_line("…" + text[same - 40 :] if same > 80 else text, 160) for text in (before, now))
            yield f"{one_line(name)}: {' -> '.join(shown)}"
