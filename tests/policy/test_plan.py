import hashlib
import json
import pickle

import pytest

from orchestrator.errors import SettingsError
from orchestrator.ouroboros.policy.secrets import is_secret_name, placeholder
from orchestrator.ouroboros.policy.settings import isolated_credential_grants

KEY = "fake-key-0123456789abcdef"
KEYED = {"OPENROUTER_API_KEY": KEY}


def verdicts(made):
    return {(decision.kind, decision.name): decision.verdict for decision in made.decisions}


def test_a_file_is_taken_as_written_less_keys_and_ports(plan):
    file = {**KEYED, "OPENAI_API_KEY": "other", "OUROBOROS_MAX_WORKERS": 2, "OUROBOROS_HOST_SERVICE_PORT": 9}
    made = plan(file, overrides={"TOTAL_BUDGET": 5})
    assert made.settings == {
        "OPENROUTER_API_KEY": placeholder("OPENROUTER_API_KEY"),
        "OUROBOROS_MAX_WORKERS": 2,
        "TOTAL_BUDGET": 5,
    }
    assert json.loads(made.settings_bytes) == made.settings
    assert made.settings_sha256 == hashlib.sha256(made.settings_bytes).hexdigest()
    assert (made.keyed_file, made.secrets) == (True, {KEY, "other"})
    assert made.grants == isolated_credential_grants(KEYED)
    assert verdicts(made) == {
        ("provider", "openrouter"): "granted",
        ("setting", "OPENROUTER_API_KEY"): "placeholder",
        ("setting", "OPENAI_API_KEY"): "dropped",
        ("setting", "OUROBOROS_HOST_SERVICE_PORT"): "dropped",
        ("setting", "OUROBOROS_MAX_WORKERS"): "passed",
        ("setting", "TOTAL_BUDGET"): "passed",
    }
    assert pickle.loads(pickle.dumps(made)).routes == made.routes


def test_a_live_file_goes_through_the_allowlist(plan):
    live = {**KEYED, "GITHUB_TOKEN": "gh", "OUROBOROS_MAX_WORKERS": 9, "TOTAL_BUDGET": 3, "USE_LOCAL_MAIN": True}
    made = plan(live=live, overrides={"OUROBOROS_RUNTIME_MODE": "pro"})
    assert set(made.settings) == {"OPENROUTER_API_KEY", "TOTAL_BUDGET", "OUROBOROS_RUNTIME_MODE"}
    assert made.secrets == {KEY, "gh"}


def test_both_kinds_of_file_at_once(plan):
    with pytest.raises(SettingsError, match="exclude each other"):
        plan(KEYED, live=KEYED)


def test_the_digest_depends_on_neither_the_key_nor_its_source_nor_the_order(plan):
    first = plan({"A": 1, "B": 2, **KEYED})
    second = plan({"B": 2, "A": 1}, host={"OPENROUTER_API_KEY": "another"})
    assert first.settings_sha256 == second.settings_sha256 != plan({"A": 2, "B": 2, **KEYED}).settings_sha256
    assert (second.keyed_file, second.secrets) == (False, {"another"})


def test_the_sandboxs_copy_can_start_another_run(plan):
    first = plan(KEYED)
    again = plan(first.settings_bytes, host=KEYED)
    assert (again.settings_sha256, again.routes, again.keyed_file) == (first.settings_sha256, first.routes, False)


