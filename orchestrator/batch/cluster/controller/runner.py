"""A Dask cluster in the place of a run's own host: it finds the workers, and admits those that are fit."""

import asyncio
import secrets
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import distributed

from orchestrator.batch.attempt.job import Job
from orchestrator.batch.cluster.controller.file_server import FileServer, Transfers
from orchestrator.batch.cluster.controller.lanes import ClusterLanes
from orchestrator.batch.cluster.controller.link import Link
from orchestrator.batch.cluster.messages import Ready, Request, Response, Setup, Signal, Store, Unfit
from orchestrator.batch.cluster.transfer import working_folder
from orchestrator.batch.events import Notice, Observer
from orchestrator.batch.lanes import Lanes, Post
from orchestrator.batch.options import MAX_LANES, RunOptions
from orchestrator.batch.records import Manifest
from orchestrator.batch.runner import LocalRunner
from orchestrator.batch.store.manifest import differences
from orchestrator.errors import InfrastructureError, InputError, OrchestratorError
from orchestrator.ouroboros.portable import PortableOptions
from orchestrator.text import one_line

_SECONDS_BETWEEN_LOOKS = 0.5
_SECONDS_TO_FINISH = 20
_FILE_THREADS = 32
_STORING_THREADS = 4
_TLS_HINT = "for tls://, set the DASK_DISTRIBUTED__COMM__TLS__* variables"


