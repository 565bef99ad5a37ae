"""Polling and cancellation. Every wait in the package goes through this module."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
# Interval between cancellation checks in a wait that the cancel event cannot interrupt.
CANCEL_SECONDS = 0.05
_INTERVAL_PER_ELAPSED_SECOND = 0.01
_cancel_event: ContextVar[threading.Event | None] = ContextVar("cancel_event", default=None)


class Cancelled(BaseException):
    """A wait was cancelled. Like asyncio's `CancelledError`, it is not caught by `except Exception`."""


@contextmanager
def cancel_on(event: threading.Event | None) -> Iterator[None]:
    """Make this thread's waits inside the `with` block raise `Cancelled` once `event` is set.

    Args:
        event: An event that any thread may set. None disables cancellation inside the block.
    """
    token = _cancel_event.set(event)
    try:
        yield
    finally:
        _cancel_event.reset(token)


def is_cancelled() -> bool:
    event = _cancel_event.get()
    return event is not None and event.is_set()


def raise_if_cancelled() -> None:
    if is_cancelled():
        raise Cancelled


def poll(probe: Callable[[], T | None], timeout: float, *, shortest: float = 0.05, longest: float = 0.4) -> T | None:
    """Call `probe` until it returns a value other than None, and return that value. Return None on timeout.

    The interval between calls is 1% of the elapsed time, so short waits have low latency and long waits use little CPU.
    An exception from `probe` propagates without a retry.

    Args:
        probe: Called at least once, and once more when `timeout` expires during an interval.
        timeout: Seconds on the monotonic clock.
        shortest: Minimum interval in seconds.
        longest: Maximum interval in seconds. It takes precedence over `shortest`.

    Raises:
        Cancelled: The event passed to `cancel_on` was set.
    """
    # tenacity imports asyncio, which commands that never poll should not load.
    from tenacity import RetryCallState, Retrying, retry_if_result, stop_after_delay

    def get_interval(state: RetryCallState) -> float:
        elapsed = state.seconds_since_start or 0
        interval = max(elapsed * _INTERVAL_PER_ELAPSED_SECOND, shortest)
        return min(interval, longest, timeout - elapsed)

    retrying = Retrying(
        retry=retry_if_result(lambda result: result is None),
        stop=stop_after_delay(timeout),
        wait=get_interval,
        sleep=_sleep_unless_cancelled,
        retry_error_callback=lambda _state: None,
    )
    return retrying(probe)


def _sleep_unless_cancelled(seconds: float) -> None:
    event = _cancel_event.get() or threading.Event()
    if event.wait(seconds):
        raise Cancelled


def cancellable(call: Callable[[], T]) -> T:
    """Run the blocking `call` and return its result, or raise `Cancelled`.

    After a cancellation, `call` continues on a daemon thread until the caller closes the resource that it blocks on.
    """
    if _cancel_event.get() is None:
        return call()
    raise_if_cancelled()
    future: Future[T] = Future()

    def run_call() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_call, daemon=True).start()
    while not wait([future], CANCEL_SECONDS).done:
        raise_if_cancelled()
    return future.result()
