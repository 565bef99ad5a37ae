"""Keeps a data root away from the live server's, and keys out of it."""

import os
from collections.abc import Collection
from pathlib import Path

from orchestrator.errors import DataRootError
from orchestrator.files.tree import Tree
from orchestrator.files.untrusted_json import parse_json
from orchestrator.network.route import SHORTEST_KEY
from orchestrator.ouroboros.policy.secrets import secrets_among
from orchestrator.sandbox.data_root import OURS
from orchestrator.text import one_line

# Drivers put this file in a data root that they made, and may then export that root as OUROBOROS_DATA_DIR.
_BENCHMARK_MARKER = ".ouroboros_isolated_benchmark"
_LARGEST_COPY = 4 << 20


def live_folders() -> dict[str, Path]:
    """Where a live server on this machine may keep its data."""
    folders = {"the live server's data": Path(os.path.expanduser("~/Ouroboros/data"))}
    if app := os.environ.get("OUROBOROS_APP_ROOT"):
        folders["the live server's data under OUROBOROS_APP_ROOT"] = Path(app, "data")
    if data := os.environ.get("OUROBOROS_DATA_DIR"):
        folders["the live server's OUROBOROS_DATA_DIR"] = Path(data)
    return {
        what: folder
        for what, folder in folders.items()
        if not any(os.path.exists(folder / marker) for marker in (_BENCHMARK_MARKER, OURS))
    }


def file_to_mask(root: Path, settings: Path) -> str | None:
    """The name of the caller's settings file in the data root, if it lies there. No task may read or change it."""
    given, real = Path(os.path.abspath(settings)), settings.resolve()
    if not any(path.resolve().is_relative_to(root) for path in (given, *given.parents)):
        return None
    # Only the top folder stays out of the mount, and a link or a second name may lead into the rest.
    if real.parent != root or (given.is_symlink() and given.parent.resolve() == root) or _has_other_names(real):
        raise DataRootError(
            f"the settings file {given} lies in the data root where it cannot be hidden from tasks",
            hint=f"move it out of {root}, or make it a plain file directly in it",
        )
    return real.name


def _has_other_names(path: Path) -> bool:
    return path.exists() and path.stat().st_nlink > 1


def secrets_in_json(content: bytes | None) -> set[str]:
    stored = parse_json((content or b"").removeprefix(b"\xef\xbb\xbf"))
    return secrets_among(stored) if isinstance(stored, dict) else set()


def refuse_stray_keys(root: Path, masked: str | None, secrets: Collection[str]) -> None:
    """Refuse a data root whose top folder has a copy of a key, such as an editor's backup of the settings."""
    if not root.is_dir():
        return
    data = Tree(root)
    wanted = [secret.encode() for secret in secrets if len(secret) >= SHORTEST_KEY]
    for entry in data.walk(skip=lambda e: not e.is_file or e.name == masked or e.stat.st_size > _LARGEST_COPY):
        content = data.read(entry.name, _LARGEST_COPY) or b""
        if ("settings" in entry.name.lower() and secrets_in_json(content)) or any(key in content for key in wanted):
            raise DataRootError(
                f"{root / one_line(entry.name)} holds a key, and tasks can read the data root",
                hint=f"move that file out of {root}",
            )
