"""Searches all of a run's trajectories. There is no index, so a search goes on in short steps."""

import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from orchestrator.batch.records import Attempt
from orchestrator.batch.report.evidence import Recording
from orchestrator.trajectory.conversation import Conversation

_SECONDS_A_STEP = 0.25
_TURNS_SHOWN = 3
_AROUND = 70


def search(folder: Path, attempts: Sequence[Attempt], start: int, text: str, *, system: bool) -> dict[str, Any]:
    """The attempts from `start` that have the text, in any letter case, and `next`, from which to go on."""
    pattern, deadline = re.compile(re.escape(text), re.I), time.monotonic() + _SECONDS_A_STEP
    # JSON spells such a word as it is, so a file that lacks it need not be parsed.
    word = max(re.findall("[a-z0-9_]+", text.lower()), key=len, default="").encode()
    found, place = [], start
    while place < len(attempts) and (place == start or time.monotonic() < deadline):
        attempt, place = attempts[place], place + 1
        recording = Recording(folder, attempt)
        if word in recording.data.lower() and (hits := list(_hits(recording.conversation(), pattern, system))):
            found.append({"attempt": attempt.attempt, "count": len(hits), "turns": hits[:_TURNS_SHOWN]})
    return {"found": found, "next": place, "total": len(attempts)}


def _hits(conversation: Conversation, pattern: re.Pattern[str], system: bool) -> Iterator[dict[str, str]]:
    for turn in conversation.turns():
        if (system or turn.source != "system") and (
            match := next(filter(None, map(pattern.search, turn.texts())), None)
        ):
            around = match.string[max(0, match.start() - _AROUND) : match.end() + _AROUND]
            yield {"turn": turn.id, "text": around}
