"""Validates request bodies, and rejects invalid ones with the same status codes as Ouroboros."""

import re
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from . import files, repo
from .files import Json

TASK_ID_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}"
FINALIZE_POLICY = "finalize_then_cancel"


class RequestError(Exception):
    """A rejected request. The handler responds with `status` and the JSON `body`."""

    def __init__(self, status: int, error: str, **fields: Any) -> None:
        self.status = status
        self.body = {"error": error, **fields}


def parse_task(body: Json) -> Json:
    """Validate the `body` of a submit request and return the task. Raise `RequestError` if it is invalid."""
    description = str(body.get("description") or "").strip()
    task_id = str(body.get("task_id") or files.generate_id())
    workspace = _resolve_workspace(str(body.get("workspace_root") or ""))
    memory_mode = body.get("memory_mode") or ("forked" if workspace else "shared")
    violations = {
        "description is required": not description,
        f"task_id must match {TASK_ID_PATTERN}": not re.fullmatch(TASK_ID_PATTERN, task_id),
        "memory_mode must be forked, empty or shared": memory_mode not in ("forked", "empty", "shared"),
        "a workspace task cannot use shared memory": workspace and memory_mode == "shared",
        "evolution tasks cannot be submitted": body.get("type") == "evolution",
        "subagents cannot be submitted": body.get("parent_task_id") or body.get("delegation_role") == "subagent",
    }
    for message, is_violated in violations.items():
        if is_violated:
            raise RequestError(400, message)
    deadline = _parse_deadline(body)
    return {
        "task_id": task_id,
        "type": "task",
        "description": description,
        "workspace_root": workspace,
        "memory_mode": memory_mode,
        "metadata": body.get("metadata") or {},
        "deadline": deadline,
        "deadline_at": datetime.fromtimestamp(deadline, UTC).isoformat() if deadline else "",
    }


def validate_cancel_request(task_id: str, body: Json) -> None:
    if not isinstance(body.get("cascade", False), bool):
        raise RequestError(400, "cascade must be a boolean", task_id=task_id)
    if body.get("stop_policy") not in (None, "", "immediate", FINALIZE_POLICY):
        raise RequestError(400, f"stop_policy must be immediate or {FINALIZE_POLICY}", task_id=task_id)


def validate_hurry_request(task_id: str, body: Json) -> None:
    if body.keys() - {"request_id"}:
        raise RequestError(400, "hurry takes only a request_id", task_id=task_id, reason_code="unexpected_fields")
    request_id = str(body.get("request_id") or "").strip()
    if not 0 < len(request_id) <= 128:
        raise RequestError(400, "request_id is required", task_id=task_id, reason_code="request_id_required")


def _resolve_workspace(path: str) -> str:
    if not path:
        return ""
    workspace = Path(path).resolve()
    for server_directory in (files.REPO_DIRECTORY, files.DATA_ROOT):
        if workspace.is_relative_to(server_directory) or server_directory.is_relative_to(workspace):
            raise RequestError(400, "workspace_root overlaps the server's clone or data root")
    if not repo.is_work_tree_root(workspace):
        raise RequestError(400, "workspace_root must be the top of a git work tree")
    return str(workspace)


def _parse_deadline(body: Json) -> float | None:
    """Return the deadline as a Unix timestamp, from `deadline_at` or else `timeout_sec`. None means no deadline."""
    try:
        if body.get("deadline_at"):
            return datetime.fromisoformat(body["deadline_at"]).timestamp()
        timeout = float(body.get("timeout_sec") or 0)
    except (TypeError, ValueError) as error:
        raise RequestError(400, f"invalid deadline_at or timeout_sec: {error}") from error
    return time.time() + timeout if timeout > 0 else None
