"""Which models may answer in a run, and whether a cap can price them."""

import pytest

from orchestrator.agent import Budget, Timeouts
from orchestrator.errors import InputError
from orchestrator.ouroboros.agent import OuroborosAgent
from orchestrator.ouroboros.boot.inputs import Inputs
from orchestrator.ouroboros.options import LaunchOptions

MAIN, FALLBACKS = "OUROBOROS_MODEL", "OUROBOROS_MODEL_FALLBACKS"
ON_OPENROUTER = {"OPENROUTER_API_KEY": "sk-or-canary-1", MAIN: "a/main"}


@pytest.fixture
def prepare(reference, options):
    def prepare(settings, **budget):
        inputs = Inputs.of(LaunchOptions(repo=reference, set=settings, quiet=True))
        return OuroborosAgent.prepare(inputs, Timeouts(), Budget(**budget))

    return prepare


def test_fallback_is_the_main_model_unless_the_settings_name_one(prepare):
    pinned, named = prepare(ON_OPENROUTER, max_cost=1), prepare(ON_OPENROUTER | {FALLBACKS: "b/one, b/two"})

    assert (pinned.pinned.plan.effective[FALLBACKS], pinned.models.fallbacks) == ("a/main", ("a/main",))
    assert (pinned.describe()["model"], FALLBACKS in pinned.describe()["settings"]) == ("a/main", False)
    assert (named.pinned.plan.settings, named.models.fallbacks) == (named.template.plan.settings, ("b/one", "b/two"))


def test_cap_needs_the_price_of_each_model_that_can_answer(prepare):
    with pytest.raises(InputError, match="none for cloudru::m"):
        prepare({"CLOUDRU_FOUNDATION_MODELS_API_KEY": "canary-cloud", MAIN: "cloudru::m"}, max_cost=1)
    one_key = {"ANTHROPIC_API_KEY": "sk-ant-canary-1"}
    with pytest.raises(InputError, match="none for anthropic::"):
        prepare(one_key, max_cost=1)

    agent = prepare(one_key, max_cost=1, price={"anthropic::*": "3/15"})

    assert agent.models.main.startswith("anthropic::") and agent.models.fallbacks == (agent.models.main,)
