"""The settings, task fields and instruction that the `terminal-bench` preset gives a server."""

import json
import logging

import pytest

from orchestrator.batch.options import RunOptions
from orchestrator.batch.records import read_manifest
from orchestrator.batch.run import run
from orchestrator.batch.tasks import Task
from orchestrator.environment.environment import FILES
from orchestrator.errors import InputError
from orchestrator.harbor.server import TrialServer, server_options
from orchestrator.harbor.trial import TrialEnvironment, TrialKeys
from orchestrator.image.build import build_image
from orchestrator.ouroboros import presets
from orchestrator.ouroboros.options import Options
from tests.support.task_folders import REWARD, task_folder

SUFFIX = presets.get_instruction_suffix(presets.TERMINAL_BENCH)


def plan_settings(preset="terminal-bench", **overrides):
    options = Options(preset=preset, set={"OPENROUTER_API_KEY": "sk-or-0123456789abcdef", **overrides})
    return options.policy.plan(None).settings


def get_instructions(model):
    return [call.task for call in model.calls if call.kind == "task"]


def test_users_settings_win_over_the_preset():
    settings = plan_settings(OUROBOROS_CONTEXT_MODE="max", OUROBOROS_MAX_ROUNDS=30)
    assert (settings["OUROBOROS_CONTEXT_MODE"], settings["OUROBOROS_MAX_ROUNDS"]) == ("max", 30)
    assert settings["OUROBOROS_STARTER_SKILLS"] == "[]"


def test_low_context_mode_is_marked_as_an_explicit_choice():
    settings = plan_settings()
    assert (settings["OUROBOROS_CONTEXT_MODE"], settings["OUROBOROS_CONTEXT_MODE_AUTO_LOW"]) == ("low", "false")


def test_named_main_model_is_the_light_model_and_the_only_reviewer():
    settings = plan_settings(OUROBOROS_MODEL="vendor/main")
    rows = json.loads(settings["OUROBOROS_SUBAGENTS"])["items"]
    assert settings["OUROBOROS_MODEL_LIGHT"] == "vendor/main"
    assert [row["route"]["target_id"] for row in rows if row.get("review_eligible")] == ["vendor/main"]


@pytest.mark.parametrize("effective", [{}, {"OUROBOROS_MODEL": "qwen", "USE_LOCAL_MAIN": True}])
def test_no_model_is_chosen_without_a_named_remote_main_model(effective):
    assert not {"OUROBOROS_MODEL_LIGHT", "OUROBOROS_SUBAGENTS"} & presets.get_default_settings(effective).keys()


def test_preset_none_adds_nothing():
    assert list(plan_settings("none")) == ["OPENROUTER_API_KEY"]
    assert presets.get_instruction_suffix("none") == ""


def test_run_is_not_resumed_with_another_instruction_suffix(
    reference, settings_file, model, options, tmp_path, monkeypatch
):
    run_options = RunOptions(repo=reference, settings=settings_file, out=tmp_path / "run", preset="terminal-bench")
    tasks = [Task("first", "Say done.")]
    with monkeypatch.context() as patch:
        patch.setattr("orchestrator.ouroboros.agent.get_instruction_suffix", lambda _preset: "")
        run(tasks, run_options)
    manifest = read_manifest(tmp_path / "run")

    with pytest.raises(InputError, match="instruction suffix: unset -> "):
        run([*tasks, Task("second", "Say done.")], run_options)
    assert read_manifest(tmp_path / "run") == manifest


def test_harbor_trial_gets_the_preset(reference, settings_file, model, options, tmp_path):
    dockerfile = f"FROM {build_image(None, options).tag}\nWORKDIR /app\n"
    task = task_folder(tmp_path / "task", dockerfile, "Say done.", REWARD.format("true"))
    server = TrialServer(server_options({"repo": reference, "settings": settings_file, "quiet": True}))
    environment = TrialEnvironment(options, TrialKeys(), logging.getLogger(__name__))
    environment.start(environment.read(task, task / "environment", {"network_mode": "no-network"}), server.start)
    try:
        settings = json.loads(environment.inner.read_file(f"{FILES}/settings.json"))
        server.work("Say done.", 60, "trial")
    finally:
        environment.stop()
    assert settings["OUROBOROS_MAX_ROUNDS"] == "unlimited"
    assert "Say done." + SUFFIX in get_instructions(model)[0]
