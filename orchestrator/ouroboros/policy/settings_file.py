"""Reads and writes a settings file, strictly and within limits."""

import hashlib
import json
import math
import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.errors import SettingsError
from orchestrator.ouroboros.policy.values import MAX_DEPTH
from orchestrator.text import one_line

MAX_BYTES = 1 << 20
_TOKEN = re.compile(
    r'(?P<string>"(?:[^"\\]|\\.)*+"?)(?P<is_name>\s*+:)?|[{}\[\]]|(?P<number>NaN|Infinity|\d[\d.eE+-]*)'
)


def read_regular_file(path: Path) -> bytes:
    """One byte more than the limit at most, so that `parse` can tell that it was passed."""
    try:
        # Without O_NONBLOCK, opening a FIFO waits for a writer.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise unreadable(path, "not a regular file")
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise unreadable(path, error.strerror or str(error)) from error


def unreadable(source: object, cause: str) -> SettingsError:
    return SettingsError(f"cannot read the settings in {source}: {cause}")


def parse(raw: bytes, source: object) -> dict[str, Any]:
    """No error quotes a value, or is chained to one that holds the text: it may be a key."""
    if len(raw) > MAX_BYTES:
        raise unreadable(source, f"it is larger than {MAX_BYTES >> 20} MiB")
    settings = None
    try:
        content = raw.decode("utf-8-sig")
        settings = json.loads(content)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise unreadable(source, f"line {line}: not UTF-8; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise unreadable(source, f"{where}: not JSON ({error.msg}); it allows no comment or trailing comma") from None
    except (RecursionError, ValueError):
        pass  # too deep, or a number too long: the scan finds the line
    _refuse_what_json_lets_through(content, source)
    if not isinstance(settings, dict):
        raise SettingsError(f"the settings in {source} must be a JSON object")
    return settings


def _refuse_what_json_lets_through(content: str, source: object) -> None:
    open_scopes: list[set[str]] = []
    for token in _TOKEN.finditer(content):
        fault = ""
        if token[0] in ("{", "["):
            open_scopes.append(set())
            if len(open_scopes) > MAX_DEPTH:
                fault = f"nested more than {MAX_DEPTH} levels deep"
        elif token[0] in ("}", "]"):
            open_scopes.pop()
        elif token["is_name"]:
            name = json.loads(token["string"])
            if name in open_scopes[-1]:
                fault = f"{one_line(name, 80)} is set twice"
            open_scopes[-1].add(name)
        elif token["number"] and not math.isfinite(float(token["number"])):
            fault = "NaN or an infinite number"
        if fault:
            line = content.count("\n", 0, token.start()) + 1
            raise unreadable(source, f"line {line}: {fault}")


def checked_overrides(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Overrides as a file would hold them, under a file's limits."""
    for name, value in overrides.items():
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError, RecursionError):
            raise SettingsError(f"the value set for {one_line(name, 80)} cannot be written as JSON") from None
    return parse(json.dumps(dict(overrides)).encode(), "--set")


def serialise(settings: Mapping[str, Any]) -> bytes:
    return json.dumps(settings, indent=2, sort_keys=True).encode() + b"\n"


def sha256(raw: bytes) -> str:
    return hashlib.sha256(raw).hexdigest()


def checked_digest(expected: str | None, authoritative: bool) -> str:
    """`expected_settings_sha256` in normal form, or "" for none."""
    digest = (expected or "").strip().lower()
    if digest and not re.fullmatch("[0-9a-f]{64}", digest):
        raise SettingsError("expected_settings_sha256 must be a lowercase SHA-256 digest")
    if digest and not authoritative:
        raise SettingsError("expected_settings_sha256 requires settings_authoritative_env")
    return digest
