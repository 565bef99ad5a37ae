"""Reads a value of a setting, a state file or a reply, whatever its type."""

import json
from collections.abc import Mapping
from typing import Any

from orchestrator.errors import SettingsError

MAX_DEPTH = 32


def text(value: object) -> str:
    return str(value or "").strip()


def count(value: object) -> int:
    """A number that the server wrote; 0 for anything else."""
    try:
        return int(value) if isinstance(value, int | float | str) else 0
    except (ValueError, OverflowError):
        return 0


def field_of(record: object, *path: str) -> str:
    """The text at `path`; empty if there is none."""
    for name in path:
        record = record.get(name) if isinstance(record, Mapping) else None
    return record if isinstance(record, str) else ""


def is_on(value: object) -> bool:
    return text(value).lower() in {"true", "1", "yes", "on"}


def is_off(value: object) -> bool:
    return str(value).strip().lower() in {"false", "0", "no", "off"}


def unpacked(value: Any) -> Any:
    """The object or list that a string holds as JSON; any other value as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            return json.loads(value)
        except ValueError:
            return value
        except RecursionError:
            raise too_deep() from None
    return value


def too_deep() -> SettingsError:
    return SettingsError(f"a setting or variable holds JSON that is nested more than {MAX_DEPTH} levels deep")
