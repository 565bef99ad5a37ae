"""Field types for the Compose models. The YAML parser leaves every scalar a string, so each type parses a string."""

import re
import shlex
from collections.abc import Collection
from difflib import get_close_matches
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator

from orchestrator.text import one_line

MAX_ITEMS = 200
_NUMBER = r"\d{1,18}(?:\.\d{1,18})?"
_SECONDS_PER_UNIT = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION_TERM = f"({_NUMBER})({'|'.join(_SECONDS_PER_UNIT)})"
# Names are written to /etc/hosts and used in container and volume names.
_NAME = re.compile(r"[a-zA-Z0-9_][a-zA-Z0-9_.-]{0,252}")
_TRUE_LITERALS = "true", "yes", "on", "y"
_FALSE_LITERALS = "false", "no", "off", "n", ""


def shown(value: object) -> str:
    """Quote and truncate `value` for an error message."""
    return f"'{one_line(str(value), 80)}'"


def unknown_key(key: str, known_keys: Collection[str]) -> str:
    """Format the error message for `key`, with the most similar of `known_keys` as a suggestion."""
    matches = get_close_matches(key[:80].lower(), known_keys, n=1, cutoff=0.75)
    suggestion = f"; did you mean '{matches[0]}'?" if matches else ""
    return f"unknown key {shown(key)}{suggestion}"


def reject(feature: str, *, allowed: Collection[str] = ()) -> AfterValidator:
    """Return a validator that rejects a key unless its value is empty, false or one of `allowed`.

    `feature` is the subject and verb of the message, such as "GPUs are".
    """

    def check_value(value: Any) -> Any:
        if value and not (isinstance(value, str) and value.lower() in (*_FALSE_LITERALS, *allowed)):
            raise ValueError(f"{feature} not supported")
        return value

    return AfterValidator(check_value)


def require_string(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("expected a string")
    return value


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError(f"{shown(name)} is not a name of letters, digits, '_', '.' and '-'")
    return name


def normalize_container_path(path: str) -> str:
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if not path.startswith("/") or not parts or ".." in parts:
        raise ValueError(f"{shown(path)} is not an absolute path below /")
    return "/" + "/".join(parts)


def parse_list(value: Any) -> list[Any]:
    """Accept a list, or a single scalar as a list of one item."""
    if isinstance(value, dict):
        raise ValueError("expected a list")
    items = value if isinstance(value, list) else [value]
    if len(items) > MAX_ITEMS:
        raise ValueError(f"has more than the limit of {MAX_ITEMS} items")
    return items


def _parse_boolean(value: Any) -> bool:
    literal = require_string(value).lower()
    if literal not in (*_TRUE_LITERALS, *_FALSE_LITERALS):
        raise ValueError(f"expected true or false, got {shown(value)}")
    return literal in _TRUE_LITERALS


def _parse_named_entries(value: Any) -> Any:
    """Accept a mapping, or a list of its keys."""
    return value if isinstance(value, dict) else dict.fromkeys(map(require_string, parse_list(value)))


def _parse_variables(value: Any) -> Any:
    """Accept a mapping, or a list of NAME=VALUE strings. A bare NAME maps to None."""
    if not isinstance(value, dict):
        rows = value if isinstance(value, list) else [value]
        partitions = (require_string(row).partition("=") for row in rows)
        value = {name: text if separator else None for name, separator, text in partitions}
    if any(not name or "=" in name for name in value):
        raise ValueError("has a variable name that is empty or contains '='")
    return value


def _parse_command(value: Any) -> Any:
    """Split a string into arguments as Compose does: with shell quoting rules, but without running a shell."""
    return shlex.split(value) if isinstance(value, str) else value


def _parse_number(value: Any) -> float:
    text = require_string(value) or "0"
    if not re.fullmatch(rf"{_NUMBER}|\.\d{{1,18}}", text):
        raise ValueError(f"expected a number, got {shown(text)}")
    return float(text)


def _parse_byte_count(value: Any) -> int:
    text = require_string(value) or "0"
    match = re.fullmatch(rf"({_NUMBER}) ?(?:([kmgt])i?)?b?", text.strip().lower())
    if not match:
        raise ValueError(f"expected a size such as 512m or 2g, got {shown(text)}")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def _parse_seconds(value: Any) -> float:
    text = require_string(value) or "0"
    if text != "0" and not re.fullmatch(f"(?:{_DURATION_TERM}){{1,6}}", text):
        raise ValueError(f"expected a duration such as 30s or 1m30s, got {shown(text)}")
    return sum(float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in re.findall(_DURATION_TERM, text))


T = TypeVar("T")
ListOf = Annotated[tuple[T, ...], BeforeValidator(parse_list)]
NamedEntries = Annotated[dict[str, T], BeforeValidator(_parse_named_entries)]
Variables = Annotated[dict[str, str | None], BeforeValidator(_parse_variables)]
Arguments = Annotated[tuple[str, ...], BeforeValidator(_parse_command)]
Boolean = Annotated[bool, BeforeValidator(_parse_boolean)]
HostName = Annotated[str, AfterValidator(check_name)]
ContainerPath = Annotated[str, AfterValidator(normalize_container_path)]
# For these three, an empty string is 0, which selects the default as it does in Docker.
Number = Annotated[float, BeforeValidator(_parse_number)]
ByteCount = Annotated[int, BeforeValidator(_parse_byte_count)]
Seconds = Annotated[float, BeforeValidator(_parse_seconds)]
