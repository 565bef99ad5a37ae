"""Secrets under ordinary names, and keys that are meant for another host than their provider's."""

import json

import pytest

from orchestrator.errors import SettingsError
from orchestrator.ouroboros.policy.settings import build_isolated_settings

KEY = {"OPENROUTER_API_KEY": "sk-or-0123456789abcdef"}
CANARY = "canary-value"
TOKEN = "canary0123456789abcdefgh"
SECRET_SETTINGS = [
    {"SLACK_WEBHOOK_URL": f"https://hooks.example/{CANARY}"},
    {"JIRA_SITE": CANARY},
    {"DATABASE": {"host": CANARY}},
    {"slack_webhook": CANARY},
    {"MCP_SERVERS": [{"command": "npx", "args": ["mcp-remote", "--header", f"Authorization: Bearer {CANARY}"]}]},
    {"MCP_SERVERS": [{"command": "npx", "args": ["-H", f"X-Tenant:{CANARY}"]}]},
    {"MCP_SERVERS": [{"command": "npx", "args": [f"--header=Authorization: Bearer {CANARY}"]}]},
    {"MCP_SERVERS": json.dumps([{"command": f'npx mcp-remote --header "Authorization: Bearer {CANARY}"'}])},
    {"MCP_SERVERS": [{"command": "docker", "args": ["run", "-e", f"NOTION_TOKEN={CANARY}"]}]},
    {"MCP_SERVERS": [{"url": "https://mcp.example", "headers": {"X-Tenant": CANARY}}]},
    {"MCP_SERVERS": [{"url": f"https://mcp.example/s/{TOKEN}/mcp"}]},
]


@pytest.mark.parametrize("source", ["file", "overrides"])
@pytest.mark.parametrize("setting", SECRET_SETTINGS, ids=json.dumps)
def test_owner_secret_is_refused_by_name_unless_allowed_and_never_published(plan, setting, source):
    (name,) = setting
    with pytest.raises(SettingsError, match=name) as refusal:
        plan(**{source: KEY | setting})
    assert "canary" not in str(refusal.value)

    allowed = plan(**{source: KEY | setting}, allow_secret=[name])

    assert allowed.settings[name] == setting[name]
    assert "canary" not in repr((allowed.publishable_settings, allowed.decisions, allowed.grants))


@pytest.mark.parametrize("setting", SECRET_SETTINGS, ids=json.dumps)
def test_owner_secret_is_not_copied_from_a_live_file(plan, setting):
    assert b"canary" not in plan(live=KEY | setting).settings_bytes


def test_ordinary_settings_are_not_secrets(plan):
    row = {"command": "python", "args": ["server.py", "--port=80"], "headers": {"Accept": "text/plain"}}
    settings = {"MCP_SERVERS": [row], "NEW_FLAG": "true", "NEW_LIMIT": 5, "NEW_TEXT": "", "GITHUB_REPO": "a/b"}
    made = plan(KEY | settings)
    assert settings.items() <= made.settings.items()
    assert made.publishable_settings.keys() == made.settings.keys() - {"MCP_SERVERS"}


PRIVATE_URL = "https://llm.corp.example/v1"


@pytest.mark.parametrize("source", ["file", "live", "host", "env", "overrides"])
@pytest.mark.parametrize(
    ("provider", "key_name", "url_name"),
    [("openai", "OPENAI_API_KEY", "OPENAI_BASE_URL"), ("anthropic", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL")],
)
def test_key_beside_a_private_base_url_is_withheld(plan, source, provider, key_name, url_name):
    def make_plan(values, slot):
        sources = {"overrides": {}, source: values}
        sources["overrides"] = sources["overrides"] | {slot: f"{provider}::m"}
        return plan(**sources, allow_secret=[url_name])

    pair = {key_name: "corp-key-0123456789", url_name: PRIVATE_URL}
    with pytest.raises(SettingsError, match=f"{key_name} is withheld: {url_name} shows"):
        make_plan(pair, "OUROBOROS_MODEL")

    made = make_plan(KEY | pair, "OUROBOROS_MODEL_LIGHT")

    assert [route.provider for route in made.routes] == ["openrouter"]
    assert f"{key_name} is withheld" in made.warnings[0]


def test_only_key_is_withheld_with_its_reason(plan):
    with pytest.raises(SettingsError, match="OPENAI_API_BASE shows"):
        plan(host={"OPENAI_API_KEY": "corp-key", "OPENAI_API_BASE": PRIVATE_URL})


def test_key_named_with_env_is_still_paired_with_the_hosts_base_url(plan):
    with pytest.raises(SettingsError, match="ANTHROPIC_BASE_URL shows"):
        plan(env={"ANTHROPIC_API_KEY": None}, host={"ANTHROPIC_API_KEY": "corp-key", "ANTHROPIC_BASE_URL": PRIVATE_URL})


def test_providers_own_url_or_an_unrelated_one_withholds_nothing(plan):
    own = plan(host={"OPENAI_API_KEY": "k", "OPENAI_BASE_URL": "https://api.openai.com/v1/"})
    unrelated = plan({"ANTHROPIC_API_KEY": "k"}, host={"ANTHROPIC_API_KEY": "other", "ANTHROPIC_BASE_URL": PRIVATE_URL})
    assert [route.provider for made in (own, unrelated) for route in made.routes] == ["openai", "anthropic"]


def test_isolated_settings_never_separate_the_key_from_its_private_url():
    live = {"OPENAI_API_KEY": "corp-key", "OPENAI_BASE_URL": PRIVATE_URL}
    assert "OPENAI_API_KEY" not in build_isolated_settings(live, OUROBOROS_MODEL="openai::m")
    assert "OPENAI_API_KEY" not in build_isolated_settings(live, OUROBOROS_MODEL="openai::m", OPENAI_BASE_URL="")
    assert live.items() <= build_isolated_settings(live, OUROBOROS_MODEL="openai-compatible::m").items()
