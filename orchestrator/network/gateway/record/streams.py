"""Assembles the events of a streamed reply into the JSON body that the same call returns without streaming."""

import json
from contextlib import suppress
from typing import Any

from .prompts import Json, objects

# A stream sends these fields in fragments. It repeats any other string whole.
_FRAGMENTED_FIELDS = {
    "arguments",
    "content",
    "input",
    "partial_json",
    "reasoning",
    "reasoning_content",
    "refusal",
    "summary",
    "text",
    "thinking",
}
_FINAL_RESPONSE_EVENTS = ("response.completed", "response.incomplete", "response.failed")
# The field of an output item that each delta event of the Responses format extends.
_ITEM_DELTA_FIELDS = {
    "response.function_call_arguments.delta": "arguments",
    "response.custom_tool_call_input.delta": "input",
}


def parse_json(text: bytes) -> Any:
    """Return the JSON value in `text`, or None if it is invalid."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_constant=str)
    return None


class StreamAssembler:
    """Accepts events of Chat Completions, Responses, Anthropic's Messages and Ollama's native chat."""

    def __init__(self) -> None:
        self.is_complete = False
        self._body: Json = {}
        self._output_items: dict[int, Json] = {}

    def add_event(self, event: Json) -> None:
        kind = str(event.pop("type", ""))
        # A malformed event is left out of the record. The client still receives it.
        with suppress(AttributeError, TypeError, LookupError):
            if kind == "error":
                self._body["error"] = event.get("error") or event
            elif kind.startswith("response."):
                self._add_responses_event(kind, event)
            elif kind:
                self._add_messages_event(kind, event)
            elif "done" in event and "choices" not in event:
                self._add_ollama_frame(event)
            else:
                self._add_chat_chunk(event)

    def build_body(self) -> Any:
        body = self._body
        if self._output_items and not body.get("output"):
            body = body | {"output": list(self._output_items.values())}
        return _join_fragments(body)

    def _add_chat_chunk(self, chunk: Json) -> None:
        for choice in objects(chunk.get("choices")):
            choice["index"] = choice.get("index", 0)
            choice["message"] = choice.pop("delta", None)
            self.is_complete |= bool(choice.get("finish_reason"))
        _merge_delta(self._body, chunk)

    def _add_messages_event(self, kind: str, event: Json) -> None:
        if kind == "message_start":
            _merge_delta(self._body, event["message"])
        elif kind in ("content_block_start", "content_block_delta"):
            delta = event.get("content_block") or {k: v for k, v in event["delta"].items() if k != "type"}
            _merge_delta(self._body, {"content": [{**delta, "index": event["index"]}]})
        elif kind == "message_delta":
            _merge_delta(self._body, {**event["delta"], "usage": event.get("usage")})
        elif kind == "message_stop":
            self.is_complete = True

    def _add_responses_event(self, kind: str, event: Json) -> None:
        """Track the output items too: a stream may be cut, or its final event may omit them."""
        if isinstance(event.get("response"), dict):
            self._body = event["response"]
            self.is_complete |= kind in _FINAL_RESPONSE_EVENTS
        elif kind in ("response.output_item.added", "response.output_item.done"):
            self._output_items[event["output_index"]] = {**event["item"]}
        elif kind in _ITEM_DELTA_FIELDS:
            _merge_delta(self._output_items[event["output_index"]], {_ITEM_DELTA_FIELDS[kind]: event["delta"]})
        elif kind == "response.output_text.delta":
            part = {"index": event.get("content_index", 0), "type": "output_text", "text": event["delta"]}
            _merge_delta(self._output_items[event["output_index"]], {"content": [part]})

    def _add_ollama_frame(self, frame: Json) -> None:
        """Ollama sends each tool call whole, with its arguments as an object that must not be merged."""
        self.is_complete |= frame["done"] is True
        tool_calls = frame.get("message", {}).pop("tool_calls", None)
        _merge_delta(self._body, frame)
        if tool_calls:
            self._body["message"].setdefault("tool_calls", []).extend(objects(tool_calls))


class _Fragments(list[str]):
    """Joined once at the end, since joining at each event would take quadratic time."""


def _merge_delta(target: Json, delta: Json) -> None:
    for name, value in delta.items():
        if isinstance(value, str) and name in _FRAGMENTED_FIELDS:
            if not isinstance(target.get(name), _Fragments):
                target[name] = _Fragments()
            target[name].append(value)
        elif isinstance(value, dict):
            _merge_delta(target.setdefault(name, {}), value)
        elif isinstance(value, list):
            for item in objects(value):
                call_id = item.get("id") if name == "tool_calls" else None
                _merge_delta(_find_or_add_item(target.setdefault(name, []), item.get("index"), call_id), item)
        # Some providers repeat a tool call's `id` and `name` as empty strings in later fragments.
        elif value is not None and (value != "" or name not in target):
            target[name] = value


def _find_or_add_item(items: list[Json], index: Any, call_id: Any = None) -> Json:
    """Return the last item with `index`. A new `call_id` starts a new item: some providers use index 0 for all."""
    found = None if index is None else next((item for item in reversed(items) if item.get("index") == index), None)
    if found is None or (call_id and found.get("id") and found["id"] != call_id):
        found = {}
        items.append(found)
    return found


def _join_fragments(value: Any) -> Any:
    if isinstance(value, list):
        return "".join(value) if isinstance(value, _Fragments) else [_join_fragments(item) for item in value]
    if not isinstance(value, dict):
        return value
    joined = {name: _join_fragments(item) for name, item in value.items()}
    if isinstance(value.get("partial_json"), _Fragments):
        text = joined.pop("partial_json")
        arguments = parse_json(text.encode(errors="replace"))
        joined["input"] = (text or {}) if arguments is None else arguments
    return joined
