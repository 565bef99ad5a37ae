"""The server's handle to one worker process."""

import contextlib
import json
import os
import signal
import subprocess
import sys

from .files import SOURCE_DIRECTORY, Json


class Worker:
    def __init__(self) -> None:
        self._start_process()

    def _start_process(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-S", "-m", "refserver.agent"],
            cwd=SOURCE_DIRECTORY,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,
        )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def restart_if_exited(self) -> None:
        if not self.is_alive:
            self._start_process()

    def run_job(self, job: str, task: Json) -> Json | None:
        """Run `job` ("solve" or "decide") on `task` and return its result, or None if the worker exits first."""
        process = self._process
        assert process.stdin
        assert process.stdout
        with contextlib.suppress(OSError, ValueError):
            request_line = json.dumps([job, task]).encode() + b"\n"
            process.stdin.write(request_line)
            process.stdin.flush()
            response_line = process.stdout.readline()
            return dict(json.loads(response_line))
        process.wait()
        return None

    def kill(self) -> None:
        """Kill the worker's process group, which includes the processes that its task started."""
        if self.is_alive:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
