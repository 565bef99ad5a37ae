"""Tells a TCP socket that a process has closed from one that it has only shut down for writing. Both send a FIN."""

from __future__ import annotations

import socket
import sys
import threading
import time
from contextlib import suppress

_MIN_SCAN_INTERVAL = 0.05
# The last hex digits of an IPv4-mapped IPv6 address are those of the IPv4 address.
_ENDPOINT_LENGTH = len("0100007F:0050")


class SocketTable:
    """The container's TCP sockets that have a file descriptor, from `/proc/net`. Concurrent callers share a scan."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._scan_time = 0.0
        self._open_sockets: set[tuple[int, bytes]] = set()

    def is_closed(self, local_port: int, remote_address: str, remote_port: int) -> bool:
        """Return whether no process holds this socket. If the table cannot be read, return False."""
        address = int.from_bytes(socket.inet_aton(remote_address), sys.byteorder)
        key = local_port, b"%08X:%04X" % (address, remote_port)
        try:
            return key not in self._scan_sockets()
        except OSError:
            return False

    def _scan_sockets(self) -> set[tuple[int, bytes]]:
        """Return the result of a scan that started after this call."""
        call_time = time.monotonic()
        with self._lock:
            if self._scan_time <= call_time:
                time.sleep(max(0, self._scan_time + _MIN_SCAN_INTERVAL - time.monotonic()))
                scan_time = time.monotonic()
                # A read can skip a row while other sockets open or close, so the tables are read twice.
                self._open_sockets = _read_open_sockets() | _read_open_sockets()
                self._scan_time = scan_time
            return self._open_sockets


def _read_open_sockets() -> set[tuple[int, bytes]]:
    """Return the local port and the remote endpoint of each TCP socket that has an inode."""
    rows = _read_rows("/proc/net/tcp")
    with suppress(FileNotFoundError):
        rows += _read_rows("/proc/net/tcp6")
    return {(int(row[1][-4:], 16), row[2][-_ENDPOINT_LENGTH:]) for row in rows if row[9] != b"0"}


def _read_rows(path: str) -> list[list[bytes]]:
    with open(path, "rb") as file:
        return [line.split() for line in file][1:]
