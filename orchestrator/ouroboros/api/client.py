"""The routes of a running server, with workspaces carried in and back."""

import hashlib
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar
from urllib.parse import quote

from orchestrator.errors import (
    InputError,
    NotReady,
    OrchestratorError,
    SandboxDied,
    SandboxError,
    SandboxUnreachable,
    TaskRefused,
)
from orchestrator.files import durable
from orchestrator.files.disk import disk_errors
from orchestrator.files.locks import locked
from orchestrator.network.audit import refused_hosts
from orchestrator.network.calls import CallRecord
from orchestrator.network.gateway.record.prompts import listed, objects
from orchestrator.ouroboros.api import attachments
from orchestrator.ouroboros.api.pacing import RequestPacer
from orchestrator.ouroboros.api.pauses import FINAL, Pause, PauseKind, find_pause, is_held_at_boot, is_only_task
from orchestrator.ouroboros.api.state import raise_if_failed, supervisor_state_is_ready
from orchestrator.sandbox.data_root import Readable
from orchestrator.sandbox.handle import Handle
from orchestrator.sandbox.http import Reply
from orchestrator.text import one_line
from orchestrator.waiting import poll
from orchestrator.workspace.copy import Workspace

# Our field in the record of a task that will not go on by itself. It says why.
PAUSED = "paused"
_SUBMIT_SECONDS = 60
_CANCEL_TIMEOUT = 30
_HEALTH_CHECK_INTERVAL = 7
_PAUSE_CONFIRMATION_SECONDS = 5
_WEB_TOOLS = ("web_search", "youtube_transcript")
_BROWSER_TOOLS = ("browse_page", "browser_action")
TaskRecord = dict[str, Any]
E = TypeVar("E", bound=OrchestratorError)


def has_ended(task: TaskRecord) -> bool:
    return str(task.get("status")) in FINAL


def is_settled(task: TaskRecord) -> bool:
    return has_ended(task) or PAUSED in task


def tools_to_turn_off(attestation: Mapping[str, Any]) -> list[str]:
    """Those that could only fail. A browser needs no leave to search, since it reaches only what the sandbox may."""
    may_search = attestation.get("egress", {}).get("web_search", True)
    off = [*(() if may_search else _WEB_TOOLS), *(() if attestation.get("browser") else _BROWSER_TOOLS)]
    grants = attestation.get("grants", {})
    has_gigachat = "gigachat" in grants.get("providers", ()) and any("GIGACHAT" in name for name in grants["granted"])
    # GigaChat's client rejects this tool's schema, and with it every call that offers the tool.
    if has_gigachat and attestation.get("runtime_version", "").startswith("6.102."):
        off.append("verify_and_record")
    return off


def _route(task_id: str, action: str = "") -> str:
    return f"/api/tasks/{quote(task_id, safe='')}{action}"


def _refusal(what: str, reply: Reply) -> Exception:
    text = f"the server refused {what} ({reply.status}): {one_line(str(reply.json().get('error') or reply.text), 500)}"
    if reply.status >= 500:
        return SandboxError(text)
    error = TaskRefused(text)
    error.status = reply.status
    return error


def completed(fields: Mapping[str, Any], attestation: Mapping[str, Any]) -> dict[str, Any]:
    """A task's body, with an id and a sender."""
    metadata = {"source": "evolve-driver", "delegation_role": "root"}
    body = {"actor_id": "evolve-driver", "source": "evolve-driver", "metadata": metadata, **fields}
    body["task_id"] = str(fields.get("task_id") or secrets.token_hex(8))
    if off := tools_to_turn_off(attestation):
        body["disabled_tools"] = [*dict.fromkeys([*listed(body.get("disabled_tools")), *off])]
    return body


class Reachable(Protocol):
    """A server in a sandbox, by its `Handle`, or one in a task's own image."""

    name: str

    @property
    def address(self) -> str: ...
    @property
    def data(self) -> Readable: ...
    @property
    def calls(self) -> CallRecord: ...
    def request(self, method: str, path: str, json: Any = None, timeout: float = 60) -> Reply: ...
    def check(self) -> None: ...
    def head(self) -> str: ...
    def explain(self, error: E) -> E: ...


