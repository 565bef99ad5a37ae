"""Runs git on the host, for repositories that no sandbox can write."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from orchestrator.errors import SourceError
from orchestrator.files.disk import CHUNK, DiskFull
from orchestrator.text import one_line

# Commits of ours have the same id whenever and wherever they are made.
_FIXED = {
    f"GIT_{role}_{key}": value
    for role in ("AUTHOR", "COMMITTER")
    for key, value in {"NAME": "orchestrator", "EMAIL": "orchestrator@localhost", "DATE": "946684800 +0000"}.items()
}
_READ_ONLY = {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "GIT_NO_REPLACE_OBJECTS": "1"}
# glibc would hand zlib's buffers back to the kernel after each object, which takes half the time for small files.
_KEEP_HEAP = {"MALLOC_TOP_PAD_": str(16 << 20)}
NO_USER_CONFIG = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
_NO_ROOM = re.compile(rb"No space left on device|Disk quota exceeded|Out of diskspace")
_PLAIN = ("core.fsmonitor=false", "core.splitIndex=false", "core.hooksPath=/dev/null", "commit.gpgSign=false")


def _command(folder: Path, arguments: Sequence[str | Path]) -> list[str | Path]:
    return ["git", "-C", folder, *(part for setting in _PLAIN for part in ("-c", setting)), *arguments]


def _environment(env: Mapping[str, str]) -> dict[str, str]:
    # Inside a git hook, GIT_DIR and its like would point every command at another repository.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("GIT_") or k.startswith("GIT_CONFIG")}
    return {**_KEEP_HEAP, **inherited, **_FIXED, **_READ_ONLY, "LC_ALL": "C", **env}


def start_git(folder: Path, *arguments: str, env: Mapping[str, str] = {}) -> subprocess.Popen[bytes]:
    """A command that is given its input bit by bit, and whose output is of no use."""
    quiet = subprocess.DEVNULL
    return subprocess.Popen(
        _command(folder, arguments), stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, env=_environment(env)
    )


def git(
    folder: Path, *arguments: str | Path, stdin: bytes = b"", env: Mapping[str, str] = {}, may_fail: bool = False
) -> bytes:
    """A git command's output. With `may_fail`, a failure gives no output in place of an error."""
    try:
        result = subprocess.run(_command(folder, arguments), input=stdin, capture_output=True, env=_environment(env))
    except FileNotFoundError:
        raise SourceError("git is not installed") from None
    if result.returncode and not may_fail:
        # git does not always say why it could not write.
        if _NO_ROOM.search(result.stderr) or (os.access(folder, os.W_OK) and shutil.disk_usage(folder).free < CHUNK):
            raise DiskFull(f"git found the disk of {folder} full", hint="free some space; `orchestrator gc`")
        raise SourceError(f"git failed in {folder}: {one_line(result.stderr.decode(errors='replace'), 400)}")
    return b"" if result.returncode else result.stdout


def git_lines(folder: Path, *arguments: str | Path, env: Mapping[str, str] = {}, may_fail: bool = False) -> list[str]:
    return os.fsdecode(git(folder, *arguments, env=env, may_fail=may_fail)).splitlines()
