"""The whole log of a container that is about to be removed."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress

from orchestrator.engine.connection import translated
from orchestrator.engine.containers import Container, _unframed
from orchestrator.errors import EngineError

_SHORT = 1 << 20


def last_log(container: Container, *, at_once: bool = False) -> Callable[[], bytes]:
    """Returns once the container may be removed. Calling the result waits for the log, unless it was read `at_once`.

    Docker sends some 150,000 lines a second. It opens all of a log's files before it sends the first, so the rest of a
    long log can follow after the removal. Podman opens them as it goes.
    """
    if not (at_once or container.engine.host.podman):
        with suppress(EngineError):
            return _read_on(container)
    log = container.logs()
    return lambda: log


def _read_on(container: Container) -> Callable[[], bytes]:
    api, action = container.engine.api, f"read the log of {container.name}"
    url = f"{api.base_url}/v{api.api_version}/containers/{container.name}/logs"
    with ExitStack() as stack, translated(action):
        query = {"stdout": 1, "stderr": 1}
        response = stack.enter_context(api.get(url, params=query, timeout=api.timeout, stream=True))
        api._raise_for_status(response)  # type: ignore[attr-defined]
        start = response.raw.read(_SHORT)
        if response.raw.isclosed():
            return lambda: _unframed(start)
        still_open = stack.pop_all()
    rest: Future[bytes] = Future()

    def read() -> None:
        try:
            with still_open, translated(action):
                rest.set_result(_unframed(start + response.raw.read()))
        except BaseException as error:
            rest.set_exception(error)

    # A daemon, since a process that is ending has no more use for the log.
    threading.Thread(target=read, daemon=True).start()
    return rest.result
