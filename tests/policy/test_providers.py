import base64
import json
import tomllib

import pytest
from pydantic import ValidationError

from orchestrator.errors import SettingsError
from orchestrator.ouroboros.policy.providers import Provider

COMPATIBLE = {"OUROBOROS_MODEL": "openai-compatible::m"}
BEARER = {"Authorization": "Bearer k"}


def only_route(made):
    [route] = made.routes
    return route


@pytest.mark.parametrize("source", ["file", "live", "host", "env", "overrides"])
@pytest.mark.parametrize(
    ("given", "origin", "call", "headers"),
    [
        ({"OPENROUTER_API_KEY": "k"}, "https://openrouter.ai", "/api/v1/chat/completions", BEARER),
        ({"OPENAI_API_KEY": " k\n"}, "https://api.openai.com", "/v1/chat/completions", BEARER),
        ({"ANTHROPIC_API_KEY": "k"}, "https://api.anthropic.com", "/v1/messages", {"x-api-key": "k"}),
        ({"MINIMAX_API_KEY": "k"}, "https://api.minimax.io", "/v1/chat/completions", BEARER),
        (
            {"MINIMAX_API_KEY": "k", "MINIMAX_REGION": "CN_zh"},
            "https://api.minimaxi.com",
            "/v1/chat/completions",
            BEARER,
        ),
        ({"DEEPSEEK_API_KEY": "k"}, "https://api.deepseek.com", "/v1/chat/completions", BEARER),
        ({"ZAI_API_KEY": "k"}, "https://api.z.ai", "/api/paas/v4/chat/completions", BEARER),
        (
            {"ZAI_API_KEY": "k", "ZAI_PLAN": "coding"},
            "https://api.z.ai",
            "/api/coding/paas/v4/chat/completions",
            BEARER,
        ),
        (
            {"CLOUDRU_FOUNDATION_MODELS_API_KEY": "k"},
            "https://foundation-models.api.cloud.ru",
            "/v1/chat/completions",
            BEARER,
        ),
        ({"GIGACHAT_CREDENTIALS": "k"}, "https://api.giga.chat", "/v1/chat/completions", {}),
    ],
)
def test_one_key_from_any_source_is_enough(plan, source, given, origin, call, headers):
    made = plan(**{source: given})
    route = only_route(made)
    assert (route.origin, route.upstream, route.headers, route.placeholder) == (origin, origin, headers, "")
    assert route.calls[0] == f"POST {call}"
    assert {one.rpartition("/")[2] for one in route.calls[1:]} <= {"models", "generation", "endpoints", "responses"}
    assert set(made.settings) == set(given)
    assert made.secrets == {"k"}


def test_a_given_direct_key_outranks_an_exported_one(plan):
    made = plan({"ANTHROPIC_API_KEY": "k"}, host={"OPENAI_API_KEY": "o"})
    assert only_route(made).origin == "https://api.anthropic.com"


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ({}, "no usable model provider: OUROBOROS_MODEL is on openrouter, but OPENROUTER_API_KEY is not set"),
        ({"OPENAI_API_KEY": "a", "ANTHROPIC_API_KEY": "b"}, "keys found: ANTHROPIC_API_KEY, OPENAI_API_KEY"),
        ({"OPENAI_API_KEY": "a", "OPENAI_BASE_URL": "https://other.example"}, "no usable model provider"),
        ({"OPENROUTER_API_KEY": "k", "OUROBOROS_MODEL": "openai::m"}, "OPENAI_API_KEY is not set"),
        ({**COMPATIBLE, "OPENAI_COMPATIBLE_API_KEY": "k"}, "OPENAI_COMPATIBLE_BASE_URL is not set"),
        ({"GIGACHAT_USER": "u", "OUROBOROS_MODEL": "gigachat::m"}, "GIGACHAT_CREDENTIALS is not set"),
        ({"OUROBOROS_MODEL_LIGHT": "claudexor::codex=m"}, "OUROBOROS_MODEL_LIGHT names the provider claudexor"),
        ({"OUROBOROS_MODEL": "bedrock@a::m"}, "names the provider bedrock"),
        ({"MINIMAX_API_KEY": "k", "MINIMAX_REGION": "cn"}, "MINIMAX_REGION must be global_en or cn_zh"),
        ({"USE_LOCAL_MAIN": True, "LOCAL_MODEL_PORT": 70000}, "LOCAL_MODEL_PORT must be a port number"),
        ({"OUROBOROS_CONNECTIONS": "{}x"}, "must be a JSON list of objects"),
        ({"OUROBOROS_CONNECTIONS": [{"kind": "openai", "name": "A b"}]}, "row 1: kind and name must match"),
        ({"OUROBOROS_CONNECTIONS": [{"kind": "openai", "name": "a"}] * 2}, "row 2: openai@a is defined twice"),
        ({"OUROBOROS_MODEL": "openai@gone::m"}, "on openai@gone, but it is off or missing"),
    ],
)
def test_refusals(plan, file, message):
    with pytest.raises(SettingsError, match=message):
        plan(file)


