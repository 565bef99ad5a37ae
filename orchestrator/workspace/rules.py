"""Which paths of a workspace may come back to the caller's folder. Pure."""

import posixpath
import re
from collections.abc import Collection, Iterator, Mapping

# Some file systems skip these characters when they compare names, or have a short name for `.git`.
_SKIPPED = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")
_GIT = re.compile(r"(\.git|git~1)[. ]*(:.*)?", re.DOTALL)
_MOST_LINKS_IN_A_ROW = 40
_SETTINGS = ("config", "config.worktree", "hooks", "commondir")


def folded(name: str) -> str:
    return (name if name.isascii() else _SKIPPED.sub("", name)).casefold()


def is_git_name(name: str) -> bool:
    return bool(_GIT.fullmatch(folded(name)))


def link_stays_inside(path: str, target: str) -> bool:
    """Whether a link at `path` leads to somewhere in its tree, outside git's folders, whatever other links do.

    After a name that may itself be a link, `..` could lead anywhere, so it may stand only at the start.
    """
    parts = [part for part in target.split("/") if part not in ("", ".")]
    ups = next((index for index, part in enumerate(parts) if part != ".."), len(parts))
    below = not any(part == ".." or is_git_name(part) for part in parts[ups:])
    return not target.startswith("/") and ups <= path.count("/") and below


def links_into(links: Mapping[str, str], places: Collection[str]) -> set[str]:
    """Those of `links`, given with their targets, that lead into one of `places`, directly or by way of each other."""
    ends = {path: posixpath.normpath(posixpath.join(posixpath.dirname(path), to)) for path, to in links.items()}
    found: set[str] = set()
    for _ in range(_MOST_LINKS_IN_A_ROW):
        if not (places := places and {path for path, end in ends.items() if is_within(end, places)} - found):
            break
        found.update(places)
    return found


def _repositories(paths: Collection[str]) -> set[str]:
    """git takes any folder with `HEAD`, and `commondir` or both `refs` and `objects`, for a repository."""
    names = set(map(folded, paths))
    places = (name.removesuffix("head") for name in names if name == "head" or name.endswith("/head"))
    return {at for at in places if f"{at}commondir" in names or {f"{at}refs", f"{at}objects"} <= names}


def planted_git_paths(before: Collection[str], now: Collection[str]) -> set[str]:
    """What must not come back, lest git obey a bare repository's settings or hooks when it runs in that folder.

    A new one is kept from forming, as its settings may have come back earlier, while it was none.
    """
    known = _repositories(before)
    return {
        at + name
        for at in _repositories({*before, *now})
        for name in (_SETTINGS if at in known else (*_SETTINGS, "head", "refs", "objects"))
    }


def is_under(path: str, places: Collection[str]) -> bool:
    """Whether `path` is one of `places`, which are folded, or lies in one."""
    return bool(places) and is_within(folded(path), places)


def is_within(path: str, places: Collection[str]) -> bool:
    """`is_under`, for names as they are spelt."""
    return bool(places) and any(each in places for each in upwards(path))


def upwards(path: str) -> Iterator[str]:
    """`a/b/c`, `a/b` and `a`."""
    while path:
        yield path
        path = path.rpartition("/")[0]
