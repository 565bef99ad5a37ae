"""Suppresses the chat turn that a server starts after a restart, which would count as a task and cause another cycle.

A boot starts that turn if it finds the restart marker, unless it also finds `NO_CHAT_TURN`. Ouroboros v7 ignores that
flag after a restart that it requested itself. So the marker is renamed as a worker renames it to claim it. The next
worker takes over a claim whose process is gone, and verifies the restart as usual.
"""

import threading
from contextlib import suppress

from orchestrator.errors import SandboxError
from orchestrator.files.tree import Tree
from orchestrator.ouroboros.evolution.campaign import CLAIMED_RESTART_MARKER, RESTART_MARKER

_SHUTDOWN_ENTRY = "state/shutdown_entry.json"
_MAX_MARKER_BYTES = 1 << 20
# Several seconds pass between a server's shutdown entry and the next boot's check for the marker.
_POLL_INTERVAL = 0.1


def claim_restart_marker(data: Tree) -> None:
    """Call this only between a server's shutdown and its next boot: the shutdown itself depends on the marker."""
    if (content := data.read(RESTART_MARKER, _MAX_MARKER_BYTES)) is not None:
        data.write(CLAIMED_RESTART_MARKER, content)
        data.remove(RESTART_MARKER)


class RestartWatcher:
    """A thread that claims the marker of each restart of a running server, also while its lane is scoring a task."""

    def __init__(self, data: Tree) -> None:
        self._data = data
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._watch_marker, name="restart-watcher", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closed.set()
        self._thread.join()

    def _watch_marker(self) -> None:
        while not self._is_closed.wait(_POLL_INTERVAL):
            # The sandbox controls these files. The lane reports a data root that has become unusable.
            with suppress(SandboxError, OSError):
                marker, shutdown_entry = self._data.stat(RESTART_MARKER), self._data.stat(_SHUTDOWN_ENTRY)
                if marker and shutdown_entry and shutdown_entry.st_mtime_ns >= marker.st_mtime_ns:
                    claim_restart_marker(self._data)
