import hashlib
import json
import signal

import pytest

from orchestrator.demo import reference_clone
from tests.demo.host import eventually


def test_the_clone_has_the_same_commit_whatever_the_callers_git_settings(own_clone, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_AUTHOR_NAME", "other")
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "elsewhere"))
    other = reference_clone(tmp_path / "other")
    branch = ".git/refs/heads/ouroboros"
    assert (other / branch).read_text() == (own_clone / branch).read_text()


def test_with_no_provider_it_is_ready_without_workers(boot):
    server = boot({}).ready()
    assert (server.state()["workers_total"], server.state()["supervisor_error"]) == (0, None)
    reply = server.call("/api/tasks", {"description": "x"})
    assert (reply.status_code, reply.json()["reason_code"]) == (503, "worker_pool_unavailable")
    assert "<h1>Reference server" in server.call("/").text


def test_the_pin_is_checked(boot, provider):
    digest = hashlib.sha256(json.dumps(provider.settings()).encode()).hexdigest()
    assert boot(OUROBOROS_SETTINGS_SHA256="0" * 64).process.wait(30) == 2
    assert boot(OUROBOROS_SETTINGS_SHA256=digest).ready().state()["workers_alive"] == 1


def test_only_direct_provider_needs_no_settings_rewrite_except_under_the_fault(boot):
    settings = {"ANTHROPIC_API_KEY": "fake"}
    digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()
    boot(settings, OUROBOROS_SETTINGS_SHA256=digest).ready().stop()
    fault = {"OUROBOROS_REFERENCE_FAULT": "writes-settings"}
    assert boot(settings, OUROBOROS_SETTINGS_SHA256=digest, **fault).process.wait(30) == 3
    first = boot(settings, **fault).ready()
    first.stop()
    rewritten = json.loads(first.settings_path.read_text())
    assert rewritten["OUROBOROS_MODEL"].startswith("anthropic::")
    assert boot(rewritten).ready().settings_path.read_text() == json.dumps(rewritten)


def test_a_restart_keeps_the_process_and_the_results(boot):
    server = boot().ready()
    task_id = server.run("Anything")["task_id"]
    assert server.state()["sha"] == ""
    server.call("/api/command", {"cmd": "/restart"})
    eventually(lambda: server.log.read_text().count("Supervisor ready.") == 2)
    assert server.process.poll() is None
    assert len(server.state()["sha"]) == 8
    assert server.task(task_id)["result"] == "done"


def test_task_that_ran_at_sigterm_is_held_at_the_next_boot(boot):
    server = boot().ready()
    task_id = server.submit("FAULT hang")
    eventually(lambda: server.task(task_id)["status"] == "running")
    server.stop()
    assert server.process.returncode == -signal.SIGTERM
    server = boot().ready()
    task = server.task(task_id)
    assert (task["status"], task["reason_code"], server.state()["pending_count"]) == ("scheduled", "saved_work_hold", 1)


@pytest.mark.parametrize(
    ("path", "body", "code"),
    [("/api/command", {"cmd": "/panic"}, 99), ("/api/tasks", {"description": "FAULT die:137"}, 137)],
)
def test_it_exits_on_request(boot, path, body, code):
    server = boot().ready()
    assert server.call(path, body).status_code == 200
    assert server.process.wait(30) == code


def test_fault_exit(boot):
    assert boot(OUROBOROS_REFERENCE_FAULT="exit:7").process.wait(30) == 7


def test_fault_never_ready(boot):
    server = boot(OUROBOROS_REFERENCE_FAULT="never-ready")
    eventually(lambda: server.log.stat().st_size > 2**20)
    assert not server.state()["supervisor_ready"]
    assert server.call("/api/tasks", {"description": "x"}).status_code == 503


def test_faults_combine(boot):
    server = boot(OUROBOROS_REFERENCE_FAULT="supervisor-error,wrong-version,ignore-sigterm").ready()
    server.process.terminate()
    assert "told to fail" in server.state()["supervisor_error"]
    assert server.call("/api/health").json()["runtime_version"] == "0.0.0-wrong"
    server.call("/api/command", {"cmd": "/panic"})
    assert server.process.wait(30) == 99


def test_fault_no_workers(boot, provider):
    state = boot(provider.settings() | {"OUROBOROS_REFERENCE_FAULT": "no-workers"}).ready().state()
    assert (state["workers_total"], state["workers_alive"]) == (1, 0)
