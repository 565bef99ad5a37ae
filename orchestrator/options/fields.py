"""The declaration of an option, and the types of option values."""

import errno
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, TypeAlias, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, FilePath

# Whether an option can change a score. If so, the run manifest records its `value` or its `effect`, such as a commit.
Score = Literal["no", "value", "effect"]
# Which value a cluster worker uses: the controller's, the controller's if it is set, or the worker's own. A path or a
# possible secret is `converted` before it is sent.
OnWorker = Literal["controller", "controller if set", "own", "converted"]

_BYTES_PER_UNIT = {"": 1, "b": 1} | {
    unit + suffix: 1024**power for power, unit in enumerate("kmgt", 1) for suffix in ("", "b", "ib")
}
_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
# Byte counts in the engine and nanosecond counts in clocks are signed 64-bit integers.
MAX_SIZE = 1 << 60
MAX_SECONDS = 10 * 365 * 86400
MAX_DEPTH = 50


class Group(BaseModel, frozen=True, defer_build=True):
    """Related options. The `title` of a subclass is the heading of its flags in `--help`."""


def option(default: Any, description: str, score: Score, worker: OnWorker = "controller", **constraints: Any) -> Any:
    """Declare a field of a `Group`. It becomes a keyword argument, a flag, a variable and a key of the TOML file.

    A callable `default` is a default factory. `constraints` are passed to `pydantic.Field`.
    """
    constraints["default_factory" if callable(default) else "default"] = default
    return Field(description=description, json_schema_extra={"score": score, "worker": worker}, **constraints)


def _parse_quantity(text: str, units: Mapping[str, int], example: str) -> float:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)\s*([a-z]*)", text.strip().lower())
    if not match or match[2] not in units:
        raise ValueError(f"expected a value such as {example}, got {text[:40]!r}")
    return float(match[1]) * units[match[2]]


def _parse_size(value: Any) -> Any:
    return int(_parse_quantity(value, _BYTES_PER_UNIT, "512m or 2g")) if isinstance(value, str) else value


def _parse_duration(value: Any) -> Any:
    return _parse_quantity(value, _SECONDS_PER_UNIT, "90s, 30m or 8h") if isinstance(value, str) else value


def require_min_size(min_size: str) -> AfterValidator:
    """Return a validator that rejects a byte count below `min_size`, such as "16m"."""

    def check_size(byte_count: int) -> int:
        if byte_count < _parse_size(min_size):
            raise ValueError(f"{byte_count} bytes is less than {min_size}; give a unit, as in 512m or 2g")
        return byte_count

    return AfterValidator(check_size)


def checked_path(value: Any) -> Any:
    """Expand `~` in a path, and raise ValueError if the system cannot resolve it. The path need not exist."""
    if not isinstance(value, str | os.PathLike):
        return value
    text = os.fspath(value)
    if not text:
        raise ValueError("the path is empty")
    try:
        path = Path(text).expanduser()
        # Paths are sent to the engine and stored in records as JSON.
        os.path.realpath(path).encode()
        path.stat()
    except RuntimeError:
        raise ValueError(f"there is no home directory for {text.partition('/')[0][:80]}") from None
    except UnicodeError:
        raise ValueError(f"the path {text[:200]!a} is not UTF-8, or resolves to one that is not") from None
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENAMETOOLONG):
            raise ValueError(f"cannot use the path {text[:200]}: {error.strerror}") from None
    return path


def check_text(value: Any, depth: int = 0) -> None:
    """Raise ValueError if `value` is nested too deeply, or any string in it contains a NUL or a surrogate."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    if isinstance(value, str) and re.search("[\0\ud800-\udfff]", value):
        raise ValueError("it is not UTF-8 text, or contains a NUL")
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple):
        for item in value:
            check_text(item, depth + 1)


def _parse_items(value: Any) -> Any:
    """Parse a list that is given as JSON, as comma-separated text or as one integer."""
    if not isinstance(value, str):
        return [value] if isinstance(value, int) else value
    if not value.startswith(("[", "{")):
        return [item.strip() for item in value.split(",") if item]
    try:
        parsed = json.loads(value)
    except RecursionError:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep") from None
    check_text(parsed)
    return parsed


def parse_pairs(value: Any) -> Any:
    """Parse a table that is given as `NAME=VALUE` items. A bare `NAME` maps to None."""
    items = _parse_items(value)
    if not isinstance(items, list | tuple):
        return items
    partitions = (str(item).partition("=") for item in items)
    return {name: text if separator else None for name, separator, text in partitions}


def _check_address(text: str) -> str:
    if not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}", text):
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:8080")
    return text


T = TypeVar("T")
InputT = TypeVar("InputT")
Address = Annotated[str, AfterValidator(_check_address)]

if TYPE_CHECKING:

    class Parsed(Generic[T, InputT]):
        """A field that stores a `T`, and whose constructor argument may also be an `InputT`.

        Type checkers take the argument type of a descriptor field from `__set__`. They do not look inside a union for
        it, so each optional type has its own alias.
        """

        def __get__(self, instance: object, owner: object) -> T: ...
        def __set__(self, instance: object, value: T | InputT) -> None: ...

    Items: TypeAlias = Parsed[tuple[T, ...], Iterable[T | Mapping[str, Any]] | T | str]
    Pairs: TypeAlias = Parsed[dict[str, T], Mapping[str, Any] | Iterable[str]]
    Size: TypeAlias = Parsed[int, str]
    Duration: TypeAlias = Parsed[float, str]
    OptionalDuration: TypeAlias = Parsed[float | None, str]
    Location: TypeAlias = Parsed[Path, str | os.PathLike[str]]
    OptionalLocation: TypeAlias = Parsed[Path | None, str | os.PathLike[str]]
    OptionalFile: TypeAlias = OptionalLocation
else:
    Items = Annotated[tuple[T, ...], BeforeValidator(_parse_items)]
    Pairs = Annotated[dict[str, T], BeforeValidator(parse_pairs)]
    Size = Annotated[int, BeforeValidator(_parse_size), Field(gt=0, le=MAX_SIZE)]
    Duration = Annotated[float, BeforeValidator(_parse_duration), Field(gt=0, le=MAX_SECONDS, allow_inf_nan=False)]
    OptionalDuration = Duration | None
    Location = Annotated[Path, BeforeValidator(checked_path), AfterValidator(lambda path: path.absolute())]
    OptionalLocation = Location | None
    OptionalFile = Annotated[FilePath, BeforeValidator(checked_path)] | None
