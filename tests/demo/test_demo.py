from pathlib import Path

from click.testing import CliRunner

from orchestrator.cli.main import main
from orchestrator.demo import walkthrough
from tests.support.engine import leftovers


def test_the_demo_ignores_the_users_own_run_and_leaves_only_its_report(options, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_SET", "OUROBOROS_MODEL=anthropic::mine")
    monkeypatch.setenv("ORCHESTRATOR_LIMIT", "1")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-the-users-own")
    result = CliRunner().invoke(main, ["demo", "--quiet"])
    assert result.exit_code == 0, result.output
    assert "cycle absorbed" in result.output and "a reward of 1" in result.output
    page = Path(result.output.splitlines()[-1].removeprefix("Report: "))
    assert "median" in page.read_text()
    assert list((options.home / "demo").iterdir()) == [page.parent]
    assert leftovers(options) == []


def test_the_demo_fails_when_a_task_can_find_the_key(options, monkeypatch):
    prepare_search = walkthrough.prepare_search

    def leak(workspace):
        (workspace / "leak.txt").write_text(walkthrough.ScriptedModel.key)
        return prepare_search(workspace)

    monkeypatch.setattr(walkthrough, "prepare_search", leak)
    result = CliRunner().invoke(main, ["demo", "--quiet"])
    assert result.exit_code == 3
    assert "could not confirm that the search finds the planted decoy and no key" in result.output
    assert leftovers(options) == []
