"""Reads a provider's reply as it arrives. A stream is put together into the reply that it stands for."""

import json
import math
from typing import Any

from .prices import TokenCounts
from .prompts import MAX_BYTES, Json, listed, objects, text_of
from .streams import StreamAssembler, parse_json

_MAX_ERROR = 1000
_MAX_COUNT = 10**9
_OLLAMA_COUNTS = ("prompt_eval_count", "eval_count", "prompt_eval_cached_count")


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _number(value: Any) -> float | None:
    return min(value, _MAX_COUNT) if isinstance(value, int | float) and 0 <= value < math.inf else None


class ReplyReader:
    """With `is_stream`, reads server-sent events or newline-delimited JSON. Otherwise reads one JSON body."""

    def __init__(self, *, is_stream: bool) -> None:
        self._is_stream = is_stream
        self._pending = bytearray()
        self._assembler = StreamAssembler()

    @classmethod
    def from_content_type(cls, content_type: str) -> "ReplyReader":
        return cls(is_stream=any(name in content_type.lower() for name in ("event-stream", "ndjson")))

    def feed(self, chunk: bytes) -> bool:
        """Returns whether it said anything. Blanks, comments and pings only keep a connection open."""
        if len(self._pending) < MAX_BYTES:
            self._pending += chunk
        if not self._is_stream or b"\n" not in chunk:
            return not self._is_stream and bool(chunk.strip())
        *lines, self._pending = self._pending.split(b"\n")
        has_content = [self._read_line(bytes(line)) for line in lines if line.startswith((b"data:", b"{"))]
        return any(has_content)

    def _read_line(self, line: bytes) -> bool:
        data = line.removeprefix(b"data:").strip()
        self._assembler.is_complete |= data == b"[DONE]"
        event = _object(parse_json(data))
        if event.get("type") == "ping":
            return False
        self._assembler.add_event(event)
        return True

    def finish(self) -> tuple[Any, str]:
        """The reply, as text if it is no JSON; and what is wrong with it, if it is not whole."""
        if self._is_stream:
            self.feed(b"\n")
            flaw = "" if self._assembler.is_complete else "the stream ended before the reply did"
            return self._assembler.build_body(), flaw
        if isinstance(reply := parse_json(bytes(self._pending)), dict | list):
            return reply, ""
        text = self._pending.decode(errors="replace")
        return text, text.strip()[:_MAX_ERROR] or "the reply has no body"


def error_of(reply: Any) -> str:
    """The provider's own words, with their code. Some send an error with status 200."""
    whole = next(iter(objects(reply)), {})
    errors = [whole.get("error"), *(choice.get("error") for choice in objects(whole.get("choices")))]
    if _object(whole.get("base_resp")).get("status_code"):
        errors.append({"message": whole["base_resp"].get("status_msg"), "code": whole["base_resp"]["status_code"]})
    if not (error := next(filter(None, errors), None)):
        return "the reply ended in an error" if finish_of(whole) == "error" else ""
    if isinstance(error, dict):
        words = error.get("code") or error.get("type"), error.get("message"), _object(error.get("metadata")).get("raw")
        error = ": ".join(str(word) for word in words if word) or json.dumps(error)
    return str(error)[:_MAX_ERROR]


def finish_of(reply: Json) -> str:
    choice = next(iter(objects(reply.get("choices"))), {})
    why = (
        choice.get("finish_reason")
        or reply.get("stop_reason")
        or reply.get("done_reason")
        or _object(reply.get("incomplete_details")).get("reason")
    )
    return str(why or "")[:40]


def is_empty(reply: Json) -> bool:
    """Whether it has neither text nor a call of a tool."""
    # Ollama's native reply has its `message` at the top level.
    messages = [_object(choice.get("message")) for choice in (reply, *objects(reply.get("choices")))]
    blocks = objects(reply.get("content")) + objects(reply.get("output"))
    return not (
        any(each.get("tool_calls") or each.get("function_call") or each.get("refusal") for each in messages)
        or any(str(each.get("type")).endswith(("tool_use", "_call")) for each in blocks)
        or any(text_of([each, *listed(each.get("content"))]).strip() for each in messages + blocks)
    )


def tokens_of(reply: Json) -> TokenCounts | None:
    if any(native_counts := [int(_number(reply.get(name)) or 0) for name in _OLLAMA_COUNTS]):
        return TokenCounts(*native_counts)
    usage = _object(reply.get("usage"))
    details = _object(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))

    def count(*names: str) -> int:
        return int(next(filter(None, (_number(where.get(name)) for name in names for where in (usage, details))), 0))

    # Anthropic alone leaves the cached tokens out of its count of the input.
    apart = count("cache_read_input_tokens"), count("cache_creation_input_tokens")
    prompt = count("prompt_tokens") or count("input_tokens") + sum(apart)
    completion = count("completion_tokens", "output_tokens")
    read, written = (
        count("cached_tokens", "prompt_cache_hit_tokens") or apart[0],
        count("cache_write_tokens") or apart[1],
    )
    return TokenCounts(prompt, completion, read, written) if prompt or completion else None


def stated_cost(reply: Json) -> float | None:
    """With a user's own key at OpenRouter, `cost` is only its fee."""
    usage = _object(reply.get("usage"))
    upstream = _number(_object(usage.get("cost_details")).get("upstream_inference_cost")) if usage.get("is_byok") else 0
    return None if (cost := _number(usage.get("cost"))) is None else cost + (upstream or 0)
