"""Outcomes and evidence, on real containers."""

import json

import pytest

from orchestrator.batch.events import Stop
from orchestrator.batch.records import Evidence, read_manifest, read_spending
from orchestrator.demo import commit_all, echo, say, script, shell, write
from orchestrator.errors import InputError
from tests.support.engine import leftovers
from tests.support.files import contents

SOLVE = script(write("answer.txt", "42"), say("solved"))
CHECK = "grep -x 42 answer.txt"


@pytest.mark.quick
def test_the_command_scores_by_the_check_and_leaves_evidence_but_no_key(bench, model, options):
    bench.write({"ws/kept.txt": "kept\n"})
    before = contents(bench.root / "ws")
    bench.tasks(
        {"id": "../x", "description": SOLVE, "workspace": "ws", "check": CHECK, "tags": ["easy"]},
        {"id": "boasts", "description": script(say("solved")), "workspace": "ws", "check": CHECK},
        {"id": "unchecked", "description": SOLVE},
    )

    process = bench.spawn("--lanes", "2")
    printed, _ = process.communicate()

    assert process.returncode == 1
    assert dict(bench.outcomes) == {"../x": "passed", "boasts": "failed", "unchecked": "completed"}
    index, passed = next((index, each) for index, each in enumerate(bench.attempts) if each.id == "../x")
    assert (passed.tags, passed.commit, passed.cost_final) == (("easy",), read_manifest(bench.out).commit, True)
    assert sum(each.cost_usd for each in bench.attempts) == pytest.approx(read_spending(bench.out))
    assert read_spending(bench.out) == pytest.approx(0.001 * sum(call.kind != "get" for call in model.calls))
    assert bench.evidence(Evidence.ANSWER, index) == "solved"
    assert "+42" in bench.evidence(Evidence.PATCH, index)
    assert bench.evidence(Evidence.CHECK_LOG, index) == "42\n"
    assert bench.evidence(Evidence.SERVER_LOG, index)
    assert str(bench.out / "report.html") in printed
    assert not [path for path in contents(bench.out) if model.key.encode() in path.read_bytes()]
    assert contents(bench.root / "ws") == before
    assert not (bench.root / "x").exists()
    assert leftovers(options) == []


def test_set_up_reaches_agent_and_check_but_not_the_patch(bench):
    bench.write({"ws/old.txt": "committed\n"})
    commit_all(bench.root / "ws", "Start")
    bench.write({"ws/old.txt": "edited by the user\n"})
    task = {
        "id": "a",
        "workspace": "ws",
        "setup": "echo prepared >made.txt; ln -s $PWD/made.txt link",
        "description": script(shell("cp made.txt copy.txt; git add copy.txt; git commit -qm Copy")),
        "check": "cmp link copy.txt",
    }
    bench.tasks(task)

    bench.run()

    assert bench.outcomes == [("a", "passed")]
    patch = bench.evidence(Evidence.PATCH)
    assert [line for line in patch.splitlines() if line.startswith("diff")] == ["diff --git a/copy.txt b/copy.txt"]


def test_the_agent_finds_no_check_even_when_all_of_them_lie_in_its_workspace(bench, model):
    bench.write({"ws/tests/hidden.sh": "true # CANARY", "ws/other.sh": "# CANARY", "ws/open.txt": "in plain view"})
    bench.file = bench.root / "ws/tasks.jsonl"
    bench.settings = bench.settings.rename(bench.root / "ws/settings.json")
    search = "grep -rh -e CAN.RY -e 'sk-script[e]d' -e 'plain v[i]ew' /workspaces /data; git log --all -p | grep CAN.RY"
    task = {"workspace": ".", "description": script(shell(search + "; true"), echo())}
    bench.tasks(
        {"id": "a", **task, "check": "sh tests/hidden.sh # CANARY", "check_files": ["tests/hidden.sh"]},
        {"id": "b", **task, "check": "sh other.sh", "check_files": ["other.sh"]},
    )
    commit_all(bench.root / "ws", "Everything")

    bench.run(id=["a"])

    assert bench.outcomes == [("a", "passed")]
    assert "in plain view" in bench.evidence(Evidence.ANSWER)
    assert "CANARY" not in bench.evidence(Evidence.ANSWER)
    assert model.key not in bench.evidence(Evidence.ANSWER)


