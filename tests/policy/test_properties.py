import contextlib
import json
import re

from hypothesis import given
from hypothesis import strategies as st

from orchestrator.errors import SettingsError
from orchestrator.ouroboros.policy.checkout import CheckoutFacts
from orchestrator.ouroboros.policy.providers import BUILT_IN, credential_names, key_names, provider_table
from orchestrator.ouroboros.policy.slots import LOCAL_FLAGS, SLOTS_WITH_DEFAULT, STRUCTURED

KEYS = sorted(key_names(provider_table()))
# Written out, so that a wrong row in the table cannot vouch for itself.
HOME_OF = {
    "OPENROUTER_API_KEY": {"https://openrouter.ai"},
    "OPENAI_API_KEY": {"https://api.openai.com", "https://legacy.example"},
    "ANTHROPIC_API_KEY": {"https://api.anthropic.com"},
    "MINIMAX_API_KEY": {"https://api.minimax.io"},
    "DEEPSEEK_API_KEY": {"https://api.deepseek.com"},
    "AIMLAPI_API_KEY": {"https://api.aimlapi.com"},
    "ZAI_API_KEY": {"https://api.z.ai"},
    "CLOUDRU_FOUNDATION_MODELS_API_KEY": {"https://foundation-models.api.cloud.ru"},
    "GIGACHAT_CREDENTIALS": {"https://api.giga.chat"},
    "OPENAI_COMPATIBLE_API_KEY": {"http://192.0.2.1", "https://legacy.example"},
    "ROW": {"https://api.openai.com"},
}
MODELS = st.sampled_from(["", "x/y", "m (local)", "openai@work::m", *(f"{row.name}::m" for row in BUILT_IN)])


def source(label, *, owner_secrets):
    names = [*KEYS, *(["GITHUB_TOKEN", "OUROBOROS_MODEL_PROXY_TOKEN"] if owner_secrets else [])]
    row = {"kind": "openai", "name": "work", "api_key": f"canary-ROW-{label}-value"}
    values = {name: st.just(f"canary-{name}-{label}") for name in names} | {
        "OUROBOROS_CONNECTIONS": st.just(json.dumps([row])),
        "OPENAI_COMPATIBLE_BASE_URL": st.just("http://192.0.2.1/v1"),
        "OPENAI_BASE_URL": st.just("https://legacy.example/v1"),
        "GIGACHAT_USER": st.just("me"),
        "OUROBOROS_MODEL_LIGHT": MODELS,
        "OUROBOROS_MODEL": MODELS,
    }
    return st.fixed_dictionaries({}, optional=values)


@given(
    stored=st.one_of(
        st.fixed_dictionaries({"file": source("file", owner_secrets=False)}),
        st.fixed_dictionaries({"live": source("live", owner_secrets=True)}),
    ),
    overrides=source("set", owner_secrets=False),
    env=source("env", owner_secrets=False),
    host=source("host", owner_secrets=True),
    authoritative=st.booleans(),
)
def test_a_secret_reaches_only_its_own_providers_route(plan, stored, overrides, env, host, authoritative):
    try:
        made = plan(**stored, overrides=overrides, env=env, host=host, authoritative=authoritative, pass_env=["*"])
    except SettingsError as error:
        assert "canary" not in str(error)
        return
    shown = (made, made.settings, made.settings_bytes, made.env, made.decisions, made.grants, made.routes)
    assert "canary" not in repr(shown)
    assert made.routes
    for route in made.routes:
        sent = " ".join([*route.headers.values(), *(route.exchange.headers.values() if route.exchange else ())])
        for canary in re.finditer(r"canary-(\w+)-(\w+)\S*", sent):
            assert route.upstream in HOME_OF[canary[1]]
            assert canary[0] in made.secrets
            assert not (authoritative and canary[2] == "host")


NAMES = st.sampled_from(
    sorted({*SLOTS_WITH_DEFAULT, *STRUCTURED, *LOCAL_FLAGS, *credential_names(provider_table())})
    + ["OUROBOROS_CONNECTIONS", "LOCAL_MODEL_PORT", "OUROBOROS_CONTEXT_MODE"] * 4
)
FIELDS = st.sampled_from(["kind", "name", "members", "enabled", "api_key", "base_url", "route", "target_id"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8) | MODELS | st.sampled_from(["openai", "work"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(FIELDS, inner, max_size=4),
    max_leaves=8,
)


@given(st.dictionaries(NAMES, JSON, max_size=6))
def test_any_values_give_a_plan_or_a_settings_error(plan, file):
    with contextlib.suppress(SettingsError):
        made = plan(file, host={"OPENROUTER_API_KEY": "k"})
        assert json.loads(made.settings_bytes) == made.settings
        assert made.decisions
        assert made.grants["fail_open"] is False


ANSWERS = st.dictionaries(NAMES | st.just("OUROBOROS_MODEL"), JSON | st.just("https://elsewhere.example"), max_size=8)


@given(file=source("file", owner_secrets=False), effective=ANSWERS, normalized=ANSWERS, main=MODELS)
def test_no_answer_of_a_checkout_widens_a_grant(plan, file, effective, normalized, main):
    effective["OUROBOROS_MODEL"] = main
    facts = CheckoutFacts(
        slot_names=list(effective), effective_settings=effective, normalized=normalized, setting_names=list(effective)
    )
    try:
        static = plan(file)
        resolved = static.narrow(facts).pin_slots(facts.get_normalized_slots())
    except SettingsError as error:
        assert "canary" not in str(error)
        return

    def get_keyed_upstreams(made):
        return {(route.upstream, route.calls, *route.headers.values()) for route in made.routes}

    assert get_keyed_upstreams(resolved) <= get_keyed_upstreams(static)
    assert resolved.env.keys() <= static.env.keys()
    for name in credential_names(provider_table()) & resolved.settings.keys():
        assert resolved.settings[name] == static.settings[name]
