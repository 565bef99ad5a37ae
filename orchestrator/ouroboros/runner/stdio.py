"""`IsolatedServer(stdio_path=...)`: appends a sandbox's output to a file on the host."""

import logging
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from orchestrator.errors import InputError, OrchestratorError
from orchestrator.sandbox import limits
from orchestrator.sandbox.handle import Handle

log = logging.getLogger(__name__)
_DRAIN_TIMEOUT = 10


def validate_stdio_path(stdio_path: Path, data_root: Path | None) -> None:
    """Raise `InputError` if `stdio_path` leads through `data_root`, where a task could replace it with a link."""
    components = (stdio_path, *stdio_path.parents)
    if data_root and any(path.resolve().is_relative_to(data_root.resolve()) for path in components):
        raise InputError(
            f"stdio_path {stdio_path} is inside data_root, which tasks can write to", hint="a path outside data_root"
        )


class OutputCapture:
    """Appends a header line and the output of one start to `stdio_path`, which is created with mode 600."""

    def __init__(self, stdio_path: Path) -> None:
        self._path = stdio_path
        self._thread: threading.Thread | None = None
        self._byte_count = 0
        try:
            stdio_path.parent.mkdir(parents=True, exist_ok=True)
            self._append(f"--- server start at {datetime.now(UTC).isoformat(timespec='seconds')} ---\n".encode())
        except OSError as error:
            raise InputError(f"cannot write to stdio_path {stdio_path}: {error.strerror}") from None

    def follow(self, handle: Handle) -> None:
        """Copy the output of a started sandbox in the background, from its first line until the sandbox exits."""
        chunks = map(limits.without_first_line, handle.containers["sandbox"].follow())
        self._thread = threading.Thread(target=self._copy_chunks, args=(chunks, handle), name="stdio", daemon=True)
        self._thread.start()

    def finish(self, handle: Handle) -> None:
        """Complete the file after the sandbox of `handle` has been stopped."""
        if self._thread:
            self._thread.join(_DRAIN_TIMEOUT)
        # A start that failed was never followed, and a sandbox can be removed before the thread has connected.
        if not self._byte_count:
            with suppress(OrchestratorError):
                self._copy_chunks([handle.logs().encode()], handle)

    def _copy_chunks(self, chunks: Iterable[bytes], handle: Handle) -> None:
        """Append `chunks` up to the sandbox's `log_size`: a task can print without end."""
        max_bytes = handle.record.limits.log_size
        try:
            for chunk in chunks:
                self._append(chunk[: max_bytes - self._byte_count])
                self._byte_count += len(chunk)
                if self._byte_count > max_bytes:
                    self._append(f"\n[later output was dropped at the {limits.size(max_bytes)} log limit]\n".encode())
                    return
        except OSError as error:
            log.warning("cannot write to stdio_path %s: %s", self._path, error.strerror)
        except OrchestratorError as error:
            if not handle.stopped:
                log.warning("stdio_path %s may be incomplete: %s", self._path, error.cause)

    def _append(self, content: bytes) -> None:
        with open(self._path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(content)
