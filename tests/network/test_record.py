"""The gateway's record of model calls, and the cap that it keeps."""

import gzip
import json
import threading

import pytest

from orchestrator import read_calls
from orchestrator.network.calls import usage_of
from orchestrator.network.route import Route
from orchestrator.ouroboros.options import Options
from orchestrator.waiting import poll
from tests.network.mocks import Provider, curl, sandbox

KEY = "canary-51fd0a"
ORIGIN = "https://api.one.test"
CHAT = f"{ORIGIN}/v1/chat/completions"
CALLS = ("POST /v1/chat/completions", "POST /api/chat", "POST /api/show")
ROUTE = Route(ORIGIN, ORIGIN, CALLS, {"Authorization": f"Bearer {KEY}"}, provider="one")
PRICES = {"one::m": {"input": 1000, "output": 2000}}
ANSWER = {
    "model": "m-2027",
    "choices": [{"message": {"content": "Hello"}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 100, "completion_tokens": 10},
}
STREAM = b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"
FIRST = b'data: {"model": "m", "choices": [{"delta": {"content": "Hi"}}]}\n\n'
LAST = b'data: {"choices": [], "usage": {"prompt_tokens": 5, "cost": 0.5}}\n\ndata: [DONE]\n\n'


@pytest.fixture(scope="module")
def shared(tmp_path_factory, uses_engine):
    folder = tmp_path_factory.mktemp("record")
    with (
        Provider(["api.one.test"], folder) as provider,
        sandbox(Options(home=folder / "home"), [ROUTE], **provider.options) as box,
    ):
        yield box, provider


@pytest.fixture
def box(shared):
    shared[0].handle.calls.read()
    shared[0].handle.calls.begin(None, PRICES)
    return shared[0]


@pytest.fixture
def mock(shared):
    shared[1].seen.clear()
    shared[1].answer = lambda handler: handler.reply(body=ANSWER)
    return shared[1]


def ask(box, *arguments, **fields):
    request = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], **fields}
    return curl(box, "-d", json.dumps(request), *arguments, CHAT)


def ended(box):
    record = box.handle.calls
    assert poll(lambda: (record.read(), not record.has_open_calls)[1] or None, 20)
    return record.calls()


def kept(box, path):
    ended(box)
    with path.open("wb") as file:
        box.handle.calls.write(file)
    return list(read_calls(path))


def test_a_call_is_recorded_where_no_task_can_reach(box, mock, tmp_path):
    for words in "one", "two":
        assert ask(box, temperature=0, user=words) == (200, json.dumps(ANSWER))

    first, second = kept(box, tmp_path / "calls.jsonl")

    assert [first["request"], second["request"]] == [json.loads(call.body) for call in mock.seen]
    assert (tmp_path / "calls.jsonl").read_text().count('"Hi"') == 1
    assert first | {"reply": ANSWER, "provider": "one", "model": "m", "status": 200, "cost_usd": 0.12} == first
    usage = usage_of(box.handle.calls.calls())
    assert (usage["cost_usd"], usage["cost_final"], usage["prompt_tokens"]) == (0.24, True, 200)
    assert (list(usage["models"]), usage["models"]["m-2027"].calls) == (["m-2027"], 2)
    assert box.exec("cat /proc/mounts; ls /run").stdout.count("record") == 0


@pytest.mark.parametrize("compressed", [False, True])
def test_w12_a_key_in_the_body_of_an_error_is_hidden_and_the_rest_stays(box, mock, tmp_path, compressed):
    body = json.dumps({"error": {"message": f"{KEY} may not use this model"}}).encode()
    headers = {"Content-Encoding": "gzip"} if compressed else {}
    mock.answer = lambda handler: handler.reply(400, gzip.compress(body) if compressed else body, headers)

    assert ask(box) == (400, '{"error": {"message": "[hidden] may not use this model"}}')
    assert kept(box, tmp_path / "calls.jsonl")[0]["error"] == "[hidden] may not use this model"
    assert KEY not in (tmp_path / "calls.jsonl").read_text()


def test_a_stream_is_paid_for_although_its_caller_hangs_up(box, mock):
    gone = threading.Event()

    def answer(handler):
        handler.wfile.write(STREAM + FIRST)
        gone.wait(20)
        handler.wfile.write(FIRST * 5000 + LAST)

    mock.answer = answer
    box.handle.calls.begin(10, PRICES)
    assert ask(box, "--max-time", "1", stream=True) == (200, FIRST.decode())
    box.handle.calls.read()
    assert [(call.status, usage_of([call])["cost_final"]) for call in box.handle.calls.calls()] == [(None, False)]
    gone.set()

    assert [(call.cost_usd, call.error, call.silent_seconds > 0.5) for call in ended(box)] == [(0.5, "", True)]
    assert json.loads(mock.seen[0].body)["stream_options"] == {"include_usage": True}


