"""Compares an agent's final answer with the expected one, by the rules of the GAIA benchmark. Pure."""

import math
import re
import string
from decimal import Decimal, InvalidOperation

from orchestrator.batch.attempt.verdict import Verdict
from orchestrator.batch.records import Outcome
from orchestrator.text import one_line

_MARKER = re.compile(r"final answer[*_ \t]{0,8}:", re.IGNORECASE)
_MARKDOWN = "*`" + string.whitespace
_SEPARATOR = re.compile("[,;]")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_NO_UNITS = str.maketrans("", "", "$%,")


def judge_answer(reply: str, expected: str) -> Verdict:
    if not (answer := final_answer(reply)):
        return Verdict(Outcome.FAILED, "it gave no answer")
    if matches(answer, expected):
        return Verdict(Outcome.PASSED)
    return Verdict(Outcome.FAILED, f"it answered '{one_line(answer, 100)}', not '{one_line(expected, 100)}'")


def final_answer(reply: str) -> str:
    """The first line after the last `FINAL ANSWER:`, or the whole of a reply that has none."""
    *before, last = _MARKER.split(reply)
    return (last.lstrip(_MARKDOWN).partition("\n")[0] if before else last).strip(_MARKDOWN)


def matches(answer: str, expected: str) -> bool:
    if _number(expected) is not None:
        return _same(answer, expected)
    if _SEPARATOR.search(expected):
        given, wanted = _SEPARATOR.split(answer), _SEPARATOR.split(expected)
        return len(given) == len(wanted) and all(map(_same, given, wanted))
    return _folded(answer).translate(_NO_PUNCTUATION) == _folded(expected).translate(_NO_PUNCTUATION)


def _same(answer: str, expected: str) -> bool:
    if (number := _number(expected)) is not None:
        return _number(answer.translate(_NO_UNITS)) == number
    return _folded(answer) == _folded(expected)


def _number(text: str) -> Decimal | None:
    """`Infinity` and `Nan` are words: as numbers, the one would match any overflow and the other nothing."""
    try:
        # A float cannot tell apart whole numbers of 17 digits or more.
        return Decimal(text) if math.isfinite(float(text)) else None
    except (ValueError, InvalidOperation):
        return None


def _folded(text: str) -> str:
    return "".join(text.split()).lower()
