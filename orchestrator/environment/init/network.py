"""The container's only interface, whose other end is this program. It decides nothing; the controller does.

A packet for another service goes to the controller as it is. A TCP connection to anywhere else waits until the
controller has made it, and is then turned back to a socket of ours. So no program needs to know of a proxy, and no
well-known port is taken.
"""

from __future__ import annotations

import fcntl
import os
import queue
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import cycle

from . import packets
from .channel import CHUNK, DATA, Channel, Stream, in_background
from .relay import Relay, reset_on_close
from .socket_table import SocketTable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_NAME, _MTU = b"eth0", 65000
_TUNSETIFF, _TUN_WITHOUT_HEADER, _UP = 0x400454CA, 0x1001, 0x41
_SET_ADDRESS, _SET_MASK, _SET_MTU, _SET_FLAGS, _ADD_ROUTE = 0x8916, 0x891C, 0x8922, 0x8914, 0x890B
_MOST_FLOWS = 20_000
# The last packets of a connection come after its sockets have closed.
_LINGER = 10
_GATEWAY_SECONDS = 30
_CONNECT_POLL_INTERVAL = 0.5
_socket_table = SocketTable()


def _socket_address(address: str) -> bytes:
    return struct.pack("H2x4s8x", socket.AF_INET, socket.inet_aton(address))


def make_interface(address: str, router: str) -> int:
    tun = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tun, _TUNSETIFF, struct.pack("16sH22x", _NAME, _TUN_WITHOUT_HEADER))
    with socket.socket(type=socket.SOCK_DGRAM) as control:
        for call, value in (
            (_SET_ADDRESS, _socket_address(address)),
            (_SET_MASK, _socket_address("255.255.255.0")),
            (_SET_MTU, struct.pack("i", _MTU)),
            (_SET_FLAGS, struct.pack("H", _UP)),
        ):
            fcntl.ioctl(control, call, struct.pack("16s24s", _NAME, value))
        anywhere = _socket_address("0.0.0.0")
        route = struct.pack("L16s16s16sH", 0, anywhere, _socket_address(router), anywhere, 3)
        fcntl.ioctl(control, _ADD_ROUTE, route.ljust(128, b"\0"))
    return tun


def listen(address: str | tuple[str, int]) -> socket.socket:
    server = socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
    server.bind(address)
    server.listen(1024)
    return server


def _join(one: socket.socket, other: socket.socket) -> None:
    def pump(source: socket.socket, target: socket.socket) -> None:
        with suppress(OSError):
            while chunk := source.recv(CHUNK):
                target.sendall(chunk)
        with suppress(OSError):
            target.shutdown(socket.SHUT_WR)

    if thread := in_background(pump, one, other):
        pump(other, one)
        thread.join()


def _carry(connection: socket.socket, stream: Stream, path: str, is_client_closed: Callable[[], bool]) -> None:
    """To the gateway's socket at `path`, which may still be starting, or else to the controller."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not path:
        Relay(connection, stream, is_peer_closed=is_client_closed).run()
        return
    stream.close()
    deadline = time.monotonic() + _GATEWAY_SECONDS
    with socket.socket(socket.AF_UNIX) as gateway:
        while gateway.connect_ex(path):
            if time.monotonic() > deadline:
                return
            time.sleep(0.01)
        _join(connection, gateway)


def serve_loopback(channel: Channel, server: socket.socket) -> None:
    """A port of the container's loopback that leads out of it."""

    address, port = server.getsockname()

    def carry(connection: socket.socket, client_address: tuple[str, int]) -> None:
        is_client_closed = partial(_socket_table.is_closed, client_address[1], address, port)
        with connection, channel.open(do="connect", address=address, port=port) as stream:
            if (answer := stream.answer()).get("connected"):
                _carry(connection, stream, answer.get("path", ""), is_client_closed)
            else:
                reset_on_close(connection)

    while True:
        with suppress(OSError):
            in_background(carry, *server.accept())


def serve_inward(server: socket.socket, port: int) -> None:
    """The way by which the gateway publishes a port of the container's loopback."""

    def carry(connection: socket.socket) -> None:
        with connection, socket.socket() as inside:
            inside.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if not inside.connect_ex(("127.0.0.1", port)):
                _join(connection, inside)

    while True:
        with suppress(OSError):
            in_background(carry, server.accept()[0])


def _wait_for_answer(stream: Stream, is_client_closed: Callable[[], bool]) -> dict[str, Any]:
    """Return the controller's answer to a connect request. Raise `TimeoutError` if the client stops waiting."""
    while True:
        try:
            return stream.answer(_CONNECT_POLL_INTERVAL)
        except TimeoutError:
            if is_client_closed():
                raise


