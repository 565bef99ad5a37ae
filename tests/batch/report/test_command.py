import json

from click.testing import CliRunner

from orchestrator.cli.commands.report import conclude, report
from tests.batch.report.runs import HOSTILE, attempt, write_run


def invoke(*arguments):
    return CliRunner().invoke(report, list(map(str, arguments)), catch_exceptions=False, color=True).stdout


def test_one_folder_as_json(tmp_path):
    folder = write_run(tmp_path / "run", [attempt("a", cost_usd=None), attempt("b", "failed", cost_usd=None)])
    data = json.loads(invoke(folder, "--json", "--out", tmp_path / "out"))
    assert (data["summary"]["pass_rate"]["value"], data["summary"]["cost"]["usd"]) == (0.5, None)
    assert {data[kind] for kind in ("page", "markdown", "junit", "csv")} == set(map(str, (tmp_path / "out").iterdir()))


def test_two_folders(tmp_path):
    before = write_run(tmp_path / "a", [attempt(HOSTILE)])
    after = write_run(tmp_path / "b", [attempt(HOSTILE, "failed")])
    output = invoke(before, after)
    assert "Regressed  =1+1" in output
    assert "\x1b" not in output
    assert output.endswith(f"{after / 'comparison.html'}\n")


def test_a_run_adds_to_the_job_summary(tmp_path, monkeypatch):
    (summary := tmp_path / "job.md").write_text("earlier")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    conclude(write_run(tmp_path / "run", [attempt("a")]))
    assert summary.read_text().startswith("earlier\n### Run ` run `\n\n- **Pass rate:** 100%")


def test_an_unreachable_job_summary_only_warns(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "gone" / "job.md"))
    conclude(write_run(tmp_path / "run", [attempt("a")]))
    printed = capsys.readouterr()
    assert "cannot add to the job summary" in printed.err
    assert "report.html" in printed.out
