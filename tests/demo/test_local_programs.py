"""The scripted model answers the routes of the one local model server that it imitates."""

import http.client
import json
from contextlib import closing

import pytest

from orchestrator.demo import ScriptedModel, script
from orchestrator.demo.steps import fail

ROUTES = {
    "/api/version": None,
    "/api/ps": None,
    "/api/show": {"model": "scripted"},
    "/api/chat": {"model": "scripted", "messages": [{"role": "user", "content": "Hi"}], "stream": False},
    "/props": None,
    "/api/v0/models": None,
}


def send_request(model, path, body=None):
    """Return the status and the JSON lines of the response."""
    with closing(http.client.HTTPConnection("127.0.0.1", model.port, timeout=10)) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        response = connection.getresponse()
        return response.status, [json.loads(line) for line in response.read().splitlines()]


@pytest.mark.parametrize(
    ("program", "served_paths", "other_status"),
    [
        (None, [], 404),
        ("ollama", ["/api/version", "/api/ps", "/api/show", "/api/chat"], 404),
        ("llama.cpp", ["/props"], 404),
        ("lm-studio", ["/api/v0/models"], 200),
    ],
)
def test_program_serves_only_its_own_routes(program, served_paths, other_status):
    with ScriptedModel(program=program) as model:
        for path, body in ROUTES.items():
            status, [document] = send_request(model, path, body)
            assert (status, "error" in document) == ((200, False) if path in served_paths else (other_status, True))
        assert ("OPENAI_COMPATIBLE_CONTINUE_UNCONFIRMED" in model.settings()) == (program is None)
    assert [call.path for call in model.calls if call.kind != "get"] == (["/api/chat"] if program == "ollama" else [])


def test_ollama_streams_by_default_and_sends_errors_as_strings():
    request = {"model": "scripted", "tools": [{}], "messages": [{"role": "user", "content": "Hi"}]}
    failing_request = request | {"messages": [{"role": "user", "content": script(fail(500, message="no memory"))}]}
    with ScriptedModel(program="ollama") as model:
        _, frames = send_request(model, "/api/chat", request)
        assert [frame["done"] for frame in frames] == [False, False, True]
        assert send_request(model, "/api/chat", failing_request) == (500, [{"error": "no memory"}])
        assert send_request(model, "/api/show", {"model": "x"}) == (404, [{"error": "model 'x' not found"}])


def test_unknown_program_is_rejected():
    with pytest.raises(ValueError, match=r"one of ollama, llama\.cpp, lm-studio, got 'vllm'"):
        ScriptedModel(program="vllm")