@dataclass(frozen=True)
class Routes:
    handle: Reachable

    def state(self, timeout: float = 10) -> dict[str, Any]:
        """`/api/state`; empty while the server re-executes itself."""
        try:
            reply = self.handle.request("GET", "/api/state", timeout=timeout)
        except SandboxUnreachable:
            return {}
        return reply.json() if reply.status == 200 else {}

    def wait_for_health(self, timeout: float) -> bool:
        return bool(poll(lambda: supervisor_state_is_ready(self.state(5)) or None, timeout))

    def watch(self, task_id: str, timeout: float, until: Callable[[TaskRecord], bool] = is_settled) -> TaskRecord:
        """Return the task's latest record, once `until` holds for it or `timeout` is over.

        `until` is called several times a second. The record of a task that will not go on has the field `PAUSED`.
        """
        task: TaskRecord = {}
        pacer = RequestPacer(self.handle.calls)
        pause: Pause | None = None
        paused_at = checked_at = time.monotonic()

        def poll_task() -> bool | None:
            nonlocal task, pause, paused_at, checked_at
            if pacer.is_due():
                task = self._show(task_id, min(timeout + 1, 30)) or task
                task.pop(PAUSED, None)
                now = time.monotonic()
                if (latest_pause := find_pause(task)) != pause:
                    pause, paused_at = latest_pause, now
                if pause and self._is_permanent(pause, task, now - paused_at):
                    task[PAUSED] = pause.description
                # A server whose supervisor or relay has died still answers, and shows the task as running for ever.
                if now >= checked_at + _HEALTH_CHECK_INTERVAL and not has_ended(task):
                    checked_at = now
                    self.handle.check()
                    raise_if_failed(self.state())
            return until(task) or None

        poll(poll_task, timeout, shortest=0.025, longest=0.12)
        return task

    def _is_permanent(self, pause: Pause, task: TaskRecord, seconds: float) -> bool:
        """A sleep or an unknown state may be a step on the way, so it must last while nothing else runs."""
        if pause.kind in (PauseKind.BUDGET, PauseKind.OWNER):
            return True
        return seconds >= _PAUSE_CONFIRMATION_SECONDS and is_only_task(task, self.state())

    def cancel(self, task_id: str) -> TaskRecord:
        """Cancel a task and its subagents, and return its last record; an empty one if the server does not answer."""
        is_answered = self.control(task_id, "cancel", {"cascade": True}, _CANCEL_TIMEOUT)["status"]
        return self.watch(task_id, _CANCEL_TIMEOUT, has_ended) if is_answered else {}

    def cancel_paused_tasks(self) -> None:
        """Cancel the tasks that an earlier server left unfinished, and that this one holds for a resume."""
        reply = self.handle.request("GET", "/api/tasks?status=scheduled,running&limit=0")
        for row in objects(reply.json().get("tasks")):
            task_id = str(row.get("task_id"))
            # A row of the list lacks some fields of the record.
            if is_held_at_boot(self._show(task_id, _CANCEL_TIMEOUT) or {}):
                self.cancel(task_id)

    def control(self, task_id: str, action: str, body: Mapping[str, Any], timeout: float) -> dict[str, Any]:
        """Post to one of a task's control routes. A refusal is an answer; no answer is status 0."""
        try:
            reply = self.handle.request("POST", _route(task_id, f"/{action}"), body, timeout)
        except SandboxError as error:
            return {"status": 0, "body": {}, "error": error.cause}
        return {"status": reply.status, "body": reply.json()}

    def _show(self, task_id: str, timeout: float) -> TaskRecord | None:
        try:
            reply = self.handle.request("GET", _route(task_id), timeout=timeout)
        except SandboxUnreachable:
            return None
        if reply.status in (400, 404):
            raise _refusal(f"to show task {one_line(task_id)}", reply)
        return reply.json() if reply.status == 200 else None

    def create(self, body: Mapping[str, Any]) -> None:
        """Post a task until the server has it. The id is ours, so a repeat can never make a second one."""
        maybe_sent = False
        last: Exception = NotReady("the server took no task")

        def post() -> bool | None:
            nonlocal maybe_sent, last
            try:
                reply = self.handle.request("POST", "/api/tasks", body, _SUBMIT_SECONDS)
            except SandboxUnreachable as error:
                maybe_sent, last = True, error
                return None
            if reply.status == 200 or (reply.status == 409 and maybe_sent):
                return True
            last = _refusal("the task", reply)
            # Without a reason, 503 means that the server is still booting.
            if reply.status != 503 or reply.json().get("reason_code"):
                raise last
            return None

        if not poll(post, _SUBMIT_SECONDS):
            raise last


