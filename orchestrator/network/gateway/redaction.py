"""Hides keys in whatever a provider sends back."""

import json
from collections.abc import Iterable, Iterator
from urllib.parse import quote

HIDDEN = b"[hidden]"
# Those of PHP, Java's Gson and .NET.
_OPTIONAL_ESCAPES = {"/": r"\/", "=": r"\u003d", "+": r"\u002B"}


class Keys:
    def __init__(self, keys: Iterable[str]) -> None:
        self._spellings: list[bytes] = []
        for key in keys:
            self.add(key)

    def add(self, key: str) -> None:
        """As it is written, and as JSON or a URL would quote it."""
        in_json = json.dumps(key)[1:-1]
        escaped = (in_json.replace(*pair) for pair in _OPTIONAL_ESCAPES.items())
        spellings = {each.encode() for each in (key, in_json, *escaped, quote(key, safe=""))}
        # Longest first, or a key that another begins with would leave the rest of that one in view.
        self._spellings = sorted({*self._spellings, *spellings}, key=len, reverse=True)

    def hide(self, text: bytes) -> bytes:
        for spelling in self._spellings:
            text = text.replace(spelling, HIDDEN)
        return text

    def hide_in_stream(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """One piece for each chunk, and a last one. Only an end that may be the start of a key is held back."""
        held = b""
        for chunk in chunks:
            text = held + chunk
            end = self._safe_end(text)
            held = text[end:]
            yield self.hide(text[:end])
        yield self.hide(held)

    def _safe_end(self, text: bytes) -> int:
        """The last place at which the text can be cut, with no key across the cut however the text goes on."""
        end, before = len(text), -1
        while end != before:
            before = end
            for spelling in self._spellings:
                at = text.find(spelling[:1], max(0, end - len(spelling) + 1), end)
                while at >= 0 and not spelling.startswith(text[at : at + len(spelling)]):
                    at = text.find(spelling[:1], at + 1, end)
                end = at if at >= 0 else end
        return end
