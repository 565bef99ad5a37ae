"""A limit on concurrent operations."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Long enough for PID 1 to report the connections that a task has just closed.
_QUEUE_TIMEOUT = 3


class QuotaExceeded(Exception):
    """The router's limit named `limit` was exceeded. The router reports it; it never reaches a caller."""

    def __init__(self, limit: str) -> None:
        super().__init__(limit)
        self.limit = limit


class Quota:
    """Allows `size` operations at once. As many more may wait `_QUEUE_TIMEOUT` seconds for a slot."""

    def __init__(self, limit: str, size: int) -> None:
        self._limit = limit
        self._slots = threading.Semaphore(size)
        # Each waiting operation occupies a thread of PID 1, which counts towards the container's process limit.
        self._admissions = threading.Semaphore(2 * size)

    @contextmanager
    def acquire_slot(self) -> Iterator[None]:
        """Hold a slot for the duration of the block, or raise `QuotaExceeded`."""
        with self._acquire(self._admissions, 0), self._acquire(self._slots, _QUEUE_TIMEOUT):
            yield

    @contextmanager
    def _acquire(self, semaphore: threading.Semaphore, timeout: float) -> Iterator[None]:
        if not semaphore.acquire(timeout=timeout):
            raise QuotaExceeded(self._limit)
        try:
            yield
        finally:
            semaphore.release()
