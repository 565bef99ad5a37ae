"""Many streams over one connection: a container's standard input and output, which is also its lifeline.

Each stream has a window, so one that nobody reads holds up no other.
"""

from __future__ import annotations

import json
import struct
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

DATA, ERRORS, END, MESSAGE, _OPEN, _CREDIT, _CLOSE = range(7)
CHUNK = 1 << 17
MAX_FRAME = 4 << 20
_WINDOW = 1 << 20
_HEADER = struct.Struct(">QBI")
HEARTBEAT = _HEADER.pack(0, _CREDIT, 0)


class Stream:
    def __init__(self, channel: Channel, number: int) -> None:
        self._channel, self._number = channel, number
        self._changed = threading.Condition()
        self._inbox: deque[tuple[int, bytes]] = deque()
        self._room, self._taken, self._unread = _WINDOW, 0, 0
        self.closed = False

    def send(self, kind: int, content: bytes = b"", timeout: float | None = None) -> None:
        """Raise `BrokenPipeError` once either side has closed, and `TimeoutError` if the window stays full."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._room > 0 or self.closed, timeout):
                raise TimeoutError
            if self.closed:
                raise BrokenPipeError
            self._room -= _HEADER.size + len(content)
        self._channel.write(self._number, kind, content)

    def tell(self, **message: Any) -> None:
        self.send(MESSAGE, json.dumps(message).encode())

    def receive(self, timeout: float | None = None) -> tuple[int, bytes] | None:
        """None once it is closed and all has been read. Raises `TimeoutError`."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._inbox or self.closed, timeout):
                raise TimeoutError
            if not self._inbox:
                return None
            kind, content = self._inbox.popleft()
            self._taken += _HEADER.size + len(content)
            credit = self._taken if self._taken >= _WINDOW // 4 else 0
            self._taken, self._unread = self._taken - credit, self._unread - credit
        if credit:
            with suppress(OSError):
                self._channel.write(self._number, _CREDIT, credit.to_bytes(4, "big"))
        return kind, content

    def answer(self, timeout: float | None = None) -> dict[str, Any]:
        """The next message; empty if the stream has closed."""
        received = self.receive(timeout)
        return dict(json.loads(received[1])) if received else {}

    def wait_closed(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.closed)

    def close(self) -> None:
        if not self.closed:
            self.deliver(_CLOSE, b"")
            with suppress(OSError):
                self._channel.write(self._number, _CLOSE, b"")

    def deliver(self, kind: int, content: bytes) -> None:
        with self._changed:
            if kind == _CREDIT:
                self._room += int.from_bytes(content, "big")
            elif kind == _CLOSE or self._unread > _WINDOW + 2 * MAX_FRAME:
                self.closed = True
                self._channel.streams.pop(self._number, None)
            else:
                self._unread += _HEADER.size + len(content)
                self._inbox.append((kind, content))
            self._changed.notify_all()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()


class Channel:
    """`serve` gets each stream that the other side opens, on a thread of its own. The sides differ in `first`."""

    def __init__(self, write: Callable[[bytes], None], serve: Callable[[Stream, Any], None], first: int) -> None:
        self._write, self._serve, self._numbers = write, serve, count(first, 2)
        self._writing, self._pending = threading.Lock(), bytearray()
        self.streams: dict[int, Stream] = {}
        self.closed = False

    def write(self, number: int, kind: int, content: bytes) -> None:
        with self._writing:
            self._write(_HEADER.pack(number, kind, len(content)) + content)

    def open(self, **request: Any) -> Stream:
        if len(content := json.dumps(request).encode()) > MAX_FRAME:
            raise ValueError(f"a request is over the limit of {MAX_FRAME:,} bytes")
        number = next(self._numbers)
        stream = self.streams[number] = Stream(self, number)
        with suppress(OSError):
            self.write(number, _OPEN, content)
        if self.closed:
            stream.deliver(_CLOSE, b"")
        return stream

    def feed(self, received: bytes) -> None:
        """Take in what has come. It never blocks. Raises `ValueError` if the other side does not speak our protocol."""
        self._pending += received
        while len(self._pending) >= _HEADER.size:
            number, kind, size = _HEADER.unpack_from(self._pending)
            if size > MAX_FRAME:
                raise ValueError("a frame is too long")
            if len(self._pending) < (end := _HEADER.size + size):
                return
            content = bytes(self._pending[_HEADER.size : end])
            del self._pending[:end]
            if kind == _OPEN:
                self._accept(number, json.loads(content))
            elif stream := self.streams.get(number):
                stream.deliver(kind, content)

    def _accept(self, number: int, request: Any) -> None:
        stream = self.streams[number] = Stream(self, number)

        def serve() -> None:
            with stream, suppress(OSError):
                self._serve(stream, request)

        if not in_background(serve):
            stream.close()

    def close(self) -> None:
        self.closed = True
        for stream in list(self.streams.values()):
            stream.deliver(_CLOSE, b"")


def in_background(call: Callable[..., object], *arguments: object) -> threading.Thread | None:
    """None at the limit on processes."""
    thread = threading.Thread(target=call, args=arguments, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread
