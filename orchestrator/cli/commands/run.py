"""`orchestrator run` and `validate`."""

import shlex
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import click

from orchestrator.batch.events import Event, LaneChanged, Phase, RunEnded, RunStarted, Stop
from orchestrator.batch.options import RunOptions
from orchestrator.batch.records import Outcome
from orchestrator.batch.report.page import compiled_page
from orchestrator.batch.report.summary import Gate, read_run, summarize
from orchestrator.batch.run import run as run_batch
from orchestrator.batch.validate import validate as validate_batch
from orchestrator.cli.commands.report import conclude, min_pass_rate_flag
from orchestrator.cli.flags import GroupedCommand, json_flag, option_flags
from orchestrator.cli.main import INFRASTRUCTURE
from orchestrator.cli.output import emit, say
from orchestrator.cli.progress import watching
from orchestrator.cli.values import PATH
from orchestrator.errors import InputError
from orchestrator.files.locks import private_folder
from orchestrator.options import SandboxOptions
from orchestrator.text import one_line


@click.command(cls=GroupedCommand)
@click.argument("tasks", type=PATH)
@option_flags(RunOptions)
@min_pass_rate_flag
@json_flag
def run(tasks: Path, options: RunOptions, min_pass_rate: float | None, as_json: bool) -> None:
    """Run the tasks in TASKS, check them, and write a report.

    The same command continues a run that was stopped.
    """
    endings: list[RunEnded] = []
    try:
        with watching() as show:

            def observe(event: Event) -> None:
                if isinstance(event, RunStarted) and min_pass_rate is not None:
                    _require_a_pass_rate(event.folder)
                if isinstance(event, RunEnded):
                    endings.append(event)
                show(event)
                if isinstance(event, LaneChanged) and event.phase is Phase.WORKING:
                    compiled_page()  # while there is nothing else to do

            ended = run_batch(tasks, options, observe)
    finally:
        # Also after Ctrl-C, which ends the run in good order before it is raised.
        if endings:
            folder, stopped = options.execution.folder, endings[0].stop is not None
            reports = conclude(folder, as_json=as_json, min_pass_rate=min_pass_rate, stopped=stopped)
    sys.exit(_status(ended, reports.summary.gate))


_OF_VALIDATE = {
    *SandboxOptions.model_fields,
    *("id", "tag", "exclude", "limit", "repeat", "image", "field", "env", "out", "lanes", "retries", "cluster"),
    *("timeout", "setup_timeout", "check_timeout"),
}
_TRIES = 3


@click.command(cls=GroupedCommand)
@click.argument("tasks", type=PATH)
@option_flags(RunOptions, only=_OF_VALIDATE)
@json_flag
def validate(tasks: Path, options: RunOptions, as_json: bool) -> None:
    """List the tasks in TASKS that cannot pass, that pass with no work, or whose result varies.

    Each is run three times with its solution and three times with no work; --repeat changes that. No model is called.
    """
    repeat = options.selection.repeat if "repeat" in options.selection.model_fields_set else _TRIES
    out = options.execution.out or tempfile.mkdtemp(prefix="run-", dir=private_folder(options.state.home, "validate"))
    result = validate_batch(tasks, options.replace(out=out, repeat=repeat, mode="fresh", held_out=None), watching)
    if as_json:
        emit(asdict(result) | {"folder": str(result.folder), "passed": result.passed})
    else:
        for each in result.findings:
            say(f"{one_line(each.id, 80)} {each.flaw}" + (f": {one_line(each.detail, 300)}" if each.detail else ""))
        sound = result.tasks - len({each.id for each in result.findings})
        say(f"{sound:,} of {result.tasks:,} pass with their solution and fail without.")
        for folder in (result.folder / agent for agent in ("oracle", "nop")):
            if folder.is_dir():
                say(f"To see the attempts: orchestrator view {shlex.quote(str(folder))}")
    sys.exit(not result.passed)


def _require_a_pass_rate(folder: Path) -> None:
    """Before anything is paid for."""
    summary = summarize(read_run(folder))
    if summary.headline.pass_rate is None:
        cause = f"no {'held-out ' * bool(summary.held_out)}task has a check, so there will be no pass rate"
        raise InputError(cause, hint="give the tasks checks, or leave out --min-pass-rate")


def _status(ended: RunEnded, gate: Gate | None) -> int:
    outcomes = ended.tally.outcomes
    if ended.stop is Stop.ERRORS or outcomes.get(Outcome.ERROR) or (gate and gate.has_errors):
        return INFRASTRUCTURE
    if gate:
        return 0 if gate.passed else 1
    return 1 if ended.stop or outcomes.get(Outcome.FAILED) or outcomes.get(Outcome.TIMEOUT) else 0
