"""Puts placeholders for keys into all that goes to a container: variables, command lines and files."""

import base64
import binascii
import mmap
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from orchestrator.files.locks import scratch_folder
from orchestrator.files.tree import Tree
from orchestrator.harbor.keys import ProviderKey
from orchestrator.network.route import SHORTEST_KEY
from orchestrator.ouroboros.policy.keys.credentials import SHORTEST_DISTINCT_KEY
from orchestrator.ouroboros.policy.secrets import is_secret_name

# Some agents write their configuration with `echo ... | base64 -d`.
_BASE64 = re.compile(rb"[A-Za-z0-9+/]{11,}={0,2}")


def _is_distinct(key: str) -> bool:
    """Local servers take words such as "lm-studio", which a task's own files may hold too."""
    return len(key) >= SHORTEST_DISTINCT_KEY or (len(key) >= SHORTEST_KEY and any(map(str.isdigit, key)))


class Substitution:
    """`on_use` is told of each key that has been replaced."""

    def __init__(self, keys: Sequence[ProviderKey], on_use: Callable[[ProviderKey], None] = lambda _: None) -> None:
        self._on_use, self._keys = on_use, {key.value: key for key in keys if key.value}
        self._forms = {
            form: key
            for key in filter(lambda each: _is_distinct(each.value), keys)
            for form in (os.fsencode(key.value), quote(os.fsencode(key.value), safe="").encode())
        }
        longest_first = sorted(self._forms, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, longest_first)) or b"(?!)")

    def text(self, text: str) -> str:
        if not self._forms:
            return text
        return os.fsdecode(_BASE64.sub(self._in_base64, self._in_bytes(os.fsencode(text))))

    def variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        return {
            name: self._use(self._keys[value]) if value in self._keys and is_secret_name(name) else self.text(value)
            for name, value in variables.items()
        }

    @contextmanager
    def files(self, source: Path, scratch: Path) -> Iterator[Path]:
        """The file or folder itself, or a copy under `scratch` if it holds a key."""
        if not (keyed := self._keyed_files(source)):
            yield source
            return
        with scratch_folder(scratch, "upload-") as folder:
            copy = folder / "copy"
            if source.is_dir():
                shutil.copytree(source, copy, symlinks=True)
            for path in keyed:
                target = copy / path.relative_to(source)
                Tree(target.parent).write(target.name, self._in_bytes(path.read_bytes()), path.stat().st_mode & 0o777)
            yield copy

    def _keyed_files(self, source: Path) -> list[Path]:
        if not (self._forms and source.exists()):
            return []
        paths = [source / entry.path for entry in Tree(source).walk() if entry.is_file] if source.is_dir() else [source]
        return [path for path in paths if path.stat().st_size and self._holds_a_key(path)]

    def _holds_a_key(self, path: Path) -> bool:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return any(content.find(form, 0) >= 0 for form in self._forms)

    def _use(self, key: ProviderKey) -> str:
        self._on_use(key)
        return key.placeholder

    def _in_bytes(self, content: bytes) -> bytes:
        return self._pattern.sub(lambda match: self._use(self._forms[match[0]]).encode(), content)

    def _in_base64(self, match: re.Match[bytes]) -> bytes:
        try:
            plain = base64.b64decode(match[0])
        except binascii.Error:
            return match[0]
        return match[0] if (changed := self._in_bytes(plain)) == plain else base64.b64encode(changed)
