"""The DNS lookups and TCP connections that the controller makes for an environment. The router authorizes them."""

import base64
import errno
import os
import select
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from http.client import HTTPConnection

from orchestrator.environment.init.relay import wait_for_socket
from orchestrator.network.proxy import CompanyProxy

_CONNECT_TIMEOUT = 30
_MAX_ADDRESSES = 4
_POLL_INTERVAL = 0.25


def resolve_host(host: str) -> list[str]:
    """Return the addresses of `host`, or an empty list if the lookup fails."""
    with suppress(OSError, UnicodeError):
        return [str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    return []


def open_connection(addresses: Sequence[str], port: int, is_cancelled: Callable[[], bool]) -> socket.socket:
    """Connect to the first of `addresses` that accepts. Raise `OSError` if none does, or once `is_cancelled`."""
    for address in addresses[:_MAX_ADDRESSES]:
        if not is_cancelled():
            with suppress(OSError):
                return _connect_to_address(address, port, is_cancelled)
    raise ConnectionRefusedError(f"cannot connect to port {port} of {list(addresses)}")


def _connect_to_address(address: str, port: int, is_cancelled: Callable[[], bool]) -> socket.socket:
    deadline = time.monotonic() + _CONNECT_TIMEOUT
    with ExitStack() as on_failure:
        connection = on_failure.enter_context(socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET))
        connection.setblocking(False)
        error_number = connection.connect_ex((address, port))
        if error_number == errno.EINPROGRESS:
            while not wait_for_socket(connection, select.POLLOUT, _POLL_INTERVAL):
                if is_cancelled() or time.monotonic() > deadline:
                    raise TimeoutError(f"{address}:{port} did not accept the connection")
            error_number = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if error_number:
            raise OSError(error_number, os.strerror(error_number))
        on_failure.pop_all()
    return connection


def open_tunnel(proxy: CompanyProxy, host: str, port: int) -> socket.socket:
    """Connect to `host` through `proxy` with HTTP CONNECT."""
    credentials = base64.b64encode(proxy.login.encode()).decode()
    headers = {"Proxy-Authorization": f"Basic {credentials}"} if credentials else {}
    connection = HTTPConnection(proxy.address, timeout=_CONNECT_TIMEOUT)
    connection.set_tunnel(host, port, headers)
    connection.connect()
    return connection.sock
