"""Which models may answer in a benchmark. A model that only the checkout could name is left out until it has."""

from collections.abc import Mapping
from typing import Any

from orchestrator.errors import InputError
from orchestrator.network.gateway.record.prices import price_for
from orchestrator.ouroboros.policy.plan import Plan
from orchestrator.ouroboros.policy.providers import LOCAL
from orchestrator.ouroboros.policy.slots import MAIN, SERVER_DEFAULT, parse_target, split_models
from orchestrator.ouroboros.policy.values import is_on, text
from orchestrator.text import one_line

_FALLBACKS = "OUROBOROS_MODEL_FALLBACKS"
_LEGACY_FALLBACK = "OUROBOROS_MODEL_FALLBACK"
_LOCAL_FALLBACK = "USE_LOCAL_FALLBACK"
# What the server asks a local model server for, whatever its settings say.
_LOCAL_MODEL = "local-model"


def has_named_fallback(plan: Plan) -> bool:
    return bool(get_fallback_models(plan))


def get_main_model(plan: Plan) -> str:
    """Return the model of the main slot, or "" if it is a default that the checkout has not named."""
    return "" if plan.slots[MAIN] == SERVER_DEFAULT else plan.slots[MAIN]


def disable_fallback(plan: Plan) -> Plan:
    """Make the main model its own fallback, since an empty slot may mean the server's default."""
    main_model = get_main_model(plan)
    return plan.pin_slots({_FALLBACKS: main_model}) if main_model else plan


def get_fallback_models(plan: Plan) -> tuple[str, ...]:
    """Return the fallbacks that the settings name, and not the server's default one."""
    effective = plan.effective
    if is_on(effective.get(_LOCAL_FALLBACK)):
        return (_LOCAL_MODEL,)
    return tuple(split_models(text(effective.get(_FALLBACKS)) or text(effective.get(_LEGACY_FALLBACK))))


def get_callable_models(plan: Plan) -> tuple[str, ...]:
    """Return the names under which the server may call any of its slots."""
    return *_get_slot_models(plan), _LOCAL_MODEL


def require_prices(plan: Plan, prices: Mapping[str, Any]) -> None:
    """Refuse a spending cap that would not see what a declared model costs."""
    providers_to_price = {route.provider for route in plan.routes if not route.states_cost} - {LOCAL}
    unpriced = [
        model
        for model in _get_slot_models(plan)
        if (provider := parse_target(model).kind) in providers_to_price
        and price_for(provider, model.rpartition("::")[2], prices) is None
    ]
    if unpriced:
        raise InputError(
            f"a spending cap needs prices, and there is none for {one_line(', '.join(unpriced))}",
            hint=f"--price '{one_line(unpriced[0])}=INPUT/OUTPUT', in dollars for a million tokens",
        )


def _get_slot_models(plan: Plan) -> list[str]:
    models = (model for slot in plan.slots.values() for model in split_models(slot))
    return [model for model in dict.fromkeys(models) if model != SERVER_DEFAULT]
