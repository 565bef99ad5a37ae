"""Clears from a data root what one server has left there that would harm the next."""

import json

from orchestrator.files.tree import Entry, Tree
from orchestrator.ouroboros.api.pauses import FINAL
from orchestrator.ouroboros.evolution.campaign import NO_CHAT_TURN, REQUEST, end_requested_cycle, read_state

# Every container numbers its processes alike, so the server would kill its own for leftovers of the last run.
# Ouroboros v7 also adopts no commit while it has a record that it cannot settle, such as one from a task's image.
_PROCESSES = (
    "state/worker_pids.json",
    "state/process_ledger.jsonl",
    "state/server_process.json",
    "state/server_port",
    "state/owned_processes.json",
    "state/owned_processes.pending/",
)
# The server creates it with mode 700, and refuses a copy that has another mode.
_PEER_SOCKET_DIRECTORY = "state/peer"
# The server waits up to 90 s for a lock file whose holder is gone. Elsewhere, a `.lock` file is a task's own.
_HAVE_LOCKS = ("locks", "logs", "memory", "state", "task_results")
_LARGEST_LOCK = 1024
_QUEUE = "state/queue_snapshot.json"
_RESULTS = "task_results"
_CANCELLED = {"status": "cancelled", "result": "The task had not ended when the snapshot was taken."}


def clear_leftovers(data: Tree) -> None:
    """Drop the locks and process ids of a data root that no server is using."""

    def holds_no_locks(entry: Entry) -> bool:
        return entry.path.partition("/")[0] not in _HAVE_LOCKS or entry.path == "task_results/artifacts"

    for entry in data.walk(skip=holds_no_locks, max_bytes=float("inf")):
        is_lock = entry.name.endswith(".lock") and entry.stat.st_size <= _LARGEST_LOCK
        if entry.is_file and (is_lock or entry.path.startswith(_PROCESSES)):
            data.remove(entry.path)
    data.remove(_PEER_SOCKET_DIRECTORY)


def make_idle(data: Tree) -> None:
    """Drop the locks and process ids of the server that a copy was taken from, and keep its tasks from going on.

    A server that stores its task records in a database is left its queue. It holds those tasks at its next boot,
    because of `NO_CHAT_TURN`, and `Routes.cancel_paused_tasks` then cancels them.
    """
    clear_leftovers(data)
    data.remove(REQUEST)
    results = data.walk(skip=lambda entry: _RESULTS not in (entry.path, entry.path.rpartition("/")[0]))
    if record_paths := [entry.path for entry in results if entry.name.endswith(".json")]:
        data.remove(_QUEUE)
    for path in record_paths:
        task = read_state(data.root, path)
        if task and str(task.get("status")) not in FINAL:
            # The real server shows a task as running for as long as its artifacts are awaited.
            awaited = task.get("artifact_status") in ("pending", "finalizing")
            data.write(path, json.dumps(task | _CANCELLED | ({"artifact_status": ""} if awaited else {})).encode())
    end_requested_cycle(data)
    data.write(NO_CHAT_TURN, b"")
