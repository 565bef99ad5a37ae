"""What a task, which has the launcher's uid, cannot do to it."""

import subprocess
import sys

from orchestrator.sandbox.cleanup import collect_garbage
from orchestrator.waiting import poll
from tests.support.engine import running

CONTROLLER = """
import sys
from pathlib import Path
from orchestrator.server import Sandbox
from orchestrator.sandbox.spec import Spec

box = Sandbox(Spec(["python3", "-m", "http.server", "8000"], 8000, data_root=Path(sys.argv[1]))).start()
assert box.exec(sys.argv[2]).exit_code == 0
if sys.argv[3:]:
    box.handle.engine.api.pause(box.handle.containers["sandbox"].name)
print("ready", flush=True)
input()
"""


def run_and_kill_controller(*arguments):
    command = [sys.executable, "-c", CONTROLLER, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as controller:
        line = controller.stdout.readline()
        controller.kill()
    assert line == "ready\n"


def test_a_task_cannot_signal_the_launcher(sandbox):
    box = sandbox()
    assert box.exec("for number in $(seq 31); do kill -$number 1; done; sleep 0.3").exit_code == 0
    assert box.exec("ps -o stat= 1").stdout[0] in "RS"
    assert box.request("GET", "/").status == 200


def test_a_task_cannot_trace_the_launcher_or_take_its_lifeline(sandbox):
    box = sandbox()
    seize = "import ctypes, sys; sys.exit(ctypes.CDLL(None).ptrace(0x4206, 1, 0, 0) != 0)"
    assert box.exec(["python3", "-c", seize]).exit_code == 1
    for attempt in "exec 3</proc/1/fd/0", "echo detach 999 >/proc/1/fd/0", "exec 3</proc/1/mem":
        assert "Permission denied" in box.exec(attempt).stderr
    assert "cannot create" in box.exec("echo >>/run/orchestrator/launcher.py").stderr


def test_a_task_cannot_outlive_the_controller_and_leaves_no_setuid_file(options, tmp_path):
    stubborn = "setsid sh -c 'trap \"\" TERM HUP; while :; do kill -CHLD 1; sleep 0.01; done' >/dev/null 2>&1 &"
    run_and_kill_controller(tmp_path, f"cp /bin/true x; chmod 4755 x; pkill -STOP -f '^python3 -m http'; {stubborn}")
    assert poll(lambda: not running(options) or None, 30)
    assert not (tmp_path / "x").stat().st_mode & 0o4000
    # As if the container had been killed.
    (tmp_path / "x").chmod(0o4755)
    collect_garbage(options.state)
    assert not (tmp_path / "x").stat().st_mode & 0o4000


def test_a_sandbox_left_paused_does_not_block_its_data_root(sandbox, tmp_path):
    run_and_kill_controller(tmp_path, "echo kept >note", "pause")
    assert sandbox(tmp_path).request("GET", "/note").body == b"kept\n"


def test_a_controller_that_dies_in_a_stop_cuts_the_grace_short(sandbox):
    box = sandbox()
    box.exec("pkill -STOP -f '^python3 -m http'")
    container = box.handle.containers["sandbox"]
    container.terminate()
    assert not container.wait(0.3)
    box.handle.held.close()
    assert container.wait(30)
    assert b"the controller is gone" in container.logs()
