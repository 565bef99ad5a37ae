"""What a build is given: the files that .dockerignore leaves, and the images that the Dockerfile starts from."""

import hashlib
import os
import posixpath
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO

from orchestrator.errors import BuildError
from orchestrator.files import archive
from orchestrator.files.digest import file_sha256
from orchestrator.files.tree import Entry, Tree
from orchestrator.text import one_line

MAX_FILE_BYTES = 4 << 20
_IGNORE = ".dockerignore"
_HEREDOC = re.compile(r"""(?:^|\s)\d?<<(-?)["']?([\w.-]+)""")
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?::?-([^${}]*))?\}")


class IgnoreRules:
    """As Docker's: a pattern starts at the top, covers all below what it matches, and the last that matches wins."""

    def __init__(self, text: str) -> None:
        self._rules: list[tuple[bool, list[str]]] = []
        for line in text.splitlines():
            if (pattern := line.strip()) and not line.startswith("#"):
                path = posixpath.normpath("/" + pattern.removeprefix("!").strip())
                parts = [piece for part in path.split("/") if part for piece in _pieces(part)]
                if parts:
                    self._rules.append((not pattern.startswith("!"), parts))

    def ignores(self, path: str) -> bool:
        names = path.split("/")
        return next((ignores for ignores, parts in reversed(self._rules) if _follow(parts, names)[0]), False)

    def may_keep_below(self, folder: str) -> bool:
        return any(_follow(parts, folder.split("/"))[1] for ignores, parts in self._rules if not ignores)


def _pieces(part: str) -> list[str]:
    """One level of a pattern, for `fnmatch`. `**.log` reaches down as `**/*.log` does."""
    part = re.sub(r"\\(.)", lambda match: f"[{match[1]}]" if match[1] in "*?[" else match[1], part.replace("[^", "[!"))
    return ["**", part[1:]] if part.startswith("**") and part != "**" else [part]


def _follow(parts: list[str], names: list[str]) -> tuple[bool, bool]:
    """Whether the pattern matches the path or a folder above it, and whether it can match something below."""
    places = {0}
    for name in names:
        for place, part in enumerate(parts[:-1]):
            if part == "**" and place in places:
                places.add(place + 1)
        matched = {place for place in places if fnmatchcase(name, parts[place])}
        places = {place + 1 for place in matched} | {place for place in matched if parts[place] == "**"}
        if len(parts) in places:
            return True, True
    return False, bool(places)


class BuildContext:
    """`path` is where the Dockerfile is, and `name` where the archive has it."""

    def __init__(self, folder: Path, file: str) -> None:
        self.folder, self.path = Path(os.path.realpath(folder)), Path(os.path.realpath(folder / file))
        self.text = _read(self.path)
        is_inside = self.path.is_relative_to(self.folder)
        self.name = str(self.path.relative_to(self.folder)) if is_inside else ".outer.Dockerfile"
        rules = next(filter(os.path.isfile, [Path(f"{self.path}{_IGNORE}"), folder / _IGNORE]), None)
        self._rules = IgnoreRules(_read(rules) if rules else "")

    def _entries(self) -> Iterator[Entry]:
        def skip(entry: Entry) -> bool:
            return self._is_ignored(entry) and not (entry.is_folder and self._rules.may_keep_below(entry.path))

        has_dockerfile = False
        for entry in Tree(self.folder).walk(skip=skip):
            if not self._is_ignored(entry):
                has_dockerfile |= entry.path == self.name
                yield entry
        if not has_dockerfile:
            for entry in Tree(self.path.parent).entries([self.path.name]):
                yield replace(entry, path=self.name)

    def _is_ignored(self, entry: Entry) -> bool:
        # By these files a builder knows to keep them and the Dockerfile out of a COPY.
        return entry.path not in (_IGNORE, self.name + _IGNORE) and self._rules.ignores(entry.path)

    def digest(self) -> str:
        """Of names, modes, bytes and links. Where the folder lies does not count."""
        rows = []
        for entry in map(_with_usual_mode, self._entries()):
            content = file_sha256(entry.open(), self.folder / entry.path) if entry.is_file else entry.target
            rows.append(f"{entry.path}\0{entry.stat.st_mode}\0{content}\0")
        return hashlib.sha256(os.fsencode("".join([self.name, "\0", *sorted(rows)]))).hexdigest()

    def write(self, stream: IO[bytes]) -> None:
        archive.write(stream, map(_with_usual_mode, self._entries()))

    def copy_to(self, folder: Path) -> None:
        with Tree(folder).batch() as tree:
            for entry in self._entries():
                tree.put(entry)
                if entry.is_file or entry.is_folder:
                    (folder / entry.path).chmod(_with_usual_mode(entry).stat.st_mode & 0o777)


