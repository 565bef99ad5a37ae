"""Makes an async class of a blocking one, whose signatures and docstrings it keeps."""

from collections.abc import Callable, Coroutine
from functools import partial, wraps
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar, cast

from orchestrator.aio.threads import in_thread
from orchestrator.environment.environment import Environment
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.waiting import cancel_on

P = ParamSpec("P")
T = TypeVar("T")
B = TypeVar("B", bound=Environment | IsolatedServer)


class HasBlocking(Protocol):
    blocking: Any


def threaded(
    method: Callable[Concatenate[Any, P], T], undo: Callable[[Any, T], object] | None = None, *, finish: bool = False
) -> Callable[Concatenate[HasBlocking, P], Coroutine[Any, Any, T]]:
    """`undo` gets the blocking object, and a result that came too late for a cancelled caller.

    With `finish`, a cancellation does not end the method's waits.
    """
    work = cancel_on(None)(method) if finish else method

    @wraps(method)
    async def call(self: HasBlocking, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await in_thread(partial(work, self.blocking, *args, **kwargs), undo and partial(undo, self.blocking))

    return call


def arguments_of(
    kind: Callable[P, object],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """For an `__init__` that passes all its arguments to the class `kind`."""
    return lambda init: wraps(cast(Any, kind).__init__)(init)


class Wrapper(Generic[B]):
    """The base class of `aio.IsolatedServer` and `aio.Environment`.

    Attributes:
        blocking: The blocking object to which each call is delegated.
    """

    blocking: B

    @classmethod
    def around(cls, blocking: B) -> Self:
        wrapper = cls.__new__(cls)
        wrapper.blocking = blocking
        return wrapper

    @property
    def name(self) -> str:
        return self.blocking.name

    @property
    def is_running(self) -> bool:
        return self.blocking.is_running

    async def start(self, ready_timeout: float | None = None) -> Self:
        """Start the containers and wait until they are ready. A failed or cancelled start leaves no container.

        Args:
            ready_timeout: Maximum wait in seconds. The default is that of the blocking class.

        Returns:
            This object.
        """
        given = () if ready_timeout is None else (ready_timeout,)
        await in_thread(lambda: self.blocking.start(*given), lambda _: self.blocking.stop())
        return self

    async def stop(self) -> list[str]:
        """Kill every process and remove the containers. The call completes even if it is cancelled.

        Returns:
            The causes of earlier failures to stop. An empty list means that every process has exited.
        """
        return await in_thread(self.blocking.stop) or []

    async def check(self) -> None:
        """Verify that the containers are running.

        Raises:
            SandboxDied: A container has exited.
        """
        await in_thread(self.blocking.check)

    async def __aenter__(self) -> Self:
        return self if self.is_running else await self.start()

    async def __aexit__(self, *_exception: object) -> None:
        await self.stop()
