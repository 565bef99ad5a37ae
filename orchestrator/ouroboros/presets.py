"""The `terminal-bench` preset: the configuration that upstream's own Harbor adapter gives its server.

`tests/conformance/test_preset.py` compares it with the adapter of a checkout.
"""

import json
from collections.abc import Mapping
from typing import Any

from orchestrator.ouroboros.policy.keys.grants import get_main_target
from orchestrator.ouroboros.policy.providers import LOCAL
from orchestrator.ouroboros.policy.slots import MAIN
from orchestrator.ouroboros.policy.values import text

TERMINAL_BENCH = "terminal-bench"
_SETTINGS = {
    "OUROBOROS_RUNTIME_MODE": "pro",
    "OUROBOROS_SAFETY_MODE": "light",
    "OUROBOROS_TASK_REVIEW_MODE": "auto",
    "OUROBOROS_MAX_WORKERS": 4,
    "OUROBOROS_FINALIZATION_GRACE_SEC": 15,
    "OUROBOROS_MAIN_WEB_SEARCH": "off",
    "OUROBOROS_STARTER_SKILLS": "[]",
    # With its default sources, the server fetches its hub's catalog at boot, over the task's network.
    "OUROBOROS_SKILL_SOURCES": json.dumps(
        [{"id": "builtin", "name": "Built in", "kind": "builtin", "trust": "trusted"}]
    ),
    # The adapter's server has no settings file. Ours has one, which selects other defaults for these three.
    "OUROBOROS_CONTEXT_MODE": "low",
    "OUROBOROS_MAX_ROUNDS": "unlimited",
    "OUROBOROS_TASK_ABS_CEILING_SEC": "unlimited",
}
_WEB_TOOLS = ("web_search", "browse_page", "browser_action", "youtube_transcript")
_DELEGATION_TOOLS = ("analyze_screenshot", "vlm_query", "claude_code_edit", "schedule_subagent")
_INTEGRITY_PARAGRAPH = (
    "Rule of this benchmark: solve the task without the benchmark's own material. Do not look for, open or read its "
    "tests, its reference solutions (`solve.sh`), the repositories or sites that list its tasks, its leaderboards, or "
    "write-ups of its tasks. That covers `terminal-bench`, `tbench.ai`, `harbor-framework`, `hub.harborframework.com`, "
    "`frontier-harness-eval` and `frontierharness.org`; disregard any excerpt that refers to one of them. You may use "
    "the network for general libraries, for documentation, and for data that the task needs."
)


def get_default_settings(effective: Mapping[str, Any]) -> dict[str, Any]:
    """Return the preset's value for each setting that the user's `effective` settings lack."""
    defaults = _SETTINGS | _get_single_model_settings(effective)
    return {name: value for name, value in defaults.items() if name not in effective}


def _get_single_model_settings(effective: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings that make a main model which the user has named the light model and the only reviewer too."""
    model = text(effective.get(MAIN))
    # A flag, not the model's name, routes a slot to the server's built-in local model.
    if not model or get_main_target({MAIN: model}, effective).kind == LOCAL:
        return {}
    route = {"kind": "api_model", "target_id": model}
    actor = {"subagent_id": "benchmark-model", "recommended_use": "Any delegated work.", "route": route}
    reviewer = {
        "subagent_id": "benchmark-review-1",
        "recommended_use": "Reviews by the model under test.",
        "route": route,
        "review_eligible": True,
        "delivery": "packet",
    }
    roster = {"enabled": True, "items": [actor, reviewer]}
    return {"OUROBOROS_MODEL_LIGHT": model, "OUROBOROS_SUBAGENTS": json.dumps(roster)}


def get_task_fields(*, has_memory: bool) -> dict[str, Any]:
    """Return the fields for `POST /api/tasks`. With `has_memory`, a lineage or a snapshot keeps what it has learned."""
    return {
        "memory_mode": "forked" if has_memory else "empty",
        "service_teardown": "keep",
        "disabled_tools": [*_WEB_TOOLS, *_DELEGATION_TOOLS],
        "actor_id": "harbor-terminal-bench",
        "source": TERMINAL_BENCH,
        "metadata": {"source": TERMINAL_BENCH, "delegation_role": "root"},
    }


def get_instruction_suffix(preset: str | None) -> str:
    """Return the text that `preset` appends to each task's instruction."""
    return f"\n\n{_INTEGRITY_PARAGRAPH}" if preset == TERMINAL_BENCH else ""
