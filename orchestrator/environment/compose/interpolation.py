"""Compose's variable interpolation: `$NAME`, `${NAME}`, `${NAME:-default}` and the related forms."""

import re
from collections.abc import Callable

from orchestrator.environment.compose.document import MAX_DEPTH, MAX_FILE_BYTES, unset
from orchestrator.text import one_line

_NAME = "[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(
    rf"""\$(?:
        (?P<escaped>\$)
        | (?P<bare_name>{_NAME})
        | \{{ (?P<braced_name>{_NAME}) (?: \}} | (?P<operator>:?[-+?]) )
        | (?P<malformed>\{{)
    )""",
    re.VERBOSE,
)
_BRACE = re.compile("[{}]")


def interpolate(text: str, get_variable: Callable[[str], str | None], depth: int = 0) -> str:
    """Substitute variables as Compose does, except that one with no value and no default raises ValueError."""
    if depth > MAX_DEPTH:
        raise ValueError(f"has variables nested more than {MAX_DEPTH} deep")
    parts = []
    position = 0
    character_count = 0
    while match := _REFERENCE.search(text, position):
        if match["malformed"]:
            raise ValueError(f"has a malformed variable at '{one_line(text[match.start() :], 40)}'; write $$ for a $")
        parts.append(text[position : match.start()])
        position = match.end()
        name = match["bare_name"] or match["braced_name"]
        value = "$" if match["escaped"] else get_variable(name)
        if operator := match["operator"]:
            end = _find_closing_brace(text, position)
            operand = text[position:end]
            position = end + 1
            is_set = bool(value) if operator.startswith(":") else value is not None
            if operator.endswith("+"):
                value = interpolate(operand, get_variable, depth + 1) if is_set else ""
            elif not is_set:
                value = interpolate(operand, get_variable, depth + 1) if operator.endswith("-") else None
        if value is None:
            raise unset(name)
        character_count += len(value)
        if character_count > MAX_FILE_BYTES:
            raise ValueError(f"expands past the limit of {MAX_FILE_BYTES:,} characters")
        parts.append(value)
    return "".join(parts) + text[position:]


def _find_closing_brace(text: str, start: int) -> int:
    open_count = 1
    for brace in _BRACE.finditer(text, start):
        open_count += 1 if brace[0] == "{" else -1
        if not open_count:
            return brace.start()
    raise ValueError("has a ${ that is never closed; write $$ for a $")
