"""`ls`. It is typed often, so it imports nothing that starts or calls a server."""

from datetime import UTC, datetime
from typing import Any

import click

from orchestrator.cli.flags import json_flag, option_flags
from orchestrator.cli.output import emit, table
from orchestrator.files.tree import Tree
from orchestrator.options import SandboxOptions
from orchestrator.sandbox import data_root
from orchestrator.sandbox.record import Record, statuses


def _moment(seconds: float | None) -> str | None:
    return datetime.fromtimestamp(seconds, UTC).astimezone().isoformat(timespec="seconds") if seconds else None


def facts_of(name: str, record: Record) -> dict[str, Any]:
    return {
        "name": name,
        "port": record.port,
        "commit": data_root.head(Tree(record.data_folder)),
        "data_root": record.data_folder,
        "started": _moment(record.started),
        "expires": _moment(record.expires),
    }


@click.command()
@option_flags(SandboxOptions, only=["home"])
@json_flag
def ls(options: SandboxOptions, as_json: bool) -> None:
    """List your sandboxes on this engine."""
    rows = [
        {**facts_of(folder.name, record), "status": status, "url": record.base_url}
        for folder, record, status in statuses(options.state)
    ]
    if as_json:
        emit(rows)
        return
    ends = ("at the next `gc`" if r["status"] == "stopped" else r["expires"] or "with its controller" for r in rows)
    cells = [(r["name"], r["status"], r["port"], r["commit"][:8], end) for r, end in zip(rows, ends, strict=True)]
    table([("NAME", "STATUS", "PORT", "COMMIT", "EXPIRES"), *cells])
