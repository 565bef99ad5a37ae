"""`restore`: lists, restores and removes what was kept of workspaces."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

from orchestrator.cli.commands.sandboxes import home_flag
from orchestrator.cli.flags import json_flag
from orchestrator.cli.output import emit, list_done, say, table
from orchestrator.errors import InputError
from orchestrator.files.tree import remove_tree
from orchestrator.ouroboros.options import Options
from orchestrator.text import one_line
from orchestrator.workspace import restore as restoring
from orchestrator.workspace.copy import Workspace
from orchestrator.workspace.kept import UNCHECKED, Kept


def _facts(kept: Kept) -> dict[str, Any]:
    holds = {
        f"a task's changes ({kept.files} written, {len(kept.deleted)} deleted)": kept.pending,
        f"your files ({kept.files})": kept.files and not kept.pending,
        "commits": kept.commits,
        f"held back ({len(kept.held_back)})": kept.held_back,
        "a whole copy": (kept.path / UNCHECKED).exists(),
    }
    return {
        "id": kept.id,
        "created": datetime.fromtimestamp(kept.created, UTC).astimezone().isoformat(timespec="seconds"),
        "workspace": kept.origin,
        "sandbox": kept.sandbox,
        "holds": [what for what, has in holds.items() if has],
        "path": kept.path,
        "fetch": kept.fetch_commands(),
    }


def _list(everything: list[Kept], as_json: bool) -> None:
    rows = [_facts(kept) for kept in everything]
    if as_json:
        emit(rows)
    elif rows:
        cells = [(row["id"], row["created"], row["workspace"] or "", ", ".join(row["holds"])) for row in rows]
        table([("ID", "KEPT", "WORKSPACE", "HOLDS"), *cells])
    else:
        say("nothing is kept")


def _show(kept: Kept, as_json: bool) -> None:
    files = restoring.kept_paths(kept)
    if as_json:
        emit(_facts(kept) | {"files": files, "deleted": kept.deleted, "held_back": kept.held_back})
        return
    say("\n".join(kept.describe()))
    rows = [*(("file", path, "") for path in files), *(("deleted", path, "") for path in kept.deleted)]
    table([*rows, *(("held back", path, what) for path, what in kept.held_back.items())])


@click.command()
@click.argument("name", metavar="[ID]", required=False)
@click.argument("paths", nargs=-1)
@click.option("--show", is_flag=True, help="List what ID holds, and change nothing.")
@click.option("--to", type=click.Path(path_type=Path), help="Restore into this folder, in place of the workspace.")
@click.option("--remove", is_flag=True, help="Delete ID, and any further ids, for good.")
@home_flag
@json_flag
def restore(
    name: str | None, paths: tuple[str, ...], show: bool, to: Path | None, remove: bool, options: Options, as_json: bool
) -> None:
    """List what was kept of workspaces, or put the files of ID back: all of them, or PATHS within the workspace.

    Whatever that replaces is kept in its turn.
    """
    modes = show + remove + (to is not None)
    if modes > 1 or (modes and name is None) or (show and paths):
        raise InputError("give an id and at most one of --show, --to and --remove; --show takes no paths")
    home = options.state.home
    if name is None:
        _list(Kept.all(home), as_json)
        if any(Workspace.all_in(folder) for folder in home.glob("sandboxes/*/*/")):
            options.state.note(
                "a sandbox still holds a workspace; if it has ended, `orchestrator gc` keeps its changes"
            )
    elif remove:
        chosen = [Kept.named(home, each) for each in (name, *paths)]
        for kept in chosen:
            remove_tree(kept.path)
        list_done("removed", [kept.id for kept in chosen], as_json)
    elif show:
        _show(Kept.named(home, name), as_json)
    else:
        _restore(Kept.named(home, name), paths, to, as_json)


def _restore(kept: Kept, paths: tuple[str, ...], to: Path | None, as_json: bool) -> None:
    done = restoring.restore(kept, paths, to)
    if as_json:
        emit(done | {"fetch": kept.fetch_commands()})
    else:
        say(f"{len(done['written'])} written and {len(done['deleted'])} deleted in {to or kept.origin}")
        for line in kept.describe()[bool(kept.files or kept.pending) :]:
            say(line)
    if refused := done["refused"]:
        raise InputError(
            f"{len(refused)} path(s) could not be written, such as {one_line(refused[0])}",
            hint="restore them into an empty folder with --to",
        )
