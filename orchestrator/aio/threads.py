"""Calls from an event loop to blocking code, and back."""

import _thread
import asyncio
import inspect
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import copy_context
from typing import ParamSpec, TypeVar

from orchestrator.waiting import CANCEL_SECONDS, Cancelled, cancel_on, is_cancelled

P = ParamSpec("P")
T = TypeVar("T")


async def in_thread(call: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
    """Run a blocking function on a new thread.

    A cancellation interrupts the function's waits, and is raised only after the function has returned.

    Args:
        call: The function to run.
        undo: Receives the result if `call` succeeded despite a cancellation, so that it can release resources.

    Returns:
        The result of `call`.
    """
    loop, outcome = asyncio.get_running_loop(), Future[T]()
    cancel, ended = threading.Event(), asyncio.Event()

    def work() -> None:
        try:
            with cancel_on(cancel):
                outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    def wake(_: object) -> None:
        # The loop may have been closed.
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(ended.set)

    def launch(thread: threading.Thread) -> None:
        try:
            thread.start()
        except RuntimeError as error:
            outcome.set_exception(error)

    outcome.add_done_callback(wake)
    # In an executor, a few long commands would hold up every other call.
    worker = threading.Thread(target=copy_context().run, args=[work], name="aio", daemon=True)
    # `Thread.start` waits until the thread has had its turn, which on a busy machine would stall the loop.
    _thread.start_new_thread(launch, (worker,))
    try:
        await ended.wait()
    except asyncio.CancelledError as first:
        cancel.set()
        # The last is the one to raise: a scope of anyio swallows its own, and another would be lost with it.
        last = first
        with _shielded_from_anyio():
            while not ended.is_set():
                try:
                    await ended.wait()
                except asyncio.CancelledError as later:
                    last = later
            if undo and not outcome.exception():
                try:
                    await in_thread(cancel_on(None)(lambda: undo(outcome.result())))
                except Exception as error:
                    raise last from error
        raise last from outcome.exception()
    return outcome.result()


def _shielded_from_anyio() -> AbstractContextManager[object]:
    """A cancelled scope of anyio cancels its task again at each turn of the loop, which would then never rest."""
    scope = getattr(sys.modules.get("anyio"), "CancelScope", None)
    return scope(shield=True) if scope else nullcontext()


def on_loop(callback: Callable[P, object]) -> Callable[P, None]:
    """For the thread of `in_thread`: run `callback`, which may be async, on this loop and wait for it."""
    loop = asyncio.get_running_loop()

    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        ended, tasks = threading.Event(), list[asyncio.Task[None]]()

        async def run() -> None:
            if inspect.isawaitable(result := callback(*args, **kwargs)):
                await result

        def begin() -> None:
            tasks.append(loop.create_task(run()))
            tasks[0].add_done_callback(lambda _: ended.set())

        loop.call_soon_threadsafe(begin)
        while not ended.wait(CANCEL_SECONDS):
            if loop.is_closed():
                raise Cancelled
            if is_cancelled() and tasks and not tasks[0].cancelling():
                loop.call_soon_threadsafe(tasks[0].cancel)
        if tasks[0].cancelled():
            raise Cancelled
        tasks[0].result()

    return call
