"""Serves a run's page on loopback. Other users of the machine and other web pages can reach that too."""

import codecs
import hmac
import json
import re
import secrets
import socketserver
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qsl

from orchestrator.batch.records import Attempt, Evidence
from orchestrator.batch.report.evidence import TITLES, details, open_evidence
from orchestrator.batch.viewer.live import LiveRun
from orchestrator.batch.viewer.search import search
from orchestrator.errors import InputError, OrchestratorError
from orchestrator.text import printable

# Of each file. The page fetches the rest when the reader asks for it.
FIRST_BYTES = 256 << 10
# Any port, since `ssh -L` may give it another. A name that was rebound to loopback fits neither.
_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d{1,5})?")
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class ViewServer(socketserver.ThreadingTCPServer):
    """Every path begins with a random token. Port 0 is any free one."""

    daemon_threads = allow_reuse_address = True
    request_queue_size = 64

    def __init__(self, run: LiveRun, port: int = 0) -> None:
        self.run, self.token = run, secrets.token_hex(16)
        try:
            super().__init__(("127.0.0.1", port), _ViewHandler)
        except OSError as error:
            raise InputError(
                f"cannot listen on port {port}: {error.strerror}", hint="another --port, or none"
            ) from None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_address[1]}/{self.token}/"


class _ViewHandler(BaseHTTPRequestHandler):
    server: ViewServer
    timeout = 60

    def log_message(self, format: str, *args: Any) -> None:
        """A log would show the token."""

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        token, *route = path.removeprefix("/").split("/")
        if not (self._is_from_our_page() and hmac.compare_digest(token.encode(), self.server.token.encode())):
            self._send_text(HTTPStatus.FORBIDDEN, "Open the address that `orchestrator view` printed.")
            return
        try:
            self._answer(route, dict(parse_qsl(query)))
        except OrchestratorError as error:
            self._send_text(HTTPStatus.INTERNAL_SERVER_ERROR, printable(str(error)))

    def _is_from_our_page(self) -> bool:
        """Or from the reader, who opens the address or follows a link to it."""
        host, header = self.headers.get("Host", ""), self.headers.get
        is_own = header("Sec-Fetch-Site", "none") in ("none", "same-origin") or header("Sec-Fetch-Dest") == "document"
        return bool(_HOST.fullmatch(host)) and is_own and header("Origin") in (None, f"http://{host}")

    def _answer(self, route: list[str], query: dict[str, str]) -> None:
        run = self.server.run
        state = run.state()
        match route:
            case []:
                self._send(HTTPStatus.FOUND, "text/plain", [], Location=f"/{self.server.token}/")
            case [""]:
                self._send(HTTPStatus.OK, "text/html", [run.page()])
            case ["version"]:
                self._send_json(state.version)
            case ["search"] if query.get("text") and re.fullmatch("[0-9]{1,9}", start := query.get("start", "0")):
                system = query.get("system") == "true"
                self._send_json(search(run.folder, state.run.attempts, int(start), query["text"], system=system))
            case ["attempts", name] if attempt := state.by_id.get(name):
                self._send_json(details(state.run, attempt, FIRST_BYTES, run.conversation(attempt)))
            case ["attempts", name, kind] if (attempt := state.by_id.get(name)) and kind in TITLES:
                self._send_file(attempt, Evidence(kind))
            case _:
                self._send_text(HTTPStatus.NOT_FOUND, "This run has no such thing.")

    def _send_file(self, attempt: Attempt, kind: Evidence) -> None:
        if (file := open_evidence(self.server.run.folder, attempt.attempt, kind)) is None:
            self._send_text(HTTPStatus.NOT_FOUND, "This attempt has no such file.")
            return
        with file:
            lines = codecs.iterdecode(iter(partial(file.readline, 1 << 20), b""), "utf-8", "replace")
            self._send(HTTPStatus.OK, "text/plain", map(printable, lines))

    def _send_json(self, value: object) -> None:
        self._send(HTTPStatus.OK, "application/json", [json.dumps(value)])

    def _send_text(self, status: HTTPStatus, text: str) -> None:
        self._send(status, "text/plain", [text])

    def _send(self, status: HTTPStatus, content_type: str, body: Iterable[str], **more: str) -> None:
        self.send_response(status)
        for name, value in (_HEADERS | {"Content-Type": f"{content_type}; charset=utf-8"} | more).items():
            self.send_header(name, value)
        self.end_headers()
        with self.connection.makefile("wb") as out:
            out.writelines(text.encode(errors="replace") for text in body)
