import os
import pickle
import re
from typing import get_args

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from orchestrator.batch.options import RunOptions
from orchestrator.errors import InputError
from orchestrator.options import Limits, SandboxOptions
from orchestrator.options.fields import OnWorker
from orchestrator.ouroboros.options import Options
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.text import one_line, printable


def test_precedence_is_argument_then_variable_then_file(tmp_path, monkeypatch):
    config = tmp_path / "config.toml"
    config.write_bytes(
        b'\xef\xbb\xbfmemory = "1g"\r\ncpus = 1\r\npids = 100\r\nforward-port = [9000]\r\n[set]\r\nA = 1\r\n'
    )
    monkeypatch.setenv("ORCHESTRATOR_CONFIG", str(config))
    monkeypatch.setenv("ORCHESTRATOR_CPUS", "1.5")
    monkeypatch.setenv("ORCHESTRATOR_PIDS", "200")
    monkeypatch.setenv("ORCHESTRATOR_PACKAGES", "jq, ripgrep")
    monkeypatch.setenv("ORCHESTRATOR_SET", "B=2,C=2")
    options = Options(pids=300, env=("A=b=c", "B"), set=("C=3",))
    assert (options.memory, options.cpus, options.pids) == (1 << 30, 1.5, 300)
    assert (options.packages, options.forward_port) == (("jq", "ripgrep"), (9000,))
    assert options.set == {"A": 1, "B": "2", "C": "3"}
    assert options.env == {"A": "b=c", "B": None}


def test_argument_overrides_variable_for_its_alternative(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_SNAPSHOT", "saved")
    monkeypatch.setenv("ORCHESTRATOR_FROM_LIVE", "/live.json")
    options = RunOptions(repo=tmp_path, settings="/own.json")
    assert (options.find_clone(), options.from_live) == (tmp_path, None)
    server = IsolatedServer(tmp_path, None, "/own.json")
    assert (server.clone, server.options.from_live) == (tmp_path, None)
    assert RunOptions(repo=None).snapshot == "saved"

    (tmp_path / "config.toml").write_text('settings = "/own.json"')
    monkeypatch.setenv("ORCHESTRATOR_CONFIG", str(tmp_path / "config.toml"))
    assert RunOptions().settings is None


@given(st.integers(16, 4096), st.sampled_from(["m", "M", "mb", " MiB"]), st.integers(1, 1000))
def test_sizes_and_durations_take_units(amount, unit, minutes):
    options = Options(memory=f"{amount}{unit}", ttl=f"{minutes}m")
    assert (options.memory, options.ttl) == (amount << 20, minutes * 60)


@pytest.mark.parametrize(
    "bad", [{"memory": "lots"}, {"ttl": "1y"}, {"packages": ["x; rm"]}, {"memroy": "1g"}, {"set": "{"}]
)
def test_a_bad_option_is_named(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        Options(**bad)


def test_errors_and_reprs_quote_no_value_that_may_be_a_key():
    assert "sk-secret" not in repr(Options(env={"KEY": "sk-secret"}, set={"KEY": "sk-secret"}))
    with pytest.raises(InputError) as error:
        Options(env={"KEY": ["sk-secret"]})
    assert "sk-secret" not in str(error.value)


@given(st.text(st.characters()))
def test_text_for_a_terminal_has_no_control_characters(text):
    assert not any(ord(char) < 32 or 127 <= ord(char) < 160 for char in printable(text) if char not in "\n\t")
    assert printable(text).encode().decode() == printable(printable(text))
    assert len(one_line(text, 20)) <= 20
    assert "\n" not in one_line(text)


def test_options_are_frozen_groups_and_each_declares_what_it_affects():
    options = RunOptions(memory="1g", connect_to=["a.test=127.0.0.1:1"], home="/state")
    assert (options.limits.memory, options.replace(pids=99).limits) == (1 << 30, Limits(memory=1 << 30, pids=99))
    assert pickle.loads(pickle.dumps(options)) == options != options.replace(pids=99)
    with pytest.raises(AttributeError):
        options.memory = 1
    assert {"connect_to", "providers", "timeout"} <= options.values(score="value").keys()
    assert not {"memory", "set", "env", "proxy"} & options.values(score="value").keys()
    assert "home" in options.values(worker="own")
    # The manifest and the cluster select options by their declarations, so each must be selected exactly once.
    by_worker = [options.values(worker=kind) for kind in get_args(OnWorker)]
    assert sorted(name for values in by_worker for name in values) == sorted(RunOptions.model_fields)


NETWORK_ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "egress": st.sampled_from(["open", "closed"]),
        "allow_host": st.sampled_from([(), ("pypi",)]),
        "task_network": st.sampled_from(["public", "allowlist", "no-network"]),
        "memory": st.just("1g"),
    },
)