@pytest.mark.parametrize(
    ("sent", "status", "words"),
    [
        (STREAM + FIRST, 200, "the stream ended before the reply did"),
        (b"HTTP/1.0 200 OK\r\n\r\n<html>Sign in</html>", 200, "<html>Sign in</html>"),
        (b'HTTP/1.0 200 OK\r\n\r\n{"error": {"code": 502, "message": "gone"}}', 200, "502: gone"),
        (b"HTTP/1.0 200 OK\r\nContent-Length: 99\r\n\r\n{", 200, "failed: RemoteProtocolError"),
        (b'HTTP/1.0 404 No\r\n\r\n{"detail": "no such model"}', 404, "no such model"),
        (b"", 0, "the call to api.one.test failed"),
    ],
)
def test_a_providers_fault_is_recorded(box, mock, sent, status, words):
    mock.answer = lambda handler: handler.wfile.write(sent)
    ask(box)
    [call] = ended(box)
    assert (call.status, words in call.error) == (status, True)


def test_at_the_cap_nothing_more_is_forwarded(box, mock):
    box.handle.calls.begin(0.2, PRICES)
    statuses = [ask(box, model="unpriced")[0], ask(box, background=True)[0], *(ask(box)[0] for _ in range(3))]

    assert (statuses, len(mock.seen)) == ([403, 400, 200, 200, 402], 2)
    assert [call.refused for call in ended(box)] == ["price", "malformed", "", "", "cap"]
    box.handle.calls.begin(5, PRICES)
    assert ask(box)[0] == 200
    box.handle.calls.forward_no_more()
    assert ask(box)[0] == 402


def test_a_reply_that_counts_no_tokens_is_not_free(box, mock):
    mock.answer = lambda handler: handler.reply(body=ANSWER | {"usage": None})
    ask(box)
    [call] = ended(box)
    assert call.estimated and call.cost_usd > 0


def test_s21_a_providers_search_is_refused_unless_it_is_allowed(box, mock, options):
    status, body = ask(box, tools=[{"type": "web_search"}])
    assert (status, "--web-search" in body, mock.seen) == (403, True, [])
    with sandbox(options, [ROUTE], web_search=True, **mock.options) as other:
        assert ask(other, tools=[{"type": "web_search"}])[0] == 200


def test_a_request_past_the_limits_is_refused_and_the_gateway_lives(box, mock):
    for make in "head -c 40000000 /dev/zero", "python3 -c 'print([[]] * 5_000_000)'":
        done = box.exec(f"{make} | curl -s --data-binary @- -w ' %{{http_code}}' {CHAT}")
        assert done.stdout.endswith(" 413")
    assert (ask(box)[0], [call.refused for call in ended(box)]) == (200, ["size", "size", ""])


def post_native(box, path):
    return curl(box, "-d", json.dumps({"model": "m", "messages": [{"role": "user", "content": "Hi"}]}), ORIGIN + path)


def answer_with_frames(mock, *frames):
    body = "".join(f"{json.dumps(frame)}\n" for frame in frames).encode()
    mock.answer = lambda handler: handler.reply(body=body, headers={"Content-Type": "application/x-ndjson"})


@pytest.mark.parametrize("is_stream", [True, False])
def test_ollama_chat_is_recorded_and_priced(box, mock, tmp_path, is_stream):
    final_frame = {"model": "m:8b", "done": True, "done_reason": "length", "prompt_eval_count": 100, "eval_count": 10}
    if is_stream:
        first_frame = {"message": {"content": "Hel"}, "done": False}
        answer_with_frames(mock, first_frame, final_frame | {"message": {"content": "lo"}})
    else:
        mock.answer = lambda handler: handler.reply(body=final_frame | {"message": {"content": "Hello"}})
    assert post_native(box, "/api/chat")[0] == 200

    [call] = kept(box, tmp_path / "calls.jsonl")
    expected = {"answered_by": "m:8b", "finish": "length", "error": "", "empty": False, "estimated": False}
    expected |= {"prompt_tokens": 100, "completion_tokens": 10, "cost_usd": pytest.approx(0.12)}
    assert {name: call[name] for name in expected} == expected
    assert call["reply"]["message"] == {"content": "Hello"}


@pytest.mark.parametrize(
    ("last_frames", "error"),
    [([{"error": "out of memory"}], "out of memory"), ([], "the stream ended before the reply did")],
)
def test_interrupted_ollama_stream_is_recorded_as_an_error(box, mock, last_frames, error):
    answer_with_frames(mock, {"message": {"content": "Hel"}, "done": False}, *last_frames)
    post_native(box, "/api/chat")
    assert [(call.status, call.error) for call in ended(box)] == [(200, error)]


def test_ollama_metadata_request_is_forwarded_past_the_cap_and_not_recorded(box, mock):
    box.handle.calls.begin(0, PRICES)
    assert post_native(box, "/api/show")[0] == 200
    assert ended(box) == []
    assert post_native(box, "/api/chat?path=/api/show")[0] == 402
    assert [request.target for request in mock.seen] == ["/api/show"]
