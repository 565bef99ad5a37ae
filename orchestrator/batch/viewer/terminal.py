"""One attempt as lines for a terminal. Every line from a sandbox is indented, so none can pass for a heading."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from orchestrator.batch.records import Attempt, Evidence, Outcome
from orchestrator.batch.report import words
from orchestrator.batch.report.evidence import MAX_RECORD_BYTES, TITLES, excerpt, facts
from orchestrator.batch.report.summary import Run
from orchestrator.errors import InputError
from orchestrator.network.gateway.record.notices import CLOCK, CONTEXT
from orchestrator.text import one_line, printable
from orchestrator.trajectory.conversation import Conversation, Turn, TurnThread, cut
from orchestrator.trajectory.profile import SUBAGENT

_TEXT, _FILE, _FILE_BYTES = 1200, 4000, 1 << 20
_CHARACTERS_A_LINE = 30
_DEEPEST = 8


class OutputLine(NamedTuple):
    """`style` is heading, error, dim or empty."""

    text: str
    style: str = ""


def choose(run: Run, unfinished: list[Attempt], name: str) -> Attempt:
    """The attempt with this id. For a task's id, the one that stands, and among repeats the first that did not pass."""
    every = [*run.attempts, *unfinished]
    if of_task := [attempt for attempt in (*run.current, *run.standing, *unfinished) if attempt.id == name]:
        return next(
            (each for each in of_task if each.outcome is not Outcome.PASSED and run.is_current(each)), of_task[0]
        )
    match [each for each in every if each.attempt == name] or [each for each in every if each.attempt.startswith(name)]:
        case [attempt]:
            return attempt
        case []:
            state = "has had no attempt yet" if name in run.manifest.tasks else "is neither a task nor an attempt"
            some = ", ".join(list(dict.fromkeys(one_line(attempt.id, 40) for attempt in every))[:8])
            raise InputError(f"{one_line(name)} {state} in {run.folder}", hint=some and f"one such as {some}")
    raise InputError(f"several attempts begin with {name}", hint="more of the id")


def lines_of(
    run: Run, attempt: Attempt, conversation: Conversation, *, full: bool, is_finished: bool = True
) -> Iterator[OutputLine]:
    """The conversation comes before the files and the reason, since the end is what stays on the screen."""
    outcome = attempt.outcome if is_finished else "unfinished"
    state = _state(run, attempt) if is_finished else outcome
    yield OutputLine(f"{one_line(run.label(attempt.key))}: {state} (attempt {attempt.attempt})", "heading")
    known = {"Time": words.duration(attempt.seconds), "Cost": words.money(attempt.cost_usd, attempt.cost_final)}
    if is_finished:
        yield OutputLine(" · ".join(f"{label} {value}" for label, value in (known | facts(attempt)).items()), "dim")
    yield from _Transcript(conversation, full).lines()
    for kind in dict.fromkeys([Evidence.BUILD_LOG, Evidence.SETUP_LOG, Evidence.SERVER_LOG, *TITLES]):
        went_wrong = attempt.outcome is Outcome.ERROR or attempt.crashed
        if full or kind in (Evidence.PATCH, Evidence.ANSWER, Evidence.CHECK_LOG) or went_wrong:
            yield from _file(run.folder, attempt, kind, full)
        if kind is Evidence.ANSWER:
            for title, text in run.criteria(attempt).items():
                yield from (OutputLine(""), OutputLine(title, "heading"), *_quoted(text, "  "))
    yield OutputLine("")
    reason = printable(attempt.reason).replace("\n", "\n  ")
    yield OutputLine(f"{outcome}{reason and ': '}{reason}", "heading" if outcome is Outcome.PASSED else "error")
    if others := [each for each in run.attempts if each.id == attempt.id and each.attempt != attempt.attempt]:
        listed = ", ".join(f"{each.attempt} ({_state(run, each)})" for each in others)
        yield OutputLine(f"Other attempts: {listed}", "dim")


def _state(run: Run, attempt: Attempt) -> str:
    return ", ".join(filter(None, (attempt.outcome, attempt.revision, run.role(attempt))))


