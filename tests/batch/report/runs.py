"""Writes run folders for the reports to read."""

import uuid
from datetime import UTC, datetime

from orchestrator.batch.records import MANIFEST, RESULTS, Attempt, Manifest
from tests.support.files import evidence_path

START = datetime(2027, 1, 2, 9, tzinfo=UTC)
HOSTILE = '=1+1 </script><!--<script><img src=x onerror="document.title=1"> ]]> \x1b[2J\x00\uffff ``[a](b) @all'


def attempt(id, outcome="passed", files=None, **fields):
    defaults = {"checked": outcome != "completed", "started_at": START, "seconds": 10, "cost_usd": 0.25}
    return Attempt(attempt=uuid.uuid4().hex[:12], id=id, outcome=outcome, **defaults | fields), files or {}


def write_run(folder, attempts, **manifest):
    folder.mkdir(parents=True)
    tasks = {}
    with (folder / RESULTS).open("w", encoding="utf-8") as ledger:
        for record, files in attempts:
            tasks[record.id] = "digest"
            ledger.write(record.model_dump_json() + "\n")
            for kind, content in files.items():
                path = evidence_path(folder, record, kind)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content if isinstance(content, bytes) else content.encode())
    tasks |= manifest.pop("tasks", {})
    (folder / MANIFEST).write_bytes(Manifest(created_at=START, tasks=tasks, **manifest).model_dump_json().encode())
    return folder