def test_the_agent_cannot_alter_the_check_or_its_tools(bench):
    bench.write({"checks/check.sh": "python -c 'raise SystemExit(7)'"})
    tamper = "echo true >check.sh; p=$(command -v python); rm $p; printf '#!/bin/sh\\n' >$p; chmod +x $p"
    bench.tasks(
        {"id": "a", "description": script(shell(tamper)), "check": "sh check.sh", "check_files": ["checks/check.sh"]}
    )

    bench.run()

    assert [(each.outcome, each.check_exit) for each in bench.attempts] == [("failed", 7)]


def test_a_deadline_cancels_a_task_that_never_ends_and_keeps_its_evidence(bench):
    """Field case 20, S5 and S7. The work is right but the answer late, or the provider never answers."""
    late = script(write("answer.txt", "42"), shell("sleep 600"))
    bench.tasks(
        {"id": "late", "description": late, "check": CHECK, "timeout": 6},
        {"id": "wrong", "description": late, "check": "false", "timeout": 4},
        {"id": "silent", "description": script(say("done", after=600)), "check": "true", "timeout": 4},
        {"id": "next", "description": SOLVE, "check": CHECK},
    )

    bench.run(mode="shared", grace=1, retries=0)

    assert bench.outcomes == [("late", "passed"), ("wrong", "timeout"), ("silent", "error"), ("next", "passed")]
    assert [each.timed_out for each in bench.attempts] == [True, True, True, False]
    assert "was silent for" in bench.attempts[2].reason
    assert "+42" in bench.evidence(Evidence.PATCH, 0)
    assert bench.evidence(Evidence.SERVER_LOG, 0)
    assert '"function_name":"write_file"' in bench.evidence(Evidence.TRAJECTORY, 0)
    assert [each.cost_final for each in bench.attempts] == [True, True, False, True]


def test_faults_are_tried_again_and_only_a_crash_at_every_try_is_scored(bench):
    bench.tasks(
        {"id": "dies", "description": "FAULT die:9", "check": "true"},
        {"id": "unprepared", "description": SOLVE, "setup": "echo no such tool >&2; exit 5", "check": "true"},
        {"id": "fine", "description": SOLVE, "check": CHECK},
    )

    ended = bench.run(mode="shared", retries=1, max_errors=2)

    unprepared = ("unprepared", "error")
    assert bench.outcomes == [("dies", "error"), unprepared, ("fine", "passed"), ("dies", "failed"), unprepared]
    assert [each.crashed for each in bench.attempts] == [True, False, False, True, False]
    assert bench.attempts[1].reason == "the set-up exited 5: no such tool"
    assert (ended.stop, ended.tally.outcomes) == (None, {"error": 1, "failed": 1, "passed": 1})


def test_a_worker_that_dies_at_a_limit_counts_and_the_reason_names_it(bench):
    bench.tasks({"id": "greedy", "description": "FAULT worker-memory:600", "check": "false"})

    bench.run(memory="256m")

    assert bench.outcomes == [("greedy", "failed")]
    assert "256 MiB memory limit" in bench.attempts[0].reason


def test_a_task_can_neither_hide_its_spending_nor_pass_the_cap(bench, model):
    call = json.dumps({"model": "scripted", "messages": [{"role": "user", "content": "Hi"}]})
    spend = f"for n in $(seq 40); do curl -s -d '{call}' {model.url}/chat/completions; done; : >/data/state/usage*"
    bench.tasks({"id": "a", "description": "Answer."}, {"id": "b", "description": script(shell(spend))})
    model.cost = 0.01

    ended = bench.run(mode="shared", max_cost=0.05, price={"scripted": "1/1"})

    assert (ended.stop, bench.outcomes) == (Stop.SPENDING_CAP, [("a", "completed"), ("b", "cancelled")])
    assert (len(model.calls), bench.attempts[1].models["scripted"].calls) == (5, 4)
    assert read_spending(bench.out) == pytest.approx(0.05)


