"""Sends a model request in the API dialect of the provider that the model id selects."""

import http.client
import json
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from .files import Json

RESPONSE_TIMEOUT = 2700


class ProviderUnavailable(Exception):
    """The request failed, or the provider's response was invalid."""


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: Json


class Reply(NamedTuple):
    message: Json
    text: str
    calls: list[ToolCall]
    usage: Json


def _parse_usage(body: Json, input_tokens_field: str, output_tokens_field: str) -> Json:
    usage = body.get("usage") or {}
    return {
        "cost_usd": usage.get("cost"),
        "prompt_tokens": usage.get(input_tokens_field),
        "completion_tokens": usage.get(output_tokens_field),
    }


def _parse_events(stream: bytes) -> Iterator[Json]:
    for line in stream.splitlines():
        if not line.startswith(b"data:"):
            continue
        data = line.removeprefix(b"data:").strip()
        if data != b"[DONE]":
            yield json.loads(data)


class OpenAIDialect:
    """Chat Completions. `tool_type` is `custom` for OpenAI itself, which then calls tools in that form only."""

    path = "/chat/completions"

    def __init__(self, tool_type: str = "function") -> None:
        self._tool_type = tool_type
        self._input_field = "input" if tool_type == "custom" else "arguments"

    def make_headers(self, api_key: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {api_key}"}

    def make_tool_definition(self, name: str, schema: Json) -> Json:
        return {"type": self._tool_type, self._tool_type: {"name": name, "parameters": schema}}

    def assemble_stream(self, stream: bytes) -> Json:
        """Merge the server-sent events in `stream` into the equivalent non-streaming response body."""
        content = ""
        usage = None
        calls: dict[int, Json] = {}
        for event in _parse_events(stream):
            usage = event.get("usage") or usage
            for choice in event["choices"]:
                delta = choice["delta"]
                content += delta.get("content") or ""
                for fragment in delta.get("tool_calls") or ():
                    tool_input = fragment[self._tool_type]
                    if call := calls.get(fragment["index"]):
                        call[self._tool_type][self._input_field] += tool_input[self._input_field]
                    else:
                        calls[fragment["index"]] = {name: fragment[name] for name in ("id", "type", self._tool_type)}
        message: Json = {"role": "assistant", "content": content}
        if calls:
            message["tool_calls"] = list(calls.values())
        return {"choices": [{"message": message}], "usage": usage}

    def parse_reply(self, body: Json) -> Reply:
        message = body["choices"][0]["message"]
        calls = []
        for call in message.get("tool_calls") or []:
            invocation = call[self._tool_type]
            arguments = json.loads(invocation[self._input_field])
            calls.append(ToolCall(call["id"], invocation["name"], arguments))
        usage = _parse_usage(body, "prompt_tokens", "completion_tokens")
        return Reply(message, message.get("content") or "", calls, usage)

    def make_tool_result_messages(self, outputs: dict[str, str]) -> list[Json]:
        return [{"role": "tool", "tool_call_id": call_id, "content": text} for call_id, text in outputs.items()]


class AnthropicDialect:
    path = "/messages"

    def make_headers(self, api_key: str) -> dict[str, str]:
        return {"x-api-key": api_key, "anthropic-version": "2023-06-01"}

    def make_tool_definition(self, name: str, schema: Json) -> Json:
        return {"name": name, "input_schema": schema}

    def assemble_stream(self, stream: bytes) -> Json:
        """Merge the server-sent events in `stream` into the equivalent non-streaming response body."""
        blocks: list[Json] = []
        usage: Json = {}
        text = ""
        for event in _parse_events(stream):
            usage |= event.get("message", event).get("usage", {})
            if event["type"] == "content_block_start":
                blocks.append(event["content_block"])
                text = ""
            elif event["type"] == "content_block_delta":
                text += event["delta"].get("text") or event["delta"].get("partial_json") or ""
            elif event["type"] == "content_block_stop":
                block = blocks[-1]
                if "input" in block:
                    block["input"] = json.loads(text)
                else:
                    block["text"] = text
        return {"content": blocks, "usage": usage}

    def parse_reply(self, body: Json) -> Reply:
        blocks = body["content"]
        calls = [ToolCall(block["id"], block["name"], block["input"]) for block in blocks if "input" in block]
        text = "".join(block.get("text", "") for block in blocks)
        usage = _parse_usage(body, "input_tokens", "output_tokens")
        return Reply({"role": "assistant", "content": blocks}, text, calls, usage)

    def make_tool_result_messages(self, outputs: dict[str, str]) -> list[Json]:
        blocks = [{"type": "tool_result", "tool_use_id": call_id, "content": text} for call_id, text in outputs.items()]
        return [{"role": "user", "content": blocks}]


class Provider(NamedTuple):
    key_setting: str
    dialect: OpenAIDialect | AnthropicDialect
    url: str = ""
    url_setting: str = ""


PROVIDERS = {
    "anthropic": Provider("ANTHROPIC_API_KEY", AnthropicDialect(), "https://api.anthropic.com/v1"),
    "openai": Provider("OPENAI_API_KEY", OpenAIDialect("custom"), "https://api.openai.com/v1"),
    "openai-compatible": Provider(
        "OPENAI_COMPATIBLE_API_KEY", OpenAIDialect(), url_setting="OPENAI_COMPATIBLE_BASE_URL"
    ),
    "openrouter": Provider("OPENROUTER_API_KEY", OpenAIDialect(), "https://openrouter.ai/api/v1"),
}


class Model:
    def __init__(self, model_id: str) -> None:
        prefix, _, name = model_id.partition("::")
        self.provider = PROVIDERS.get(prefix, PROVIDERS["openrouter"])
        self.name = name if prefix in PROVIDERS else model_id
        self.ledger_name = model_id.removeprefix("openrouter::").replace("::", "/")
        self.dialect = self.provider.dialect

    def request_reply(self, messages: Sequence[Json], tools: dict[str, Json]) -> Reply:
        request: Json = {"model": self.name, "messages": messages, "max_tokens": 4096}
        if tools:
            # As in Ouroboros v7, only the agent's rounds are streamed.
            request["stream"] = True
            request["tools"] = [self.dialect.make_tool_definition(name, schema) for name, schema in tools.items()]
        try:
            return self.dialect.parse_reply(self._post_request(request))
        except (OSError, http.client.HTTPException, ValueError, LookupError) as error:
            raise ProviderUnavailable(repr(error)) from error

    def _post_request(self, request: Json) -> Json:
        api_key = os.environ[self.provider.key_setting]
        if not api_key:
            raise ProviderUnavailable(f"{self.provider.key_setting} is not set")
        url = urlsplit(self.provider.url or os.environ[self.provider.url_setting])
        connection_class = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        connection = connection_class(url.netloc, timeout=RESPONSE_TIMEOUT)
        try:
            headers = {"Content-Type": "application/json", **self.dialect.make_headers(api_key)}
            path = url.path.rstrip("/") + self.dialect.path
            connection.request("POST", path, json.dumps(request).encode(), headers)
            response = connection.getresponse()
            body = response.read()
        finally:
            connection.close()
        if response.status != 200:
            raise ProviderUnavailable(f"HTTP {response.status}: {body[:200]!r}")
        if not request.get("stream"):
            return dict(json.loads(body))
        content_type = response.getheader("Content-Type", "")
        if "event-stream" not in content_type:
            raise ProviderUnavailable(f"expected an event stream for a streaming request, got {content_type!r}")
        return self.dialect.assemble_stream(body)
