"""The git folder of a run's workspace. It has what HEAD reaches, since a later commit may hold the solution."""

import os
import shutil
from functools import partial
from pathlib import Path

from orchestrator.files.git import NO_USER_CONFIG, git, git_lines

_KEPT_SETTINGS = r"^core\.(filemode|autocrlf|eol)$"
# Inodes and change times differ in a copy; told so, git does not read every file again.
_SETTINGS = ["core.checkStat minimal", "core.trustCtime false", "user.name sandbox", "user.email sandbox@localhost"]


def copy_history(origin: Path, copy: Path) -> None:
    """Give `copy` the HEAD and index of `origin`, and those of its branches and tags that HEAD reaches."""
    # Named, or git would look for a repository further up when this one is damaged.
    ask = partial(git_lines, origin, env={"GIT_DIR": ".git"})
    kind, own, shared = ask("rev-parse", "--show-object-format", "--git-dir", "--git-common-dir")
    head = ask("rev-parse", "-q", "--verify", "HEAD^{commit}", may_fail=True)
    branch = ask("symbolic-ref", "-q", "HEAD", may_fail=True)
    listing = "--merged=HEAD", "--format=%(objectname) %(refname)", "refs/heads", "refs/tags"
    refs = head and ask("for-each-ref", *listing)

    folder, run = copy / ".git", partial(git, copy, env=NO_USER_CONFIG | {"GIT_DEFAULT_REF_FORMAT": "files"})
    run("init", "-q", "--template=", f"--object-format={kind}")
    with (folder / "config").open("a") as config:
        for line in [*_SETTINGS, *ask("config", "--local", "--get-regexp", _KEPT_SETTINGS, may_fail=True)]:
            name, _, value = line.partition(" ")
            config.write("[{}]\n\t{} = {}\n".format(*name.split("."), value or "true"))
    _write(folder / "HEAD", [f"ref: {name}" for name in branch] or head)
    _write(folder / "packed-refs", refs)
    for index in (*(origin / own).glob("index"), *(origin / own).glob("sharedindex.*")):
        shutil.copy2(index, folder)
    if (excluded := origin / shared / "info/exclude").is_file():
        (folder / "info").mkdir()
        shutil.copyfile(excluded, folder / "info/exclude")
    if head and (shallow := origin / shared / "shallow").is_file():
        _write(folder / "shallow", sorted(set(shallow.read_text().split()) & set(ask("rev-list", "HEAD"))))

    # Packed from the copy's side, since git would put its temporary files into the user's repository.
    _write(borrowed := folder / "objects/info/alternates", [str((origin / shared / "objects").resolve())])
    wanted = "".join(f"{line.split()[0]}\n" for line in [*head, *refs]).encode()
    # With no window, deltas are reused but none is searched for.
    how = "-q", "--revs", "--indexed-objects", "--missing=allow-any", "--window=0", "--delta-base-offset"
    run("pack-objects", *how, ".git/objects/pack/pack", stdin=wanted)
    borrowed.unlink()


def _write(path: Path, lines: list[str]) -> None:
    if lines:
        path.write_bytes(os.fsencode("".join(f"{line}\n" for line in lines)))
