"""Compares `build_isolated_settings` with the checkout's own function, on seeded random settings.

The checkout's function runs in a sandbox. Each name on which the two disagree must be explained by one of
`INTENDED_DIFFERENCES`.
"""

import json
import random
from dataclasses import dataclass

import pytest

from orchestrator import IsolatedServer, build_isolated_settings
from orchestrator.ouroboros.policy.providers import BUILT_IN

RUNNER = "devtools/benchmarks/common/server_runner.py"
CASE_COUNT = 400
CONNECTIONS, ROSTER, BACKEND = "OUROBOROS_CONNECTIONS", "OUROBOROS_SUBAGENTS", "OUROBOROS_WEBSEARCH_BACKEND"
LEGACY_PAIR = ("OPENAI_API_KEY", "OPENAI_BASE_URL")
CURRENT_SLOTS = [f"OUROBOROS_MODEL{suffix}" for suffix in ("", "_LIGHT", "_FALLBACKS", "_VISION", "_SAFETY_RECHECK")]
REVIEW_SLOTS = ["OUROBOROS_REVIEW_MODELS", "OUROBOROS_SCOPE_REVIEW_MODELS", "OUROBOROS_MODEL_DEEP_SELF_REVIEW"]
KINDS = [provider.name for provider in BUILT_IN if provider.name != "local"]
MODELS = ["x/y", "m (local)", "openai@work::m", "openrouter@spare::x/y", *(f"{kind}::m" for kind in KINDS)]
KIND_BY_NAME = {name: provider.name for provider in BUILT_IN for name in provider.settings.values()}
OTHER_SETTINGS = {
    "TOTAL_BUDGET": [5, "12.5"],
    "OUROBOROS_PER_TASK_COST_USD": [2],
    "OUROBOROS_EFFORT_TASK": ["high"],
    "OUROBOROS_TASK_REVIEW_MODE": ["off", "auto"],
    "OUROBOROS_REVIEW_MAX_CYCLES": ["unlimited"],
    "OUROBOROS_CONTEXT_MODE": ["low", "max", "", "tiny"],
    "OUROBOROS_CONTEXT_MODE_AUTO_LOW": ["true", "false"],
    "OUROBOROS_MODEL_HEAVY": ["anthropic::m"],
    "OUROBOROS_MODEL_PROXY_TOKEN": ["secret"],
    "OUROBOROS_RUNTIME_MODE": ["pro"],
    "OPENAI_BASE_URL": ["https://llm.corp.example/v1"],
    "LOCAL_MODEL_PORT": [8000],
    "USE_LOCAL_MAIN": [True],
    "GITHUB_TOKEN": ["secret"],
    "SLACK_WEBHOOK_URL": ["https://hooks.example/secret"],
    "MCP_SERVERS": [[{"url": "https://mcp.example"}]],
    BACKEND: ["auto", "ddgs", "openai", "anthropic"],
}
CHECKOUT_PROGRAM = """
import json
from devtools.benchmarks.common.server_runner import build_isolated_settings
from ouroboros.config import SETTINGS_DEFAULTS
results = [build_isolated_settings(live, **overrides) for live, overrides in json.load(open("/data/cases.json"))]
print(json.dumps([list(SETTINGS_DEFAULTS), results]))
"""


def make_case(seed):
    """Return random live settings and overrides."""
    generator = random.Random(seed)
    live = {name: f"value-of-{name}" for name in KIND_BY_NAME if generator.random() < 0.7}
    live |= {name: generator.choice(values) for name, values in OTHER_SETTINGS.items() if generator.random() < 0.4}
    live |= {name: generator.choice(MODELS) for name in CURRENT_SLOTS if generator.random() < 0.5}
    live |= {name: generator.choice(MODELS) for name in REVIEW_SLOTS if generator.random() < 0.1}
    if generator.random() < 0.5:
        rows = [
            {"kind": "openai", "name": "work", "api_key": "work", "enabled": generator.random() < 0.7},
            {"kind": "openrouter", "name": "spare", "api_key": "spare"},
            {"kind": generator.choice(["openrouter", "anthropic"]), "name": "default", "enabled": False},
        ]
        rows = [row for row in rows if generator.random() < 0.7]
        live[CONNECTIONS] = json.dumps(rows) if generator.random() < 0.5 else rows
    if generator.random() < 0.2:
        route = {"kind": "api_model", "target_id": generator.choice(MODELS)}
        row = {"subagent_id": "a", "recommended_use": "Anything.", "route": route}
        live[ROSTER] = json.dumps({"enabled": True, "items": [row]})
    overrides = {"OUROBOROS_MODEL": generator.choice(MODELS), "OUROBOROS_CONTEXT_MODE": "low", "TOTAL_BUDGET": 25}
    return live, {name: value for name, value in overrides.items() if generator.random() < 0.3}


