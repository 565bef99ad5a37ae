"""A trajectory as a page or a terminal shows it. No text in it can act on either."""

import json
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from orchestrator.network.gateway.record.notices import CLOCK, CONTEXT, NOTICE
from orchestrator.text import one_line, printable
from orchestrator.trajectory.profile import MAIN, SUBAGENT
from orchestrator.trajectory.schema import AtifFacts, AtifMetrics, AtifPart, AtifResult, AtifStep, AtifTrajectory

# The lengths to which texts are cut, one after the other, until a conversation fits.
_LENGTHS = (50_000, 10_000, 3000, 1000, 300)
_SYSTEM_LENGTH = 600
_TURN_OVERHEAD = 150
_CUT_OFF = {"length", "max_tokens", "max_output_tokens"}
_NO_FACTS, _NO_METRICS = AtifFacts(), AtifMetrics()


@dataclass(frozen=True)
class ToolRun:
    """`output` is None if none was sent to the model."""

    name: str
    input: str
    output: str | None = None
    failed: bool = False


@dataclass(frozen=True)
class Turn:
    """`id` is like `main.3`. `at` is in seconds from the first turn. Only a model call has `seconds`.

    `source` is agent, user, system or notice. Context facts and clocks are system turns, named by their `note`.
    """

    id: str
    source: str
    text: str
    at: float = 0
    seconds: float | None = None
    model: str = ""
    tokens: tuple[int, int] | None = None
    usd: float | None = None
    reasoning: str = ""
    error: str = ""
    note: str = ""
    tools: tuple[ToolRun, ...] = ()

    def texts(self) -> list[str]:
        used = (text for tool in self.tools for text in (tool.name, tool.input, tool.output or ""))
        return [self.reasoning, self.text, self.error, *used]

    @property
    def went_wrong(self) -> bool:
        return bool(self.error) or any(tool.failed for tool in self.tools)


@dataclass(frozen=True)
class TurnThread:
    """`parent` is the turn during which it began, if that is known."""

    id: str
    kind: str
    parent: str
    turns: list[Turn]


@dataclass(frozen=True)
class Conversation:
    """The main thread comes first, and each other after the one that has its parent."""

    threads: list[TurnThread] = field(default_factory=list)
    note: str = ""

    def turns(self) -> Iterator[Turn]:
        return (turn for thread in self.threads for turn in thread.turns)


def conversation_of(trajectory: AtifTrajectory, room: int | None = None) -> Conversation:
    """With `room`, about so many characters of it: long texts lose their middle, and then turns are left out."""
    documents = [trajectory]
    for document in documents:
        documents += document.subagent_trajectories or ()
    start = min((s.timestamp.timestamp() for each in documents for s in each.steps if s.timestamp), default=0)
    threads: dict[str, tuple[TurnThread, dict[str, AtifStep]]] = {}
    parents: dict[str | None, str] = {}
    for document in documents:
        name = one_line(document.trajectory_id or "", 60) if threads else MAIN
        while not name or name in threads:
            name += f"-{len(threads)}"
        kind = (one_line((document.extra or _NO_FACTS).kind, 30) or SUBAGENT) if threads else MAIN
        own = {f"{name}.{number}": step for number, step in enumerate(document.steps, 1)}
        threads[name] = TurnThread(name, kind, parents.get(document.trajectory_id, ""), []), own
        for id, step in own.items():
            for result in _results(step):
                parents |= {each.trajectory_id: id for each in result.subagent_trajectory_ref or ()}
    steps = {id: step for _, own in threads.values() for id, step in own.items()}
    # A large run's report keeps few turns of each attempt, and making the others would take most of its time.
    turn = cache(lambda id: _turn(id, steps[id], start))
    kept = {id: turn(id) for id in steps} if room is None else _fitting(steps, list(threads[MAIN][1]), turn, room)
    for thread, own in threads.values():
        thread.turns.extend(kept[id] for id in own if id in kept)
    lost = f" {len(steps) - len(kept):,} of {len(steps):,} turns are left out." if len(kept) < len(steps) else ""
    shown = [thread for thread, _ in threads.values() if thread.turns or room is None]
    return Conversation(shown, (printable(trajectory.notes or "") + lost).strip())


def _source(step: AtifStep) -> str:
    if step.source in ("agent", "user"):
        return step.source
    return NOTICE if (step.extra or _NO_FACTS).kind == NOTICE else "system"


def _get_note(step: AtifStep) -> str:
    facts = step.extra or _NO_FACTS
    if facts.kind in (CLOCK, CONTEXT):
        return facts.kind
    if facts.rewritten:
        return "put into the history"
    return "from an earlier call" if step.is_copied_context else ""


def _is_call(step: AtifStep) -> bool:
    return step.source == "agent" and not step.is_copied_context


