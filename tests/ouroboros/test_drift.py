"""A server that has drifted from what this release knows fails loudly, and soon."""

import json

import pytest

from orchestrator import RunOptions, Task, run, seed_owner_state
from orchestrator.batch.records import Outcome, read_attempts
from orchestrator.demo import commit_all, reference_clone
from orchestrator.errors import DataRootError, NotReady, SettingsError
from orchestrator.files.tree import Tree, remove_tree
from orchestrator.ouroboros.boot import probe, readiness
from orchestrator.ouroboros.evolution import cycles
from orchestrator.ouroboros.evolution.campaign import STATE, read_state
from orchestrator.ouroboros.server import IsolatedServer

FAULT = "OUROBOROS_REFERENCE_FAULT"
ONE_KEY = {"ANTHROPIC_API_KEY": "sk-ant-canary-1"}


def test_failed_git_bootstrap_is_not_ready(reference, settings_file, options):
    server = IsolatedServer(reference, None, settings_file, env={"GIT_WORK_TREE": "/repo"}, options=options)
    with pytest.raises(NotReady, match="git bootstrap failed: Git repository overrides are set"):
        server.start()


def test_refused_state_is_not_ready(reference, settings_file, options, tmp_path):
    (tmp_path / "data").mkdir()
    Tree(tmp_path / "data").write(STATE, b'{"owner_chat_id": 1, "hand_written": true}')
    with pytest.raises(NotReady, match=r"refused its state/state\.json"):
        IsolatedServer(reference, tmp_path / "data", settings_file, options=options).start()


def test_seed_of_an_earlier_release_is_completed(reference, settings_file, options, tmp_path):
    (tmp_path / "data").mkdir()
    Tree(tmp_path / "data").write(STATE, b'{"owner_chat_id": 1}')
    with IsolatedServer(reference, tmp_path / "data", settings_file, options=options) as server:
        assert server.request("GET", "/api/state").json()["evolution_state"]["owner_chat_bound"] is True


def test_new_data_root_gets_the_checkouts_own_seed(reference, model, options):
    with IsolatedServer(reference, options=options.replace(set=model.settings(evolve=True))) as server:
        assert read_state(server.data_root, STATE)["seeded_by"] == "checkout"


def test_link_in_place_of_the_git_directory_is_never_mounted(reference, settings_file, options, tmp_path):
    (tmp_path / "data/.orchestrator").mkdir(parents=True)
    (tmp_path / "private").mkdir()
    (tmp_path / "data/.orchestrator/git").symlink_to(tmp_path / "private")
    with pytest.raises(DataRootError, match="is not a directory"):
        IsolatedServer(reference, tmp_path / "data", settings_file, options=options).start()
    assert list((tmp_path / "private").iterdir()) == []


def test_slow_worker_is_not_taken_for_a_stalled_one(reference, settings_file, options, monkeypatch):
    monkeypatch.setattr(readiness, "STALL_SECONDS", 0.1)
    with IsolatedServer(reference, None, settings_file, env={FAULT: "slow-worker:6"}, options=options) as server:
        assert (server.data_root / "logs/events.jsonl").read_text().count("server_boot") == 1


@pytest.mark.parametrize(("fault", "name"), [("unknown-status", "hibernating"), ("unknown-pause", "awaiting_moon")])
def test_unknown_status_or_pause_is_an_error_that_names_it(reference, settings_file, options, tmp_path, fault, name):
    run_options = RunOptions(repo=reference, settings=settings_file, out=tmp_path / "run", retries=0, quiet=True)
    run([Task("one", f"FAULT {fault}", check="true")], run_options)

    (attempt,) = read_attempts(tmp_path / "run")
    assert (attempt.outcome, attempt.timed_out) == (Outcome.ERROR, False)
    assert name in attempt.reason


def test_cycle_that_cannot_start_is_an_error_with_the_servers_reason(reference, model, options, tmp_path, monkeypatch):
    monkeypatch.setattr(cycles, "CYCLE_START_TIMEOUT", 1)
    settings = model.settings(evolve=True) | {FAULT: "ignores-requests"}
    run_options = RunOptions(repo=reference, set=settings, out=tmp_path / "run", mode="evolve", retries=0, quiet=True)

    run([Task(name, "Look around.", check="true") for name in ("first", "second")], run_options)

    first, second = read_attempts(tmp_path / "run")
    assert (first.outcome, second.outcome) == (Outcome.PASSED, Outcome.ERROR)
    assert "cycle cannot start: disabled: Evolution mode is off" in second.reason
    assert not (tmp_path / "run/lineages/0/rollbacks.jsonl").exists()


def test_server_that_would_rewrite_its_settings_boots_on_the_pinned_file(reference, options):
    with IsolatedServer(reference, options=options.replace(set=ONE_KEY | {FAULT: "writes-settings"})) as server:
        pinned = json.loads(server.exec("cat $OUROBOROS_SETTINGS_PATH").stdout)
    assert pinned["OUROBOROS_MODEL"] == "anthropic::reference-default"


def test_probe_runs_once_for_each_image_and_settings_and_sees_no_key(reference, options, monkeypatch):
    run_once, commands = probe.run_once, []

    def record_probe(image, command, *, folder, env, **arguments):
        commands.append((folder / "settings.json").read_text() + json.dumps(env))
        return run_once(image, command, folder=folder, env=env, **arguments)

    monkeypatch.setattr(probe, "run_once", record_probe)
    for budget in 1, 1, 2:
        settings = ONE_KEY | {"TOTAL_BUDGET": budget, "MY_HOOK": "canary-hook"}
        IsolatedServer(reference, options=options.replace(set=settings, allow_secret=["MY_HOOK"])).prepare()

    assert len(commands) == 2
    assert "canary" not in "".join(commands)


def test_checkout_refuses_what_it_takes_for_a_secret(reference, options):
    server = IsolatedServer(reference, options=options.replace(set=ONE_KEY | {"LOCAL_MODEL_HOOK": "https://a.example"}))
    with pytest.raises(SettingsError, match="LOCAL_MODEL_HOOK"):
        server.start()


def test_checkout_without_the_probes_modules_still_runs(model, options, tmp_path):
    clone = reference_clone(tmp_path / "clone")
    remove_tree(clone / "ouroboros")
    commit_all(clone, "Remove the modules that the probe imports")
    settings = {"OPENAI_COMPATIBLE_BASE_URL": model.url, "OUROBOROS_MODEL": "openai-compatible::scripted"}
    seed_owner_state(tmp_path / "data")
    with IsolatedServer(clone, tmp_path / "data", options=options.replace(set=settings)) as server:
        assert server.wait_task(server.submit("Say done."))["status"] == "completed"


def test_restart_that_ignores_the_no_resume_flag_causes_no_further_cycle(reference, model, options, tmp_path):
    settings = model.settings(evolve=True) | {FAULT: "ignores-no-resume"}
    run_options = RunOptions(
        repo=reference, set=settings, out=tmp_path / "run", mode="evolve", evolve_timeout=60, retries=0, quiet=True
    )

    run([Task(name, "Look around.", check="true") for name in ("first", "second")], run_options)

    assert [attempt.generation for attempt in read_attempts(tmp_path / "run")] == [0, 1]
    assert sum(call.kind == "promotion" for call in model.calls) == 2
