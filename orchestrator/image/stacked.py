"""Steps of an image that write only to folders of their own.

On fuse-overlayfs, writing files is slow, and saving a container compares every file of its image. There these folders
are volumes, whose content is then put on the image below as a layer.
"""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from tempfile import TemporaryFile

from orchestrator.engine import stacking
from orchestrator.engine.connection import connect
from orchestrator.engine.spec import DiskVolume
from orchestrator.files.disk import disk_errors
from orchestrator.files.locks import private_folder
from orchestrator.image.layer import Layer
from orchestrator.options import State
from orchestrator.waiting import cancel_on, poll


@dataclass(frozen=True)
class StackedLayer(Layer):
    """No step below it has `folders`. Its script needs only the base, so it runs while those steps do."""

    folders: Sequence[str] = ()

    @property
    def _stacks(self) -> bool:
        return bool(self.folders) and connect().host.saves_slowly

    def ensure(self, state: State) -> str:
        if not (self._stacks and isinstance(parent := self.parent, Layer)):
            return super().ensure(state)
        if found := self.find():
            return found
        base = replace(self.ancestry[0], arguments=()).ensure(state)
        with self._locked():
            return self.find() or self._stack(state, base, lambda: parent.ensure(state))

    def _make_volumes(self) -> list[DiskVolume]:
        return [DiskVolume("", folder, writable=True) for folder in self.folders] if self._stacks else []

    def _stack(self, state: State, base: str, ensure_parent: Callable[[], str]) -> str:
        scratch, given_up = private_folder(state.home, "scratch"), threading.Event()

        def write() -> str:
            with cancel_on(given_up), self._finished(state, base) as container:
                return stacking.write_layer(container, self.folders, layer)

        with disk_errors("build an image"), TemporaryFile(dir=scratch) as layer, ThreadPoolExecutor(1) as thread:
            written = thread.submit(write)
            try:
                parent = ensure_parent()
                poll(lambda: written.done() or None, math.inf, shortest=0.01)
            finally:
                given_up.set()
            return stacking.stack(connect(), parent, layer, written.result(), self.tag, self._labels)
