import json
from contextlib import suppress
from unittest.mock import Mock

import pytest

from orchestrator.demo import say, script, shell, write
from orchestrator.errors import SandboxUnreachable, TaskRefused
from orchestrator.ouroboros.api.state import is_idle
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.waiting import poll

TIMEOUT = 180


def start_slow_task(server, model, *steps):
    """Submit a task, and return once it is waiting for the model."""
    title = f"Slow task {len(model.calls)}."
    task_id = server.submit(script(*steps or [say("too late", after=600)], title=title))
    assert poll(lambda: any(call.kind == "task" and title in call.task for call in model.calls) or None, TIMEOUT)
    return task_id


def wait_until_idle(server):
    """Ouroboros shows a task as completed while its worker still holds it."""
    assert poll(lambda: is_idle(server.request("GET", "/api/state").json()) or None, TIMEOUT)


@pytest.mark.quick
def test_edits_to_a_workspace_come_back(server, workspace):
    steps = write("edited.txt", "after the task\n"), write("new/added.txt", "é\n"), shell("rm deleted.txt"), say("ok")
    result = server.wait_task(server.submit(script(*steps), workspace_root=workspace), TIMEOUT)

    assert (result["status"], result["reason_code"], result["result"]) == ("completed", "final_message", "ok")
    files = {str(path.relative_to(workspace)): path.read_text() for path in workspace.rglob("*.txt")}
    assert files == {"kept.txt": "before\n", "edited.txt": "after the task\n", "new/added.txt": "é\n"}
    assert result["artifact_status"] == "ready_with_changes"
    assert result.get("cost_usd", result.get("accounted_upper_bound_usd")) > 0
    patch = server.request("GET", f"/api/tasks/{result['task_id']}/artifacts/workspace.patch").body
    assert b"+after the task" in patch
    assert b"deleted file" in patch


def test_a_deadline_under_two_minutes_allows_no_work(server, workspace):
    task_id = server.submit(script(write("late.txt", "x")), workspace_root=workspace, timeout_sec=100)
    assert server.wait_task(task_id, TIMEOUT)["reason_code"] == "deadline_local"
    assert not (workspace / "late.txt").exists()


def test_cancel_answers(server, model):
    running, queued = start_slow_task(server, model), server.submit("Wait in the queue.")
    assert server.wait_task(running, 0.1) == {"status": "timeout"}
    assert server.cancel_task(running, stop_policy="whenever")["status"] == 400

    cascaded = {"ok": True, "task_id": queued, "cascade": True}
    assert server.cancel_task(queued, cascade=True) == {"status": 200, "body": cascaded}
    assert server.cancel_task(running) == {"status": 200, "body": {"ok": True, "task_id": running}}
    assert [server.wait_task(each, TIMEOUT)["status"] for each in (running, queued)] == ["cancelled"] * 2

    for gone in (running, "unknown"):
        answer = server.cancel_task(gone)
        assert (answer["status"], set(answer["body"])) == (404, {"error", "task_id"})
    assert server.wait_task(server.submit("The busy worker was replaced."), TIMEOUT)["status"] == "completed"


def test_hurry_and_finalize_answers(server, model):
    task_id = start_slow_task(server, model, *[{**shell("true"), "sleep": 2}] * 60)

    first, again, other = server.hurry_task(task_id), server.hurry_task(task_id), server.hurry_task(task_id, "r2")
    assert [(each["status"], each["body"]["duplicate"]) for each in (first, again, other)] == [
        (200, False),
        (200, True),
        (200, True),
    ]
    assert (first["body"]["state"], first["body"]["request_id"]) == ("requested", again["body"]["request_id"])

    for _ in range(2):
        answer = server.cancel_task(task_id, stop_policy="finalize_then_cancel")
        assert (answer["status"], answer["body"]["cancel_state"]) == (202, "pending")
    refused = server.hurry_task(task_id, "r3")
    assert (refused["status"], refused["body"]["reason_code"]) == (409, "cancel_pending")

    result = server.wait_task(task_id, TIMEOUT)
    assert result["reason_code"] == "owner_requested_finalization"
    # Ouroboros v7 fails a task whose model calls a tool when it is told to answer.
    assert result["status"] in ("completed", "failed")
    wait_until_idle(server)
    for gone in (task_id, "unknown"):
        answer = server.hurry_task(gone)
        assert (answer["status"], answer["body"]["reason_code"]) == (404, "task_not_live")


