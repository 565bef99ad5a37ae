"""A program that carries one sandbox's connections between our network and sockets in a folder that the engine shares.

It is a process of its own because a sandbox can outlive its controller. It lasts as long as the connection that the
gateway holds to `alive`. It imports only the standard library, and runs only on Linux.

The argument is JSON: the descriptors of `folder` and of the listening sockets `alive` and `inward`, the name `api` of
the gateway's socket, and `outward`, a list of listening sockets with the host and port of each, and whether its callers
are first sent a line: empty, or the reason why there is no connection.
"""

import json
import os
import select
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import Thread

_PATIENCE = 1.0
Dial = Callable[[socket.socket], socket.socket]


def _pour(source: socket.socket, sink: socket.socket) -> None:
    try:
        while chunk := source.recv(1 << 16):
            sink.sendall(chunk)
        sink.shutdown(socket.SHUT_WR)
    except OSError:
        # This wakes the thread that pours the other way.
        for end in source, sink:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def _carry(caller: socket.socket, dial: Dial) -> None:
    with suppress(OSError), caller, dial(caller) as called:
        for end in caller, called:
            if end.family != socket.AF_UNIX:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        back = Thread(target=_pour, args=(called, caller))
        back.start()
        _pour(caller, called)
        back.join()


def _serve(descriptor: int, dial: Dial) -> None:
    listener = socket.socket(fileno=descriptor)
    while True:
        # Out of descriptors or threads, one caller is turned away and the next may find room.
        with suppress(OSError, RuntimeError):
            Thread(target=_carry, args=(listener.accept()[0], dial)).start()


def _dial_out(host: str, port: int, reports: bool, caller: socket.socket) -> socket.socket:
    complaint = ""
    try:
        return socket.create_connection((host, port))
    except OSError as error:
        complaint = str(error)
        raise
    finally:
        if reports:
            caller.sendall(f"{complaint}\n".encode())


def _dial_gateway(folder: int, name: str, _caller: socket.socket) -> socket.socket:
    # Waiting here for a gateway that is starting costs far less than a caller who asks again and again.
    deadline = time.monotonic() + _PATIENCE
    while not os.access(name, os.F_OK, dir_fd=folder, follow_symlinks=False) and time.monotonic() < deadline:
        time.sleep(0.02)
    # A container writes this folder, so no link is followed. By its descriptor, the path is also short enough.
    found = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
    try:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(f"/proc/self/fd/{found}")
        return connection
    finally:
        os.close(found)


def main() -> None:
    plan = json.loads(sys.argv[1])
    Thread(target=_serve, args=(plan["inward"], partial(_dial_gateway, plan["folder"], plan["api"]))).start()
    for descriptor, *where in plan["outward"]:
        Thread(target=_serve, args=(descriptor, partial(_dial_out, *where))).start()
    alive = socket.socket(fileno=plan["alive"])
    # Input ends when the controller stops the sandbox, dies, or lets go of it.
    select.select([alive, sys.stdin], [], [])
    alive.settimeout(1)
    with suppress(OSError):
        alive.accept()[0].recv(1)
    os._exit(0)


if __name__ == "__main__":
    main()
