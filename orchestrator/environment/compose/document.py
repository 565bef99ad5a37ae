"""Reads and parses a Compose file within size limits. Invalid input raises ValueError."""

import re
from pathlib import Path
from typing import TypeAlias

import yaml

from orchestrator.text import one_line

MAX_FILE_BYTES = 256 << 10
MAX_VALUES = 100_000
MAX_CHARACTERS = 4 << 20
MAX_DEPTH = 50

Value: TypeAlias = "str | list[Value] | dict[str, Value] | None"
_TAG_PREFIX = "tag:yaml.org,2002:"


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    """Read a UTF-8 file of at most `limit` bytes, and normalize its line endings."""
    try:
        if not path.is_file():
            raise ValueError("is not a file" if path.exists() else "is missing")
        with path.open("rb") as file:
            content = file.read(limit + 1)
        if len(content) > limit:
            raise ValueError(f"is over the limit of {limit:,} bytes")
        text = content.decode("utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise ValueError("is not UTF-8 text") from None
    if "\0" in text:
        raise ValueError("is not UTF-8 text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_yaml(text: str) -> Value:
    """Parse YAML, leaving scalars as strings. PyYAML's YAML 1.1 types would make `no` false and `22:22` a number."""
    value_count = 0
    character_count = 0

    def convert_node(node: yaml.Node, depth: int) -> Value:
        nonlocal value_count, character_count
        value_count += 1
        character_count += len(node.value)
        if depth > MAX_DEPTH:
            raise RecursionError
        if value_count > MAX_VALUES or character_count > MAX_CHARACTERS:
            raise ValueError(f"expands past the limit of {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters")
        location = f"line {node.start_mark.line + 1}"
        if node.tag in (f"{_TAG_PREFIX}null", "!reset"):
            return None
        if not node.tag.startswith((_TAG_PREFIX, "!override")) or "python/" in node.tag:
            raise ValueError(f"{location}: unknown tag {one_line(node.tag, 40)}")
        if isinstance(node, yaml.ScalarNode):
            if re.search("[\0\ud800-\udfff]", node.value):
                raise ValueError(f"{location}: contains a NUL or an unpaired surrogate")
            return str(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [convert_node(item, depth + 1) for item in node.value]
        explicit: dict[str, Value] = {}
        merged: dict[str, Value] = {}
        for key, item in node.value:
            name = convert_node(key, depth + 1)
            value = convert_node(item, depth + 1)
            location = f"line {key.start_mark.line + 1}"
            if key.tag == f"{_TAG_PREFIX}merge":
                for mapping in reversed(value) if isinstance(value, list) else [value]:
                    if not isinstance(mapping, dict):
                        raise ValueError(f"{location}: only mappings can be merged")
                    merged |= mapping
            elif not isinstance(name, str):
                raise ValueError(f"{location}: a key must be a string")
            elif name in explicit:
                raise ValueError(f"{location}: '{one_line(name, 80)}' is given twice")
            else:
                explicit[name] = value
        return merged | explicit

    try:
        # PyYAML's C loader overflows its stack on deep nesting.
        root = yaml.compose(text, yaml.SafeLoader)
        return convert_node(root, 0) if root else None
    except RecursionError:
        raise ValueError(f"is nested more than {MAX_DEPTH} deep") from None
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ValueError(f"is not YAML: {line}{one_line(str(error.problem))}") from None
    except yaml.YAMLError as error:
        raise ValueError(f"is not YAML: {one_line(str(error))}") from None


def unset(name: str) -> ValueError:
    """Return the error for a variable `name` that has no value."""
    return ValueError(f"needs the variable {one_line(name, 80)}; give it with --env {one_line(name, 80)}=VALUE")
