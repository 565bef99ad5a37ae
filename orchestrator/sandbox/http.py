"""Calls from the controller to a sandbox's server. The answers are untrusted."""

import io
import select
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from typing import Any, cast

import requests

from orchestrator.errors import LimitExceeded, SandboxUnreachable
from orchestrator.files.untrusted_json import parse_json
from orchestrator.network.gateway.api import cookie

MAX_REPLY = 64 << 20


@dataclass(frozen=True)
class Reply:
    """The status and body of an HTTP response."""

    status: int
    body: bytes

    @property
    def text(self) -> str:
        """The body decoded as UTF-8, with invalid bytes replaced."""
        return self.body.decode(errors="replace")

    def json(self) -> dict[str, Any]:
        """Parse the body as JSON.

        Returns:
            The JSON object. Any other JSON value is under the key `raw`. The dict is empty if the body is not JSON.
        """
        value = parse_json(self.body)
        return value if isinstance(value, dict) else {} if value is None else {"raw": value}


class _Socket(socket.socket):
    """One deadline for a whole call. With a time-out for each read, a trickle or endless `100 Continue` never ends."""

    deadline = 0.0

    def recv_into(self, *arguments: Any, **keywords: Any) -> int:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self.settimeout(left)
        return super().recv_into(*arguments, **keywords)


class Client:
    """It knows no proxy variables, `.netrc`, redirects, compression or cookie jar."""

    def __init__(self, token: str) -> None:
        # As a cookie, the token is in no URL that an error or a debug log could quote.
        self._headers = {"Cookie": cookie(token)}
        self._idle: list[HTTPConnection] = []
        self._closed = False

    def _connection(self, address: str, timeout: float) -> HTTPConnection:
        with suppress(IndexError):
            while connection := self._idle.pop():
                # An idle connection has something to read only if it has been closed.
                hung_up = select.poll()
                hung_up.register(connection.sock, select.POLLIN)
                if not hung_up.poll(0):
                    return connection
                connection.close()
        connection = HTTPConnection(address, timeout=timeout)
        connection.connect()
        connection.sock = _Socket(fileno=connection.sock.detach())
        return connection

    def _call(self, connection: HTTPConnection, request: requests.PreparedRequest, what: str) -> Reply:
        connection.request(str(request.method), request.path_url, request.body, dict(request.headers))
        content = io.BytesIO()
        with connection.getresponse() as response:
            while content.write(response.read(1 << 18)):
                if content.tell() > MAX_REPLY:
                    raise LimitExceeded(f"the answer to {what} is over the limit of {MAX_REPLY:,} bytes")
            if response.length:
                raise ConnectionResetError
        return Reply(response.status, content.getvalue())

    def request(self, address: str, method: str, path: str, body: Any, timeout: float) -> Reply:
        deadline = time.monotonic() + timeout
        url = f"http://{address}/{path.removeprefix('/')}"
        request = requests.Request(method, url, headers=self._headers, json=body).prepare()
        try:
            connection = self._connection(address, timeout)
            try:
                connection.sock.settimeout(timeout)
                cast(_Socket, connection.sock).deadline = deadline
                reply = self._call(connection, request, f"{method} {path}")
            except BaseException:
                connection.close()
                raise
        except (OSError, HTTPException) as error:
            raise SandboxUnreachable(f"no answer to {method} {path} ({type(error).__name__})") from None
        if connection.sock:
            self._idle.append(connection)
        if self._closed:
            self.close()
        if reply.status == 502 and not reply.body:
            raise SandboxUnreachable(f"no answer to {method} {path} (the server is not listening)")
        return reply

    def close(self) -> None:
        self._closed = True
        with suppress(IndexError):
            while True:
                self._idle.pop().close()
