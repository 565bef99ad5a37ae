import io
from pathlib import Path

import pytest
from rich.console import Console

from orchestrator.batch.events import AttemptEnded, LaneChanged, Notice, Phase, RunEnded, RunStarted, Stop, Tally
from orchestrator.batch.records import Mode, Outcome
from orchestrator.cli.progress import Progress, watching
from tests.batch.report.runs import attempt


def console(terminal=False):
    return Console(file=io.StringIO(), force_terminal=terminal, width=100, height=10, _environ={})


def started(lanes, total, done=0):
    return RunStarted(Path("runs/a"), Mode.FRESH, lanes, Tally(total, {Outcome.PASSED: done}))


def frame(board):
    screen = console()
    screen.print(board.render())
    return screen.file.getvalue()


def test_plain_lines():
    screen, tally = console(), Tally(3, {Outcome.PASSED: 1})
    record, _ = attempt("[red]a\n\x1b[2J", "error", reason="engine down\nmore", cost_usd=None)
    with watching(screen) as observe:
        observe(started(2, 3, done=1))
        observe(LaneChanged(0, Phase.WORKING, "a"))
        observe(AttemptEnded(record, True, tally))
        observe(Notice("lane 0: \x07died\n::error::x"))
        observe(RunEnded(Path("runs/a"), tally, Stop.SPENDING_CAP))
    assert screen.file.getvalue().splitlines() == [
        "Running 3 tasks on 2 lanes (fresh, 1 already done) into runs/a",
        r"[1/3] error     [red]a \x1b[2J (10.0s, cost unknown, will retry) engine down",
        r"lane 0: \x07died",
        "  | ::error::x",
        "Stopped with 1 of 3 tasks done: spending cap",
        "The same command with a higher --max-cost continues the run.",
    ]


@pytest.mark.parametrize(("ci", "live"), [("", True), ("true", False)])
def test_a_terminal_is_live_unless_in_ci(monkeypatch, ci, live):
    monkeypatch.setenv("CI", ci)
    screen = console(terminal=True)
    with watching(screen) as observe:
        observe(started(1, 1))
    assert ("elapsed" in screen.file.getvalue()) is live


def test_time_left_goes_by_this_sitting_alone():
    now = 0
    board = Progress(console(), clock=lambda: now)
    board.observe(started(2, 100, done=90))
    now = 60
    board.observe(AttemptEnded(attempt("a")[0], False, Tally(100, {Outcome.PASSED: 91})))
    assert "left" not in frame(board)
    board.observe(AttemptEnded(attempt("b")[0], False, Tally(100, {Outcome.PASSED: 92}, 0.0, 2)))
    now = 70
    assert "92/100  1:10 elapsed, about 3:50 left" in frame(board)
    assert "92 passed  cost unknown" in frame(board)


def test_many_lanes_fit_the_screen():
    board = Progress(console())
    board.observe(started(1000, 5000))
    for lane in range(1000):
        board.observe(LaneChanged(lane, Phase.WORKING if lane else Phase.IDLE, "long\n" * 99))
    lines = frame(board).splitlines()
    assert len(lines) < 10
    assert lines[-1] == "and 995 working, 1 idle"
