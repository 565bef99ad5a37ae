"""The private folder that each sandbox has on the host. Its lock shows that a controller still holds the sandbox."""

import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

from orchestrator.engine.connection import connect
from orchestrator.engine.containers import Container
from orchestrator.files.locks import LockedFolder, private_folder

# Labels of containers and volumes.
NAME_LABEL = "orchestrator.sandbox"
HOME_LABEL = "orchestrator.home"
DATA_LABEL = "orchestrator.data-root"

_MOODS = "bold brisk calm deft eager fair glad keen kind mild neat proud quick shy warm wise"
_ANIMALS = "bison crane finch gecko heron ibis koala lemur lynx moose newt otter quail raven stoat wren"


def sandboxes_folder(home: Path) -> Path:
    """Each engine has its own, so that cleaning up after one never touches the sandboxes of another."""
    engine = connect()
    # Controllers in two containers may have different homes under one path, and the path is what labels a sandbox.
    place = f"{engine.endpoint} {engine.on_host(home.resolve())}" if engine.own_container else engine.endpoint
    return private_folder(home, "sandboxes", hashlib.sha256(os.fsencode(place)).hexdigest()[:8])


class Folder(LockedFolder):
    """Its name and place label the containers and volumes that belong to it."""

    @classmethod
    def new(cls, home: Path) -> Self:
        mood, animal = secrets.choice(_MOODS.split()), secrets.choice(_ANIMALS.split())
        return cls.create(sandboxes_folder(home), f"{mood}-{animal}-")

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def labels(self) -> dict[str, str]:
        return {NAME_LABEL: self.name, HOME_LABEL: str(self.path.parent)}

    def resource(self, role: str) -> str:
        """The engine's name for one of this sandbox's containers or volumes."""
        return f"orchestrator-{self.name}-{role}"


@contextmanager
def temporary_container(home: Path, role: str) -> Iterator[tuple[Folder, Container]]:
    """A container for the caller to create, and its folder. Both are removed after the block, or by `gc`."""
    with ExitStack() as stack:
        folder = Folder.new(home)
        stack.callback(folder.remove)
        container = Container(connect(), folder.resource(role))
        stack.callback(container.remove)
        yield folder, container
