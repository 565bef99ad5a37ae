"""`snapshot`: save, ls, rm, export, import, bundle and patch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from orchestrator.cli.commands.sandboxes import UpOptions, home_flag
from orchestrator.cli.completion import sandbox_names
from orchestrator.cli.flags import json_flag, option_flags
from orchestrator.cli.output import emit, say, table
from orchestrator.cli.values import FILE, FOLDER, NAME
from orchestrator.errors import InputError
from orchestrator.ouroboros.boot.inputs import named_path
from orchestrator.ouroboros.options import Options
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.snapshots import store
from orchestrator.snapshots.snapshot import Snapshot, locate

name_flag = click.option("--name", type=NAME, help="What to call the snapshot.")
folder_flag = click.option("--folder", type=FOLDER, help="A folder of snapshots other than ours.")


class SavesByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        args = ["ls", *args[1:]] if args[:1] == ["list"] else args
        implied = args and args[0] not in (*self.commands, *ctx.help_option_names)
        return super().parse_args(ctx, ["save", *args] if implied else args)


@click.group(cls=SavesByDefault)
def snapshot() -> None:
    """Save a server's repo and data, to start others from. `snapshot SANDBOX` is short for `snapshot save SANDBOX`."""


def _reference(name: str) -> str:
    """A name stays text, since a `Path` would not be looked for among ours."""
    named_path("snapshot", name)
    return name


def _facts(saved: Snapshot) -> dict[str, Any]:
    return {**saved.identity(), "clone_head": saved.manifest.clone_head, "path": saved.path}


def _show(saved: Snapshot, folder: Path | None, as_json: bool) -> None:
    """Print what `--snapshot` takes."""
    if as_json:
        emit(_facts(saved))
    else:
        say(str(saved.path) if folder else saved.name)


@snapshot.command()
@click.argument("sandbox", required=False, type=NAME, shell_complete=sandbox_names)
@name_flag
@folder_flag
@option_flags(UpOptions, only=["data_root", "repo", "snapshot", "settings", "untracked", "home"])
@json_flag
def save(sandbox: str | None, name: str | None, folder: Path | None, options: UpOptions, as_json: bool) -> None:
    """Save SANDBOX, which goes on running, or else --data-root with its --repo. Print the snapshot's name."""
    if sandbox:
        server = IsolatedServer.attach(sandbox, options)
    elif options.start.data_root:
        server = IsolatedServer(options.find_clone(), options.start.data_root, options.paths.settings, options=options)
    else:
        raise InputError("name a sandbox, or give --data-root and --repo", hint="`orchestrator ls`")
    _show(server.snapshot(name, folder=folder), folder, as_json)


@snapshot.command()
@folder_flag
@home_flag
@json_flag
def ls(folder: Path | None, options: Options, as_json: bool) -> None:
    """List snapshots, oldest first."""
    found = Snapshot.all(options, folder=folder)
    if as_json:
        emit([_facts(saved) for saved in found])
        return
    rows = [
        (each.name, f"{each.manifest.created.astimezone():%F %T}", each.head[:8], each.manifest.clone_head[:8])
        for each in found
    ]
    table([("NAME", "CREATED", "COMMIT", "GREW FROM"), *rows])


@snapshot.command()
@click.argument("names", type=NAME, nargs=-1, required=True)
@home_flag
def rm(names: tuple[str, ...], options: Options) -> None:
    """Remove snapshots, by name or folder."""
    paths = [locate(_reference(name), options) for name in names]
    for path in paths:
        if path.is_file():
            raise InputError(f"{path} is a file, not a saved snapshot", hint="`orchestrator snapshot ls`")
        # One of ours may be damaged. Any other folder has to prove that it is a snapshot.
        if path.parent != store.store_of(options.state.home):
            Snapshot.open(path, options)
    for path in paths:
        store.remove(path)
        say(f"removed {path.name}")


@snapshot.command("import")
@click.argument("file", type=FILE)
@name_flag
@folder_flag
@home_flag
@json_flag
def import_(file: Path, name: str | None, folder: Path | None, options: Options, as_json: bool) -> None:
    """Add a snapshot from a FILE that `export` wrote."""
    _show(Snapshot.import_file(file, name, folder=folder, options=options), folder, as_json)


def _add_writer(command: str, write: Callable[[Snapshot, Path], Path], summary: str) -> None:
    @snapshot.command(command, help=summary)
    @click.argument("name", type=NAME)
    @click.argument("file", type=FILE)
    @home_flag
    def run(name: str, file: Path, options: Options) -> None:
        say(str(write(Snapshot.open(_reference(name), options), file)))


_add_writer("export", Snapshot.export, "Write snapshot NAME as one FILE, for another machine.")
_add_writer("bundle", Snapshot.export_bundle, "Write the evolved commits of snapshot NAME as a git bundle.")
_add_writer("patch", Snapshot.export_patch, "Write the evolved commits of snapshot NAME as patches for `git am`.")
