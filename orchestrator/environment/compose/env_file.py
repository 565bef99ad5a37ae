"""Parses env files by Compose's rules.

python-dotenv gives other values for the same file: it expands variables inside single quotes, does not expand `$NAME`,
and skips a malformed line.
"""

import re
from collections.abc import Mapping

from orchestrator.environment.compose.document import MAX_CHARACTERS
from orchestrator.environment.compose.interpolation import interpolate

_BLANKS_AND_COMMENTS = re.compile(r"(?:\s|#[^\n]*)*+")
_ASSIGNMENT = re.compile(
    r"""(?:export[ \t]+)? (?P<name>[\w.\[\]-]+) [ \t]*
    (?:
        [=:] [ \t]*+ (?:
            '(?P<single_quoted>(?:[^'\\]|\\.)*)' [^\n]*
            | "(?P<double_quoted>(?:[^"\\]|\\.)*)" [^\n]*
            | (?!['"]) (?P<unquoted>[^\n]*)
        )
        | $
    )""",
    re.VERBOSE | re.MULTILINE | re.DOTALL,
)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", '"': '"', "$": "$$"}


def parse_env_file(text: str, variables: Mapping[str, str]) -> dict[str, str]:
    """Return the assignments in `text`. Interpolation uses `variables` first, then the earlier assignments."""
    assignments: dict[str, str] = {}

    def get_variable(name: str) -> str | None:
        return variables.get(name, assignments.get(name))

    character_count = 0
    position = _skip_blanks_and_comments(text, 0)
    while position < len(text):
        match = _ASSIGNMENT.match(text, position)
        if not match:
            line_number = text.count("\n", 0, position) + 1
            raise ValueError(f"line {line_number} is not NAME=VALUE")
        if match["single_quoted"] is not None:
            value = match["single_quoted"].replace("\\'", "'")
        elif match["double_quoted"] is not None:
            value = interpolate(_decode_escapes(match["double_quoted"]), get_variable)
        elif match["unquoted"] is not None:
            value = interpolate(match["unquoted"].partition(" #")[0].strip(), get_variable)
        else:
            value = get_variable(match["name"])
        if value is not None:
            assignments[match["name"]] = value
            character_count += len(value)
        if character_count > MAX_CHARACTERS:
            raise ValueError(f"expands past the limit of {MAX_CHARACTERS:,} characters")
        position = _skip_blanks_and_comments(text, match.end())
    return assignments


def _skip_blanks_and_comments(text: str, position: int) -> int:
    match = _BLANKS_AND_COMMENTS.match(text, position)
    return match.end() if match else position


def _decode_escapes(text: str) -> str:
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[0]), text)
