"""The controller's line to one worker. Everything goes through the scheduler, so workers need only be reached by it."""

import asyncio
import pickle
from collections.abc import Callable
from typing import Any

from distributed.protocol.pickle import dumps

from orchestrator.batch.cluster.messages import Setup, Signal, SlotTaken
from orchestrator.batch.cluster.worker import relay

_BEATS_A_LEASE = 6


class Link:
    """`host` is empty until the worker has shown itself fit for the run."""

    def __init__(self, client: Any, run: str, address: str, threads: int, lease: float) -> None:
        self._client, self._run, self._lease = client, run, lease
        self.address, self.threads, self.host = address, threads, ""
        self._outbox: asyncio.Queue[bytes | str] = asyncio.Queue()

    def send(self, message: object) -> None:
        self._outbox.put_nowait(pickle.dumps(message))

    def free(self, slot: str) -> None:
        self._outbox.put_nowait(slot)

    async def serve(self, setup: Setup, handle: Callable[["Link", object], None]) -> None:
        """Return when the worker process has ended. Raise if the worker fails or falls silent."""
        # A host gives up after one lease. Waiting for longer keeps a lane from running in two assignments.
        patience = self._lease * 1.5
        pickled = dumps(setup)  # type: ignore[no-untyped-call]
        await asyncio.wait_for(self._call(relay.begin, pickled), patience + 30)
        speaking = asyncio.create_task(self._speak())
        try:
            while True:
                # The host echoes each beat, so only a broken link is silent.
                said = pickle.loads(await asyncio.wait_for(self._call(relay.exchange, [], patience), patience + 5))
                if not said:
                    raise TimeoutError
                for item in said:
                    if item is None:
                        return
                    handle(self, SlotTaken(item) if isinstance(item, str) else pickle.loads(item))
        finally:
            speaking.cancel()
            await asyncio.gather(speaking, return_exceptions=True)

    async def _speak(self) -> None:
        """If this fails, the host's lease runs out, and that ends the link."""
        loop, beat = asyncio.get_running_loop(), self._lease / _BEATS_A_LEASE
        due = 0.0
        while True:
            if loop.time() >= due:
                self.send(Signal.ALIVE)
                due = loop.time() + beat
            try:
                async with asyncio.timeout_at(due):
                    items = [await self._outbox.get()]
            except TimeoutError:
                continue
            items += [self._outbox.get_nowait() for _ in range(self._outbox.qsize())]
            await self._call(relay.exchange, items, 0)

    async def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        return (await self._client.run(function, self._run, *arguments, workers=[self.address]))[self.address]