@pytest.mark.parametrize("key", ["hunter2\r\nX-Other: 1", "hunter2\u200b", "hunter2" * 2000, ["hunter2"]])
def test_a_key_that_is_no_header_value(plan, key):
    with pytest.raises(SettingsError, match="OPENAI_API_KEY cannot go into an HTTP header") as refusal:
        plan({"OPENAI_API_KEY": key})
    assert "hunter2" not in str(refusal.value)


def test_a_retired_slot_that_the_run_names_is_served(plan):
    file = {"OPENROUTER_API_KEY": "k", "OPENAI_API_KEY": "o", "OUROBOROS_MODEL_HEAVY": "openai::m"}
    assert (len(plan(file).routes), len(plan(live=file).routes)) == (2, 1)


@pytest.mark.parametrize(
    ("url", "origin", "path"),
    [
        ("HTTPS://LLM.example:443/api/v1/", "https://llm.example", "/api/v1"),
        ("http://localhost:11434/v1", "http://localhost:11434", "/v1"),
        ("http://127.0.0.1:8000", "http://127.0.0.1:8000", ""),
        ("http://0.0.0.0:8000/v1", "http://127.0.0.1:8000", "/v1"),
    ],
)
def test_a_name_or_the_loopback_stays_as_it_is(plan, url, origin, path):
    made = plan({**COMPATIBLE, "OPENAI_COMPATIBLE_BASE_URL": url})
    route = only_route(made)
    assert (route.origin, route.upstream, route.calls[0]) == (origin, origin, f"POST {path}/chat/completions")
    assert made.settings["OPENAI_COMPATIBLE_BASE_URL"] == origin + path


def test_other_addresses_get_one_stable_stand_in(plan):
    digests = set()
    for real in ["192.0.2.1:8000", "[::1]:8000", "127.0.0.1:8765", "localhost:8767", "llm.internal:3128"]:
        made = plan(COMPATIBLE, host={"OPENAI_COMPATIBLE_BASE_URL": f"http://{real}/v1"})
        route = only_route(made)
        assert route.upstream == f"http://{real}"
        assert route.origin.endswith(".internal")
        assert made.settings["OPENAI_COMPATIBLE_BASE_URL"] == made.env["OPENAI_COMPATIBLE_BASE_URL"]
        assert made.settings["OPENAI_COMPATIBLE_BASE_URL"] == route.origin + "/v1"
        digests.add(made.settings_sha256)
    assert len(digests) == 1


@pytest.mark.parametrize(
    "url",
    [
        "llm.example/v1",
        "https://me:hunter2@llm.example",
        "https://llm.example/v1?key=hunter2",
        "https://llm.example:hunter2",
        "https://{hunter2}/v1",
        "http://127.1/v1",
        "http:///v1",
        "https://llm.example/*",
        "https://llm.example/v1/..",
    ],
)
def test_bad_base_urls(plan, url):
    with pytest.raises(SettingsError, match=r"^OPENAI_COMPATIBLE_BASE_URL ") as refusal:
        plan({**COMPATIBLE, "OPENAI_COMPATIBLE_BASE_URL": url})
    assert "hunter2" not in str(refusal.value)


LEGACY_KEY, LEGACY_URL = {"OPENAI_API_KEY": "k"}, {"OPENAI_BASE_URL": "https://legacy.example/v1"}


@pytest.mark.parametrize(
    "sources",
    [{"file": LEGACY_KEY | LEGACY_URL}, {"host": LEGACY_KEY | LEGACY_URL}, {"file": LEGACY_URL, "env": LEGACY_KEY}],
)
def test_a_legacy_pair_is_followed(plan, sources):
    made = plan(**sources, overrides=COMPATIBLE)
    assert (only_route(made).upstream, only_route(made).headers) == ("https://legacy.example", BEARER)
    assert set(made.settings) == {*COMPATIBLE, *LEGACY_KEY, *LEGACY_URL}


@pytest.mark.parametrize(("file", "host"), [(LEGACY_KEY, LEGACY_URL), (LEGACY_URL, LEGACY_KEY)])
def test_half_a_legacy_pair_from_the_host_is_ambiguous(plan, file, host):
    with pytest.raises(SettingsError, match=f"--env {next(iter(host))} if they belong together"):
        plan(file, host=host, overrides=COMPATIBLE)


def test_openais_key_never_goes_to_a_compatible_url(plan):
    made = plan(
        {**COMPATIBLE, **LEGACY_KEY, "OUROBOROS_MODEL_LIGHT": "openai::m"},
        overrides={"OPENAI_COMPATIBLE_BASE_URL": "https://other.example/v1"},
    )
    assert {route.upstream: route.headers for route in made.routes} == {
        "https://other.example": {},
        "https://api.openai.com": BEARER,
    }
    assert made.settings["OPENAI_COMPATIBLE_API_KEY"]