def _short(text: str, length: int) -> str:
    """Many short lines fill a screen long before they reach the length."""
    lines, half = text.split("\n"), length // _CHARACTERS_A_LINE // 2
    ends = "\n".join(lines[:half]), "\n".join(lines[-half:])
    return cut(text, min(length, 2 * max(1, *map(len, ends))) if len(lines) > 2 * half else length)


def _file(folder: Path, attempt: Attempt, kind: Evidence, full: bool) -> Iterator[OutputLine]:
    if found := excerpt(folder, attempt, kind, MAX_RECORD_BYTES if full else _FILE_BYTES):
        yield OutputLine("")
        yield OutputLine(TITLES[kind] + (f" (less {found[1]:,} bytes)" if found[1] else ""), "heading")
        yield from _quoted(found[0] if full else _short(found[0], _FILE), "  ")


def _quoted(text: str, margin: str, style: str = "") -> Iterator[OutputLine]:
    return (OutputLine(margin + line, style) for line in (text.rstrip("\n").split("\n") if text else ()))


class _Transcript:
    def __init__(self, conversation: Conversation, full: bool) -> None:
        self._conversation, self._full = conversation, full
        self._begun: dict[str, list[TurnThread]] = defaultdict(list)
        for thread in conversation.threads[1:]:
            self._begun[thread.parent].append(thread)

    def lines(self) -> Iterator[OutputLine]:
        yield from _quoted(self._conversation.note, "  ", "error")
        if not self._conversation.threads:
            yield OutputLine("No model call was recorded.", "dim")
        for thread in self._conversation.threads[:1] + self._begun[""]:
            yield from self._thread(thread, 0)

    def _thread(self, thread: TurnThread, depth: int) -> Iterator[OutputLine]:
        margin = "    " * depth
        if not (self._full or thread.kind == SUBAGENT or thread is self._conversation.threads[0]) or depth > _DEEPEST:
            for last in thread.turns[-1:]:
                yield OutputLine(f"{margin}{thread.id}: {one_line(last.error or last.text, 100)}", _tone(last, "dim"))
            return
        for turn in thread.turns:
            yield from self._turn(turn, margin)
            for other in self._begun.get(turn.id, ()):
                yield from self._thread(other, depth + 1)

    def _turn(self, turn: Turn, margin: str) -> Iterator[OutputLine]:
        if turn.note in (CLOCK, CONTEXT) and not self._full:
            yield OutputLine(f"{margin}{turn.id} · {turn.note}: {one_line(turn.text, 100)}", "dim")
            return
        parts = [turn.id, turn.source, f"at {words.duration(turn.at)}", turn.note, turn.model]
        if turn.seconds is not None:
            parts += [words.duration(turn.seconds), "{:,} in, {:,} out".format(*turn.tokens) if turn.tokens else ""]
            parts.append(words.money(turn.usd) if turn.usd else "")
        yield OutputLine("")
        yield OutputLine(margin + " · ".join(filter(None, parts)), "heading")
        if turn.source == "system" and not self._full:
            yield OutputLine(f"{margin}  │ {one_line(turn.text, 100)}", "dim")
        else:
            yield from self._text(turn.reasoning, f"{margin}  ~ ", "dim")
            yield from self._text(turn.text, f"{margin}  │ ")
        yield from self._text(turn.error, f"{margin}  ! ", "error")
        for tool in turn.tools:
            yield OutputLine(f"{margin}  {tool.name}{' (failed)' * tool.failed}", "error" if tool.failed else "heading")
            yield from self._text(tool.input, f"{margin}  > ")
            if tool.output is None:
                yield OutputLine(f"{margin}  No result reached the model.", "dim")
            yield from self._text(tool.output or "", f"{margin}  < ", "error" if tool.failed else "dim")

    def _text(self, text: str, margin: str, style: str = "") -> Iterator[OutputLine]:
        return _quoted(text if self._full else _short(text, _TEXT), margin, style)


def _tone(turn: Turn, usual: str) -> str:
    return "error" if turn.went_wrong else usual
