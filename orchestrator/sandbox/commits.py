"""Gets commits out of a data root. git reads a sandbox's repository only inside a sealed container."""

import shlex
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from orchestrator.errors import InputError, SandboxError
from orchestrator.files import durable
from orchestrator.files.locks import private_folder, scratch_folder
from orchestrator.files.tree import Tree, remove_tree
from orchestrator.image.build import Image
from orchestrator.options import Limits
from orchestrator.sandbox import data_root
from orchestrator.sandbox.commands import run_once
from orchestrator.sandbox.diagnostics import last_lines

Form = Literal["bundle", "patch"]
# Calls a function, perhaps several times, until nothing has written to a data root during the call.
WhilePaused = Callable[[Callable[[], None]], None]

_MAX_EXPORT = 2 << 30
# The sandbox's own git settings could make a patch show less than its commit holds.
_SET_UP = f'export GIT_DIR={data_root.GIT} GIT_ALTERNATE_OBJECT_DIRECTORIES="$PWD/borrowed"; rm -f $GIT_DIR/config; '
_COMMANDS = {
    "bundle": f"git bundle create -q out --ignore-missing {{since}}..HEAD --branches --glob={data_root.DROPPED}",
    "patch": "git format-patch --binary --no-ext-diff --stdout {since}..HEAD >out",
}


def at_once(copy: Callable[[], None]) -> None:
    """The `WhilePaused` of a data root that nothing uses."""
    copy()


def copy_commits(data: Tree, target: Path) -> None:
    """Make `target` a data root that holds nothing but the git folder of `data`."""
    data.copy_to(Tree(target / data_root.GIT), data_root.GIT)


def copy_dropped(data: Tree, earlier: Tree) -> None:
    """Give an `earlier` state of a data root the commits that it has made since, as dropped ones."""
    objects = f"{data_root.GIT}/objects"
    for entry in data.walk(objects):
        if entry.is_file and not earlier.exists(f"{objects}/{entry.path}"):
            earlier.put(entry, f"{objects}/{entry.path}")
    for commit in data_root.list_tips(data) - data_root.list_tips(earlier):
        data_root.keep_dropped(earlier, commit)


def export_commits(
    data: Tree,
    image: Image,
    limits: Limits,
    home: Path,
    target: Path,
    form: Form,
    packs: Sequence[Path] = (),
    while_paused: WhilePaused = at_once,
) -> Path:
    """Write the commits since the clone's HEAD to `target`.

    A bundle also has the other branches, and the commits that the repo was taken back from.
    `packs` hold the clone's objects, where the image does not.
    """
    tips = data_root.list_tips(data) if form == "bundle" else {data_root.head(data)}
    if tips <= {"", image.head}:
        raise InputError("there are no evolved commits to export")
    with scratch_folder(private_folder(home, "scratch")) as scratch:
        copy = scratch / "copy"

        def take() -> None:
            remove_tree(copy)
            copy_commits(data, copy)

        while_paused(take)
        (copy / "borrowed/pack").mkdir(parents=True)
        for pack in packs:
            shutil.copyfile(pack, copy / "borrowed/pack" / pack.name)
        command = _SET_UP + _COMMANDS[form].format(since=shlex.quote(image.head))
        done = run_once(image.id, command, folder=copy, limits=limits, home=home, timeout=600)
        content = Tree(copy).read("out", _MAX_EXPORT)
    if done.exit_code or content is None:
        raise SandboxError("git could not export the commits", details={"output": last_lines(done.stderr.encode())})
    with durable.writing(target) as file:
        file.write(content)
    return target
