"""Separates a user message's own text from the notices that an agent's runtime sends in the user role.

Notices change between retries, rounds and providers. They are recognized by their opening tag, never by their wording.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

CLOCK, CONTEXT, NOTICE = "clock", "context", "notice"
TIMESTAMP = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,9})?)?"
# For a chat template that rejects consecutive user messages, the runtime joins them with a horizontal rule.
_RULE = r"\n\n---\n\n"
_OPENINGS = {
    # One bracketed line that contains a timestamp.
    CLOCK: rf"\[[^\[\]\n]{{0,80}}?{TIMESTAMP}[^\[\]\n]{{0,200}}\](?={_RULE}|\Z)",
    CONTEXT: r"\[CONTEXT_[A-Z]",
    NOTICE: r"\[(?:SYSTEM|HOST)[ _][A-Z]{2}",
}
_OPENING = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _OPENINGS.items()))
_SEPARATOR = re.compile(rf"{_RULE}(?=\Z|{'|'.join(_OPENINGS.values())})")
_END_MARKER = re.compile(r"^\[END (?:SYSTEM|HOST) [A-Z ]{1,40}(\d{0,9})\]$", re.MULTILINE)
# Bounds the work and memory for one text block, whose content a task controls.
_MAX_SPLITS = 100


class Segment(NamedTuple):
    """Part of a user message. `kind` is `CLOCK`, `CONTEXT` or `NOTICE`, or empty for the message's own text."""

    text: str
    kind: str = ""


def split_notices(blocks: Iterable[str]) -> Iterator[Segment]:
    """Split the text `blocks` of one user message. Adjacent blocks of its own text are joined with a newline."""
    segments = (Segment(text, _classify_text(text)) for block in blocks for text in _split_block(block) if text)
    for kind, group in groupby(segments, key=lambda segment: segment.kind):
        if kind:
            yield from group
        else:
            yield Segment("\n".join(segment.text for segment in group))


def _find_notice_end(text: str) -> int:
    """Return the index after the end marker of the notice that opens `text`, or 0 if there is no such marker.

    If the notice or the task quotes a marker, the real one has a higher number, as in `[END SYSTEM NOTICE 2]`.
    """
    if _classify_text(text) != NOTICE:
        return 0
    marker = max(_END_MARKER.finditer(text), key=lambda match: int(match[1] or 0), default=None)
    return marker.end() if marker else 0


def _split_block(block: str) -> Iterator[str]:
    if end := _find_notice_end(block):
        yield block[:end]
        block = block[end:].lstrip("\n")
    yield from _SEPARATOR.split(block, maxsplit=_MAX_SPLITS)


def _classify_text(text: str) -> str:
    match = _OPENING.match(text)
    return (match and match.lastgroup) or ""
