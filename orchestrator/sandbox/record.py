"""What another process needs to reach a running sandbox. It holds the token, and lies in the private folder."""

from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from orchestrator.engine.connection import connect
from orchestrator.engine.containers import list_containers
from orchestrator.engine.folder import HOME_LABEL, Folder, sandboxes_folder
from orchestrator.files.tree import Tree
from orchestrator.image.build import Image
from orchestrator.options import Limits, State

_FILE = "record.json"


class Record(BaseModel, frozen=True):
    format: int = 1
    image: Image
    data_root: Path
    # Where its content is while the sandbox has it mounted, if that is elsewhere.
    mounted: Path | None = None
    off_limits: dict[str, Path]
    masks: tuple[str, ...]
    limits: Limits = Field(validation_alias=AliasChoices("limits", "allowance"))  # the latter in 0.1.0
    roles: tuple[str, ...]
    volumes: tuple[str, ...]
    token: str = Field(repr=False)
    port: int = 0
    ready: bool = False
    started: float
    # When its time to live ends, if it outlives its controller.
    expires: float | None = None
    notes: dict[str, Any] = {}

    @property
    def data_folder(self) -> Path:
        """Where the data root's content is now. A later sandbox may have put a link where this one had it."""
        is_there = self.mounted and self.mounted.is_dir() and self.mounted.resolve() == self.mounted
        return self.mounted if self.mounted and is_there else self.data_root

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"

    @property
    def base_url(self) -> str:
        return f"http://{self.address}/{self.token}"

    def save(self, folder: Path) -> None:
        Tree(folder).write(_FILE, self.model_dump_json().encode(), 0o600)

    @classmethod
    def load(cls, folder: Path) -> "Record | None":
        try:
            return cls.model_validate_json((folder / _FILE).read_bytes())
        except (OSError, ValidationError):
            return None


def records(state: State) -> list[tuple[Path, Record]]:
    """Those of this user's sandboxes on the engine, oldest first, each with its private folder."""
    paths = sandboxes_folder(state.home).iterdir()
    return sorted(((path, record) for path in paths if (record := Record.load(path))), key=lambda item: item[1].started)


def statuses(state: State) -> list[tuple[Folder, Record, str]]:
    """`records`, each with `starting`, `running` or `stopped`."""
    found = list_containers(connect(), f"{HOME_LABEL}={sandboxes_folder(state.home)}")
    running = {container.name for container in found if container.status in ("running", "paused")}

    def status(folder: Folder, record: Record) -> str:
        alive = [folder.resource(role) in running for role in record.roles]
        if record.ready:
            return "running" if all(alive) else "stopped"
        return "starting" if any(alive) else "stopped"

    return [(Folder(path), record, status(Folder(path), record)) for path, record in records(state)]
