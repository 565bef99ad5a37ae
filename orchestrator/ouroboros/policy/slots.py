"""Which models the settings declare, and on which providers. A slot is a setting that chooses a model."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from orchestrator.ouroboros.policy.providers import LOCAL, OPENROUTER
from orchestrator.ouroboros.policy.values import MAX_DEPTH, is_off, is_on, text, unpacked

MAIN = "OUROBOROS_MODEL"
# Stands for a default model until the checkout has named it. Like any name with no prefix, it is on OpenRouter.
SERVER_DEFAULT = "(default)"
# The slots that have a default in some version of the server. They bound what can be granted.
SLOTS_WITH_DEFAULT = (
    MAIN,
    "OUROBOROS_MODEL_LIGHT",
    "OUROBOROS_MODEL_FALLBACKS",
    "OUROBOROS_MODEL_DEEP_SELF_REVIEW",
    "OUROBOROS_WEBSEARCH_MODEL",
    "OUROBOROS_REVIEW_MODELS",
    "OUROBOROS_SCOPE_REVIEW_MODELS",
    "OUROBOROS_SCOPE_REVIEW_MODEL",
)
OPTIONAL_SLOTS = (
    "OUROBOROS_MODEL_VISION",
    "OUROBOROS_MODEL_CONSCIOUSNESS",
    "OUROBOROS_MODEL_SAFETY",
    "OUROBOROS_MODEL_SAFETY_RECHECK",
    "OUROBOROS_MODEL_FALLBACK",
)
# JSON values whose rows each have a route to a model.
STRUCTURED = ("OUROBOROS_REVIEWER_SLOTS", "OUROBOROS_SUBAGENTS")
# Not copied from a live file, but v6.102.0 still calls these models if a run names them.
RETIRED = ("OUROBOROS_MODEL_HEAVY", "OUROBOROS_VISION_MODEL")
# Models of the Claude Agent SDK, which calls Anthropic whatever they are named. Later servers do not read them.
CLAUDE_SLOTS = ("CLAUDE_CODE_MODEL", "CLAUDE_AGENT_SDK_MODEL")
LOCAL_FLAGS = tuple(f"USE_LOCAL_{lane}" for lane in ("MAIN", "HEAVY", "CODE", "LIGHT", "CONSCIOUSNESS", "FALLBACK"))
SEARCH_BACKEND = "OUROBOROS_WEBSEARCH_BACKEND"

_PREFIX = re.compile(r"([\w-]+)(?:@([^:/]*))?::")
_SLOT_NAME = re.compile(r"OUROBOROS_(\w+_)?MODELS?(_\w+)?")


class Target(NamedTuple):
    """A provider, and one of its named connections or "" for the one in its own settings."""

    kind: str
    connection: str = ""

    def __str__(self) -> str:
        return f"{self.kind}@{self.connection}" if self.connection else self.kind


def parse_target(model: str) -> Target:
    if model.endswith(" (local)"):
        return Target(LOCAL)
    prefix = _PREFIX.match(model)
    if not prefix:
        return Target(OPENROUTER)
    return Target(prefix[1], "" if prefix[2] in (None, "default") else prefix[2])


def is_slot_name(name: str) -> bool:
    return bool(_SLOT_NAME.fullmatch(name))


def read_slots(settings: Mapping[str, Any], names: Iterable[str]) -> dict[str, str]:
    """Return the models, as a comma list, of each slot that `settings` fill.

    Besides `names` and the structured slots, a setting counts if it is named like a slot and its value starts with a
    provider's prefix. That covers a slot which a later server adds.
    """
    candidates = (name for name in settings if is_slot_name(name) and name not in (*RETIRED, "OUROBOROS_MODEL_CODE"))
    by_form = (name for name in candidates if _PREFIX.match(text(settings[name])))
    slots = {name: text(settings.get(name)) for name in (*names, *by_form)}
    slots |= {name: ",".join(_find_routed_models(unpacked(settings.get(name)))) for name in STRUCTURED}
    return {name: models for name, models in slots.items() if models}


def get_declared_slots(settings: Mapping[str, Any], extra_names: Iterable[str] = ()) -> dict[str, str]:
    """Return `read_slots` for any version of the server, with `SERVER_DEFAULT` in the slots that are left to it."""
    defaults = dict.fromkeys(SLOTS_WITH_DEFAULT, SERVER_DEFAULT)
    return defaults | read_slots(settings, (*SLOTS_WITH_DEFAULT, *OPTIONAL_SLOTS, *extra_names))


def split_models(slot: str) -> list[str]:
    return [model for part in slot.split(",") if (model := part.strip())]


def remove_rows(slot_value: Any, is_removed: Callable[[str], bool]) -> Any:
    """Return a structured slot's value, as JSON text if it was, without the rows whose model `is_removed`."""

    def has_removed_model(row: object) -> bool:
        return isinstance(row, dict) and any(map(is_removed, _find_routed_models(row.get("route"))))

    def filter_rows(node: Any) -> Any:
        if isinstance(node, dict):
            return {name: filter_rows(child) for name, child in node.items() if not has_removed_model(child)}
        return [row for row in node if not has_removed_model(row)] if isinstance(node, list) else node

    remaining = filter_rows(unpacked(slot_value))
    return json.dumps(remaining) if isinstance(slot_value, str) else remaining


def _find_routed_models(node: object, depth: int = 0) -> Iterator[str]:
    if depth > MAX_DEPTH:
        return
    children: Iterable[object] = node if isinstance(node, list) else ()
    if isinstance(node, dict) and is_off(node.get("enabled")):
        # A roster that is off for delegation still supplies the reviewers.
        rows = node["items"] if isinstance(node.get("items"), list) else ()
        children = [row for row in rows if isinstance(row, dict) and is_on(row.get("review_eligible"))]
    elif isinstance(node, dict):
        # The target of an agent session is a harness, not a model.
        if node.get("kind") != "agent_session" and (model := text(node.get("target_id"))):
            yield model
        children = node.values()
    for child in children:
        yield from _find_routed_models(child, depth + 1)
