"""Listens for the controller's calls to the server, and for the sandbox's calls to providers."""

import json
import os
import socket
import ssl
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import h11

from .api import ApiProxy
from .config import Config
from .providers import ProviderProxy
from .record.recorder import Recorder
from .redaction import Keys
from .wire import BROKEN, Peer

# Further ones wait. The sandbox's cannot keep out the controller's.
MAX_CONNECTIONS = 128
Handler = Callable[[Peer, h11.Request], None]


def converse(connection: socket.socket, handle: Handler, tls: ssl.SSLContext | None) -> None:
    with suppress(*BROKEN), connection, tls.wrap_socket(connection, True) if tls else connection as opened:
        client = Peer(opened, h11.SERVER)
        while isinstance(request := client.receive(), h11.Request):
            handle(client, request)
            if not client.start_next():
                break


def serve(listener: socket.socket, handle: Handler, slots: threading.Semaphore, tls: ssl.SSLContext | None) -> None:
    def run(connection: socket.socket) -> None:
        try:
            converse(connection, handle, tls)
        finally:
            slots.release()

    while True:
        connection = listener.accept()[0]
        slots.acquire()
        threading.Thread(target=run, args=[connection], daemon=True).start()


def server_context(config: Config) -> ssl.SSLContext:
    context, path = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), Path(config["private"], "certificate.pem")
    path.write_text(config["certificate"])
    context.load_cert_chain(path)
    return context


def end_with(bridge: str) -> None:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.connect(bridge)
        connection.recv(1)
    print("the process that carries calls to and from the host has ended", file=sys.stderr, flush=True)
    os._exit(1)


def main(config: Config) -> None:
    keys, slots = Keys(config["keys"]), threading.Semaphore(MAX_CONNECTIONS)
    recorder = Recorder(Path(config["record"]))
    for each in config["listeners"]:
        Path(each["path"]).unlink(missing_ok=True)
        listener = socket.create_server(each["path"], family=socket.AF_UNIX, backlog=256)
        handle = ProviderProxy(each, config, keys, recorder).handle
        tls = server_context(config) if each["tls"] else None
        threading.Thread(target=serve, args=[listener, handle, slots, tls], daemon=True).start()
    if bridge := config["bridge"]:
        threading.Thread(target=end_with, args=[bridge["alive"]], daemon=True).start()
        api = socket.create_server(bridge["api"], family=socket.AF_UNIX, backlog=256)
    else:
        api = socket.create_server(("", config["port"]), backlog=256)
    serve(api, ApiProxy(config["token"], config["api_socket"]).handle, threading.Semaphore(MAX_CONNECTIONS), None)


if __name__ == "__main__":
    main(json.load(sys.stdin))
