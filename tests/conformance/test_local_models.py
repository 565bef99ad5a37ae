"""A server completes a task on each local model server with no consent setting, and the gateway records its calls."""

import json

import pytest

from orchestrator.demo import ScriptedModel, say, script, write
from orchestrator.demo.local_programs import PROGRAMS
from orchestrator.ouroboros.prompts import OUROBOROS
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.trajectory.atif import trajectory_of
from orchestrator.waiting import poll

TIMEOUT = 180


def read_settled_calls(record, model):
    """Return the recorded calls if each model call that `model` received has ended, otherwise None."""
    record.read()
    calls = record.calls()
    received_count = sum(call.kind != "get" for call in model.calls)
    return calls if len(calls) == received_count and not record.has_open_calls else None


@pytest.mark.parametrize("program", PROGRAMS)
def test_task_completes_and_its_calls_are_recorded(clone, options, workspace, tmp_path, program):
    description = script(write("added.txt", "local\n"), say("ok"))
    settings_file = tmp_path / "settings.json"
    with ScriptedModel(program=program) as model:
        settings_file.write_text(json.dumps(model.settings()))
        with IsolatedServer(clone, None, settings_file, options=options) as server:
            result = server.wait_task(server.submit(description, workspace_root=workspace), TIMEOUT)
            assert (result["status"], result["result"]) == ("completed", "ok"), server.audit()
            calls = poll(lambda: read_settled_calls(server.handle.calls, model), TIMEOUT)
            trajectory = trajectory_of(server.handle.calls, OUROBOROS)

    assert (workspace / "added.txt").read_text() == "local\n"
    outcomes = {(call.answered_by, call.error, call.prompt_tokens, call.completion_tokens) for call in calls}
    assert outcomes == {("scripted", "", 100, 10)}
    assert len({call.thread for call in calls if call.has_tools}) == 1

    [task] = [step["message"] for step in trajectory["steps"] if step["source"] == "user"]
    assert task.startswith(description)
    first_turn, *_, last_turn = (step for step in trajectory["steps"] if step["source"] == "agent")
    [tool_call] = first_turn["tool_calls"]
    assert tool_call["arguments"] == {"path": "added.txt", "content": "local\n"}
    assert first_turn["observation"]["results"][0]["source_call_id"] == tool_call["tool_call_id"]
    assert last_turn["message"] == "ok"
