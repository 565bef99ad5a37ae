"""The gateway's pure parts: hiding keys, reading requests and replies, storing what is new, and prices."""

import json
import random

import pytest

from orchestrator.network.gateway.record import prompts, replies
from orchestrator.network.gateway.record.parts import Parts, unpack
from orchestrator.network.gateway.record.prices import TokenCounts, cost_of, price_for
from orchestrator.network.gateway.redaction import Keys


def pieces(text, rng):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(8)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def test_a_key_is_hidden_wherever_a_stream_is_cut():
    rng = random.Random(0)
    for _ in range(2000):
        secrets = ["".join(rng.choices("ab", k=rng.randint(4, 7))) for _ in range(2)]
        text = "".join(rng.choices([*secrets, "a", "b", " ", "\n"], k=12)).encode()
        keys = Keys(secrets)
        assert b"".join(keys.hide_in_stream(pieces(text, rng))) == keys.hide(text)
        assert not any(secret.encode() in keys.hide(text) for secret in secrets)


@pytest.mark.parametrize("quoted", ['k/e"y+1=', r"k/e\"y+1=", r"k\/e\"y+1=", r"k/e\"y+1\u003d", "k%2Fe%22y%2B1%3D"])
def test_a_key_is_hidden_however_it_is_quoted(quoted):
    assert Keys(['k/e"y+1=']).hide(f"bad {quoted}.".encode()) == b"bad [hidden]."


def test_a_long_conversation_is_stored_once_and_read_back_whole():
    rng, parts, known, stored = random.Random(0), Parts(), [], 0
    messages = [{"role": "system", "content": "s" * 100_000}]
    tools = [{"name": str(number), "description": "d" * 500} for number in range(50)]
    for round_ in range(200):
        messages += [{"role": role, "content": f"{round_} " + "x" * 500} for role in ("assistant", "tool")]
        if round_ % 20 == 19:
            messages[rng.randrange(1, len(messages))] = {"role": "tool", "content": f"compacted at {round_}"}
        request = {"model": "m", "tools": tools, "messages": messages, "system": "fixed"}
        packed = parts.pack(request)
        stored += len(packed)
        assert unpack(json.loads(packed), known) == request
    assert stored < 1.2 * len(json.dumps(request))


@pytest.mark.parametrize(
    ("request_", "asks"),
    [
        ({"tools": [{"type": "web_search"}]}, True),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, True),
        ({"tools": [{"type": "openrouter:web_search"}]}, True),
        ({"tools": [{"type": "web_fetch_20250910"}]}, True),
        ({"tools": [{"type": "mcp", "server_url": "https://a.test"}]}, True),
        ({"Tools": [{"google_search": {}}]}, True),
        ({"plugins": [{"id": "web"}]}, True),
        ({"model": "a/b:online"}, True),
        ({"models": ["a/b", "perplexity/sonar-pro"]}, True),
        ({"model": "gpt-4o-search-preview"}, True),
        ({"web_search_options": {}}, True),
        ({"plugins": [{"id": "web", "enabled": False}, {"id": "file-parser"}]}, False),
        ({"tools": [{"type": "function", "function": {"name": "web_search"}}]}, False),
        ({"tools": [{"name": "web_search", "input_schema": {}}], "enable_search": False}, False),
    ],
)
def test_s21_what_asks_a_provider_to_search(request_, asks):
    assert prompts.asks_for_the_web(request_) is asks


@pytest.mark.parametrize("body", [b"", b"[]", b'{"a": 1, "a": 2}', b'{"a": NaN}', b"[" * 99_999, b"\x1f\x8b\x08"])
def test_a_call_that_cannot_be_read_is_refused(body):
    with pytest.raises(prompts.CallRefused, match="one uncompressed JSON object"):
        prompts.parse(body)


def chunk(delta, **more):
    return {"model": "m", "choices": [{"index": 0, "delta": delta, **more}]}


def block(kind, index, **more):
    return {"type": f"content_block_{kind}", "index": index, **more}


CHAT = [
    chunk({"role": "assistant", "content": "Hé"}),
    chunk({"content": "llo", "tool_calls": [{"index": 0, "id": "c", "function": {"name": "f", "arguments": '{"a"'}}]}),
    chunk({"tool_calls": [{"index": 0, "function": {"arguments": ": 1}"}}]}, finish_reason="tool_calls"),
    {
        "choices": [],
        "usage": {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}},
    },
]
MESSAGES = [
    {"type": "message_start", "message": {"model": "m", "usage": {"input_tokens": 5, "cache_read_input_tokens": 4}}},
    block("start", 0, content_block={"type": "text", "text": ""}),
    {"type": "ping"},
    *(block("delta", 0, delta={"type": "text_delta", "text": text}) for text in ("Hé", "llo")),
    block("start", 1, content_block={"type": "tool_use", "name": "f", "input": {}}),
    *(block("delta", 1, delta={"type": "input_json_delta", "partial_json": text}) for text in ('{"a"', ": 1}")),
    {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 2}},
    {"type": "message_stop"},
]
USAGE = {"input_tokens": 9, "output_tokens": 2, "input_tokens_details": {"cached_tokens": 4}}
OUTPUT = [{"type": "message", "content": [{"text": "Héllo"}]}, {"type": "function_call", "arguments": '{"a": 1}'}]
RESPONSES = [
    {"type": "response.output_text.delta", "delta": "Hé"},
    {"type": "response.completed", "response": {"model": "m", "output": OUTPUT, "usage": USAGE}},
]


