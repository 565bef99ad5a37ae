"""Lineages, on real containers."""

import json
import subprocess

import pytest

from orchestrator.batch.records import Evidence, read_manifest, read_spending
from orchestrator.batch.report.summary import read_run, summarize
from orchestrator.demo import commit, echo, say, script, shell, write
from orchestrator.errors import SettingsError


@pytest.fixture
def bench(bench, model):
    bench.settings.write_text(json.dumps(model.settings(evolve=True)))
    return bench


def diarist(name, check="true"):
    """A task that leaves its name in the server's data, and answers with all the names there."""
    return {
        "id": name,
        "description": script(shell(f"echo {name} >>/data/diary; cat /data/diary"), echo()),
        "check": check,
    }


def generations(bench):
    return [(each.id, each.generation) for each in bench.attempts]


def test_each_task_meets_the_next_generation_also_after_a_resume(bench, model):
    bench.tasks(*map(diarist, "abc"))
    bench.run(mode="evolve", limit=2)
    bench.out = bench.out.rename(bench.root / "moved")

    bench.run(mode="evolve")

    assert generations(bench) == [("a", 0), ("b", 1), ("c", 2)]
    commits = [each.commit for each in bench.attempts]
    assert commits[0] == read_manifest(bench.out).commit
    assert len(set(commits)) == 3
    # One decision a task: no chat turn after a restart has counted as one.
    assert sum(call.kind == "promotion" for call in model.calls) == 3
    assert read_spending(bench.out) == pytest.approx(0.001 * sum(call.kind != "get" for call in model.calls))
    summary = summarize(read_run(bench.out))
    records = [step.record for step in summary.evolution[1:]]
    assert [(each.parent, each.cost_final, each.insertions) for each in records] == [(c, True, 1) for c in commits]
    assert sum(each.cost_usd for each in (*records, *bench.attempts)) == pytest.approx(summary.cost.usd)
    assert all(each.cost_usd for each in records)
    subprocess.run(["git", "-C", bench.clone, "bundle", "verify", bench.out / "lineages/0/evolved.bundle"], check=True)


def test_lineages_are_dealt_tasks_in_turn_and_move_on_when_the_model_declines(bench, model):
    bench.settings.write_text(json.dumps(model.settings(evolve=True, model="scripted-decline")))
    bench.tasks(*map(diarist, "ab"))

    bench.run(mode="evolve", lanes=2, repeat=2)

    for lane in (0, 1):
        own = [(each.id, each.repeat, each.generation) for each in bench.attempts if each.lane == lane]
        assert own == [("a", lane, 0), ("b", lane, 0)]


def test_a_lineage_forgets_an_attempt_that_a_kill_kept_from_being_scored(bench):
    bench.tasks(diarist("a"), diarist("b", check="sleep 600"))
    process = bench.spawn("--mode", "evolve")
    campaign = bench.out / "lineages/0/data/state/evolution_campaign.json"
    bench.until(lambda: campaign.exists() and json.loads(campaign.read_text()).get("absorbed_cycles_done") == 2)
    process.kill()
    process.wait()
    bench.tasks(diarist("a"), diarist("b"))

    bench.run(mode="evolve")

    assert generations(bench) == [("a", 0), ("b", 1)]
    assert "a\nb" in bench.evidence(Evidence.ANSWER)
    assert "b\nb" not in bench.evidence(Evidence.ANSWER)


UNRECORDED = shell("cd /repo && git add -A && git commit -m Note && kill -STOP $(cat /run/private/server.pid)")


@pytest.mark.parametrize(
    ("last", "committed"),
    [([], False), ([UNRECORDED], False), ([commit("Note")], True)],
    ids=["edited", "not recorded", "committed"],
)
def test_a_lineage_goes_on_after_a_kill_in_the_middle_of_a_cycle(bench, model, last, committed):
    steps = [write("half-done.txt", "x"), *last, say("done", after=600)]
    model.objective, model.playbook = "Stall.", {"Stall.": steps}
    status = {"id": "b", "description": script(shell("echo dirty: $(git -C /repo status --porcelain)."), echo())}
    bench.tasks(diarist("a"), status)
    process = bench.spawn("--mode", "evolve")
    bench.until(
        lambda: (
            bench.attempts and sum("Stall." in call.task and call.kind == "task" for call in model.calls) == len(steps)
        )
    )
    process.kill()
    process.wait()
    model.playbook = {}

    bench.run(mode="evolve", evolve_timeout=60)

    assert bench.outcomes == [("a", "passed"), ("b", "completed")]
    assert (bench.attempts[1].commit != bench.attempts[0].commit) == committed == bench.attempts[1].generation
    assert "dirty: ." in bench.evidence(Evidence.ANSWER)


def test_settings_that_cannot_evolve_are_refused(bench):
    bench.tasks(diarist("a"))
    with pytest.raises(SettingsError, match="evolution off"):
        bench.run(mode="evolve", set={"OUROBOROS_POST_TASK_EVOLUTION": "false"})
