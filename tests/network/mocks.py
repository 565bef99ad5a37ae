"""A provider and a company's proxy on loopback, and a sandbox to call them from."""

import json
import socket
import socketserver
import threading
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler
from multiprocessing.connection import wait

from orchestrator.demo.tls import server_context
from orchestrator.options import SandboxOptions
from orchestrator.sandbox.spec import Spec
from orchestrator.server import Sandbox

PORT = 8000


@dataclass
class Seen:
    method: str
    target: str
    headers: Message
    body: bytes


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(OSError):
            super().handle()

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(Seen(self.command, self.path, self.headers, body))
        self.server.answer(self)

    do_POST = do_PUT = do_DELETE = do_CONNECT = do_HEAD = do_OPTIONS = do_GET

    def reply(self, status=200, body=b"ok", headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


class Listener(socketserver.ThreadingTCPServer):
    """Records each request in `seen`; `answer` may be replaced."""

    daemon_threads = True

    def __init__(self, host="127.0.0.1"):
        super().__init__((host, 0), Handler)
        self.port = self.server_address[1]
        self.seen = []

    def answer(self, handler):
        handler.reply()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Provider(Listener):
    def __init__(self, hosts, folder):
        super().__init__()
        ca_file = folder / "ca.pem"
        context = server_context(hosts, ca_file)
        self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.options = {"connect_to": dict.fromkeys(hosts, f"127.0.0.1:{self.port}"), "ca_file": ca_file}


class CompanyProxy(Listener):
    """Whatever is asked for, it tunnels to one port of loopback."""

    def __init__(self, target):
        super().__init__()
        self.target = target

    def answer(self, handler):
        with socket.create_connection(("127.0.0.1", self.target)) as far:
            handler.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: handler.connection, handler.connection: far}
            while data := (source := wait(list(other))[0]).recv(1 << 16):
                other[source].sendall(data)


def sandbox(options, routes=(), *, spec=None, **settings):
    """A sandbox whose server lists its data root."""
    fields = {"command": ["python3", "-m", "http.server", str(PORT)], "port": PORT, "routes": routes, **(spec or {})}
    return Sandbox(Spec(**fields), SandboxOptions(home=options.home, quiet=True, **settings))


def curl(box, *arguments):
    """The status and body of a call from inside. For a refused tunnel, the proxy's status."""
    command = ["curl", "-sg", "--max-time", "20", "-w", r"\n%{http_code} %{http_connect}", *arguments]
    body, _, codes = box.exec(command).stdout.rpartition("\n")
    status, tunnel = map(int, codes.split())
    return status or tunnel, body


def files_with(box, secrets):
    """Every file, environment and argument list that the sandbox can read and that holds one of `secrets`."""
    # A bracket keeps the search from finding its own arguments.
    patterns = [part for secret in secrets for part in ("-e", f"[{secret[0]}]{secret[1:]}")]
    script = 'grep -rlsa -D skip --exclude-dir=proc --exclude-dir=sys "$@" / /proc/*/environ /proc/*/cmdline'
    return box.exec(["env", "LC_ALL=C", "sh", "-c", script, "sh", *patterns]).stdout.split()
