"""Makes git in a copy treat ignored files, line ends and filters as the caller's git does."""

import os
import re
from pathlib import Path

from orchestrator.files.git import git
from orchestrator.files.tree import Tree
from orchestrator.workspace import filters
from orchestrator.workspace.repository import default_list, git_folders

# None of these can hold a secret or name a program.
_CARRIED = re.compile(
    r"core\.(autocrlf|eol|safecrlf|checkroundtripencoding|filemode|symlinks|ignorecase|sparsecheckout(cone)?)"
    r"|clean\.requireforce|merge\.renormalize|submodule\.recurse|submodule\..+\.(ignore|active)"
)
_LISTS = {"core.excludesfile": "ignore", "core.attributesfile": "attributes"}
_AS_THEY_ARE = b"* -text -ident -filter !working-tree-encoding\n"


def read_settings(origin: Path) -> dict[str, str]:
    """What holds in that folder, from every level of git's configuration."""
    rows = os.fsdecode(git(origin, "config", "--list", "-z", may_fail=True)).split("\0")[:-1]
    return {key: value if given else "true" for key, given, value in (row.partition("\n") for row in rows)}


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def _line(key: str, value: str) -> str:
    section, *middle, name = key.split(".")
    return f"[{section}{' ' + _quoted('.'.join(middle)) if middle else ''}] {name} = {_quoted(value)}\n"


def convert_nothing(copy: Path) -> None:
    """For a folder that is no repository: its first commit must give back its very bytes."""
    (copy / ".git").mkdir()
    Tree(copy / ".git").write("info/attributes", _AS_THEY_ARE)


def carry_settings(copy: Path, origin: Path) -> list[Path]:
    """`copy` has been given the repository at `origin`. Returns the files of `origin` that its filters run."""
    settings, target = read_settings(origin), Tree(copy / ".git")
    own, shared = git_folders(origin)
    carried = {key[:-3] + "active": "true" for key in settings if re.fullmatch(r"submodule\..+\.url", key)}
    carried |= {key: value for key, value in settings.items() if _CARRIED.fullmatch(key)}
    files = {"logs/refs/stash": shared / "logs/refs/stash", "info/sparse-checkout": own / "info/sparse-checkout"}
    for key, name in _LISTS.items():
        files[f"info/global-{name}"] = origin / os.path.expanduser(settings.get(key, default_list(name)))
        carried[key] = f".git/info/global-{name}"
    for name, path in files.items():
        if os.path.isfile(path) and os.access(path, os.R_OK):
            target.write(name, path.read_bytes())
    drivers = filters.drivers_in(settings)
    carried |= filters.give_filters(copy, origin, drivers)
    with (target.root / "config").open("ab") as config:
        config.writelines(os.fsencode(_line(key, value)) for key, value in carried.items())
    return filters.scripts(origin, [command for commands in drivers.values() for command in commands.values()])
