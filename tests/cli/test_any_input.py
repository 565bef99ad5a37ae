"""No argument and no variable gives a traceback. The commands and their parameters are found, not listed."""

import gc
import gzip
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from orchestrator import IsolatedServer
from orchestrator.batch.options import RunOptions
from orchestrator.cli.main import main
from orchestrator.errors import InputError
from tests.batch.report.runs import attempt, write_run

CASES = int(os.environ.get("FUZZ_CASES", "1500"))
SEED = int(os.environ.get("FUZZ_SEED", "1"))
# No path leads out of the test's folder, and no value names a host.
PATHS = [
    *("", ".", "~", "~nouser/x", "loop", "loop/x", "dangling", "to-latin", "caf\udce9", "x" * 300, "x/" * 3000),
    *("empty", "empty/x", "binary", "deep.json", "list.json", "cut.gz", "folder", "missing/x", "a\nb", "é ü"),
    *("clone", "run", "torn-run", "odd-snapshot", "tasks.jsonl", "settings.json", "deep.toml", "odd.toml"),
]
NUMBERS = ["0", "-1", "1", "1.5", "1e308", "1e999", "nan", "inf", "9" * 18, "9" * 400, "9" * 5000, "٣", "²", "1_0"]
NUMBERS += ["9" * 18 + "t", "9" * 18 + "d", "0." + "0" * 400 + "1", "2g", "1s"]
TEXTS = [" ", "x", "-", "=", "A=", "=B", "A=\udcff", "\x1b[2J", "*", "[a-", "%s{0}", ",", "a,b", "[::", "a:b", "://"]
TEXTS += ["[", "{", "[]", "{}", "[1]", "[[]]", "[null]", "[{}]", '{"a": {}}', '{"a": NaN}', '["\\ud800"]', "[" * 5000]
TEXTS += ['["\\u0000"]', '[{"name": "x"}]', '[{"name": "x", "base_url": "http://[", "key_optional": true}]']
TEXTS += ["TOTAL_BUDGET=nan", "OUROBOROS_MODEL=::", "OUROBOROS_CONNECTIONS=[1]", "OUROBOROS_MAX_WORKERS=" + "9" * 5000]
TEXTS += ["m=1/x", "m=1e999/1", "OPENAI_COMPATIBLE_BASE_URL=http://[", "http://[", "tcp://:x", "ssh://", "npipe://x"]
VALUES = PATHS + NUMBERS + TEXTS
OTHER_VARIABLES = [
    *("ORCHESTRATOR_CONFIG", "HOME", "XDG_STATE_HOME", "XDG_CONFIG_HOME", "TZ", "LANG", "COLUMNS", "CI", "HTTPS_PROXY"),
    *("DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CONFIG", "DOCKER_CERT_PATH", "DOCKER_TLS_VERIFY", "NO_PROXY"),
    *("OPENROUTER_API_KEY", "OPENAI_BASE_URL", "OUROBOROS_MODEL", "OUROBOROS_DATA_DIR", "OUROBOROS_APP_ROOT"),
    *("OUROBOROS_CONNECTIONS", "GITHUB_STEP_SUMMARY", "SSL_CERT_FILE", "PIP_CONFIG_FILE"),
]
# With these, a command gets past its other checks, as far as the odd value.
SOUND = {"repo": "clone", "settings": "settings.json", "out": "new-run", "tasks": "tasks.jsonl", "first": "run"}
SOUND |= {"run_folder": "run"}


def commands(group=main, words=()):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from commands(command, (*words, name))
        else:
            yield (*words, name), command


def lay_out(folder, clone, settings):
    shutil.rmtree(folder, ignore_errors=True)
    write_run(folder / "run", [attempt("a")])
    (write_run(folder / "torn-run", []) / "results.jsonl").write_bytes(b"\xff{\n")
    for name in ("folder", "caf\udce9", "odd-snapshot"):
        (folder / name).mkdir()
    for name, target in {"loop": "loop", "dangling": "gone", "to-latin": "caf\udce9", "clone": "../clone"}.items():
        (folder / name).symlink_to(target)
    if not (folder.parent / "clone").exists():
        shutil.copytree(clone, folder.parent / "clone")
    files = {
        "empty": b"",
        "binary": bytes(range(256)),
        "deep.json": b'{"a":' * 5000,
        "list.json": b"[1]",
        "cut.gz": gzip.compress(b"x" * 999)[:-9],
        "deep.toml": b"set = " + b"[" * 5000,
        "odd.toml": b"memory = inf\nrepo = 1\nttl = true\nenv = 1979-05-27\nproviders = 1\n[set]\nA = 1979-05-27",
        "odd-snapshot/snapshot.json": b"[]",
        "tasks.jsonl": b'{"id": "a", "description": "d", "check": "true"}',
        "settings.json": settings,
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)


