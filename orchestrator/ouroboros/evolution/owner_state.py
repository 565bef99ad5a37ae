"""Gives a data root an owner, without whom the server does not evolve."""

import json
import os
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from orchestrator.files.subfolder import inside
from orchestrator.files.tree import Tree
from orchestrator.ouroboros.evolution.campaign import CAMPAIGN, STATE, read_state

_OWNER = {"owner_chat_id": 1}


def seed_owner_state(data_root: Path | str, *, evolution_enabled: bool = False) -> None:
    """Add an owner to a server's state file, which evolution requires. Other fields in the file are kept.

    Args:
        data_root: The data root of a server that has not started yet. It is created if necessary.
        evolution_enabled: Also open a campaign, whose cycles run consecutively once the server boots.
    """
    root = Path(data_root)
    root.mkdir(parents=True, exist_ok=True)
    # A root caller's files must go to the user that a running sandbox was given the directory for.
    data = Tree(root, (root / inside(root, "")).stat().st_uid if os.getuid() == 0 else None)
    state = _make_default_state() | read_state(root, STATE) | _OWNER
    if evolution_enabled:
        now = _get_timestamp()
        campaign = {
            "schema_version": 1,
            "id": secrets.token_hex(4),
            "status": "active",
            "source": "benchmark",
            "objective": "Use the evidence from benchmark tasks to improve Ouroboros on your own.",
            **dict.fromkeys(("started_at", "updated_at"), now),
            **dict.fromkeys(("cycles_done", "absorbed_cycles_done"), 0),
        }
        data.write(inside(root, CAMPAIGN), json.dumps(campaign).encode())
        state["evolution_mode_enabled"] = True
    data.write(inside(root, STATE), json.dumps(state).encode())


def write_owner_state(data: Tree, state_files: Mapping[str, str]) -> None:
    """Seed a data root with `state_files`, which the checkout's own function wrote, or with ours if there are none."""
    paths = {f"state/{name}": content for name, content in state_files.items()}
    if STATE not in paths:
        seed_owner_state(data.root)
        return
    # The state file comes last, since it marks the data root as seeded.
    for path in sorted(paths, key=lambda path: path == STATE):
        if not data.exists(path):
            data.write(path, paths[path].encode(errors="replace"))


def complete_legacy_seed(data: Tree) -> None:
    """Add what Ouroboros v7 requires to a state file that has only an owner, as earlier releases wrote it."""
    state = read_state(data.root, STATE)
    if state.get("owner_chat_id") and state.keys() <= {*_OWNER, "evolution_mode_enabled"}:
        data.write(STATE, json.dumps(_make_default_state() | state).encode())


def _make_default_state() -> dict[str, Any]:
    """Return the fields without which Ouroboros v7 refuses a state file that it did not write."""
    return {
        "session_id": secrets.token_hex(16),
        "created_at": _get_timestamp(),
        **dict.fromkeys(("evolution_mode_enabled", "evolution_owner_stopped", "bg_consciousness_enabled"), False),
        **dict.fromkeys(("owner_id", "owner_external_id", "owner_external_chat_id")),
    }


def _get_timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
