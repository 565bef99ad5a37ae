"""HTTP/1.1 over blocking sockets. h11 does all parsing and framing."""

import base64
import functools
import json
import select
import socket
import ssl
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import h11

from .config import UpstreamConfig

Headers = list[tuple[bytes, bytes]]
BROKEN = (OSError, h11.ProtocolError)
# Longer than an agent waits for a model's reply.
SILENCE_SECONDS = 3600
_CONNECT_SECONDS = 30
_BLOCK = 1 << 18
_HOP_BY_HOP = frozenset(b"connection keep-alive proxy-connection te trailer transfer-encoding expect upgrade".split())


def header(message: h11.Request | h11.Response, name: bytes) -> str:
    return b", ".join(value for key, value in message.headers if key == name).decode("latin-1")


def passed_on(message: h11.Request | h11.Response | h11.InformationalResponse, without: Collection[bytes]) -> Headers:
    pairs = message.headers.raw_items()
    return [(name, value) for name, value in pairs if name.lower() not in _HOP_BY_HOP and name.lower() not in without]


def readable(*sockets: socket.socket, seconds: float) -> list[int]:
    watch = select.poll()
    for each in sockets:
        watch.register(each, select.POLLIN)
    return [descriptor for descriptor, _ in watch.poll(seconds * 1000)]


def _is_closed(connection: socket.socket) -> bool:
    return not connection.recv(1, socket.MSG_PEEK)


class Peer:
    """The other end of one connection."""

    def __init__(self, connection: socket.socket, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.socket, self.http = connection, h11.Connection(role)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, *events: h11.Event) -> None:
        self.socket.sendall(b"".join(self.http.send(event) or b"" for event in events))

    def receive(self, on_behalf_of: "Peer | None" = None) -> object:
        """The next event. The wait ends if the peer for whom it is made hangs up; both must then be without TLS."""
        while (event := self.http.next_event()) is h11.NEED_DATA:
            if self.http.they_are_waiting_for_100_continue:
                self.send(h11.InformationalResponse(status_code=100, headers=[]))
            other = on_behalf_of and on_behalf_of.socket
            if other and readable(self.socket, other, seconds=-1) == [other.fileno()] and _is_closed(other):
                raise ConnectionResetError
            self.http.receive_data(self.socket.recv(_BLOCK))
        return event

    def response(self, on_behalf_of: "Peer | None" = None) -> h11.Response | h11.InformationalResponse:
        """The final response, or the one that switches protocols."""
        while isinstance(event := self.receive(on_behalf_of), h11.Response | h11.InformationalResponse):
            if event.status_code == 101 or event.status_code >= 200:
                return event
        raise ConnectionResetError

    def body(self, on_behalf_of: "Peer | None" = None) -> Iterator[bytes]:
        while isinstance(event := self.receive(on_behalf_of), h11.Data):
            yield bytes(event.data)

    def send_body(self, chunks: Iterable[bytes]) -> None:
        for chunk in filter(None, chunks):
            self.send(h11.Data(data=chunk))
        self.send(h11.EndOfMessage())

    def answer(self, request: h11.Request, status: int, message: str = "", headers: Iterable[Any] = ()) -> None:
        """A response of the gateway's own."""
        # Closing with a request unread would reset the connection, and the client would never see why.
        while self.http.their_state is h11.SEND_BODY and not self.http.they_are_waiting_for_100_continue:
            self.receive()
        body = json.dumps({"error": {"message": message}}).encode() if message else b""
        headers = [("Content-Type", "application/json"), ("Content-Length", str(len(body))), *headers]
        self.send(h11.Response(status_code=status, headers=headers))
        self.send_body([] if request.method == b"HEAD" else [body])

    def start_next(self) -> bool:
        """Make the connection ready for another request, if it can take one."""
        if reusable := self.http.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            self.http.start_next_cycle()
        return reusable


@functools.cache
def _trust(ca_file: str) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if ca_file:
        context.load_verify_locations(ca_file)
    return context


def _dial(where: str | tuple[str, int], patience: float) -> socket.socket:
    if not isinstance(where, str):
        return socket.create_connection((where[0], where[1]), _CONNECT_SECONDS)
    deadline = time.monotonic() + patience
    while True:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(where)
        except OSError:
            connection.close()
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.02)
        else:
            return connection


class Upstream:
    """Connections to one service, kept for `idle` seconds. `patience` is for a relay that may still be starting."""

    def __init__(self, address: UpstreamConfig, ca_file: str = "", *, idle: float = 20, patience: float = 10) -> None:
        self.address, self._ca_file, self._idle_seconds, self._patience = address, ca_file, idle, patience
        self._idle: list[tuple[float, Peer]] = []

    @contextmanager
    def connection(self) -> Iterator[Peer]:
        peer, kept = self._reuse() or self._connect(), False
        try:
            yield peer
            if kept := peer.start_next():
                self._idle.append((time.monotonic(), peer))
        finally:
            if not kept:
                peer.socket.close()

    def _reuse(self) -> Peer | None:
        with suppress(IndexError):
            while True:
                since, peer = self._idle.pop()
                # An idle connection has something to read only if it has been closed.
                if time.monotonic() < since + self._idle_seconds and not readable(peer.socket, seconds=0):
                    return peer
                peer.socket.close()
        return None

    def _connect(self) -> Peer:
        address, connection = self.address, _dial(self.address["dial"], self._patience)
        try:
            connection.settimeout(_CONNECT_SECONDS)
            if address["bridged"]:
                with connection.makefile("rb", buffering=0) as answer:
                    if complaint := answer.readline(200).strip():
                        raise ConnectionRefusedError(complaint.decode(errors="replace"))
            if address["tunnel"]:
                self._open_tunnel(Peer(connection, h11.CLIENT))
            if address["tls_name"]:
                connection = _trust(self._ca_file).wrap_socket(connection, server_hostname=address["tls_name"])
            connection.settimeout(SILENCE_SECONDS)
        except BaseException:
            connection.close()
            raise
        return Peer(connection, h11.CLIENT)

    def _open_tunnel(self, proxy: Peer) -> None:
        target, login = self.address["tunnel"], base64.b64encode(self.address["login"].encode()).decode()
        headers = [("Host", target), *([("Proxy-Authorization", f"Basic {login}")] if login else [])]
        proxy.send(h11.Request(method="CONNECT", target=target, headers=headers), h11.EndOfMessage())
        if (status := proxy.response().status_code) != 200:
            raise ConnectionRefusedError(f"the company's proxy answered {status}")
