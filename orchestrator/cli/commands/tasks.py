"""`submit`, `wait`, `cancel` and `hurry`, for a server that `up` has started."""

import sys
from pathlib import Path
from typing import Any

import click

from orchestrator.cli.commands.sandboxes import home_flag
from orchestrator.cli.completion import sandbox_names
from orchestrator.cli.flags import json_flag
from orchestrator.cli.output import emit, say
from orchestrator.cli.values import NAME, PATH, Amount
from orchestrator.errors import InputError, SandboxError, TaskRefused
from orchestrator.options.fields import MAX_SECONDS
from orchestrator.ouroboros.api.client import PAUSED
from orchestrator.ouroboros.options import Options
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.text import one_line

# After a task's deadline the server takes up to two minutes to end it.
_OVERTIME = 300
_MOST_INPUT = 16 << 20


@click.command()
@click.argument("name", type=NAME, shell_complete=sandbox_names)
@click.argument("description")
@click.option("--workspace", type=PATH, help="Folder to copy in. `wait` brings its changes back.")
@click.option("--memory-mode", type=click.Choice(["forked", "empty", "shared"]), default="forked", show_default=True)
@click.option(
    "--timeout",
    type=click.IntRange(1, MAX_SECONDS),
    default=1800,
    help="The task's deadline. Its last 120 s have no tools.",
)
@click.option("--id", "task_id", help="The task's id, if it is not to be generated.")
@click.option("--wait", "then_wait", is_flag=True, help="Also wait for it.")
@home_flag
@json_flag
def submit(
    name: str,
    description: str,
    workspace: Path | None,
    memory_mode: str,
    timeout: int,
    task_id: str | None,
    then_wait: bool,
    options: Options,
    as_json: bool,
) -> None:
    """Give the server in sandbox NAME a task, and print its id. A DESCRIPTION of `-` is read from standard input."""
    server = IsolatedServer.attach(name, options)
    text = _standard_input() if description == "-" else description
    task_id = server.submit(
        text, workspace_root=str(workspace or ""), memory_mode=memory_mode, timeout_sec=timeout, task_id=task_id
    )
    if then_wait:
        _show_result(server.wait_task(task_id, timeout + _OVERTIME), as_json)
    elif as_json:
        emit({"task_id": task_id})
    else:
        say(task_id)


@click.command()
@click.argument("name", type=NAME, shell_complete=sandbox_names)
@click.argument("task_id", type=NAME)
@click.option("--timeout", type=Amount(), default=2400, show_default=True, help="Seconds to wait.")
@home_flag
@json_flag
def wait(name: str, task_id: str, timeout: float, options: Options, as_json: bool) -> None:
    """Wait for a task, bring its workspace's changes back, and print its answer."""
    _show_result(IsolatedServer.attach(name, options).wait_task(task_id, timeout), as_json)


@click.command()
@click.argument("name", type=NAME, shell_complete=sandbox_names)
@click.argument("task_id", type=NAME)
@click.option("--cascade", is_flag=True, help="Stop its subtasks too.")
@click.option("--stop-policy", type=click.Choice(["immediate", "finalize_then_cancel"]), default="immediate")
@home_flag
@json_flag
def cancel(name: str, task_id: str, cascade: bool, stop_policy: str, options: Options, as_json: bool) -> None:
    """Stop a task."""
    answer = IsolatedServer.attach(name, options).cancel_task(task_id, cascade=cascade, stop_policy=stop_policy)
    _show_answer(answer, "stopping" if answer["status"] == 202 else "cancelled", as_json)


@click.command()
@click.argument("name", type=NAME, shell_complete=sandbox_names)
@click.argument("task_id", type=NAME)
@home_flag
@json_flag
def hurry(name: str, task_id: str, options: Options, as_json: bool) -> None:
    """Ask a task to finish soon."""
    _show_answer(IsolatedServer.attach(name, options).hurry_task(task_id), "asked to hurry", as_json)


def _standard_input() -> str:
    data = sys.stdin.buffer.read(_MOST_INPUT + 1) if sys.stdin else b""
    if len(data) > _MOST_INPUT:
        raise InputError(f"the description is longer than the limit of {_MOST_INPUT:,} bytes")
    try:
        return data.decode("utf-8-sig")
    except UnicodeError:
        raise InputError("the description on standard input is not UTF-8 text") from None


def _show_result(task: dict[str, Any], as_json: bool) -> None:
    if as_json:
        emit(task)
    else:
        say(" ".join(one_line(str(task[key])) for key in ("status", "reason_code", PAUSED) if task.get(key)), err=True)
        say(str(task.get("result") or ""))
    sys.exit(task["status"] != "completed")


def _show_answer(answer: dict[str, Any], success: str, as_json: bool) -> None:
    if as_json:
        emit(answer)
    if not 200 <= answer["status"] < 300:
        why = one_line(str(answer.get("error") or answer["body"].get("error") or answer["status"]))
        raise TaskRefused(f"the server refused: {why}") if 400 <= answer["status"] < 500 else SandboxError(why)
    if not as_json:
        say(success)
