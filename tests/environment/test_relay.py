"""Two relays joined by a channel, as PID 1 and the controller run them, between loopback sockets."""

import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from orchestrator.environment.init import relay
from orchestrator.environment.init.channel import Channel, in_background
from orchestrator.environment.init.relay import Relay, reset_on_close

TIMEOUT = 30


class RelayedConnection:
    """`client` and `server` are the outer sockets. The server's relay sets `is_released` when it ends."""

    def __init__(self, stack):
        self.client, client_side = create_tcp_pair(stack)
        self.server, server_side = create_tcp_pair(stack)
        self.is_released = threading.Event()

        def run_server_relay(stream, _request):
            with server_side:
                Relay(server_side, stream, write_timeout=relay.LINGER_TIMEOUT).run()
            self.is_released.set()

        def run_client_relay():
            with client_side:
                Relay(client_side, init_channel.open(), is_peer_closed=lambda: self.client.fileno() == -1).run()

        init_socket, controller_socket = map(stack.enter_context, socket.socketpair())
        stack.callback(init_socket.shutdown, socket.SHUT_RDWR)
        init_channel = Channel(init_socket.sendall, None, 2)
        in_background(feed_channel, init_socket, init_channel)
        in_background(feed_channel, controller_socket, Channel(controller_socket.sendall, run_server_relay, 1))
        in_background(run_client_relay)


def create_tcp_pair(stack):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        outer_socket = stack.enter_context(socket.create_connection(listener.getsockname(), TIMEOUT))
        return outer_socket, listener.accept()[0]


def feed_channel(connection, channel):
    with suppress(OSError):
        while chunk := connection.recv(1 << 16):
            channel.feed(chunk)
    channel.close()


def read_until_closed(connection):
    """Return the data, and whether a reset ended it."""
    content = bytearray()
    try:
        while chunk := connection.recv(1 << 16):
            content += chunk
    except ConnectionResetError:
        return content, True
    return content, False


def send_and_shut_down(connection, content):
    connection.sendall(content)
    connection.shutdown(socket.SHUT_WR)


def fill_buffers(connection):
    connection.settimeout(0.5)
    with suppress(TimeoutError):
        while True:
            connection.sendall(bytes(1 << 16))


@pytest.fixture
def connection():
    with ExitStack() as stack:
        yield RelayedConnection(stack)


@pytest.fixture
def short_linger_timeout(monkeypatch):
    monkeypatch.setattr(relay, "LINGER_TIMEOUT", 0.2)


@pytest.mark.parametrize("seed", range(8))
def test_data_and_half_closes_pass_in_both_directions(connection, seed):
    generator = random.Random(seed)
    request, response = (generator.randbytes(generator.choice([0, 1, 200_000, 8_000_000])) for _ in range(2))
    with ThreadPoolExecutor(3) as threads:
        threads.submit(send_and_shut_down, connection.client, request)
        threads.submit(send_and_shut_down, connection.server, response)
        received_request = threads.submit(read_until_closed, connection.server)
        assert read_until_closed(connection.client) == (response, False)
        assert received_request.result() == (request, False)
    assert connection.is_released.wait(TIMEOUT)


def test_reset_is_not_taken_for_end_of_file_while_the_client_writes():
    for _ in range(30):
        with ExitStack() as stack:
            connection = RelayedConnection(stack)
            connection.client.sendall(bytes(1 << 20))
            connection.server.recv(1)
            connection.server.sendall(b"partial")
            reset_on_close(connection.server)
            connection.server.close()
            assert read_until_closed(connection.client) == (b"partial", True)


def test_closed_client_is_released_although_the_server_never_reads(short_linger_timeout, connection):
    fill_buffers(connection.client)
    connection.client.close()
    assert connection.is_released.wait(TIMEOUT)
    assert read_until_closed(connection.server)[1]


def test_open_client_outlasts_the_linger_timeout(short_linger_timeout, connection):
    fill_buffers(connection.client)
    assert not connection.is_released.wait(0.5)
    connection.client.shutdown(socket.SHUT_WR)
    assert not read_until_closed(connection.server)[1]
