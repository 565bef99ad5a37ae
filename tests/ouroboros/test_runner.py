"""The members and helpers of upstream's runner that its drivers use."""

import asyncio
import hashlib
import json
import stat
import time
from urllib.error import HTTPError, URLError

import pytest

from orchestrator import IsolatedServer, _api, _api_status, _settings_json_bytes, aio
from orchestrator.demo import say, script, write
from orchestrator.engine.containers import Container
from orchestrator.errors import EngineError, InputError, SandboxDied
from orchestrator.waiting import poll


@pytest.fixture
def make_server(reference, settings_file, options):
    def make_server(fault="", data_root=None, server_class=IsolatedServer, **arguments):
        env = {"OUROBOROS_REFERENCE_FAULT": fault} if fault else {}
        return server_class(reference, data_root, settings_file, **{"options": options, "env": env, **arguments})

    return make_server


def print_as_server(server, command):
    completed = server.exec(f"{command} >/proc/$(cat /run/private/server.pid)/fd/1")
    assert completed.exit_code == 0, completed.stderr


def test_stdio_path_is_written_while_the_server_runs_and_appended_to_by_each_start(make_server, tmp_path):
    stdio_path = tmp_path / "logs/server.log"
    server = make_server(stdio_path=stdio_path)
    with server:
        print_as_server(server, "echo first-start")
        assert poll(lambda: "first-start" in stdio_path.read_text() or None, 20)
    with server:
        print_as_server(server, "echo second-start")
    sections = stdio_path.read_text().split("--- server start at ")[1:]
    assert [("first-start" in text, "second-start" in text) for text in sections] == [(True, False), (False, True)]
    assert stat.S_IMODE(stdio_path.stat().st_mode) == 0o600


def test_failed_start_leaves_its_output_and_an_exited_process(make_server, tmp_path):
    server = make_server("exit:7", stdio_path=tmp_path / "server.log")
    with pytest.raises(SandboxDied):
        server.start()
    assert server.stop() == []
    assert (tmp_path / "server.log").read_text().count("told to exit with 7") == 1
    assert server.proc.poll() is not None


def test_stdio_path_grows_no_further_than_the_log_limit(make_server, options, tmp_path):
    stdio_path = tmp_path / "server.log"
    with make_server(stdio_path=stdio_path, options=options.replace(log_size="1m")) as server:
        print_as_server(server, "for n in $(seq 30); do printf '%099999d\\n' 0; sleep 0.05; done")
        assert poll(lambda: stdio_path.read_text().endswith("1 MiB log limit]\n") or None, 20)
    assert stdio_path.stat().st_size < (1 << 20) + 200


@pytest.mark.parametrize(("path", "cause"), [("data/server.log", "inside data_root"), (".", "cannot write to")])
def test_unusable_stdio_path_is_refused(make_server, tmp_path, path, cause):
    server = make_server(data_root=tmp_path / "data", stdio_path=tmp_path / path)
    with pytest.raises(InputError, match=cause):
        server.start()
    assert server.proc is None


def test_proc_reports_the_exit_code_and_refuses_pid(make_server):
    with make_server() as server:
        assert server.proc.poll() is None
        with pytest.raises(InputError, match=r"proc\.pid"):
            _ = server.proc.pid
        server.submit("FAULT die:9")
        assert poll(server.proc.poll, 30) == server.proc.returncode == 9


def test_stop_records_an_exit_that_the_engine_did_not_confirm(make_server, monkeypatch):
    def fail_to_remove(_container):
        raise EngineError("the engine did not answer")

    server = make_server().start()
    with monkeypatch.context() as patch, pytest.raises(EngineError):
        patch.setattr(Container, "remove", fail_to_remove)
        server.stop()
    assert server.stop_unconfirmed == server.stop() == [f"sandbox {server.name}: the engine did not answer"]
    for container in server.handle.containers.values():
        container.remove()


