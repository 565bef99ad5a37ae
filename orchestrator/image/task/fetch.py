"""Pulls or builds an image if the engine lacks it, once however many threads and processes ask."""

import math
import re
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace

from orchestrator.engine import images
from orchestrator.engine.connection import Refused, connect
from orchestrator.engine.images import BuildRequest
from orchestrator.errors import BuildError, EngineError
from orchestrator.files.disk import disk_errors
from orchestrator.files.locks import private_folder, scratch_folder
from orchestrator.image.layer import content_tag
from orchestrator.image.task.builders import BuildLog, buildkit_program, run_build
from orchestrator.image.task.context import BuildContext, base_images
from orchestrator.image.task.store import ImageStore, fetching
from orchestrator.options import SandboxOptions
from orchestrator.text import one_line

PULL_SECONDS = 1800
# A registry that refuses at once may only be busy.
_SECONDS_BEFORE_PULLING_AGAIN = 60
_NAME = re.compile(r"\w[\w.:/@+-]{0,499}", re.ASCII)
_NEEDS_BUILDKIT = re.compile(r"<<-?[\"']?\w|--(?:mount|chmod)=|--link\b")
# By engine and image: until when on the monotonic clock, for time-outs up to how long, and the error.
_failures: dict[tuple[str, str], tuple[float, float, BuildError]] = {}


class Fetcher:
    """Each image that it returns is kept from eviction until `stack` closes."""

    def __init__(self, options: SandboxOptions, stack: ExitStack) -> None:
        self._engine, self._state, self._budget = connect(), options.state, options.build.image_budget
        self._store, self._stack = ImageStore(self._engine, options.state.home), stack

    def make_room(self) -> int:
        """Returns what is left of the budget."""
        return self._store.evict(self._budget, self._state.note)

    def pulled(self, name: str, platform: str = "", timeout: float = PULL_SECONDS) -> str:
        if not _NAME.fullmatch(name) or ".." in name:
            raise _error(f"'{one_line(name, 100)}' is not the name of an image")
        return self._once(name, timeout, lambda: self._pull(name, platform, timeout))

    def built(self, context: BuildContext, content: str, request: BuildRequest) -> str:
        """The bases are pulled here and not by the builder, so that they count as content, and against the budget."""
        named = base_images(context.text, request.arguments, request.target)
        bases = [self.pulled(name, platform, max(request.timeout, PULL_SECONDS)) for name, platform in named]
        tag = content_tag("task", content, [images.content_digest(self._engine, base) for base in bases])
        base = bases[0] if bases else ""
        found = self._once(tag, request.timeout, lambda: self._build(context, replace(request, tag=tag), base))
        if not self._store.has(tag):
            self._store.add(tag, found, "built", base)
        return found

    def _once(self, name: str, timeout: float, fetch: Callable[[], str]) -> str:
        self._stack.enter_context(self._store.using(name))
        if found := images.find(self._engine, name):
            return found
        with fetching(name):
            if found := images.find(self._engine, name):
                return found
            until, longest, error = _failures.get((self._engine.endpoint, name), (0, 0, BuildError("")))
            if time.monotonic() < until and timeout <= longest:
                raise _error(error.cause, error.log, error.hint)
            try:
                return fetch()
            finally:
                with suppress(EngineError):
                    self.make_room()

    def _remember(self, name: str, error: BuildError, timeout: float, seconds: float = math.inf) -> BuildError:
        _failures[self._engine.endpoint, name] = time.monotonic() + seconds, timeout, error
        return _error(error.cause, error.log, error.hint)

    def _pull(self, name: str, platform: str, timeout: float) -> str:
        self._state.note(f"pulling {name}")
        before = images.all_ids(self._engine)
        try:
            failure = images.pull_within(self._engine, name, platform, timeout)
        except TimeoutError:
            raise self._remember(name, _error(f"the pull of {name} took over {timeout:g} s"), timeout) from None
        except Refused as refusal:
            failure = refusal.cause
        if failure or not (found := images.find(self._engine, name)):
            error = _error(f"cannot pull the image {name}", one_line(failure or "the pull was cut short", 2000))
            raise self._remember(name, error, math.inf, _SECONDS_BEFORE_PULLING_AGAIN)
        # The user may have had it under another name, or under none.
        if found not in before or any(each.id == found for each in self._store.records()):
            self._store.add(name, found, "pulled")
        return found

    def _build(self, context: BuildContext, request: BuildRequest, base: str) -> str:
        # A lane builds from a copy, whose path would mean nothing to the user.
        shown = one_line("/".join(context.path.parts[-3:]))
        self._state.note(f"building {request.tag} from {shown}")
        log, subject, left = BuildLog(), f"the build of {shown}", set[str]()
        try:
            with scratch_folder(private_folder(self._state.home, "builds")) as scratch, disk_errors("copy a context"):
                failure = run_build(self._engine, request, context, scratch, log, left)
        except TimeoutError:
            error = _error(f"{subject} did not end within {request.timeout:g} s", log.text)
            raise self._remember(request.tag, error, request.timeout) from None
        finally:
            with suppress(EngineError):
                for image_id in left:
                    self._store.add(image_id, image_id, "unnamed", base)
        if failure or not (found := images.find(self._engine, request.tag)):
            # An engine that has gone away is no fault of the Dockerfile, and must not be remembered as one.
            images.find(self._engine, request.tag)
            lacks_buildkit = _NEEDS_BUILDKIT.search(context.text) and not buildkit_program(self._engine)
            hint = "Docker 23 or later with buildx; this Dockerfile seems to need BuildKit" if lacks_buildkit else ""
            error = _error(f"{subject} failed: {one_line(failure or 'it left no image')}", log.text, hint)
            raise self._remember(request.tag, error, math.inf)
        self._store.add(request.tag, found, "built", base)
        return found


def _error(cause: str, log: str = "", hint: str = "") -> BuildError:
    last = "\n".join(log[-3000:].strip().splitlines()[-15:])
    error = BuildError(cause, details={"last output": last}, hint=hint)
    error.log = log
    return error