@pytest.mark.parametrize(
    ("file", "overrides", "mode"),
    [
        ({"OUROBOROS_CONTEXT_MODE": "low"}, {}, "max"),
        ({"OUROBOROS_CONTEXT_MODE": "Low", "OUROBOROS_CONTEXT_MODE_AUTO_LOW": 0}, {}, "low"),
        ({"OUROBOROS_CONTEXT_MODE_AUTO_LOW": True}, {}, "max"),
        ({}, {"OUROBOROS_CONTEXT_MODE": "low"}, "low"),
        ({"OUROBOROS_CONTEXT_MODE": "nano"}, {}, "nano"),
    ],
)
def test_the_context_pair_is_in_normal_form(plan, file, overrides, mode):
    settings = plan(file, overrides=overrides, host=KEYED).settings
    assert (settings["OUROBOROS_CONTEXT_MODE"], settings["OUROBOROS_CONTEXT_MODE_AUTO_LOW"]) == (mode, "false")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("GITHUB_TOKEN", "hunter2"),
        ("openai_api_key", "hunter2"),
        ("MCP_SERVERS", [{"id": "a", "auth_token": "hunter2"}]),
        ("MCP_SERVERS", '[{"headers": {"X-Api-Key": "hunter2"}}]'),
        ("MCP_SERVERS", [{"args": ["serve", "--api-key", "hunter2"]}]),
        ("MCP_SERVERS", [{"command": "serve --token=hunter2"}]),
        ("MCP_SERVERS", [{"url": "https://mcp.example/?x=1&key=hunter2"}]),
        ("DATABASE", "postgres://me:hunter2@db.example/x"),
        ("REMOTE", "https://hunter2@git.example/x.git"),
    ],
)
def test_an_owners_secret_is_refused_by_name_unless_allowed(plan, name, value):
    for arguments in ({"file": {name: value}}, {"overrides": {name: value}}):
        with pytest.raises(SettingsError, match=f"--allow-secret {name}") as refusal:
            plan(**arguments, host=KEYED)
        assert "hunter2" not in str(refusal.value)
    made = plan({name: value}, host=KEYED, allow_secret=[name])
    assert (made.settings[name], made.keyed_file) == (value, False)
    assert "hunter2" not in repr(made) + repr(made.decisions)


def test_what_only_resembles_a_secret_passes(plan):
    file = {"GITHUB_TOKEN": "", "USE_TOKEN": False, "OUROBOROS_SAFETY_MAX_TOKENS": 9, "R": "ssh://git@git.example/x"}
    assert file.items() <= plan(file, host=KEYED).settings.items()


def test_secret_names():
    secret = "HF_TOKEN SLACK_TOKENS AWS_ACCESS_KEY_ID apiKey x-api-key Authorization DB_PASS MYSQL_PWD OPENAI_API_KEY"
    plain = "PWD LOCAL_MODEL_MAX_TOKENS TOKENIZERS_PARALLELISM GIT_AUTHOR_NAME OUROBOROS_TOKEN_LIMIT KEYMAP PATH"
    assert [name for name in f"{secret} {plain}".split() if is_secret_name(name)] == secret.split()


@pytest.mark.parametrize(
    "arguments",
    [
        {"env": {"MINE": KEY}},
        {"overrides": {"NOTE": [f"use {KEY}"]}},
        {"overrides": {"MY_TOKEN": KEY}, "allow_secret": ["MY_TOKEN"]},
    ],
)
def test_a_provider_key_cannot_enter_under_another_name(plan, arguments):
    with pytest.raises(SettingsError, match="copy of a provider's key"):
        plan(KEYED, **arguments)


HOST = {
    "OUROBOROS_PREFLIGHT_TEST_WORKERS": "2",
    "OUROBOROS_PRE_PUSH_TESTS": "0",
    "TOTAL_BUDGET": "5",
    "BENCH_SEED": "1",
    "LANG": "en_US.UTF-8",  # S15
    "LC_TIME": "C",
    "TZ": ":/etc/localtime",
    "PATH": "bin",
    "DATABASE_URL": "postgres://db.example",
    "BENCH_TOKEN": "t",
    "BENCH_DB": "postgres://me:pw@db.example",
    "BENCH_COPY": KEY,
    "BENCH_BYTES": "\udcff",
    "OUROBOROS_DATA_DIR": "data",
    "OUROBOROS_SKILLS_REPO_PATH": "~/skills",
    "OUROBOROS_BOOT_RUNTIME_MODE": "pro",
    "OUROBOROS_NETWORK_PASSWORD": "pw",
    "ANTHROPIC_API_KEY": "undeclared",
}


@pytest.mark.parametrize(("authoritative", "count"), [(False, 4), (True, 1)])
def test_the_hosts_environment_passes_by_allowlist(plan, authoritative, count):
    made = plan(KEYED, host=HOST, pass_env=["BENCH_*", "PATH", "ANTHROPIC_*"], authoritative=authoritative)
    names = list(HOST)
    assert made.env == {name: HOST[name] for name in names[:count]}
    assert made.env_names == {"passed": sorted(names[:count]), "dropped": sorted(names[count:])}


