"""What can be asked of a sandbox that exists, by its controller or by any other process of the same user."""

import json
import logging
import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from orchestrator.engine.connection import Refused, connect
from orchestrator.engine.containers import Container, remove_volume
from orchestrator.engine.folder import Folder
from orchestrator.engine.hold import Holder, hold_key
from orchestrator.engine.logs import last_log
from orchestrator.errors import EngineError, InputError, OrchestratorError, SandboxError, SandboxUnreachable
from orchestrator.files.disk import clear_setuid, disk_errors
from orchestrator.files.locks import locked
from orchestrator.files.tree import Tree, overlaps
from orchestrator.network.audit import read_audit
from orchestrator.network.calls import CallRecord
from orchestrator.options import State
from orchestrator.sandbox import commits, data_root, diagnostics, limits
from orchestrator.sandbox.cleanup import remove_folder, side_by_side
from orchestrator.sandbox.commands import Completed, run_beside
from orchestrator.sandbox.http import Client, Reply
from orchestrator.sandbox.launch import CALLS, SAVE_EDITS
from orchestrator.sandbox.record import Record, records, statuses
from orchestrator.text import one_line
from orchestrator.waiting import cancel_on, cancellable, poll
from orchestrator.workspace.copy import Workspace

log = logging.getLogger(__name__)
T = TypeVar("T")
E = TypeVar("E", bound=OrchestratorError)
# The launcher's grace and its time to save edits, and a little more.
_STOP_SECONDS = 30


@dataclass(frozen=True)
class GracePeriod:
    """The `seconds` between SIGTERM and SIGKILL for a sandbox's main process, whose PID is in `pid_file`."""

    seconds: float
    pid_file: str

    def stop_process(self, container: Container) -> None:
        # The engine refuses a command in a container that has exited.
        with suppress(Refused):
            # The launcher saves no edits if the main process exits before the launcher itself is signalled.
            run_beside(container, SAVE_EDITS, None, _STOP_SECONDS)
            self._send_signal(container, "TERM")
            if not container.wait(self.seconds):
                container.terminate()
                self._send_signal(container, "KILL")

    def _send_signal(self, container: Container, signal_name: str) -> None:
        run_beside(container, f'kill -{signal_name} "$(cat {self.pid_file})"', None, _STOP_SECONDS)