@dataclass
class Difference:
    """One name on which the two functions disagree."""

    name: str
    given: dict
    ours: dict
    theirs: dict
    known_names: list

    @property
    def is_only_ours(self):
        return self.name not in self.theirs

    @property
    def is_only_theirs(self):
        return self.name not in self.ours

    def is_named_by(self, *slots):
        """Whether one of `slots` has a model on the provider or the connection that this setting belongs to."""
        models = " ".join(str(self.given.get(slot)) for slot in slots)
        if self.name == CONNECTIONS:
            return "@" in models
        kinds = ["openai", "openai-compatible"] if self.name in LEGACY_PAIR else [KIND_BY_NAME.get(self.name)]
        return any(f"{kind}::" in models for kind in kinds) or (kinds == ["openrouter"] and "x/y" in models)

    def is_unknown(self, name):
        return name not in self.known_names


INTENDED_DIFFERENCES = {
    "A secret is not copied, even under an allowed prefix.": lambda diff: (
        diff.is_only_theirs and diff.name == "OUROBOROS_MODEL_PROXY_TOKEN"
    ),
    "A key is not granted for automatic web search, or for the Claude SDK's default model, which no slot names.": (
        lambda diff: (
            diff.is_only_theirs
            and KIND_BY_NAME.get(diff.name) in ("openai", "anthropic", "openrouter")
            and f"{KIND_BY_NAME[diff.name]}::" not in " ".join(str(diff.given.get(slot)) for slot in CURRENT_SLOTS)
            and diff.given.get(BACKEND) != KIND_BY_NAME[diff.name]
        )
    ),
    "As in later versions, the retired heavy slot is not copied.": lambda diff: (
        diff.is_only_theirs and diff.name == "OUROBOROS_MODEL_HEAVY"
    ),
    "A provider that only the roster names is granted, or its rows could not run.": lambda diff: (
        not diff.is_only_theirs and diff.is_named_by(ROSTER)
    ),
    "Review slots that a later server has retired are copied and granted, since one table serves every version.": (
        lambda diff: (
            any(map(diff.is_unknown, REVIEW_SLOTS))
            and not diff.is_only_theirs
            and (diff.name in REVIEW_SLOTS or diff.is_named_by(*REVIEW_SLOTS))
        )
    ),
    "For the same reason, a slot that has a default in any version grants OpenRouter.": lambda diff: (
        diff.is_only_ours and diff.name == "OPENROUTER_API_KEY" and any(map(diff.is_unknown, REVIEW_SLOTS))
    ),
    "AI/ML API is granted like any provider, since the gateway can meter it.": lambda diff: (
        diff.is_only_ours and diff.name == "AIMLAPI_API_KEY" and diff.is_named_by(*CURRENT_SLOTS)
    ),
    "Upstream's marker for a withheld OPENAI_BASE_URL is read only by upstream's runner.": lambda diff: (
        diff.is_only_theirs and diff.name == "OUROBOROS_BENCH_LEGACY_ADDRESS_WITHHELD"
    ),
    "Settings of later servers are copied, and granted what they name; an earlier server ignores them.": lambda diff: (
        diff.is_only_ours
        and (
            diff.is_unknown(diff.name)
            or diff.name == BACKEND
            or (diff.is_unknown(CONNECTIONS) and diff.given.get(BACKEND) == KIND_BY_NAME.get(diff.name, ""))
            or diff.is_named_by(*filter(diff.is_unknown, CURRENT_SLOTS))
        )
    ),
    "As in later versions, a provider that is switched off gets no key.": lambda diff: (
        diff.is_only_theirs
        and diff.is_unknown(CONNECTIONS)
        and f'"{KIND_BY_NAME.get(diff.name)}", "name": "default"'
        in json.dumps(diff.given.get(CONNECTIONS)).replace("\\", "")
    ),
    "As in later versions, OPENAI_API_KEY goes only where OPENAI_BASE_URL says that it belongs.": lambda diff: (
        diff.is_only_theirs
        and diff.is_unknown(CONNECTIONS)
        and diff.name in LEGACY_PAIR
        and ("OPENAI_BASE_URL" in diff.given or "openai::" not in json.dumps(diff.given))
    ),
}


def test_isolated_settings_differ_from_the_checkouts_only_as_intended(clone, settings_file, options):
    if not (clone / RUNNER).exists():
        pytest.skip("the reference server has no build_isolated_settings of its own; give --checkout")
    cases = [make_case(seed) for seed in range(CASE_COUNT)]
    with IsolatedServer(clone, None, settings_file, options=options) as server:
        server.handle.data.write("cases.json", json.dumps(cases).encode())
        completed = server.exec(["python", "-c", CHECKOUT_PROGRAM], cwd="/repo")
    assert completed.exit_code == 0, completed.stderr
    known_names, results = json.loads(completed.stdout)

    unexplained = []
    for seed, ((live, overrides), theirs) in enumerate(zip(cases, results, strict=True)):
        ours = build_isolated_settings(live, **overrides)
        for name in sorted(name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name)):
            difference = Difference(name, live | overrides, ours, theirs, known_names)
            if not any(explains(difference) for explains in INTENDED_DIFFERENCES.values()):
                unexplained.append((seed, name, ours.get(name), theirs.get(name)))

    assert unexplained == []
