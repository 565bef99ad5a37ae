"""The process beside a Dask worker that runs its lanes. Its standard input is the line to the controller."""

import itertools
import logging
import os
import pickle
import socket
import sys
import threading
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from importlib.metadata import version
from multiprocessing.connection import Connection
from typing import Any

from orchestrator.batch.cluster.messages import (
    Assign,
    Dismiss,
    Expect,
    Fetch,
    LookUp,
    Ready,
    Request,
    Response,
    Setup,
    Signal,
    Store,
    Unfit,
)
from orchestrator.batch.cluster.transfer import working_folder
from orchestrator.batch.cluster.worker.file_client import FileClient, RemoteLane
from orchestrator.batch.lanes import LaneClosed, LocalLanes, Message
from orchestrator.batch.options import RunOptions
from orchestrator.batch.records import Attempt, Outcome
from orchestrator.errors import EngineError, InfrastructureError, InputError, OrchestratorError
from orchestrator.image.prune import our_images
from orchestrator.sandbox.cleanup import collect_garbage
from orchestrator.text import one_line
from orchestrator.waiting import poll

log = logging.getLogger(__name__)
_SECONDS_TO_STOP = 5
_SWEEP = "sweep"


def _sendable(error: BaseException) -> OrchestratorError:
    if isinstance(error, OrchestratorError):
        return error
    log.error("a lane or its host went wrong", exc_info=error)
    return InfrastructureError(one_line(f"{type(error).__name__}: {error}", 500))


class WorkerProcess:
    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._writing = pipe, threading.Lock()
        self._calls: dict[int, Future[Any]] = {}
        self._numbers = itertools.count()
        self._stack = ExitStack()
        self._runner: Any = None
        self._lanes: LocalLanes | None = None
        self._given: set[int] = set()
        self._open: set[int] = set()
        self._cut_off = False

    def serve(self) -> bool:
        """Work until the run ends, or the controller is not heard for a lease. Returns whether all has stopped."""
        setup: Setup = pickle.loads(self._pipe.recv_bytes())
        preparing = threading.Thread(target=self._prepare, args=[setup], daemon=True)
        preparing.start()
        with suppress(EOFError, OSError):
            while self._pipe.poll(setup.portable.options["lease"]):
                if (message := pickle.loads(self._pipe.recv_bytes())) is Signal.FINISH:
                    break
                self._handle(message)
        self._cut_off = True
        for number in list(self._calls):
            self._handle(Response(number, error=InfrastructureError("the controller has gone")))
        for message in (Signal.CANCEL, *map(Dismiss, self._given)):
            self._handle(message)
        if not poll(lambda: not (self._open or preparing.is_alive()) or None, _SECONDS_TO_STOP):
            return False
        self._stack.close()
        return True

    def _handle(self, message: object) -> None:
        match message:
            case Signal.ALIVE:
                self._send(message)
            case Response(number, value, error) if call := self._calls.pop(number, None):
                call.set_exception(error) if error else call.set_result(value)
            case Signal.CANCEL if self._lanes:
                self._lanes.cancel()
            case Expect(lanes, jobs) if self._lanes:
                self._stack.enter_context(self._runner.start_ahead(lanes, jobs))
            case Assign(lane, work) if self._lanes:
                self._given.add(lane)
                self._open.add(lane)
                self._lanes.give(lane, work)
            case Dismiss(lane) if self._lanes and lane in self._given:
                self._given.remove(lane)
                self._lanes.dismiss(lane)

    def _prepare(self, setup: Setup) -> None:
        try:
            if (ours := version("orchestrator")) != setup.version:
                raise InputError(f"it has orchestrator {ours}, and the controller {setup.version}")
            own = RunOptions()
            folder = self._stack.enter_context(working_folder(own.state.home))
            options, client = setup.portable.here(own, folder), FileClient(self._ask, own.state.home, folder)
            options = options.replace(**client.code(setup.code)) if setup.code else options
            # Authoritative, so that no variable of this host's changes what is measured.
            self._runner = runner = setup.runner(options, authoritative=True)
            ready = Ready(socket.gethostname(), runner.describe())
            built = {"host": ready.host} | {name: ready.agent.get(name, "") for name in ("tree", "dependencies_sha256")}

            def make_lane(index: int) -> RemoteLane:
                return RemoteLane(index, runner.make_lane(index, folder, self._post, client), client, built)

            self._lanes = LocalLanes(make_lane, folder, self._post)
            self._send(ready)
        except Exception as error:
            self._send(Unfit(_sendable(error)))

    def _post(self, message: Message) -> None:
        if isinstance(message, LaneClosed):
            self._open.discard(message.lane)
            message = LaneClosed(message.lane, message.error and _sendable(message.error))
        elif isinstance(message, Attempt) and message.outcome is Outcome.ERROR:
            try:
                our_images()
            except EngineError as error:
                # Or this host would fail task after task, faster than the others pass them, and stop the run.
                self._send(Unfit(error))
                return
        self._send(message)

    def _send(self, message: object) -> None:
        # What a lane says once the lease is over would reach a controller that may have given its job to another.
        if not self._cut_off:
            with self._writing, suppress(OSError):
                self._pipe.send_bytes(pickle.dumps(message))

    def _ask(self, request: LookUp | Fetch | Store) -> Any:
        number = next(self._numbers)
        call = self._calls[number] = Future()
        if self._cut_off:
            raise InfrastructureError("the controller has gone")
        self._send(Request(number, request))
        return call.result()


def main() -> None:
    if sys.argv[1:] == [_SWEEP]:
        own = RunOptions()
        with working_folder(own.state.home), suppress(OrchestratorError):
            collect_garbage(own.state)
        return
    pipe = Connection(os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    if not WorkerProcess(pipe).serve():
        # A set-up, check or build is still running. This ends its thread and closes its lifeline.
        os.execv(sys.executable, [*sys.orig_argv, _SWEEP])


if __name__ == "__main__":
    main()
