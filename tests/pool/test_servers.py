import json
import subprocess
import sys
from pathlib import Path

import pytest
import requests

from orchestrator.demo import reference_clone
from orchestrator.engine.connection import connect
from orchestrator.errors import InputError
from orchestrator.ouroboros.options import Options
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.pool import Pool
from orchestrator.waiting import poll
from tests.support.engine import leftovers

PLACES = "/data/mark /repo/mark /tmp/mark /home/sandbox/mark /opt/venv/mark /dev/shm/mark /workspaces/mark"


def assert_nothing_passes(first, second):
    assert first.exec(f"touch {PLACES} && (setsid sleep 987 >/dev/null 2>&1 &)").exit_code == 0
    task = first.submit("hello")
    assert first.wait_task(task, 60)["status"] == "completed"
    assert first.exec(["pgrep", "-fx", "sleep 987"]).exit_code == 0

    assert second.exec(f"ls {PLACES}").stdout == ""
    assert second.exec(["pgrep", "-fx", "sleep 987"]).exit_code == 1
    assert second.request("GET", f"/api/tasks/{task}").status == 404
    with_first_token = first.base_url.replace(f":{first.port}/", f":{second.port}/")
    assert requests.get(f"{second.base_url}/api/health", timeout=10).ok
    assert not requests.get(f"{with_first_token}/api/health", timeout=10).ok


@pytest.mark.parametrize("source", ["clone", "snapshot"])
def test_no_file_process_task_or_token_passes_between_leases_or_forks(source, reference, settings_file, options):
    origin = reference
    if source == "snapshot":
        with IsolatedServer(reference, None, settings_file, options=options) as parent:
            origin = parent.snapshot()
    with Pool(lambda: IsolatedServer(origin, None, settings_file, options=options), 1) as pool:
        with pool.lease() as first, pool.lease() as second:
            assert_nothing_passes(first, second)
        # It boots only now, after the first has been used.
        pool.release(pool.acquire())
        with pool.lease() as later:
            assert later.exec(f"ls {PLACES}; pgrep -fx 'sleep 987'").stdout == ""
    assert leftovers(options) == []


def test_a_dead_or_outdated_server_is_never_handed_out(tmp_path, settings_file, options, monkeypatch):
    clone = reference_clone(tmp_path / "clone")
    with Pool(lambda: IsolatedServer(clone, None, settings_file, options=options), 1) as pool:

        def replaces(change):
            pool.wait_until_full()
            (waiting,) = pool.ready
            change(waiting)
            with pool.lease() as server:
                server.check()
                return server is not waiting, server.attestation["repo_version"]

        assert not replaces(lambda _: monkeypatch.setenv("UNRELATED", "1"))[0]
        assert replaces(lambda waiting: waiting.handle.containers["sandbox"].remove())[0]
        assert replaces(lambda _: (clone / "VERSION").write_text("7.7.7\n")) == (True, "7.7.7")
        assert replaces(lambda _: None) == (False, "7.7.7")


def test_the_fingerprint_follows_code_settings_keys_environment_and_options(
    tmp_path, settings_file, options, monkeypatch
):
    clone = reference_clone(tmp_path / "clone")
    stored = json.loads(settings_file.read_text())
    seen = []
    for change in (
        lambda: None,
        lambda: (clone / "VERSION").write_text("7.7.7\n"),
        lambda: (clone / "VERSION").write_text("7.7.8\n"),
        lambda: settings_file.write_text(json.dumps(stored | {"TOTAL_BUDGET": 3})),
        lambda: settings_file.write_text(json.dumps(stored | {"OPENAI_COMPATIBLE_API_KEY": "another-key-123"})),
        lambda: settings_file.write_text(json.dumps(stored)) and monkeypatch.setenv("OUROBOROS_PRE_PUSH_TESTS", "0"),
        lambda: monkeypatch.setenv("ORCHESTRATOR_PIDS", "500"),
    ):
        change()
        now, again = (IsolatedServer(clone, None, settings_file).fingerprint() for _ in range(2))
        assert now == again
        assert now not in seen
        seen.append(now)


def test_closing_does_not_wait_for_a_server_that_never_gets_ready(reference, settings_file, options):
    env = {"OUROBOROS_REFERENCE_FAULT": "never-ready"}
    with Pool(lambda: IsolatedServer(reference, None, settings_file, env=env, options=options), 1, ready_timeout=9999):
        assert poll(lambda: leftovers(options) or None, 60)
    assert leftovers(options) == []


def test_memory_sets_the_limit(reference, settings_file, options):
    third = Options(memory=int(connect().host.memory * 0.29))
    with Pool(lambda: IsolatedServer(reference, None, settings_file, options=third), 8, total=0) as pool:
        assert pool.limit == 3


def test_a_factory_that_starts_its_server_is_refused(reference, settings_file, options):
    with pytest.raises(InputError, match="not started"):
        Pool(lambda: IsolatedServer(reference, None, settings_file, options=options).start()).start()
    assert leftovers(options) == []


def test_the_example_of_another_server(options):
    example = Path(__file__).parents[2] / "examples/other_server.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True)
    expected = "alone: ['hello']\nleased: ['hello', 'first']\nleased: ['hello', 'second']\n"
    assert done.stdout == expected, done.stderr
    assert leftovers(options) == []
