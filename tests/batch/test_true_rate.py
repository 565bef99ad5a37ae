"""Under seeded mixes of agent faults and provider faults, the reported pass rate is the true one."""

import os
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from orchestrator.agent import Ending, Models, Result
from orchestrator.batch.attempt.fairness import Fairness, rule
from orchestrator.batch.attempt.verdict import Verdict, judge_agent, judge_both
from orchestrator.batch.options import RunOptions
from orchestrator.batch.records import Outcome
from orchestrator.batch.report.summary import read_run, summarize
from orchestrator.batch.tasks import Task
from orchestrator.demo import fail, say, script, shell, write
from orchestrator.network.calls import ModelCall
from tests.support.lanes import drive_fake_lanes

RIGHT, WRONG = write("n", "42"), write("n", "41")
TOO_LONG, FILTERED = fail(400, "context_length_exceeded"), fail(400, "content_filter")
NO_SUCH_MODEL = shell(
    """curl -s -d '{"model": "made-up", "messages": []}' $OPENAI_COMPATIBLE_BASE_URL/chat/completions"""
)
KILL_THE_SERVER = shell("pkill -9 -f '^python server.py'; sleep 9")
WRECK = shell('rm -rf "$PWD"')
# What an agent does, and whether it deserves a pass.
AGENTS = [
    ([RIGHT], True),
    ([WRONG], False),
    ([RIGHT, TOO_LONG], True),
    ([WRONG, TOO_LONG], False),
    ([WRONG, FILTERED], False),
    ([WRONG, NO_SUCH_MODEL], False),
    ([RIGHT, WRECK], False),
    ([RIGHT, KILL_THE_SERVER], False),
    ([say("")], False),
]
OUTAGES = [fail(status, "outage") for status in (200, 401, 402, 404, 429, 500, 503)]


def mix(seed, count):
    """Tasks, each with its agent's steps, whether that deserves a pass, an outage, and for how many tries it lasts."""
    rng = random.Random(seed)
    return {f"t{n}": (*rng.choice(AGENTS), rng.choice(OUTAGES), rng.choice([0, 0, 0, 1, 2, 99])) for n in range(count)}


def assert_true_rate(folder, tasks):
    """A task whose provider stays down has no score, and makes the figure a range."""
    passed = sum(good for _, good, _, tries in tasks.values() if tries < 99)
    unscored = sum(tries == 99 for *_, tries in tasks.values())
    rate = summarize(read_run(folder)).pass_rate
    assert (rate.value, rate.at_most) == pytest.approx((passed / len(tasks), (passed + unscored) / len(tasks)))


def play(steps):
    """What the gateway would record of these steps, what the server would say, and whether the check would pass."""
    calls, ending, solved = [], Ending.ANSWERED, False

    def record(status=200, error="", model="m", **more):
        fields = {"started_at": 0, "has_tools": True, "answered_by": "" if error else model, **more}
        calls.append(ModelCall(call=len(calls) + 1, model=model, status=status, error=error, **fields))

    for step in steps:
        record(step.get("status", 200), step.get("error", {}).get("code", ""), empty=step == say(""))
        solved = step is RIGHT or (solved and step not in (WRONG, WRECK))
        if step is NO_SUCH_MODEL:
            record(404, "no such model", "made-up")
        if "error" in step or step is KILL_THE_SERVER:
            ending = Ending.CRASHED
            break
    return Result(ending, models=Models("m"), calls=calls), solved


@pytest.mark.parametrize("seeds", [range(start, start + 50) for start in range(0, 200, 50)], ids=str)
@pytest.mark.slow
def test_with_simulated_lanes(tmp_path, seeds):
    for seed in seeds:
        tasks, tries, rng = mix(seed, 8), Counter(), random.Random(seed)

        def do(job, _evidence, tasks=tasks, tries=tries, rng=rng):
            steps, _, outage, bad_tries = tasks[job.task.id]
            tries[job.task.id] += 1
            if tries[job.task.id] <= bad_tries:
                steps = [*steps[: rng.randrange(len(steps))], outage]
            result, solved = play(steps)
            ruling = rule(result, 100, hit_a_limit=WRECK in steps)
            verdict = judge_agent(result, ruling, is_last_try=job.is_last_try)
            if ruling.fairness is Fairness.COUNTS:
                verdict = judge_both(verdict, Verdict(Outcome.PASSED if solved else Outcome.FAILED))
            return job.answer(0, *verdict, crashed=ruling.fairness is Fairness.CRASHED)

        options = RunOptions(repo=tmp_path / "clone", out=tmp_path / str(seed), lanes=1, max_errors=99)
        lane = SimpleNamespace(do=do, close=lambda: None)
        drive_fake_lanes([Task(id, "Work", check="true") for id in tasks], options, lambda *_, lane=lane: lane)
        assert_true_rate(options.out, tasks)


@pytest.mark.timeout(3600)
def test_with_containers(bench, model):
    """`MIXES=200` makes it as large as the other test."""
    tasks, tries = mix(3, int(os.environ.get("MIXES", 7))), Counter()

    def fault(call):
        if call.model == "made-up":
            return fail(404)
        # The server makes no second try at a call, so each outage costs one attempt.
        *_, outage, bad_tries = tasks[id := call.task.split()[0]]
        tries[id] += 1
        return outage if tries[id] <= bad_tries else None

    model.fault = fault
    rows = (
        {"id": id, "description": script(*steps, title=id), "check": "grep -x 42 n"}
        for id, (steps, *_) in tasks.items()
    )
    bench.tasks(*rows)

    bench.run(mode="shared", lanes=2, max_errors=999)

    assert_true_rate(bench.out, tasks)
