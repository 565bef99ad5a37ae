"""Splits the lines of a task file into rows of named values."""

import csv
import json
import logging
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from orchestrator.batch.tasks.faults import Faults
from orchestrator.batch.tasks.file.names import Columns, field_named

MAX_DEPTH = 100
HEADER_WITHIN = 50
_TOO_DEEP = f"values are nested more than {MAX_DEPTH} deep"
_SPACE = re.compile(r"(?:\s+|(?://|#).*)*+")
_SEPARATORS = ",\t;|"

log = logging.getLogger(__name__)


class Row(NamedTuple):
    line: int
    values: Sequence[tuple[str, object]]
    is_json: bool = False


class Number(str):
    """A JSON number, as written: 1.10 and 1e3 are ids, too."""


# Objects become tuples of pairs, which keeps a repeated name visible.
_JSON = json.JSONDecoder(
    parse_int=Number, parse_float=Number, parse_constant=Number, object_pairs_hook=tuple, strict=False
)


def json_rows(lines: list[str], faults: Faults) -> Iterator[Row]:
    """The objects of JSON Lines, of an array, or of a series of indented objects."""
    first = next((line.strip() for line in lines if not _SPACE.fullmatch(line)), "")
    if first == "{" or first.startswith("["):
        yield from _objects("".join(lines), 1, faults)
        return
    for number, line in enumerate(lines, 1):
        yield from _objects(line.rstrip(), number, faults)


def _objects(text: str, first_line: int, faults: Faults) -> Iterator[Row]:
    line, counted = first_line, 0
    try:
        for start, value in _values(text):
            line += text.count("\n", counted, start)
            counted = start
            if not isinstance(value, tuple):
                faults.add(line, 'a task must be an object, such as {"id": "a", "description": "..."}')
            elif _too_deep(value):
                faults.add(line, _TOO_DEEP)
            else:
                yield Row(line, value, is_json=True)
    except json.JSONDecodeError as error:
        faults.add(first_line + error.lineno - 1, f"not valid JSON at column {error.colno}: {error.msg}")
    except RecursionError:
        faults.add(line, _TOO_DEEP)


def _values(text: str) -> Iterator[tuple[int, object]]:
    """Each top-level value or array item with its offset, which json.loads would not give."""

    def skip(at: int, token: str = "") -> int:
        match = _SPACE.match(text, at + len(token) if text.startswith(token, at) else at)
        return match.end() if match else at

    at = skip(0)
    in_array = text.startswith("[", at)
    at = skip(at, "[")
    while at < len(text) and not (in_array and text[at] == "]"):
        value, end = _JSON.raw_decode(text, at)
        yield at, value
        at = skip(skip(end), ",")
    if in_array and at == len(text):
        raise json.JSONDecodeError("the array is never closed; is the file cut short?", text, len(text.rstrip()))
    if in_array and skip(at, "]") < len(text):
        raise json.JSONDecodeError("text follows the end of the array", text, skip(at, "]"))


def _too_deep(pairs: tuple[tuple[str, object], ...]) -> bool:
    level: list[object] = [pairs]
    for _ in range(MAX_DEPTH + 1):
        level = [
            item[1] if isinstance(of, tuple) else item for of in level if isinstance(of, list | tuple) for item in of
        ]
        if not level:
            return False
    return True


def table_rows(lines: list[str], faults: Faults, columns: Columns) -> Iterator[Row]:
    """The rows below the header of a CSV or TSV file."""
    # The limit is process-wide, so it is only ever raised. Ours are checked by field.
    csv.field_size_limit(max(csv.field_size_limit(), sum(map(len, lines))))
    start, separator = _find_header(lines, faults, columns)
    records = _records(lines, start, separator, faults)
    _, header = next(records, (0, []))
    # Some exporters end every row with a separator. On a few rows only, it means that a cell was split in two.
    widths: dict[int, list[int]] = {}
    for line, cells in records:
        if cells == header:
            continue
        widths.setdefault(len(cells), []).append(line)
        if any(cells[len(header) :]) or any(
            cell for name, cell in zip(header[1:], cells[1:], strict=False) if not name
        ):
            faults.add(line, _split_cell(separator))
            widths[len(cells)].pop()
            continue
        yield Row(line, [(name, cell) for name, cell in zip(header, cells + [""] * len(header), strict=False) if name])
    widths = {width: found for width, found in widths.items() if found}
    # Leaving off empty cells is ordinary, but an unquoted line break looks the same and would cut a task in two.
    if short := [found[0] for width, found in widths.items() if any(header[width:])]:
        log.warning(
            "line %d of the task file has fewer cells than the header; missing cells count as empty", min(short)
        )
    for width, found in widths.items():
        if width > max(len(header), min(widths)):
            for line in found:
                faults.add(line, _split_cell(separator))


def _split_cell(separator: str) -> str:
    return f"there are more cells than named columns; put double quotes around text that holds {separator!r}"


def _find_header(lines: list[str], faults: Faults, columns: Columns) -> tuple[int, str]:
    """The first line that names both required columns, and the separator that makes it do so."""
    for index, line in islice(((i, line) for i, line in enumerate(lines) if line.strip()), HEADER_WITHIN):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True))
            if {"id", "description"} <= {
                field_named(name) for name, _ in columns.renamed((cell, "") for cell in cells)
            }:
                return index, separator
    remedy = "if yours have other names, give --field id=NAME --field description=NAME"
    raise faults.fatal(
        1, f"none of the first {HEADER_WITHIN} rows is a header with the columns 'id' and 'description'; {remedy}"
    )


def _records(lines: list[str], start: int, separator: str, faults: Faults) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(islice(lines, start, None), delimiter=separator, skipinitialspace=True, strict=True)
    while (line := start + reader.line_num + 1) <= len(lines):
        try:
            cells = [cell.strip() for cell in next(reader)]
        except csv.Error:
            faults.add(line, 'a cell that starts with " must end with one, and each " inside it must be doubled')
        else:
            if any(cells):
                yield line, cells
