"""A whole run as one coroutine."""

from collections.abc import Callable
from contextlib import suppress

from orchestrator.aio.threads import in_thread, on_loop
from orchestrator.batch.events import Event, RunEnded
from orchestrator.batch.options import RunOptions
from orchestrator.batch.run import run as run_blocking
from orchestrator.batch.tasks.batch import Tasks
from orchestrator.waiting import Cancelled


async def run(tasks: Tasks, options: RunOptions, observer: Callable[[Event], object] | None = None) -> RunEnded:
    """Run a benchmark as `orchestrator.run` does. Cancelling the coroutine has the effect of Ctrl-C.

    Args:
        tasks: A task file, a directory of Harbor tasks, or a list of `Task`.
        options: The run's options. `out` is required.
        observer: Receives each event on the event loop. It may be a coroutine function.

    Returns:
        The final event, with the run directory and the count of each outcome.

    Raises:
        InputError: The tasks or options are invalid, or conflict with the run in `options.out`.
    """
    tell = on_loop(observer) if observer else lambda _: None

    def observe(event: Event) -> None:
        # The controller must go on until it has recorded the attempts that were cancelled.
        with suppress(Cancelled):
            tell(event)

    return await in_thread(lambda: run_blocking(tasks, options, observe))
