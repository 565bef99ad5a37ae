"""W7: lineages whose cycles make a server that does not boot."""

from orchestrator.batch.records import Evidence
from orchestrator.files.git import git
from orchestrator.ouroboros import evolving
from orchestrator.snapshots.snapshot import Snapshot
from tests.support.cycles import GOOD, NEEDS_TMP, NO_IMPORT, let_tasks_steer_cycles, rollbacks, steering

# After the boot has counted the cycle as absorbed.
FAILS_LATE = "printf '\\ndef inject_supervisor_faults():\\n    raise RuntimeError(42)\\n' >>refserver/faults.py"


def story(bench):
    return [(each.id, each.outcome, each.generation) for each in bench.attempts]


def test_w7_a_lineage_goes_on_past_broken_code_a_dropped_restart_and_broken_data(bench, model, options, monkeypatch):
    monkeypatch.setattr(evolving, "RESTART_SECONDS", 3)
    let_tasks_steer_cycles(bench, model)
    bench.tasks(
        steering("a", NO_IMPORT),
        steering("b", after="touch uncommitted"),
        steering("c", FAILS_LATE),
        steering("d", f"{GOOD}; rm /data/logs/server.log; mkdir /data/logs/server.log"),
        steering("e", NO_IMPORT),
    )

    ended = bench.run(mode="evolve")

    assert story(bench) == [(name, "completed", number) for name, number in zip("abcde", [0, 0, 1, 1, 1], strict=True)]
    assert ended.stop is None
    first, second = (each.head for each in Snapshot.all(options, folder=bench.out / "lineages/0/generations"))
    assert [each.commit for each in bench.attempts] == [first, first, second, second, second]
    assert "diary: a b c e." in bench.evidence(Evidence.ANSWER)
    found = rollbacks(bench)
    facts = [(row["restored"], row["generation"], row["data_restored"]) for row in found]
    assert facts == [(first, 0, False), (second, 1, False), (second, 1, True), (second, 1, False)]
    assert [row["after"] for row in found] == [each.attempt for each in bench.attempts if each.id != "b"]
    for row, cause in zip(found, ["no_such_module", "42", "Is a directory", "no_such_module"], strict=True):
        assert cause in row["cause"] + row["output"]
    git(bench.root, "clone", "-q", bench.clone, "mine")
    git(bench.root / "mine", "fetch", bench.out / "lineages/0/evolved.bundle", "refs/*:refs/got/*", "HEAD")
    git(bench.root / "mine", "log", *(row["commit"] for row in found))


def test_w7_a_resume_passes_over_a_kept_generation_that_does_not_boot(bench, model):
    let_tasks_steer_cycles(bench, model)
    bench.tasks(steering("a", NEEDS_TMP), steering("b"))
    bench.run(mode="evolve", limit=1)

    bench.run(mode="evolve")

    # Generation 1 keeps its number, so the old code goes on under the next.
    assert story(bench) == [("a", "completed", 0), ("b", "completed", 2)]
    assert bench.attempts[1].commit == bench.attempts[0].commit
    assert "diary: a b." in bench.evidence(Evidence.ANSWER)
    assert ["/tmp/made" in row["output"] for row in rollbacks(bench)] == [True]
