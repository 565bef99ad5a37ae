"""Injects a step's fault, and reverts it when the step ends."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

from orchestrator.engine.connection import connect
from orchestrator.engine.hold import REQUEST
from orchestrator.waiting import poll
from scripts.drills import processes
from scripts.drills.work import LanePaths
from tests.support.private_engine import answers

FAULTS_DURING_PAUSE = ("paused", "snapshot")


@dataclass(frozen=True)
class SharedEngine:
    directory: Path
    lossy_socket: Path
    # Incremented when the engine is killed and again when it has restarted, so it is odd while the engine is down.
    epoch: "Synchronized[int]"

    @property
    def socket(self) -> Path:
        return self.directory / "engine.sock"

    def kill_and_await_restart(self) -> None:
        """Kill the daemon, unless it is already down, and wait until its supervisor has restarted it."""
        with self.epoch.get_lock():
            if self.epoch.value % 2:
                return
            self.epoch.value += 1
        daemon_pid = int((self.directory / "dockerd.pid").read_text())
        os.kill(daemon_pid, signal.SIGKILL)
        time.sleep(0.1)
        poll(lambda: answers(f"unix://{self.socket}"), 120)
        self.epoch.value += 1

    def wait_until_running(self) -> int:
        """Wait until the engine is running, and return its epoch."""

        def get_epoch_if_running() -> int | None:
            epoch = self.epoch.value
            return None if epoch % 2 else epoch

        timeout = 130
        epoch = poll(get_epoch_if_running, timeout)
        if epoch is None:
            raise RuntimeError(f"the private engine did not restart within {timeout} s")
        return epoch


class FaultInjector:
    """Injects faults into one lane.

    Args:
        paths: The lane's paths.
        engine: The engine that all lanes share.
        socket_link: The symlink in the lane's DOCKER_HOST. It points to the engine, or to a proxy that drops replies.
    """

    def __init__(self, paths: LanePaths, engine: SharedEngine, socket_link: Path) -> None:
        self._paths = paths
        self._engine = engine
        self._socket_link = socket_link
        self.injected = False
        self.controller_kill_time = 0.0

    def route_socket_to(self, target: Path) -> None:
        temporary_link = self._socket_link.with_suffix(".new")
        temporary_link.symlink_to(target)
        temporary_link.replace(self._socket_link)
        # Pooled connections would stay connected to the previous target.
        connect().api.close()

    @contextlib.contextmanager
    def schedule_fault(self, fault: str, delay: float, controller_pid: int | None) -> Iterator[None]:
        """Inject `fault` from a background thread after `delay` seconds, and revert it when the block exits."""
        step_ended = threading.Event()

        def inject_after_delay() -> None:
            step_ended.wait(0 if fault == "replies" else delay)
            # Retry, because the target process may not exist yet.
            while not (step_ended.is_set() or self.injected):
                self.injected = self._try_inject(fault, controller_pid)
                step_ended.wait(0.005 if fault in FAULTS_DURING_PAUSE else 0.03)

        self.injected = False
        thread = threading.Thread(target=inject_after_delay)
        thread.start()
        try:
            yield
        finally:
            step_ended.set()
            thread.join()
            (self._paths.disk / "filler").unlink(missing_ok=True)
            self.route_socket_to(self._engine.socket)

    def _try_inject(self, fault: str, controller_pid: int | None) -> bool:
        if fault in FAULTS_DURING_PAUSE and not self._is_sandbox_paused():
            return False
        if fault == "engine":
            self._engine.kill_and_await_restart()
        elif fault == "replies":
            self.route_socket_to(self._engine.lossy_socket)
        elif fault == "disk":
            self._fill_disk()
        elif fault in ("controller", "paused") and controller_pid:
            self.controller_kill_time = time.monotonic()
            return _kill_first_process([controller_pid])
        elif fault != "none":
            return _kill_first_process(processes.find_pids_by_role(fault, self._paths.home))
        return True

    def _fill_disk(self) -> None:
        with contextlib.suppress(OSError), (self._paths.disk / "filler").open("wb", buffering=0) as filler:
            while filler.write(bytes(1 << 20)):
                pass

    def _is_sandbox_paused(self) -> bool:
        home = self._paths.home
        with contextlib.suppress(FileNotFoundError):
            has_pause_request = any(home.glob(f"sandboxes/*/*/control/{REQUEST}"))
            return has_pause_request and any(process.is_stopped for process in processes.iter_processes(home))
        return False


def _kill_first_process(pids: list[int]) -> bool:
    """Send SIGKILL to `pids[0]`. Return False if `pids` is empty or that process has already exited."""
    with contextlib.suppress(ProcessLookupError, IndexError):
        os.kill(pids[0], signal.SIGKILL)
        return True
    return False