def line_for(words, command, chance, sound, odd):
    line, operands = [*words], []
    for parameter in command.params:
        value = chance.choice(VALUES) if parameter in odd else sound.get(parameter.name)
        if isinstance(parameter, click.Argument):
            operands += [value] if value is not None else ["x"] * parameter.required
        elif parameter.is_flag:
            line += parameter.opts[:1] * (parameter in odd)
        elif value is not None:
            line.append(f"{parameter.opts[0]}={value}")
    return [*line, "--", *operands]


def invoke(line, variables=None, **more):
    return CliRunner().invoke(main, line, env={"ORCHESTRATOR_CONFIG": None, **(variables or {})}, **more)


def faults_of(cases):
    """One case for each place that raised."""
    found = {}
    for line, variables in cases:
        if not isinstance(error := invoke(line, variables).exception, SystemExit | None):
            frames = [f for f in traceback.extract_tb(error.__traceback__) if "/orchestrator/" in f.filename]
            case = [word[:50] for word in line], {name: value[:50] for name, value in variables.items()}
            found.setdefault(f"{frames[-1].filename}:{frames[-1].lineno}", f"{error!r:.150} from {case!a}")
    return found


@pytest.fixture
def place(tmp_path, monkeypatch, reference, settings_file):
    """Lays out a folder of odd files anew, and enters it."""

    def renew():
        lay_out(tmp_path / "place", reference, settings_file.read_bytes())
        monkeypatch.chdir(tmp_path / "place")

    renew()
    yield renew
    # A command freezes all that exists when it starts, and with it the sockets that earlier ones were refused.
    gc.unfreeze()
    gc.collect()


