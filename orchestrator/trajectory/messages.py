"""Messages in one shape, from OpenAI's two formats, Anthropic's and Ollama's. A task can send anything."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from orchestrator.errors import LimitExceeded
from orchestrator.files.untrusted_json import parse_json
from orchestrator.network.gateway.record.notices import split_notices
from orchestrator.network.gateway.record.prompts import Json, listed, objects, text_of

_ROLES = {"system": "system", "developer": "system", "assistant": "assistant", "tool": "tool", "function": "tool"}
_REASONING = ("thinking", "redacted_thinking", "reasoning")


class ToolUse(NamedTuple):
    id: str
    name: str
    arguments: Json


class ChatMessage(NamedTuple):
    """`role` is system, user, assistant or tool. A tool's message `answers` the `ToolUse` with that id.

    A user message keeps the text `blocks` that make up its `text`. `separate_notices` sets `notice_kind`.
    """

    role: str
    text: str = ""
    reasoning: str = ""
    tool_uses: tuple[ToolUse, ...] = ()
    answers: str = ""
    is_error: bool = False
    blocks: tuple[str, ...] = ()
    notice_kind: str = ""


def messages_in(item: Any) -> list[ChatMessage]:
    """One item of a request. Anthropic's format puts the results of several tools into one."""
    if not isinstance(item, dict):
        return [ChatMessage("user", _text(item))]
    kind = _word(item.get("type"))
    if kind.endswith("_call_output"):
        return [ChatMessage("tool", _text(item.get("output")), answers=_word(item.get("call_id")))]
    if kind.endswith("_call") or kind in _REASONING:
        return [_assistant({"content": [item]})]
    if (role := _ROLES.get(_word(item.get("role")), "user")) == "assistant":
        return [_assistant(item)]
    if role == "tool":
        call_id = item.get("tool_call_id") or item.get("name") or item.get("tool_name")
        return [ChatMessage(role, _text(item.get("content")), answers=_word(call_id))]
    blocks = listed(item.get("content"))
    results = [
        ChatMessage(
            "tool", _text(b.get("content")), answers=_word(b.get("tool_use_id")), is_error=bool(b.get("is_error"))
        )
        for b in blocks
        if _type(b) == "tool_result"
    ]
    rest = [block for block in blocks if _type(block) != "tool_result"]
    # Ollama lists images beside the content.
    rest += [{"type": "image"} for _ in listed(item.get("images"))]
    if results and not rest:
        return results
    texts = tuple(filter(None, (_text([block]) for block in rest)))
    return [*results, ChatMessage(role, "\n".join(texts), blocks=texts)]


def separate_notices(message: ChatMessage) -> list[ChatMessage]:
    """Split a user `message` into its own text and each notice that the agent's runtime added to it."""
    segments = split_notices(message.blocks) if message.role == "user" else ()
    return [ChatMessage("user", segment.text, notice_kind=segment.kind) for segment in segments] or [message]


def message_of_reply(reply: Any) -> ChatMessage:
    whole = next(iter(objects(reply)), {})
    for choice in objects(whole.get("choices")):
        return _assistant(next(iter(objects(choice.get("message"))), {"content": choice.get("text")}))
    if isinstance(whole.get("message"), dict):
        return _assistant(whole["message"])
    blocks = [*listed(whole.get("content"))]
    for item in objects(whole.get("output")):
        blocks += listed(item.get("content")) if item.get("type") == "message" else [item]
    return _assistant({"content": blocks})


def tool_definition(tool: Json) -> Json:
    """In the shape of Chat Completions, which ATIF asks for."""
    if isinstance(tool.get("custom"), dict):
        tool = tool["custom"]
    if "name" in tool:
        schema = tool.get("input_schema") or tool.get("parameters") or {}
        function = {"name": tool["name"], "description": tool.get("description", ""), "parameters": schema}
        tool = {"type": "function", "function": function}
    return _object(tool)


def _assistant(message: Json) -> ChatMessage:
    said, uses = [], []
    thought = [_word(message.get("reasoning_content") or message.get("reasoning") or message.get("thinking"))]
    if not thought[0]:
        thought = [_word(each.get("text") or each.get("summary")) for each in objects(message.get("reasoning_details"))]
    for block in listed(message.get("content")) + listed(message.get("refusal")):
        if (kind := _type(block)) in _REASONING:
            thought.append(_text(block.get("thinking") or block.get("content") or block.get("summary")))
        elif kind.endswith(("tool_use", "_call")):
            given: Any = next((block[name] for name in ("input", "arguments", "action") if name in block), {})
            name = _word(block.get("name")) or kind
            uses.append(ToolUse(_word(block.get("call_id") or block.get("id")), name, _object(given)))
        else:
            said.append(block)
    for call in objects(message.get("tool_calls")) + objects(message.get("function_call")):
        function = next(iter(objects(call.get("function") or call.get("custom"))), call)
        name, given = _word(function.get("name")), function.get("arguments") or function.get("input") or {}
        uses.append(ToolUse(_word(call.get("id")) or name, name, _object(given)))
    return ChatMessage("assistant", _text(said), "\n\n".join(filter(None, thought)), tuple(uses))


def _object(value: Any) -> Json:
    """A model may write arguments that are no JSON object, which is worth seeing."""
    text = value if isinstance(value, str) else json.dumps(value)
    with suppress(LimitExceeded):
        if isinstance(parsed := parse_json(text.encode(errors="replace")), dict):
            return parsed
    return {"raw": text}


def _text(content: Any) -> str:
    """An image or a file is named by its type, as in `[image]`."""
    blocks = listed(content)
    return "\n".join(filter(None, (text_of([block]) or _placeholder(block) for block in blocks)))


def _placeholder(block: Any) -> str:
    kind = _type(block)
    if kind == "refusal":
        return _word(block.get("refusal"))
    return f"[{kind[:40]}]" if kind and not kind.endswith("text") else ""


def _type(block: Any) -> str:
    return _word(block.get("type")) if isinstance(block, dict) else ""


def _word(value: Any) -> str:
    return value if isinstance(value, str) else ""
