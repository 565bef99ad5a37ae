"""Makes a task of each row of a task file."""

import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from orchestrator.agent import ServerFields
from orchestrator.batch.tasks import values
from orchestrator.batch.tasks.faults import Faults, quoted
from orchestrator.batch.tasks.file.names import SERVER, Columns, field_named, is_note, resembled, snake_case
from orchestrator.batch.tasks.file.rows import Number, Row
from orchestrator.batch.tasks.task import Task

MAX_UNKNOWN_FIELDS = 1_000
_REQUIRED = ("id", "description")


class TaskBuilder:
    """Holds what must be compared across rows."""

    def __init__(self, base: Path, faults: Faults, columns: Columns, server: ServerFields) -> None:
        self.tasks: list[Task] = []
        self.lines: dict[int, int] = {}  # by the identity of each task, since a faulty one may have no id
        self._base, self._faults, self._columns, self._server = base, faults, columns, server
        self._line_of_id: dict[str, int] = {}
        self._unknown: dict[str, int] = {}
        self._beside_a_check: set[str] = set()
        self.has_unused_expected = False
        self._real: Callable[[Path], Path] = cache(Path.resolve)
        self._path = cache(partial(values.path, base, self._real))
        self._parsers: dict[str, Callable[[object], object]] = {
            "id": partial(values.text, limit=values.MAX_ID),
            "description": lambda value: values.text(value, values.MAX_DESCRIPTION).strip(),
            "workspace": self._workspace,
            "setup": values.command,
            "check": values.command,
            "check_files": self._paths,
            "timeout": values.seconds,
            "tags": values.items,
            "editable": values.patterns,
            "solution": values.command,
            "image": partial(values.image, base),
            "expected": values.expected,
            "attachments": self._attachments,
        }

    def add(self, row: Row) -> None:
        given = self._named(row)
        fields: dict[str, Any] = {"server": self._server_fields(given, row)}
        if not values.is_nothing(given.get("check")) and not values.is_nothing(given.pop("expected", None)):
            self.has_unused_expected = True
        for name, parse in self._parsers.items():
            value = given.get(name)
            if name in _REQUIRED and (value is None or not str(value).strip()):
                self._faults.add(row.line, f"'{name}' is missing or empty")
            elif name in _REQUIRED or self._is_given(name, value, row):
                try:
                    fields[name] = parse(value)
                except ValueError as error:
                    self._faults.add(row.line, f"'{name}' {error}")
        if "id" in fields:
            if fields["id"] in self._line_of_id:
                first = self._line_of_id[fields["id"]]
                self._faults.add(row.line, f"the id {quoted(fields['id'])} is already used on line {first}")
            self._line_of_id.setdefault(fields["id"], row.line)
        # A faulty row fails the whole load, so its task is never seen.
        task = Task(**{"id": "", "description": "", **fields})
        if task.check_files and values.is_nothing(given.get("check")):
            self._faults.add(row.line, "'check_files' is given, but no 'check' to use them")
        places = [task.place_of(path) for path in task.check_files]
        if len(set(places)) < len(places):
            self._faults.add(row.line, "'check_files' has two entries of one name, which would overwrite each other")
        try:
            values.attachments(task.attachments, task.workspace)
        except ValueError as error:
            self._faults.add(row.line, f"'attachments' {error}")
        self.tasks.append(task)
        self.lines[id(task)] = row.line

    def _server_fields(self, given: dict[str, object], row: Row) -> dict[str, object]:
        pairs = [
            (name.removeprefix(SERVER), values.plain(value))
            for name, value in given.items()
            if name.startswith(SERVER) and (row.is_json or not values.is_nothing(value))
        ]
        try:
            pairs += [] if values.is_nothing(given.get("server")) else values.server_pairs(given["server"])
            return values.server(pairs, self._server) if pairs else {}
        except ValueError as error:
            self._faults.add(row.line, f"'server' {error}")
            return {}

    def _is_given(self, name: str, value: object, row: Row) -> bool:
        """A word such as NA stands for an empty cell, except where it can be seen to be meant."""
        if not values.is_nothing(value):
            return True
        if not (isinstance(value, str) and value.strip()) or isinstance(value, Number):
            return False
        if name == "expected":
            return value.strip() not in ("-", "\\N", "#N/A")
        if name in ("workspace", "check_files", "attachments"):
            return (os.path.isdir if name == "workspace" else os.path.exists)(self._base / value.strip())
        return row.is_json and name in ("tags", "editable")

    def ignored_fields(self) -> list[str]:
        """The unknown fields that can be passed over. One that stands where other tasks have a check cannot."""
        some_checked = any(task.is_checked for task in self.tasks)
        for name, line in self._unknown.items():
            if some_checked and name not in self._beside_a_check:
                self._faults.add(
                    line,
                    f"unknown field {quoted(name)} on a task without 'check'; "
                    f"name it 'check' if it is one, or {quoted('_' + name)} to have it ignored",
                )
        return list(self._unknown)

    def _named(self, row: Row) -> dict[str, object]:
        given: dict[str, object] = {}
        unknown = []
        for name, value in self._columns.renamed(row.values):
            if (field := field_named(name)) in given:
                self._faults.add(row.line, f"'{field}' is given twice")
            elif field:
                given[field] = value
            elif not is_note(name):
                unknown.append((name, value))
        for name, value in unknown:
            meant = _meant(name, given)
            own = snake_case(name)
            ignore = f"If not, name it {quoted('_' + name)}"
            if own in self._server.names and not values.is_nothing(value):
                advice = f"put it inside 'server', or give --field {quoted(f'{SERVER}{own}={name}')}"
                advice += f"; to have it ignored, --field {quoted(f'_{own}={name}')}"
                self._faults.add(row.line, f"{quoted(name)} is one of the server's own fields; {advice}")
            elif meant and not values.is_nothing(value):
                advice = (
                    f"did you mean '{meant}'? {ignore}. If so, --field {quoted(f'{meant}={name}')} reads it as it is"
                )
                self._faults.add(row.line, f"unknown field {quoted(name)}; {advice}")
            elif not values.is_nothing(value):
                self._unknown.setdefault(name, row.line)
                if "check" in given or "expected" in given:
                    self._beside_a_check.add(name)
            if len(self._unknown) > MAX_UNKNOWN_FIELDS:
                raise self._faults.fatal(row.line, f"there are more than {MAX_UNKNOWN_FIELDS:,} unknown fields")
        return given

    def _workspace(self, value: object) -> Path:
        folder = self._path(values.text(value, values.MAX_COMMAND).strip())
        if not folder.is_dir():
            raise ValueError(f"{quoted(value)} is not a folder")
        return self._real(folder) if folder.is_symlink() else folder

    def _attachments(self, value: object) -> tuple[Path, ...]:
        """A column of a public file has one name, which may hold a comma."""
        is_one = isinstance(value, str) and os.path.isfile(self._base / values.text(value, values.MAX_COMMAND).strip())
        return self._paths([value] if is_one else value)

    def _paths(self, value: object) -> tuple[Path, ...]:
        paths, problems = [], []
        for written in values.items(value):
            try:
                paths.append(self._path(written))
            except ValueError as error:
                problems.append(str(error))
        if problems:
            raise ValueError("; ".join(problems))
        return tuple(paths)


def _meant(name: str, given: dict[str, object]) -> str | None:
    """The field that the task lacks, and that an unknown `name` was probably meant to be."""
    meant = resembled(name)
    # Beside a check, an `answer` or a `filename` is a note on the task.
    is_moot = meant in ("expected", "attachments") and not values.is_nothing(given.get("check"))
    return meant if meant and not is_moot and values.is_nothing(given.get(meant)) else None
