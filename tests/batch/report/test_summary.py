from datetime import timedelta

import pytest

from orchestrator.batch.records import SPENDING, Spending
from orchestrator.batch.report import words, write_reports
from tests.batch.report.runs import START, attempt, write_run


@pytest.fixture
def summarize(tmp_path):
    return lambda *attempts, **manifest: write_reports(write_run(tmp_path / "run", attempts, **manifest)).summary


def test_every_task_with_a_check_is_in_the_pass_rate(summarize):
    summary = summarize(
        attempt("retried", "error", reason="engine down\ndetails"),
        attempt("retried"),
        attempt("b", "failed"),
        attempt("b"),
        attempt("c", "timeout"),
        attempt("unchecked", "completed"),
        attempt("unchecked and late", "timeout", checked=False),
        attempt("f", "error", reason="engine down"),
        attempt("g", "cancelled"),
        attempt("held", held_out=True, generation=0),
        tasks={"waiting": "digest"},
    )
    assert (summary.passed, summary.rated, summary.not_run) == (1, 3, 1)
    assert (summary.unscored, summary.pass_rate.value, summary.pass_rate.at_most) == (3, 1 / 6, 4 / 6)
    assert words.facts(summary)["Pass rate"].startswith("16.7% to 66.7% (1 of 6, 3 without a score; ")
    assert summary.errors == {"engine down": 2}
    assert (
        words.facts(summary)["Outcomes"]
        == "1 passed, 1 failed, 1 completed, 2 timeout, 1 error, 1 cancelled, 1 not run"
    )


def test_a_run_without_results_could_have_any_pass_rate(summarize):
    summary = summarize(tasks={"a": "digest"}, repeat=2)
    assert (words.rate(summary.pass_rate), summary.not_run) == ("0% to 100%", 2)


def test_pass_at_k(summarize):
    summary = summarize(attempt("a"), attempt("a", "failed", repeat=1), repeat=2)
    assert summary.pass_at == {1: 0.5, 2: 1}


@pytest.mark.parametrize(
    ("costs", "final", "expected"),
    [
        ([None, None], True, "unknown"),
        ([0, None], True, "unknown"),
        ([1.5, None], True, "at least $1.50"),
        ([1, 2], False, "at least $3.00"),
        ([0, 0], True, "$0.00"),
        ([0.002, 0], True, "$0.0020"),
    ],
)
def test_unknown_cost_is_never_zero(summarize, costs, final, expected):
    summary = summarize(attempt("a", "error", cost_usd=costs[0]), attempt("a", cost_usd=costs[1], cost_final=final))
    assert words.facts(summary)["Cost"] == expected


def test_elapsed_time_counts_overlap_once_and_pauses_not_at_all(summarize):
    attempts = [attempt(str(at), started_at=START + timedelta(seconds=at)) for at in (0, 5, 3600)]
    assert summarize(*attempts).time.elapsed == 25


@pytest.mark.parametrize(("held_out", "expected"), [(False, [(0, 1), (2, 0)]), (True, [(0, 0), (1, 0.5)])])
def test_generations_use_held_out_attempts_when_there_are_any(summarize, held_out, expected):
    extra = [
        attempt("h", outcome, held_out=True, generation=generation, lane=lane)
        for outcome, generation, lane in [("failed", 0, 0), ("passed", 1, 0), ("failed", 1, 1)] * held_out
    ]
    summary = summarize(attempt("a", generation=0), attempt("b", "failed", generation=2), *extra)
    assert [(point.generation, point.pass_rate.value) for point in summary.generations] == expected


def test_a_comparison_pairs_only_the_same_scored_tasks(tmp_path):
    old = [attempt("up", "failed"), attempt("down"), attempt("same"), attempt("edited"), attempt("lost")]
    new = [attempt("up"), attempt("down", "timeout"), attempt("same"), attempt("edited", "failed")]
    before = write_run(tmp_path / "a", old, settings={"MODEL": "small", "KEPT": 1})
    after = write_run(
        tmp_path / "b",
        [*new, attempt("lost", "error"), attempt("new")],
        settings={"MODEL": "large", "KEPT": 1},
        tasks={"edited": "other"},
    )
    comparison = write_reports(after, before=before).comparison
    assert list(words.changes(comparison).values()) == [["down"], ["up"], ["edited"], ["lost"], ["new"]]
    assert (comparison.change.value, comparison.change.tasks) == (0, 3)
    assert comparison.differences == {"settings.MODEL": ("small", "large")}


@pytest.mark.parametrize(("gains", "expected"), [(0, "no change"), (3, "within the noise"), (10, "better")])
def test_a_small_gain_is_not_called_better(tmp_path, gains, expected):
    before = write_run(tmp_path / "a", [attempt(str(n), "failed") for n in range(20)])
    after = write_run(tmp_path / "b", [attempt(str(n), "passed" if n < gains else "failed") for n in range(20)])
    assert expected in words.verdict(write_reports(after, before=before).comparison)


def test_rounding_hides_no_failure():
    assert [words.percent(share) for share in (0, 0.00001, 0.5, 0.99999, 1)] == ["0%", "0.1%", "50%", "99.9%", "100%"]


def test_cost_includes_spending_outside_attempts(tmp_path):
    folder = write_run(tmp_path / "run", [attempt("a", cost_usd=1)])
    (folder / SPENDING).write_text(Spending(usd=3).model_dump_json())
    assert write_reports(folder).summary.cost.usd == 3


def test_the_newest_score_stands_and_the_reports_say_how_it_came_about(tmp_path):
    a, b, waiting = attempt("a", "failed", reward=0.5), attempt("b"), attempt("waiting")
    redone = attempt("b", "failed", revision="redone", replaces=b[0].attempt, seconds=30)
    rescored = [
        attempt(old.id, revision="rescored", replaces=old.attempt, work_of=old.attempt, seconds=1)
        for old, _ in (a, redone)
    ]
    withdrawn = {old.attempt: "redone" if old is b[0] else "rescored" for old, _ in (a, b, redone, waiting)}
    folder = write_run(tmp_path / "run", [a, b, waiting, redone, *rescored], withdrawn=withdrawn)
    reports = write_reports(folder, before=write_run(tmp_path / "earlier", [attempt("a")]), min_pass_rate=0)

    summary, facts = reports.summary, words.facts(reports.summary)
    assert (summary.passed, summary.unscored, summary.gate.passed, summary.time.longest) == (2, 1, False, 30)
    assert (facts["Rescored"], facts["Redone"]) == ("2 scores; 1 from failed to passed", "1 score; no outcome changed")
    assert reports.comparison.differences == {}
    for text in reports.markdown.read_text(), reports.page.read_text():
        assert "rescored, from failed (reward 0.5) to passed" in text
        assert "rescored and redone, still passed" in text
    assert reports.junit.read_text().count('name="revision" value="rescored"') == 2
