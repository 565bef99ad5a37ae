import json
import subprocess
from contextlib import closing

import pytest

from orchestrator.errors import SandboxDied
from orchestrator.files.tree import Tree
from orchestrator.ouroboros.evolution.campaign import absorbed_cycles_done
from orchestrator.ouroboros.evolution.chat_turn import RestartWatcher
from orchestrator.ouroboros.evolution.owner_state import seed_owner_state
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.waiting import poll
from tests.support.engine import running

# Ouroboros v7 runs a part of its test suite for each commit, which takes minutes.
TIMEOUT = 2400
pytestmark = pytest.mark.timeout(2 * TIMEOUT)


@pytest.fixture
def evolving(clone, settings_file, options, model, tmp_path):
    def unstarted(name="scripted"):
        settings_file.write_text(json.dumps(model.settings(evolve=True, model=name)))
        return IsolatedServer(clone, tmp_path / "data", settings_file, options=options)

    return unstarted


def task_then_absorb(server, workspace):
    # Without this flag and the watcher, the server takes a chat turn after its restart, and evolves again on that.
    Tree(server.data_root).write("state/owner_restart_no_resume.flag", b"")
    sha, cycles = server.current_sha(), absorbed_cycles_done(server.data_root)
    with closing(RestartWatcher(server.handle.data)):
        task_id = server.submit("Look around.", workspace_root=workspace)
        assert server.wait_task(task_id, TIMEOUT)["status"] == "completed"
        return server.wait_for_absorb(sha, cycles, timeout=TIMEOUT, idle_grace=1, idle_polls=1)


def has_died(server):
    try:
        server.check()
    except SandboxDied:
        return True
    return None


def test_an_absorbed_commit_survives_docker_kill(evolving, workspace, options):
    with evolving() as first:
        base = first.head()
        outcome = task_then_absorb(first, workspace)
        evolved = first.head()
        assert (outcome["reason"], outcome["cycles"], outcome["new_sha"]) == ("absorbed", 1, evolved[:8])
        assert evolved != base
        subprocess.run(["docker", "kill", first.handle.containers["sandbox"].name], check=True, capture_output=True)
        assert poll(lambda: has_died(first), TIMEOUT)
    assert running(options) == []

    with evolving() as second:
        assert second.attestation["repo_head"] == evolved
        assert second.exec("cat docs/note-*.txt", cwd="/repo").stdout == "A note from an evolution cycle.\n"
        assert task_then_absorb(second, workspace)["cycles"] == 2
        assert second.exec("git rev-parse HEAD~1 HEAD~2", cwd="/repo").stdout.split() == [evolved, base]


@pytest.mark.parametrize(("name", "reason"), [("scripted-decline", "no_promotion"), ("scripted-noop", "cycle_no_op")])
def test_a_wait_without_an_absorb_says_why(evolving, workspace, model, name, reason):
    # The delay keeps the cycle from ending before the wait begins, which would make it an older cycle.
    model.delay = 0.5
    with evolving(name) as server:
        base = server.head()
        outcome = task_then_absorb(server, workspace)
        assert (outcome["absorbed"], outcome["reason"], server.head()) == (False, reason, base)


def test_commit_in_a_linked_work_tree_survives_docker_kill_and_is_exported(clone, settings_file, options, tmp_path):
    commit_on_candidate = "git worktree add -q --no-checkout -b candidate/one ~/one && cd ~/one && git commit -qm Kept"
    with IsolatedServer(clone, tmp_path / "data", settings_file, options=options) as server:
        commit = server.exec(f"{commit_on_candidate} && git rev-parse HEAD", cwd="/repo").stdout.strip()
        subprocess.run(["docker", "kill", server.handle.containers["sandbox"].name], check=True, capture_output=True)
        assert poll(lambda: has_died(server), TIMEOUT)

    bundle = server.export_bundle(tmp_path / "evolved.bundle")

    assert f"{commit} refs/heads/candidate/one" in bundle.read_bytes().partition(b"\n\n")[0].decode()
    with server:
        assert server.exec("git log -1 --format=%s candidate/one", cwd="/repo").stdout == "Kept\n"


def test_seed_without_a_checkout_is_accepted(clone, settings_file, options, tmp_path):
    seed_owner_state(tmp_path / "data")
    with IsolatedServer(clone, tmp_path / "data", settings_file, options=options) as server:
        assert server.request("GET", "/api/state").json()["evolution_state"]["owner_chat_bound"] is True
