"""The headline is over every selected task, and says what it was measured with."""

import csv
import json
import random
from math import comb
from pathlib import Path
from statistics import fmean
from xml.etree import ElementTree

import pytest

from orchestrator.batch.report import words, write_reports
from orchestrator.batch.tasks import Task
from orchestrator.batch.tasks.definitions import keep_definitions
from orchestrator.cli.commands.report import conclude
from tests.batch.report.runs import attempt, write_run


@pytest.mark.parametrize("seed", range(25))
def test_the_range_holds_the_true_figures_and_closes_on_them(tmp_path, seed):
    chance, repeat = random.Random(seed), seed % 3 + 1
    tasks = [Task(str(n), "d", check="true" if n % 4 else "", tags=("all",)) for n in range(chance.randint(2, 9))]
    truth = {task.id: [chance.random() < 0.5 for _ in range(repeat)] for task in tasks if task.check}

    def summarize(name, lost):
        attempts = []
        for task, turn in ((task, turn) for task in tasks for turn in range(repeat)):
            outcome = ("passed" if truth[task.id][turn] else "failed") if task.check else "completed"
            if outcome := chance.choice(["error", "cancelled", None]) if chance.random() < lost else outcome:
                attempts.append(attempt(task.id, outcome, repeat=turn, checked=bool(task.check), tags=task.tags))
        folder = write_run(tmp_path / name, attempts, repeat=repeat, tasks={task.id: "digest" for task in tasks})
        keep_definitions(folder, tasks)
        return write_reports(folder).summary

    part, whole = summarize("part", 0.4), summarize("whole", 0)
    rate = fmean(map(fmean, truth.values()))
    assert whole.pass_rate.value == whole.pass_rate.at_most == pytest.approx(rate)
    assert part.pass_rate.value <= whole.pass_rate.value <= part.pass_rate.at_most
    assert part.pass_rate.value == pytest.approx(part.passed / (len(truth) * repeat))
    assert part.pass_rate.at_most - part.pass_rate.value == pytest.approx(part.unscored / (len(truth) * repeat))
    assert part.by_tag["all"].value == pytest.approx(part.pass_rate.value)
    assert list(part.pass_at) == list(whole.pass_at) == list(range(1, repeat + 1)) * (repeat > 1)
    for k, true in whole.pass_at.items():
        assert true == pytest.approx(fmean(1 - comb(t.count(False), k) / comb(repeat, k) for t in truth.values()))
        assert part.pass_at[k] <= true <= part.pass_at_most[k]


def test_a_generation_that_lost_held_out_tasks_shows_a_range(tmp_path):
    exams = [attempt("x", held_out=True, generation=0), attempt("y", "error", held_out=True, generation=0)]
    folder = write_run(tmp_path / "run", exams, held_out=dict.fromkeys("wxyz", "digest"))
    assert words.facts(write_reports(folder).summary)["Held out"] == "g0 25% to 100%"


def test_every_report_names_the_model_and_what_answered(tmp_path, capsys):
    use = {"calls": 2, "prompt_tokens": 1000, "completion_tokens": 5, "cost_usd": 0.25}
    attempts = [
        attempt("a", "error", rules=2, models={"big": use, "light": use | {"calls": 1, "cost_usd": None}}),
        attempt("a", rules=2, timed_out=True, models={"big": use}),
        attempt("b", "failed"),
    ]
    conclude(folder := write_run(tmp_path / "run", attempts, model="big"))

    for text in capsys.readouterr().out, (folder / "summary.md").read_text().replace("` ", "").replace(" `", ""):
        assert "50% (1 of 2; 95% interval 9.5% to 90.5%) with big\n" in text
        assert "big: 4 calls, 2,000 tokens in, 10 out, $0.50" in text
        assert "light: 1 call, 1,000 tokens in, 5 out, cost unknown" in text
        assert "1 attempt, stopped at the deadline" in text
        assert "two sets of rules were used: 1 score by those of 0.1.0, 1 score by version 2" in text
    assert ElementTree.parse(folder / "junit.xml").find(".//property[@name='model']").get("value") == "big"
    first, _ = csv.DictReader((folder / "results.csv").read_text("utf-8-sig").splitlines())
    assert (first["model"], json.loads(first["models"]), first["timed_out"]) == ("big", {"big": use}, "True")


def test_a_run_of_0_1_0_has_its_model_in_its_settings_and_other_rules(tmp_path):
    settings = {"AGENT_MODEL_LIGHT": "light", "AGENT_MODEL": "big", "AGENT_REVIEW_MODEL": "other"}
    old = write_run(tmp_path / "old", [attempt("a")], settings=settings)
    new = write_run(tmp_path / "new", [attempt("a", rules=2)], settings=settings, model="big")
    comparison = write_reports(new, before=old).comparison
    assert (comparison.before.model, comparison.differences) == ("big", {"rules": ("1", "2")})
    assert "Rules" not in words.facts(comparison.before)


@pytest.mark.parametrize("scoring", [{"expected": "0"}, {"folder": Path("harbor-task")}])
def test_a_task_that_is_scored_with_no_check_counts_before_it_has_run(tmp_path, scoring):
    folder = write_run(tmp_path / "run", [attempt("a")], tasks={"b": "digest"})
    keep_definitions(folder, [Task("b", "d", **scoring)])
    assert words.rate(write_reports(folder).summary.pass_rate) == "50% to 100%"
