"""An image that somebody else has described: by its name, or by a Dockerfile."""

import logging
import math
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.engine.images import BuildRequest
from orchestrator.errors import BuildError, InputError, OrchestratorError, SandboxError
from orchestrator.image.layer import content_tag
from orchestrator.image.task.context import BuildContext
from orchestrator.image.task.fetch import Fetcher
from orchestrator.options import SandboxOptions
from orchestrator.waiting import Cancelled, cancel_on, poll, raise_if_cancelled

AHEAD = 3


@dataclass(frozen=True)
class Dockerfile:
    """Describe an image that is built from a Dockerfile.

    Attributes:
        context: The build context directory.
        file: The Dockerfile's path, relative to `context`.
        args: Build arguments by name.
        target: The stage to build. The default is the last.
        timeout: Build timeout in seconds.
    """

    context: Path
    file: str = "Dockerfile"
    args: Mapping[str, str] = field(default_factory=dict)
    target: str = ""
    timeout: float = 600


ImageSource = str | Dockerfile
# For each `prepare_ahead` that is open, the content of the images that `holding` has been asked for.
_asked: dict[object, set[str]] = {}


class _Wanted:
    """`content` is the same for two copies of one folder."""

    def __init__(self, source: ImageSource) -> None:
        self._source = source
        if isinstance(source, str):
            self.content = source
            return
        try:
            self._context = BuildContext(source.context, source.file)
            self.content = content_tag("task", self._context.digest(), sorted(source.args.items()), source.target)
        except (InputError, SandboxError) as error:
            raise BuildError(error.cause, details=error.details) from None

    def fetch(self, fetcher: Fetcher) -> str:
        if isinstance(source := self._source, str):
            return fetcher.pulled(source)
        request = BuildRequest("", self._context.name, source.args, source.target, source.timeout)
        return fetcher.built(self._context, self.content, request)


def content_of(source: ImageSource) -> str:
    """It changes with a name, or with anything that a build would be given. Nothing is built."""
    return _Wanted(source).content


def ensure_image(source: ImageSource, options: SandboxOptions) -> str:
    """The image's id. It is pulled or built if need be, once however many threads and processes ask.

    Raises a `BuildError`, with the output in its `log`. This process then does not build the same content again.
    """
    with holding(source, options) as image_id:
        return image_id


@contextmanager
def holding(source: ImageSource, options: SandboxOptions) -> Iterator[str]:
    """`ensure_image`. Until the block ends, no process evicts the image."""
    wanted = _Wanted(source)
    with ExitStack() as stack:
        try:
            image_id = wanted.fetch(Fetcher(options, stack))
        finally:
            for asked in list(_asked.values()):
                asked.add(wanted.content)
        yield image_id


@contextmanager
def prepare_ahead(sources: Iterable[ImageSource], options: SandboxOptions) -> Iterator[None]:
    """In the background, fetch `sources` in order, up to `AHEAD` past the last that `holding` was asked for.

    It pauses while the budget is taken up by images that are in use or still to be used. A failure is left for
    `holding` to raise. At the end of the block, a build that is under way is cancelled.
    """
    stop = threading.Event()
    asked = _asked[stop] = set()

    def work() -> None:
        with cancel_on(stop), suppress(Cancelled):
            try:
                _Prefetcher(options, asked).run(sources)
            except OrchestratorError as error:
                logging.getLogger(__name__).warning("no more images are made ready ahead: %s", error.cause)

    thread = threading.Thread(target=work, name="prepare-images", daemon=True)
    thread.start()
    try:
        yield
    finally:
        del _asked[stop]
        stop.set()
        thread.join()


class _Prefetcher:
    def __init__(self, options: SandboxOptions, asked: set[str]) -> None:
        self._options, self._asked = options, asked
        self._held: dict[str, ExitStack] = {}
        self._seen: set[str] = set()
        self._is_full = False

    def run(self, sources: Iterable[ImageSource]) -> None:
        try:
            for source in sources:
                raise_if_cancelled()
                with suppress(BuildError):
                    self._prepare(_Wanted(source))
            poll(lambda: self._waiting() == 0 or None, math.inf)
        finally:
            for stack in self._held.values():
                stack.close()

    def _waiting(self) -> int:
        """Let go of the images up to the last that was asked for, since a task may be skipped, and count the rest."""
        order = list(self._held)
        passed = max((place for place, content in enumerate(order, 1) if content in self._asked), default=0)
        for content in order[:passed]:
            self._held.pop(content).close()
        return len(self._held)

    def _prepare(self, wanted: _Wanted) -> None:
        if wanted.content in self._seen:
            return
        self._seen.add(wanted.content)
        most = 1 if self._is_full else AHEAD
        poll(lambda: self._waiting() < most or wanted.content in self._asked or None, math.inf)
        fetcher = Fetcher(self._options, self._held.setdefault(wanted.content, ExitStack()))
        if wanted.content not in self._asked:
            wanted.fetch(fetcher)
            self._is_full = fetcher.make_room() < 0
