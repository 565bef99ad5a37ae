import contextlib
import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from orchestrator.waiting import poll
from tests.batch.conftest import bench  # noqa: F401
from tests.support.engine import leftovers, running


class Cluster:
    """Dask's own commands, as a user starts them. Each worker has a home of its own."""

    def __init__(self, root, stack):
        self.root, self.stack = root, stack
        self.flags, self.homes = [], []

    def spawn(self, *command, env=None):
        process = self.stack.enter_context(subprocess.Popen(list(map(str, command)), env=env, start_new_session=True))
        self.stack.callback(self.kill, process)
        return process

    def kill(self, process):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def start(self, host="127.0.0.1"):
        file = self.root / "scheduler.json"
        flags = "--host", host, "--port", 0, "--no-dashboard", "--dashboard-address", "127.0.0.1:0", *self.flags
        self.scheduler = self.spawn(sys.executable, "-m", "dask", "scheduler", *flags, "--scheduler-file", file)
        assert poll(lambda: (file.exists() and file.read_text().endswith("}")) or None, 120)
        self.address = json.loads(file.read_text())["address"]
        return self

    def add_worker(self, threads=1, *, enter=(), host="127.0.0.1", home=None, env=None, **variables):
        home = home or self.root / f"home-{len(self.homes)}"
        self.homes.append(SimpleNamespace(home=home))
        flags = "--nthreads", threads, "--host", host, "--no-nanny", "--no-dashboard", *self.flags
        env = {**(env or os.environ), "ORCHESTRATOR_HOME": str(home), **variables}
        command = sys.executable, "-m", "dask", "worker", self.address, "--dashboard-address", "127.0.0.1:0"
        return self.spawn(*enter, *command, *flags, env=env)

    def running(self):
        return [name for home in self.homes for name in running(home)]

    def leftovers(self):
        working = [path for each in self.homes for path in each.home.glob("cluster/runs/*")]
        return working + [name for home in self.homes for name in leftovers(home)]


@pytest.fixture
def cluster(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Cluster(tmp_path_factory.mktemp("cluster"), stack)
