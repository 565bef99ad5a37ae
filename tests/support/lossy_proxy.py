"""A way to an engine on which replies get lost."""

import contextlib
import re
import socket
import socketserver
import threading
from multiprocessing.connection import wait

_REQUEST = re.compile(rb"(GET|POST|PUT|DELETE|HEAD) (\S+) HTTP/1\.1\r\n")


class LossyProxy(socketserver.ThreadingUnixStreamServer):
    """Listens at `path` and passes all on to the socket `engine`. `fate("METHOD /path")` decides for each request:

    None: it is answered. "lost": the engine acts and answers, but the caller is cut off in place of the answer.
    "late": the caller is cut off at once, and the engine gets the request only at `deliver`.
    """

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, path, engine, fate):
        self.engine, self.fate = str(engine), fate
        self.held = []
        super().__init__(str(path), _Connection)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def deliver(self):
        """Send the oldest late request; return the status of the engine's answer."""
        with socket.socket(socket.AF_UNIX) as engine:
            engine.connect(self.engine)
            engine.sendall(self.held.pop(0))
            return int(engine.recv(1 << 16).split()[1])

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as engine:
            engine.connect(self.server.engine)
            fate = None
            while True:
                source = wait([self.request, engine])[0]
                data = source.recv(1 << 16)
                if not data or (source is engine and fate):
                    return
                if source is self.request and (request := _REQUEST.match(data)):
                    fate = self.server.fate(b" ".join(request.groups()).decode())
                    if fate == "late":
                        self._hold(data)
                        return
                (self.request if source is engine else engine).sendall(data)

    def _hold(self, data):
        # The body follows the head at once.
        while wait([self.request], 0.1) and (more := self.request.recv(1 << 16)):
            data += more
        self.server.held.append(data)