@dataclass(frozen=True)
class RunningServer(Routes):
    """Any process can make one from a handle, since what it must remember of a task lies in the sandbox's folder."""

    handle: Handle

    @disk_errors("submit a task")
    def submit(self, fields: Mapping[str, Any], workspace: str | Path | Workspace) -> str:
        executor = fields.get("executor_ref")
        if isinstance(executor, Mapping) and "docker_exec" in (executor.get("type"), executor.get("kind")):
            raise InputError("a docker_exec executor needs the host's Docker engine, which a sandbox cannot reach")
        body = completed(fields, self.handle.record.notes)
        task_id: str = body["task_id"]
        if not (submitted := self._file(task_id, "time")).exists() and not self.handle.stopped:
            submitted.write_text(str(time.time()))
        with ExitStack() as stack:
            if body.get("attachments"):
                copies = attachments.copied_in(self.handle, body["attachments"], self._attachments(task_id))
                body["attachments"] = stack.enter_context(copies)
            if workspace and not isinstance(workspace, Workspace):
                workspace = self.handle.copy_in(Path(workspace), keep=True)
                stack.enter_context(self._to_bring_back(task_id, workspace))
            if isinstance(workspace, Workspace):
                body = {"workspace_mode": "external", **body, "workspace_root": workspace.path}
            self.create(body)
        return task_id

    def wait(self, task_id: str, timeout: float) -> TaskRecord:
        """`watch`, then bring the task's workspace back, and add what may explain a failure."""
        try:
            task = self.watch(task_id, timeout)
            # The settings are pinned, so nobody can raise the cap.
            if (pause := find_pause(task)) and pause.kind is PauseKind.BUDGET:
                task |= self.cancel(task_id)
        except SandboxDied:
            # The death is the error to report. What cannot come back now is kept when the sandbox is removed.
            with suppress(OrchestratorError, OSError):
                self._bring_back(task_id, final=False)
            raise
        self._bring_back(task_id, final=has_ended(task))
        task = task if is_settled(task) else {"status": "timeout"}
        ours: dict[str, Any] = dict.fromkeys(("limits", "refused_hosts"))
        if task["status"] != "completed":
            since = float(file.read_text()) if (file := self._file(task_id, "time")).exists() else 0
            ours["limits"] = self.handle.breaches(since, wait=0.25)
            ours["refused_hosts"] = refused_hosts(self.handle.audit(), since)
        return {name: value for name, value in (task | ours).items() if value or name not in ours}

    def _file(self, task_id: str, kind: str) -> Path:
        return self.handle.folder.path / f"task-{hashlib.sha256(task_id.encode()).hexdigest()}{kind and '.'}{kind}"

    def _attachments(self, task_id: str) -> Workspace:
        return Workspace(self.handle.folder.path, self._file(task_id, "attachments").name)

    @contextmanager
    def _to_bring_back(self, task_id: str, workspace: Workspace) -> Iterator[None]:
        """Noted before the block and in force after it: a full disk must not leave a task whose workspace is lost."""
        try:
            with durable.replacing(self._file(task_id, "")) as note:
                note.write(workspace.id.encode())
                note.flush()
                yield
        except TaskRefused:
            workspace.discard()
            raise

    @disk_errors("bring a workspace back")
    def _bring_back(self, task_id: str, *, final: bool) -> None:
        with locked(self._file(task_id, "lock")):
            if final:
                self._attachments(task_id).discard()
            if (note := self._file(task_id, "")).exists():
                workspace = Workspace(self.handle.folder.path, note.read_text())
                workspace.pull(self.handle.state.home)
                if final:
                    note.unlink()
                    workspace.discard()
