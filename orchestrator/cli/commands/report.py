"""`orchestrator report`, and the report that ends a run."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from pydantic import TypeAdapter

from orchestrator.batch.report import Reports, words, write_reports
from orchestrator.cli.flags import Command, json_flag
from orchestrator.cli.main import INFRASTRUCTURE
from orchestrator.cli.output import emit, say, table
from orchestrator.cli.values import FOLDER
from orchestrator.options.sources import read_config, read_variables
from orchestrator.text import one_line

_GENERATIONS_SHOWN = 8


def _rate(text: str) -> float:
    text = text.strip()
    with suppress(ValueError):
        if 0 <= (rate := float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)) <= 1:
            return rate
    raise ValueError(f"{one_line(text, 40)!r} is not a rate from 0 to 1, like 0.8 or 80%")


def _gate_flag(name: str, **style: Any) -> Callable[[Command], Command]:
    """Like any option, it may come from a variable or the TOML file. To ignore it there would leave a gate open."""

    def stored(ctx: click.Context, param: click.Parameter, given: Any) -> Any:
        if given is not None:
            return given
        value = (read_config() | read_variables()).get(name)
        return None if value is None else param.type.convert(str(value), param, ctx)

    return click.option("--" + name.replace("_", "-"), name, default=None, callback=stored, **style)


min_pass_rate_flag = _gate_flag(
    "min_pass_rate",
    type=_rate,
    metavar="RATE",
    help="Exit 0 only if every task has a score and so many passed, as 0.8 or 80%.",
)


@click.command()
@click.argument("folders", metavar="DIR...", type=FOLDER, nargs=-1, required=True)
@click.option("--out", type=FOLDER, help="Write the reports here instead of into the last run folder.")
@min_pass_rate_flag
@_gate_flag(
    "fail_on_regression", is_flag=True, help="Exit 1 if the last run is worse than the first, beyond the noise."
)
@json_flag
def report(
    folders: tuple[Path, ...],
    out: Path | None,
    min_pass_rate: float | None,
    fail_on_regression: bool | None,
    as_json: bool,
) -> None:
    """Write a run's HTML, JUnit, CSV and Markdown reports, and its patches for SWE-bench.

    With several run folders, compare each with the first, and report on the last.
    """
    reports = write_reports(
        folders[-1],
        before=folders[:-1],
        out=out,
        min_pass_rate=min_pass_rate,
        fail_on_regression=bool(fail_on_regression),
    )
    _show(reports, as_json)
    if gate := reports.summary.gate:
        append_job_summary(reports)
        sys.exit(0 if gate.passed else INFRASTRUCTURE if gate.has_errors else 1)


def conclude(
    folder: Path, *, as_json: bool = False, min_pass_rate: float | None = None, stopped: bool = False
) -> Reports:
    """Write and print the reports of a run that has just ended, and add its summary to a GitHub Actions job."""
    reports = write_reports(folder, min_pass_rate=min_pass_rate, stopped=stopped)
    append_job_summary(reports)
    _show(reports, as_json)
    return reports


def append_job_summary(reports: Reports) -> None:
    if not (target := os.environ.get("GITHUB_STEP_SUMMARY")):
        return
    try:
        with open(target, "ab") as file:
            file.write(b"\n" + reports.markdown.read_bytes())
    except OSError as error:
        # The variable often reaches a container that its file does not. That must not fail a finished run.
        say(f"Warning: cannot add to the job summary {one_line(target)}: {error.strerror}", err=True)


def as_data(reports: Reports) -> dict[str, Any]:
    data: dict[str, Any] = TypeAdapter(Reports).dump_python(reports, mode="json")
    return data


def _show(reports: Reports, as_json: bool) -> None:
    if as_json:
        emit(as_data(reports))
        return
    lines = list(words.facts(reports.summary).items())
    lines += [("" if index else "Answered", line) for index, line in enumerate(words.uses(reports.summary))]
    lines += words.steps(reports.summary, _GENERATIONS_SHOWN).items()
    if comparison := reports.comparison:
        if ranking := words.ranking(comparison):
            table(ranking)
            say()
        lines.append(("Change", words.verdict(comparison)))
        lines += [(label, words.some(ids)) for label, ids in words.changes(comparison).items()]
        if comparison.differences:
            lines.append(("Differs in", words.some(list(comparison.differences))))
    if partial := reports.partial_predictions:
        lines.append(("Predictions", f"files that are not UTF-8 are left out for {words.some(partial)}"))
    if gate := reports.summary.gate:
        lines.append(("Gate", words.gate(gate)))
    table([*lines, ("Report", reports.page)])
