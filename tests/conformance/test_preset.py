"""The `terminal-bench` preset, on a running server and against the checkout's own Harbor adapter."""

import json

import pytest

from orchestrator.batch.options import RunOptions
from orchestrator.batch.records import Evidence, read_attempts
from orchestrator.batch.run import run
from orchestrator.demo import shell
from orchestrator.image.build import build_image
from orchestrator.ouroboros import presets
from orchestrator.ouroboros.server import IsolatedServer
from tests.support.task_folders import REWARD, task_folder

MODEL = "openai-compatible::scripted"
ADAPTER = "devtools/benchmarks/terminal_bench/harbor_installed_agent.py"
READ_ADAPTER = f"""
import json, pathlib
from devtools.benchmarks.terminal_bench.harbor_installed_agent import OuroborosTerminalBenchAgent
from ouroboros.settings_scales import defaults_for_settings_document
agent = OuroborosTerminalBenchAgent(pathlib.Path("/tmp/logs"), ouroboros_model="{MODEL}")
with_file, without_file = defaults_for_settings_document(True), defaults_for_settings_document(False)
implied = {{name: value for name, value in without_file.items() if with_file[name] != value}}
print(json.dumps({{"settings": implied | agent._container_env(), "disabled_tools": agent._disabled_tools()}}))
"""
INTENDED_DIFFERENCES = {
    "OUROBOROS_MODEL": "the user's own setting",
    "OUROBOROS_MODEL_FALLBACK": "every run pins the fallback to the main model",
    "OUROBOROS_MODEL_FALLBACKS": "every run pins the fallback to the main model",
    "OUROBOROS_SKILL_SOURCES": "the adapter lets the server fetch its hub's catalog",
    "OUROBOROS_CHROMIUM_SANDBOX": "a task's image has no browser of ours",
    "OUROBOROS_WORKER_START_METHOD": "it changes only the start time of a worker",
    "PYTHONUNBUFFERED": "it changes only the log, and a task's commands would inherit it",
    **dict.fromkeys(
        (
            "OUROBOROS_REPO_DIR",
            "OUROBOROS_DATA_DIR",
            "OUROBOROS_SETTINGS_PATH",
            "OUROBOROS_PID_FILE",
            "OUROBOROS_PORT_FILE",
            "OUROBOROS_SERVER_HOST",
            "OUROBOROS_SERVER_PORT",
        ),
        "the sandbox has its own paths and ports",
    ),
}


def select_comparable(settings):
    return {name: str(value) for name, value in settings.items() if name not in INTENDED_DIFFERENCES}


def summarize_roster(roster):
    rows = json.loads(roster)["items"]
    return [(row["route"]["target_id"], bool(row.get("review_eligible")), row.get("delivery")) for row in rows]


def test_task_directory_passes_with_integrity_paragraph_and_only_the_main_model(clone, model, options, tmp_path):
    dockerfile = f"FROM {build_image(None, options).tag}\nWORKDIR /app\n"
    task = task_folder(tmp_path / "greet", dockerfile, "Create hello.txt.", REWARD.format("[ -f /app/hello.txt ]"))
    (task / "task.toml").write_text('[environment]\nnetwork_mode = "no-network"\n')
    model.playbook["Create hello.txt."] = [shell("echo hello >hello.txt")]
    settings = {name: value for name, value in model.settings().items() if name.startswith("OPENAI_")}
    settings["OUROBOROS_MODEL"] = MODEL
    output_directory = tmp_path / "run"

    run(task, RunOptions(repo=clone, set=settings, out=output_directory, quiet=True, retries=0))

    (attempt,) = read_attempts(output_directory)
    assert attempt.reward == 1
    server_log = (output_directory / "attempts" / attempt.attempt / Evidence.SERVER_LOG).read_text()
    assert "github.com" not in server_log
    instruction = "Create hello.txt." + presets.get_instruction_suffix(presets.TERMINAL_BENCH)
    assert instruction in next(call.task for call in model.calls if call.kind == "task")
    assert {call.model for call in model.calls if call.kind != "get"} == {"scripted"}


def test_preset_equals_the_adapter_of_the_checkout(clone, settings_file, options):
    if not (clone / ADAPTER).exists() or "OUROBOROS_STARTER_SKILLS" not in (clone / ADAPTER).read_text():
        pytest.skip("the checkout has no adapter, or an older one than the preset follows")
    with IsolatedServer(clone, None, settings_file, options=options) as server:
        completed = server.exec(["env", "-i", "HOME=/tmp", "/opt/venv/bin/python", "-c", READ_ADAPTER], cwd="/repo")
    assert completed.exit_code == 0, completed.stderr
    adapter = json.loads(completed.stdout)

    expected = select_comparable(adapter["settings"])
    actual = select_comparable(presets.get_default_settings({"OUROBOROS_MODEL": MODEL}))
    assert summarize_roster(actual.pop("OUROBOROS_SUBAGENTS")) == summarize_roster(expected.pop("OUROBOROS_SUBAGENTS"))
    assert actual == expected
    assert presets.get_task_fields(has_memory=False)["disabled_tools"] == adapter["disabled_tools"]
