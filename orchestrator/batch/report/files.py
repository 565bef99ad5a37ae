"""Writes the reports of a run, or of several runs compared."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import TextIO

from orchestrator.batch.report.comparison import Comparison, compare
from orchestrator.batch.report.exports import (
    PREDICTIONS,
    has_patches,
    markdown,
    predicted,
    write_csv,
    write_junit,
    write_predictions,
)
from orchestrator.batch.report.gate import decide
from orchestrator.batch.report.page import write_page
from orchestrator.batch.report.summary import Run, Summary, read_run, summarize
from orchestrator.errors import InputError
from orchestrator.files import durable

_Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Reports:
    """The figures and the file paths that `write_reports` produced.

    Attributes:
        summary: The run's figures.
        comparison: The comparison with earlier runs, or None if there are none.
        page: The HTML report.
        markdown: The Markdown summary.
        junit: The JUnit XML file.
        csv: The CSV file.
        predictions: A SWE-bench predictions file for each repeat. Empty if no attempt has a patch.
        partial_predictions: The ids of tasks whose prediction omits a file that is not UTF-8.
    """

    summary: Summary
    comparison: Comparison | None
    page: Path
    markdown: Path
    junit: Path
    csv: Path
    predictions: list[Path]
    # The tasks whose prediction lacks a file that is not UTF-8.
    partial_predictions: list[str]


def write_reports(
    folder: _Path,
    *,
    before: _Path | Sequence[_Path] | None = None,
    out: _Path | None = None,
    min_pass_rate: float | None = None,
    fail_on_regression: bool = False,
    stopped: bool = False,
) -> Reports:
    """Write the HTML, Markdown, JUnit and CSV reports of a run.

    Args:
        folder: The run directory.
        before: One or more earlier run directories. The run is compared with the first.
        out: The output directory. The default is `folder`.
        min_pass_rate: The pass rate, from 0 to 1, that `summary.gate` requires.
        fail_on_regression: Make `summary.gate` fail on a significant drop from the first run in `before`.
        stopped: Set this if the run ended early. `summary.gate` then fails.

    Returns:
        The figures, and the paths of the files.

    Raises:
        InputError: A directory is not a valid run, `min_pass_rate` is out of range, or `fail_on_regression` is set
            without `before`.
    """
    folders = [before] if isinstance(before, str | os.PathLike) else list(before or ())
    if fail_on_regression and not folders:
        raise InputError("a regression needs an earlier run to compare with", hint="report EARLIER_DIR DIR")
    if min_pass_rate is not None and not 0 <= min_pass_rate <= 1:
        raise InputError(f"the least pass rate must be from 0 to 1, not {min_pass_rate}")
    *earlier, run = _told_apart([read_run(Path(each)) for each in (*folders, folder)])
    comparison = compare(*earlier, run) if earlier else None
    summary = comparison.after if comparison else summarize(run)
    if fail_on_regression or min_pass_rate is not None:
        against = (earlier[0], comparison) if comparison and fail_on_regression else None
        summary = replace(summary, gate=decide(run, summary, min_pass_rate, against, stopped))
    names = ("comparison.html", "comparison.md") if comparison else ("report.html", "summary.md")
    place = Path(out or folder)
    page, text, junit, table = (place / name for name in (*names, "junit.xml", "results.csv"))
    with _replacing(page) as file:
        write_page(file, run, summary, earlier[0] if earlier else None, comparison)
    with _replacing(text) as file:
        file.write(markdown(run, summary, comparison))
    with _replacing(junit) as file:
        write_junit(run, summary, file)
    with _replacing(table) as file:
        write_csv(run, file)
    predictions, partial = [], []
    # A file of an earlier report must not go on showing patches that no longer stand.
    if has_patches(run) or (place / PREDICTIONS).exists():
        for name, attempts in predicted(run).items():
            predictions.append(place / name)
            with _replacing(place / name) as file:
                partial += write_predictions(run, attempts, file)
    return Reports(summary, comparison, page, text, junit, table, predictions, partial)


def _told_apart(runs: list[Run]) -> list[Run]:
    """Each is named by as much of the end of its path as it takes."""
    paths = [run.folder.resolve().parts for run in runs]
    length = next(n for n in count(1) if len({path[-n:] for path in paths}) == len(set(paths)))
    return [replace(run, name=str(Path(*path[-length:]))) for run, path in zip(runs, paths, strict=True)]


@contextmanager
def _replacing(path: Path) -> Iterator[TextIO]:
    """A reader sees the old file or the whole new one, also while a run and `report` write at once."""
    with durable.writing(path, hint="report --out ANOTHER_FOLDER") as file:
        yield (text := io.TextIOWrapper(file, "utf-8", newline=""))
        text.detach()
