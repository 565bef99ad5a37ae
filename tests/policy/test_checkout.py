"""A plan is fitted to what the checkout says, and never widened by it."""

import pytest

from orchestrator.errors import SettingsError
from orchestrator.ouroboros.policy import models
from orchestrator.ouroboros.policy.checkout import CheckoutFacts

KEYS = {"OPENROUTER_API_KEY": "sk-or-0123456789abcdef", "ANTHROPIC_API_KEY": "sk-ant-0123456789abcdef"}
MAIN, LIGHT = "OUROBOROS_MODEL", "OUROBOROS_MODEL_LIGHT"
CLAUDE_SLOT = {"CLAUDE_CODE_MODEL": "opus[1m]"}


def make_facts(effective, **fields):
    return CheckoutFacts(slot_names=list(effective), effective_settings=effective, **fields)


def get_providers(plan):
    return {route.provider for route in plan.routes}


def test_default_models_are_unnamed_until_the_checkout_answers(plan):
    static = plan(KEYS)
    assert (models.get_main_model(static), models.disable_fallback(static)) == ("", static)

    resolved = models.disable_fallback(static.narrow(make_facts({MAIN: "new/main", LIGHT: "new/light"})))

    assert models.get_main_model(resolved) == resolved.settings["OUROBOROS_MODEL_FALLBACKS"] == "new/main"
    assert resolved.grants["providers"] == {"openrouter": ["new/light", "new/main"]}


def test_checkout_without_answers_changes_nothing(plan):
    static = plan(KEYS)
    assert static.narrow(CheckoutFacts()) == static


@pytest.mark.parametrize("source", ["file", "host"])
def test_provider_that_no_effective_model_uses_loses_its_route_and_placeholder(plan, source):
    static = plan(**{source: KEYS}, overrides={MAIN: "anthropic::m"})
    resolved = static.narrow(make_facts({MAIN: "anthropic::m"}))
    assert (get_providers(static), get_providers(resolved)) == ({"openrouter", "anthropic"}, {"anthropic"})
    assert resolved.effective.keys() == {MAIN, "ANTHROPIC_API_KEY"}


def test_model_on_an_ungranted_provider_gets_no_route(plan):
    resolved = plan(KEYS).narrow(make_facts({MAIN: "x/y", LIGHT: "anthropic::m"}))
    assert get_providers(resolved) == {"openrouter"}
    assert "not granted" in next(each.reason for each in resolved.decisions if each.name == "anthropic")


def test_main_model_that_the_server_does_not_move_is_refused(plan):
    static = plan({"ANTHROPIC_API_KEY": KEYS["ANTHROPIC_API_KEY"], MAIN: "google/chosen"})
    with pytest.raises(SettingsError, match="OUROBOROS_MODEL is on openrouter, but OPENROUTER_API_KEY is not set"):
        static.narrow(make_facts({MAIN: "google/chosen", LIGHT: "anthropic::m"}))


def test_only_models_are_taken_from_the_normalized_settings():
    normalized = {MAIN: "a/b", "CLOUDRU_FOUNDATION_MODELS_BASE_URL": "https://elsewhere.example", "TOTAL_BUDGET": "9"}
    assert CheckoutFacts(normalized=normalized).get_normalized_slots() == {MAIN: "a/b"}


def test_checkout_can_add_a_refusal(plan):
    settings = KEYS | {"LOCAL_MODEL_HOOK": "https://hook.example/abc"}
    facts = CheckoutFacts(custom_secrets=["LOCAL_MODEL_HOOK"])
    with pytest.raises(SettingsError, match="LOCAL_MODEL_HOOK"):
        plan(settings).narrow(facts)
    assert "LOCAL_MODEL_HOOK" in plan(settings, allow_secret=["LOCAL_MODEL_HOOK"]).narrow(facts).settings


def test_ignored_settings_and_failed_questions_are_named():
    errors = {"models": "ImportError: no yaml", "owner state": "LookupError: the checkout has no seed_owner_state"}
    assert CheckoutFacts(setting_names=[MAIN], errors=errors).list_warnings([MAIN, "OUROBOROS_MODLE"]) == [
        "the checkout could not be asked for its models: ImportError: no yaml",
        "the checkout has no setting OUROBOROS_MODLE",
    ]


@pytest.mark.parametrize("source", ["file", "live"])
def test_claude_slot_keeps_the_key_only_if_the_checkout_reads_it(plan, source):
    static = plan(**{source: KEYS | CLAUDE_SLOT})
    reading, ignoring = make_facts({MAIN: "x/y"}, setting_names=list(CLAUDE_SLOT)), make_facts({MAIN: "x/y"})
    assert get_providers(static.narrow(reading)) == {"openrouter", "anthropic"}
    assert get_providers(static.narrow(ignoring)) == {"openrouter"}
    assert get_providers(plan(**{source: KEYS}).narrow(reading)) == {"openrouter"}


def test_claude_slot_does_not_change_which_provider_does_the_work(plan):
    made = plan(
        {"OPENAI_API_KEY": "sk-0123456789abcdef"} | CLAUDE_SLOT, host={"ANTHROPIC_API_KEY": "sk-ant-0123456789"}
    )
    assert get_providers(made) == {"openai"}
    assert "second key" in next(each.reason for each in made.decisions if each.name == "anthropic")