def _results(step: AtifStep) -> list[AtifResult]:
    return step.observation.results if step.observation else []


def _error(step: AtifStep) -> str:
    facts = step.extra or _NO_FACTS
    if facts.error or not _is_call(step):
        return facts.error if facts.status in (None, 0, 200) else f"{facts.status}: {facts.error}"
    if facts.finish in _CUT_OFF:
        return "the reply was cut off at the model's limit of tokens"
    return f"the reply is empty ({facts.finish or 'no reason is given'})" if facts.empty else ""


def _went_wrong(step: AtifStep) -> bool:
    return bool(_error(step)) or any(result.extra and result.extra.is_error for result in _results(step))


def _turn(id: str, step: AtifStep, start: float) -> Turn:
    facts, metrics = step.extra or _NO_FACTS, step.metrics or _NO_METRICS
    return Turn(
        id=id,
        source=_source(step),
        text=_text(step.message),
        at=round(step.timestamp.timestamp() - start, 3) if step.timestamp else 0,
        seconds=facts.seconds if _is_call(step) else None,
        model=one_line(step.model_name or "", 100),
        tokens=(metrics.prompt_tokens, metrics.completion_tokens or 0) if metrics.prompt_tokens else None,
        usd=metrics.cost_usd,
        reasoning=printable(step.reasoning_content or ""),
        error=printable(_error(step)),
        note=_get_note(step),
        tools=_tool_runs(step),
    )


def _tool_runs(step: AtifStep) -> tuple[ToolRun, ...]:
    runs, places = list[ToolRun](), dict[str, int]()
    for call in step.tool_calls or ():
        places[call.tool_call_id] = len(runs)
        runs.append(ToolRun(one_line(call.function_name, 100), printable(_arguments(call.arguments))))
    for result in _results(step):
        if result.content is not None:
            if (place := places.pop(result.source_call_id or "", len(runs))) == len(runs):
                runs.append(ToolRun("result", ""))
            failed = (result.extra or _NO_FACTS).is_error
            runs[place] = ToolRun(runs[place].name, runs[place].input, _text(result.content), failed)
    return tuple(runs)


def _arguments(arguments: dict[str, Any]) -> str:
    """Commands and file contents as they were meant, without JSON's escapes. Those of several lines come last."""
    lines = []
    for name, value in arguments.items():
        match value:
            case ["sh" | "bash" as shell, "-c" | "-lc" as flag, str(text)]:
                name = f"{name} ({shell} {flag})"
            case [*words] if name in ("cmd", "command") and all(isinstance(word, str) for word in words):
                text = shlex.join(words)
            case _:
                text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        lines.append(f"{name}:\n{text}" if "\n" in text else f"{name}: {text}")
    return "\n".join(sorted(lines, key=lambda line: "\n" in line))


def _text(content: str | list[AtifPart]) -> str:
    parts = [content] if isinstance(content, str) else [part.text or f"[{part.type}]" for part in content]
    return printable("\n".join(parts))


def _fitting(steps: dict[str, AtifStep], main: list[str], turn: Callable[[str], Turn], room: int) -> dict[str, Turn]:
    """The turns that fit, by id."""
    length = _LENGTHS[-1]
    if (spare := room - len(steps) * _TURN_OVERHEAD) >= 0:
        lengths = [len(text) for id, step in steps.items() if _source(step) != "system" for text in turn(id).texts()]
        length = next((most for most in _LENGTHS if sum(min(each, most) for each in lengths) <= spare), length)
    # A failure is explained by the task, the last turns and the errors, more than by the rest.
    task, kept = [id for id in main if steps[id].source == "user"][:1], dict[str, Turn]()
    latest_first = [id for id in reversed(main) if _get_note(steps[id]) not in (CLOCK, CONTEXT)]
    failed = (id for id in reversed(steps) if _went_wrong(steps[id]))
    for id in (*task, *latest_first[:3], *failed, *latest_first, *steps):
        if room > 0 and id not in kept:
            most = min(length, _SYSTEM_LENGTH) if _source(steps[id]) == "system" else length
            kept[id] = _cut_turn(turn(id), most)
            room -= _TURN_OVERHEAD + sum(map(len, kept[id].texts()))
    return kept


def _cut_turn(turn: Turn, length: int) -> Turn:
    tools = (replace(t, input=cut(t.input, length), output=t.output and cut(t.output, length)) for t in turn.tools)
    text, reasoning, error = (cut(each, length) for each in (turn.text, turn.reasoning, turn.error))
    return replace(turn, text=text, reasoning=reasoning, error=error, tools=tuple(tools))


def cut(text: str, length: int) -> str:
    """Its start and its end, with a line between them that says what is missing."""
    if len(text) <= length + 50:
        return text
    half = length // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters are left out …]\n{text[-half:]}"