class Handle:
    def __init__(self, folder: Folder, record: Record, state: State) -> None:
        self.folder, self.record, self.state = folder, record, state
        self.name = folder.name
        self.engine = connect()
        self.containers = {role: Container(self.engine, folder.resource(role)) for role in record.roles}
        self.data = Tree(record.data_folder, self.engine.owner)
        self.calls = CallRecord(folder.path / CALLS)
        # Closed after the containers have gone: lifelines and locks.
        self.held = ExitStack()
        self.stopped = False
        # Why `stop` could not confirm that the containers have exited.
        self.stop_errors: list[str] = []
        self.owns_data_root = True
        self._client = Client(record.token)
        self._stopping = threading.Lock()
        self._pid = os.getpid()
        self._final_output: Callable[[], bytes] = bytes
        self._final_audit: list[dict[str, Any]] = []
        self._kept_commits: tempfile.TemporaryDirectory[str] | None = None

    @classmethod
    def attach(cls, name: str, state: State) -> Self:
        """The sandbox with this name, or the only one whose name starts so."""
        known = {path.name: (path, record) for path, record in records(state)}
        matches = [name] if name in known else [each for each in known if each.startswith(name)]
        if len(matches) != 1:
            problem = "matches several sandboxes" if matches else "is no sandbox"
            raise InputError(f"{one_line(name)} {problem}", hint="`orchestrator ls`")
        path, record = known[matches[0]]
        return cls(Folder(path), record, state)

    @property
    def address(self) -> str:
        return self.record.address

    @property
    def base_url(self) -> str:
        return self.record.base_url

    @property
    def is_throwaway(self) -> bool:
        return self.data.root.parent == self.folder.path

    @property
    def workspaces(self) -> Tree:
        """The host's side of the folder in which the sandbox sees its workspaces."""
        return Tree(self.folder.path / "workspaces", self.engine.owner)

    @property
    def off_limits(self) -> dict[str, Path]:
        """Host paths, by what they are, that must not be copied in."""
        return {"our own state": self.folder.path.parent, **self.record.off_limits}

    def update(self, **fields: Any) -> None:
        self.record = self.record.model_copy(update=fields)
        with disk_errors(f"save the record of sandbox {self.name}"):
            self.record.save(self.folder.path)

    def check(self) -> None:
        """Raise `SandboxDied` if one of the containers has ended."""
        self._require_running()
        for role, container in self.containers.items():
            if not (state := container.state()).running:
                self._require_running()
                verdict, record = limits.verdict(container.logs(20, stdout=False)), self.record
                died = diagnostics.death(self.name, role, state, verdict, record.limits, was_ready=record.ready)
                raise self.explain(died, role)

    def breaches(self, since: float = 0, *, wait: float = 0) -> dict[str, str]:
        """What has happened at each limit that a process has run into after the time `since`, while the server lived.

        A breach shows within a twentieth of a second or so; `wait` allows for that.
        """

        def noted() -> dict[str, str] | None:
            return {
                limit: what
                for limit, what in limits.breaches(self.record.limits).items()
                if (note := self.workspaces.stat(limits.BREACH_NOTE + limit)) and note.st_mtime >= since
            } or None

        return poll(noted, wait, shortest=0.02) or {}

    def explain(self, error: E, role: str = "sandbox") -> E:
        """Add the last output to an error, and keep the whole log. Failing to do so never hides the error."""
        if self._stopping.locked() or self.stopped:
            return error
        with suppress(OrchestratorError, OSError):
            logs = self._log_files(self.containers["sandbox"].logs(), self.audit())
            output = logs["server.log"] if role == "sandbox" else self.containers[role].logs(20, stdout=False)
            error.details["last output"] = diagnostics.last_lines(output)
            folder = (self.state.log_dir or diagnostics.failure_folder(self.state.home)) / self.name
            diagnostics.keep_logs(folder, logs)
            error.details["full log"] = str(folder / "server.log")
        return error

    def request(self, method: str, path: str, json: Any = None, timeout: float = 60, *, check: bool = True) -> Reply:
        """Call the server. With `check`, no answer from a sandbox that has died is reported as the death."""
        self._require_running()
        try:
            return cancellable(lambda: self._client.request(self.address, method, path, json, timeout))
        except SandboxUnreachable:
            if check:
                self.check()
            raise

    def exec(self, command: str | Sequence[str], *, cwd: str | None = None, timeout: float = 600) -> Completed:
        """Run a command beside the server, with its environment. A string runs in `sh`."""
        self._require_running()
        try:
            done = run_beside(self.containers["sandbox"], command, cwd, timeout)
        except EngineError:
            self.check()
            raise
        if done.exit_code == 137:
            self.check()
        return done

    def logs(self, tail: int | None = None) -> str:
        """The server's output, also after `stop`."""
        if self.stopped:
            output = limits.whole_log(self.record.limits, self._final_output())
        elif tail is None:
            output = limits.whole_log(self.record.limits, self.containers["sandbox"].logs())
        else:
            output = limits.without_first_line(self.containers["sandbox"].logs(tail))
        if tail is not None:
            output = b"\n".join(output.rsplit(b"\n", tail + 1)[-(tail + output.endswith(b"\n")) :]) if tail else b""
        return output.decode(errors="replace")

    def audit(self) -> list[dict[str, Any]]:
        """Each call that the gateway forwarded or refused, also after `stop`."""
        if self.stopped:
            return list(self._final_audit)
        return read_audit(self.containers["gateway"].logs(stderr=False))

    def copy_in(self, folder: Path | None, *, keep: bool = False) -> Workspace:
        """A private copy of `folder` inside the sandbox, as a git work tree. With None, an empty one.

        With `keep`, it stands in for the caller's folder: see `Workspace.copy_in`.
        """
        self._require_running()
        if folder is not None:
            folder = folder.resolve()
            if not folder.is_dir():
                raise InputError(f"the workspace {folder} is not a folder")
            for what, other in self.off_limits.items():
                if overlaps(folder, other):
                    raise InputError(f"the workspace {folder} overlaps {what}, {other}", hint="move one of them")
        return Workspace.copy_in(self.folder.path, folder, self.engine.owner, home=self.state.home if keep else None)

    def while_paused(self, copy: Callable[[], T]) -> T:
        """Call `copy` while no process runs, with uncommitted edits saved, so that it sees the data root whole.

        If a process did run, `copy` is called again, and must replace what it made before.
        """
        if self.stopped or not self.containers["sandbox"].state().running:
            return copy()
        # Of two that overlapped, the first to finish would let the sandbox run on under the other.
        with locked(self.folder.path / "snapshot.lock"):
            if self.record.image.commit and (saved := self.exec(SAVE_EDITS)).exit_code:
                details = {"output": diagnostics.last_lines(saved.stderr.encode())}
                raise SandboxError(f"sandbox {self.name} could not save its uncommitted edits", details=details)
            return Holder(self.folder.path, self.workspaces, hold_key(self.record.token), self.check).run(copy)

    @property
    def image(self) -> str:
        return self.record.image.id

    def head(self) -> str:
        """The commit that the sandbox's repo is at."""
        if self.stopped and self.is_throwaway and not self._kept_commits:
            return self.record.image.commit
        return data_root.head(self._commits)

    @disk_errors("write a bundle")
    def export_bundle(self, target: Path) -> Path:
        """Write the commits made since the clone's HEAD as a git bundle, also after `stop`."""
        image, home = self.record.image, self.state.home
        return commits.export_commits(
            self._commits, image, self.record.limits, home, target, "bundle", while_paused=self.while_paused
        )

    @cancel_on(None)
    def stop(self, grace_period: GracePeriod | None = None) -> None:
        """End the whole tree and remove all but a caller's data root and work. Calling it again does nothing.

        If the data root is kept, `grace_period` replaces the launcher's own.
        """
        with self._stopping:
            # A forked child that unwinds its parent's `with` block must not end its parent's sandbox.
            if self.stopped or self._pid != os.getpid():
                return
            try:
                try:
                    self._stop_server(grace_period)
                finally:
                    side_by_side(self._remove_container, self.containers)
                for volume in self.record.volumes:
                    remove_volume(self.engine, self.folder.resource(volume))
                try:
                    self._keep_what_outlives()
                except OSError as error:
                    # On a full disk, removing the sandbox is what makes room.
                    log.warning("not all that sandbox %s left could be kept: %s", self.name, error.strerror)
                remove_folder(self.folder, self.state)
            except EngineError as error:
                self.stop_errors.append(f"sandbox {self.name}: {error.cause}")
                raise
            finally:
                # If the engine is lost, this is what ends the containers; `gc` removes them later.
                self.stopped = True
                self._client.close()
                self.held.close()
                self.folder.release()
            data_root.put_back(self.record)
            self.data = Tree(self.record.data_folder, self.engine.owner)

    def _stop_server(self, grace_period: GracePeriod | None) -> None:
        """Let a server whose data root is kept shut down. Its gateway must outlive it, or it would record an outage."""
        container = self.containers.get("sandbox")
        if container and self.record.ready and not self.is_throwaway:
            if grace_period:
                grace_period.stop_process(container)
            container.terminate()
            container.wait(_STOP_SECONDS)

    def _remove_container(self, role: str) -> None:
        container = self.containers[role]
        try:
            if self.record.port and role == "sandbox":
                self._final_output = last_log(container, at_once=bool(self.state.log_dir))
            elif self.record.port and role == "gateway":
                self._final_audit = self.audit()
        finally:
            container.remove()

    def _log_files(self, output: bytes, audit: list[dict[str, Any]]) -> dict[str, bytes]:
        rows = "".join(json.dumps(row) + "\n" for row in audit)
        return {"server.log": limits.whole_log(self.record.limits, output), "audit.jsonl": rows.encode()}

    def _keep_what_outlives(self) -> None:
        if self.owns_data_root and not self.is_throwaway:
            clear_setuid(self.record.data_root)
        with suppress(SandboxError):
            if self.is_throwaway and data_root.list_tips(self.data) - {self.record.image.commit}:
                self._kept_commits = tempfile.TemporaryDirectory(prefix="orchestrator-")
                commits.copy_commits(self.data, self._commits.root)
        if self.state.log_dir and self.record.port:
            logs = self._log_files(self._final_output(), self._final_audit)
            diagnostics.keep_logs(self.state.log_dir / self.name, logs)

    @property
    def _commits(self) -> Tree:
        return Tree(Path(self._kept_commits.name)) if self._kept_commits else self.data

    def _require_running(self) -> None:
        if self.stopped or self._stopping.locked():
            raise SandboxError(f"sandbox {self.name} has been stopped")


def list_sandboxes(state: State) -> list[tuple[Handle, str]]:
    """This user's sandboxes on the engine, oldest first, each with `starting`, `running` or `stopped`."""
    return [(Handle(folder, record, state), status) for folder, record, status in statuses(state)]
