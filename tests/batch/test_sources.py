"""Where a run's servers come from: a pool, or a snapshot."""

import json
import signal
import threading

import pytest

from orchestrator.batch.events import AttemptEnded
from orchestrator.batch.records import Evidence, read_manifest
from orchestrator.batch.report import write_reports
from orchestrator.batch.run import run
from orchestrator.batch.tasks import Task
from orchestrator.demo import echo, script, shell
from orchestrator.errors import InputError
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.snapshots.snapshot import Snapshot
from orchestrator.waiting import poll

DIARIST = script(shell("echo entry >>/data/diary; echo diary: $(cat /data/diary)."), echo())


@pytest.fixture
def started(monkeypatch):
    servers, start = [], IsolatedServer.start

    def noted(server, *arguments, **more):
        servers.append(server)
        return start(server, *arguments, **more)

    monkeypatch.setattr(IsolatedServer, "start", noted)
    return servers


def test_fresh_servers_start_ahead_end_in_the_background_and_are_all_used(bench, started, monkeypatch):
    recorded, stop = threading.Event(), IsolatedServer.stop
    seen = []

    def slow_stop(server):
        seen.append(recorded.wait(60))
        stop(server)

    def observe(event):
        if isinstance(event, AttemptEnded) and not recorded.is_set():
            seen.append(len(started) > 1)
            recorded.set()

    monkeypatch.setattr(IsolatedServer, "stop", slow_stop)

    run([Task(name, DIARIST) for name in "abc"], bench.options(), observe)

    assert seen == [True] * 4
    assert len(started) == 3
    assert not any(server.is_running or server.handle.folder.path.exists() for server in started)
    assert all("diary: entry." in bench.evidence(Evidence.ANSWER, index) for index in range(3))
    run([Task("a", DIARIST)], bench.options())
    assert len(started) == 3


def test_ctrl_c_does_not_wait_for_a_server_that_is_starting(bench, started):
    def interrupt():
        poll(lambda: any(server.port for server in started) or None, 120)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()

    with pytest.raises(KeyboardInterrupt):
        run([Task("a", "Work")], bench.options(set={"OUROBOROS_REFERENCE_FAULT": "never-ready"}))

    assert bench.outcomes == [("a", "cancelled")]
    assert [server.is_running for server in started] == [False]


def test_every_mode_starts_from_a_snapshot_and_a_run_keeps_to_its_own(bench, model, options):
    with IsolatedServer(bench.clone, settings_path=bench.settings, options=options) as server:
        server.exec("echo saved >/data/diary; git commit -q --allow-empty -m Evolved")
        saved, other = (server.snapshot(name, folder=bench.root / "kept") for name in ("saved", "other"))
    bench.settings.write_text(json.dumps(model.settings(evolve=True, model="scripted-decline")))
    bench.tasks({"id": "a", "description": DIARIST})

    for mode in ("evolve", "shared", "fresh"):
        bench.out = bench.root / mode
        bench.run(repo=None, snapshot=str(saved.path), mode=mode)
        assert [(each.outcome, each.commit) for each in bench.attempts] == [("completed", saved.head)]
        assert "diary: saved entry." in bench.evidence(Evidence.ANSWER)

    assert read_manifest(bench.out).snapshot["id"] == saved.id
    assert f"snapshot saved at <code>{saved.head[:12]}" in write_reports(bench.out).page.read_text()
    file = str(saved.export(bench.root / "moved.snapshot"))
    assert bench.run(repo=None, snapshot=file).tally.done == len(bench.attempts) == 1
    Snapshot.open(file, options).remove()
    (saved.path / "data/diary").write_text("altered")
    for reference, line in ((str(other.path), "snapshot id"), (str(saved.path), "snapshot sha256"), (None, "-> unset")):
        with pytest.raises(InputError, match=line):
            bench.run(snapshot=reference)
