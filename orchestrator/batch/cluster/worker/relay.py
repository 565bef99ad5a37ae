"""All that runs inside a Dask worker. It passes messages on, and holds the slots.

The lanes run in a process of their own, since a thread cannot be aborted. That process also outlives a killed worker
for long enough to clear up.
"""

import asyncio
import logging
import os
import pickle
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from distributed import get_worker

# The workers of a LocalCluster may share one process.
_relays: dict[tuple[str, str], "_Relay"] = {}


class _Relay:
    def __init__(self, key: tuple[str, str]) -> None:
        self._key, self._loop = key, asyncio.get_running_loop()
        self._socket, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "orchestrator.batch.cluster.worker.process"]
            self._process = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
        self._pipe = Connection(os.dup(self._socket.fileno()))
        self._writing = threading.Lock()
        self.inbox: asyncio.Queue[bytes | str | None] = asyncio.Queue()
        self.slots: dict[str, threading.Event] = {}
        self.ended = False
        threading.Thread(target=self._read, daemon=True).start()

    def post(self, item: bytes | str | None) -> None:
        with suppress(RuntimeError):  # the worker has closed
            self._loop.call_soon_threadsafe(self.inbox.put_nowait, item)

    def write(self, items: list[bytes]) -> None:
        with self._writing:
            for item in items:
                self._pipe.send_bytes(item)

    def hang_up(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def _read(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self.post(self._pipe.recv_bytes())
        self._process.wait()
        self.ended = True
        if _relays.get(self._key) is self:
            del _relays[self._key]
        self.post(None)
        for slot in list(self.slots.values()):
            slot.set()
        with self._writing:
            self._pipe.close()
            self._socket.close()


def _is_not_routine(record: logging.LogRecord) -> bool:
    return not ("out-of-band" in str(record.msg) and record.args == (exchange.__name__,))


async def begin(run: str, setup: bytes, dask_worker: Any) -> None:
    """Start a worker process for the run, in place of any that an earlier link has left."""
    logging.getLogger("distributed.worker").addFilter(_is_not_routine)
    key = run, dask_worker.address
    if earlier := _relays.get(key):
        earlier.hang_up()
    relay = _relays[key] = _Relay(key)
    await asyncio.to_thread(relay.write, [setup])


async def exchange(run: str, items: list[bytes | str], wait: float, dask_worker: Any) -> bytes:
    """Pass on `items`; or with `wait`, return what the host has to say. A text is a slot, and None the host's end.

    The reply is pickled here, or Dask would take it apart.
    """
    relay, said = _relays.get((run, dask_worker.address)), list[bytes | str | None]()
    if relay is None:
        said.append(None)
    elif wait:
        with suppress(TimeoutError):
            said.append(await asyncio.wait_for(relay.inbox.get(), wait))
        said += [relay.inbox.get_nowait() for _ in range(relay.inbox.qsize())]
    else:
        for item in items:
            if isinstance(item, str) and item in relay.slots:
                relay.slots.pop(item).set()
        with suppress(OSError):  # its end is reported to the caller that waits
            await asyncio.to_thread(relay.write, [item for item in items if isinstance(item, bytes)])
    return pickle.dumps(said)


def hold_slot(run: str, slot: str) -> None:
    """The Dask task. It keeps one of the worker's threads for a lane, until the controller gives it up."""
    worker = get_worker()
    if relay := _relays.get((run, worker.address)):
        freed = relay.slots[slot] = threading.Event()
        relay.post(slot)
        while not (freed.wait(1) or relay.ended):
            if worker.status.name in ("closing", "closed"):
                relay.hang_up()
                return