@pytest.mark.parametrize(("fault", "grace_seconds"), [("ignore-sigterm", 0), ("ignore-sigterm", 9), ("", 600)])
def test_stop_waits_up_to_stop_grace_sec_and_saves_edits(make_server, tmp_path, fault, grace_seconds):
    server = make_server(fault, tmp_path / "data")
    server.stop_grace_sec = grace_seconds
    server.start().exec("echo edited >/repo/note.txt")
    start_time = time.monotonic()
    assert server.stop() == []
    expected_seconds = grace_seconds if fault else 0
    assert expected_seconds <= time.monotonic() - start_time < expected_seconds + 5
    with make_server(data_root=tmp_path / "data") as restarted:
        assert restarted.exec("cat /repo/note.txt").stdout == "edited\n"


def test_server_sees_no_provider_failure_during_its_grace_period(make_server, model, tmp_path):
    server = make_server("ignore-sigterm", tmp_path / "data")
    server.stop_grace_sec = 3
    task_id = server.start().submit(script(say("too late", after=600)))
    assert poll(lambda: model.calls or None, 30)
    server.stop()

    with make_server(data_root=tmp_path / "data") as restarted:
        assert restarted.wait_task(task_id, 30)["status"] == "cancelled"


@pytest.mark.parametrize("grace_seconds", [-1, float("inf"), float("nan"), "5"])
def test_invalid_stop_grace_sec_is_refused_at_start(make_server, grace_seconds):
    server = make_server()
    server.stop_grace_sec = grace_seconds
    with pytest.raises(InputError, match="stop_grace_sec"):
        server.start()


@pytest.mark.parametrize("attribute", ["_env", "_state", "_wait_ready", "_patch_settings_ports", "host_service_port"])
def test_override_without_effect_is_refused_by_name(make_server, attribute):
    server_class = type("DriverServer", (IsolatedServer,), {attribute: dict})
    with pytest.raises(InputError, match=rf"DriverServer\.{attribute} has no effect"):
        make_server(server_class=server_class).start()


def test_task_posted_with_api_helper_changes_the_hosts_workspace(make_server, tmp_path):
    workspace = tmp_path / "workspace"
    workspace.mkdir()
    body = {"description": script(write("result.txt", "42")), "workspace_root": str(workspace)}
    with make_server() as server:
        task_id = _api(server.base_url, "POST", "/api/tasks", body)["task_id"]
        assert server.wait_task(task_id, 60)["status"] == "completed"
    assert (workspace / "result.txt").read_text() == "42"


def test_api_helpers_report_refusals_and_a_stopped_server(make_server):
    with make_server() as server:
        assert _api(server.base_url, "GET", "/api/state")["supervisor_ready"] is True
        assert _api_status(server.base_url, "POST", "/api/tasks", {"description": ""})["status"] == 400
        with pytest.raises(HTTPError) as refusal:
            _api(server.base_url, "GET", "/api/tasks/unknown")
        assert refusal.value.code == 404
    assert _api_status(server.base_url, "GET", "/api/state")["status"] == 0
    with pytest.raises(URLError):
        _api(server.base_url, "GET", "/api/state")


def test_api_helper_refuses_a_base_url_read_before_start(make_server):
    with pytest.raises(InputError, match="base_url"):
        _api(make_server().base_url, "GET", "/api/state")


def test_digest_of_serialized_settings_pins_the_file(make_server, settings_file):
    content = _settings_json_bytes(json.loads(settings_file.read_text()) | {"OUROBOROS_NOTE": "é"})
    settings_file.write_bytes(content)
    digest = hashlib.sha256(content).hexdigest()
    plan = make_server(settings_authoritative_env=True, expected_settings_sha256=digest).plan
    assert (plan.source_sha256, plan.settings["OUROBOROS_NOTE"]) == (digest, "é")


def test_async_server_has_the_same_stop_members(make_server, tmp_path):
    server = make_server(server_class=aio.IsolatedServer, stdio_path=tmp_path / "server.log")
    server.stop_grace_sec = 1

    async def start_and_stop():
        await server.start()
        return await server.stop()

    assert asyncio.run(start_and_stop()) == server.stop_unconfirmed == []
    assert server.blocking.stop_grace_sec == 1
    assert server.stdio_path.read_text().startswith("--- server start")
