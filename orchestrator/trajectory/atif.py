"""The conversion itself. The main thread is the trajectory, and each other thread is embedded in it."""

import io
import json
import logging
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from orchestrator.files import durable
from orchestrator.network.calls import CallRecord, ModelCall, ModelUse
from orchestrator.network.gateway.record.notices import CONTEXT, NOTICE
from orchestrator.network.gateway.record.prompts import Json
from orchestrator.trajectory.messages import ChatMessage
from orchestrator.trajectory.profile import MAIN, OTHER, SUBAGENT, UNKNOWN_AGENT, AgentProfile, FirstPrompt
from orchestrator.trajectory.requests import CallsReader, Exchange

SCHEMA = "ATIF-v1.7"
NO_REPLY = "the call had no reply when the attempt ended"
# A text this long is written once. Every safety call, for one, repeats a long system text.
_LONG = 2000
_RECENT_TURNS = 20
_EXTRA = {"call", "seconds", "status", "error", "refused", "finish", "empty"}
log = logging.getLogger(__name__)


def trajectory_of(
    calls: CallRecord | Path | Iterable[bytes],
    profile: AgentProfile = UNKNOWN_AGENT,
    *,
    session_id: str = "",
    instruction: str = "",
) -> dict[str, Any]:
    """A record, a calls file or its lines as an ATIF document. With no calls, `instruction` is its only step.

    A record is taken as of its last `read`. `encode` gives the file's bytes.
    """
    if isinstance(calls, Path):
        with calls.open("rb") as lines:
            return trajectory_of(lines, profile, session_id=session_id, instruction=instruction)
    if isinstance(calls, CallRecord):
        calls.write(buffer := io.BytesIO())
        calls = io.BytesIO(buffer.getvalue())
    reader, threads = CallsReader(), _Threads(profile)
    for exchange in reader.read(calls):
        threads.add(exchange)
    document = threads.document(instruction) | ({"session_id": session_id} if session_id else {})
    if reader.cut_at:
        document["notes"] = f"The record is damaged or past a limit: from call {reader.cut_at}, messages are missing."
    return document


