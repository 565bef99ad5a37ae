"""Every wait can be cancelled."""

import threading
import uuid
from contextlib import contextmanager

import pytest

from orchestrator.demo import commit_all, say, script
from orchestrator.files.locks import locked
from orchestrator.image.build import build_image
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.waiting import Cancelled, cancel_on, poll
from tests.support.engine import leftovers, running


@contextmanager
def cancelled_once(condition):
    """The block, which would go on for minutes, must end when `condition` comes to hold."""
    event = threading.Event()
    threading.Thread(target=lambda: (poll(lambda: condition() or None, 120), event.set()), daemon=True).start()
    with pytest.raises(Cancelled), cancel_on(event):
        yield


def test_a_start(reference, settings_file, options):
    env = {"OUROBOROS_REFERENCE_FAULT": "never-ready"}
    server = IsolatedServer(reference, None, settings_file, env=env, options=options)
    with cancelled_once(lambda: server.port):
        server.start(9999)
    assert leftovers(options) == []


def test_the_waits_on_a_running_server(reference, settings_file, options, model):
    with IsolatedServer(reference, None, settings_file, options=options) as server:
        task = server.submit(script(say("done", after=9999)))
        for wait in lambda: server.wait_task(task), lambda: server.wait_for_absorb("", 0):
            with cancelled_once(lambda: model.calls):
                wait()
        assert server.request("GET", f"/api/tasks/{task}").json()["status"] == "running"
        with cancelled_once((server.data_root / "began").exists):
            server.exec("touch /data/began; sleep 9876; true")
        assert poll(lambda: server.exec(["pgrep", "-fx", "sleep 9876"]).exit_code or None, 10) == 1


def test_a_build(options, tmp_path):
    build_image(None, options)
    (tmp_path / "requirements.txt").write_text(f"# {uuid.uuid4()}\n")
    with cancelled_once(lambda: running(options)):
        build_image(commit_all(tmp_path, "Start"), options)
    assert leftovers(options) == []


def test_a_lock(tmp_path):
    with locked(tmp_path / "lock"), cancelled_once(lambda: True), locked(tmp_path / "lock"):
        pytest.fail("it was taken twice")
