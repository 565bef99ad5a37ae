"""Text from users and sandboxes, made safe to show or to compare."""

import re

# Control characters other than tab and newline, lone surrogates, and the overrides that reorder a line.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out every character that a terminal would act on."""
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, width: int = 200) -> str:
    """`printable`, on a single line of at most `width` characters."""
    line = printable(" ".join(text[: width * 4].split()))
    return line if len(line) <= width else line[: width - 1] + "…"


def portless(text: str) -> str:
    """Without the port of each URL on loopback, since a local model may get another each time that it starts."""
    return re.sub(r"(?<=//)(127\.0\.0\.1|localhost|\[::1\]):\d+", r"\1", text)
