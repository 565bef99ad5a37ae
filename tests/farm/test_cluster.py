"""Runs on real Dask processes that share the machine's engine."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import dask
import pytest
from distributed import Client, Security

from orchestrator.batch.events import Notice
from orchestrator.batch.records import Evidence, read_manifest
from orchestrator.demo import commit_all, echo, reference_clone, say, script, shell, write
from orchestrator.errors import InfrastructureError, InputError, SettingsError
from orchestrator.ouroboros.server import IsolatedServer
from tests.farm.tap import Tap
from tests.support.cycles import NEEDS_TMP, NO_IMPORT, let_tasks_steer_cycles, rollbacks, steering

KEY = "OPENAI_COMPATIBLE_API_KEY"


def writer(name, **fields):
    return {"id": name, "description": script(write("done.txt", name)), "check": f"grep {name} done.txt", **fields}


def git(folder, *arguments):
    return subprocess.run(["git", "-C", folder, *arguments], check=True, capture_output=True, text=True).stdout.strip()


def notices(bench):
    return "\n".join(event.text for event in bench.events if isinstance(event, Notice))


def test_files_go_out_once_a_host_and_no_secret_goes_at_all(bench, cluster, model, monkeypatch):
    bench.clone = reference_clone(bench.root / "clone")
    git(bench.clone, "remote", "add", "origin", "https://me:canary-remote@git.invalid/x")
    (bench.clone / "VERSION").write_text("7.7.7\n")
    bench.write({"work/notes.txt": "only-in-the-workspace", "work/t/check.sh": "grep done done.txt", "repo/a": "a"})
    commit_all(bench.root / "repo", "First words")
    git(bench.root / "repo", "remote", "add", "origin", "https://me:canary-workspace@git.invalid/x")
    look = script(shell("cat /repo/VERSION; ls -R; git log; echo $MY_TOKEN $PLAIN; echo done >done.txt"), echo())
    hidden = {"description": look, "workspace": "work", "check": "sh t/check.sh", "check_files": ["work/t/check.sh"]}
    bench.tasks({"id": "a", **hidden}, {"id": "b", **hidden}, {"id": "c", "description": look, "workspace": "repo"})
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-ant-canary-exported-0123456789")
    own = {KEY: "sk-canary-of-the-worker-0123456789", "MY_TOKEN": "workers-token", "ORCHESTRATOR_PROXY": "127.0.0.1:9"}
    own["OPENROUTER_API_KEY"] = "sk-or-canary-of-the-worker-0123456789"
    cluster.start()
    for _ in range(2):
        cluster.add_worker(home=cluster.root / "one-host", **own)
    secrets = {
        "set": {"OPENROUTER_API_KEY": "sk-or-canary-set-0123456789"},
        "env": {"MY_TOKEN": "canary-env", "PLAIN": "plain-value"},
        "proxy": "http://me:canary-proxy@127.0.0.1:9",
        "connect_to": {"openrouter.ai": "127.0.0.1:9"},
    }

    with Tap(("127.0.0.1", 0), ("127.0.0.1", urlsplit(cluster.address).port)) as wire:
        bench.run(cluster=f"tcp://127.0.0.1:{wire.server_address[1]}", lanes=2, **secrets)

    assert sorted(bench.outcomes) == [("a", "passed"), ("b", "passed"), ("c", "completed")]
    assert (wire.count("canary"), wire.count(model.key), wire.count("only-in-the-workspace")) == (0, 0, 1)
    assert {call.headers["authorization"] for call in model.calls} == {f"Bearer {own[KEY]}"}
    answers = {each.id: bench.evidence(Evidence.ANSWER, at) for at, each in enumerate(bench.attempts)}
    assert all(part in answers["a"] for part in ("7.7.7", "notes.txt", "workers-token plain-value"))
    assert "check.sh" not in answers["a"]
    assert "First words" in answers["c"]
    manifest = read_manifest(bench.out)
    assert manifest.commit == git(bench.clone, "rev-parse", "HEAD")
    assert {(a.tree, a.dependencies_sha256) for a in bench.attempts} == {(manifest.tree, manifest.dependencies_sha256)}
    assert cluster.leftovers() == []


def test_over_tls_a_worker_takes_keys_from_the_same_file_and_a_local_run_continues(bench, cluster, model):
    security = Security.temporary()
    (ca := cluster.root / "ca.pem").write_text(security.tls_ca_file)
    (key := cluster.root / "key.pem").write_text(security.tls_client_key)
    cluster.flags = ["--protocol", "tls", "--tls-ca-file", ca, "--tls-cert", ca, "--tls-key", key]
    cluster.start().add_worker()
    bench.tasks(writer("a"), writer("b"))
    with pytest.raises((InputError, InfrastructureError), match="TLS"):
        bench.run(cluster=cluster.address)

    tls = {"ca-file": ca, "client.cert": ca, "client.key": key}
    with dask.config.set({f"distributed.comm.tls.{name}": str(path) for name, path in tls.items()}):
        bench.run(cluster=cluster.address, limit=1)
    bench.run()

    assert cluster.address.startswith("tls://")
    assert bench.outcomes == [("a", "passed"), ("b", "passed")]
    assert {call.headers["authorization"] for call in model.calls} == {f"Bearer {model.key}"}


def test_a_worker_without_the_key_is_named_and_left_out(bench, cluster, model):
    bench.tasks(*map(writer, "ab"))
    given = {"cluster": cluster.start().address, "set": {KEY: model.key}, "lanes": 2}
    cluster.add_worker()
    with pytest.raises(SettingsError, match=f"cannot take part: it has no value for {KEY}"):
        bench.run(**given)
    assert not bench.out.exists()

    cluster.add_worker(**{KEY: model.key})
    with Client(cluster.address) as client:
        client.wait_for_workers(2, timeout=120)
    bench.run(**given)

    assert sorted(bench.outcomes) == [("a", "passed"), ("b", "passed")]
    assert KEY in notices(bench)


@pytest.mark.parametrize("ending", ["ctrl-c", "controller killed", "scheduler killed"])
def test_sandboxes_stop_with_the_run(bench, cluster, model, ending):
    slow = {"id": "slow", "description": script(say("late", after=600))}
    stuck = f"sleep 600.{os.getpid()}"
    other = writer("waits") if ending == "ctrl-c" else writer("stuck", check=stuck)
    bench.tasks(slow, other)
    cluster.start().add_worker(1 if ending == "ctrl-c" else 2)
    process = bench.spawn("--cluster", cluster.address, "--lanes", "2", "--lease", "10")
    bench.until(lambda: any("late" in call.task for call in model.calls))
    bench.until(lambda: ending == "ctrl-c" or subprocess.run(["pgrep", "-xf", stuck]).returncode == 0)
    assert cluster.running()

    if ending == "scheduler killed":
        cluster.kill(cluster.scheduler)
    else:
        process.send_signal(signal.SIGINT if ending == "ctrl-c" else signal.SIGKILL)
    status = process.wait(120)

    bench.until(lambda: not cluster.leftovers())
    assert not any(each.outcome.scored for each in bench.attempts)
    if ending == "ctrl-c":
        assert sorted(bench.outcomes) == [("slow", "cancelled"), ("waits", "cancelled")]
    assert (status == 3) == (ending == "scheduler killed")


def test_a_lineage_goes_on_from_its_last_snapshot_on_another_worker(bench, cluster, model):
    def diarist(name, check="true"):
        return {
            "id": name,
            "description": script(shell(f"echo {name} >>/data/diary; cat /data/diary"), echo()),
            "check": check,
        }

    bench.settings.write_text(json.dumps(model.settings(evolve=True)))
    bench.tasks(diarist("a"), diarist("b", "sleep 5"), diarist("c"))
    bench.write({"held.jsonl": json.dumps(diarist("x"))})
    given = {"mode": "evolve", "held_out": bench.root / "held.jsonl"}
    first = cluster.start().add_worker()
    with ThreadPoolExecutor() as threads:
        run = threads.submit(bench.run, cluster=cluster.address, limit=2, **given)
        bench.until(
            lambda: run.done() or any(getattr(e, "task_id", "") == "b" and e.phase == "checking" for e in bench.events)
        )
        os.kill(first.pid, signal.SIGKILL)
        cluster.add_worker()
        run.result()
    assert [(a.generation, a.outcome) for a in bench.attempts if a.held_out] == [(n, "passed") for n in range(3)]
    bench.run(**given)

    story = [(each.id, each.outcome, each.generation) for each in bench.attempts if not each.held_out]
    assert story == [("a", "passed", 0), ("b", "cancelled", None), ("b", "passed", 1), ("c", "passed", 2)]
    assert "a\nb\nc\nx" in bench.evidence(Evidence.ANSWER)
    assert len(list(bench.out.glob("lineages/0/before.*"))) == 1
    records = [json.loads((bench.out / f"lineages/0/generations/{n}/generation.json").read_text()) for n in range(4)]
    assert [(each["parent"], each["files_changed"]) for each in records[1:]] == [(r["commit"], 1) for r in records[:-1]]
    git(bench.clone, "bundle", "verify", bench.out / "lineages/0/evolved.bundle")
    bench.until(lambda: not cluster.leftovers())


def test_w7_a_lineage_goes_on_past_a_generation_that_does_not_boot_also_after_a_resume(bench, cluster, model):
    let_tasks_steer_cycles(bench, model)
    bench.tasks(steering("a", NO_IMPORT), steering("b", NEEDS_TMP), steering("c"))
    cluster.start().add_worker()

    bench.run(cluster=cluster.address, mode="evolve", limit=2)
    bench.run(cluster=cluster.address, mode="evolve")

    # Generation 1 keeps its number, so the old code goes on under the next.
    story = [(each.id, each.outcome, each.generation) for each in bench.attempts]
    assert story == [("a", "completed", 0), ("b", "completed", 0), ("c", "completed", 2)]
    assert "diary: a b c." in bench.evidence(Evidence.ANSWER)
    assert [row["restored"] for row in rollbacks(bench)] == [bench.attempts[0].commit] * 2
    bench.until(lambda: not cluster.leftovers())


def test_a_run_can_start_from_a_snapshot(bench, cluster):
    with IsolatedServer(bench.clone, settings_path=bench.settings) as server:
        server.exec("echo remembered >/data/diary")
        snapshot = server.snapshot("seasoned", folder=bench.root / "snapshots")
    bench.tasks({"id": "a", "description": script(shell("cat /data/diary"), echo())})
    cluster.start().add_worker()

    bench.run(cluster=cluster.address, snapshot=str(snapshot.path), mode="shared")

    assert "remembered" in bench.evidence(Evidence.ANSWER)
    assert read_manifest(bench.out).snapshot["id"] == snapshot.id


def test_a_worker_boots_the_next_server_during_a_task(bench, cluster):
    cluster.start().add_worker()
    bench.tasks({"id": "a", "description": script(shell("sleep 600"))}, writer("b"))
    process = bench.spawn("--cluster", cluster.address)
    bench.until(lambda: sum(name.endswith("-sandbox") for name in cluster.running()) == 2)
    process.send_signal(signal.SIGINT)
    process.wait(60)
    assert cluster.leftovers() == []