@pytest.fixture
def unconnected(monkeypatch, tmp_path):
    """Whatever a value names, nothing is reached: no engine, proxy, registry or scheduler."""

    def refuse(*_, **__):
        raise ConnectionRefusedError

    for owner, name in (socket.socket, "connect"), (socket.socket, "connect_ex"), (socket, "getaddrinfo"):
        monkeypatch.setattr(owner, name, refuse)
    monkeypatch.setattr("orchestrator.batch.run.find_spec", lambda name: None)
    monkeypatch.setattr("orchestrator.batch.viewer.server.ViewServer.serve_forever", lambda server: server.run.page())
    monkeypatch.setenv("HOME", str(tmp_path / "place" / "folder"))
    # With an odd HOME, these would be looked for in the user's real one.
    for name in ("ORCHESTRATOR_HOME", "XDG_STATE_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))


@pytest.mark.slow
def test_no_argument_or_variable_gives_a_traceback(place, unconnected):
    chance, every = random.Random(SEED), list(commands())
    names = [f"ORCHESTRATOR_{name.upper()}" for name in RunOptions.model_fields] + OTHER_VARIABLES
    assert len(every) > 25

    def cases():
        for number in range(CASES):
            if number % 25 == 0:
                place()
            words, command = chance.choices(every, [len(command.params) + 3 for _, command in every])[0]
            odd = chance.sample(command.params, min(chance.choice([0, 1, 1, 1, 2]), len(command.params)))
            variables = {chance.choice(names): chance.choice(VALUES) for _ in range(chance.choice([0, 1]) + (not odd))}
            if variables.get("HOME") == "":  # `~` would be the root folder
                continue
            config = [f"--config={chance.choice(PATHS)}"] if chance.random() < 0.03 else []
            yield config + line_for(words, command, chance, SOUND, odd), variables

    assert faults_of(cases()) == {}


def test_nor_does_one_for_a_running_server(place, options, reference, settings_file):
    """W14 too: an empty name is not the start of the only server's."""
    chance = random.Random(SEED)
    wanted = {("logs",), ("exec",), ("submit",), ("wait",), ("cancel",), ("hurry",)}
    every = [(words, command) for words, command in commands() if words in wanted]
    with IsolatedServer(reference, None, settings_file, options=options) as server:
        sound = {"name": server.name, "command": "true", "description": "Work", "task_id": None}

        def cases():
            for _ in range(CASES // 12):
                words, command = chance.choice(every)
                waits = ("follow", "then_wait", "home", "name")
                odd = [chance.choice([each for each in command.params if each.name not in waits])]
                line = line_for(words, command, chance, sound | ({"timeout": "1"} if words == ("wait",) else {}), odd)
                # The wait for a task that does not exist may be as long as it is told.
                if words != ("wait",) or odd[0].name != "timeout":
                    yield line, {"HOME": str(Path("folder").absolute())}

        assert faults_of(cases()) == {}
        for line in ["down", ""], ["down", " "], ["exec", "", "true"], ["logs", ""], ["snapshot", ""]:
            assert (result := invoke(line)).exit_code == 2 and "it is empty" in result.stderr
        assert "not UTF-8" in invoke(["submit", server.name, "-"], input=b"caf\xe9").stderr
        assert server.is_running


@pytest.mark.parametrize(
    ("line", "variables", "message"),
    [
        (["plan", "--settings", "~nouser/x"], {}, "settings: there is no home directory for ~nouser"),
        (["plan"], {"ORCHESTRATOR_PROVIDERS": "x"}, "bad option providers"),
        (["plan", "--memory", "9" * 400], {}, "bad option memory"),
        (["plan", "--repo", "loop"], {}, "symbolic links"),
        (["report", "loop"], {}, "symbolic links"),
        (["up", "--repo", "caf\udce9"], {}, "argument 3 is not UTF-8"),
        (["up", "--repo", "to-latin"], {}, "not UTF-8"),
        (["up"], {"ORCHESTRATOR_REPO": "caf\udce9"}, "not UTF-8"),
        (["run", "tasks.jsonl", "--out", ""], {}, "out: the path is empty"),
        (["run", "missing"], {"COLUMNS": "²"}, "no run directory"),
        (["wait", "x", "y", "--timeout", "nan"], {}, "not a number"),
    ],
)
def test_w15_odd_values_get_a_message(place, line, variables, message):
    result = invoke(line, variables)
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize("path", ["~nouser/x", "loop", "caf\udce9", "", "a\0b"])
def test_w15_so_do_the_paths_of_a_server_in_python(place, path):
    for arguments in (path,), ("clone", path), ("clone", None, path):
        with pytest.raises(InputError):
            IsolatedServer(*arguments)


def test_w15_a_user_without_a_home_is_asked_for_one(monkeypatch):
    monkeypatch.setattr("platformdirs.user_state_path", lambda name: Path("~/.local/state", name))
    result = invoke(["ls"], {"ORCHESTRATOR_HOME": None})
    assert (result.exit_code, "--home DIR" in result.stderr) == (2, True)


def test_p6_windows_gets_a_message(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    result = invoke(["ls"])
    assert (result.exit_code, "WSL 2" in result.stderr) == (3, True)


@pytest.mark.engine
def test_p6_a_missing_credential_helper_is_named(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"credsStore": "absent"}))
    line = ["doctor", "--base-image", "localhost:1/none", "--gateway-base-image", "localhost:1/none"]
    result = invoke(line, {"DOCKER_CONFIG": str(tmp_path)})
    assert result.exit_code == 3
    assert "docker-credential-absent" in result.output


def test_p5_an_old_python_gets_a_message_and_leaves_nothing_in_the_way(tmp_path):
    def python(path, version):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo Python {version}\n')
        path.chmod(0o755)
        return str(path)

    def set_up(program):
        command = ["bash", "-c", '. scripts/setup; install_package ""']
        return subprocess.run(
            command, cwd=tmp_path, env=os.environ | {"PYTHON": program}, capture_output=True, text=True
        )

    (tmp_path / "scripts").mkdir()
    shutil.copy(Path(__file__).parents[2] / "scripts/setup", tmp_path / "scripts")
    (tmp_path / "pyproject.toml").touch()
    refused = set_up(python(tmp_path / "old", "3.9.1"))
    assert (refused.returncode, "3.11 or later" in refused.stderr, "Python 3.9.1" in refused.stderr) == (2, True, True)
    assert not (tmp_path / ".venv").exists()

    # What an earlier try with that Python has left. The new one makes a venv whose programs all succeed.
    for name in ("python", "pip"):
        python(tmp_path / ".venv/bin" / name, "3.9.1")
    maker = '[ "$2" != venv ] || { mkdir -p .venv/bin; for p in python pip; do ln -s "$0" .venv/bin/$p; done; }'
    (tmp_path / "new").write_text(f"#!/bin/sh\n{maker}\n")
    (tmp_path / "new").chmod(0o755)
    assert set_up(str(tmp_path / "new")).returncode == 0
    assert (tmp_path / ".venv/bin/python").resolve() == tmp_path / "new"