def test_a_provider_that_is_down_stops_the_batch_and_fails_nothing(bench, model):
    """Field case 21."""
    model.down = True
    bench.tasks(*({"id": str(number), "description": SOLVE, "check": CHECK} for number in range(20)))

    ended = bench.run(max_errors=2)

    assert bench.outcomes == [("0", "error"), ("1", "error")]
    assert ended.stop is Stop.ERRORS


def test_a_shared_servers_spent_budget_is_an_error_and_the_server_is_replaced(bench, model):

    bench.tasks(*({"id": name, "description": script(say("done") | {"cost": 9})} for name in "ab"))

    bench.run(mode="shared", set={"TOTAL_BUDGET": 5})

    assert bench.outcomes == [("a", "completed"), ("b", "error"), ("b", "completed")]
    assert "budget" in bench.attempts[1].reason


def test_unknown_cost_stays_unknown_and_a_cap_needs_prices(bench, model):
    model.cost = None
    bench.tasks({"id": "a", "description": SOLVE})

    with pytest.raises(InputError, match="openai-compatible::scripted"):
        bench.run(max_cost=1)
    assert not bench.out.exists()
    ended = bench.run()

    assert (bench.attempts[0].cost_usd, ended.tally.unknown_costs) == (None, 1)


def test_the_cap_stops_a_task_in_flight_and_holds_across_resumes(bench, model):
    model.cost = None
    endless = script(write("a", "1"), write("b", "2"), say("done", after=600))
    bench.tasks({"id": "endless", "description": endless}, {"id": "never", "description": SOLVE})
    capped = {"price": {"openai-compatible::*": "10000/0"}, "max_cost": 0.01}

    first, second = bench.run(**capped), bench.run(**capped)

    (attempt,) = bench.attempts
    assert (attempt.outcome, first.stop, second.stop) == ("cancelled", Stop.SPENDING_CAP, Stop.SPENDING_CAP)
    assert attempt.cost_usd == pytest.approx(attempt.prompt_tokens / 100)
    assert json.loads((bench.out / "spending.json").read_text())["usd"] >= attempt.cost_usd >= 0.01


def test_s1_an_agent_that_wrecks_its_workspace_or_its_sandbox_is_scored(bench):
    flood = "head -c 60M /dev/zero >/tmp/big; sleep 60"
    bench.tasks(
        {"id": "wrecks", "description": script(shell('rm -rf "$PWD"')), "check": CHECK},
        {"id": "floods", "description": script(shell(flood)), "check": CHECK},
        {"id": "solves first", "description": script(write("answer.txt", "42"), shell(flood)), "check": CHECK},
    )

    bench.run(mode="shared", disk="30m")

    assert bench.outcomes == [("wrecks", "failed"), ("floods", "failed"), ("solves first", "passed")]
    assert "30 MiB disk limit" in bench.attempts[1].reason


@pytest.mark.parametrize("mode", ["fresh", "evolve"])
def test_s8_work_is_kept_while_the_check_cannot_run_and_is_paid_for_once(bench, model, mode):
    bench.settings.write_text(json.dumps(model.settings(evolve=mode == "evolve", model="scripted-decline")))
    first = {"id": "a", "description": script(shell("echo 42 >answer.txt; echo a >/data/diary"), say("solved"))}
    second = {"id": "b", "description": script(shell("echo diary: $(cat /data/diary)."), echo())}
    bench.tasks(first | {"check": "pytest -q"})
    ended = bench.run(mode=mode, max_errors=2)
    calls, spent = len(model.calls), read_spending(bench.out)
    bench.tasks(first | {"check": CHECK})

    bench.run(mode=mode)

    assert ended.stop is Stop.ERRORS
    assert "the image lacks pytest" in ended.reason
    paid, again, scored = bench.attempts
    assert [each.outcome for each in bench.attempts] == ["error", "error", "passed"]
    assert (again.work_of, scored.work_of, again.cost_usd, scored.cost_usd) == (paid.attempt, paid.attempt, 0, 0)
    assert (scored.commit, scored.generation) == (paid.commit, paid.generation)
    assert (len(model.calls), read_spending(bench.out), bench.evidence(Evidence.ANSWER)) == (calls, spent, "solved")
    if mode == "evolve":
        bench.tasks(first | {"check": CHECK}, second)
        bench.run(mode=mode)
        assert "diary: a." in bench.evidence(Evidence.ANSWER)