class _Flow:
    """One connection out. Our socket sees it come from `alias`, a port that no other has."""

    def __init__(self, first: packets.Packet, alias: int) -> None:
        self.first, self.alias = first, alias
        self.accepted: queue.SimpleQueue[socket.socket] = queue.SimpleQueue()
        self.is_connected, self.ended = False, 0.0


class Interface:
    def __init__(self, channel: Channel, tun: int, address: str, router: str) -> None:
        self._channel, self._tun, self._router = channel, tun, socket.inet_aton(router)
        self._server = listen((address, 0))
        self._port = self._server.getsockname()[1]
        self._flows: dict[tuple[int, bytes, int], _Flow] = {}
        self._by_alias: dict[int, _Flow] = {}
        self._aliases, self._swept = cycle(range(1024, 1 << 16)), 0.0
        self._peers = channel.open(do="link")

    def start(self) -> None:
        for loop in self._read, self._accept, self._take_from_peers:
            in_background(loop)

    def _write(self, raw: bytes | bytearray) -> None:
        with suppress(OSError):
            os.write(self._tun, raw)

    def _take_from_peers(self) -> None:
        while received := self._peers.receive():
            self._write(received[1])

    def _accept(self) -> None:
        while True:
            with suppress(OSError):
                connection, (_, alias) = self._server.accept()
                if flow := self._by_alias.get(alias):
                    flow.accepted.put(connection)

    def _read(self) -> None:
        while True:
            if not (packet := packets.parse(os.read(self._tun, 1 << 16))):
                continue
            if packet.target[:3] == self._router[:3] and packet.target != self._router:
                with suppress(OSError):
                    self._peers.send(DATA, packet.raw)
            elif packet.protocol == packets.TCP:
                self._translate(packet)
            elif packet.protocol == packets.UDP and packet.target_port == 53:
                in_background(self._resolve, packet)
            else:
                self._write(packets.unreachable(packet, packets.PROHIBITED))

    def _resolve(self, packet: packets.Packet) -> None:
        if question := packets.question_in(packet):
            with self._channel.open(do="resolve", name=question.name) as stream:
                answer = stream.answer()
            address = socket.inet_aton(answer["address"]) if answer.get("address") else b""
            error_code = packets.NO_SUCH_NAME if "address" in answer else packets.SERVER_FAILURE
            self._write(packets.dns_answer(packet, question, address, error_code))

    def _translate(self, packet: packets.Packet) -> None:
        if packet.source_port == self._port:
            if flow := self._by_alias.get(packet.target_port):
                self._write(packets.turned_back(packet, flow.first.target_port, flow.first.source_port))
            return
        flow = self._flows.get(key := (packet.source_port, packet.target, packet.target_port))
        if packets.opens_connection(packet) and (not flow or flow.ended):
            self._sweep()
            if len(self._by_alias) < _MOST_FLOWS:
                flow = _Flow(packet, next(alias for alias in self._aliases if alias not in self._by_alias))
                self._flows[key] = self._by_alias[flow.alias] = flow
                if not in_background(self._connect, flow):
                    flow.ended = time.monotonic()
        elif flow and flow.is_connected:
            self._write(packets.turned_back(packet, flow.alias, self._port))

    def _sweep(self) -> None:
        if (now := time.monotonic()) > self._swept + 1:
            self._swept = now
            self._by_alias = {n: f for n, f in self._by_alias.items() if not f.ended or f.ended > now - _LINGER}
            self._flows = {key: flow for key, flow in self._flows.items() if flow.alias in self._by_alias}

    def _connect(self, flow: _Flow) -> None:
        first = flow.first
        address = socket.inet_ntoa(first.target)
        is_client_closed = partial(_socket_table.is_closed, first.source_port, address, first.target_port)
        stream = self._channel.open(do="connect", address=address, port=first.target_port)
        with stream, suppress(OSError, queue.Empty):
            if (answer := _wait_for_answer(stream, is_client_closed)).get("connected"):
                flow.is_connected = True
                self._write(packets.turned_back(first, flow.alias, self._port))
                with flow.accepted.get(timeout=_LINGER) as connection:
                    _carry(connection, stream, answer.get("path", ""), is_client_closed)
            else:
                flow.ended = time.monotonic()
                self._write(packets.unreachable(first, packets.REFUSED if answer.get("failed") else packets.PROHIBITED))
        flow.ended = time.monotonic()
