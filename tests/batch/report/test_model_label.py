"""A report names the model that answered."""

from datetime import UTC, datetime

import pytest

from orchestrator.batch.records import Attempt, Manifest, Outcome
from orchestrator.batch.report.model_label import get_model_label
from orchestrator.network.calls import ModelCall, ModelUse, usage_of

NOW = datetime(2027, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("configured", "prompt_tokens", "expected"),
    [
        ("anthropic::claude-x-4.6", {"claude-x-4-6-20260101": 900, "light": 10}, "anthropic::claude-x-4.6"),
        ("openai-compatible::qwen3", {"qwen3:latest": 900}, "openai-compatible::qwen3"),
        ("a/old-default", {"b/new-default": 900, "light": 10}, "b/new-default"),
        ("a/main", {"a/main": 10, "light": 900}, "a/main"),
        ("openai::gpt-5", {"gpt-5-mini": 900}, "gpt-5-mini"),
        ("", {"b/new-default": 900}, "b/new-default"),
        ("a/main", {}, "a/main"),
    ],
)
def test_label_of_an_attempt_without_agent_model(configured, prompt_tokens, expected):
    models = {name: ModelUse(calls=1, prompt_tokens=count) for name, count in prompt_tokens.items()}
    attempt = Attempt(attempt="a", id="one", outcome=Outcome.PASSED, started_at=NOW, models=models)
    assert get_model_label(Manifest(created_at=NOW, model=configured), [attempt]) == expected


@pytest.mark.parametrize(("configured", "expected"), [("openai::main", "openai::main"), ("openai::light", "main")])
def test_label_is_the_model_of_the_agents_conversation_although_others_read_more(configured, expected):
    rounds = [
        ("light", "title", False),
        ("main", "task", True),
        *[("light", "safety", False)] * 3,
        *[("reviewer", "review", True)] * 3,
    ]
    calls = [
        ModelCall(call=1, started_at=NOW, status=200, answered_by=model, thread=thread, has_tools=has_tools)
        for model, thread, has_tools in rounds
    ]
    attempt = Attempt(attempt="a", id="one", outcome=Outcome.PASSED, started_at=NOW, **usage_of(calls))
    assert get_model_label(Manifest(created_at=NOW, model=configured), [attempt]) == expected
