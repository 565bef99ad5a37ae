"""When a server counts as ready."""

import json
from types import SimpleNamespace

import pytest

from orchestrator.demo import commit_all, reference_clone
from orchestrator.errors import NotReady
from orchestrator.files.tree import Tree
from orchestrator.ouroboros.boot import readiness
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.sandbox.http import Reply
from tests.support.engine import leftovers

EVENTS = "logs/events.jsonl"
WORKER_READY = b'{"type": "worker_ready"}\n'


@pytest.fixture
def boot(tmp_path, monkeypatch):
    """A probe of a server that the test plays, on a clock that moves by 10 ms a look."""
    boot = SimpleNamespace(now=0, asked=[], state={}, data=Tree(tmp_path), probe=readiness.ReadinessProbe())
    monkeypatch.setattr(readiness, "time", SimpleNamespace(monotonic=lambda: boot.now))

    def get(path):
        boot.asked.append(path)
        return Reply(200, json.dumps(boot.state).encode())

    def ready_within(seconds):
        for _ in range(round(seconds * 100)):
            boot.now += 0.01
            if not boot.probe(get, boot.data):
                return True
        return False

    boot.ready_within = ready_within
    return boot


def up(workers):
    return {"supervisor_ready": True, "workers_total": workers, "workers_alive": workers}


@pytest.mark.parametrize("seconds", [0.01, 0.3, 1.7, 30])
def test_a_server_that_logs_no_events_is_found_ready_within_a_fifth_of_a_second(boot, seconds):
    boot.probe.begin(boot.data)
    assert not boot.ready_within(seconds)
    boot.state = up(1)
    assert boot.ready_within(0.1)


def test_one_that_does_is_left_alone_until_a_worker_has_booted_and_needs_them_all(boot):
    boot.data.write(EVENTS, WORKER_READY * 2)
    boot.probe.begin(boot.data)
    boot.state = up(2)
    assert not boot.ready_within(0.9)
    assert boot.asked == ["/api/health"]
    boot.data.write(EVENTS, WORKER_READY * 3)
    assert not boot.ready_within(5)
    boot.data.write(EVENTS, WORKER_READY * 4)
    assert boot.ready_within(0.1)


@pytest.fixture
def stalling(reference, settings_file, options, tmp_path, monkeypatch):
    monkeypatch.setattr(readiness, "STALL_SECONDS", 2)
    fault = "OUROBOROS_REFERENCE_FAULT"
    return lambda boots: IsolatedServer(
        reference, tmp_path / "data", settings_file, env={fault: f"stalled-worker:{boots}"}, options=options
    )


def test_a_server_whose_worker_never_boots_is_replaced(stalling):
    """Field case S6."""
    with stalling(1) as server:
        assert server.wait_task(server.submit("Say done."), 60)["status"] == "completed"
        assert (server.data_root / EVENTS).read_text().count("server_boot") == 2


def test_the_third_stall_fails_the_start(stalling, options, tmp_path):
    with pytest.raises(NotReady, match="stalled"):
        stalling(99).start()
    assert (tmp_path / "data" / EVENTS).read_text().count("server_boot") == 3
    assert leftovers(options) == []


def test_a_server_with_another_log_and_no_events_works(settings_file, options, tmp_path):
    clone = reference_clone(tmp_path / "clone")
    for path in (clone / "refserver").glob("*.py"):
        lines = path.read_text().splitlines(keepends=True)
        path.write_text("".join(line for line in lines if "files.log_event" not in line).replace("logging.info", "max"))
    (clone / "refserver/boot.py").write_text((clone / "refserver/boot.py").read_text().replace('"server.log"', '"a"'))
    with IsolatedServer(commit_all(clone, "Log nothing"), None, settings_file, options=options) as server:
        assert server.wait_task(server.submit("Say done."))["status"] == "completed"
        assert not (server.data_root / EVENTS).exists()
        assert "uvicorn" in server.attestation["boot_shortcuts"]["early_imports"]
