"""Removes sandboxes: one that is being stopped, or all that their controllers left behind."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TypeVar

from orchestrator.engine.connection import Engine, connect
from orchestrator.engine.containers import Container, Listed, list_containers, list_volumes, remove_volume
from orchestrator.engine.folder import HOME_LABEL, NAME_LABEL, Folder, sandboxes_folder
from orchestrator.errors import OrchestratorError
from orchestrator.files.disk import clear_setuid
from orchestrator.files.tree import remove_tree
from orchestrator.options import State
from orchestrator.sandbox import data_root
from orchestrator.sandbox.launch import CALLS
from orchestrator.sandbox.record import Record
from orchestrator.workspace.copy import Workspace

log = logging.getLogger(__name__)
T = TypeVar("T")
# A controller with another home cannot be asked whether it still wants to read a stopped container's log.
_FOREIGN_SECONDS = 600
# How long a sandbox whose controller has just died may take to save its edits.
_ORPHAN_SECONDS = 3


def side_by_side(action: Callable[[T], object], items: Iterable[T]) -> None:
    """Do `action` to every item at once, and only then raise the first error."""
    with ThreadPoolExecutor(8) as threads:
        futures = [threads.submit(action, item) for item in items]
    for future in futures:
        future.result()


def remove_folder(folder: Folder, state: State) -> bool:
    """Remove the folder of a sandbox that has ended, unless it holds a task's changes that cannot be kept elsewhere."""
    try:
        for workspace in Workspace.all_in(folder.path):
            # On a full disk, these make the little room that it takes to keep a copy by moving it.
            for name in "data", "control", CALLS:
                remove_tree(folder.path / name)
            workspace.keep_changes(state.home)
    except (OrchestratorError, OSError) as error:
        log.warning("a task's changes stay in %s until `orchestrator gc` can keep them: %s", folder.path, error)
        return False
    folder.remove()
    return True


@dataclass
class _Resources:
    containers: list[Listed] = field(default_factory=list)
    volumes: list[Listed] = field(default_factory=list)

    @property
    def running(self) -> int:
        return sum(found.status in ("running", "paused") for found in self.containers)

    def remove(self, engine: Engine) -> None:
        for found in self.containers:
            container = Container(engine, found.name)
            if found.status == "running":
                container.terminate()
                container.wait(_ORPHAN_SECONDS)
            container.remove()
        for volume in self.volumes:
            remove_volume(engine, volume.name)


def _resources(engine: Engine, label: str) -> dict[Path, _Resources]:
    """What the engine has of each sandbox, by the sandbox's folder."""
    found: dict[Path, _Resources] = defaultdict(_Resources)

    def of(item: Listed) -> _Resources:
        return found[Path(item.labels[HOME_LABEL], item.labels[NAME_LABEL])]

    for item in list_containers(engine, label):
        # The label is empty on a container that a user has made from one of our images.
        if item.labels[NAME_LABEL]:
            of(item).containers.append(item)
    for item in list_volumes(engine, label):
        of(item).volumes.append(item)
    return found


def _lives_on(record: Record | None, resources: _Resources) -> bool:
    """Whether a sandbox that `up` has started is whole. One that was left paused cannot keep its own time to live."""
    if not (record and record.expires):
        return False
    overdue = time.time() > record.expires and any(found.status == "paused" for found in resources.containers)
    return resources.running == len(record.roles) and not overdue


def _collect_own(engine: Engine, path: Path, state: State) -> bool:
    if not (folder := Folder.take(path)):
        return False
    try:
        # Listed only now: until the lock was free, the controller could still make more.
        resources = _resources(engine, f"{NAME_LABEL}={folder.name}")[path]
        record = Record.load(path)
        if _lives_on(record, resources):
            return False
        resources.remove(engine)
        # A successor on the same data root will do this when it ends.
        if record and record.data_root.parent != path and not data_root.users(record.data_root):
            clear_setuid(record.data_root)
            data_root.put_back(record)
        return remove_folder(folder, state)
    finally:
        folder.release()


def _is_abandoned(engine: Engine, resources: _Resources, seconds: float) -> bool:
    if resources.running:
        return False
    states = [Container(engine, found.name).state() for found in resources.containers]
    changes = [found.created for found in (*resources.containers, *resources.volumes)]
    changes += [datetime.fromisoformat(state.finished).timestamp() for state in states if state.status == "exited"]
    return not any(state.running for state in states) and max(changes) <= time.time() - seconds


def collect_garbage(state: State) -> list[str]:
    """Remove the containers, volumes and folders of sandboxes that have ended and have no controller. Returns names."""
    engine = connect()
    home = sandboxes_folder(state.home)
    on_engine = _resources(engine, NAME_LABEL)
    own = set(home.iterdir())
    removed = []

    def collect(path: Path) -> None:
        if path in own:
            if not _lives_on(Record.load(path), on_engine[path]) and _collect_own(engine, path, state):
                removed.append(path.name)
        elif _is_abandoned(engine, on_engine[path], 0 if path.parent == home else _FOREIGN_SECONDS):
            on_engine[path].remove(engine)
            removed.append(path.name)

    side_by_side(collect, own | on_engine.keys())
    return sorted(removed)
