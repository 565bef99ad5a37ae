"""The gateway assembles each scripted stream into the reply that the scripted model sends without streaming."""

import json
import random
from itertools import pairwise

import pytest

from orchestrator.demo.dialects import REPLY_BUILDERS
from orchestrator.network.gateway.record import replies
from orchestrator.trajectory.messages import message_of_reply

STEPS = {
    "text": {"say": 'Héllo,\n"world" \u2028 😀'},
    "empty": {"say": ""},
    "tool": {"tool": "run", "args": {"cmd": ["sh", "-c", "é\n"], "content": "a", "index": None, "input": {"n": 0}}},
    "tool-without-arguments": {"tool": "list"},
}


def read_frames(reply, frames, rng):
    """Feed `frames` to a reader in chunks that are split at random offsets."""
    data = "".join(frames).encode()
    offsets = sorted(rng.choices(range(len(data) + 1), k=rng.randrange(40)))
    reader = replies.ReplyReader.from_content_type(reply.stream_type)
    for start, end in pairwise([0, *offsets, len(data)]):
        reader.feed(data[start:end])
    return reader.finish()


def summarize_reply(body):
    return {
        "model": body["model"],
        "message": message_of_reply(body),
        "finish": replies.finish_of(body),
        "empty": replies.is_empty(body),
        "tokens": replies.tokens_of(body),
        "cost": replies.stated_cost(body),
    }


@pytest.mark.parametrize("tool_type", ["function", "custom"])
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("dialect", REPLY_BUILDERS)
def test_stream_assembles_into_the_json_body(dialect, step, tool_type):
    reply = REPLY_BUILDERS[dialect](step, {"model": "m", "tools": [{"type": tool_type}]}, 0.5)
    expected = summarize_reply(json.loads(json.dumps(reply.body)))
    assert expected["message"].text == step.get("say", "")
    tool_uses = [(tool_use.name, tool_use.arguments) for tool_use in expected["message"].tool_uses]
    assert tool_uses == ([(step["tool"], step.get("args", {}))] if "tool" in step else [])
    assert expected["tokens"][:2] == (100, 10)

    for seed in range(25):
        body, flaw = read_frames(reply, reply.frames, random.Random(seed))
        assert (summarize_reply(body), flaw) == (expected, "")


def test_empty_tool_arguments_are_recorded_as_an_object():
    reply = REPLY_BUILDERS["messages"](STEPS["tool-without-arguments"], {"model": "m"}, None)
    body, _ = read_frames(reply, reply.frames, random.Random(0))
    assert body["content"][0]["input"] == {}


@pytest.mark.parametrize("dialect", REPLY_BUILDERS)
def test_truncated_stream_keeps_its_text_and_reports_a_flaw(dialect):
    reply = REPLY_BUILDERS[dialect]({"say": "aaa bbb ccc"}, {"model": "m"}, None)
    frame_count = next(index for index, frame in enumerate(reply.frames) if "ccc" in frame)
    body, flaw = read_frames(reply, reply.frames[:frame_count], random.Random(0))
    assert (message_of_reply(body).text, flaw) == ("aaa bbb ", "the stream ended before the reply did")
