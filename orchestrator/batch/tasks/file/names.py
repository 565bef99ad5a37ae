"""Field names as people write them."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from functools import lru_cache

from orchestrator.batch.tasks.faults import quoted
from orchestrator.batch.tasks.task import Task
from orchestrator.errors import InputError

FIELDS = tuple(field.name for field in dataclasses.fields(Task) if field.name not in ("folder", "variables"))
_BY_LETTERS = {field.replace("_", ""): field for field in FIELDS}
SERVER = "server."
_NOTES = frozenset({"note", "notes", "comment", "comments", "metadata", "meta", "title"})
# What other harnesses call the same things.
_SYNONYMS = {
    "id": "taskid instanceid name",
    "description": "prompt instruction instructions question input problemstatement desc task",
    "workspace": "workdir workspaceroot cwd dir directory folder",
    "setup": "install prepare before init",
    "check": "test tests verify verifier validate grader eval evaluate scorer assert",
    "check_files": "testfiles hiddenfiles files",
    "timeout": "timelimit deadline maxtime",
    "tags": "labels",
    "expected": "answer finalanswer expectedanswer target groundtruth",
    "attachments": "filename",
}
_LOOKALIKES = _BY_LETTERS | {word: field for field, words in _SYNONYMS.items() for word in words.split()}


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name[:200].casefold())


def snake_case(name: str) -> str:
    return re.sub(r"[\s-]", "_", name.strip().lower())


@lru_cache(maxsize=1024)
def field_named(name: str) -> str | None:
    """The field that `name` spells, whatever its case and spacing. One of the server's is `server.NAME`."""
    if name[: len(SERVER)].lower() == SERVER:
        return SERVER + snake_case(name[len(SERVER) :])
    return None if name.startswith("_") else _BY_LETTERS.get(_letters(name))


class Columns:
    """A file's own names for our fields, from `--field OURS=THEIRS`."""

    def __init__(self, theirs: Mapping[str, str]) -> None:
        self._theirs, self._ours = {}, dict[str, list[str]]()
        for name, column in theirs.items():
            if not (field := name if name.startswith("_") else field_named(name)):
                raise InputError(
                    f"--field {quoted(name)}: a task has no such field",
                    hint=f"--field OURS=THEIRS, where OURS is one of {', '.join(FIELDS)}",
                )
            self._theirs[field] = column
            self._ours.setdefault(_spelling(column), []).append(field)
        self._seen: set[str] = set()

    def renamed(self, values: Iterable[tuple[str, object]]) -> list[tuple[str, object]]:
        """A row under our names. A column that is mapped to a field takes the place of one with the field's name."""
        if not self._theirs:
            return list(values)
        row = [(name, self._ours.get(_spelling(name)), value) for name, value in values]
        mapped = [(field, value) for _, fields, value in row for field in fields or ()]
        taken = {field for field, _ in mapped}
        row = [each for each in row if not each[1] and field_named(each[0]) not in taken]
        self._seen |= taken
        return [*mapped, *((name, value) for name, _, value in row)]

    def missing(self) -> list[str]:
        """The mappings whose column no row has had."""
        unseen = {field: column for field, column in self._theirs.items() if field not in self._seen}
        return [f"{field}={column}" for field, column in unseen.items() if not field.startswith("_")]


@lru_cache(maxsize=1024)
def _spelling(name: str) -> str:
    return "_" * name.startswith("_") + (_letters(name) or name)


def is_note(name: str) -> bool:
    """Whether `name` is plainly meant for people."""
    return name.startswith("_") or _letters(name) in _NOTES


@lru_cache(maxsize=1024)
def resembled(name: str) -> str | None:
    """The field that an unknown `name` was probably meant to be."""
    letters = re.sub(r"(command|cmd|script|path|seconds|secs?)$", "", _letters(name)) or _letters(name)
    near = get_close_matches(letters, _BY_LETTERS, n=1, cutoff=0.75)
    # A `table` is near enough to `editable`, a `resolution` to `solution` and an `age` to `image`.
    near = [word for word in near if word not in ("editable", "solution", "image") or letters[:1] == word[0]]
    near = [word for word in near if word != "server" or not letters.startswith("servi")]
    return _LOOKALIKES.get(near[0] if near else letters)
