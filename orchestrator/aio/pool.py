"""`Pool` for asyncio."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, Generic, Self, TypeVar, cast

from orchestrator.aio.threads import in_thread
from orchestrator.aio.wrapper import Wrapper
from orchestrator.errors import InputError
from orchestrator.pool import Pool

W = TypeVar("W", bound=Wrapper[Any])


class AsyncPool(Generic[W]):
    """Start servers in advance and lease each of them once, as `orchestrator.Pool` does.

    Args:
        factory: A plain function that returns an unstarted `aio.IsolatedServer` or `aio.Environment`. It is called from
            other threads.
        size: The number of servers to keep ready or starting.
        total: The expected number of leases, if known.
        limit: The maximum number of servers. The default is the number that fits in memory, and at least 2.
        ready_timeout: Timeout of each start, in seconds.
    """

    def __init__(
        self,
        factory: Callable[[], W],
        size: int = 2,
        *,
        total: int | None = None,
        limit: int | None = None,
        ready_timeout: float = 180,
    ) -> None:
        def make() -> Any:
            if not isinstance(made := factory(), Wrapper):
                kind = f"{type(made).__module__}.{type(made).__name__}"
                raise InputError(f"the factory must return an aio.Environment or aio.IsolatedServer, not a {kind}")
            # The caller gets the very object back, which may be of a subclass.
            made.blocking.wrapper = made
            return made.blocking

        self.blocking = Pool(make, size, total=total, limit=limit, ready_timeout=ready_timeout)

    async def start(self) -> Self:
        """Begin to start servers in the background.

        Returns:
            This pool, without waiting for any server.
        """
        await in_thread(self.blocking.start, Pool.close)
        return self

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *_exception: object) -> None:
        await self.close()

    @property
    def ready(self) -> list[W]:
        """The servers that are ready for a lease, oldest first."""
        return [each.wrapper for each in self.blocking.ready]

    async def wait_until_full(self, timeout: float | None = None) -> None:
        """Wait until no server is starting or stopping.

        Args:
            timeout: Maximum wait in seconds, or None for no limit.

        Raises:
            NotReady: `timeout` expired.
        """
        await in_thread(lambda: self.blocking.wait_until_full(timeout))

    @asynccontextmanager
    async def lease(self, timeout: float | None = None) -> AsyncIterator[W]:
        """Lease an unused server for an `async with` block.

        The server is stopped in the background when the block ends, or immediately if the block raises.

        Args:
            timeout: Maximum wait in seconds, or None for no limit.

        Yields:
            A running server.

        Raises:
            NotReady: No server was ready within `timeout`.
        """
        leased = await self.acquire(timeout)
        try:
            yield leased
        except BaseException:
            await leased.stop()
            raise
        finally:
            self.blocking.release(leased.blocking)

    async def acquire(self, timeout: float | None = None) -> W:
        """Lease an unused server until it is passed to `release`.

        Args:
            timeout: Maximum wait in seconds, or None for no limit.

        Returns:
            A running server.

        Raises:
            NotReady: No server was ready within `timeout`.
        """
        return cast(W, (await in_thread(lambda: self.blocking.acquire(timeout), self.blocking.release)).wrapper)

    async def release(self, server: W) -> None:
        """Stop a leased server in the background.

        Args:
            server: A server that `acquire` returned.
        """
        self.blocking.release(server.blocking)

    async def close(self) -> None:
        """Stop every server, including leased ones. The call completes even if it is cancelled."""
        await in_thread(self.blocking.close)
