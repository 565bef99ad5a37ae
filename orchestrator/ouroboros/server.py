"""A throwaway Ouroboros server."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar

from orchestrator.errors import InputError, NotReady, RuntimeAttestationRefused, SandboxDied
from orchestrator.files.subfolder import update_links
from orchestrator.files.tree import Tree
from orchestrator.image.build import helper_images
from orchestrator.ouroboros.api.client import RunningServer
from orchestrator.ouroboros.boot.data_root import make_idle
from orchestrator.ouroboros.boot.guards import refuse_stray_keys, secrets_in_json
from orchestrator.ouroboros.boot.inputs import Inputs, clone_or_snapshot, named_path
from orchestrator.ouroboros.boot.template import SETTINGS, Template
from orchestrator.ouroboros.evolution import cycles
from orchestrator.ouroboros.options import Options
from orchestrator.ouroboros.policy import settings_file
from orchestrator.ouroboros.policy.plan import Plan
from orchestrator.ouroboros.policy.secrets import secrets_among
from orchestrator.ouroboros.policy.settings_file import checked_digest
from orchestrator.ouroboros.runner.helpers import register_handle
from orchestrator.ouroboros.runner.overrides import refuse_unused_overrides
from orchestrator.ouroboros.runner.process import ServerProcess
from orchestrator.ouroboros.runner.shutdown import DEFAULT_GRACE_SECONDS, make_grace_period, validate_grace
from orchestrator.ouroboros.runner.stdio import OutputCapture, validate_stdio_path
from orchestrator.sandbox.commands import Completed
from orchestrator.sandbox.data_root import has_changed
from orchestrator.sandbox.handle import Handle
from orchestrator.sandbox.spec import Spec
from orchestrator.sandbox.start import OwnedHandle
from orchestrator.server import Server
from orchestrator.snapshots.save import SnapshotSource, has_image
from orchestrator.snapshots.snapshot import Snapshot
from orchestrator.workspace.copy import Workspace

T = TypeVar("T")

_ROLLBACK_HINT = (
    "if its own changes are the cause, run `orchestrator rollback` with the same --repo, --settings and --data-root, "
    "or call `roll_back`"
)


class IsolatedServer(Server):
    """Run an Ouroboros server in a container that has no network and no provider keys.

    The constructor starts nothing. Call `start`, or use the object as a context manager.

    Args:
        clone: A git clone of Ouroboros, a `Snapshot`, or a snapshot's directory.
        data_root: Host directory for the server's state and commits. The default is a temporary directory that `stop`
            removes.
        settings_path: The server's settings file. Without it, the settings come from `options.from_live`, or from one
            exported provider key.
        host: A loopback name or address. The server is always published on 127.0.0.1.
        settings_authoritative_env: If true, no setting or key is read from the host's environment.
        expected_settings_sha256: The digest that the settings file must have. It requires `settings_authoritative_env`.
        stdio_path: File outside the data root, to which the server's output is appended.
        env: Variables for the server, added to `options.env`. A value of None copies the host's value.
        options: Resource limits, network access and other options. The default is `Options()`.

    Attributes:
        stop_grace_sec: Seconds between SIGTERM and SIGKILL in `stop`.
        stop_unconfirmed: The result of the last `stop`.

    Raises:
        InputError: `host` is not loopback, or a path or `expected_settings_sha256` is invalid.
    """

    options: Options
    stop_grace_sec = DEFAULT_GRACE_SECONDS

    def __init__(
        self,
        clone: Path | str | Snapshot,
        data_root: Path | str | None = None,
        settings_path: Path | str | None = None,
        *,
        host: str = "127.0.0.1",
        settings_authoritative_env: bool = False,
        expected_settings_sha256: str | None = None,
        stdio_path: Path | str | None = None,
        env: Mapping[str, str | None] | None = None,
        options: Options | None = None,
    ) -> None:
        if host not in ("127.0.0.1", "localhost", "::1"):
            raise InputError(f"a sandbox is published only on loopback, not on {host}")
        self.settings_path = None if settings_path is None else named_path("settings_path", settings_path)
        self.host = "127.0.0.1"
        self.settings_authoritative_env = bool(settings_authoritative_env)
        self.expected_settings_sha256 = checked_digest(expected_settings_sha256, self.settings_authoritative_env)
        options = options or Options()
        # The arguments win over a variable or the configuration file.
        if options.code.snapshot:
            options = options.replace(snapshot=None)
        if settings_path and options.policy.from_live and options.policy.from_live == Options().policy.from_live:
            options = options.replace(from_live=None)
        self.options = options.replace(env={**options.policy.env, **env}) if env else options
        source = clone if isinstance(clone, Snapshot) else clone_or_snapshot(named_path("clone", clone), options)
        self._inputs = Inputs(
            source, self.settings_path, self.options, self.settings_authoritative_env, self.expected_settings_sha256
        )
        self.clone = self._inputs.folder
        self._data_root = None if data_root is None else named_path("data_root", data_root).absolute()
        # What its inputs last came to, and whether every start keeps to that.
        self._template: Template | None = None
        self._is_pinned = False
        self.stdio_path = named_path("stdio_path", stdio_path).absolute() if stdio_path else None
        self._output_capture: OutputCapture | None = None
        # None until a sandbox has been started, whether or not it became ready.
        self.proc: ServerProcess | None = None
        self.stop_unconfirmed: list[str] = []

    @classmethod
    def of(cls, template: Template, data_root: Path | str | None = None) -> Self:
        inputs = template.inputs
        server = cls(inputs.source, data_root, inputs.settings, options=inputs.options)
        server._inputs, server._template, server._is_pinned = inputs, template, True
        return server

    @classmethod
    def attach(cls, name: str, options: Options | None = None) -> Self:
        """Connect to a server that another process has started.

        Args:
            name: The name that `orchestrator ls` shows, or a unique prefix of it.
            options: Options whose `home` is the state directory of that process.

        Returns:
            An object that controls the running server.

        Raises:
            InputError: `name` matches no sandbox, or more than one.
        """
        options = (options or Options()).replace(snapshot=None)
        handle = Handle.attach(name, options.state)
        places = handle.record.off_limits
        server = cls(
            places.get("the snapshot") or places.get("the clone", Path()), handle.record.data_root, options=options
        )
        server._handle = handle
        server.proc = ServerProcess(handle)
        register_handle(handle)
        return server

    @property
    def data_root(self) -> Path:
        """The host directory with the server's state. A temporary one exists only from `start` to `stop`."""
        return self._data_root or self.handle.record.data_root

    @property
    def attestation(self) -> dict[str, Any]:
        """The commit, image and settings that the server ran when it became ready. Empty before `start`."""
        return dict(self._handle.record.notes) if self._handle else {}

    @property
    def plan(self) -> Plan:
        """The settings, variables and provider routes that the server receives, with the reason for each."""
        return self._template.plan if self._template else self._inputs.plan()

    @property
    def _running(self) -> RunningServer:
        return RunningServer(self.handle)

    def prepare(self) -> dict[str, Any]:
        """Validate all input and build the images, without starting the server.

        Returns:
            The commit, image and settings digests of the server that `start` would run.

        Raises:
            InputError: The clone, the settings or the data root is invalid.
            BuildError: An image could not be built.
        """
        described = self._read_inputs().resolve().describe()
        helper_images(self.options)
        return described

    def sibling(self, data_root: Path | str | None = None) -> "IsolatedServer":
        """Create a server with this one's image and plan, even if the clone or settings have changed since.

        Args:
            data_root: The new server's data root. The default is a temporary directory.

        Returns:
            A server that has not been started.
        """
        return IsolatedServer.of(self._template or self._read_inputs(), data_root)

    def _read_inputs(self) -> Template:
        """Whatever can be refused is refused before an image is built."""
        inputs, pinned = self._inputs, self._template if self._is_pinned else None
        masked, plan = inputs.file_to_mask(self._data_root), pinned.plan if pinned else inputs.plan()
        if self._data_root:
            refuse_stray_keys(self._data_root, masked, plan.secrets)
        self._template = pinned or Template(inputs, plan, inputs.build_image(plan))
        return self._template

    def _start_sandbox(self, spec: Spec, ready_timeout: float) -> None:
        if self.stdio_path:
            validate_stdio_path(self.stdio_path, self._data_root)
            self._output_capture = OutputCapture(self.stdio_path)
        self._handle = handle = OwnedHandle(spec, self.options)
        try:
            handle.start(ready_timeout)
        except BaseException:
            self._record_stop(handle)
            raise
        finally:
            self.proc = ServerProcess(handle) if handle.record.port else None
        register_handle(handle)
        if self._output_capture:
            self._output_capture.follow(handle)

    def stop(self) -> list[str]:
        """Kill every process and remove the containers. A second call does nothing.

        If the data root is kept, the server first gets SIGTERM and `stop_grace_sec` seconds to exit.

        Returns:
            The causes of earlier failures to stop this sandbox, also stored in `stop_unconfirmed`. An empty list means
            that every process has exited.

        Raises:
            EngineError: The engine did not confirm the exit.
        """
        if not self._handle:
            return []
        try:
            self._handle.stop(make_grace_period(self.stop_grace_sec))
        finally:
            self._record_stop(self._handle)
        return self.stop_unconfirmed

    def _record_stop(self, handle: Handle) -> None:
        self.stop_unconfirmed = list(handle.stop_errors)
        if self._output_capture and handle.stopped:
            self._output_capture.finish(handle)
            self._output_capture = None

    def _launch(self, ready_timeout: float, ahead: bool) -> None:
        refuse_unused_overrides(self)
        validate_grace(self.stop_grace_sec)
        try:
            self._boot(ready_timeout, ahead)
        except (SandboxDied, NotReady, RuntimeAttestationRefused) as error:
            if self._data_root and self._template and has_changed(Tree(self._data_root), self._template.image):
                error.hint = error.hint or _ROLLBACK_HINT
            raise

    def _boot(self, ready_timeout: float, ahead: bool) -> None:
        def start(template: Template, seconds: float) -> Template:
            self._start_sandbox(template.spec(self._data_root, ahead=ahead), seconds)
            return template

        template = self._read_inputs().boot(start, ready_timeout)
        with ExitStack() as unless_attested:
            unless_attested.callback(self.stop)
            self.handle.update(notes=template.attest(self.handle, ahead=ahead))
            if self._data_root or template.inputs.snapshot:
                self._running.cancel_paused_tasks()
            unless_attested.pop_all()

    def _contents(self) -> object:
        inputs, fixed = self._inputs, self._template if self._is_pinned or self.is_running else None
        plan = fixed.plan if fixed else inputs.plan()
        code = inputs.snapshot.id if inputs.snapshot else fixed.image.commit if fixed else inputs.commit(plan)
        return code, plan.settings_bytes, plan.env, plan.routes

    def _snapshot_source(self) -> SnapshotSource:
        inputs, root = self._inputs, self._data_root
        plan = self.plan if self._template or inputs.settings_file else None
        if self._handle and (self.is_running or not root or has_image(self._handle.record.image)):
            source = super()._snapshot_source()
        elif root:
            masked = inputs.file_to_mask(root)
            source = SnapshotSource.of_data_root(root, inputs.build_image(plan), [masked] if masked else [])
        else:
            raise InputError("the server has not been started, and has no data root to take a snapshot of")
        # An attached server has no plan, but the file that it masks and its own settings are still on the host.
        files = [(Tree(self.data_root), path) for path in source.masks]
        files += [(Tree(self.handle.folder.path), f"control/files/{SETTINGS}")] if self.is_running else []
        keys = {key for tree, path in files for key in secrets_in_json(tree.read(path, settings_file.MAX_BYTES))}
        keys |= plan.secrets | secrets_among(plan.env) | secrets_among(plan.settings) if plan else set()
        refuse_stray_keys(source.data.root, next(iter(source.masks), None), keys)
        return replace(source, keys=keys, tidy=make_idle)

    def submit(
        self,
        description: str,
        *,
        workspace_root: str | Path | Workspace = "",
        memory_mode: str = "forked",
        timeout_sec: int = 1800,
        **fields: Any,
    ) -> str:
        """Create a task on the server, without waiting for it.

        Args:
            description: The instruction for the agent.
            workspace_root: The directory that the task works on. It is copied into the sandbox now, and `wait_task`
                copies the changes back. A `Workspace` from `copy_in` is used as it is, and the caller pulls its
                changes.
            memory_mode: The server's memory mode for the task, such as "forked" or "empty".
            timeout_sec: The task's timeout in seconds, which the server enforces.
            **fields: Other fields of the server's task body, such as `attachments`.

        Returns:
            The task id.

        Raises:
            InputError: The workspace, an attachment or the executor cannot be used.
            TaskRefused: The server rejected the task.
            SandboxDied: The sandbox has exited.
        """
        body = {"description": description, "memory_mode": memory_mode, "timeout_sec": timeout_sec, **fields}
        return self._running.submit(body, workspace_root)

    def wait_task(self, task_id: str, timeout: float = 2400) -> dict[str, Any]:
        """Wait until a task ends or pauses, then copy its workspace changes back.

        Args:
            task_id: The id that `submit` returned.
            timeout: Maximum wait in seconds. The task keeps running after a timeout.

        Returns:
            The server's record of the task, or `{"status": "timeout"}`. If the task cannot continue by itself, the
            field `paused` has the reason.

        Raises:
            SandboxDied: The sandbox exited during the wait.
        """
        return self._with_links(self._running.wait(task_id, timeout))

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
        return self._with_links(super().exec(command, cwd=cwd, timeout=timeout))

    def _with_links(self, result: T) -> T:
        """The caller's next step may be to read what has just been written to the data root."""
        if self.handle.record.masks:
            update_links(self.handle.record.data_root)
        return result

    def cancel_task(
        self, task_id: str, *, cascade: bool = False, stop_policy: str = "", timeout: float = 300
    ) -> dict[str, Any]:
        """Ask the server to cancel a task.

        Args:
            task_id: The id that `submit` returned.
            cascade: Also cancel the task's subtasks.
            stop_policy: The server's stop policy. The default is "immediate".
            timeout: Request timeout in seconds.

        Returns:
            The `status` and `body` of the reply, even if the server refuses. `status` is 0 if it did not answer.
        """
        body: dict[str, Any] = {"cascade": True} if cascade else {}
        if stop_policy and stop_policy != "immediate":
            body["stop_policy"] = stop_policy
        return self._running.control(task_id, "cancel", body, timeout)

    def hurry_task(self, task_id: str, request_id: str = "") -> dict[str, Any]:
        """Ask a task to finish soon.

        Args:
            task_id: The id that `submit` returned.
            request_id: Idempotency key of the request. By default, all calls for one task use the same key.

        Returns:
            The `status` and `body` of the reply, as for `cancel_task`.
        """
        stable = f"hurry-{self.name}-{task_id}"[:128]
        return self._running.control(task_id, "hurry", {"request_id": (request_id or "").strip() or stable}, 30)

    def current_sha(self) -> str:
        """Return the short commit id that the server stored at its last restart, or "" before the first.

        `head` returns the commit that the repository is at now.
        """
        return str(self._running.state().get("sha") or "")

    def wait_for_health(self, timeout: float = 180) -> bool:
        """Wait until the server is ready, for example after a restart.

        Args:
            timeout: Maximum wait in seconds.

        Returns:
            True if the server is ready, and False on timeout.
        """
        return self._running.wait_for_health(timeout)

    def wait_for_absorb(
        self, prev_sha: str, prev_absorbed: int, timeout: float = 1800, idle_grace: float = 90, idle_polls: int = 6
    ) -> dict[str, Any]:
        """Wait until the server has restarted on evolved code.

        Args:
            prev_sha: The result of `current_sha` before the task.
            prev_absorbed: The result of `absorbed_cycles_done` before the task.
            timeout: Maximum wait in seconds.
            idle_grace: Seconds before an idle server can end the wait early.
            idle_polls: After `idle_grace`, the number of consecutive samples, 5 s apart, without a cycle that ends the
                wait.

        Returns:
            A dict with `absorbed`, `new_sha`, `cycles`, `reason` and `campaign`. If the server was idle, `reason` comes
            from `absorb_idle_reason`.
        """
        return cycles.wait_for_absorb(self._running, prev_sha, prev_absorbed, timeout, idle_grace, idle_polls)
