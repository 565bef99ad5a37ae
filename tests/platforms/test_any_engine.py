"""Where engines have been seen to differ."""

import pytest

from orchestrator.sandbox.spec import Spec
from orchestrator.server import Sandbox
from orchestrator.waiting import poll
from tests.support.engine import leftovers


@pytest.fixture
def sandbox(options):
    with Sandbox(Spec(["python3", "-m", "http.server", "8000"], 8000), options) as sandbox:
        yield sandbox


def test_output_that_nobody_reads_blocks_nothing(sandbox):
    flood = "seq -f %099g 30000 >/proc/$(pgrep -of '^python3 -m http')/fd/1"
    assert sandbox.exec(flood, timeout=60).exit_code == 0
    assert poll(lambda: sandbox.logs(1).endswith("30000\n") or None, 30)


def test_the_volume_of_sockets_is_small_and_known_to_gc(sandbox, options):
    assert "No space left" in sandbox.exec("head -c 20M /dev/zero >/run/sockets/filler").stderr
    assert sandbox.handle.folder.resource("sockets") in leftovers(options)


def test_a_frozen_sandbox_writes_nothing_and_then_goes_on(sandbox):
    def grows(seconds):
        size = sandbox.handle.data.stat("count").st_size
        return poll(lambda: sandbox.handle.data.stat("count").st_size > size or None, seconds)

    sandbox.exec("echo >count; setsid sh -c 'while sleep 0.01; do echo >>count; done' >/dev/null 2>&1 &")
    assert grows(30)
    assert not sandbox.handle.while_paused(lambda: grows(0.5))
    assert grows(30)


def test_the_only_interface_is_a_working_loopback_with_its_names(sandbox):
    listen = "import socket as s; own = s.create_server((s.gethostname(), 81)); s.create_connection(('localhost', 81))"
    done = sandbox.exec(f'python3 -c "{listen}" && tail -n +2 /proc/net/route && grep -lx 0x9 /sys/class/net/*/flags')
    assert (done.exit_code, done.stdout) == (0, "/sys/class/net/lo/flags\n")
