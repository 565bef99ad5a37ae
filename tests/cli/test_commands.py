import json
import subprocess
import sys
from pathlib import Path

import pytest
import requests
from click.testing import CliRunner

from orchestrator.cli.main import COMMANDS, main
from orchestrator.demo import say, script, write
from orchestrator.waiting import poll
from tests.support.controllers import COMMIT
from tests.support.engine import leftovers, running


@pytest.fixture
def cli(options):
    def cli(*arguments, status=0):
        done = subprocess.run(
            [Path(sys.executable).with_name("orchestrator"), *arguments], capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return json.loads(done.stdout) if "--json" in arguments else done.stdout + done.stderr

    yield cli
    cli("down", "--all")


def test_every_command_has_help():
    for name in COMMANDS:
        assert f"Usage: main {name}" in CliRunner().invoke(main, [name, "--help"]).output


def test_a_server_from_up_to_down(cli, reference, settings_file, options, tmp_path):
    launch = ["up", "--repo", reference, "--settings", settings_file, "--data-root", tmp_path / "data"]
    up = cli(*launch, "--env", "MINE=yes", "--json")
    name = up["name"]
    assert requests.get(up["url"] + "/api/health").ok
    assert cli("gc", "--json") == {"removed": []}
    assert [(row["name"], row["status"]) for row in cli("ls", "--json")] == [(name, "running")]
    assert f"orchestrator down {name}" in cli(*launch, status=2)
    assert cli("exec", name[:8], "--", "sh", "-c", r'printf "$MINE\033[2J"; exit 5', status=5) == r"yes\x1b[2J"
    assert "Supervisor ready" in cli("logs", name)

    workspace = tmp_path / "workspace"
    workspace.mkdir()
    task = cli("submit", name, script(write("a.txt", "hello"), say("wrote it")), "--workspace", workspace).strip()
    assert "wrote it" in cli("wait", name, task)
    assert [path.name for path in workspace.iterdir()] == ["a.txt"]
    assert "/v1/chat/completions" in cli("logs", name, "--audit")

    slow = cli("submit", name, script(say("late", after=300)), "--json")["task_id"]
    assert cli("wait", name, slow, "--timeout", "0.1", "--json", status=1) == {"status": "timeout"}
    assert cli("hurry", name, slow, "--json")["status"] == 200
    assert cli("cancel", name, slow) == "cancelled\n"
    assert "cancelled" in cli("wait", name, slow, status=1)
    assert "refused" in cli("cancel", name, slow, status=2)

    cli("exec", name, "--", "sh", "-c", COMMIT.format(version="2.0.0"))
    assert cli("down", name, "--bundle", tmp_path / "evolved.bundle") == f"removed {name}\n"
    assert (tmp_path / "evolved.bundle").read_bytes().startswith(b"# v2 git bundle")
    assert leftovers(options) == []
    assert "is no sandbox" in cli("logs", name, status=2)


def test_the_time_to_live_ends_a_server(cli, reference, settings_file, options, tmp_path):
    config = tmp_path / "config.toml"
    config.write_text(f'repo = "{reference}"\nsettings = "{settings_file}"\nttl = "5s"\n')
    name = cli("--config", config, "up", "--json")["name"]
    assert poll(lambda: not running(options) or None, 60)
    assert "time to live" in cli("submit", name, "Too late.", status=3)
    assert cli("gc", "--json") == {"removed": [name]}


def test_exit_statuses(cli, reference, settings_file, tmp_path, monkeypatch):
    assert "--repo" in cli("up", status=2)
    assert "memory" in cli("up", "--repo", reference, "--memory", "much", status=2)
    (tmp_path / "typo.toml").write_text('memroy = "1g"\n')
    assert "memroy" in cli("--config", tmp_path / "typo.toml", "ls", status=2)
    fault = ["--env", "OUROBOROS_REFERENCE_FAULT=exit:1"]
    assert "full log" in cli("up", "--repo", reference, "--settings", settings_file, *fault, status=3)
    with monkeypatch.context() as patch:
        patch.setenv("ORCHESTRATOR_MEMROY", "1g")
        assert "ORCHESTRATOR_MEMROY" in cli("plan", "--settings", settings_file, status=2)
    (tmp_path / "own.toml").write_text('settings = "missing.json"\n')
    cli("--config", tmp_path / "own.toml", "plan", "--from-live", settings_file, "--repo", reference)
    assert "not a folder" in cli("plan", "--settings", settings_file, "--repo", tmp_path / "none", status=2)
    with monkeypatch.context() as patch:
        patch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
        assert "none.sock" in cli("doctor", status=3)


def test_images_and_doctor(cli, reference):
    built = cli("image", "build", "--repo", reference, "--json")
    assert built["tag"] in [row["tag"] for row in cli("image", "ls", "--json")]
    assert cli("image", "bootstrap", "--if-needed", "--no-pull").startswith("sha256:")
    assert "sandbox" in cli("doctor")
