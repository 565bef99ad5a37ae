"""Relays one TCP connection over a stream. PID 1 and the controller each run one end.

A FIN travels as an `END` frame. A stream that closes without one stands for a reset.
"""

from __future__ import annotations

import fcntl
import select
import socket
import struct
import termios
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from .channel import CHUNK, DATA, END, Stream, in_background

# Seconds without progress after which the undelivered data of a closed socket is dropped.
LINGER_TIMEOUT = 60.0
# Replaces it when the socket's peer keeps sending to a closed stream, which TCP answers with a reset.
_RESET_TIMEOUT = 1.0
_POLL_INTERVAL = 0.1
_MAX_POLL_INTERVAL = 1.0


class Relay:
    """Copies data, half-closes and resets between `connection` and `stream`.

    Args:
        is_peer_closed: Returns whether the peer of `connection` has closed its socket. A FIN alone does not show
            that, since the peer may still be reading.
        write_timeout: Seconds that the peer may accept no data once `stream` has closed. Then it is reset.
    """

    def __init__(
        self,
        connection: socket.socket,
        stream: Stream,
        *,
        is_peer_closed: Callable[[], bool] = lambda: False,
        write_timeout: float = float("inf"),
    ) -> None:
        self._connection = connection
        self._stream = stream
        self._is_peer_closed = is_peer_closed
        self._write_timeout = write_timeout
        # The kernel reports a reset to one call only. If that is `send`, the next `recv` returns end of file.
        self._socket_lock = threading.Lock()
        self._write_error: OSError | None = None
        self._writer_finished = threading.Event()

    def run(self) -> None:
        """Return when the connection has ended. The caller then closes the socket, which sends any pending reset."""
        self._connection.setblocking(False)
        reader = in_background(self._run_reader)
        has_sent_fin = reader is not None and self._run_writer()
        self._writer_finished.set()
        if not has_sent_fin:
            reset_on_close(self._connection)
        if reader:
            if self._write_error is None:
                self._stream.wait_closed()
                self._wait_until_acknowledged()
            with suppress(OSError):
                # This wakes the reader and sends no packet.
                self._connection.shutdown(socket.SHUT_RD)
            reader.join()
        self._stream.close()

    def _run_reader(self) -> None:
        """Copy the socket to the stream, and close the stream when neither direction has more to deliver."""
        with self._stream, suppress(OSError):
            while chunk := self._read_chunk():
                self._send_frame(DATA, chunk)
            # EPIPE means that the peer's FIN came before its reset.
            if self._write_error is None or isinstance(self._write_error, BrokenPipeError):
                self._send_frame(END, b"")
                interval = _POLL_INTERVAL
                while not self._writer_finished.wait(interval) and not self._is_peer_closed():
                    interval = min(2 * interval, _MAX_POLL_INTERVAL)

    def _read_chunk(self) -> bytes:
        while True:
            wait_for_socket(self._connection, select.POLLIN, None)
            with self._socket_lock, suppress(BlockingIOError):
                return self._connection.recv(CHUNK)

    def _send_frame(self, kind: int, content: bytes) -> None:
        while True:
            try:
                self._stream.send(kind, content, LINGER_TIMEOUT)
                return
            except TimeoutError:
                if self._write_error or self._is_peer_closed():
                    raise
            except BrokenPipeError:
                if kind == DATA:
                    self._write_timeout = min(self._write_timeout, _RESET_TIMEOUT)
                raise

    def _run_writer(self) -> bool:
        """Copy the stream to the socket, and return whether that ended with a FIN."""
        with suppress(OSError):
            while frame := self._stream.receive():
                kind, content = frame
                if kind == END:
                    self._connection.shutdown(socket.SHUT_WR)
                    return True
                self._write_chunk(content)
        return False

    def _write_chunk(self, chunk: bytes) -> None:
        remaining = memoryview(chunk)
        progress_time = time.monotonic()
        while remaining:
            with self._socket_lock:
                try:
                    remaining = remaining[self._connection.send(remaining) :]
                    progress_time = time.monotonic()
                except BlockingIOError:
                    if not self._stream.closed:
                        progress_time = time.monotonic()
                    elif time.monotonic() - progress_time > self._write_timeout:
                        self._write_error = TimeoutError(f"the peer accepted no data for {self._write_timeout:g} s")
                        raise self._write_error from None
                except OSError as error:
                    self._write_error = error
                    raise
            if remaining:
                wait_for_socket(self._connection, select.POLLOUT, _POLL_INTERVAL)

    def _wait_until_acknowledged(self) -> None:
        """Wait for the send queue to empty, since a reset discards it. Only Linux reports its size."""
        interval = 0.001
        progress_time = time.monotonic()
        with suppress(OSError):
            previous_size = 0
            while queue_size := self._get_send_queue_size():
                if queue_size != previous_size:
                    previous_size = queue_size
                    progress_time = time.monotonic()
                elif time.monotonic() - progress_time > self._write_timeout:
                    return
                time.sleep(interval)
                interval = min(2 * interval, _POLL_INTERVAL)

    def _get_send_queue_size(self) -> int:
        """Return the number of unacknowledged bytes. Raise `OSError` if the connection no longer exists."""
        self._connection.getpeername()
        return int(struct.unpack("i", fcntl.ioctl(self._connection, termios.TIOCOUTQ, bytes(4)))[0])


def reset_on_close(connection: socket.socket) -> None:
    """Make `connection.close()` send a reset instead of a FIN."""
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def wait_for_socket(connection: socket.socket, events: int, timeout: float | None) -> bool:
    """Return whether `connection` has one of the poll `events`, or an error, within `timeout` seconds."""
    poller = select.poll()
    poller.register(connection, events)
    return bool(poller.poll(None if timeout is None else timeout * 1000))
