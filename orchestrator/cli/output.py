"""What commands print. Nothing from a user or a sandbox reaches the terminal as a control sequence."""

import json
from collections.abc import Iterable, Sequence

import click

from orchestrator.text import one_line, printable


def emit(data: object) -> None:
    click.echo(json.dumps(data, indent=2, default=str))


def say(text: str = "", *, err: bool = False, end: bool = True) -> None:
    click.echo(printable(text), err=err, nl=end)


def list_done(verb: str, names: Sequence[str], as_json: bool) -> None:
    if as_json:
        emit({verb: names})
    else:
        say("\n".join(f"{verb} {name}" for name in names) or f"nothing was {verb}")


def table(rows: Iterable[Sequence[object]]) -> None:
    """Print rows in columns. A heading is just the first row."""
    cells = [[one_line(str(cell), 400) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
