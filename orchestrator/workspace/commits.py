"""Keeps the commits and stashes that a task made, as a bare repository to fetch from.

No git runs here. Only object files and checked names leave the copy, so none of a task's settings or hooks do.
"""

import os
import posixpath
import re
from collections.abc import Collection
from pathlib import Path

from orchestrator.files.tree import Tree
from orchestrator.workspace.repository import git_folders, is_work_tree

_MAX_LIST = 64 << 20
_ID = r"[0-9a-f]{40}(?:[0-9a-f]{24})?"
_OBJECT = re.compile(r"[0-9a-f]{2}/[0-9a-f]{38,62}|pack/[\w-]+\.(pack|idx)", re.ASCII)
# The rules of `git check-ref-format`.
_BAD_NAME = re.compile(r"[\0- \x7f~^:?*\[\\]|\.\.|@\{|//|/\.|\.lock(/|$)|[/.]$")
_SHA256 = "[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = sha256\n"


def _text(tree: Tree, path: str) -> str:
    return os.fsdecode(tree.read(path, _MAX_LIST) or b"")


def git_folder(tree: Tree, under: str, place: str) -> str | None:
    """Where in `tree` the repository at `place` of the folder `under` has its objects and refs."""
    path = f"{under}/{place}.git"
    if not tree.is_folder(path):
        pointer = _text(tree, path)[:4096].removeprefix("gitdir: ").strip()
        path = posixpath.normpath(posixpath.join(under, place, pointer))
    inside = path.startswith(f"{under}/") and "\0" not in path
    return path if inside and tree.is_folder(f"{path}/objects") and tree.is_folder(f"{path}/refs") else None


def tips(tree: Tree, folder: str) -> dict[str, str]:
    """The id of each ref in a git folder. Stashes, and commits that were left on no branch, are given branches."""
    refs = {name: id for id, name in re.findall(rf"^({_ID}) (refs/.+)$", _text(tree, f"{folder}/packed-refs"), re.M)}
    for entry in tree.walk(f"{folder}/refs"):
        if file := entry.open():
            with file:
                refs[f"refs/{entry.path}"] = file.read(100).decode(errors="replace").strip()
    stashes = re.findall(rf"^{_ID} ({_ID}) ", _text(tree, f"{folder}/logs/refs/stash"), re.M)
    stashes = list(dict.fromkeys([refs.pop("refs/stash", ""), *reversed(stashes)]))
    moves = _text(tree, f"{folder}/logs/HEAD")
    made = set(re.findall(rf"^{_ID} ({_ID}) [^\t\n]*\t(?:commit|merge|cherry-pick|revert|rebase|am)", moves, re.M))
    left = re.findall(rf"\tcheckout: moving from ({_ID}) to ", moves)
    left += [
        old
        for old, new in re.findall(rf"^({_ID}) ({_ID}) [^\t\n]*\treset: ", moves, re.M)
        if old in made and old != new
    ]
    detached = [id for id in (_text(tree, f"{folder}/HEAD").strip(), *left) if id not in refs.values()]
    unnamed = {f"stash-{number}": id for number, id in enumerate(filter(None, stashes))}
    for name, id in (unnamed | {f"detached-{id[:12]}": id for id in detached}).items():
        refs[f"refs/heads/{name}-{id[:12]}" if f"refs/heads/{name}" in refs else f"refs/heads/{name}"] = id
    return {name: id for name, id in refs.items() if re.fullmatch(_ID, id) and not _BAD_NAME.search(name)}


def new_tips(tree: Tree, folder: str, known: Collection[str]) -> dict[str, str]:
    return {name: id for name, id in tips(tree, folder).items() if id not in known}


def write_repository(tree: Tree, folder: str, refs: dict[str, str], target: Tree, original: Path | None) -> None:
    """Make `target` a repository that has `refs` and needs no other, whatever happens to the `original` later."""
    callers = git_folders(original)[1] / "objects" if original and is_work_tree(original) else None
    for name in "objects", "refs":
        target.make_folder(name)
    with Tree(target.root / "objects").batch() as objects:
        for entry in tree.walk(f"{folder}/objects"):
            is_object = entry.is_file and _OBJECT.fullmatch(entry.path)
            if is_object and not (callers and _share(callers / entry.path, objects.root / entry.path)):
                objects.put(entry)
    if shallow := re.findall(rf"^{_ID}\n", _text(tree, f"{folder}/shallow"), re.M):
        target.write("shallow", "".join(shallow).encode())
    target.write("packed-refs", (os.fsencode(f"{id} {name}\n") for name, id in sorted(refs.items())))
    is_sha256 = len(next(iter(refs.values()))) == 64
    target.write("config", f"[core]\nbare = true\n{_SHA256 if is_sha256 else ''}".encode())
    branch = next((name for name in refs if name.startswith("refs/heads/")), "refs/heads/main")
    target.write("HEAD", os.fsencode(f"ref: {branch}\n"))


def _share(source: Path, target: Path) -> bool:
    """The history that the caller has already takes no more room, as in a local `git clone`."""
    try:
        target.parent.mkdir(exist_ok=True)
        os.link(source, target)
    except OSError:
        return False
    return True
