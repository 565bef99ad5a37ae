import copy
import json
from pathlib import Path

import pytest

from orchestrator.ouroboros.policy.settings import build_isolated_settings, isolated_credential_grants

CASES = json.loads(Path(__file__).with_name("policy-cases.json").read_text())["cases"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(case):
    live = copy.deepcopy(case["live"])
    settings = build_isolated_settings(
        live, include_claude_sdk_defaults=case["include_claude_sdk_defaults"], **case["overrides"]
    )
    assert settings == case["expected"]
    assert live == case["live"]
    grants = isolated_credential_grants(settings)
    assert grants["schema"] == "ouroboros.benchmark.provider_credentials.v1"
    assert list(grants["providers"]) == case["plan"]["providers"]
    assert grants["planned_keys"] == case["plan"]["planned_keys"]
    assert grants["fail_open"] is case["plan"]["fail_open"]
    assert grants["granted"] == {
        name: {"present": True, "fingerprint": value} for name, value in case["granted_fingerprints"].items()
    }


def test_named_connection_copies_only_its_own_row():
    work, home = ({"kind": "openai", "name": name, "api_key": name} for name in ("work", "home"))
    live = {"OPENAI_API_KEY": "k", "OUROBOROS_CONNECTIONS": [work, home]}
    named, default = (f"openai@{name}::m" for name in ("work", "default"))
    assert build_isolated_settings(live, OUROBOROS_MODEL=named) == {
        "OUROBOROS_CONNECTIONS": [work],
        "OUROBOROS_MODEL": named,
    }
    assert build_isolated_settings(live, OUROBOROS_MODEL=default) == {"OPENAI_API_KEY": "k", "OUROBOROS_MODEL": default}


def test_disabled_provider_stays_disabled_and_loses_its_key():
    switch = {"kind": "openrouter", "name": "default", "enabled": False}
    live = {"OPENROUTER_API_KEY": "k", "OUROBOROS_CONNECTIONS": json.dumps([{**switch, "api_key": "old"}])}
    assert build_isolated_settings(live) == {"OUROBOROS_CONNECTIONS": json.dumps([switch])}


def test_provider_options_search_backend_and_recheck_slot_are_copied():
    live = {
        "OUROBOROS_MODEL": "openai-compatible::m",
        "OPENAI_COMPATIBLE_BASE_URL": "http://127.0.0.1:8000/v1",
        "OPENAI_COMPATIBLE_CONTINUE_UNCONFIRMED": "http://127.0.0.1:8000/v1",
        "OUROBOROS_WEBSEARCH_BACKEND": "openai",
        "OPENAI_API_KEY": "o",
        "OPENAI_API_SURFACE": "responses",
        "OUROBOROS_MODEL_SAFETY_RECHECK": "anthropic::m",
        "ANTHROPIC_API_KEY": "a",
    }
    assert build_isolated_settings(live) == live


@pytest.mark.parametrize(
    ("model", "providers"),
    [("Anthropic::m", ["openrouter"]), ("mistral::m", ["openrouter"]), ("claudexor::a=m", ["claudexor", "openrouter"])],
)
def test_other_prefixes_are_disclosed_as_the_server_routes_them(model, providers):
    assert list(isolated_credential_grants({"OUROBOROS_MODEL": model})["providers"]) == providers


def test_agent_sessions_and_disabled_rows_declare_nothing():
    slots = {
        "triad": [{"route": {"kind": "agent_session", "target_id": "openai::m"}}],
        "advisory": {"enabled": False, "route": {"kind": "api", "target_id": "anthropic::m"}},
        "scope": [{"route": {"kind": "api_chat", "target_id": "zai::m"}}],
    }
    grants = isolated_credential_grants({"OUROBOROS_REVIEWER_SLOTS": json.dumps(slots)})
    assert list(grants["providers"]) == ["openrouter", "zai"]
