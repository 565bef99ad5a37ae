"""The record of the images that we built or pulled for tasks. Only those in it are ever removed."""

import fcntl
import hashlib
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from orchestrator.engine import images
from orchestrator.engine.connection import Engine
from orchestrator.files import descriptors
from orchestrator.files.disk import disk_errors
from orchestrator.files.durable import replace
from orchestrator.files.locks import locked, private_folder
from orchestrator.waiting import poll

TAG_PREFIX = "orchestrator-task:"
# `unnamed`: an earlier stage of a build, or the steps of one that failed.
Origin = Literal["built", "pulled", "unnamed"]


class FetchedImage(BaseModel, frozen=True):
    """`size` leaves out the image that it was built on. `used` is when a task last needed it."""

    name: str
    id: str
    origin: Origin
    size: int
    created: float
    used: float = Field(0, exclude=True)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def _key(name: str) -> str:
    """The same for each way to spell an image's name."""
    name = name.removeprefix("docker.io/").removeprefix("library/")
    return _digest(name if ":" in name.rpartition("/")[2] else f"{name}:latest")


def _lock_path(name: str, purpose: str) -> Path:
    """Not under the home: controllers with homes of their own still share the engine's images."""
    return Path(tempfile.gettempdir(), f"orchestrator-image-{_key(name)}.{os.getuid()}.{purpose}")


def fetching(name: str) -> AbstractContextManager[None]:
    return locked(_lock_path(name, "lock"))


@contextmanager
def _flock(name: str, kind: int, timeout: float) -> Iterator[bool]:
    with disk_errors("lock an image"):
        descriptor = os.open(_lock_path(name, "use"), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    descriptors.keep_from_children(descriptor)

    def take() -> bool | None:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
            return True
        return None

    try:
        yield bool(poll(take, timeout))
    finally:
        descriptors.close(descriptor)


class ImageStore:
    def __init__(self, engine: Engine, home: Path) -> None:
        self.engine = engine
        self._home, self._parts = home, ("images", _digest(engine.endpoint))
        self._folder = home.joinpath(*self._parts)

    def _path(self, name: str) -> Path:
        return self._folder / f"{_key(name)}.json"

    def has(self, name: str) -> bool:
        return self._path(name).exists()

    def add(self, name: str, image_id: str, origin: Origin, base: str = "") -> None:
        private_folder(self._home, *self._parts)
        size = images.size_above(self.engine, image_id, base)
        record = FetchedImage(name=name, id=image_id, origin=origin, size=size, created=time.time())
        with disk_errors(f"write to {self._folder}"):
            replace(self._path(name), record.model_dump_json().encode())

    @contextmanager
    def using(self, name: str) -> Iterator[None]:
        """No process evicts the image meanwhile. The end of the block counts as its last use."""
        with _flock(name, fcntl.LOCK_SH, math.inf):
            try:
                yield
            finally:
                with suppress(OSError):
                    os.utime(self._path(name), ns=(time.time_ns(),) * 2)

    def records(self) -> list[FetchedImage]:
        """The least recently used comes first."""
        found = []
        for path in self._folder.glob("*.json"):
            with suppress(FileNotFoundError, ValidationError):
                record = FetchedImage.model_validate_json(path.read_bytes())
                found.append(record.model_copy(update={"used": path.stat().st_mtime}))
        return sorted(found, key=lambda record: record.used)

    def _is_there(self, record: FetchedImage) -> bool:
        """A name that now means another image is the user's, and so is an unnamed image that has got a name."""
        if record.origin == "unnamed":
            return images.names_of(self.engine, record.id) == []
        return images.find(self.engine, record.name) == record.id

    def present(self) -> list[FetchedImage]:
        return list(filter(self._is_there, self.records()))

    def _remove(self, record: FetchedImage) -> bool:
        """Unless it is held, or a container uses it."""
        with _flock(record.name, fcntl.LOCK_EX, 0) as is_free:
            if not is_free or (self._is_there(record) and not images.remove(self.engine, record.name)):
                return False
            self._path(record.name).unlink(missing_ok=True)
            return True

    def prune(self, older_than: float = 0) -> list[str]:
        """Remove those that no task has needed for so many seconds."""
        old = [record for record in self.present() if record.used <= time.time() - older_than]
        return [record.name for record in old if self._remove(record)]

    def evict(self, budget: int, note: Callable[[str], None]) -> int:
        """Remove the least recently used until the rest fit, or are all in use. Returns the room that is left."""
        records = self.records()
        if (room := budget - sum(record.size for record in records)) >= 0:
            return room
        present = {record.name for record in records if self._is_there(record)}
        for record in sorted(records, key=lambda record: record.name in present):
            if (room < 0 or record.name not in present) and self._remove(record):
                room += record.size
                if record.name in present:
                    note(f"removed the image {record.name}, to stay within --image-budget")
        return room
