"""The owner's state file. As in Ouroboros v7, evolution stays disabled if the file has no identity fields."""

from pathlib import Path

from . import files
from .files import Json

STATE_PATH = files.STATE_DIRECTORY / "state.json"
_IDENTITY_FIELDS = ("session_id", "created_at")
_CONTROL_FIELDS = ("evolution_mode_enabled", "evolution_owner_stopped", "bg_consciousness_enabled", "owner_id")


def make_default_state() -> Json:
    return {
        "session_id": files.generate_id(),
        "created_at": files.get_timestamp(),
        **dict.fromkeys(_CONTROL_FIELDS, False),
        "owner_id": None,
    }


def seed_owner_state(data_root: Path) -> None:
    state = make_default_state() | {"owner_chat_id": 1, "seeded_by": "checkout"}
    files.write_json(data_root / "state" / STATE_PATH.name, state)


def initialize_state() -> None:
    if not STATE_PATH.exists():
        files.write_json(STATE_PATH, make_default_state())


def list_unconfirmed_controls() -> list[str]:
    state = files.read_json(STATE_PATH)
    if not all(state.get(name) for name in _IDENTITY_FIELDS):
        return list(_CONTROL_FIELDS)
    return [name for name in _CONTROL_FIELDS if name not in state]


def get_state_quality() -> Json:
    unconfirmed = list_unconfirmed_controls()
    return {"quality": "unavailable" if unconfirmed else "current", "unconfirmed": unconfirmed}
