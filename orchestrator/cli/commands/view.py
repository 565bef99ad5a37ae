"""`orchestrator view` and `orchestrator show`."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from orchestrator.batch.report.evidence import Recording
from orchestrator.batch.viewer.live import LiveRun
from orchestrator.batch.viewer.server import ViewServer
from orchestrator.batch.viewer.terminal import choose, lines_of
from orchestrator.cli.flags import option_flags
from orchestrator.cli.output import emit, say
from orchestrator.cli.values import FOLDER, NAME
from orchestrator.errors import InputError
from orchestrator.ouroboros.options import Options

_STYLES: dict[str, dict[str, Any]] = {"heading": {"bold": True}, "error": {"fg": "red"}, "dim": {"dim": True}}


@click.command()
@click.argument("run_folder", metavar="DIR", type=FOLDER)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="The port on 127.0.0.1. Default: a free one.")
@option_flags(Options, only=["home"])
def view(run_folder: Path, port: int, options: Options) -> None:
    """Serve a run's report on loopback, with nothing cut, until Ctrl-C.

    The page follows a run that is under way, and searches all its trajectories.
    """
    with ViewServer(LiveRun(run_folder, options.state.home), port) as server, suppress(KeyboardInterrupt):
        say(server.url)
        say("Open this address in a browser. Ctrl-C stops the viewer.", err=True)
        server.serve_forever()


@click.command()
@click.argument("run_folder", metavar="DIR", type=FOLDER)
@click.argument("name", metavar="ID", type=NAME)
@click.option("--full", is_flag=True, help="Cut nothing, and print every thread and file.")
@click.option("--json", "as_json", is_flag=True, help="Print the trajectory in ATIF.")
@option_flags(Options, only=["home"])
def show(run_folder: Path, name: str, full: bool, as_json: bool, options: Options) -> None:
    """Print an attempt: its conversation, patch, check output and reason.

    ID is a task's id, or the start of an attempt's.
    """
    live = LiveRun(run_folder, options.state.home)
    state = live.state()
    attempt = choose(state.run, state.unfinished, name)
    if as_json:
        try:
            emit(json.loads(Recording(run_folder, attempt).atif()))
        except (ValueError, RecursionError):
            raise InputError(f"attempt {attempt.attempt} has no trajectory that can be read") from None
        return
    is_finished = attempt not in state.unfinished
    for text, style in lines_of(state.run, attempt, live.conversation(attempt), full=full, is_finished=is_finished):
        click.echo(click.style(text, **_STYLES[style]) if style else text)