@pytest.mark.parametrize(
    ("file", "inside", "real"),
    [
        ({"USE_LOCAL_MAIN": "true"}, 8766, 8766),
        ({"OUROBOROS_MODEL": "m (local)", "LOCAL_MODEL_PORT": "9000"}, 8766, 9000),
        ({"USE_LOCAL_MAIN": True, "LOCAL_MODEL_PORT": 8765}, 8766, 8765),
    ],
)
def test_a_local_model(plan, file, inside, real):
    made = plan(file, host={"ANTHROPIC_API_KEY": "k"})
    route = only_route(made)
    assert (route.origin, route.upstream) == (f"http://127.0.0.1:{inside}", f"http://127.0.0.1:{real}")
    assert (made.settings["LOCAL_MODEL_PORT"], route.headers, made.secrets) == (inside, {}, set())
    assert made.settings["USE_LOCAL_MAIN"]


def test_gigachat_by_oauth(plan):
    made = plan({"GIGACHAT_CREDENTIALS": "Y3JlZA==", "GIGACHAT_SCOPE": "GIGACHAT_API_B2B"})
    exchange = only_route(made).exchange
    assert exchange.url == "https://ngw.devices.sberbank.ru:9443/api/v2/oauth"
    assert (exchange.headers, exchange.form) == ({"Authorization": "Basic Y3JlZA=="}, {"scope": "GIGACHAT_API_B2B"})
    assert exchange.request_id_header == "RqUID"
    assert made.env["GIGACHAT_ACCESS_TOKEN"].startswith("placeholder.")


def test_gigachat_by_password(plan):
    made = plan({"GIGACHAT_USER": "me", "GIGACHAT_PASSWORD": "pw é", "GIGACHAT_BASE_URL": "https://giga.example/v1"})
    exchange = only_route(made).exchange
    assert (exchange.url, exchange.form) == ("https://giga.example/v1/token", {})
    assert base64.b64decode(exchange.headers["Authorization"].removeprefix("Basic ")).decode() == "me:pw é"


ROWS = [
    {"kind": "openrouter", "name": "a", "api_key": "key-a", "label": "A"},
    {"kind": "openrouter", "name": "a-b", "api_key": "key-ab"},
    {"kind": "openrouter", "name": "off", "api_key": "key-off", "enabled": False},
    {"kind": "openrouter", "name": "pool", "members": ["a", "a-b"]},
    {"kind": "openai", "name": "idle", "api_key": "key-idle"},
]


@pytest.mark.parametrize("source", ["file", "live", "host"])
def test_named_connections_share_a_host_with_the_providers_own_key(plan, source):
    given = {"OUROBOROS_CONNECTIONS": json.dumps(ROWS), "OPENROUTER_API_KEY": "key-own"}
    made = plan(
        **{source: given},
        overrides={
            "OUROBOROS_MODEL": "openrouter@a::x/y",
            "OUROBOROS_MODEL_FALLBACKS": "openrouter@a-b::x/y,openrouter@off::x/y",
        },
    )
    rows = {row["name"]: row for row in json.loads(made.settings["OUROBOROS_CONNECTIONS"])}

    def real_key(sent):
        route = next(route for route in made.routes if route.placeholder in f"Bearer {sent}")
        return route.headers["Authorization"].removeprefix("Bearer ")

    assert (list(rows), rows["a"]["label"]) == (["a", "a-b"], "A")
    sent = [rows["a"]["api_key"], rows["a-b"]["api_key"], made.settings["OPENROUTER_API_KEY"], ""]
    assert list(map(real_key, sent)) == ["key-a", "key-ab", "key-own", "key-own"]
    assert b"key-" not in made.settings_bytes
    assert ("key-idle" in made.secrets) == made.keyed_file == (source != "host")


def test_pool_of_connections_is_refused_by_name(plan):
    with pytest.raises(SettingsError, match="openrouter@pool has `members`"):
        plan({"OUROBOROS_CONNECTIONS": ROWS, "OUROBOROS_MODEL": "openrouter@pool::x/y"})


def test_a_default_row_switches_a_provider_off(plan):
    rows = [{"kind": "openrouter", "name": "default", "enabled": False}, ROWS[4]]
    made = plan({"OUROBOROS_CONNECTIONS": rows, "OPENROUTER_API_KEY": "k", "OUROBOROS_MODEL": "openai@idle::m"})
    assert only_route(made).headers == {"Authorization": "Bearer key-idle"}
    assert made.settings["OUROBOROS_CONNECTIONS"][0] == rows[0]


