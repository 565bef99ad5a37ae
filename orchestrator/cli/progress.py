"""Shows a run as it goes: live on a terminal, as plain lines anywhere else."""

import os
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from orchestrator.batch.events import (
    AttemptEnded,
    Event,
    LaneChanged,
    Notice,
    Observer,
    Phase,
    RunEnded,
    RunStarted,
    Stop,
    Tally,
)
from orchestrator.batch.records import Outcome
from orchestrator.batch.report import words
from orchestrator.batch.report.summary import headline
from orchestrator.text import one_line, printable

MAX_LANES_SHOWN = 16

_COLOURS = {
    Outcome.PASSED: "green",
    Outcome.FAILED: "red",
    Outcome.COMPLETED: "blue",
    Outcome.TIMEOUT: "yellow",
    Outcome.ERROR: "magenta",
    Outcome.CANCELLED: "dim",
}


@contextmanager
def watching(console: Console | None = None) -> Iterator[Observer]:
    """An observer for one run. It writes to standard error, which leaves standard output to `--json`."""
    # Rich raises for a size that only looks like a number, and draws a line of any width.
    odd = {name for name in ("COLUMNS", "LINES") if not re.fullmatch("[1-9][0-9]{0,3}", os.environ.get(name, ""))}
    console = console or _Stderr(stderr=True, _environ={k: v for k, v in os.environ.items() if k not in odd})
    progress = Progress(console)
    # Some CI systems give a job a terminal, and then keep every frame in its log.
    if not console.is_interactive or os.environ.get("CI", "").lower() not in ("", "0", "false"):
        yield progress.observe
        return
    with Live(console=console, get_renderable=progress.render, transient=True, redirect_stdout=False):
        yield progress.observe