def _with_usual_mode(entry: Entry) -> Entry:
    """A umask must not make two images of one context."""
    mode = entry.stat.st_mode & ~0o7777 | (entry.stat.st_mode & 0o755 if entry.is_file else 0o755)
    return replace(entry, stat=os.stat_result((mode, *entry.stat[1:])))


def _read(path: Path) -> str:
    try:
        content = Tree(path.resolve().parent).read(path.resolve().name, MAX_FILE_BYTES)
    except OSError:
        content = None
    if content is None:
        raise BuildError(f"{one_line(str(path))} is missing, or cannot be read")
    return content.decode("utf-8-sig", "replace")


def _instructions(text: str) -> Iterator[tuple[str, str]]:
    """Each keyword with the rest of its line. Here-documents are passed over: they can hold `from x import y`."""
    escape = "`" if re.search(r"^#[ \t]*escape[ \t]*=[ \t]*`", text[:500], re.M | re.I) else "\\"
    lines, pending = iter(text.replace("\r\n", "\n").split("\n")), []
    for line in lines:
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        pending.append(line.rstrip().removesuffix(escape))
        if not line.rstrip().endswith(escape):
            keyword, rest, *_ = [*"".join(pending).split(None, 1), "", ""]
            pending = []
            yield keyword.upper(), rest
            for dash, word in _HEREDOC.findall(rest) if keyword.upper() in ("RUN", "COPY", "ADD") else ():
                any(word == (body.lstrip("\t") if dash else body) for body in lines)


def base_images(text: str, arguments: Mapping[str, str], target: str = "") -> list[tuple[str, str]]:
    """The name and platform of each image that `target` is made from, its own base first.

    A name that cannot be worked out is left to the builder.
    """
    known: dict[str, str] = {}
    stages: dict[str, list[tuple[str, str]]] = {}
    current: list[tuple[str, str]] | None = None
    count = 0

    def expand(word: str) -> str:
        return _VARIABLE.sub(lambda match: (known.get(match[1] or match[2]) or match[3] or "$")[:500], word[:500])

    def add(word: str, platform: str = "") -> None:
        name = expand(word)
        is_image = name != "scratch" and "$" not in name and not name.isdigit()
        own = [(name, "" if "$" in platform else platform)] if is_image else []
        if current is not None:
            current.extend(each for each in stages.get(name.lower(), own)[:100] if each not in current[:100])

    for keyword, rest in _instructions(text):
        flags = dict(re.findall(r"(?:^|\s)--(platform|from)=(\S+)", rest))
        words = [word for word in rest.split() if not word.startswith("--")]
        if keyword == "ARG" and current is None:
            with suppress(ValueError):
                for name, _, default in (word.partition("=") for word in shlex.split(rest[:10_000])):
                    known[name] = arguments.get(name, expand(default))
        elif keyword == "FROM" and words:
            if target.lower() in stages:
                break
            current = []
            add(words[0].strip("\"'"), expand(flags.get("platform", "")))
            stages |= dict.fromkeys([str(count), *map(str.lower, words[2:3])], current)
            count += 1
        elif keyword == "COPY" and "from" in flags:
            add(flags["from"].strip("\"'"))
    return current or []
