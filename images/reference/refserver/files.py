"""The server's paths, and atomic reads and writes of JSON files."""

import json
import os
import threading
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

Json = dict[str, Any]

SOURCE_DIRECTORY = Path(__file__).resolve().parents[1]
REPO_DIRECTORY = Path(os.environ.get("OUROBOROS_REPO_DIR") or SOURCE_DIRECTORY).resolve()
DATA_ROOT = Path(os.environ.get("OUROBOROS_DATA_DIR") or REPO_DIRECTORY.parent / "data").resolve()
SETTINGS_PATH = Path(os.environ.get("OUROBOROS_SETTINGS_PATH") or DATA_ROOT / "settings.json")
STATE_DIRECTORY = DATA_ROOT / "state"
RESULTS_DIRECTORY = DATA_ROOT / "task_results"
EVENTS_PATH = DATA_ROOT / "logs" / "events.jsonl"


def read_json(path: Path) -> Json:
    """Return the JSON object at `path`, or `{}` if the file is unreadable or contains anything else."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def write_json(path: Path, value: Json) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{threading.get_native_id()}")
    temporary_path.write_text(json.dumps(value, indent=2))
    temporary_path.replace(path)


def update_json(path: Path, **fields: Any) -> None:
    write_json(path, read_json(path) | fields)


def log_event(event_type: str) -> None:
    with EVENTS_PATH.open("a") as events_file:
        event = {"ts": get_timestamp(), "type": event_type, "pid": os.getpid()}
        events_file.write(json.dumps(event) + "\n")


def get_timestamp() -> str:
    return datetime.now(UTC).isoformat()


def generate_id() -> str:
    return os.urandom(8).hex()