@seed(1)
@given(NETWORK_ARGUMENTS, st.lists(NETWORK_ARGUMENTS, max_size=3))
def test_replace_equals_constructor_with_merged_arguments(arguments, replacements):
    options = Options(**arguments)
    for changes in replacements:
        options = pickle.loads(pickle.dumps(options)).replace(**changes)
        arguments = arguments | changes
    assert options == Options(**arguments)


@pytest.mark.parametrize("changes", [{"egress": "closed"}, {"allow_host": ["pypi"]}])
def test_restricting_egress_by_replace_restricts_task_network(changes):
    assert Options().network.task_network == "public"
    assert Options().replace(**changes).network.task_network == "allowlist"
    assert Options(task_network="public").replace(**changes).network.task_network == "public"


def test_replace_overrides_alternative_option(tmp_path):
    assert RunOptions(snapshot="saved").replace(repo=tmp_path).find_clone() == tmp_path


def test_replace_does_not_read_environment_again(monkeypatch):
    monkeypatch.delenv("ORCHESTRATOR_HOME", raising=False)
    options = Options()
    monkeypatch.setenv("ORCHESTRATOR_PIDS", "200")
    monkeypatch.setenv("XDG_STATE_HOME", "/other-state")
    assert options.replace() == options


@pytest.fixture
def config_path(tmp_path, monkeypatch):
    path = tmp_path / "config.toml"
    path.touch()
    monkeypatch.setenv("ORCHESTRATOR_CONFIG", str(path))
    return path


def test_error_names_source_of_each_invalid_value(config_path, monkeypatch):
    config_path.write_text('memory = "lots"\ncpus = 1\n[env]\nKEY = ["sk-secret"]')
    monkeypatch.setenv("ORCHESTRATOR_CPUS", "many")
    monkeypatch.setenv("ORCHESTRATOR_PIDS", "200")
    with pytest.raises(InputError) as caught:
        Options(pids=1, env=["VALID=1"])
    messages = dict(re.findall(r"bad option (\w+): ([^;]*)", str(caught.value)))
    assert messages["memory"] == f"expected a value such as 512m or 2g, got 'lots' (from {config_path})"
    assert messages["cpus"].endswith("(from ORCHESTRATOR_CPUS)")
    assert messages["env"] == f"it should be a valid string (from {config_path})"
    assert messages["pids"] == "it should be greater than or equal to 16"
    assert caught.value.__context__ is None


def test_table_entry_is_overridden_whole(config_path):
    config_path.write_text("[set]\nA = {x = 1}\nB = 2")
    assert Options(set={"A": {"y": 2}}).set == {"A": {"y": 2}, "B": 2}


def test_options_of_other_commands_are_ignored_in_file_and_variables(config_path, monkeypatch):
    config_path.write_text('lanes = 2\nmemory = "1g"')
    monkeypatch.setenv("ORCHESTRATOR_REPEAT", "3")
    assert SandboxOptions().memory == 1 << 30


@pytest.mark.parametrize("name", ["_env_file", "_cli_parse_args", "MEMORY", "self"])
def test_argument_that_is_not_an_option_is_rejected(name):
    with pytest.raises(InputError, match=f"there is no option {name}"):
        Options(**{name: "1g"})


@pytest.mark.parametrize(
    ("create_file", "cause"),
    [
        (lambda path: None, "No such file"),
        (os.mkdir, "not a regular file"),
        (os.mkfifo, "not a regular file"),
        (lambda path: path.write_text("#" * (2 << 20)), "over the limit"),
        (lambda path: path.write_text("memory = 2g"), "line 1"),
    ],
)
def test_unreadable_config_file_is_rejected(config_path, create_file, cause):
    config_path.unlink()
    create_file(config_path)
    with pytest.raises(InputError, match=f"cannot read the configuration file .*{cause}"):
        Options()


def test_null_device_disables_config_file(monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_CONFIG", os.devnull)
    assert Options().memory == Limits().memory
