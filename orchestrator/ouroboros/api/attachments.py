"""Copies a task's attachments from the host to where the server can read them."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError
from orchestrator.files.disk import CHUNK, require_room
from orchestrator.sandbox.handle import Handle
from orchestrator.sandbox.spec import DATA
from orchestrator.text import one_line
from orchestrator.workspace.copy import Workspace

# Ouroboros leaves out, without a word, attachments past these limits and those with the name of a credential.
MAX_FILES, MAX_BYTES = 25, 50 << 20
_CREDENTIAL = re.compile(
    r"""/\.(ssh|gnupg|aws|azure|kube|docker|git)/
    | /\.(?!(gitignore|gitattributes|gitmodules|dockerignore|editorconfig)$)[^/]*$
    | [/._-](api[-_]?key|credential|password|secret|token)([._-][^/]*)?$
    | /(credentials|(auth|credentials|secrets|settings|tokens)\.json)$
    | \.(key|pem|p12|pfx)$""",
    re.IGNORECASE | re.VERBOSE,
)
_HOLD_NO_KEYS = ("the clone", "the snapshot")


def is_named_like_a_credential(path: str) -> bool:
    return bool(_CREDENTIAL.search(path))


@contextmanager
def copied_in(handle: Handle, attachments: object, folder: Workspace) -> Iterator[list[dict[str, Any]]]:
    """The list with paths in `folder`. If one is refused, or the task is, no copy stays."""
    if not isinstance(attachments, list | tuple) or len(attachments) > MAX_FILES:
        raise InputError(f"attachments must be a list of at most {MAX_FILES} files")
    items = [dict(item) if isinstance(item, Mapping) else {"path": item} for item in attachments]
    try:
        yield [item | {"path": _place(handle, item.get("path"), folder, number)} for number, item in enumerate(items)]
    except InputError:
        folder.discard()
        raise


def _place(handle: Handle, given: object, folder: Workspace, number: int) -> str:
    if not (isinstance(given, str | Path) and str(given)) or "\0" in str(given):
        raise InputError("an attachment must be a path, or a mapping with a `path`")
    named = Path(os.path.expanduser(given))
    source, what = Path(os.path.realpath(named)), f"the attachment {one_line(str(given))}"
    if is_named_like_a_credential(f"/{named.name}") or is_named_like_a_credential(str(source)):
        raise InputError(
            f"{what} is named like a credential, which the server leaves out", hint="rename it if it is none"
        )
    if source.is_relative_to(handle.data.root) and os.path.isfile(source):
        return f"{DATA}/{source.relative_to(handle.data.root)}"
    if not os.path.isfile(source):
        if named.is_absolute() and handle.exec(["test", "-f", str(named)]).exit_code == 0:
            return str(named)
        raise InputError(f"{what} is not a file, here or in the sandbox")
    # A sandbox can put links into its data root, and those must not choose what is read on the host.
    if any(Path(os.path.realpath(above)).is_relative_to(handle.data.root) for above in named.absolute().parents):
        raise InputError(f"{what} is a link out of the data root")
    for name, place in handle.off_limits.items():
        if name not in _HOLD_NO_KEYS and source.is_relative_to(place.resolve()):
            raise InputError(f"{what} is part of {name}, {place}")
    if (size := source.stat().st_size) > MAX_BYTES:
        raise InputError(f"{what} is over the server's limit of {MAX_BYTES:,} bytes")
    require_room(handle.workspaces.root, size)
    inside = f"{number}/{os.fsencode(named.name).decode(errors='replace').strip() or 'file'}"
    try:
        with source.open("rb") as file:
            handle.workspaces.write(f"{folder.id}/{inside}", iter(lambda: file.read(CHUNK), b""))
    except PermissionError as error:
        raise InputError(f"cannot read {what}: {error.strerror}") from None
    return f"{folder.path}/{inside}"