def test_named_gigachat_accounts_are_told_apart_by_host(plan):
    rows = [{"kind": "gigachat", "name": name, "credentials": f"key-{name}"} for name in "ab"]
    made = plan(
        {"OUROBOROS_CONNECTIONS": rows, "OUROBOROS_MODEL": "gigachat@a::m", "OUROBOROS_MODEL_LIGHT": "gigachat@b::m"}
    )
    by_url = {route.origin + "/v1": route.exchange.headers["Authorization"] for route in made.routes}
    assert [by_url[row["base_url"]] for row in made.settings["OUROBOROS_CONNECTIONS"]] == ["Basic key-a", "Basic key-b"]
    assert {route.upstream for route in made.routes} == {"https://api.giga.chat"}


def test_a_users_own_row(plan):
    row = tomllib.loads("""
        name = "acme"
        base_url = "https://llm.acme.example/v2"
        settings.api_key = "ACME_ID"
        header = "api-key"
        key_prefix = ""
        calls = ["POST /deployments/*/chat"]
    """)
    made = plan({"OUROBOROS_MODEL": "acme::m", "ACME_ID": "k"}, providers=[Provider(**row)])
    assert (only_route(made).calls, only_route(made).headers) == (("POST /v2/deployments/*/chat",), {"api-key": "k"})
    assert (made.settings["ACME_ID"], made.keyed_file) == ("placeholder.ACME_ID.not-a-key", True)
    for change in ({"calls": ["POST /../keys"]}, {"header": "a\nb"}, {"settings": {}}, {"base_url": ""}, {"url": "x"}):
        with pytest.raises(ValidationError):
            Provider(**row | change)


CONSENT = "OPENAI_COMPATIBLE_CONTINUE_UNCONFIRMED"


@pytest.mark.parametrize("url", ["http://192.168.1.5:8000/v1/", "http://0.0.0.0:8000/v1", "http://localhost:8765/v1"])
def test_consent_follows_a_rewritten_base_url(plan, url):
    settings = plan(COMPATIBLE | {"OPENAI_COMPATIBLE_BASE_URL": url, CONSENT: url}).settings
    assert settings[CONSENT] == settings["OPENAI_COMPATIBLE_BASE_URL"] != url
    assert CONSENT not in plan(COMPATIBLE | {"OPENAI_COMPATIBLE_BASE_URL": url}).settings


def test_public_host_needs_no_consent_under_its_substitute_name(plan):
    settings = plan(COMPATIBLE | {"OPENAI_COMPATIBLE_BASE_URL": "http://llm.example:3128/v1"}).settings
    assert settings[CONSENT] == settings["OPENAI_COMPATIBLE_BASE_URL"]


@pytest.mark.parametrize(("path", "root"), [("/v1", ""), ("/ollama/v1", "/ollama"), ("", "")])
def test_local_program_is_identified_at_the_root_of_its_url(plan, path, root):
    calls = only_route(plan(COMPATIBLE | {"OPENAI_COMPATIBLE_BASE_URL": f"http://127.0.0.1:11434{path}"})).calls
    assert {f"POST {path}/chat/completions", f"GET {root}/api/version", f"POST {root}/api/chat"} <= set(calls)


@pytest.mark.parametrize("as_text", [True, False])
def test_roster_row_without_a_route_is_left_out_by_name(plan, as_text):
    rows = [{"route": {"kind": "api_model", "target_id": model}} for model in ("claudexor::codex=m", "x/y")]
    roster = {"enabled": True, "items": rows}
    made = plan({"OPENROUTER_API_KEY": "k", "OUROBOROS_SUBAGENTS": json.dumps(roster) if as_text else roster})
    passed = made.settings["OUROBOROS_SUBAGENTS"]
    assert (json.loads(passed) if as_text else passed) == {"enabled": True, "items": rows[1:]}
    assert "without claudexor::codex=m" in made.warnings[0]


def test_reviewer_of_a_disabled_roster_declares_its_provider(plan):
    rows = [
        {"route": {"target_id": "anthropic::m"}, "review_eligible": True},
        {"route": {"target_id": "deepseek::m"}},
    ]
    keys = dict.fromkeys(("OPENROUTER_API_KEY", "ANTHROPIC_API_KEY", "DEEPSEEK_API_KEY"), "k")
    made = plan(keys | {"OUROBOROS_SUBAGENTS": json.dumps({"enabled": False, "items": rows})})
    assert {route.provider for route in made.routes} == {"openrouter", "anthropic"}


def test_slot_of_a_later_server_declares_its_provider(plan):
    made = plan({"OPENROUTER_API_KEY": "k", "AIMLAPI_API_KEY": "k", "OUROBOROS_PLANNER_MODEL": "aimlapi::x/y"})
    assert {route.upstream for route in made.routes} == {"https://openrouter.ai", "https://api.aimlapi.com"}
