import math
import subprocess
import sys
import threading
import time

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from orchestrator.waiting import Cancelled, cancel_on, poll


class FakeClockEvent(threading.Event):
    """A cancel event whose `wait` advances a fake monotonic clock without sleeping."""

    def __init__(self):
        super().__init__()
        self.now = 0.0
        self.intervals = []

    def wait(self, timeout=None):
        self.intervals.append((self.now, timeout))
        self.now += timeout
        return False


@pytest.mark.parametrize("value", [0, False, "", [], "ready"])
def test_poll_returns_first_result_that_is_not_none(value):
    results = iter([None, None, value, "too late"])
    assert poll(lambda: next(results), 5, shortest=0) == value


def test_poll_probes_once_with_zero_timeout():
    calls = []
    assert poll(lambda: calls.append(1), 0) is None
    assert calls == [1]


@seed(1)
@given(st.floats(0.1, 20), st.floats(0.05, 1), st.floats(0.1, 2))
def test_interval_grows_with_elapsed_time_and_ends_at_timeout(timeout, shortest, longest):
    clock = FakeClockEvent()
    probe_times = []
    with pytest.MonkeyPatch.context() as patch, cancel_on(clock):
        patch.setattr(time, "monotonic", lambda: clock.now)
        assert poll(lambda: probe_times.append(clock.now), timeout, shortest=shortest, longest=longest) is None
    assert probe_times[-1] == pytest.approx(timeout)
    for elapsed, interval in clock.intervals:
        assert interval == pytest.approx(min(max(elapsed / 100, shortest), longest, timeout - elapsed))


@pytest.mark.parametrize("error", [ValueError("probe failed"), KeyboardInterrupt(), Cancelled()])
def test_probe_exception_propagates_without_retry(error):
    calls = []

    def raise_error():
        calls.append(1)
        raise error

    with pytest.raises(type(error)) as caught:
        poll(raise_error, 5)
    assert caught.value is error
    assert calls == [1]


def test_cancellation_interrupts_interval():
    event = threading.Event()
    threading.Timer(0.05, event.set).start()
    start_time = time.monotonic()
    with cancel_on(event), pytest.raises(Cancelled):
        poll(lambda: None, math.inf, shortest=60, longest=60)
    assert time.monotonic() - start_time < 30


def test_import_does_not_load_tenacity():
    code = "import sys, orchestrator.waiting; print('tenacity' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
