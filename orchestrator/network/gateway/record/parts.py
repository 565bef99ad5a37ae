"""Stores what is new in each request. A conversation sends all its earlier messages again at every round."""

import hashlib
import json
from typing import Any

from .prompts import Json

# The fields of a request that are long, and mostly the same from one call to the next.
FIELDS = ("system", "instructions", "tools", "functions", "messages", "input")


class Parts:
    """Numbers each message, tool and system text from 0, in the order in which they first appear."""

    def __init__(self) -> None:
        self._numbers: dict[bytes, int] = {}

    def pack(self, request: Json) -> bytes:
        """JSON with `new`, the parts that appear here first; `parts`, each long field as a part's number or as ranges
        of numbers; and `other`, the remaining fields."""
        new: list[bytes] = []

        def number(part: Any) -> int:
            text = json.dumps(part, separators=(",", ":")).encode()
            if (digest := hashlib.sha256(text).digest()) not in self._numbers:
                self._numbers[digest] = len(self._numbers)
                new.append(text)
            return self._numbers[digest]

        long = {name: value for name, value in request.items() if name in FIELDS}
        parts = {n: _ranges(list(map(number, v))) if isinstance(v, list) else number(v) for n, v in long.items()}
        rest = {"parts": parts, "other": {name: value for name, value in request.items() if name not in long}}
        return b'{"new":[%s],%s' % (b",".join(new), json.dumps(rest).encode()[1:])


def _ranges(numbers: list[int]) -> list[list[int]]:
    """Each as its first number and the one after its last."""
    ranges: list[list[int]] = []
    for number in numbers:
        if ranges and ranges[-1][1] == number:
            ranges[-1][1] += 1
        else:
            ranges.append([number, number + 1])
    return ranges


def unpack(packed: Json, known: list[Any]) -> Json:
    """The request as it was sent. `known` has the parts of all earlier requests, and gains the new ones."""
    known += packed["new"]
    return dict(packed["other"]) | {
        name: known[place] if isinstance(place, int) else [part for start, end in place for part in known[start:end]]
        for name, place in packed["parts"].items()
    }
