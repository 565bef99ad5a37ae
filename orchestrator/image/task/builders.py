"""Runs one build: with BuildKit through the `docker` program if both have it, else with the classic builder."""

import os
import re
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO

from orchestrator.engine import images
from orchestrator.engine.connection import Engine
from orchestrator.engine.images import BuildRequest
from orchestrator.files import descriptors
from orchestrator.image.task.context import BuildContext
from orchestrator.text import printable
from orchestrator.waiting import poll

MAX_LOG_BYTES = 1 << 20
# What the program needs to find the engine, its plug-ins and the logins of registries.
_PASSED = ("PATH", "HOME", "TMPDIR", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS", "SSL_CERT_FILE", "SSL_CERT_DIR")
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
# When the controller's end of standard input closes, the process group ends, and the engine then cancels the build.
_UNDER_LIFELINE = 'exec 3<&0; (cat <&3; kill -KILL 0) >/dev/null 2>&1 & "$@" </dev/null 3<&-; exit $?'
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]{1,1000}@")
_COLOURS = re.compile(r"\x1b\[[\d;]{0,20}m")


class BuildLog:
    """The start and the end of a build's output."""

    def __init__(self) -> None:
        self._start, self._end, self._size = bytearray(), bytearray(), 0

    def add(self, chunk: bytes) -> None:
        room = MAX_LOG_BYTES // 4 - len(self._start)
        self._start += chunk[:room]
        self._end += chunk[room:]
        del self._end[: -MAX_LOG_BYTES * 3 // 4]
        self._size += len(chunk)

    @property
    def text(self) -> str:
        left_out = self._size - len(self._start) - len(self._end)
        gap = f"\n[{left_out:,} bytes are left out]\n".encode() if left_out else b""
        text = _COLOURS.sub("", (self._start + gap + self._end).decode(errors="replace"))
        return printable(_CREDENTIALS.sub("", text).replace("\r\n", "\n").replace("\r", "\n"))


def _environment() -> dict[str, str]:
    passed = (*_PASSED, *_PROXIES, *map(str.lower, _PROXIES))
    env = {name: value for name, value in os.environ.items() if name in passed or name.startswith("DOCKER_")}
    # The tag does not say which platform, so the image must be the engine's own, as with the classic builder.
    env.pop("DOCKER_DEFAULT_PLATFORM", None)
    return env | {"DOCKER_BUILDKIT": "1", "BUILDX_NO_DEFAULT_ATTESTATIONS": "1"}


@cache
def _has_buildkit(program: str, _config: str | None) -> bool:
    """Since version 23 the program needs its plug-in buildx for that."""
    with suppress(OSError, subprocess.TimeoutExpired):
        command = [program, "build", "--help"]
        shown = subprocess.run(command, env=_environment(), stdin=subprocess.DEVNULL, capture_output=True, timeout=30)
        return shown.returncode == 0 and b"--progress" in shown.stdout
    return False


def buildkit_program(engine: Engine) -> str | None:
    program = shutil.which("docker")
    if not program or engine.host.podman or os.environ.get("DOCKER_BUILDKIT", "").lower() in ("0", "false"):
        return None
    return program if _has_buildkit(program, os.environ.get("DOCKER_CONFIG")) else None


def run_build(
    engine: Engine, request: BuildRequest, context: BuildContext, scratch: Path, log: BuildLog, left: set[str]
) -> str:
    """Returns how it failed, or "". `left` gains the ids of unnamed images that it has made. Raises TimeoutError.

    `scratch` is an empty folder with a name of its own. BuildKit knows a context by that name, and takes a file with
    the size and time of an earlier one for the same. Every task's is called `environment`, so it is given a copy.
    """
    if program := buildkit_program(engine):
        context.copy_to(scratch)
        return _with_buildkit(program, request, scratch, log.add)
    before, seen = images.unnamed(engine), set()

    def note(text: str) -> None:
        seen.update(re.findall(r"^ ---> ([0-9a-f]{12})$", text, re.M)[:1])
        log.add(text.encode(errors="replace"))

    try:
        with tempfile.TemporaryFile(dir=scratch) as archive:
            context.write(archive)
            archive.seek(0)
            return images.build(engine, request, archive, note)
    finally:
        left |= {each for each in images.unnamed(engine) - before if each.removeprefix("sha256:")[:12] in seen}


def _with_buildkit(program: str, request: BuildRequest, context: Path, note: Callable[[bytes], None]) -> str:
    flags = [
        f"--tag={request.tag}",
        f"--file={context / request.file}",
        f"--target={request.target}",
        "--progress=plain",
    ]
    flags += [f"--build-arg={name}={value}" for name, value in request.arguments.items()]
    far, near = os.pipe()
    descriptors.keep_from_children(near)
    try:
        process = subprocess.Popen(
            ["sh", "-c", _UNDER_LIFELINE, "sh", program, "build", *flags, context],
            stdin=far,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=_environment(),
            start_new_session=True,
        )
    except BaseException:
        descriptors.close(near)
        raise
    finally:
        os.close(far)

    def read(output: IO[bytes]) -> None:
        with output:
            while chunk := os.read(output.fileno(), 1 << 16):
                note(chunk)

    reader = threading.Thread(target=read, args=[process.stdout], daemon=True)
    try:
        reader.start()
        status = poll(process.poll, request.timeout)
    finally:
        descriptors.close(near)
        process.wait()
        reader.join(5)
    if status is None:
        raise TimeoutError
    return f"docker build exited with status {status}" if status else ""
