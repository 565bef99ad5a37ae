"""The `orchestrator` command. A subcommand's module is imported only when it is used."""

import gc
import os
import re
import sys
from importlib import import_module
from typing import Any

import click

from orchestrator.errors import InputError, OrchestratorError, require_posix
from orchestrator.text import printable

# Each command's module, and its line in `--help`.
COMMANDS = {
    "demo": ("demo", "See the main job done, with no key."),
    "doctor": ("doctor", "Check this machine by running a real sandbox."),
    "plan": ("plan", "Show what a server would be given, and why."),
    "run": ("run", "Run a file or folder of tasks as a benchmark."),
    "validate": ("run", "Try a benchmark's tasks with their solutions, and with no work."),
    "report": ("report", "Write a run's report, or compare runs."),
    "view": ("view", "Look through a run's attempts in a browser."),
    "show": ("view", "Print one attempt of a run."),
    "up": ("sandboxes", "Start a server that outlives this command."),
    "ls": ("ls", "List sandboxes."),
    "logs": ("sandboxes", "Print a sandbox's output."),
    "exec": ("sandboxes", "Run a command in a sandbox."),
    "submit": ("tasks", "Give a server a task."),
    "wait": ("tasks", "Wait for a task and bring its workspace back."),
    "cancel": ("tasks", "Stop a task."),
    "hurry": ("tasks", "Ask a task to finish soon."),
    "restore": ("restore", "List and restore what was kept of workspaces."),
    "snapshot": ("snapshot", "Save, list, move and remove snapshots of servers."),
    "rollback": ("sandboxes", "Take a data root back to the last commit that boots."),
    "down": ("sandboxes", "Stop and remove sandboxes."),
    "image": ("image", "Build, list and prune images."),
    "gc": ("sandboxes", "Remove what dead controllers left behind."),
}
BAD_INPUT, INFRASTRUCTURE, INTERRUPTED = 2, 3, 130


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        # Imports are most of a short command, and all that they make stays until its end.
        gc.disable()
        try:
            members = vars(import_module(f"orchestrator.cli.commands.{COMMANDS[cmd_name][0]}")).values()
        finally:
            gc.freeze()
            gc.enable()
        return next(each for each in members if isinstance(each, click.Command) and each.name == cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Arguments go on as JSON. One may hold a key, so it is not quoted.
        for number, argument in enumerate(() if ctx.resilient_parsing else args, 1):
            if re.search("[\0\ud800-\udfff]", argument):
                ctx.fail(f"argument {number} is not UTF-8 text; if it is a path, rename the file or folder")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            require_posix()
            return super().invoke(ctx)
        except KeyboardInterrupt:
            sys.exit(INTERRUPTED)
        except BrokenPipeError:
            raise
        except (OrchestratorError, OSError) as error:
            click.echo(f"Error: {printable(str(error))}", err=True)
            sys.exit(BAD_INPUT if isinstance(error, InputError) else INFRASTRUCTURE)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.option("--config", metavar="FILE", help="A TOML file of options, in place of the user's own.")
@click.version_option(package_name="orchestrator")
def main(config: str | None) -> None:
    """Run throwaway Ouroboros servers in sealed containers.

    Exit status: 0 fine, 1 a task failed or timed out, 2 bad input, 3 infrastructure.
    """
    if config:
        os.environ["ORCHESTRATOR_CONFIG"] = config
