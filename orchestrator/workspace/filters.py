"""Stands in for the caller's clean and smudge filters, whose programs and keys stay on the host.

The copy's filter looks its input up in a table of what the real one made of the tracked files. What is not in the table
passes unchanged and is noted, so that the real filter can finish the job when the file comes back.
"""

import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.files.git import git
from orchestrator.files.tree import Entry, Tree
from orchestrator.workspace.history import blob_id
from orchestrator.workspace.repository import git_folders

TABLE = "filter-table"
MISSED = f"{TABLE}/missed"
# Arguments: clean or smudge, the filter's number, the file's path.
_FILTER = b"""set -e
table=${0%/*}
input=$(mktemp)
trap 'rm -f "$input"' EXIT
cat >"$input"
id=$(git hash-object --stdin <"$input")
if [ -f "$table/$2/$1/$id" ]; then
    if [ "$1" = clean ]; then git cat-file blob "$(cat "$table/$2/clean/$id")"; else cat "$table/$2/smudge/$id"; fi
elif [ -f "$table/$2/$1.sh" ] && sh "$table/$2/$1.sh" "$3" <"$input" >"$input.out"; then
    cat "$input.out"
else
    [ "$1" = clean ] || { mkdir -p "$table/missed"; : >"$table/missed/$id"; }
    cat "$input"
fi
rm -f "$input.out"
"""
Drivers = dict[str, dict[str, str]]


def drivers_in(settings: Mapping[str, str]) -> Drivers:
    """The commands of each filter, by its name."""
    drivers: Drivers = {}
    for key, command in settings.items():
        if command and (match := re.fullmatch(r"filter\.(.+)\.(clean|smudge|process)", key)):
            drivers.setdefault(match[1], {})[match[2]] = command
    return drivers


def scripts(origin: Path, commands: Collection[str]) -> list[Path]:
    """The files in a work tree that these commands name."""
    words = {word for command in commands for word in re.split(r"""[\s"'=;|&<>()]+""", command)}
    for command in commands:
        with suppress(ValueError):
            words.update(shlex.split(command))
    # The second form is for a path that follows `$(git rev-parse --show-toplevel)`.
    paths = {origin / os.path.expanduser(form) for word in words for form in (word, word.lstrip("/"))}
    found = {Path(os.path.normpath(path)) for path in paths if os.path.isfile(path)}
    return sorted(
        path for path in found if path.is_relative_to(origin) and ".git" not in path.relative_to(origin).parts
    )


def _rows(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


def _joined(rows: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{row}\0" for row in rows))


def _filtered(origin: Path, paths: Iterable[str], drivers: Drivers, *options: str) -> dict[str, str]:
    """The filter of each of these paths that has one."""
    rows = _rows(git(origin, "check-attr", *options, "-z", "--stdin", "filter", stdin=_joined(paths)))
    return {path: name for path, name in zip(rows[::3], rows[2::3], strict=True) if name in drivers}


def _without(names: Iterable[str]) -> list[str]:
    settings = (f"filter.{name}.{key}=" for name in names for key in ("clean", "smudge", "process", "required"))
    return [part for setting in settings for part in ("-c", setting)]


@contextmanager
def _smudged(origin: Path, blobs: Mapping[str, str], drivers: Drivers) -> Iterator[Tree]:
    """A folder with these blobs of the caller's at these paths, as their git would check them out.

    The filters run there, and not in the work tree, where they could pick up code that a task wrote.
    """
    with tempfile.TemporaryDirectory(prefix="orchestrator-") as scratch:
        (files := Path(scratch, "files")).mkdir()
        own = git_folders(origin)[0]
        if blobs and (own / "index").exists():
            env = {"GIT_DIR": str(own), "GIT_WORK_TREE": str(files), "GIT_INDEX_FILE": f"{scratch}/index"}
            shutil.copyfile(own / "index", env["GIT_INDEX_FILE"])
            off = _without(name for name, commands in drivers.items() if scripts(origin, commands.values()))
            rows = _joined(f"100644 {id}\t{path}" for path, id in blobs.items())
            git(files, *off, "update-index", "-z", "--index-info", stdin=rows, env=env, may_fail=True)
            git(files, *off, "checkout-index", "-z", "--stdin", stdin=_joined(blobs), env=env, may_fail=True)
        yield Tree(files)


def give_filters(copy: Path, origin: Path, drivers: Drivers) -> dict[str, str]:
    """Write the table into the git folder of `copy`. Returns the settings that make git use it."""
    if not drivers:
        return {}
    rows = (row.partition("\t") for row in _rows(git(origin, "ls-files", "-sz")))
    blobs = {path: about.split()[1] for about, _, path in rows if about.startswith("100")}
    used = _filtered(origin, blobs, drivers)
    if not used:
        return {}
    numbers = {name: number for number, name in enumerate(sorted(set(used.values())))}
    (copy / ".git" / TABLE).mkdir()
    table = Tree(copy / ".git" / TABLE)
    table.write("filter.sh", _FILTER)

    def note(entry: Entry) -> None:
        name, blob = used[entry.path], blobs[entry.path]
        if entry.is_file and (content := blob_id(entry, len(blob))) != blob:
            table.write(f"{numbers[name]}/clean/{content}", blob.encode())
            if drivers[name].keys() != {"clean"}:
                table.put(entry, f"{numbers[name]}/smudge/{blob}")

    edited = set(_rows(git(origin, *_without(drivers), "diff-files", "-z", "--name-only", "--ignore-submodules")))
    for entry in Tree(copy).entries(path for path in used if path not in edited):
        note(entry)
    with _smudged(origin, {path: blobs[path] for path in used if path in edited}, drivers) as smudged:
        for entry in smudged.entries(path for path in used if path in edited):
            note(entry)
    settings = {}
    for name, number in numbers.items():
        for step in "clean", "smudge":
            run = f'sh "$(git rev-parse --git-common-dir)/{TABLE}/filter.sh" {step} {number} %f'
            settings[f"filter.{name}.{step}"] = run
            # A script of the workspace is in the copy anyway, and there it can run.
            if scripts(origin, [command := drivers[name].get(step, "")]):
                table.write(f"{number}/{step}.sh", os.fsencode(command.replace(str(origin), ".").replace("%f", '"$1"')))
    return settings


def smudge_missed(origin: Path, paths: Collection[str], missed: Collection[str], drivers: Drivers) -> list[str]:
    """Run the real filter on those of `paths` that hold one of the `missed` blobs. Returns the ones that it wrote."""
    tree, digits, written = Tree(origin), len(next(iter(missed))), []
    found = {e.path: e for e in tree.entries(_filtered(origin, paths, drivers, "--cached")) if e.is_file}
    blobs = {entry.path: id for entry in tree.entries(found) if (id := blob_id(entry, digits)) in missed}
    asked = "".join(f"{id}\n" for id in blobs.values()).encode()
    known = git(origin, "cat-file", "--batch-check=%(objectname)", stdin=asked).decode().splitlines()
    blobs = {path: id for path, id in blobs.items() if id in known}
    with _smudged(origin, blobs, drivers) as smudged:
        for entry in smudged.entries(blobs):
            old = found[entry.path].stat
            os.chmod(smudged.root / entry.path, old.st_mode & 0o777)
            for ready in smudged.entries([entry.path]):
                tree.put(ready, like=old)
            written.append(entry.path)
    return written
