"""Renders a step of a script as a provider's reply: one JSON body, or the stream that adds up to it."""

import json
import time
import uuid
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from orchestrator.demo.steps import Step

Json = dict[str, Any]
_INPUT_TOKENS, _OUTPUT_TOKENS = 100, 10
_FRAGMENT_COUNT = 3


class ModelReply(NamedTuple):
    """The same reply as a JSON `body`, and as the `frames` of a stream."""

    body: Json
    frames: list[str]
    stream_type: str = "text/event-stream"


def build_chat_reply(step: Step, request: Json, cost: float | None) -> ModelReply:
    """Build a Chat Completions reply. A tool that `request` declares as `custom` is called as one."""
    message: Json = {"role": "assistant", "content": step.get("say", "")}
    deltas: list[Json] = [{"role": "assistant", "content": ""}]
    deltas += [{"content": fragment} for fragment in _split_text(message["content"])]
    if "tool" in step:
        kind, field = ("custom", "input") if _has_custom_tools(request) else ("function", "arguments")
        arguments = _serialize_arguments(step)
        call = {"id": _create_id("call"), "type": kind}
        message["tool_calls"] = [{**call, kind: {"name": step["tool"], field: arguments}}]
        deltas.append({"tool_calls": [{"index": 0, **call, kind: {"name": step["tool"], field: ""}}]})
        deltas += [{"tool_calls": [{"index": 0, kind: {field: fragment}}]} for fragment in _split_text(arguments)]
    finish_reason = "tool_calls" if "tool" in step else "stop"
    usage: Json = {"prompt_tokens": _INPUT_TOKENS, "completion_tokens": _OUTPUT_TOKENS}
    usage["total_tokens"] = _INPUT_TOKENS + _OUTPUT_TOKENS
    if cost is not None:
        usage["cost"] = cost
    header = {"id": _create_id("chatcmpl"), "created": int(time.time()), "model": request["model"]}
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    body = {**header, "object": "chat.completion", "choices": [choice], "usage": usage}

    chunks: list[Json] = [{"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]})
    chunks.append({"choices": [], "usage": usage})
    frames = [f"data: {json.dumps({**header, 'object': 'chat.completion.chunk', **chunk})}\n\n" for chunk in chunks]
    return ModelReply(body, [*frames, "data: [DONE]\n\n"])


def build_responses_reply(step: Step, request: Json, cost: float | None) -> ModelReply:
    """Build a reply in OpenAI's Responses format, which never states a `cost`."""
    item, item_events = _build_tool_item(step, request) if "tool" in step else _build_message_item(step)
    usage = {
        "input_tokens": _INPUT_TOKENS,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": _OUTPUT_TOKENS,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": _INPUT_TOKENS + _OUTPUT_TOKENS,
    }
    body = {"id": _create_id("resp"), "object": "response", "created_at": int(time.time()), "model": request["model"]}
    body |= {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    body |= {"status": "completed", "output": [item], "usage": usage}

    item_events.append({"type": "response.output_item.done", "item": item})
    events = [
        {"type": "response.created", "response": {**body, "status": "in_progress", "output": [], "usage": None}},
        *({**event, "output_index": 0} for event in item_events),
        {"type": "response.completed", "response": body},
    ]
    return ModelReply(body, [_format_event({**event, "sequence_number": index}) for index, event in enumerate(events)])


def _build_tool_item(step: Step, request: Json) -> tuple[Json, list[Json]]:
    """Return the output item of a tool call in the Responses format, and the events that stream it."""
    kind, field = ("custom_tool_call", "input") if _has_custom_tools(request) else ("function_call", "arguments")
    arguments = _serialize_arguments(step)
    item = {"type": kind, "id": _create_id("fc"), "call_id": _create_id("call"), "name": step["tool"]}
    prefix = f"response.{kind}_{field}"
    events: list[Json] = [
        {"type": "response.output_item.added", "item": {**item, field: "", "status": "in_progress"}},
        *({"type": f"{prefix}.delta", "item_id": item["id"], "delta": text} for text in _split_text(arguments)),
        {"type": f"{prefix}.done", "item_id": item["id"], "name": step["tool"], field: arguments},
    ]
    return {**item, field: arguments, "status": "completed"}, events


def _build_message_item(step: Step) -> tuple[Json, list[Json]]:
    """Return the output item of a text reply in the Responses format, and the events that stream it."""
    text = step.get("say", "")
    item = {"type": "message", "id": _create_id("msg"), "role": "assistant"}
    part = {"type": "output_text", "text": text, "annotations": []}
    part_events: list[Json] = [
        {"type": "response.content_part.added", "part": {**part, "text": ""}},
        *({"type": "response.output_text.delta", "delta": fragment, "logprobs": []} for fragment in _split_text(text)),
        {"type": "response.output_text.done", "text": text, "logprobs": []},
        {"type": "response.content_part.done", "part": part},
    ]
    events: list[Json] = [
        {"type": "response.output_item.added", "item": {**item, "content": [], "status": "in_progress"}},
        *({**event, "item_id": item["id"], "content_index": 0} for event in part_events),
    ]
    return {**item, "content": [part], "status": "completed"}, events


def build_messages_reply(step: Step, request: Json, cost: float | None) -> ModelReply:
    """Build a reply in Anthropic's Messages format, which never states a `cost`."""
    if "tool" in step:
        block = {"type": "tool_use", "id": _create_id("toolu"), "name": step["tool"], "input": step.get("args", {})}
        empty_block = {**block, "input": {}}
        fragments = _split_text(_serialize_arguments(step))
        deltas = [{"type": "input_json_delta", "partial_json": fragment} for fragment in fragments]
    else:
        block = {"type": "text", "text": step.get("say", "")}
        empty_block = {**block, "text": ""}
        deltas = [{"type": "text_delta", "text": fragment} for fragment in _split_text(block["text"])]
    stop_reason = "tool_use" if "tool" in step else "end_turn"
    body = {"id": _create_id("msg"), "type": "message", "role": "assistant", "model": request["model"]}
    opening: Json = {
        **body,
        "content": [],
        "stop_reason": None,
        "usage": {"input_tokens": _INPUT_TOKENS, "output_tokens": 1},
    }
    usage = {"input_tokens": _INPUT_TOKENS, "output_tokens": _OUTPUT_TOKENS}
    body |= {"content": [block], "stop_reason": stop_reason, "usage": usage}
    events: list[Json] = [
        {"type": "message_start", "message": opening},
        {"type": "content_block_start", "index": 0, "content_block": empty_block},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": {"output_tokens": _OUTPUT_TOKENS}},
        {"type": "message_stop"},
    ]
    return ModelReply(body, [_format_event(event) for event in events])


def build_ollama_reply(step: Step, request: Json, cost: float | None) -> ModelReply:
    """Build a reply of Ollama's native `/api/chat`, which streams newline-delimited JSON and states no `cost`."""
    message: Json = {"role": "assistant", "content": step.get("say", "")}
    deltas: list[Json] = [{"content": fragment} for fragment in _split_text(message["content"])]
    if "tool" in step:
        function = {"index": 0, "name": step["tool"], "arguments": step.get("args", {})}
        message["tool_calls"] = [{"id": _create_id("call"), "function": function}]
        deltas.append({"tool_calls": message["tool_calls"]})
    header = {"model": request["model"], "created_at": datetime.now(UTC).isoformat()}
    counts = {"prompt_eval_count": _INPUT_TOKENS, "eval_count": _OUTPUT_TOKENS}
    body = {**header, "message": message, "done": True, "done_reason": "stop", **counts}

    empty_message = {"role": "assistant", "content": ""}
    frames = [{**header, "message": empty_message | delta, "done": False} for delta in deltas]
    frames.append({**body, "message": empty_message})
    return ModelReply(body, [f"{json.dumps(frame)}\n" for frame in frames], "application/x-ndjson")


# By the last segment of the request's path.
REPLY_BUILDERS: Mapping[str, Callable[[Step, Json, float | None], ModelReply]] = {
    "completions": build_chat_reply,
    "responses": build_responses_reply,
    "messages": build_messages_reply,
    "chat": build_ollama_reply,
}


def _has_custom_tools(request: Json) -> bool:
    return any(tool.get("type") == "custom" for tool in request.get("tools") or ())


def _serialize_arguments(step: Step) -> str:
    return json.dumps(step.get("args", {}))


def _split_text(text: str) -> list[str]:
    """Split `text` into fragments, so that a client which keeps only one of them is noticed."""
    length = len(text) // _FRAGMENT_COUNT + 1
    return [text[start : start + length] for start in range(0, len(text), length)]


def _format_event(event: Mapping[str, Any]) -> str:
    return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


def _create_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:16]}"
