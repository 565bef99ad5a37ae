"""What every sandboxed server offers its caller, and `Sandbox`, which runs any HTTP server."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from orchestrator.errors import SandboxError
from orchestrator.files.tree import Tree
from orchestrator.options import SandboxOptions
from orchestrator.sandbox.commands import Completed
from orchestrator.sandbox.handle import Handle
from orchestrator.sandbox.http import Reply
from orchestrator.sandbox.spec import Spec
from orchestrator.sandbox.start import OwnedHandle
from orchestrator.snapshots.save import SnapshotSource, save
from orchestrator.snapshots.snapshot import Snapshot
from orchestrator.workspace.copy import Workspace


class Server(ABC):
    """Provide the lifecycle, commands and requests that every sandboxed server has.

    Start a server with `start` or a `with` block. It can be started again after `stop`.
    """

    options: SandboxOptions
    _handle: Handle | None = None
    _surroundings_at_start: object = None

    @abstractmethod
    def _launch(self, ready_timeout: float, ahead: bool) -> None:
        """Start a sandbox through `_start_sandbox`."""

    @abstractmethod
    def _contents(self) -> object:
        """The code and settings that a running server was given, or that another would be given now."""

    def fingerprint(self) -> object:
        """Return a value that is equal for two servers with the same code, settings and options.

        Use it only for comparison, and do not log it: it may contain keys.
        """
        return self._contents(), self._surroundings_at_start if self.is_running else self._surroundings()

    def _surroundings(self) -> object:
        proxies = {name: os.environ[name] for name in os.environ if name.lower().endswith("_proxy")}
        authorities = self.options.network.ca_file
        return self.options, proxies, authorities and authorities.is_file() and authorities.read_bytes()

    @property
    def is_running(self) -> bool:
        """Whether the server has been started and not stopped. `check` asks the engine whether it is alive."""
        return bool(self._handle and not self._handle.stopped)

    def _start_sandbox(self, spec: Spec, ready_timeout: float) -> None:
        self._handle = handle = OwnedHandle(spec, self.options)
        handle.start(ready_timeout)

    def start(self, ready_timeout: float = 180, *, ahead: bool = False) -> Self:
        """Build missing images, start the server and wait until it is ready. A failed start leaves no container.

        Args:
            ready_timeout: Maximum wait for readiness, in seconds.
            ahead: Set this if no caller is waiting yet. The start may take longer, so that the first task is faster.

        Returns:
            This server.

        Raises:
            InputError: The clone, the settings or the data root is invalid.
            EngineError: The container engine is unreachable.
            BuildError: An image could not be built.
            SandboxDied: The sandbox exited before it was ready.
            NotReady: The server was not ready within `ready_timeout`.
            SandboxError: The server is already running.
        """
        if self.is_running:
            raise SandboxError(f"sandbox {self.name} is already running")
        self._surroundings_at_start = self._surroundings()
        self._launch(ready_timeout, ahead)
        return self

    def stop(self) -> list[str]:
        """Kill every process and remove the containers. A second call does nothing.

        If the data root is kept, the server first gets SIGTERM and a short grace period.

        Returns:
            The causes of earlier failures to stop this sandbox, as in a failed `start`. An empty list means that every
            process has exited.

        Raises:
            EngineError: The engine did not confirm the exit.
        """
        if not self._handle:
            return []
        self._handle.stop()
        return list(self._handle.stop_errors)

    def detach(self) -> None:
        """Let the server outlive this process, until `stop`, `orchestrator down` or its time to live."""
        if isinstance(self.handle, OwnedHandle):
            self.handle.detach()

    def __enter__(self) -> Self:
        return self if self.is_running else self.start()

    def __exit__(self, *_exception: object) -> None:
        self.stop()

    @property
    def handle(self) -> Handle:
        if self._handle is None:
            raise SandboxError("the server has not been started")
        return self._handle

    @property
    def name(self) -> str:
        """The sandbox's name, as `orchestrator ls` shows it. Empty before `start`."""
        return self._handle.name if self._handle else ""

    @property
    def port(self) -> int:
        """The port on the host's loopback, which the engine picks; 0 before `start`."""
        return self._handle.record.port if self._handle else 0

    @property
    def base_url(self) -> str:
        """The URL to which any HTTP client can append a path. It contains the access token. Empty before `start`."""
        return self.handle.base_url if self.port else ""

    @property
    def image(self) -> str:
        """The id of the sandbox's image."""
        return self.handle.image

    def check(self) -> None:
        """Verify that the sandbox's containers are running.

        Raises:
            SandboxDied: A container has exited. The error has its exit code and last output.
            SandboxError: The server has not been started, or has been stopped.
        """
        self.handle.check()

    def request(self, method: str, path: str, json: Any = None, timeout: float = 60) -> Reply:
        """Send an HTTP request to the server.

        Args:
            method: The HTTP method, such as "GET".
            path: The path and query, such as "/api/state".
            json: A value to send as the JSON body.
            timeout: Request timeout in seconds.

        Returns:
            The reply, whatever its status.

        Raises:
            SandboxDied: The sandbox has exited.
            SandboxUnreachable: The sandbox is running, but the server did not answer.
        """
        return self.handle.request(method, path, json, timeout)

    def exec(self, command: str | Sequence[str], *, cwd: str | None = None, timeout: float = 600) -> Completed:
        """Run a command in the sandbox, as the server's user and with its environment.

        Args:
            command: An argument list, or a string to run in `sh`.
            cwd: The working directory inside the sandbox.
            timeout: Seconds after which the command is killed.

        Returns:
            The exit code and output. A nonzero exit code or a timeout raises no error.

        Raises:
            SandboxDied: The sandbox has exited.
        """
        return self.handle.exec(command, cwd=cwd, timeout=timeout)

    def logs(self, tail: int | None = None) -> str:
        """Read the server's output. This also works after `stop`.

        Args:
            tail: The number of lines to read from the end. The default is all lines.

        Returns:
            The output as text.
        """
        return self.handle.logs(tail)

    def audit(self) -> list[dict[str, Any]]:
        """Return a row for each call that the gateway forwarded or refused. This also works after `stop`."""
        return self.handle.audit()

    def copy_in(self, folder: Path | str | None) -> Workspace:
        """Copy a host directory into the sandbox, as a git work tree.

        Changes that were neither pulled nor discarded when the sandbox ends are kept for `orchestrator restore`.

        Args:
            folder: The directory to copy, or None for an empty workspace.

        Returns:
            The copy.

        Raises:
            InputError: `folder` is not a directory, cannot be copied, or overlaps a protected path such as the state
                directory.
        """
        return self.handle.copy_in(None if folder is None else Path(folder), keep=True)

    def head(self) -> str:
        """Return the commit that the sandbox's repository is at now."""
        return self.handle.head()

    def export_bundle(self, target: Path | str) -> Path:
        """Write the commits made since the clone's HEAD as a git bundle. This also works after `stop`.

        Args:
            target: The file to write.

        Returns:
            The path of the bundle.

        Raises:
            InputError: There are no commits to export.
        """
        return self.handle.export_bundle(Path(target))

    def snapshot(self, name: str | None = None, *, folder: Path | str | None = None) -> Snapshot:
        """Save the repository, its uncommitted edits and the data root.

        A running server is paused during the copy. A stopped server must have a data root that the caller supplied.

        Args:
            name: The snapshot's name, of up to 100 letters, digits, `.`, `_` and `-`. By default, one is generated.
            folder: The directory in which to store the snapshot. The default is in the state directory.

        Returns:
            The saved snapshot.

        Raises:
            InputError: `name` is invalid or in use, or there is no data root to save.
            DataRootError: A file in the data root contains a provider key.
        """
        return save(self._snapshot_source(), name, folder, self.options)

    def _snapshot_source(self) -> SnapshotSource:
        return SnapshotSource.of_sandbox(self.handle)