def read_stream(events, rng):
    text = "".join(f": wait\r\ndata: {json.dumps(event, ensure_ascii=False)}\r\n\r\n" for event in events)
    reader = replies.ReplyReader(is_stream=True)
    for piece in pieces(text.encode(), rng):
        reader.feed(piece)
    return reader.finish()


@pytest.mark.parametrize("events", [CHAT, MESSAGES, RESPONSES])
def test_a_stream_is_put_together_wherever_it_is_cut(events):
    for seed in range(50):
        reply, flaw = read_stream(events, random.Random(seed))
        assert (reply["model"], flaw, replies.is_empty(reply)) == ("m", "", False)
        assert replies.tokens_of(reply) == TokenCounts(9, 2, cache_read=4)
        text = json.dumps(reply, ensure_ascii=False).replace("\\", "")
        assert '"Héllo"' in text and '{"a": 1}' in text
    assert read_stream(events[:1], random.Random(0))[1] == "the stream ended before the reply did"


@pytest.mark.parametrize("indexes", [(0, 1), (0, 0)])
@pytest.mark.parametrize("repeated", [{}, {"id": ""}, {"id": None}])
def test_parallel_custom_tool_calls_stay_separate_and_whole(indexes, repeated):
    deltas = []
    for index, name in zip(indexes, "ab", strict=True):
        deltas.append({"index": index, "id": name, "type": "custom", "custom": {"name": name, "input": "1"}})
        deltas.append({"index": index, **repeated, "custom": {"name": "", "input": "2"}})
    reply, _ = read_stream([chunk({"tool_calls": [delta]}) for delta in deltas], random.Random(0))
    tool_calls = [(call["id"], call["custom"]) for call in reply["choices"][0]["message"]["tool_calls"]]
    assert tool_calls == [(name, {"name": name, "input": "12"}) for name in "ab"]


@pytest.mark.parametrize("final_events", [[], [{"type": "response.completed", "response": {"output": []}}]])
def test_responses_stream_keeps_items_that_no_final_event_repeats(final_events):
    item = {"type": "custom_tool_call", "call_id": "c", "name": "f", "input": ""}
    events = [
        {"type": "response.output_item.added", "output_index": 0, "item": item},
        *({"type": "response.custom_tool_call_input.delta", "output_index": 0, "delta": text} for text in "ab"),
        {"type": "response.output_item.added", "output_index": 1, "item": {"type": "message", "content": []}},
        *({"type": "response.output_text.delta", "output_index": 1, "delta": text} for text in "cd"),
    ]
    reply, flaw = read_stream(events + final_events, random.Random(0))
    assert reply["output"][0] == item | {"input": "ab"}
    assert prompts.text_of(reply["output"][1]["content"]) == "cd"
    assert bool(flaw) == (not final_events)


@pytest.mark.parametrize(
    ("is_stream", "sent"), [(True, b": OPENROUTER PROCESSING\n\n"), (True, b'data: {"type":"ping"}\n'), (False, b" \n")]
)
def test_what_only_keeps_a_connection_open_is_silence(is_stream, sent):
    reader = replies.ReplyReader(is_stream=is_stream)
    assert (reader.feed(sent), reader.feed(b"data: {}\n")) == (False, True)


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ({"error": {"code": 502, "message": "gone", "metadata": {"raw": "upstream"}}}, "502: gone: upstream"),
        ({"type": "error", "error": {"type": "overloaded_error", "message": "busy"}}, "overloaded_error: busy"),
        ({"choices": [{"error": {"message": "cut"}, "finish_reason": "error"}]}, "cut"),
        ({"base_resp": {"status_code": 1008, "status_msg": "no balance"}}, "1008: no balance"),
        ([{"error": "plain"}], "plain"),
        ({"error": None, "base_resp": {"status_code": 0}, "choices": [{}]}, ""),
    ],
)
def test_a_providers_error_is_found(reply, words):
    assert replies.error_of(reply) == words


def test_prices():
    table = {"a::*": 1, "a@work::m": 2, "x/y": 3, "*": 4}
    asked = [("a", "m"), ("a", "n"), ("openrouter", "x/y"), ("b", "m")]
    assert [price_for(*call, table) for call in asked] == [2, 1, 3, 4]
    price = {"input": 3, "output": 15, "cache_read": 0.3, "cache_write": None}
    assert cost_of(TokenCounts(3_000_000, 100_000, 1_000_000, 500_000), price) == pytest.approx(7.8)
    own_key = {"cost": 0.05, "is_byok": True, "cost_details": {"upstream_inference_cost": 1}}
    assert [replies.stated_cost({"usage": own_key | {"is_byok": own}}) for own in (True, False)] == [1.05, 0.05]
