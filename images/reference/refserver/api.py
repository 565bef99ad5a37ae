"""The HTTP routes."""

import contextlib
import html
import json
import os
import re
import socketserver
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from . import evolution, faults, ledger, owner, repo, results
from .admission import TASK_ID_PATTERN, RequestError
from .files import Json
from .supervisor import Supervisor

INDEX_PAGE = "<!doctype html><title>Reference server</title><h1>Reference server {}</h1><a href=/api/state>State</a>"


class ApiServer(socketserver.ThreadingTCPServer):
    """The HTTP server. `HTTPServer` is unsuitable: it resolves its own host name, which blocks without a network."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, address: tuple[str, int], supervisor: Supervisor, on_command: Callable[[str], None]) -> None:
        super().__init__(address, RequestHandler)
        self.supervisor = supervisor
        self.on_command = on_command
        self.start_time = time.monotonic()


class RequestHandler(BaseHTTPRequestHandler):
    server: ApiServer

    def log_message(self, format: str, *args: Any) -> None:
        """Disable the access log, which polling requests would flood."""

    def do_GET(self) -> None:
        try:
            self._route_request()
        except RequestError as error:
            self._send_json(error.body, error.status)

    do_POST = do_GET

    def _route_request(self) -> None:
        supervisor = self.server.supervisor
        body = self._read_json_body()
        url = urlsplit(self.path)
        path_segments = url.path.strip("/").split("/")
        match self.command, *path_segments:
            case _, "api", "tasks", task_id, *_ if not re.fullmatch(TASK_ID_PATTERN, task_id):
                raise RequestError(400, f"task_id must match {TASK_ID_PATTERN}")
            case "GET", "":
                page = INDEX_PAGE.format(html.escape(repo.read_version()))
                self._send_content(page.encode(), "text/html; charset=utf-8")
            case "GET", "api", "health":
                version = "0.0.0-wrong" if faults.get_fault_value("wrong-version") else repo.read_version()
                self._send_json(
                    {"status": "ok", "version": version, "runtime_version": version, "app_version": version}
                )
            case "GET", "api", "state":
                self._send_json(self._get_server_state())
            case "POST", "api", "tasks":
                self._send_json(supervisor.submit_task(body))
            case "GET", "api", "tasks":
                query = dict(parse_qsl(url.query))
                statuses = [status for status in query.get("status", "").split(",") if status]
                self._send_json({"tasks": results.list_records(statuses)})
            case "GET", "api", "tasks", task_id:
                self._send_json(supervisor.get_task(task_id))
            case "GET", "api", "tasks", task_id, "artifacts", name:
                self._send_content(results.read_artifact(task_id, name), "application/octet-stream")
            case "POST", "api", "tasks", task_id, "cancel":
                status, response_body = supervisor.cancel_task(task_id, body)
                self._send_json(response_body, status)
            case "POST", "api", "tasks", task_id, "hurry":
                self._send_json(supervisor.record_hurry_request(task_id, body))
            case "POST", "api", "command":
                self._send_json({"status": "ok"})
                self.server.on_command(str(body.get("cmd")))
            case _:
                raise RequestError(404, "not found")

    def _get_server_state(self) -> Json:
        return {
            "uptime": int(time.monotonic() - self.server.start_time),
            "spent_usd": ledger.sum_costs(ledger.read_costs()),
            "budget_limit": ledger.get_budget(),
            "runtime_mode": os.environ["OUROBOROS_RUNTIME_MODE"],
            "state_quality": owner.get_state_quality(),
            **self.server.supervisor.get_state_fields(),
            **evolution.get_state_fields(),
        }

    def _read_json_body(self) -> Json:
        with contextlib.suppress(ValueError):
            content_length = int(self.headers.get("Content-Length", 0))
            content = self.rfile.read(content_length)
            body = json.loads(content or "{}")
            if isinstance(body, dict):
                return body
        raise RequestError(400, "the body must be a JSON object")

    def _send_json(self, body: Json, status: int = 200) -> None:
        self._send_content(json.dumps(body).encode(), "application/json", status)

    def _send_content(self, content: bytes, content_type: str, status: int = 200) -> None:
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)
