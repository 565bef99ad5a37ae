"""Gives a folder another name for a while. A link under its own name leads there.

While the two renames of either change are under way, the link lies beside the folder, which lets `drop_aliases` tell a
kill at that moment from a caller who has removed the link.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

_ALIAS = re.compile(r"(.+)\.in-[a-z]+-[a-z]+-[0-9a-f]{6}", re.S)


def alias_of(folder: Path, sandbox: str) -> Path:
    return folder.with_name(f"{folder.name}.in-{sandbox}")


def own_name(folder: Path) -> Path:
    """A resolved path, under the name that the caller gave it."""
    own = folder.with_name(match[1]) if (match := _ALIAS.fullmatch(folder.name)) else folder
    return own if _leads_to(own, folder) else folder


def give_alias(folder: Path, alias: Path) -> bool:
    """False: the folder cannot be renamed, as when it is a mount point."""
    try:
        _spare_link(alias).symlink_to(alias.name)
        folder.rename(alias)
    except OSError:
        with suppress(OSError):
            _spare_link(alias).unlink()
        return False
    _spare_link(alias).rename(folder)
    return True


def drop_aliases(folder: Path) -> None:
    """Nothing may be using the folder."""
    if folder.is_symlink() and own_name(alias := folder.with_name(folder.readlink().name)) == folder:
        folder.rename(_spare_link(alias))
    finish_renaming(folder)


def finish_renaming(folder: Path) -> None:
    """Put back a folder that has lost its own name in the middle of a change."""
    if not os.path.lexists(folder):
        for link in folder.parent.glob("*.in-*.link"):
            alias = link.with_suffix("")
            if (match := _ALIAS.fullmatch(alias.name)) and match[1] == folder.name and _leads_to(link, alias):
                with suppress(FileNotFoundError):
                    alias.rename(folder)
                link.unlink(missing_ok=True)


def _spare_link(alias: Path) -> Path:
    return alias.with_name(f"{alias.name}.link")


def _leads_to(link: Path, sibling: Path) -> bool:
    return link.is_symlink() and os.readlink(link) == sibling.name
