"""`up`, `rollback`, `logs`, `exec`, `down` and `gc`."""

import sys
from collections import deque
from pathlib import Path

import click

from orchestrator.cli.commands.ls import facts_of
from orchestrator.cli.completion import sandbox_names
from orchestrator.cli.flags import GroupedCommand, json_flag, option_flags
from orchestrator.cli.output import emit, list_done, say, table
from orchestrator.cli.values import FILE, NAME, Amount
from orchestrator.errors import InputError
from orchestrator.options.fields import Duration, Group, OptionalLocation, option
from orchestrator.ouroboros.options import LaunchOptions, Options
from orchestrator.ouroboros.rollback import roll_back
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.sandbox.cleanup import collect_garbage, side_by_side
from orchestrator.sandbox.handle import Handle, list_sandboxes
from orchestrator.snapshots.store import remove_abandoned_drafts

home_flag = option_flags(Options, only=["home"])


class Start(Group, frozen=True, title="Startup"):
    data_root: OptionalLocation = option(None, "Folder for the server's data. Without it, none is kept.", "no", "own")
    ready_timeout: Duration = option(180, "How long the server may take to become ready.", "no", "own")


class UpOptions(Start, LaunchOptions):
    @property
    def start(self) -> Start:
        return self.extract_group(Start)


@click.command(cls=GroupedCommand)
@option_flags(UpOptions)
@json_flag
def up(options: UpOptions, as_json: bool) -> None:
    """Start a server that runs until `down` or its time to live."""
    server = IsolatedServer(options.find_clone(), options.start.data_root, options.paths.settings, options=options)
    server.start(options.start.ready_timeout).detach()
    facts = facts_of(server.name, server.handle.record)
    if as_json:
        emit({**facts, "url": server.base_url, "attestation": server.attestation})
        return
    data = "temporary, removed by `down`" if server.handle.is_throwaway else server.data_root
    table([("name", server.name), ("url", f"{server.base_url}/"), ("data root", data), ("expires", facts["expires"])])


@click.command(cls=GroupedCommand)
@option_flags(UpOptions)
@json_flag
def rollback(options: UpOptions, as_json: bool) -> None:
    """Take the code in --data-root back to the newest commit that boots. Give the same options as to `up`."""
    if not options.start.data_root:
        raise InputError("no data root was named", hint="--data-root DIR")
    server = IsolatedServer(options.find_clone(), options.start.data_root, options.paths.settings, options=options)
    done = roll_back(server, options.start.ready_timeout)
    if as_json:
        emit(done and done.model_dump(mode="json"))
    elif done:
        say(f"{done.commit[:12]} did not boot: {done.cause}\n{done.output}\nthe next start runs {done.restored[:12]}")
    else:
        say("the server boots, so nothing was changed")


@click.command()
@click.argument("name", type=NAME, shell_complete=sandbox_names)
@click.option("--tail", type=click.IntRange(0, 1 << 30), help="Only the last lines.")
@click.option("--follow", "-f", is_flag=True, help="Go on until the sandbox ends.")
@click.option("--audit", is_flag=True, help="The gateway's record of calls, in place of the server's output.")
@home_flag
@json_flag
def logs(name: str, tail: int | None, follow: bool, audit: bool, options: Options, as_json: bool) -> None:
    """Print the output of sandbox NAME. The start of a name is enough."""
    handle = Handle.attach(name, options.state)
    calls = list(deque(handle.audit(), tail)) if audit else []
    if as_json:
        emit(calls if audit else handle.logs(tail).splitlines())
    elif audit:
        table([*([name.upper() for name in call] for call in calls[:1]), *(list(call.values()) for call in calls)])
    elif follow:
        for chunk in handle.containers["sandbox"].follow(tail):
            say(chunk.decode(errors="replace"), end=False)
    else:
        say(handle.logs(tail), end=False)


@click.command("exec", context_settings={"ignore_unknown_options": True})
@click.argument("name", type=NAME, shell_complete=sandbox_names)
@click.argument("command", nargs=-1, required=True)
@click.option("--cwd", metavar="DIR", help="Where to run it, inside the sandbox.")
@click.option("--timeout", type=Amount(above_zero=True), default=600, help="Seconds that it may take.")
@home_flag
@json_flag
def exec_(
    name: str, command: tuple[str, ...], cwd: str | None, timeout: float, options: Options, as_json: bool
) -> None:
    """Run COMMAND in sandbox NAME, and exit with its status. Put `--` before a command that has options."""
    done = Handle.attach(name, options.state).exec(
        command[0] if len(command) == 1 else command, cwd=cwd, timeout=timeout
    )
    if as_json:
        emit(vars(done))
    else:
        say(done.stdout, end=False)
        say(done.stderr, end=False, err=True)
    sys.exit(done.exit_code)


@click.command()
@click.argument("names", nargs=-1, type=NAME, shell_complete=sandbox_names)
@click.option("--all", "everything", is_flag=True, help="Every sandbox that `up` has started.")
@click.option("--bundle", type=FILE, help="First save the evolved commits here.")
@option_flags(Options, only=["home", "log_dir"])
@json_flag
def down(names: tuple[str, ...], everything: bool, bundle: Path | None, options: Options, as_json: bool) -> None:
    """Stop sandboxes, and remove all of them but a data root that you named."""
    if everything == bool(names) or (bundle and len(names) != 1):
        raise InputError("name the sandboxes to stop, or give --all; --bundle takes exactly one")
    handles = [Handle.attach(name, options.state) for name in names]
    handles += [handle for handle, _ in list_sandboxes(options.state) if handle.record.expires] if everything else []
    if bundle:
        handles[0].export_bundle(bundle)
    side_by_side(Handle.stop, handles)
    list_done("removed", [handle.name for handle in handles], as_json)


@click.command()
@home_flag
@json_flag
def gc(options: Options, as_json: bool) -> None:
    """Remove the containers, volumes and temporary data of sandboxes that have ended.

    Those of another state folder go too, once they have been stopped for ten minutes.
    """
    remove_abandoned_drafts(options.state.home)
    list_done("removed", collect_garbage(options.state), as_json)
