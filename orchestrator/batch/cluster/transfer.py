"""Folders on their way between hosts, as tar files."""

import json
import shutil
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import IO

from orchestrator.batch.tasks.paths import PATH_FIELDS
from orchestrator.errors import SandboxError
from orchestrator.files import archive
from orchestrator.files.disk import disk_errors
from orchestrator.files.locks import private_folder, scratch_folder
from orchestrator.files.tree import MAX_BYTES, Entry, Tree
from orchestrator.text import one_line

CHUNK = 4 << 20
# The fields of a task whose paths travel unchanged, each by itself.
SENT_WHOLE = tuple(name for name in PATH_FIELDS if name not in ("workspace", "check_files"))
WHOLE = "files"
_MODES = "modes.json"


def working_folder(home: Path) -> AbstractContextManager[Path]:
    """A private folder for one run on this host."""
    return scratch_folder(private_folder(home, "cluster", "runs"))


def stage_whole(origin: Path, stage: Path) -> None:
    """Copy a file or folder to `WHOLE/NAME`, with a note of its modes, which unpacking does not keep."""
    copy, modes = stage / WHOLE / origin.name, {"": origin.stat().st_mode}
    copy.parent.mkdir()
    if origin.is_dir():
        Tree(origin).copy_to(Tree(copy))
        modes |= {entry.path: entry.stat.st_mode for entry in Tree(origin).walk() if entry.is_file or entry.is_folder}
    else:
        shutil.copyfile(origin, copy)
    (stage / _MODES).write_text(json.dumps(sorted(modes.items(), reverse=True)))


def restore_modes(fetched: Path) -> None:
    [copy] = (fetched / WHOLE).iterdir()
    for path, mode in json.loads((fetched / _MODES).read_bytes()):
        (copy / path).chmod(mode & 0o1777)


def pack(root: Path, scratch: Path, skip: Callable[[Entry], bool] = lambda _: False) -> IO[bytes]:
    """A nameless file to read and close. A folder that does not exist is empty."""
    with ExitStack() as unless_written, disk_errors(f"pack {root}"):
        packed = unless_written.enter_context(tempfile.TemporaryFile(dir=scratch))
        archive.write(packed, Tree(root).walk(skip=skip) if root.exists() else ())
        packed.seek(0)
        unless_written.pop_all()
    return packed


def unpack(packed: IO[bytes], target: Path, *, limit: int = MAX_BYTES) -> None:
    packed.seek(0)
    try:
        with disk_errors("unpack files"):
            archive.unpack(archive.members(packed, limit), target)
    except archive.ARCHIVE_ERRORS as error:
        raise SandboxError(f"cannot unpack what another host sent: {one_line(str(error))}") from None
