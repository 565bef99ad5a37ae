"""The module-level helpers of upstream's runner, under the names that its drivers import."""

import io
import json
from collections.abc import Mapping
from email.message import Message
from typing import Any
from urllib.error import HTTPError, URLError
from weakref import WeakValueDictionary

from orchestrator.errors import InputError, SandboxError, TaskRefused
from orchestrator.ouroboros.api.client import RunningServer
from orchestrator.sandbox.handle import Handle
from orchestrator.sandbox.http import Reply

_handles_by_base_url: WeakValueDictionary[str, Handle] = WeakValueDictionary()


def register_handle(handle: Handle) -> None:
    """Let `_api` and `_api_status` find the sandbox of `handle` by its base URL."""
    _handles_by_base_url[handle.base_url] = handle


def _api(
    base_url: str, method: str, path: str, payload: Mapping[str, Any] | None = None, timeout: float = 60
) -> dict[str, Any]:
    """Send a request to a server. `POST /api/tasks` copies host paths in, as `IsolatedServer.submit` does.

    Args:
        base_url: The `base_url` of a server that this process has started or attached to.
        method: The HTTP method.
        path: The path and query.
        payload: The JSON body.
        timeout: Request timeout in seconds.

    Returns:
        The JSON body of the reply.

    Raises:
        HTTPError: The status is 300 or more.
        URLError: The server did not answer.
        InputError: `base_url` is unknown.
    """
    try:
        reply = _send_request(base_url, method, path, payload, timeout)
    except SandboxError as error:
        raise URLError(error.cause) from error
    if reply.status >= 300:
        # The URL is left out because `base_url` holds the access token.
        raise HTTPError(path, reply.status, f"{method} {path}", Message(), io.BytesIO(reply.body))
    return reply.json()


def _api_status(
    base_url: str, method: str, path: str, payload: Mapping[str, Any] | None = None, timeout: float = 60
) -> dict[str, Any]:
    """Send a request as `_api` does, but report a failure in the result.

    Args:
        base_url: The `base_url` of a server that this process has started or attached to.
        method: The HTTP method.
        path: The path and query.
        payload: The JSON body.
        timeout: Request timeout in seconds.

    Returns:
        The `status` and `body` of the reply. If the server did not answer, `status` is 0 and `error` has the cause.

    Raises:
        InputError: `base_url` is unknown.
    """
    try:
        reply = _send_request(base_url, method, path, payload, timeout)
    except SandboxError as error:
        return {"status": 0, "body": {}, "error": error.cause}
    return {"status": reply.status, "body": reply.json()}


def _settings_json_bytes(config: Mapping[str, Any]) -> bytes:
    """Serialize settings for a file whose digest is passed as `expected_settings_sha256`.

    Args:
        config: The settings.

    Returns:
        Indented JSON in UTF-8.
    """
    return json.dumps(config, indent=2, ensure_ascii=False).encode()


def _send_request(base_url: str, method: str, path: str, payload: Mapping[str, Any] | None, timeout: float) -> Reply:
    """Send one request. A new task goes the way of `IsolatedServer.submit`, since its body may name host paths."""
    handle = _handles_by_base_url.get(base_url)
    if handle is None:
        raise InputError(
            "base_url is not that of an IsolatedServer which this process has started or attached to",
            hint="read server.base_url after start(); it is empty before, and changes with each start",
        )
    if (method, path) == ("POST", "/api/tasks") and payload:
        return _submit_task(handle, payload)
    return handle.request(method, path, payload, timeout)


def _submit_task(handle: Handle, payload: Mapping[str, Any]) -> Reply:
    try:
        task_id = RunningServer(handle).submit(payload, payload.get("workspace_root") or "")
    except TaskRefused as refusal:
        return Reply(refusal.status, json.dumps({"error": refusal.cause}).encode())
    return Reply(200, json.dumps({"ok": True, "task_id": task_id}).encode())
