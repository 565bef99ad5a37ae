"""Finds the moment at which a booting server can take a task."""

import math
import os
import re
import time
from collections.abc import Callable, Mapping
from typing import Any

from orchestrator.errors import NotReady
from orchestrator.ouroboros.api.state import raise_if_failed, supervisor_state_is_ready
from orchestrator.ouroboros.policy.values import count, field_of
from orchestrator.sandbox.data_root import Readable
from orchestrator.sandbox.http import Reply
from orchestrator.text import one_line

_WORKER_READY = re.compile(rb'"type":\s*"worker_ready"')
# A server that logs this gives each worker a deadline of its own, and replaces one that misses it.
_WORKER_STARTING = re.compile(rb'"type":\s*"worker_starting"')
# The other steps of the bootstrap, pip and a test import, fail for want of an index or of time, and do no harm.
_GIT_BOOTSTRAP_FAILURE = re.compile(rb"Supervisor bootstrap failed: (?![^\n]{0,20}[Ll]ocal-dev)([^\n]*)")
_MAX_LOG_BYTES = 16 << 20
_MIN_REQUEST_INTERVAL = 0.08
STALL_SECONDS = 10.0


class WorkerStalled(NotReady):
    """A worker counts as alive, but has not booted. Another start will most likely go well."""


class _LogTail:
    """What a server appends to one of its log files during this boot."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._offset = 0

    def skip_existing(self, data: Readable) -> None:
        status = data.stat(self._path)
        self._offset = status.st_size if status else 0

    def read(self, data: Readable) -> bytes | None:
        """Return None if the server does not write this file."""
        if (file := data.open(self._path)) is None:
            return None
        with file:
            # A log that has shrunk was rotated at this boot.
            file.seek(self._offset if self._offset <= file.seek(0, os.SEEK_END) else 0)
            return file.read(_MAX_LOG_BYTES)


class ReadinessProbe:
    """A `Spec.probe`, made before the server starts. Each earlier start that stalled triples the time for a worker.

    Asking for `/api/state` slows a boot, and a worker that is forked meanwhile can inherit a lock that the request
    holds. So a server that logs events is hardly asked until a worker has logged `worker_ready`.
    """

    def __init__(self, stall_count: int = 0) -> None:
        self._events = _LogTail("logs/events.jsonl")
        self._server_log = _LogTail("logs/server.log")
        self._stall_timeout = STALL_SECONDS * 3**stall_count
        self._stall_deadline = math.inf
        self._started_at = 0.0
        self._requested_at = 0.0
        self._seconds_to_listen: float | None = None
        self._obstacle = "no worker has booted"

    def begin(self, data: Readable) -> None:
        self._events.skip_existing(data)
        self._server_log.skip_existing(data)
        self._started_at = time.monotonic()

    def __call__(self, get: Callable[[str], Reply], data: Readable) -> str:
        """Return why the server is not ready yet, or "". A state that waiting cannot mend raises `NotReady`."""
        if self._seconds_to_listen is None:
            get("/api/health")
            self._requested_at = time.monotonic()
            # How fast this machine is just now.
            self._seconds_to_listen = self._requested_at - self._started_at
        events = self._events.read(data)
        # With no worker there may be a failure to find.
        has_no_worker = events is not None and not _WORKER_READY.search(events)
        interval = max(1, self._seconds_to_listen) if has_no_worker else _MIN_REQUEST_INTERVAL
        if time.monotonic() >= self._requested_at + interval:
            reply = get("/api/state")
            self._requested_at = time.monotonic()
            self._obstacle = explain_not_ready(reply) or self._check_started_server(reply.json(), data)
        return self._obstacle

    def _check_started_server(self, state: Mapping[str, Any], data: Readable) -> str:
        """Check a server that says that it is ready. Any worker may get the first task, so all must have booted."""
        if failure := _GIT_BOOTSTRAP_FAILURE.search(self._server_log.read(data) or b""):
            raise NotReady(f"the server's git bootstrap failed: {one_line(failure[1].decode(errors='replace'), 500)}")
        _refuse_unconfirmed_state(state)
        events = self._events.read(data)
        worker_count = count(state.get("workers_total"))
        if events is None or (booted_count := len(_WORKER_READY.findall(events))) >= worker_count:
            return ""
        if not _WORKER_STARTING.search(events):
            # A forked worker boots in less time than the server took.
            timeout = self._stall_timeout + worker_count * (self._seconds_to_listen or 0)
            self._stall_deadline = min(self._stall_deadline, self._requested_at + timeout)
            if self._requested_at > self._stall_deadline:
                stalled = f"{worker_count - booted_count} of the server's {worker_count} workers"
                raise WorkerStalled(f"{stalled} stalled before they had booted")
        return f"{booted_count} of {worker_count} workers have booted"


def _refuse_unconfirmed_state(state: Mapping[str, Any]) -> None:
    """A server that has refused its state file takes tasks, but never evolves, and says nothing of it."""
    if not (quality := field_of(state, "state_quality", "quality")):
        return
    if unconfirmed := state["state_quality"].get("unconfirmed"):
        raise NotReady(
            f"the server refused its state/state.json, and reports it as {one_line(quality, 40)}",
            details={"unconfirmed": one_line(str(unconfirmed), 300)},
            hint="seed a new data root with `seed_owner_state`, or leave the seeding to orchestrator",
        )


def explain_not_ready(reply: Reply) -> str:
    """Return why a reply from `/api/state` is not ready yet, or "". Raises `NotReady` if waiting cannot mend it."""
    state = reply.json()
    if supervisor_state_is_ready(state):
        return ""
    raise_if_failed(state)
    if state.get("supervisor_ready") and not count(state.get("workers_total")):
        cause = "the server started no worker, as it does when it finds no model provider in its settings"
        raise NotReady(cause, hint="`orchestrator plan` shows what it was given")
    if state.get("supervisor_ready"):
        raise NotReady("the server has no worker that is still alive")
    fields = " ".join(f"{key}={state.get(key)}" for key in ("supervisor_ready", "workers_total", "workers_alive"))
    return one_line(fields) if reply.status == 200 else f"status {reply.status}"
