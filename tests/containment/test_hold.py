"""W9: a sandbox that is held still for a copy can still end, and no task can tear the copy."""

import os
import signal
import subprocess
import sys
import time

import pytest

from orchestrator.engine import hold
from orchestrator.errors import LimitReached, SandboxDied, SandboxError
from orchestrator.sandbox.handle import Handle
from orchestrator.waiting import poll
from tests.support.engine import running

HOLDER = """
import sys
from pathlib import Path
from orchestrator.options import SandboxOptions
from orchestrator.sandbox.spec import Spec
from orchestrator.server import Sandbox

options = SandboxOptions(**({"ttl": 3600} if sys.argv[2] == "detached" else {}))
box = Sandbox(Spec(["python3", "-m", "http.server", "8000"], 8000, data_root=Path(sys.argv[1])), options).start()
box.exec("setsid sh -c 'while sleep 0.01; do echo >>count; done' >/dev/null 2>&1 & cp /bin/true x; chmod 6755 x")
if sys.argv[2] == "detached":
    box.handle.detach()
box.handle.while_paused(lambda: input(box.name + "\\n"))
"""
# Counts in a file, and has timers of the kernel send it SIGCONT from so long after its last line. One would not do:
# on a busy machine it can be used up before the process is stopped.
WAKER = """
import ctypes, signal, struct, sys, time
libc, timers = ctypes.CDLL(None), [ctypes.c_void_p() for _ in range(60)]
for timer in timers:
    assert libc.timer_create(1, struct.pack("Pii48x", 0, signal.SIGCONT, 0), ctypes.byref(timer)) == 0
while True:
    for number, timer in enumerate(timers):
        when = divmod(int((float(sys.argv[1]) + number / 10) * 1e9), 10**9)
        assert libc.timer_settime(timer, 0, struct.pack("4l", 0, 0, *when), None) == 0
    print(flush=True)
    time.sleep(0.001)
"""


def kill_while_paused(root, kind):
    command = [sys.executable, "-c", HOLDER, root, kind]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, start_new_session=True) as holder:
        name = holder.stdout.readline().strip()
        os.killpg(holder.pid, signal.SIGKILL)
    assert name
    return name


def test_w9_a_sandbox_ends_with_a_controller_that_is_killed_in_a_copy(options, tmp_path):
    kill_while_paused(tmp_path, "attached")
    assert poll(lambda: not running(options) or None, 8)
    assert (tmp_path / "x").stat().st_mode & 0o7777 == 0o755


def test_w9_a_detached_sandbox_goes_on_when_its_snapshot_is_killed(options, tmp_path):
    handle = Handle.attach(kill_while_paused(tmp_path, "detached"), options.state)
    try:
        assert handle.request("GET", "/x").status == 200
        assert handle.while_paused(lambda: "again") == "again"
    finally:
        handle.stop()


def test_no_task_tears_a_copy_and_only_those_that_wake_themselves_suffer(sandbox, monkeypatch):
    box = sandbox()
    data, background = box.handle.data, ">/dev/null 2>&1 &"
    data.write("waker.py", WAKER.encode())

    def sizes():
        return [data.stat(name).st_size for name in ("fast", "slow", "spawner")]

    def copy():
        before = sizes()
        time.sleep(0.4)
        return before, sizes()

    spawner = "import subprocess as s, itertools as i; [s.run(['echo']) for _ in i.count()]"
    box.exec(f"setsid sleep 901 {background} setsid sleep 902 {background} sleep 0.2; pkill -STOP -f '^sleep 902'")
    box.exec(f'setsid python3 -c "{spawner}" >spawner 2>&1 &')
    box.exec("setsid python3 waker.py 0.01 >fast 2>&1 & setsid python3 waker.py 0.3 >slow 2>&1 & chmod 0 /workspaces")
    assert poll(lambda: (all(data.exists(name) for name in ("fast", "slow")) and all(sizes())) or None, 30)

    before, after = box.handle.while_paused(copy)

    assert before == after
    states = box.exec("sleep 0.2; ps -e -o state= -o args=").stdout
    assert ("S sleep 901" in states, "T sleep 902" in states, "subprocess" in states) == (True, True, True)
    assert "waker.py" not in states
    box.exec("pkill -f '^python3 -c import subprocess'")

    monkeypatch.setattr(hold, "_ANSWER_SECONDS", 0.5)
    with pytest.raises(SandboxError, match="could not be held still"):
        hold.Holder(box.handle.folder.path, box.handle.workspaces, hold.hold_key("another"), box.check).run(copy)
    monkeypatch.undo()
    with pytest.raises(SandboxDied):
        box.handle.while_paused(lambda: box.handle.containers["sandbox"].remove())


def test_the_time_to_live_ends_a_paused_sandbox(sandbox):
    box = sandbox()

    def outlast():
        box.handle._lifelines[0].send(b"detach 0.2\n")
        assert box.handle.containers["sandbox"].wait(60)

    with pytest.raises(LimitReached, match="time to live"):
        box.handle.while_paused(outlast)
