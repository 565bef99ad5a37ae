"""Task records and artifacts. As in Ouroboros v7, the records are rows of a database in the data root."""

import hashlib
import json
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

from . import files, ledger, repo
from .admission import RequestError
from .files import Json

PATCH_NAME = "workspace.patch"


def _execute_sql(statement: str, *parameters: str) -> list[Json]:
    """Run one statement, and return the records that it selects."""
    with closing(sqlite3.connect(files.STATE_DIRECTORY / "current.sqlite")) as database, database:
        database.execute("PRAGMA synchronous = OFF")
        database.execute("CREATE TABLE IF NOT EXISTS tasks (id TEXT PRIMARY KEY, record TEXT)")
        return [json.loads(record) for (record,) in database.execute(statement, parameters)]


def read_record(task_id: str) -> Json:
    """Return the record of `task_id`, or `{}` if there is none."""
    records = _execute_sql("SELECT record FROM tasks WHERE id = ?", task_id)
    return records[0] if records else {}


def create_record(task: Json) -> None:
    if read_record(task["task_id"]):
        raise RequestError(409, f"task_id already exists: {task['task_id']}")
    record: Json = task | {
        "status": "scheduled",
        "result": "Task accepted.",
        "reason_code": "",
        "artifacts": [],
        "ts": files.get_timestamp(),
        "artifact_status": "pending" if task["workspace_root"] else "",
    }
    _execute_sql("INSERT INTO tasks VALUES (?, ?)", task["task_id"], json.dumps(record))


def update_record(task_id: str, **fields: Any) -> None:
    record = read_record(task_id) | fields
    _execute_sql("UPDATE tasks SET record = ? WHERE id = ?", json.dumps(record), task_id)


def read_record_with_costs(task_id: str, *, settled: bool) -> Json:
    if record := read_record(task_id):
        return record | ledger.get_cost_fields(task_id, settled=settled)
    raise RequestError(404, "task not found")


def list_records(statuses: list[str]) -> list[Json]:
    """Return the records that have one of `statuses`, oldest first. An empty list selects all records."""
    records = _execute_sql("SELECT record FROM tasks ORDER BY rowid")
    return [record for record in records if not statuses or record["status"] in statuses]


def collect_artifacts(task: Json) -> Json:
    """Store a workspace's changes as a patch; return the fields that describe it."""
    if not task["workspace_root"] or not Path(task["workspace_root"]).is_dir():
        return {}
    patch = repo.diff_uncommitted_changes(Path(task["workspace_root"]))
    patch_path = files.RESULTS_DIRECTORY / task["task_id"] / PATCH_NAME
    patch_path.parent.mkdir(exist_ok=True)
    patch_path.write_bytes(patch)
    artifact = {
        "kind": "workspace_patch",
        "name": PATCH_NAME,
        "size": len(patch),
        "status": "ready",
        "sha256": hashlib.sha256(patch).hexdigest(),
    }
    return {"artifact_status": "ready_with_changes" if patch else "ready_no_changes", "artifacts": [artifact]}


def read_artifact(task_id: str, name: str) -> bytes:
    artifacts = read_record(task_id).get("artifacts", [])
    if name not in [artifact["name"] for artifact in artifacts]:
        raise RequestError(404, "artifact not found")
    return (files.RESULTS_DIRECTORY / task_id / name).read_bytes()
