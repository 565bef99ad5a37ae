"""Cancellation and callbacks between a loop and its threads. No engine is used."""

import asyncio
import inspect
import threading
from contextvars import ContextVar

import anyio
import pytest

import orchestrator
from orchestrator import aio
from orchestrator.aio.threads import in_thread, on_loop
from orchestrator.waiting import poll


class Call:
    """Waits until it is cancelled, and then cleans up until it may end."""

    def __init__(self):
        self.began, self.cleaning, self.may_end, self.ended = (threading.Event() for _ in range(4))

    def __call__(self):
        self.began.set()
        try:
            poll(lambda: None, 60)
        finally:
            self.cleaning.set()
            self.may_end.wait(60)
            self.ended.set()


async def until(event):
    while not event.is_set():
        await asyncio.sleep(0.002)


def test_more_calls_wait_at_once_than_an_executor_has_threads():
    everyone = threading.Barrier(200, timeout=60)

    async def main():
        return await asyncio.gather(*(in_thread(everyone.wait) for _ in range(200)))

    assert sorted(asyncio.run(main())) == list(range(200))


def test_a_call_has_its_callers_context_and_raises_to_it():
    variable = ContextVar("variable")

    async def main():
        variable.set("mine")
        assert await in_thread(variable.get) == "mine"
        with pytest.raises(ZeroDivisionError):
            await in_thread(lambda: 1 / 0)

    asyncio.run(main())


def test_no_number_of_cancellations_returns_before_the_clean_up():
    async def main():
        task = asyncio.create_task(in_thread(call := Call()))
        await until(call.began)
        for _ in range(5):
            task.cancel()
            await until(call.cleaning)
            await asyncio.sleep(0.005)
        assert not task.done()
        call.may_end.set()
        await asyncio.wait([task])
        assert task.cancelled() and call.ended.is_set()

    asyncio.run(main())


@pytest.mark.parametrize("fails", [False, True])
def test_a_result_that_comes_too_late_is_undone(fails):
    undone = []

    def undo(result):
        poll(lambda: None, 0.01)
        undone.append(result)
        if fails:
            raise OSError

    async def main():
        with pytest.raises(TimeoutError) as caught:
            async with asyncio.timeout(0):
                await in_thread(lambda: "started", undo)
        assert undone == ["started"]
        assert isinstance(caught.value.__cause__.__cause__, OSError) == fails

    asyncio.run(main())


def test_a_scope_of_anyio_waits_for_the_clean_up_and_does_not_spin():
    async def main():
        call = Call()
        threading.Timer(0.2, call.may_end.set).start()
        with anyio.CancelScope() as scope:
            scope.cancel()
            try:
                await in_thread(call)
            finally:
                assert asyncio.current_task().cancelling() == 1
        assert scope.cancelled_caught and call.ended.is_set()

    anyio.run(main)


def test_a_scope_of_anyio_does_not_swallow_another_cancellation():
    call = Call()

    async def work():
        with anyio.move_on_after(0):
            await in_thread(call)

    async def main():
        task = asyncio.create_task(work())
        await until(call.cleaning)
        task.cancel()
        await asyncio.sleep(0)
        call.may_end.set()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main())


def test_a_callback_runs_on_the_loop_raises_to_its_caller_and_is_cancelled_with_it():
    waiting, seen = threading.Event(), []

    async def endless():
        try:
            waiting.set()
            await asyncio.sleep(60)
        finally:
            seen.append(threading.current_thread())

    async def main():
        with pytest.raises(ZeroDivisionError):
            await in_thread(on_loop(lambda: 1 / 0))
        task = asyncio.create_task(in_thread(on_loop(endless)))
        await until(waiting)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() and seen == [threading.current_thread()]

    asyncio.run(main())


@pytest.mark.parametrize("name", ["Environment", "IsolatedServer", "Pool"])
def test_the_methods_and_their_arguments_are_those_of_the_blocking_class(name):
    def arguments(method):
        return [(each.name, each.kind, each.default) for each in inspect.signature(method).parameters.values()]

    blocking, ours = getattr(orchestrator, name), getattr(aio, name)
    internal = {"fingerprint", "handle", "of", "service"}
    for member in {"__init__", *(each for each in dir(blocking) if not each.startswith("_"))} - internal:
        theirs, mine = getattr(blocking, member), getattr(ours, member)
        if callable(theirs) and member != "start":
            assert arguments(mine) == arguments(theirs), member
            assert inspect.iscoroutinefunction(mine) or member in ("__init__", "lease"), member
