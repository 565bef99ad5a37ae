"""Servers that are started before they are asked for, and each handed out once."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, Protocol, Self, TypeVar

from orchestrator.environment.environment import Environment
from orchestrator.errors import InputError, NotReady, SandboxError
from orchestrator.files.digest import digest
from orchestrator.image.dockerfile import content_of
from orchestrator.options import Limits
from orchestrator.sandbox.limits import how_many_fit_in_memory
from orchestrator.server import Server
from orchestrator.waiting import CANCEL_SECONDS, cancel_on, raise_if_cancelled

_FAILURES_IN_A_ROW = 3
# More boots than this only make each other, and so the first lease, wait.
_BOOTS_AT_ONCE = 2 * (os.cpu_count() or 1)
# A new thread would otherwise keep the interpreter's lock for milliseconds, from the caller whose lease started it.
_HEAD_START = 0.002


class Poolable(Protocol):
    """The methods that `Pool` requires of a server. It also calls `fingerprint()` and `lag()` if they exist."""

    def start(self, ready_timeout: float, /) -> object:
        """Start the server and wait until it is ready.

        Args:
            ready_timeout: Maximum wait in seconds.

        Returns:
            Any value. The pool ignores it.
        """

    def check(self) -> None:
        """Raise an error if the server is no longer alive."""

    def stop(self) -> object:
        """Stop the server and release its resources."""


S = TypeVar("S", bound=Poolable)


@dataclass(eq=False)
class _Member(Generic[S]):
    ordered: float
    awaited: bool
    server: S | None = None
    # An environment does not remember what its files were when it started.
    environment_inputs: object = None


def _fingerprint(server: object) -> object:
    if isinstance(server, Environment):
        services = server.spec.services.values()
        files = [digest(path) for each in services for path in each.files.values()]
        return server.spec, server.options, [content_of(each.image) for each in services], files
    return getattr(server, "fingerprint", lambda: None)()


def _whole_limits(sample: Server | Environment) -> Limits:
    limits = sample.options.limits
    if isinstance(sample, Server):
        return limits
    memory = sum(each.memory or limits.memory for each in sample.spec.services.values())
    return limits.model_copy(update={"memory": memory})


def _lag(member: _Member[S]) -> float:
    return float(getattr(member.server, "lag", lambda: 0)())


class Pool(Generic[S]):
    """Start servers in advance, and lease each of them once. All methods are thread-safe.

    Args:
        factory: Returns a server that has not been started. It is called from several threads.
        size: The number of servers to keep ready or starting.
        total: The expected number of leases, if known. No more servers than this are started in advance.
        limit: The maximum number of servers that are starting, ready, leased or stopping. The default is the number
            that fits in memory, and at least 2.
        ready_timeout: Timeout of each start, in seconds.

    Raises:
        InputError: `size` or `total` is negative, or `limit` is less than 1.
    """

    def __init__(
        self,
        factory: Callable[[], S],
        size: int = 2,
        *,
        total: int | None = None,
        limit: int | None = None,
        ready_timeout: float = 180,
    ) -> None:
        if size < 0 or (total or 0) < 0 or (limit is not None and limit < 1):
            raise InputError("a pool's size and total cannot be negative, and its limit must be at least 1")
        self.size, self.total, self.limit = size, total, limit
        self._factory, self._ready_timeout = factory, ready_timeout
        self._changed = threading.Condition()
        self._starting: list[_Member[S]] = []
        self._ready: list[_Member[S]] = []
        self._leased: dict[int, S] = {}
        self._stopping = self._waiting = self._handed_out = self._failures = 0
        self._error: BaseException = SandboxError("the pool could not start a server")
        self._teardown_errors: list[Exception] = []
        self._opened = False
        self._closed = threading.Event()
        self._pid = os.getpid()

    def start(self) -> Self:
        """Begin to start servers in the background.

        Returns:
            This pool, without waiting for any server.
        """
        self._open(self._make())
        return self

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_exception: object) -> None:
        self.close()

    @property
    def ready(self) -> list[S]:
        """The servers that are ready for a lease, oldest first. Inspect them only; use `lease` to work with one."""
        with self._changed:
            return [member.server for member in self._ready if member.server is not None]

    def wait_until_full(self, timeout: float | None = None) -> None:
        """Wait until no server is starting or stopping.

        If the pool has stopped retrying failed starts, this raises the error of the last one.

        Args:
            timeout: Maximum wait in seconds, or None for no limit.

        Raises:
            NotReady: `timeout` expired.
        """
        if not self._opened:
            self.start()
        with self._changed:
            if not self._wait_for(self._is_settled, math.inf if timeout is None else time.monotonic() + timeout):
                raise NotReady(f"the pool was not full in {timeout:g} s")
            if self._failures >= _FAILURES_IN_A_ROW:
                raise self._error

    @contextmanager
    def lease(self, timeout: float | None = None) -> Iterator[S]:
        """Lease an unused server for a `with` block. The server is stopped in the background when the block ends.

        Args:
            timeout: Maximum wait in seconds, or None for no limit.

        Yields:
            A running server.

        Raises:
            NotReady: No server was ready within `timeout`.
            SandboxError: The pool is closed, or belongs to another process.
        """
        server = self.acquire(timeout)
        try:
            yield server
        finally:
            self.release(server)

    def acquire(self, timeout: float | None = None) -> S:
        """Lease an unused server until it is passed to `release`.

        If the pool has stopped retrying failed starts, this tries one more, and raises its error if it fails.

        Args:
            timeout: Maximum wait in seconds, or None for no limit.

        Returns:
            A running server.

        Raises:
            NotReady: No server was ready within `timeout`.
            SandboxError: The pool is closed, or belongs to another process.
        """
        asked = time.monotonic()
        sample = self._make()
        self._open(sample)
        wanted = _fingerprint(sample)
        with self._changed:
            # A pool that has given up tries once more for each caller, who may have mended the cause.
            self._failures = min(self._failures, _FAILURES_IN_A_ROW - 1)
        while True:
            member, server = self._take(math.inf if timeout is None else asked + timeout)
            try:
                # One ordered since the call is current, even if the factory never makes the same thing twice.
                if member.ordered >= asked or (member.environment_inputs or _fingerprint(server)) == wanted:
                    server.check()
                    break
                self._turn_down(server)
            except BaseException as error:
                self._turn_down(server, error if member.ordered >= asked else None)
                if not isinstance(error, Exception):
                    raise
        with self._changed:
            self._failures = 0
            self._refill()
        return server

    def release(self, server: S) -> None:
        """Stop a leased server in the background. A second call does nothing.

        Args:
            server: A server that `acquire` returned.
        """
        with self._changed:
            if self._pid == os.getpid() and id(server) in self._leased:
                del self._leased[id(server)]
                self._discard(server)

    def close(self) -> None:
        """Stop every server, including leased ones, and wait until all have been removed.

        If any server could not be stopped, this raises the first such error.
        """
        # A forked child that unwinds its parent's `with` block has neither the servers nor the threads.
        if self._pid != os.getpid():
            return
        with self._changed:
            # This also cancels the starts that are under way.
            self._closed.set()
            for server in [*self.ready, *self._leased.values()]:
                self._discard(server)
            self._ready.clear()
            self._leased.clear()
            self._changed.notify_all()
            self._changed.wait_for(self._is_settled)
            errors, self._teardown_errors = self._teardown_errors, []
        if errors:
            raise errors[0]

    def _is_settled(self) -> bool:
        return not (self._starting or self._stopping)

    def _wait_for(self, condition: Callable[[], bool], deadline: float) -> bool:
        while not self._changed.wait_for(condition, min(CANCEL_SECONDS, deadline - time.monotonic())):
            raise_if_cancelled()
            if time.monotonic() >= deadline:
                return False
        return True

    def _make(self) -> S:
        server = self._factory()
        if getattr(server, "is_running", False):
            server.stop()
            raise InputError("a pool's factory must return a server that it has not started")
        return server

    def _open(self, sample: S) -> None:
        with self._changed:
            self._require_open()
            if self._opened:
                return
            if self.limit is None and isinstance(sample, Server | Environment):
                # With room for only one, nothing could boot behind a lease. A waiting server uses little of its limit.
                self.limit = max(2, how_many_fit_in_memory(_whole_limits(sample)))
                if self.size > self.limit:
                    sample.options.state.note(f"memory allows a pool of {self.limit}, not {self.size}; lower `memory`")
            self._opened = True
            self._refill()

    def _require_open(self) -> None:
        if self._closed.is_set() or self._pid != os.getpid():
            raise SandboxError(
                "the pool has been closed" if self._closed.is_set() else "the pool belongs to another process"
            )

    def _take(self, deadline: float) -> tuple[_Member[S], S]:
        with self._changed:
            self._waiting += 1
            try:
                if not self._wait_for(self._has_one_ready, deadline):
                    census = f"{len(self._leased)} leased, {len(self._starting)} starting, {self._stopping} stopping"
                    raise NotReady("the pool had no server ready in time", details={"it has": census})
            finally:
                self._waiting -= 1
            member = min(self._ready, key=_lag)
            self._ready.remove(member)
            self._handed_out += 1
            assert member.server is not None
            self._leased[id(member.server)] = member.server
            return member, member.server

    def _turn_down(self, server: S, failure: BaseException | None = None) -> None:
        with self._changed:
            self._handed_out -= 1
            if isinstance(failure, Exception):
                self._fail(failure)
            self.release(server)

    def _has_one_ready(self) -> bool:
        """Raises if none can come."""
        if not self._ready:
            self._refill()
            self._require_open()
            if self._failures >= _FAILURES_IN_A_ROW and not self._starting:
                raise self._error
        return bool(self._ready)

    def _refill(self) -> None:
        ahead = self.size if self.total is None else min(self.size, self.total - self._handed_out)
        while not self._closed.is_set():
            spare = len(self._starting) + len(self._ready)
            at_once = _FAILURES_IN_A_ROW - self._failures if self._failures else _BOOTS_AT_ONCE
            # Those being torn down count too, so a caller who draws faster than they go has to wait.
            full = self.limit is not None and spare + len(self._leased) + self._stopping >= self.limit
            if full or spare >= max(ahead, self._waiting) or len(self._starting) >= at_once:
                return
            member = _Member[S](time.monotonic(), awaited=spare < self._waiting)
            self._starting.append(member)
            threading.Thread(target=self._boot, args=[member], name="pool-start").start()

    def _boot(self, member: _Member[S]) -> None:
        failure = None
        time.sleep(_HEAD_START)
        try:
            member.server = server = self._make()
            with cancel_on(self._closed):
                if isinstance(server, Environment):
                    member.environment_inputs = _fingerprint(server)
                if isinstance(server, Server):
                    server.start(self._ready_timeout, ahead=not member.awaited)
                else:
                    server.start(self._ready_timeout)
        except BaseException as error:
            failure = error
        with self._changed:
            self._starting.remove(member)
            if isinstance(failure, Exception):
                self._fail(failure)
            if not (failure or self._closed.is_set()):
                self._ready.append(member)
            elif member.server is not None:
                self._discard(member.server)
            self._refill()
            self._changed.notify_all()

    def _fail(self, error: BaseException) -> None:
        self._error = error
        self._failures = _FAILURES_IN_A_ROW if isinstance(error, InputError) else self._failures + 1

    def _discard(self, server: S) -> None:
        self._stopping += 1
        threading.Thread(target=self._tear_down, args=[server], name="pool-stop").start()

    def _tear_down(self, server: S) -> None:
        try:
            server.stop()
        except Exception as error:
            self._teardown_errors.append(error)
        finally:
            with self._changed:
                self._stopping -= 1
                self._refill()
                self._changed.notify_all()
