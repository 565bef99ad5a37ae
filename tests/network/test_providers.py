"""Every row of the provider table, from settings to the key that the provider receives."""

import base64
import json
import time
import uuid

import pytest

from orchestrator.network.route import Route, TokenExchange
from orchestrator.ouroboros.options import Options
from orchestrator.ouroboros.policy.providers import BUILT_IN
from tests.network.mocks import Listener, Provider, curl, files_with, sandbox

CANARY = "canary-5d1f"
TOKEN = f"{CANARY}-token"
LOGIN = base64.b64encode(f"me:{CANARY}-password".encode()).decode()
# The provider, its key's setting, and the URL that its client calls.
KEYED = [
    ("openrouter", "OPENROUTER_API_KEY", "https://openrouter.ai/api/v1/chat/completions"),
    ("openai", "OPENAI_API_KEY", "https://api.openai.com/v1/chat/completions"),
    ("anthropic", "ANTHROPIC_API_KEY", "https://api.anthropic.com/v1/messages"),
    ("minimax", "MINIMAX_API_KEY", "https://api.minimax.io/v1/chat/completions"),
    ("deepseek", "DEEPSEEK_API_KEY", "https://api.deepseek.com/v1/chat/completions"),
    ("zai", "ZAI_API_KEY", "https://api.z.ai/api/paas/v4/chat/completions"),
    ("aimlapi", "AIMLAPI_API_KEY", "https://api.aimlapi.com/v1/chat/completions"),
    ("cloudru", "CLOUDRU_FOUNDATION_MODELS_API_KEY", "https://foundation-models.api.cloud.ru/v1/chat/completions"),
    ("openai-compatible", "OPENAI_COMPATIBLE_API_KEY", "https://llm.corp.test:8443/v1/chat/completions"),
]
GIGACHAT = "https://api.giga.chat/v1/chat/completions"
HOSTS = [url.split("/")[2].split(":")[0] for url in [*(row[2] for row in KEYED), GIGACHAT]]
HOSTS += ["ngw.devices.sberbank.ru", "api.minimaxi.com"]


def grant_tokens(handler):
    replies = {"oauth": {"access_token": TOKEN, "expires_at": (time.time() + 1800) * 1000}, "token": {"tok": TOKEN}}
    handler.reply(body=replies.get(handler.path.rpartition("/")[2], b"ok"))


def planned(folder, provider, settings, models):
    path = folder / "settings.json"
    path.write_text(
        json.dumps(settings | {"OUROBOROS_MODEL": models[0], "OUROBOROS_MODEL_FALLBACKS": ",".join(models)})
    )
    options = Options(home=folder / "home")
    plan = options.policy.plan(path)
    provider.answer = grant_tokens
    assert {route.upstream.split("/")[2].split(":")[0] for route in plan.routes} <= {*HOSTS, "127.0.0.1"}
    spec = {"env": plan.env, "files": {"settings.json": plan.settings_bytes}}
    return sandbox(options, plan.routes, spec=spec, **provider.options), plan


@pytest.fixture(scope="module")
def everything(tmp_path_factory, uses_engine):
    folder = tmp_path_factory.mktemp("providers")
    with Provider(HOSTS, folder) as provider, Listener() as local:
        rows = [{"kind": "openai", "name": name, "api_key": f"{CANARY}-{name}"} for name in ("work", "work-2")]
        settings = {setting: f"{CANARY}-{name}" for name, setting, _ in KEYED} | {
            "OPENAI_COMPATIBLE_BASE_URL": "https://llm.corp.test:8443/v1",
            "GIGACHAT_CREDENTIALS": f"{CANARY}-gigachat",
            "LOCAL_MODEL_PORT": local.port,
            "OUROBOROS_CONNECTIONS": json.dumps(rows),
        }
        models = [f"{name}::m" for name in (*(row[0] for row in KEYED), "gigachat", "openai@work", "openai@work-2")]
        box, plan = planned(folder, provider, settings, [*models, "m (local)"])
        with box:
            yield box, plan, provider, local


def test_no_provider_is_left_out():
    assert {row.name for row in BUILT_IN} == {*(row[0] for row in KEYED), "gigachat", "local"}


@pytest.mark.parametrize(("name", "setting", "url"), KEYED, ids=[row[0] for row in KEYED])
def test_the_provider_gets_the_real_key(everything, name, setting, url):
    box, plan, provider, _ = everything
    header, prefix = ("x-api-key", "") if name == "anthropic" else ("Authorization", "Bearer ")
    assert curl(box, "-H", f"{header}: {prefix}{plan.settings[setting]}", "-d", "{}", url) == (200, "ok")
    call = provider.seen[-1]
    assert f"https://{call.headers['Host']}{call.target}" == url
    assert call.headers.get_all(header) == [f"{prefix}{CANARY}-{name}"]