class ClusterRunner:
    """Entering waits for the first fit worker, whose image and settings then describe the run.

    The cluster is talked to on a thread of its own, which alone changes this object's state.
    """

    def __init__(self, options: RunOptions, observer: Observer, runner: Callable[..., Any] = LocalRunner) -> None:
        self._options, self._runner, self._run = options, runner, secrets.token_hex(8)
        self._tell: Callable[[Notice], None] = observer
        self._first: Future[dict[str, Any]] = Future()
        self._links: dict[str, Link] = {}
        self._transfers: dict[Link, Transfers] = {}
        self._serving: dict[Link, asyncio.Task[None]] = {}
        self._unfit: dict[str, OrchestratorError] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._lanes: ClusterLanes | None = None
        self._folder = Path()
        self._ending = asyncio.Event()
        # In one queue, a lane that wants to begin would wait for the evidence of all that have just ended.
        self._storing = ThreadPoolExecutor(_STORING_THREADS)

    def __enter__(self) -> Self:
        options, has_server = self._options, self._options.execution.agent == "ouroboros"
        portable = PortableOptions.of(options, needs_keys=has_server)
        with ExitStack() as stack:
            self._files = FileServer(stack.enter_context(working_folder(options.state.home)))
            withheld = (portable.file.resolve(),) if portable.file and portable.keyed else ()
            code = (
                self._files.offer_code(options.find_clone(), options.code.untracked, withheld) if has_server else None
            )
            self._setup = Setup(version("orchestrator"), portable, code, self._runner)
            self._loop = asyncio.new_event_loop()
            self._loop.set_default_executor(ThreadPoolExecutor(_FILE_THREADS))
            self._thread = threading.Thread(target=self._spin, daemon=True)
            self._thread.start()
            stack.callback(self._end)
            self._first.result()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def describe(self) -> dict[str, Any]:
        return self._first.result()

    def capacity(self) -> int:
        """That of the workers admitted so far. `ClusterLanes` reports what later ones add."""
        return max(1, min(MAX_LANES, sum(link.threads for link in list(self._links.values()) if link.host)))

    @contextmanager
    def lanes(self, folder: Path, post: Post, *, jobs: int, **_: object) -> Iterator[Lanes]:
        cluster = ClusterLanes(self._client, self._run, self._loop, post, jobs)

        async def begin() -> None:
            self._lanes, self._folder, self._tell = cluster, folder, post
            for link in self._links.values():
                if link.host:
                    cluster.admit(link)

        asyncio.run_coroutine_threadsafe(begin(), self._loop).result()
        try:
            yield cluster
        finally:
            self._end()

    def _end(self) -> None:
        with suppress(RuntimeError):  # it has already ended
            self._loop.call_soon_threadsafe(self._ending.set)
        self._thread.join()

    def _spin(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner, self._storing:
            runner.run(self._main())

    async def _main(self) -> None:
        address = self._options.execution.cluster
        try:
            # Each worker takes two connections to the scheduler.
            limit = 2 * MAX_LANES
            self._client: Any = distributed.Client(  # type: ignore[no-untyped-call]
                address, asynchronous=True, set_as_default=False, connection_limit=limit
            )
        except Exception as error:
            self._fail(InputError(f"cannot use {address} as a cluster: {one_line(str(error))}", hint=_TLS_HINT))
            await self._ending.wait()
            return
        watching = asyncio.create_task(self._watch())
        await self._ending.wait()
        watching.cancel()
        for link in self._links.values():
            link.send(Signal.FINISH)
        if self._serving:
            await asyncio.wait(self._serving.values(), timeout=_SECONDS_TO_FINISH)
        for task in (tasks := [watching, *self._tasks]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        with suppress(Exception):  # the scheduler may be gone
            await self._client.close(timeout=5)  # type: ignore[no-untyped-call]

    async def _watch(self) -> None:
        """Follow the workers as they come and go."""
        try:
            await self._client
            before = None
            while True:
                workers = await asyncio.wait_for(self._client.nthreads(), 2 * self._options.execution.lease)
                if not workers and before != workers:
                    self._tell(Notice(f"Waiting for a worker to join {self._options.execution.cluster}."))
                self._update(before := workers)
                await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
        except Exception as error:
            cause = f"no Dask scheduler answers at {self._options.execution.cluster}"
            hint = "the same command continues the run" if self._lanes else f"check the address; {_TLS_HINT}"
            self._fail(InfrastructureError(cause, details={"error": one_line(repr(error), 400)}, hint=hint))
            for task in self._serving.values():
                task.cancel()

    def _update(self, workers: dict[str, int]) -> None:
        for address, link in self._links.items():
            if address not in workers:
                self._serving[link].cancel()
        self._unfit = {address: error for address, error in self._unfit.items() if address in workers}
        if workers and self._unfit.keys() == workers.keys():
            self._fail(next(iter(self._unfit.values())))
        for address in workers.keys() - self._links.keys() - self._unfit.keys():
            link = self._links[address] = Link(
                self._client, self._run, address, workers[address], self._options.execution.lease
            )
            self._transfers[link] = Transfers(self._files)
            self._serving[link] = self._start(link.serve(self._setup, self._handle))
            self._serving[link].add_done_callback(lambda _, link=link: self._ended(link))  # type: ignore[misc]
        if self._lanes:
            self._lanes.ask_for_slots()

    def _start(self, work: Coroutine[None, None, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _fail(self, error: OrchestratorError) -> None:
        if not self._first.done():
            self._first.set_exception(error)
        elif self._lanes:
            self._lanes.fail(error)
        elif not self._ending.is_set():
            self._loop.call_later(_SECONDS_BETWEEN_LOOKS, self._fail, error)

    def _ended(self, link: Link) -> None:
        """A worker that is still in the cluster is then tried anew, unless it never became ready."""
        task = self._serving.pop(link)
        error = None if task.cancelled() else task.exception()
        del self._links[link.address]
        self._transfers.pop(link).close()
        if self._ending.is_set():
            return
        if link.host:
            self._tell(Notice(f"Lost the worker {link.address} on {link.host}. Its tasks will run elsewhere."))
            if self._lanes:
                self._lanes.lose(link)
        elif not task.cancelled() and not isinstance(error, OSError):
            cause = one_line(repr(error), 400) if error else "its worker process ended; see the worker's log"
            self._refuse(link, InfrastructureError(cause, hint="install the same orchestrator[cluster] there"))

    def _refuse(self, link: Link, error: OrchestratorError) -> None:
        if link.address in self._unfit:
            return
        error.cause = f"the worker {link.address} cannot take part: {error.cause}"
        self._unfit[link.address] = error
        self._tell(Notice(str(error)))
        link.send(Signal.FINISH)

    def _handle(self, link: Link, message: object) -> None:
        match message:
            case Ready(host, agent):
                self._admit(link, host, agent)
            case Unfit(error):
                self._refuse(link, error)
            case Request():
                self._start(self._answer(link, self._transfers[link], message))
            case _ if self._lanes:
                self._lanes.handle(link, message)

    def _admit(self, link: Link, host: str, agent: dict[str, Any]) -> None:
        if self._first.done() and self._first.exception():
            return
        first = self._first.result() if self._first.done() else agent
        changed = list(differences(*(Manifest(created_at=datetime.now(UTC), **each) for each in (first, agent))))
        if changed:
            details = {"differs": "\n".join(changed)}
            self._refuse(link, InputError("it would measure something else than the first worker", details=details))
            return
        link.host = one_line(host) or link.address
        if not self._first.done():
            self._first.set_result(agent)
        if self._lanes:
            self._lanes.admit(link)

    async def _answer(self, link: Link, transfers: Transfers, call: Request) -> None:
        request, job, threads = call.request, None, None
        try:
            if isinstance(request, Store):
                if not (self._lanes and self._lanes.holds(link, request.lane)):
                    raise InfrastructureError(f"lane {request.lane} is not on this worker")
                job, threads = self._lanes.work_of(link, request.lane), self._storing
            attempt = job.attempt if isinstance(job, Job) else ""
            value = await self._loop.run_in_executor(threads, transfers.answer, request, self._folder, attempt)
            link.send(Response(call.id, value))
        except OrchestratorError as error:
            link.send(Response(call.id, error=error))
        except Exception as error:  # unanswered, the lane would wait for ever
            link.send(Response(call.id, error=InfrastructureError(one_line(f"{type(error).__name__}: {error}", 400))))
