"""The exit status of `report` and `run` with a gate."""

import json

import pytest
from click.testing import CliRunner

from orchestrator.batch.events import RunEnded, RunStarted, Stop, Tally
from orchestrator.batch.records import Mode
from orchestrator.cli.main import main
from tests.batch.report.runs import attempt, write_run


def invoke(*arguments, **env):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, env=env)
    return result.exit_code, result.output


def scored(passed, tasks, repeat=1):
    outcomes = ["passed"] * passed + ["failed"] * (tasks - passed)
    return [attempt(f"t{n}", outcome, repeat=turn) for n, outcome in enumerate(outcomes) for turn in range(repeat)]


@pytest.mark.parametrize(("least", "status"), [("0.7", 0), ("70%", 0), (" 70.01 %", 1), ("0", 0), ("1", 1)])
def test_the_status_follows_the_rate(tmp_path, least, status):
    folder = write_run(tmp_path / "run", scored(7, 10))
    assert invoke("report", folder, "--min-pass-rate", least)[0] == status
    assert f"**Gate:** {'failed' if status else 'passed'}: the pass rate, 70%" in (folder / "summary.md").read_text()
    assert invoke("report", folder, ORCHESTRATOR_MIN_PASS_RATE=least)[0] == status
    assert invoke("report", folder)[0] == 0


def test_the_configuration_file_sets_a_gate_too(tmp_path):
    (config := tmp_path / "config.toml").write_text("min_pass_rate = 0.8\nfail-on-regression = true")
    runs = [write_run(tmp_path / name, scored(passed, 20)) for name, passed in (("a", 20), ("b", 10))]
    status, output = invoke("report", *runs, ORCHESTRATOR_CONFIG=str(config))
    assert (status, "is below 80%; a drop beyond" in output) == (1, True)


@pytest.mark.parametrize("least", ["80", "-0.1", "nan", "101%", "", "0,8"])
def test_what_is_no_rate_is_refused(tmp_path, least):
    status, output = invoke("report", write_run(tmp_path / "run", scored(1, 1)), "--min-pass-rate", least)
    assert (status, "like 0.8 or 80%" in output) == (2, True)


@pytest.mark.parametrize(
    ("extra", "manifest", "status", "why"),
    [
        ([attempt("x", "error")], {}, 3, "1 task that ended in an error"),
        ([attempt("x", "error", checked=False)], {}, 3, "1 task that ended in an error"),
        ([attempt("x", "cancelled")], {}, 1, "1 task not run to the end"),
        ([], {"tasks": {"x": "digest"}}, 1, "1 task not run to the end"),
        ([], {"held_out": {"x": "digest"}}, 1, "1 task not run to the end"),
        ([attempt("x", "error"), attempt("x", "failed")], {}, 0, "passed"),
    ],
)
def test_a_run_with_a_gap_is_never_green(tmp_path, extra, manifest, status, why):
    whole, folder = write_run(tmp_path / "a", scored(9, 9)), write_run(tmp_path / "b", scored(9, 9) + extra, **manifest)
    for gate in (folder, "--min-pass-rate", 0), (whole, folder, "--fail-on-regression"):
        found, output = invoke("report", *gate)
        assert (found, why in output) == (status, True)
    assert invoke("report", folder, whole, "--fail-on-regression")[0] == min(status, 1)


def test_a_lineage_that_was_stopped_in_its_last_cycle_is_not_green(tmp_path):
    folder = write_run(tmp_path / "run", [last := attempt("a", generation=0)], mode="evolve")
    (folder / "lineages/0").mkdir(parents=True)
    assert invoke("report", folder, "--min-pass-rate", 1)[0] == 1
    (folder / "lineages/0/settled").write_text(last[0].attempt)
    assert invoke("report", folder, "--min-pass-rate", 1)[0] == 0


@pytest.mark.parametrize(
    ("before", "after", "status", "why"),
    [
        (scored(20, 20), scored(15, 20), 0, "no drop beyond the noise, -25.0 points"),
        (scored(20, 20), scored(14, 20), 1, "a drop beyond the noise, -30.0 points on 20 shared tasks"),
        (scored(0, 20), scored(20, 20), 0, "no drop"),
        (scored(20, 20, 5), scored(19, 20, 5), 1, "a drop beyond the noise, -5.0 points"),
        (scored(5, 5), scored(0, 5), 0, "too few passes for any drop to show"),
        (scored(5, 5), [attempt("other")], 1, "share no scored task"),
    ],
)
def test_a_regression_is_a_drop_beyond_the_noise(tmp_path, before, after, status, why):
    runs = write_run(tmp_path / "a", before), write_run(tmp_path / "b", after)
    found, output = invoke("report", *runs, "--fail-on-regression")
    assert (found, why in output) == (status, True)


def test_a_regression_needs_two_runs(tmp_path):
    assert invoke("report", write_run(tmp_path / "run", scored(1, 1)), "--fail-on-regression")[0] == 2


def test_each_of_many_runs_is_compared_with_the_first(tmp_path):
    runs = [write_run(tmp_path / f"m{n}/run", scored(n, 10), model=f"a|{n}") for n in (9, 1, 8)]
    status, output = invoke("report", *runs, "--fail-on-regression", "--json")
    comparison = json.loads(output)["comparison"]
    assert (status, comparison["regressed"], comparison["between"][0]["beyond_noise"]) == (0, ["t8"], True)
    assert comparison["by_task"] == {f"t{n}": [1, 0, n < 8] for n in range(1, 9)}
    rows = [line for line in (runs[-1] / "comparison.md").read_text().splitlines() if line.startswith("|")]
    assert [row.count("|") for row in rows] == [8] * 5
    assert rows[3].startswith(
        "| ` m1/run ` | ` a¦1 ` | 10% | 0.1 | $2.50 | 10.0s | -80.0 points on 10 shared tasks: worse"
    )


@pytest.mark.parametrize(
    ("attempts", "stop", "status"),
    [
        (scored(1, 2), None, 0),
        (scored(1, 3), None, 1),
        (scored(2, 2), Stop.SPENDING_CAP, 1),
        ([*scored(2, 2), attempt("x", "error")], None, 3),
        ([attempt("x", "completed")], None, 2),
    ],
)
def test_the_status_of_a_run(tmp_path, monkeypatch, attempts, stop, status):
    def run_batch(tasks, options, observe):
        folder = write_run(options.out, attempts)
        tally = Tally(len(attempts), {record.outcome: 1 for record, _ in attempts})
        observe(RunStarted(folder, Mode.FRESH, 1, tally))
        observe(ended := RunEnded(folder, tally, stop))
        return ended

    monkeypatch.setattr("orchestrator.cli.commands.run.run_batch", run_batch)
    assert invoke("run", "tasks.jsonl", "--out", tmp_path / "run", "--min-pass-rate", "50%")[0] == status
