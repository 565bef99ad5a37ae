"""JSON that a sandbox has written."""

import json
import math
import re
from typing import Any

from orchestrator.errors import LimitExceeded

MAX_NESTING = 100
# Each empty list takes three bytes to send and twenty times that to hold.
MAX_BRACKETS = 2_000_000
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


def _finite(text: str) -> float | None:
    return number if math.isfinite(number := float(text)) else None


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        insides = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [item for inside in insides for item in inside if isinstance(item, dict | list)]
    return bool(level)


def parse_json(data: bytes) -> Any:
    """A sandbox's JSON, or None if it is not JSON. It can be written out again: no NaN, no half of a character."""
    brackets = data.count(b"[") + data.count(b"{")
    if brackets > MAX_BRACKETS:
        raise LimitExceeded(f"JSON from a sandbox is over the limit of {MAX_BRACKETS:,} lists and objects")
    try:
        value = json.loads(data.decode(errors="replace"), parse_float=_finite, parse_constant=_finite)
        if brackets > MAX_NESTING and _is_too_deep(value):
            return None
        if _SURROGATE.search(data):
            return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
        return value
    except (ValueError, RecursionError):
        return None
