"""Moves files in and out of a container as tar streams. The container's own paths are resolved inside it."""

import posixpath
import tarfile
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO

from orchestrator.environment.container import Invocation, ServiceContainer, tool
from orchestrator.environment.init.channel import CHUNK
from orchestrator.errors import InputError, LimitExceeded, SandboxError
from orchestrator.files import archive
from orchestrator.files.disk import disk_errors, require_room
from orchestrator.files.tree import MAX_BYTES, Entry, Tree, remove_tree
from orchestrator.text import one_line

_SECONDS = 3600
_TAR = "tar --numeric-owner --format=gnu"
_UNPACK = f'mkdir -p -- "$0" && exec {_TAR} -xp --no-same-owner --keep-directory-symlink -C "$0"'
# A link that is named is followed. Exit status 1 only says that a file changed while it was read.
_PACK = f'cd -- "$0" && {{ {_TAR} -c --hard-dereference "$@" .; [ $? -le 1 ]; }}'
# Opening a FIFO would block.
_NO_FIFO = '[ ! -p "$0" ] || { echo "It is a FIFO" >&2; exit 1; }'


class CopyFailed(SandboxError):
    """A path of the container could not be read or written. `cause` ends with the system's words for why."""


def _run(
    box: ServiceContainer, what: str, command: Invocation, feed: Iterable[bytes], out: IO[bytes], limit: int
) -> None:
    errors, size = bytearray(), 0

    def take(content: bytes, is_error: bool) -> None:
        nonlocal size
        if is_error:
            errors[:] = (errors + content)[:1000]
        elif (size := size + len(content)) > limit:
            raise LimitExceeded(f"cannot {what}: it is over the limit of {limit:,} bytes")
        else:
            out.write(content)

    if (code := box.run(command, take, feed, _SECONDS)) != 0:
        first = errors.decode(errors="replace").strip().partition("\n")[0].rpartition(": ")[2]
        raise CopyFailed(
            f"cannot {what}: {one_line(first) or ('it took too long' if code is None else f'exit {code}')}"
        )


def _chunks(file: IO[bytes]) -> Iterable[bytes]:
    return iter(lambda: file.read(CHUNK), b"")


def write_file(box: ServiceContainer, path: str, content: IO[bytes], user: str, mode: int | None = None) -> None:
    script = f'{_NO_FIFO}; mkdir -p -- "$1" && cat >"$0"' + ("" if mode is None else f' && chmod {mode:o} -- "$0"')
    command = tool("sh", "-c", script, path, posixpath.dirname(path), user=user)
    _run(box, f"write {one_line(path)}", command, _chunks(content), content, 0)


def read_file(box: ServiceContainer, path: str, out: IO[bytes], user: str, limit: int) -> None:
    script = f'{_NO_FIFO}; exec cat -- "$0"'
    _run(box, f"read {one_line(path)}", tool("sh", "-c", script, path, user=user), (), out, limit)


@disk_errors("copy files into a sandbox")
def upload(box: ServiceContainer, source: Path, target: str, user: str, scratch: Path) -> None:
    if source.is_file():
        with source.open("rb") as file:
            write_file(box, target, file, user, source.stat().st_mode & 0o777)
    elif source.is_dir():
        send_entries(box, Tree(source).walk(), target, user, scratch)
    else:
        raise InputError(f"{source} is neither a file nor a folder")


def send_entries(box: ServiceContainer, entries: Iterable[Entry], target: str, user: str, scratch: Path) -> None:
    with tempfile.SpooledTemporaryFile(1 << 20, dir=str(scratch)) as tar:
        archive.write(tar, entries)
        tar.seek(0)
        _run(box, f"write {one_line(target)}", tool("sh", "-c", _UNPACK, target, user=user), _chunks(tar), tar, 0)


@disk_errors("copy files out of a sandbox")
def download(box: ServiceContainer, source: str, target: Path, exclude: Sequence[str], limit: int = MAX_BYTES) -> None:
    """A folder's content is added to `target`. No link there is followed, and no special file or setuid bit comes."""
    target.parent.mkdir(parents=True, exist_ok=True)
    found = box.ask("stat", path=source).get("fields")
    with tempfile.TemporaryFile(dir=target.parent) as file:
        if not found or found[0] & 0o170000 != 0o040000:
            read_file(box, source, file, "0", limit)
            file.seek(0)
            Tree(target.parent).write(target.name, _chunks(file), found[0] & 0o755 | 0o400 if found else 0o644)
            return
        if target.exists() and not target.is_dir():
            raise SandboxError(f"cannot copy the folder {one_line(source)} to {target}, which is a file")
        command = tool("sh", "-c", _PACK, source, *(f"--exclude={pattern}" for pattern in exclude))
        _run(box, f"read {one_line(source)}", command, (), file, limit)
        require_room(target.parent, file.tell())
        file.seek(0)
        draft = Path(tempfile.mkdtemp(prefix=".download-", dir=target.parent))
        try:
            archive.unpack(_plain(archive.members(file, limit)), draft / "files")
            if target.exists():
                Tree(draft / "files").copy_to(Tree(target))
            else:
                (draft / "files").rename(target)
        except (ValueError, tarfile.TarError) as error:
            raise LimitExceeded(f"cannot read {one_line(source)}: {one_line(str(error))}") from None
        finally:
            remove_tree(draft)


def _plain(members: archive.Members) -> archive.Members:
    for member, content in members:
        member.name = member.name.removeprefix("./")
        if member.name != "." and (member.isfile() or member.isdir() or member.issym()):
            yield member, content
