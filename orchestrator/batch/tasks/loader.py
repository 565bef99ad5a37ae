"""Reads a task file, and checks all of it before anything starts."""

import bz2
import gzip
import io
import logging
import lzma
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from orchestrator.agent import ANY_FIELDS, ServerFields
from orchestrator.batch.tasks import shell
from orchestrator.batch.tasks.faults import Faults, quoted
from orchestrator.batch.tasks.file.builder import TaskBuilder
from orchestrator.batch.tasks.file.names import Columns
from orchestrator.batch.tasks.file.rows import Row, json_rows, table_rows
from orchestrator.batch.tasks.harbor import load_folder
from orchestrator.batch.tasks.task import Task
from orchestrator.errors import InputError
from orchestrator.text import one_line

MAX_CHARACTERS = 256_000_000
MAX_LINES = 5_000_000
MAX_TASKS = 200_000
# By how a file starts, since a download often has lost its suffix or its packing.
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_PACKED_SUFFIXES = (".gz", ".bz2", ".xz")
_NOT_READ = {
    b"PK\x03\x04": "a zip archive or a spreadsheet; unpack it, or save it as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "a spreadsheet; save it as CSV UTF-8",
    b"PAR1": "a Parquet file; save it as JSON Lines",
    b"ARROW1": "an Arrow file; save it as JSON Lines",
    b"\x28\xb5\x2f\xfd": "packed with zstd; unpack it",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
}
_THOUSANDS = re.compile(r"[-$]{0,2}\d{1,3}(,\d{3}){1,9}(\.\d{1,20})?")

log = logging.getLogger(__name__)


def load_tasks(
    path: str | os.PathLike[str],
    *,
    scored: Collection[str] = (),
    fields: Mapping[str, str] = {},
    server: ServerFields = ANY_FIELDS,
    variables: Mapping[str, str] = {},
) -> list[Task]:
    """Read and validate a task file, or a directory of Harbor tasks.

    Args:
        path: A JSON, JSON Lines, CSV or TSV file, which may be compressed, or a directory.
        scored: The ids of tasks that already have a score. Their commands are not validated again.
        fields: The file's column name for each task field, as in `{"id": "task_id"}`.
        server: The fields that the agent accepts in a task's `server`. By default, any field is accepted.
        variables: The values of `${NAME}` references in Harbor's files.

    Returns:
        The tasks, in order.

    Raises:
        InputError: The file is unreadable or has invalid tasks. One error lists all of them.
    """
    if os.path.isdir(file := Path(path)):
        return load_folder(file, variables)
    faults, columns = Faults(file), Columns(fields)
    builder = TaskBuilder(file.absolute().parent, faults, columns, server)
    for count, row in enumerate(_rows(file, faults, columns), 1):
        if count > MAX_TASKS:
            raise faults.fatal(row.line, f"there are more than the limit of {MAX_TASKS:,} tasks")
        builder.add(row)
    for mapping in columns.missing() if builder.tasks else ():
        faults.add(1, f"--field {quoted(mapping)} names a column that no task has")
    ignored = builder.ignored_fields()
    for task, fault in shell.faults_in([task for task in builder.tasks if task.id not in scored], shell.host_bash()):
        faults.add(builder.lines[id(task)], fault)
    faults.raise_any()
    if not builder.tasks:
        raise InputError(f"task file {one_line(str(file))} holds no tasks")
    if ignored:
        log.warning(
            "%s: ignoring the unknown fields %s", one_line(file.name), one_line(", ".join(map(quoted, ignored)))
        )
    if builder.has_unused_expected:
        log.warning("%s: ignoring 'expected' on tasks that have a 'check'", one_line(file.name))
    if grouped := [task for task in builder.tasks if _THOUSANDS.fullmatch(task.expected)]:
        log.warning(
            "%s: an 'expected' such as %s is compared as a list; if it is one number, remove the commas (%s)",
            one_line(file.name),
            quoted(grouped[0].expected),
            one_line(", ".join(task.id for task in grouped), 100),
        )
    return builder.tasks


def _rows(file: Path, faults: Faults, columns: Columns) -> Iterator[Row]:
    lines = _lines(file, faults)
    first = next((line.lstrip() for line in lines if line.strip()), "")
    if not first:
        return iter(())
    suffix = Path(file.stem if file.suffix.lower() in _PACKED_SUFFIXES else file).suffix.lower()
    is_json = "json" in suffix or (suffix not in (".csv", ".tsv") and first[0] in "[{")
    return json_rows(lines, faults) if is_json else table_rows(lines, faults, columns)


@contextmanager
def _opened(file: Path) -> Iterator[TextIO]:
    with file.open("rb") as raw:
        if file.name == "task.toml":
            raise InputError(f"{one_line(str(file))} is part of a task folder", hint="name the folder")
        start = raw.peek(512)
        if kind := next((kind for mark, kind in _NOT_READ.items() if start.startswith(mark)), None):
            raise InputError(f"task file {one_line(str(file))} is {kind}")
        unpack = next((unpack for mark, unpack in _UNPACKERS.items() if start.startswith(mark)), None)
        with io.TextIOWrapper(unpack(raw) if unpack else raw, "utf-8-sig", "surrogateescape") as stream:
            yield stream


def _lines(file: Path, faults: Faults) -> list[str]:
    lines: list[str] = []
    room = MAX_CHARACTERS
    try:
        with _opened(file) as stream:
            while line := stream.readline(room + 1):
                # Joining files with `cat` leaves the byte-order mark of each.
                lines.append(line.removeprefix("\ufeff"))
                room -= len(line)
                if room < 0 or len(lines) > MAX_LINES:
                    raise faults.fatal(
                        len(lines),
                        f"the file is past the limit of {MAX_CHARACTERS:,} characters or {MAX_LINES:,} lines",
                    )
                if line[257:262] == "ustar" and "\0" in line:
                    raise InputError(f"task file {one_line(str(file))} is a tar archive; unpack it")
                if "\0" in line or (not line.isascii() and re.search("[\udc80-\udcff]", line)):
                    raise faults.fatal(len(lines), "not UTF-8 text; save the file as UTF-8 (in Excel: CSV UTF-8)")
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        why = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise InputError(f"cannot read task file {one_line(str(file))}: {why}") from error
    return lines
