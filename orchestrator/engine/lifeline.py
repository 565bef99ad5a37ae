"""A held connection to a container's standard input, which the kernel closes when this process dies."""

import os
import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from orchestrator.engine.connection import translated
from orchestrator.files import descriptors

_HEARTBEAT = 10.0
_FRAME = struct.Struct(">B3xI")


class Lifeline:
    def __init__(self, attached: Any) -> None:
        """Take over the socket of an attach call."""
        self._response = attached._response
        self._socket: socket.socket = getattr(attached, "_sock", attached)
        self._closed = threading.Event()
        self._sending = threading.Lock()
        self._descriptor = descriptors.keep_from_children(self._socket.fileno())
        self._pid = os.getpid()

    def send(self, data: bytes) -> None:
        with self._sending, translated("pass input to a container"):
            self._socket.sendall(data)

    def keep_alive(self, beat: bytes = b"\n") -> None:
        """Send `beat` every few seconds, by which the container tells a quiet controller from a lost engine."""
        threading.Thread(target=self._beat, args=[beat], name="lifeline", daemon=True).start()

    def _beat(self, beat: bytes) -> None:
        with suppress(OSError):
            while not self._closed.wait(_HEARTBEAT):
                with self._sending:
                    self._socket.sendall(beat)

    def output(self) -> Iterator[tuple[bool, bytes]]:
        """What the container writes until it ends or `hang_up`, and whether that was to its standard error."""
        pending = bytearray()
        while chunk := self._receive():
            pending += chunk
            while len(pending) >= _FRAME.size:
                stream, size = _FRAME.unpack_from(pending)
                if len(pending) < _FRAME.size + size:
                    break
                yield stream == 2, bytes(pending[_FRAME.size : _FRAME.size + size])
                del pending[: _FRAME.size + size]

    def _receive(self) -> bytes:
        with suppress(OSError):
            while True:
                with suppress(TimeoutError):
                    return self._socket.recv(1 << 18)
        return b""

    def hang_up(self) -> None:
        """End the connection under any thread that is using it, which `close` alone would not."""
        if self._pid == os.getpid():
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self._closed.is_set() or self._pid != os.getpid():
            return
        self._closed.set()
        with self._sending:
            self._socket.detach()
            descriptors.close(self._descriptor)
        self._response.close()