def encode(trajectory: Json) -> bytes:
    return json.dumps(trajectory, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def keep_trajectory(target: Path, calls: Path, profile: AgentProfile, instruction: str) -> None:
    """Never raises: a trajectory can be made again from the calls, so no failure here may change an outcome."""
    try:
        record = calls if calls.exists() else io.BytesIO()
        document = trajectory_of(record, profile, session_id=target.parent.name, instruction=instruction)
        durable.replace(target, encode(document))
    except Exception as error:
        log.warning("could not write %s: %r", target, error)


class _Thread:
    """`written` is shared by all threads, and says where each long text first stands."""

    def __init__(self, name: str, kind: str, profile: AgentProfile, written: dict[str, str]) -> None:
        self.name, self.kind, self._profile, self._written = name, kind, profile, written
        self.task = ""
        self.steps: list[Json] = []
        self.calls: list[ModelCall] = []
        self._unanswered: dict[str, Json] = {}
        self._seen: set[tuple[str, str]] = set()
        self._history: int | None = None
        self._sent: set[tuple[str, str, str]] = set()
        self._is_past_task = False

    def add(self, exchange: Exchange) -> None:
        call, is_first = exchange.call, not self.calls
        answered = {message.answers for message in exchange.latest}
        self.calls.append(call)
        if is_first:
            self.task = _find_text(exchange, "user")
            # A task that opens with a notice's tag must not be folded away as context.
            self._is_past_task = not self.task
        for message in exchange.earlier:
            if is_first:
                self._add_message(message, call, **({"is_copied_context": True} if exchange.history else {}))
            elif message.role in ("system", "user") and (message.role, message.text) not in self._seen:
                # The agent has rewritten its history, as when it puts a summary in place of old turns.
                self._add_message(message, call, extra={"rewritten": True})
            elif self.awaits(message) and message.answers not in answered:
                self._add_message(message, call)
        # Another try at a call sends the same messages again, after the same history.
        if exchange.history not in (None, self._history):
            self._history, self._sent = exchange.history, set()
        keys = [(message.role, message.text, message.answers) for message in exchange.latest]
        for key, message in zip(keys, exchange.latest, strict=True):
            if key not in self._sent or self.awaits(message):
                self._add_message(message, call)
        self._sent.update(keys)
        self._add_turn(exchange.reply, call, **_facts(call))

    def is_repeated_question(self, exchange: Exchange) -> bool:
        """Return whether `exchange` asks this thread's question anew, with another nonce or timestamp."""
        is_question = self.kind not in (MAIN, SUBAGENT) and not exchange.call.has_tools
        return is_question and exchange.history == 0 and _find_text(exchange, "user") != self.task

    def awaits(self, message: ChatMessage) -> bool:
        return message.role == "tool" and message.answers in self._unanswered

    def _add_message(self, message: ChatMessage, call: ModelCall, **fields: Any) -> None:
        if message.role == "assistant":
            self._add_turn(message._replace(reasoning=self._once(message.reasoning)), call, **fields)
        elif message.role == "tool":
            step = self._unanswered.pop(message.answers, None)
            result: Json = {"source_call_id": message.answers} if step else {}
            # The output of a tool stays whole, since it is what a reader searches for.
            result["content"] = message.text if step and "metrics" in step else self._once(message.text)
            if message.is_error or self._profile.is_failure(message.text):
                result["extra"] = {"is_error": True}
            _observe(step or self._step("system", "", call, **fields), result)
        else:
            self._seen.add((message.role, message.text))
            if notice_kind := self._classify_notice(message):
                fields["extra"] = fields.get("extra", {}) | {"kind": notice_kind}
            elif message.role == "user":
                self._is_past_task = True
            self._step("system" if notice_kind else message.role, self._once(message.text), call, **fields)

    def _classify_notice(self, message: ChatMessage) -> str:
        """Return the kind of a message that the agent's runtime sent in the user role, or "" for any other."""
        if not self._is_past_task:
            return CONTEXT if message.notice_kind == NOTICE else message.notice_kind
        is_from_runtime = message.role == "user" and self._profile.writes_user_messages
        return message.notice_kind or (NOTICE if is_from_runtime else "")

    def _add_turn(self, message: ChatMessage, call: ModelCall, **fields: Any) -> None:
        is_own = "metrics" in fields
        step = self._step("agent", message.text if is_own else self._once(message.text), call, **fields)
        if message.reasoning:
            step["reasoning_content"] = message.reasoning
        for use in message.tool_uses:
            tool_call = {"tool_call_id": use.id, "function_name": use.name, "arguments": use.arguments}
            step.setdefault("tool_calls", []).append(tool_call)
            self._unanswered[use.id] = step

    def _step(self, source: str, message: str, call: ModelCall, **fields: Any) -> Json:
        step = {"step_id": len(self.steps) + 1, "timestamp": call.started_at.isoformat(), "source": source}
        self.steps.append(step := step | {"message": message, **fields})
        return step

    def _once(self, text: str) -> str:
        if len(text) < _LONG:
            return text
        if text in self._written:
            return f"[The same text as in {self._written[text]}.]"
        self._written[text] = f"step {len(self.steps) + 1} of {self.name}"
        return text

    def document(self) -> Json:
        agent = {"name": self._profile.name, "version": self._profile.version}
        if self.calls:
            agent["model_name"] = self.calls[0].model
        return {
            "schema_version": SCHEMA,
            "trajectory_id": self.name,
            "agent": agent,
            "steps": self.steps,
            "final_metrics": _totals(self.calls, len(self.steps)),
            "extra": {"kind": self.kind},
        }


class _Threads:
    def __init__(self, profile: AgentProfile) -> None:
        self._profile, self._written = profile, dict[str, str]()
        self._main = _Thread(MAIN, MAIN, profile, self._written)
        self._by_key: dict[str, _Thread] = {}
        self._by_task: dict[str, _Thread] = {}
        self._side_threads: list[_Thread] = []
        self._kinds = Counter[str]()
        self._tools: list[Json] = []
        self._first: FirstPrompt | None = None
        self._recent: deque[Json] = deque(maxlen=_RECENT_TURNS)

    def add(self, exchange: Exchange) -> None:
        if (thread := self._by_key.get(exchange.call.thread)) is None:
            thread = self._by_key[exchange.call.thread] = self._thread_for(exchange)
        elif thread.is_repeated_question(exchange):
            thread = self._by_key[exchange.call.thread] = self._start_side_thread(thread.kind, thread.task)
        thread.add(exchange)
        if thread.kind in (MAIN, SUBAGENT):
            self._recent.appendleft(thread.steps[-1])

    def _thread_for(self, exchange: Exchange) -> _Thread:
        messages, has_tools = exchange.earlier + exchange.latest, exchange.call.has_tools
        system, user = _find_text(exchange, "system"), _find_text(exchange, "user")
        # An agent that is out of time goes on without its tools, which the gateway counts as another thread.
        if user and user in self._by_task:
            return self._by_task[user]
        # With `previous_response_id`, a request has only the tools' results.
        if not user and any(map(self._main.awaits, messages)):
            return self._main
        # Before the model's first answer, a notice may be appended to the task itself.
        if self._first and user.startswith(self._first.user) and system == self._first.system:
            return self._main
        kind = self._profile.kind_of(first := FirstPrompt(system, user, has_tools))
        if has_tools and not kind and not self._main.calls:
            self._tools, self._first, thread = list(exchange.tools), first if user else None, self._main
        else:
            thread = self._start_side_thread(kind or (SUBAGENT if has_tools else OTHER), user)
        if has_tools:
            self._by_task[user] = thread
        return thread

    def _start_side_thread(self, kind: str, task: str) -> _Thread:
        """Create a thread, and reference it from the turn that most likely caused it."""
        self._kinds[kind] += 1
        thread = _Thread(f"{kind}-{self._kinds[kind]}", kind, self._profile, self._written)
        self._side_threads.append(thread)
        if self._recent:
            asked = next((s for s in self._recent if kind == SUBAGENT and _is_quoted(s, task)), self._recent[0])
            _observe(asked, {"subagent_trajectory_ref": [{"trajectory_id": thread.name}]})
        return thread

    def document(self, instruction: str) -> Json:
        main = self._main
        threads = [main, *self._side_threads]
        if not main.steps:
            # An agent with no tools has its conversation among the other calls.
            main = next((thread for thread in threads if thread.kind == OTHER), main)
            main.kind = MAIN
        main.steps = main.steps or [{"step_id": 1, "source": "user", "message": instruction}]
        document = main.document()
        document["final_metrics"] = _totals([call for thread in threads for call in thread.calls], len(main.steps))
        if self._tools:
            document["agent"]["tool_definitions"] = self._tools
        if others := [thread.document() for thread in self._side_threads if thread is not main]:
            document["subagent_trajectories"] = others
        return document


def _find_text(exchange: Exchange, role: str) -> str:
    """Return the text of the first message of `role` that is not a notice."""
    messages = chain(exchange.earlier, exchange.latest)
    return next((message.text for message in messages if message.role == role and not message.notice_kind), "")


def _is_quoted(step: Json, prompt: str) -> bool:
    """The record does not say who started a subagent, but its prompt quotes an argument of that tool call."""
    values = (value for call in step.get("tool_calls", ()) for value in call["arguments"].values())
    return any(isinstance(v, str) and len(v) >= 16 and v[:200] in prompt[:5000] for v in islice(values, 20))


def _observe(step: Json, result: Json) -> None:
    step.setdefault("observation", {"results": []})["results"].append(result)


def _facts(call: ModelCall) -> Json:
    """The fields of a step that was a model call."""
    metrics: Json = {"prompt_tokens": call.prompt_tokens, "completion_tokens": call.completion_tokens}
    metrics |= {"cached_tokens": call.cache_read_tokens} | (
        {} if call.cost_usd is None else {"cost_usd": call.cost_usd}
    )
    if more := call.model_dump(include={"cache_write_tokens", "estimated"}, exclude_defaults=True):
        metrics["extra"] = more
    extra = call.model_dump(include=_EXTRA, exclude_defaults=True)
    if call.status is None:
        extra |= {"seconds": call.silent_seconds, "error": NO_REPLY}
    if call.answered_by and call.answered_by != call.model:
        extra["asked_for"] = call.model
    return {"model_name": call.answered_by or call.model, "metrics": metrics, "llm_call_count": 1, "extra": extra}


def _totals(calls: Sequence[ModelCall], steps: int) -> Json:
    use = ModelUse.of([call for call in calls if call.status is not None])
    totals: Json = {"total_prompt_tokens": use.prompt_tokens, "total_completion_tokens": use.completion_tokens}
    totals |= {"total_cached_tokens": sum(call.cache_read_tokens for call in calls), "total_steps": steps}
    return totals | ({} if use.cost_usd is None else {"total_cost_usd": use.cost_usd})
