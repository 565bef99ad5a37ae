"""Turns the value of each field into its type. A ValueError says what is wrong with it."""

import ast
import json
import os
import re
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from orchestrator.agent import ServerFields
from orchestrator.batch.tasks.faults import quoted
from orchestrator.batch.tasks.file.rows import Number
from orchestrator.options.fields import check_text

MAX_ID = 1_000
MAX_DESCRIPTION = 1_000_000
# Linux takes no single argument above 128 KiB.
MAX_COMMAND = 100_000
MAX_ITEMS = 1_000
MAX_TIMEOUT = 7 * 24 * 3600

# How spreadsheets, R, pandas and databases write an empty cell.
_NOTHING = frozenset({"", "-", "\\N", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "NaN", "nan"})
_DURATION = re.compile(r"\+?(\d+(?:[.,]\d+)?(?:e[+-]?\d+)?) ?(|s|secs?|seconds?|m|mins?|minutes?|h|hours?)")
_IMAGE_NAME = re.compile(
    r"(?:[a-zA-Z0-9][\w.-]*(?::\d+)?/)?[a-z0-9][a-z0-9._/-]*(?::\w[\w.-]*)?(?:@\w+:[0-9a-f]+)?", re.ASCII
)
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}


def is_nothing(value: object) -> bool:
    """Whether a value is empty, or one of the words that stand for that."""
    return value is None or value == [] or (isinstance(value, str) and value.strip() in _NOTHING)


def text(value: object, limit: int) -> str:
    if not isinstance(value, str):
        raise ValueError("must be text")
    if re.search("[\0\ud800-\udfff]", value):
        raise ValueError("holds a NUL or half of a surrogate pair")
    if len(value.encode()) > limit:
        raise ValueError(f"is longer than the limit of {limit:,} bytes")
    return str(value)


def command(value: object) -> str:
    if isinstance(value, Number):
        raise ValueError("must be a shell command, not a number")
    # A shell takes a carriage return as part of the last word on its line.
    return text(value, MAX_COMMAND).replace("\r\n", "\n").strip()


def seconds(value: object) -> float:
    written = value.strip().lower() if isinstance(value, str) else ""
    if not (match := _DURATION.fullmatch(re.sub(r"(?<=\d)[\s'_](?=\d{3})", "", written[:100]))):
        raise ValueError(f"must be a time such as 90, 90s, 15m or 2h, not {quoted(value)}")
    if not isinstance(value, Number) and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", match[1]):
        raise ValueError(f"{quoted(value)} may be a fraction or thousands; write it without a thousands separator")
    result = float(match[1].replace(",", ".")) * _SECONDS[match[2][:1]]
    if not 0 < result <= MAX_TIMEOUT:
        raise ValueError(f"must be above 0 and at most {MAX_TIMEOUT // 86400} days, not {quoted(value)}")
    return result


def items(value: object) -> tuple[str, ...]:
    """A list, or one text that holds a list: `a, b`, `a;b`, or `['a', 'b']` as pandas saves it."""
    if isinstance(value, str):
        written = text(value, MAX_COMMAND).strip()
        try:
            value = ast.literal_eval(written) if written.startswith("[") else re.split(r"[,;|\n]", written)
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            value = None
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise ValueError('must be a list of texts, such as ["a", "b"] or a, b')
    if len(value) > MAX_ITEMS:
        raise ValueError(f"has more than the limit of {MAX_ITEMS:,} items")
    return tuple(dict.fromkeys(text(item, MAX_COMMAND).strip() for item in value if item.strip()))


def patterns(value: object) -> tuple[str, ...]:
    """Paths or glob patterns in a workspace, each in its one spelling."""
    found = [PurePosixPath(item) for item in items(value)]
    for each in found:
        if each.is_absolute() or ".." in each.parts or not each.parts:
            raise ValueError(f"{quoted(each)} is not a path inside the workspace, such as tests/conftest.py")
    return tuple(dict.fromkeys(map(str, found)))


def expected(value: object) -> str:
    if isinstance(value, list):
        value = ", ".join(text(item, MAX_COMMAND) for item in value)
    written = text(json.dumps(value) if isinstance(value, bool) else value, MAX_COMMAND).strip()
    if not written.strip(string.punctuation + string.whitespace):
        raise ValueError(f"{quoted(written)} is only punctuation, which is not compared; score this task with a check")
    return written


def attachments(paths: Sequence[Path], workspace: Path | None) -> None:
    names: set[str] = set()
    for each in paths:
        if not os.path.isfile(each):
            raise ValueError(f"{quoted(each.name)} is not a file; a folder can be the task's 'workspace'")
        there = workspace and workspace / each.name
        if each.name in names or each.name.lower() == ".git" or (there and there != each and os.path.lexists(there)):
            raise ValueError(f"{quoted(each.name)} would overwrite another file at the top of the workspace")
        names.add(each.name)


def server_pairs(value: object) -> list[tuple[str, object]]:
    """The items of an object, which a cell holds as JSON."""
    try:
        table = json.loads(text(value, MAX_DESCRIPTION)) if isinstance(value, str) else plain(value)
    except (json.JSONDecodeError, RecursionError):
        table = None
    if not isinstance(table, Mapping):
        raise ValueError('must be a JSON object, such as {"name": "value"}')
    return list(table.items())


def server(pairs: Iterable[tuple[str, object]], known: ServerFields) -> dict[str, object]:
    fields: dict[str, object] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"has {quoted(name)} twice")
        if value is not None:
            check_text([name, value])
            fields[name] = known.checked(name, value)
    try:
        # As the run folder's definitions will give it back.
        return dict(json.loads(text(json.dumps(fields, allow_nan=False), MAX_DESCRIPTION)))
    except TypeError:
        raise ValueError("holds something that JSON cannot") from None


def plain(value: object) -> object:
    """A row's value with JSON's usual numbers and objects."""
    if isinstance(value, tuple):
        return {name: plain(item) for name, item in value}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return json.loads(value) if isinstance(value, Number) else value


def image(base: Path, value: object) -> str | Path:
    """The folder of a Dockerfile if there is such a folder, else an image's name."""
    written = text(value, MAX_ID).strip()
    full = base / os.path.expanduser(written)
    if os.path.isfile(full / "Dockerfile"):
        return full.resolve()
    if os.path.isdir(full):
        raise ValueError(f"{quoted(written)} is a folder with no Dockerfile; if it is an image's name, add its tag")
    if os.path.exists(full):
        raise ValueError(f"{quoted(written)} is a file; give the folder of a Dockerfile, or an image's name")
    top, slash, _ = written.partition("/")
    is_path = written.endswith("/") or (slash and ":" not in written and os.path.isdir(base / top))
    if is_path or not _IMAGE_NAME.fullmatch(written):
        raise ValueError(f"{quoted(written)} is neither a folder in {quoted(base)} nor a name such as debian:12")
    return written


def path(base: Path, resolve: Callable[[Path], Path], written: str) -> Path:
    """An existing path. Its last part stays as written, even for a link, since a check file goes in by that name."""
    full = base / os.path.expanduser(written)
    if not os.path.exists(full):
        slashes = "; separate folders with /" if "\\" in written else ""
        raise ValueError(f"{quoted(written)} does not exist (paths are relative to the task file{slashes})")
    return resolve(full) if full.name in ("", "..") else resolve(full.parent) / full.name
