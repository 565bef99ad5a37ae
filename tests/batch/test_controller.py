"""The controller's promises, with lanes that only pretend."""

import errno
import pickle
import tempfile
import threading
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.agent import Spent
from orchestrator.batch.attempt.job import SLEPT
from orchestrator.batch.events import AttemptEnded, Notice, Stop
from orchestrator.batch.options import RunOptions
from orchestrator.batch.records import RESULTS, Attempt, Outcome, read_attempts
from orchestrator.batch.tasks import Task
from orchestrator.errors import InfrastructureError, InputError
from orchestrator.network.calls import ModelCall
from tests.support.lanes import drive_fake_lanes


class FakeLane:
    def __init__(self, lane, act, post):
        self.lane, self.act, self.post = lane, act, post

    def do(self, work, evidence):
        work = pickle.loads(pickle.dumps(work))
        return work.answer(self.lane, **self.act(work, self.post))

    def close(self):
        pass


def drive(out, count, act, observer=lambda _: None, **given):
    options = RunOptions(**{"repo": out.parent / "clone", "out": out, "lanes": 1} | given)
    tasks = [Task(str(number), "Work") for number in range(count)]
    return drive_fake_lanes(tasks, options, lambda lane, post: FakeLane(lane, act, post), observer)


def passes(job, post):
    return {"outcome": "passed"}


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from(Outcome), max_size=30),
    st.sampled_from(["fresh", "evolve"]),
    st.integers(1, 4),
    st.floats(0, 1),
)
def test_whatever_happens_and_wherever_the_ledger_is_cut_each_task_is_scored_once(outcomes, mode, lanes, kept):
    coming = iter(outcomes)
    shape = {"mode": mode, "lanes": lanes, "repeat": 2}
    with tempfile.TemporaryDirectory() as root:
        out = Path(root, "run")
        drive(out, 5, lambda *_: {"outcome": next(coming, "passed")}, **shape)
        ledger = (out / RESULTS).read_bytes()
        (out / RESULTS).write_bytes(ledger[: int(len(ledger) * kept)])

        ended = drive(out, 5, passes, **shape)

        scores = Counter((each.id, each.repeat) for each in read_attempts(out) if each.outcome.scored)
    assert scores == {(str(number), repeat): 1 for number in range(5) for repeat in range(2)}
    assert (ended.stop, ended.tally.done) == (None, 10)


def test_a_last_record_that_lacks_only_its_newline_counts(tmp_path):
    out = tmp_path / "run"
    drive(out, 1, passes)
    (out / RESULTS).write_bytes((out / RESULTS).read_bytes().rstrip())

    drive(out, 2, passes)

    assert [each.id for each in read_attempts(out)] == ["0", "1"]


def test_a_damaged_line_in_the_middle_is_refused_by_number(tmp_path):
    out = tmp_path / "run"
    drive(out, 2, passes)
    (out / RESULTS).write_bytes(b"{" + (out / RESULTS).read_bytes())

    with pytest.raises(InputError, match="line 1"):
        drive(out, 2, passes)


def test_a_thousand_lanes_work_at_once(tmp_path):
    together = threading.Barrier(1000, timeout=120)

    def meets_the_others(job, post):
        together.wait()
        return {"outcome": "passed"}

    assert drive(tmp_path / "run", 1000, meets_the_others, lanes=1000).tally.outcomes == {"passed": 1000}


def test_a_record_that_arrives_twice_is_written_once(tmp_path):
    def echoes(job, post):
        post(Attempt(attempt=job.attempt, id=job.task.id, outcome="failed", started_at=datetime.now(UTC)))
        return {"outcome": "passed"}

    drive(tmp_path / "run", 3, echoes)

    assert [(each.id, each.outcome) for each in read_attempts(tmp_path / "run")] == [(n, "failed") for n in "012"]


def test_tasks_that_stopped_a_run_do_not_hold_up_its_resume(tmp_path):
    def first_two_are_broken(job, post):
        return {"outcome": "error" if job.task.id in "01" else "passed"}

    first, second = (drive(tmp_path / "run", 5, first_two_are_broken, max_errors=2) for _ in range(2))

    assert (first.stop, first.tally.outcomes) == (Stop.ERRORS, {})
    assert second.tally.outcomes == {"passed": 3}


def test_a_host_that_slept_does_not_stop_the_batch(tmp_path):
    naps = iter([{"outcome": "error", "reason": SLEPT}] * 4)

    ended = drive(tmp_path / "run", 4, lambda *_: next(naps, {"outcome": "passed"}), max_errors=2)

    assert (ended.stop, ended.tally.outcomes) == (None, {"passed": 4})


def test_a_providers_failure_is_told_before_its_attempt_ends_and_once_for_each_status(tmp_path):
    calls = [
        {"status": 503, "error": "503: busy\nnow"},
        {"status": 0, "error": "no route"},
        {"status": 402, "error": "the cap", "refused": "cap"},
        {"status": 200, "answered_by": "m"},
    ]

    def calls_a_model(job, post):
        for call in calls * 2:
            post(Spent.on(ModelCall(call=1, started_at=datetime.now(UTC), cost_usd=0, **call)))
        return {"outcome": "passed"}

    drive(tmp_path / "run", 2, calls_a_model, (events := []).append)

    told = [event for event in events if isinstance(event, Notice | AttemptEnded)]
    assert [type(event) for event in told] == [Notice, Notice, AttemptEnded, AttemptEnded]
    assert "(503: busy now)" in told[0].text and "(no answer: no route)" in told[1].text


def test_spending_at_an_unknown_price_stops_a_capped_run(tmp_path):
    def spends(job, post):
        post(Spent(0, "some/model"))
        return {"outcome": "passed"}

    ended = drive(tmp_path / "run", 3, spends, max_cost=100)

    assert (ended.stop, ended.tally.done) == (Stop.SPENDING_CAP, 1)
    assert "some/model" in ended.reason


def test_the_number_of_lineages_cannot_change(tmp_path):
    drive(tmp_path / "run", 2, passes, mode="evolve", lanes=2)
    with pytest.raises(InputError, match="lanes: 2 -> 3"):
        drive(tmp_path / "run", 2, passes, mode="evolve", lanes=3)


def test_a_full_disk_ends_the_run_with_its_cause_and_loses_no_score(tmp_path):
    out = tmp_path / "run"
    drive(out, 1, passes)

    def fills_the_disk(job, post):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(InfrastructureError, match="No space left"):
        drive(out, 3, fills_the_disk)
    drive(out, 3, passes)

    assert [each.id for each in read_attempts(out)] == ["0", "1", "2"]


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "run/scratch").mkdir(parents=True)
    with pytest.raises(InputError, match="not a run folder"):
        drive(tmp_path / "run", 1, passes)
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["scratch"]