def test_the_callers_env_passes_what_it_names(plan):
    made = plan(
        {}, host=HOST | KEYED, env={"BENCH_TOKEN": None, "D": "/x", "OPENROUTER_API_KEY": None}, authoritative=True
    )
    assert (made.env["BENCH_TOKEN"], made.env["D"]) == ("t", "/x")
    assert made.env["OPENROUTER_API_KEY"] == made.settings["OPENROUTER_API_KEY"] == placeholder("OPENROUTER_API_KEY")
    assert made.routes[0].headers == {"Authorization": f"Bearer {KEY}"}


def test_authoritative_settings_take_no_key_from_the_host(plan):
    with pytest.raises(SettingsError, match="no usable model provider"):
        plan({}, host=KEYED, authoritative=True)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"OUROBOROS_SERVER_PORT": "1"}, "cannot set OUROBOROS_SERVER_PORT"),
        ({"HOME": "/root"}, "cannot set HOME"),
        ({"UNSET": None}, "UNSET, which is not exported"),
        ({"A B": "1"}, "not a variable's name"),
        ({"A": "\0"}, "without NUL"),
        ({"A": 1}, "must be UTF-8 text"),
    ],
)
def test_bad_env(plan, env, message):
    with pytest.raises(SettingsError, match=message):
        plan(KEYED, env=env)


def test_precedence_is_override_file_env_host(plan):
    def key(value):
        return {"OPENROUTER_API_KEY": value}

    sources = {"overrides": key("set"), "file": key("file"), "env": key("env"), "host": key("host")}
    for winner, values in list(sources.items()):
        assert plan(**sources).routes[0].headers["Authorization"] == "Bearer " + values["OPENROUTER_API_KEY"]
        del sources[winner]


def test_slots_come_from_the_file_then_the_environment(plan):
    host = {"OUROBOROS_MODEL": "openai::m", "OPENAI_API_KEY": "o", "ANTHROPIC_API_KEY": "a"}
    assert plan({"OUROBOROS_MODEL": ""}, host=host).secrets == {"o"}
    assert plan({"OUROBOROS_MODEL": "anthropic::m"}, host=host).secrets == {"a"}


def test_the_expected_digest_is_of_the_callers_bytes(plan):
    raw = b"\xef\xbb\xbf" + json.dumps(KEYED).encode()
    digest = hashlib.sha256(raw).hexdigest()
    assert plan(raw, authoritative=True, expected_sha256=f" {digest.upper()}\n").source_sha256 == digest
    for file, arguments, message in [
        (raw + b" ", {}, "the settings file has changed"),
        (raw, {"expected_sha256": "abc"}, "must be a lowercase SHA-256 digest"),
        (raw, {"authoritative": False}, "requires settings_authoritative_env"),
        (None, {}, "requires a settings file"),
    ]:
        with pytest.raises(SettingsError, match=message):
            plan(file, **{"authoritative": True, "expected_sha256": digest} | arguments)


@pytest.mark.parametrize("budget", ["$5", "2,50", "n/a", -1, True])
def test_a_budget_that_the_server_would_replace_with_its_default_is_refused(plan, budget):
    key = {"OPENROUTER_API_KEY": "fake"}
    assert plan({"TOTAL_BUDGET": "2.50"}, host=key).settings["TOTAL_BUDGET"] == "2.50"
    for sources in {"file": {"TOTAL_BUDGET": budget}, "host": key}, {"host": key | {"TOTAL_BUDGET": str(budget)}}:
        with pytest.raises(SettingsError, match="TOTAL_BUDGET must be a plain number"):
            plan(**sources)


@pytest.mark.parametrize(
    "token",
    ["ghp_" + "a1" * 18, "xoxb-" + "12-ab" * 6, "123456789:AA" + "x" * 33, "-----BEGIN PRIVATE KEY-----\n" + "Q" * 64],
)
def test_a_marked_token_is_a_secret_under_any_name(plan, token):
    settings = {"OPENROUTER_API_KEY": "k" * 20, "OUROBOROS_MODEL_NOTES": f"use {token} for it"}
    with pytest.raises(SettingsError, match="OUROBOROS_MODEL_NOTES"):
        plan(settings)
    assert "OUROBOROS_MODEL_NOTES" not in plan(live=settings).settings
    assert plan(settings | {"OUROBOROS_MODEL_NOTES": "hf_transfer task-or-chat-0123456789-0123456789"})