def test_a_submit_whose_reply_is_lost_runs_once(server, model, workspace, monkeypatch):
    deliver, statuses = server.handle.request, []

    def lose_first_reply(method, path, *args, **kwargs):
        reply = deliver(method, path, *args, **kwargs)
        if (method, path) == ("POST", "/api/tasks"):
            statuses.append(reply.status)
            if len(statuses) == 1:
                raise SandboxUnreachable("the reply was lost")
        return reply

    monkeypatch.setattr(server.handle, "request", lose_first_reply)
    task_id = server.submit(script(shell("echo ran >> runs.txt")), workspace_root=workspace)
    assert statuses == [200, 409]
    assert server.wait_task(task_id, TIMEOUT)["status"] == "completed"
    assert (workspace / "runs.txt").read_text() == "ran\n"

    with pytest.raises(TaskRefused) as refusal:
        server.submit("Another task under the same id.", task_id=task_id)
    assert refusal.value.status == 409


def test_a_re_exec_is_no_death(server):
    earlier = server.submit(script(say("from before")))
    assert server.wait_task(earlier, TIMEOUT)["status"] == "completed"
    wait_until_idle(server)
    # Before the first restart, Ouroboros v6 has stored no commit.
    assert server.current_sha() in ("", server.head()[:8])

    # The gap is looked for from inside, since a call from outside waits a short one out.
    restart = """curl -s -H 'Content-Type: application/json' -d '{"cmd": "/restart"}' 127.0.0.1:8765/api/command"""
    until_the_gap = "while curl -sm 5 -o /dev/null 127.0.0.1:8765/api/health; do sleep 0.01; done"
    done = server.exec(f"{restart}; {until_the_gap}", timeout=TIMEOUT)
    assert (done.exit_code, json.loads(done.stdout)) == (0, {"status": "ok"})
    with suppress(SandboxUnreachable):
        server.request("GET", "/api/health", timeout=10)
    later = server.submit(script(say("from after")))
    assert [server.wait_task(each, TIMEOUT)["result"] for each in (earlier, later)] == ["from before", "from after"]
    assert server.current_sha() == server.head()[:8]


def test_the_server_still_answers_after_a_quiet_spell(server):
    # Ouroboros closes a connection after 5 idle seconds, but a forked worker may hold it open and never read it.
    assert server.exec("sleep 6").exit_code == 0
    assert server.request("GET", "/api/health", timeout=30).status == 200


def test_task_at_its_cost_cap_ends_at_once(clone, settings_file, options, workspace):
    steps = [{**write(f"{index}.txt", "x"), "cost": 2} for index in range(4)]
    options = options.replace(set={"OUROBOROS_PER_TASK_COST_USD": 1})
    with IsolatedServer(clone, None, settings_file, options=options) as server:
        task = server.wait_task(server.submit(script(*steps), workspace_root=workspace), TIMEOUT)
        assert task["reason_code"] in ("budget_paused", "budget_exhausted")
        assert not (workspace / "3.txt").exists()
        wait_until_idle(server)


def test_waiting_for_a_slow_task_makes_few_requests(server, model, monkeypatch):
    task_id = start_slow_task(server, model)
    request = Mock(wraps=server.handle.request)
    monkeypatch.setattr(server.handle, "request", request)

    assert server.wait_task(task_id, 10) == {"status": "timeout"}

    assert 0 < request.call_count <= 14


@pytest.mark.parametrize("interruption", ["stop", "snapshot"])
def test_interrupted_task_is_cancelled_and_the_next_server_is_idle(
    clone, settings_file, options, model, tmp_path, interruption
):
    with IsolatedServer(clone, tmp_path / "data", settings_file, options=options) as server:
        task_id = start_slow_task(server, model)
        successor = server
        if interruption == "snapshot":
            successor = IsolatedServer(server.snapshot(), None, settings_file, options=options)
    call_count = sum(call.kind == "task" for call in model.calls)

    with successor:
        assert successor.wait_task(task_id, TIMEOUT)["status"] == "cancelled"
        wait_until_idle(successor)

    assert sum(call.kind == "task" for call in model.calls) == call_count