def test_each_named_connection_gets_its_own_key(everything):
    box, plan, provider, _ = everything
    for row in json.loads(plan.settings["OUROBOROS_CONNECTIONS"]):
        curl(box, "-H", f"Authorization: Bearer {row['api_key']}", "-d", "{}", KEYED[1][2])
    assert [call.headers["Authorization"] for call in provider.seen[-2:]] == [
        f"Bearer {CANARY}-work",
        f"Bearer {CANARY}-work-2",
    ]


def test_a_local_model_is_reached_for_model_calls_only(everything):
    box, _, _, local = everything
    assert curl(box, "-d", "{}", "http://127.0.0.1:8766/v1/chat/completions") == (200, "ok")
    assert curl(box, "-d", "{}", "http://localhost:8766/api/pull")[0] == 403
    assert [call.target for call in local.seen] == ["/v1/chat/completions"]


def test_gigachat_credentials_are_traded_for_a_token_outside_the_sandbox(everything):
    box, _, provider, _ = everything
    assert [curl(box, "-d", '{"a": 1}', GIGACHAT) for _ in range(2)] == [(200, "ok")] * 2
    [exchange] = [call for call in provider.seen if call.target == "/api/v2/oauth"]
    assert exchange.headers["Host"] == "ngw.devices.sberbank.ru:9443"
    assert exchange.headers["Authorization"] == f"Basic {CANARY}-gigachat"
    assert uuid.UUID(exchange.headers["RqUID"]).version == 4
    assert exchange.body == b"scope=GIGACHAT_API_PERS"
    call = provider.seen[-1]
    assert (call.method, call.body, call.headers["Authorization"]) == ("POST", b'{"a": 1}', f"Bearer {TOKEN}")
    assert curl(box, "-d", "", "https://ngw.devices.sberbank.ru:9443/api/v2/oauth")[0] == 403


def test_no_key_or_token_is_anywhere_that_the_sandbox_can_read(everything):
    box, *_ = everything
    assert curl(box, "-d", "{}", GIGACHAT)[0] == 200
    box.exec(["sh", "-c", 'echo "$0" >/tmp/planted', CANARY])
    assert files_with(box, [CANARY]) == ["/tmp/planted"]


@pytest.mark.engine
def test_the_other_region_plan_and_login(tmp_path):
    settings = {"MINIMAX_API_KEY": f"{CANARY}-cn", "MINIMAX_REGION": "cn_zh"}
    settings |= {"ZAI_API_KEY": f"{CANARY}-coding", "ZAI_PLAN": "coding"}
    settings |= {"GIGACHAT_USER": "me", "GIGACHAT_PASSWORD": f"{CANARY}-password"}
    with Provider(HOSTS, tmp_path) as provider:
        box, _ = planned(tmp_path, provider, settings, ["minimax::m", "zai::m", "gigachat::m"])
        with box:
            for base in "api.minimaxi.com/v1", "api.z.ai/api/coding/paas/v4", "api.giga.chat/v1":
                assert curl(box, "-d", "{}", f"https://{base}/chat/completions")[0] == 200
            assert curl(box, "-d", "{}", "https://api.giga.chat/v1/token")[0] == 403
            assert curl(box, "-d", "{}", KEYED[3][2])[0] == 403
            assert files_with(box, [CANARY, LOGIN]) == []
    sent = [call.headers["Authorization"] for call in provider.seen]
    assert sent == [f"Bearer {CANARY}-cn", f"Bearer {CANARY}-coding", f"Basic {LOGIN}", f"Bearer {TOKEN}"]


def test_a_token_is_renewed_and_its_failures_never_reach_the_sandbox_as_401(options, provider):
    now = time.time()
    grants = [
        (401, {"message": CANARY}),
        (200, [CANARY]),
        (200, {"access_token": f"{TOKEN}-soon-over", "expires_at": (now + 30) * 1000}),
        (200, {"access_token": f"{TOKEN}-revoked", "expires_at": now + 1800}),
        (200, {"access_token": f"{TOKEN}-lasting", "expires_at": 0}),
    ]

    def answer(handler):
        sent = handler.headers["Authorization"]
        if handler.path == "/oauth":
            handler.reply(*grants.pop(0))
        else:
            handler.reply(401 if "revoked" in sent else 200, sent.split("token-")[1].encode(), {"X-Echo": sent})

    provider.answer = answer
    exchange = TokenExchange("https://auth.one.test/oauth", {"Authorization": f"Basic {CANARY}"})
    route = Route("https://api.one.test", "https://api.one.test", ("POST /chat",), exchange=exchange)
    with sandbox(options, [route], **provider.options) as box:
        replies = [curl(box, "-i", "-d", "{}", "https://api.one.test/chat?a=b") for _ in range(6)]
    assert [status for status, _ in replies] == [502, 502, 200, 502, 200, 200]
    assert [text.split("\r\n")[-1] for status, text in replies if status == 200] == ["soon-over", "lasting", "lasting"]
    assert provider.seen[-1].target == "/chat?a=b"
    assert CANARY not in repr(replies)
    assert [row["status"] for row in box.audit() if row["host"] == "auth.one.test"] == [401, 200, 200, 200, 200]
