"""One step of an image: a script of `images/build`, run in a container whose files are then saved.

No builder is involved. The script's inputs arrive on standard input and live in memory, so index credentials are in no
layer, history or configuration, and every engine can do it.
"""

import hashlib
import io
import json
import os
import re
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from orchestrator.engine import images
from orchestrator.engine.connection import connect
from orchestrator.engine.containers import Container
from orchestrator.engine.folder import HOME_LABEL, NAME_LABEL, temporary_container
from orchestrator.engine.lifeline import Lifeline
from orchestrator.engine.spec import ContainerSpec, DiskVolume
from orchestrator.errors import BuildError, EngineError
from orchestrator.files import archive
from orchestrator.files.locks import locked
from orchestrator.files.tree import Tree
from orchestrator.image.assets import ASSETS
from orchestrator.image.package_index import host_settings
from orchestrator.options import State
from orchestrator.text import one_line, printable

KIND_LABEL = "orchestrator.image"
_INPUTS = "/run/build"
DEADLINE_SECONDS = 2 * 3600.0
_SECONDS_BETWEEN_NOTES = 5
# Unpack the inputs, end when the controller does, and run the script. Were that the last command, it could become
# process 1, outlive the kill, and pass over the steps that it has ended.
_RUN = (
    'head -c "$0" | tar -x || exit; exec 3<&0; (cat <&3 >/dev/null; kill -KILL -1) & '
    '. ./host.env; sh -eu "$@" </dev/null 2>&1; exit $?'
)
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+@")


def _scripts() -> dict[str, bytes]:
    """The files that go into images."""
    paths = [*sorted((ASSETS / "build").glob("*.sh")), ASSETS / "runtime/startup.py"]
    return {path.name: path.read_bytes() for path in paths}


def content_tag(kind: str, *inputs: object) -> str:
    return f"orchestrator-{kind}:{hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:20]}"


def _tar(files: Mapping[str, bytes]) -> bytes:
    """Made in memory, since the files may hold an index's password."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@dataclass(frozen=True)
class Layer:
    """The script `kind.sh`, run on the image `parent` with `files` beside it."""

    kind: str
    parent: "Layer | str"
    arguments: Sequence[str] = ()
    files: Mapping[str, bytes] = field(default_factory=dict)
    # Fills a folder that becomes part of /opt/source.
    lay_out: Callable[[Path], None] | None = None
    # The layer that this one reproduces, such as by adding only a difference to another parent. The two share a tag.
    same_as: "Layer | None" = None

    @cached_property
    def _inputs(self) -> dict[str, bytes]:
        script = f"{self.kind}.sh"
        everything = _scripts()
        used = {
            name: text for name, text in everything.items() if name == script or name.encode() in everything[script]
        }
        return {**used, **self.files}

    @cached_property
    def tag(self) -> str:
        if self.same_as:
            return self.same_as.tag
        parent = images.content_digest(connect(), self.parent) if isinstance(self.parent, str) else self.parent.tag
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in self._inputs.items()}
        return content_tag(self.kind, parent, list(self.arguments), digests)

    @property
    def ancestry(self) -> list["Layer"]:
        """The layers under this one, from the lowest up, and then itself."""
        return [self] if isinstance(self.parent, str) else [*self.parent.ancestry, self]

    def ensure(self, state: State) -> str:
        """The image's id. It is built if need be, once however many threads and processes ask."""
        if found := self.find():
            return found
        parent = self.parent if isinstance(self.parent, str) else self.parent.ensure(state)
        with self._locked():
            return self.find() or self._build(state, parent)

    def _locked(self) -> AbstractContextManager[object]:
        # Not under `state.home`: controllers with homes of their own still share the engine's images.
        return locked(Path(tempfile.gettempdir(), f"{self.tag.replace(':', '-')}.{os.getuid()}.lock"))

    def find(self) -> str | None:
        return images.find(connect(), self.tag)

    @property
    def _activity(self) -> str:
        return f"building {self.tag}"

    def _make_volumes(self) -> list[DiskVolume]:
        return []

    @property
    def _labels(self) -> dict[str, str]:
        # An image inherits its container's labels, and hands them on to every container made from it.
        is_difference = self.same_as and self.same_as.parent != self.parent
        return {KIND_LABEL: f"{self.kind}-difference" if is_difference else self.kind, NAME_LABEL: "", HOME_LABEL: ""}

    def _save(self, container: Container) -> str:
        return images.commit(container, self.tag, self._labels)

    def _build(self, state: State, parent: str) -> str:
        with self._finished(state, parent) as container:
            return self._save(container)

    @contextmanager
    def _finished(self, state: State, parent: str) -> Iterator[Container]:
        """A container of `parent` in which the script has ended well."""
        state.note(self._activity)
        inputs = _tar({**self._inputs, **host_settings(_INPUTS)})
        with temporary_container(state.home, "build") as (folder, container), ExitStack() as stack:
            command = ["sh", "-c", _RUN, str(len(inputs)), f"{self.kind}.sh", *self.arguments]
            plan = ContainerSpec(parent, command, folder.labels, None, "host", _INPUTS, scratch=[_INPUTS])
            plan = replace(plan, disk_volumes=self._make_volumes())
            source = stack.enter_context(tempfile.TemporaryFile(dir=folder.path))
            if self.lay_out:
                self.lay_out(folder.path / "opt/source")
                archive.write(source, Tree(folder.path).walk(), public=True)

            def prepare(container: Container) -> Lifeline:
                container.create(plan)
                if self.lay_out:
                    source.seek(0)
                    container.upload(source)
                return container.attach()

            lifeline = container.bring_up(prepare)
            stack.callback(lifeline.close)
            container.start()
            lifeline.send(inputs)
            self._watch(container, state)
            yield container

    def _watch(self, container: Container, state: State) -> None:
        """Return only if the script has ended well. The log is for show: its stream can be cut at any time."""
        threading.Thread(target=_show_progress, args=[container, state], daemon=True).start()
        in_time = container.wait(DEADLINE_SECONDS)
        ended = container.state()
        if in_time and ended.status in ("exited", "stopped") and ended.exit_code == 0:
            return
        how = (
            f"failed (exit {ended.exit_code})"
            if ended.exit_code
            else f"was cut short (its container is {ended.status})"
        )
        if not in_time:
            how = f"did not end within {DEADLINE_SECONDS:g} s"
        details = {"last output": printable(_shown(container.logs(15)))}
        raise BuildError(f"the {self.kind} step of the image {how}", details=details)


def _shown(output: bytes) -> str:
    return _CREDENTIALS.sub("", output.decode(errors="replace")).rstrip()


def _show_progress(container: Container, state: State) -> None:
    noted = time.monotonic()
    with suppress(EngineError):
        for chunk in () if state.quiet else container.follow():
            if time.monotonic() > noted + _SECONDS_BETWEEN_NOTES:
                noted = time.monotonic()
                state.note(f"  {one_line(_shown(chunk), 100)}")