class _Stderr(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit. A reader that has gone, such as `head`, is no reason to end a run."""
        self.quiet = True


class Progress:
    """What is known of a run. Events change it on one thread while another draws it."""

    def __init__(self, console: Console, clock: Callable[[], float] = time.monotonic) -> None:
        self._console = console
        self._clock = clock
        self._lock = threading.Lock()
        self._start: RunStarted | None = None
        self._tally = Tally(0, {})
        self._lanes: dict[int, tuple[LaneChanged, float]] = {}
        self._began = self._last_result = clock()

    def observe(self, event: Event) -> None:
        with self._lock:
            line = self._apply(event)
        # Printing draws the progress again, so it happens outside the lock. It fails once the terminal is closed.
        if line:
            with suppress(OSError):
                self._console.print(line, soft_wrap=True)

    def _apply(self, event: Event) -> Text | None:
        now = self._clock()
        match event:
            case RunStarted(tally=tally):
                self._start, self._tally, self._began = event, tally, now
                resumed = f", {tally.done:,} already done" if tally.done else ""
                return Text(
                    f"Running {words.count(tally.total, 'task')} on {words.count(event.lanes, 'lane')} "
                    f"({event.mode}{resumed}) into {one_line(str(event.folder))}"
                )
            case LaneChanged():
                earlier, since = self._lanes.get(event.lane, (None, now))
                self._lanes[event.lane] = event, since if earlier and earlier.task_id == event.task_id else now
                return None
            case AttemptEnded(tally=tally):
                if tally.done > self._tally.done:
                    self._last_result = now
                self._tally = tally
                return _result(event)
            case Notice():
                return Text(_block(event.text), "cyan")
            case RunEnded(tally=tally):
                self._tally = tally
                done = f"{tally.done:,} of {words.count(tally.total, 'task')} done"
                if event.stop is None:
                    return Text(f"Finished in {words.duration(now - self._began)}: {done}", "bold")
                why = _block(event.reason) or event.stop.replace("_", " ")
                how = " with a higher --max-cost" if event.stop is Stop.SPENDING_CAP else ""
                return Text(f"Stopped with {done}: {why}\nThe same command{how} continues the run.", "bold yellow")

    def render(self) -> RenderableType:
        with self._lock:
            if self._start is None:
                return Text("Preparing the run...", "dim")
            return Group(Text(), self._bar(), self._counts(), self._lane_table())

    def _seconds_left(self) -> float | None:
        """From the pace of this command. Until each lane could have finished a task, that pace is too low."""
        if self._start is None:
            return None
        done = self._tally.done - self._start.tally.done
        if done < max(1, self._start.lanes):
            return None
        left = (self._last_result - self._began) / done * (self._tally.total - self._tally.done)
        left -= self._clock() - self._last_result
        return left if left >= 1 else None

    def _bar(self) -> Table:
        tally, left = self._tally, self._seconds_left()
        times = f"{_clock_face(self._clock() - self._began)} elapsed"
        grid = Table.grid(Column(ratio=1), Column(no_wrap=True), padding=(0, 2), expand=True)
        grid.width = min(self._console.width, 100)
        grid.add_row(
            ProgressBar(tally.total, tally.done, complete_style="cyan"),
            Text.assemble(
                (f"{tally.done:,}/{tally.total:,}  ", "bold"),
                times,
                f", about {_clock_face(left)} left" if left else "",
            ),
        )
        return grid

    def _counts(self) -> Text:
        tally = self._tally
        counts = [Text(f"{n:,} {kind}", colour) for kind, colour in _COLOURS.items() if (n := tally.outcomes.get(kind))]
        return Text("  ").join([*counts, Text(f"cost {words.money(tally.cost_usd, not tally.unknown_costs)}")])

    def _lane_table(self) -> RenderableType:
        now = self._clock()
        room = max(1, min(MAX_LANES_SHOWN, self._console.height - 6))
        # When they do not all fit, a lane at work says more than an idle one.
        lanes = sorted(self._lanes.values(), key=lambda pair: (pair[0].phase is Phase.IDLE, pair[0].lane))
        rows = [
            Text(
                f"lane {lane.lane:<3} {lane.phase:<8} {_clock_face(now - since):>7}  {one_line(lane.task_id)}",
                "dim" if lane.phase is Phase.IDLE else "",
                no_wrap=True,
                overflow="ellipsis",
            )
            for lane, since in sorted(lanes[:room], key=lambda pair: pair[0].lane)
        ]
        if rest := Counter(lane.phase for lane, _ in lanes[room:]):
            rows.append(Text("and " + ", ".join(f"{n:,} {phase}" for phase, n in rest.most_common()), "dim"))
        return Group(*rows)


def _result(event: AttemptEnded) -> Text:
    attempt, tally = event.attempt, event.tally
    notes = [
        words.duration(attempt.seconds),
        "cost unknown" if attempt.cost_usd is None else words.money(attempt.cost_usd),
    ]
    if attempt.reward is not None and attempt.reward != (attempt.outcome is Outcome.PASSED):
        notes.insert(0, f"reward {words.reward(attempt.reward)}")
    if attempt.generation is not None:
        notes.append(f"generation {attempt.generation}{' held out' * attempt.held_out}")
    if attempt.revision:
        notes.append(attempt.revision)
    if attempt.timed_out:
        notes.append("out of time")
    if event.will_retry:
        notes.append("will retry")
    return Text.assemble(
        (f"[{tally.done:>{len(str(tally.total))}}/{tally.total}] ", "dim"),
        (f"{attempt.outcome:<9} ", _COLOURS[attempt.outcome]),
        one_line(attempt.id, 80) + (f" #{attempt.repeat + 1}" if attempt.repeat else ""),
        (f" ({', '.join(notes)})", "dim"),
        f" {one_line(headline(attempt))}".rstrip() if attempt.outcome is not Outcome.PASSED else "",
    )


def _block(text: str) -> str:
    """Quoted output must not start a line, where a CI runner looks for its own commands."""
    return printable(text).strip().replace("\n", "\n  | ")


def _clock_face(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes}:{rest:02}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
