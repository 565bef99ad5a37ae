"""A task's changes outlive its sandbox, however that ends; and its attachments reach it."""

import subprocess
import sys

import pytest

from orchestrator.demo import script, write
from orchestrator.errors import InputError, SandboxDied
from orchestrator.ouroboros.api.client import RunningServer
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.pool import Pool
from orchestrator.sandbox.cleanup import collect_garbage
from orchestrator.waiting import poll
from orchestrator.workspace.kept import Kept
from orchestrator.workspace.restore import restore
from tests.support.controllers import controller
from tests.support.engine import running


def finish_a_task(server, origin):
    """Without `wait_task`."""
    task_id = server.submit(script(write("a.txt", "work")), workspace_root=origin)
    assert RunningServer(server.handle).watch(task_id, 60)["status"] == "completed"
    return task_id


def assert_kept_and_named(options, origin, said):
    collect_garbage(options.state)
    (kept,) = Kept.all(options.home)
    assert f"orchestrator restore {kept.id}" in said
    assert (origin / "a.txt").read_text() == "a"
    restore(kept)
    assert (origin / "a.txt").read_text() == "work"


def command(*arguments):
    code = "from orchestrator.cli.main import main; main()"
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True)


def test_w5_a_pools_release_and_so_stop(clone, settings_file, options, origin, caplog):
    pool = Pool(lambda: IsolatedServer(clone, None, settings_file, options=options), 0)
    with pool, pool.lease() as server:
        finish_a_task(server, origin)
        # The way in of a benchmark, whose copies are not kept.
        server.exec("echo scored >a.txt", cwd=server.handle.copy_in(origin).path)
    assert_kept_and_named(options, origin, caplog.text)


def test_w5_the_time_to_live_and_down(clone, settings_file, options, origin):
    with IsolatedServer(clone, None, settings_file, options=options) as server:
        finish_a_task(server, origin)
        server.handle.update(limits=options.limits.model_copy(update={"ttl": 0.1}))
        server.detach()
        assert poll(lambda: not running(options) or None, 60)
        said = command("down", server.name).stderr
    assert_kept_and_named(options, origin, said)


def test_w5_a_killed_controller_and_gc(clone, settings_file, options, origin, tmp_path):
    body = f"""
        from orchestrator.ouroboros.api.client import RunningServer
        task = server.start().submit(script(write("a.txt", "work")), workspace_root={str(origin)!r})
        print(RunningServer(server.handle).watch(task, 60)["status"])
        time.sleep(600)
    """
    with controller(body, clone, tmp_path / "data", settings_file) as process:
        assert process.stdout.readline() == "completed\n"
    assert_kept_and_named(options, origin, command("gc").stderr)


def test_w5_a_wait_for_a_crashed_server_brings_the_changes_back(clone, settings_file, options, origin):
    with IsolatedServer(clone, None, settings_file, options=options) as server:
        task_id = finish_a_task(server, origin)
        server.submit("FAULT die:1")
        assert poll(lambda: not server.handle.containers["sandbox"].state().running or None, 60)
        with pytest.raises(SandboxDied):
            server.wait_task(task_id)
        assert (origin / "a.txt").read_text() == "work"
    assert not any(kept.pending for kept in Kept.all(options.home))


def test_w13_attachments_are_copied_in(clone, settings_file, options, origin, tmp_path, monkeypatch):
    sent, create = [], RunningServer.create
    monkeypatch.setattr(RunningServer, "create", lambda self, body: sent.append(body) or create(self, body))
    with IsolatedServer(clone, None, settings_file, options=options) as server:
        given = [{"path": origin / "a.txt", "label": "First"}, str(origin / "sub/b.txt"), "/repo/VERSION"]
        task_id = server.submit("Read them.", attachments=given)
        first, second, third = sent[0]["attachments"]
        assert (first["label"], third["path"]) == ("First", "/repo/VERSION")
        assert first["path"].endswith("/a.txt") and second["path"].endswith("/b.txt")
        assert server.exec(["cat", first["path"], second["path"]]).stdout == "ab"
        server.wait_task(task_id)

        (tmp_path / "site.pem").touch()
        with (tmp_path / "big").open("wb") as big:
            big.truncate(51 << 20)
        (server.data_root / "out").symlink_to(origin / "a.txt")
        wrong = [tmp_path / name for name in ("absent", "site.pem", "big")]
        for each in *wrong, origin, settings_file, server.data_root / "out", {"label": "x"}, 3, "\0":
            with pytest.raises(InputError, match="attachment"):
                server.submit("Read it.", attachments=[origin / "a.txt", each])
        assert len(sent) == 1
        assert server.exec("ls /workspaces").stdout == ""
