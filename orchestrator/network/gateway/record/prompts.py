"""Reads the body of a model call, in OpenAI's two formats, Anthropic's or Ollama's. A task can send anything."""

import hashlib
import json
import re
from itertools import dropwhile, takewhile
from typing import Any

from .notices import TIMESTAMP, split_notices

Json = dict[str, Any]
MAX_BYTES = 32 << 20
# Each value takes about a hundred bytes once it is parsed.
MAX_VALUES = 1_000_000
_SEARCH_FIELDS = frozenset({"web_search_options", "search_parameters", "enable_search", "mcp_servers"})
_SEARCH_TOOL = re.compile(r"^web$|web_?(search|fetch)|^mcp|(x|google|browser)_search|url_context", re.I)
_SEARCH_MODEL = re.compile(r":online\b|-search-(preview|api)|deep-research|(^|/)sonar\b", re.I)
# Ollama serves a model's metadata on a POST route.
_METADATA_PATHS = ("/api/show",)
_SYSTEM_ROLES = ("system", "developer")
_PER_REQUEST_VALUE = re.compile(rf"{TIMESTAMP}|nonce\W{{1,4}}[\w-]{{8,64}}")


class CallRefused(Exception):
    """The gateway does not forward a call. `why` is a word for the record."""

    def __init__(self, status: int, why: str, message: str) -> None:
        super().__init__(message)
        self.status, self.why = status, why


def is_model_call(method: str, path: str) -> bool:
    """Return whether a request to a model provider runs a model, as opposed to reading metadata."""
    return method == "POST" and not path.endswith(_METADATA_PATHS)


def too_large() -> CallRefused:
    return CallRefused(
        413, "size", f"the request is too large: over {MAX_BYTES >> 20} MiB or {MAX_VALUES:,} JSON values"
    )


def _without_repeats(pairs: list[tuple[str, Any]]) -> Json:
    """The provider might read the other of two values."""
    if len(found := dict(pairs)) != len(pairs):
        raise ValueError
    return found


def parse(body: bytes) -> Json:
    if len(body) > MAX_VALUES and sum(map(body.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise too_large()
    try:
        request = json.loads(body, object_pairs_hook=_without_repeats, parse_constant=int)
        if isinstance(request, dict):
            return request
    except (ValueError, RecursionError):
        pass
    raise CallRefused(400, "malformed", "a model call must be one uncompressed JSON object, with no key twice")


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def objects(value: Any) -> list[Json]:
    return [each for each in listed(value) if isinstance(each, dict)]


def asks_for_the_web(request: Json) -> bool:
    """Whether the provider itself would search or fetch. A function that the agent runs is no such thing."""
    # Some servers read keys in any letter case.
    for name, value in ((name.lower(), value) for name, value in request.items()):
        if name in _SEARCH_FIELDS and value not in (None, False, []):
            return True
        if name in ("model", "models") and any(_SEARCH_MODEL.search(str(each)) for each in listed(value)):
            return True
        if name in ("tools", "plugins"):
            tools = (tool for tool in objects(value) if tool.get("enabled") is not False or name == "tools")
            if any(
                _SEARCH_TOOL.search(str(word)) for tool in tools for word in (*tool, tool.get("type"), tool.get("id"))
            ):
                return True
    return False


def text_of(content: Any) -> str:
    return "".join(each if isinstance(each, str) else _text_field(each) for each in listed(content))


def _text_field(block: Any) -> str:
    return text if isinstance(block, dict) and isinstance(text := block.get("text"), str) else ""


def has_tools(request: Json) -> bool:
    return bool(request.get("tools") or request.get("functions"))


def thread_of(request: Json) -> str:
    """Return an id that the rounds of a conversation share, as do the retries of a question, on any model.

    A request with tools is identified by its task alone, since its system text may change between rounds. A question
    may have its subject in the system text, and is rebuilt with a new timestamp and nonce when it is asked again.
    """
    messages = listed(request.get("messages") or request.get("input"))
    identity = _find_task_text(messages)
    if not has_tools(request):
        identity = _PER_REQUEST_VALUE.sub("", f"{_get_system_text(request, messages)}\0{identity}")
    digest = hashlib.sha256(f"{has_tools(request)} {identity}".encode(errors="replace"))
    return digest.hexdigest()[:12]


def _find_task_text(messages: list[Any]) -> str:
    """Return the first text of the opening user messages that is not a notice, or else their first notice."""
    from_first_user = dropwhile(lambda message: message.get("role") != "user", objects(messages))
    opening = takewhile(lambda message: message.get("role") in ("user", *_SYSTEM_ROLES), from_first_user)
    first_notice = ""
    for message in (message for message in opening if message["role"] == "user"):
        for segment in split_notices(text_of([block]) for block in listed(message.get("content"))):
            if not segment.kind:
                return segment.text.strip()
            first_notice = first_notice or segment.text
    return first_notice or text_of(messages)


def _get_system_text(request: Json, messages: list[Any]) -> str:
    """Return the leading system text without line breaks, which depend on how a format joins its blocks."""
    leading = takewhile(lambda message: message.get("role") in _SYSTEM_ROLES, objects(messages))
    contents = [request.get("system"), request.get("instructions"), *(message.get("content") for message in leading)]
    return "".join(map(text_of, contents)).replace("\n", "")


def with_usage(request: Json) -> Json | None:
    """The request changed so that its reply will count its tokens, or None if it will already."""
    if request.get("background"):
        raise CallRefused(400, "malformed", "a call in the background has no cost to hold against the run's cap")
    options = next(iter(objects(request.get("stream_options"))), {})
    if request.get("stream") and options.get("include_usage") is not True:
        return request | {"stream_options": options | {"include_usage": True}}
    return None