class Sandbox(Server):
    """Run any HTTP server in a container that has no network.

    Args:
        spec: The command, port, image and files of the server.
        options: Resource limits, network access and other options. The default is `SandboxOptions()`.
        snapshot: A snapshot whose repository and data root the server starts from.
    """

    def __init__(self, spec: Spec, options: SandboxOptions | None = None, *, snapshot: Snapshot | None = None) -> None:
        self.spec = spec
        self.options = options or SandboxOptions()
        self._snapshot = snapshot

    def _launch(self, ready_timeout: float, ahead: bool) -> None:
        self._started_with = self._comparable()
        spec, snapshot = self.spec, self._snapshot

        def seed(data: Tree) -> None:
            if snapshot:
                snapshot.restore(data, spec.masks)
            if self.spec.seed:
                self.spec.seed(data)

        if snapshot:
            off_limits = {**spec.off_limits, "the snapshot": snapshot.path}
            spec = replace(spec, image=spec.image or snapshot.image(self.options), off_limits=off_limits)
        self._start_sandbox(replace(spec, seed=seed), ready_timeout)

    def _contents(self) -> object:
        return self._started_with if self.is_running else self._comparable()

    def _comparable(self) -> object:
        """Less what a factory makes anew for each server: its data root and its functions."""
        kept = {name: value for name, value in vars(self.spec).items() if not (callable(value) or name == "data_root")}
        return copy.deepcopy(kept), self._snapshot and self._snapshot.id

    def _snapshot_source(self) -> SnapshotSource:
        values = [value for route in self.spec.routes for value in route.headers.values()]
        return replace(super()._snapshot_source(), keys=[value.removeprefix("Bearer ") for value in values])
