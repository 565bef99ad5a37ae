"""Snapshots of generations, and the tasks that are scored against them."""

import json

import pytest

from orchestrator.batch.attempt.job import Finish
from orchestrator.batch.events import Stop
from orchestrator.batch.evolve.generations import Generations
from orchestrator.batch.options import RunOptions
from orchestrator.batch.records import Evidence, Outcome, read_attempts
from orchestrator.batch.report.summary import read_run, summarize
from orchestrator.batch.run import choose_tasks
from orchestrator.batch.tasks import Task
from orchestrator.demo import commit, echo, say, script, shell, write
from orchestrator.errors import InputError
from orchestrator.snapshots.snapshot import Snapshot
from tests.support.lanes import drive_fake_lanes


def diarist(name, **fields):
    description = script(shell(f"echo {name} >>/data/diary; echo diary: $(cat /data/diary)."), echo())
    return {"id": name, "description": description, **fields}


def test_each_generation_meets_the_held_out_tasks_once_across_a_kill_in_the_last_cycle(bench, model, options):
    bench.settings.write_text(json.dumps(model.settings(evolve=True)))
    steps = [write("learnt.txt", "x"), commit("Learn"), say("done", after=600)]
    model.objective, model.playbook = "Stall.", {"Stall.": steps}
    bench.tasks(diarist("a"))
    exam = {"setup": "ls /repo >seen", "check": "grep learnt.txt seen"}
    bench.write({"held.jsonl": json.dumps(diarist("x", **exam)) + "\n" + json.dumps(diarist("y", **exam))})
    process = bench.spawn("--mode", "evolve")
    bench.until(lambda: bench.attempts and sum("Stall." in c.task and c.kind == "task" for c in model.calls) == 3)
    process.kill()
    process.wait()
    generations = Generations(bench.out, 0)
    (generations.path(0).with_name("spare.snapshot") / "left-by-a-kill").mkdir(parents=True)

    for _ in range(2):
        ended = bench.run(mode="evolve", held_out=bench.root / "held.jsonl")

    held_out = [(each.id, each.generation, each.outcome) for each in bench.attempts if each.held_out]
    assert held_out == [("x", 0, "failed"), ("y", 0, "failed"), ("x", 1, "passed"), ("y", 1, "passed")]
    assert (ended.stop, ended.tally.done, ended.tally.total) == (None, 5, 5)
    for index, diary in enumerate(["a", "x", "y", "a x", "a y"]):
        assert f"diary: {diary}." in bench.evidence(Evidence.ANSWER, index)
    assert (generations.lineage / "data/diary").read_text() == "a\n"
    assert sum(call.kind == "promotion" for call in model.calls) == 1
    kept = Snapshot.all(options, folder=generations.path(0).parent)
    assert [(each.name, each.head) for each in kept] == [
        ("0", bench.attempts[1].commit),
        ("1", bench.attempts[3].commit),
    ]
    summary = summarize(read_run(bench.out))
    assert ([point.pass_rate.value for point in summary.generations], summary.not_run) == ([0, 1], 0)
    step = summary.evolution[1]
    assert (summary.headline.passed, step.gained, step.after_task) == (2, ["x", "y"], "a")
    assert (step.record.objective, [line.subject for line in step.record.commits]) == ("Stall.", ["Learn"])
    # The kill took the record of the cycle's calls with it.
    assert not step.record.cost_final
    assert "+++ b/learnt.txt" in (bench.out / step.path / "changes.diff").read_text()


class FakeLane:
    """A lineage that gains a generation from each task."""

    def __init__(self, out, lane, act):
        self.generations, self.act = Generations(out, lane), act

    def do(self, work, evidence):
        outcome = Outcome(self.act(work))
        if outcome == "passed" and getattr(work, "against", None) is None:
            self.generations.path(len(self.generations.numbers())).mkdir(parents=True)
        return work.answer(self.generations.lane, outcome)

    def close(self):
        pass


def drive(root, act=lambda job: "passed", tasks="a", held_out='{"id": "x", "description": "Work"}', **given):
    (root / "held.jsonl").write_text(held_out)
    usual = {"repo": root / "clone", "out": root / "run", "lanes": 1, "mode": "evolve", "held_out": root / "held.jsonl"}
    options = RunOptions(**usual | given)
    tasks = [Task(name, "Work") for name in tasks]
    return drive_fake_lanes(tasks, options, lambda lane, _: FakeLane(options.out, lane, act))


def scored(root):
    return sorted(each.key.against for each in read_attempts(root / "run") if each.held_out and each.outcome.scored)


def test_held_out_tasks_are_made_up_for_after_errors_and_meet_later_generations(tmp_path):
    first = drive(
        tmp_path, lambda job: "error" if getattr(job, "against", None) == 0 else "passed", lanes=2, repeat=2, retries=1
    )
    assert (first.tally.outcomes["error"], scored(tmp_path)) == (2, [(0, 1), (1, 1)])

    drive(tmp_path, tasks="ab", lanes=2, repeat=2)

    assert scored(tmp_path) == [(lane, generation) for lane in (0, 1) for generation in range(4)]


def test_a_last_cycle_that_fails_is_reported_and_tried_at_the_next_resume(tmp_path):
    first = drive(tmp_path, lambda job: "error" if isinstance(job, Finish) else "passed")
    assert (first.stop, scored(tmp_path)) == (Stop.ERRORS, [(0, 0)])

    assert (drive(tmp_path).stop, scored(tmp_path)) == (None, [(0, 0), (0, 1)])
    drive(tmp_path, lambda job: pytest.fail("nothing is left to do"))


@pytest.mark.parametrize(
    ("given", "fault"),
    [
        ({"mode": "fresh"}, "scored against generations"),
        ({"tasks": "ax"}, "both a task and a held-out task"),
        ({"held_out": '{"id": "x", "description": "Other"}'}, "task x: description"),
        ({"tasks": "b", "held_out": '{"id": "a", "description": "Work"}'}, "task a: whether it is held out"),
    ],
)
def test_held_out_tasks_that_would_not_compare_like_with_like_are_refused(tmp_path, given, fault):
    drive(tmp_path)
    with pytest.raises(InputError, match=fault):
        drive(tmp_path, **given)


def test_held_out_tasks_and_their_checks_are_hidden_from_a_lineage(tmp_path):
    (workspace := tmp_path / "ws").mkdir()
    (workspace / "exam.sh").write_text("true")
    (workspace / "held.jsonl").write_text(json.dumps(diarist("x", check="sh exam.sh", check_files=["exam.sh"])))
    options = RunOptions(
        repo=tmp_path / "clone", out=tmp_path / "run", mode="evolve", held_out=workspace / "held.jsonl"
    )

    assert choose_tasks([Task("a", "Work", workspace)], options).hidden == {"a": ("exam.sh", "held.jsonl")}
