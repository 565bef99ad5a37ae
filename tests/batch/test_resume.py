"""Continuing a run, on real containers."""

import json
import signal

import pytest

from orchestrator.batch.records import RESULTS
from orchestrator.demo import ScriptedModel, commit_all, reference_clone, say, script
from orchestrator.errors import InputError
from tests.support.engine import leftovers
from tests.support.files import contents


def task(name, check="true", **fields):
    return {"id": name, "description": script(title=f"Task {name}."), "check": check, **fields}


def test_only_an_error_and_a_torn_line_run_again(bench):
    """Field case 18."""
    bench.tasks(task("pass"), task("fail", "false"), task("error", setup="false"), task("torn"))
    bench.run(mode="shared", retries=0)
    ledger = bench.out / RESULTS
    ledger.write_bytes(ledger.read_bytes()[:-40])
    bench.tasks(task("pass"), task("fail", "false"), task("error"), task("torn"))

    ended = bench.run(mode="shared")

    first = [("pass", "passed"), ("fail", "failed"), ("error", "error")]
    assert bench.outcomes == [*first, ("torn", "passed"), ("error", "passed")]
    assert ended.tally.outcomes == {"passed": 3, "failed": 1}
    assert {path.name for path in (bench.out / "attempts").iterdir()} == {each.attempt for each in bench.attempts}


def test_a_moved_run_continues_and_a_changed_one_is_refused_with_the_difference(bench):
    """Field case 19."""
    bench.clone = reference_clone(bench.root / "clone")
    bench.tasks(task("a"))
    bench.run()
    bench.out = bench.out.rename(bench.root / "moved")

    with ScriptedModel() as elsewhere:
        bench.settings.write_text(json.dumps(elsewhere.settings() | {"OPENAI_COMPATIBLE_API_KEY": "sk-rotated-key"}))
        assert bench.run().tally.outcomes == {"passed": 1}
        assert elsewhere.calls == []
        bench.tasks(task("added"), task("a"))
        bench.run()
    assert bench.outcomes == [("a", "passed"), ("added", "passed")]
    before = contents(bench.out)

    with pytest.raises(InputError, match='OUROBOROS_MODEL: "openai-compatible::scripted" -> "openai-compatible::x"'):
        bench.run(set={"OUROBOROS_MODEL": "openai-compatible::x"})
    bench.tasks(task("a", "false"))
    with pytest.raises(InputError, match='task a: check: "true" -> "false"'):
        bench.run()
    bench.tasks(task("a"))
    (bench.clone / "VERSION").write_text("9.9.9\n")
    commit_all(bench.clone, "Bump")
    with pytest.raises(InputError, match=r"commit: .* -> "):
        bench.run()
    assert contents(bench.out) == before


@pytest.mark.parametrize("mode", ["fresh", "shared"])
def test_each_task_is_scored_once_across_a_kill(bench, options, mode):
    bench.tasks(*(task(name, "true" if name < "c" else "false") for name in "abc"))
    process = bench.spawn("--mode", mode, "--lanes", "2", "--repeat", "2")
    bench.until(lambda: bench.attempts)
    process.kill()
    process.wait()
    assert len(bench.attempts) < 6

    bench.run(mode=mode, lanes=2, repeat=2)

    assert sorted((each.id, each.repeat, each.outcome) for each in bench.attempts) == [
        (name, repeat, "passed" if name < "c" else "failed") for name in "abc" for repeat in (0, 1)
    ]
    assert leftovers(options) == []


def test_ctrl_c_cancels_and_reports_and_no_second_controller_gets_in_before(bench, model, options):
    model.playbook = {"Slow": [say("done", after=600)]}
    bench.tasks({"id": "slow", "description": "Slow", "check": "true"})
    process = bench.spawn()
    bench.until(lambda: any(call.kind == "task" for call in model.calls))
    with pytest.raises(InputError, match="another controller"):
        bench.run()

    process.send_signal(signal.SIGINT)

    assert process.wait() == 130
    assert (bench.out / "report.html").exists()
    assert leftovers(options) == []
    model.playbook = {}
    bench.run()
    assert bench.outcomes == [("slow", "cancelled"), ("slow", "passed")]
