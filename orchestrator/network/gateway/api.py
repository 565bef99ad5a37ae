"""The server's API and page, behind the sandbox's token."""

import hmac
import socket
import threading
from contextlib import suppress

import h11

from .config import UpstreamConfig
from .wire import BROKEN, Peer, Upstream, header, passed_on

# The server's page is a sandbox's code in the user's browser, with every other loopback port within its reach.
# A service worker could make up pages that have no policy, so workers come only from blobs, which inherit it.
_PAGE_POLICY = (
    b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; worker-src blob:; object-src 'none'; "
    b"form-action 'self'; frame-ancestors 'self'; "
    b"sandbox allow-scripts allow-same-origin allow-forms allow-modals allow-downloads"
)
# With these a server could change other sandboxes' cookies, or have the browser call out whatever the policy says.
_NOT_FOR_BROWSERS = frozenset(
    b"set-cookie clear-site-data content-security-policy content-security-policy-report-only report-to "
    b"reporting-endpoints nel speculation-rules alt-svc".split()
)
_UPGRADE = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]


def cookie(token: str) -> str:
    # Browsers send a cookie to every port of its host, so each sandbox needs a name of its own.
    return f"sandbox-{token[:8]}={token}"


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(), secret.encode())


class ApiProxy:
    def __init__(self, token: str, path: str) -> None:
        self._token = token
        # We close an idle connection first: a server's own close goes unnoticed if it has forked while that was open.
        address = UpstreamConfig(dial=path, bridged=False, tunnel="", login="", tls_name="", authority="")
        self._server = Upstream(address, idle=2, patience=0)

    def handle(self, client: Peer, request: h11.Request) -> None:
        target = request.target.decode("latin-1")
        first, rest = target[: len(self._token) + 1], target[len(self._token) + 1 :]
        if _same(first, f"/{self._token}") and rest[:1] in ("", "/", "?"):
            if rest.partition("?")[0] in ("", "/") and header(request, b"accept").startswith("text/html"):
                trade = f"{cookie(self._token)}; Path=/; HttpOnly; SameSite=Strict"
                return client.answer(request, 303, headers=[("Location", "/"), ("Set-Cookie", trade)])
            return self._forward(client, request, "/" + rest.removeprefix("/"))
        if self._has_cookie(request):
            return self._forward(client, request, target)
        return client.answer(request, 401, "this needs the sandbox's token, which is part of its base_url")

    def _has_cookie(self, request: h11.Request) -> bool:
        """To a cookie, a page on another port is the same site. A WebSocket tells where it is from only by Origin."""
        return (
            any(_same(each.strip(), cookie(self._token)) for each in header(request, b"cookie").split(";"))
            and header(request, b"sec-fetch-site") not in ("same-site", "cross-site")
            and header(request, b"origin") in ("", f"http://{header(request, b'host')}")
        )

    def _forward(self, client: Peer, request: h11.Request, target: str) -> None:
        headers = [*passed_on(request, [b"cookie", b"host"]), (b"Host", header(request, b"host").encode("latin-1"))]
        headers += _UPGRADE if header(request, b"upgrade").lower() == "websocket" else []
        headers += [(b"Transfer-Encoding", b"chunked")] if header(request, b"transfer-encoding") else []
        try:
            with self._server.connection() as server:
                server.send(h11.Request(method=request.method, target=target, headers=headers))
                server.send_body(client.body())
                response = server.response(client)
                headers = [*passed_on(response, _NOT_FOR_BROWSERS), (b"Content-Security-Policy", _PAGE_POLICY)]
                if response.status_code == 101:
                    client.send(h11.InformationalResponse(status_code=101, headers=headers + _UPGRADE))
                    threading.Thread(target=_pipe, args=[client, server], daemon=True).start()
                    _pipe(server, client)
                else:
                    client.send(h11.Response(status_code=response.status_code, headers=headers))
                    client.send_body(server.body(client))
        except BROKEN:
            if client.http.our_state is not h11.SEND_RESPONSE:
                raise
            client.answer(request, 502)


def _pipe(source: Peer, sink: Peer) -> None:
    with suppress(OSError):
        sink.socket.sendall(source.http.trailing_data[0])
        while data := source.socket.recv(1 << 16):
            sink.socket.sendall(data)
    with suppress(OSError):
        sink.socket.shutdown(socket.SHUT_RDWR)
