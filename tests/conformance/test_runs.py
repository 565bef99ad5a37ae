"""`orchestrator run` with one exported key and no settings file."""

import pytest

from orchestrator import RunOptions, Task, run
from orchestrator.batch.records import Outcome
from orchestrator.batch.report.model_label import is_same_model
from orchestrator.batch.report.summary import read_run
from orchestrator.demo import ScriptedModel, fail, say, script, shell, write

CHECK = "grep -qx 42 answer.txt"


@pytest.fixture
def score(clone, options, monkeypatch, tmp_path):
    def score_task(variable, host, steps, settings=None, **model_arguments):
        monkeypatch.setenv(variable, ScriptedModel.key)
        with ScriptedModel(tls_hosts=[host], **model_arguments) as model:
            network = {"connect_to": model.connect_to, "ca_file": model.ca_file}
            run_options = RunOptions(repo=clone, out=tmp_path / "run", retries=0, set=settings or {}, **network)
            run([Task("one", script(*steps), check=CHECK)], run_options)
        return read_run(tmp_path / "run"), model.calls

    return score_task


@pytest.mark.parametrize(
    ("variable", "host"),
    [
        ("ANTHROPIC_API_KEY", "api.anthropic.com"),
        ("OPENAI_API_KEY", "api.openai.com"),
        ("OPENROUTER_API_KEY", "openrouter.ai"),
    ],
)
def test_run_names_the_model_that_answered(score, variable, host):
    result, calls = score(variable, host, [shell("echo 42 >answer.txt"), say("Done.")])

    (called_model,) = {call.model for call in calls if call.kind == "task"}
    assert [attempt.outcome for attempt in result.attempts] == [Outcome.PASSED]
    assert result.model == result.manifest.model
    assert is_same_model(result.model, called_model)


def test_no_other_model_answers_for_a_main_model_that_is_gone(score):
    result, calls = score("OPENROUTER_API_KEY", "openrouter.ai", [fail(404, "not_found", "No such model.")])

    assert [attempt.outcome for attempt in result.attempts] == [Outcome.ERROR]
    assert {call.model for call in calls if call.kind == "task"} == {result.manifest.model}


def test_work_is_checked_when_the_task_reaches_its_cost_cap(score):
    # v6.102.0 reserves a few dollars for the final answer, and with a lower cap calls no tool at all.
    steps = [write("answer.txt", "42\n"), *({**write(f"{index}.txt", "x"), "cost": 6} for index in range(5))]
    result, _ = score("OPENROUTER_API_KEY", "openrouter.ai", steps, {"OUROBOROS_PER_TASK_COST_USD": 10})

    (attempt,) = result.attempts
    assert (attempt.outcome, attempt.timed_out) == (Outcome.PASSED, False)
    assert attempt.cost_usd < 24
