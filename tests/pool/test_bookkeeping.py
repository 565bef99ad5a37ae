"""The pool's own logic, on servers that are plain objects."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.errors import InputError, NotReady, SandboxDied, SandboxError
from orchestrator.pool import Pool
from orchestrator.waiting import Cancelled, cancel_on


class Factory:
    def __init__(self):
        self.version = lambda: 1
        self.faults = iter(())
        self.born_dead = False
        self.may_stop = threading.Event()
        self.may_stop.set()
        self.started, self.alive, self.peak = [], set(), 0

    def __call__(self):
        return Fake(self)


class Fake:
    def __init__(self, factory):
        self.factory, self.version, self.dead = factory, factory.version(), factory.born_dead

    def fingerprint(self):
        return self.version

    def start(self, _timeout):
        self.factory.started.append(self)
        if fault := next(self.factory.faults, None):
            raise fault
        self.factory.alive.add(self)
        self.factory.peak = max(self.factory.peak, len(self.factory.alive))

    def check(self):
        if self.dead:
            raise SandboxDied("dead")

    def stop(self):
        self.factory.may_stop.wait()
        self.factory.alive.discard(self)


@pytest.fixture
def factory():
    return Factory()


def draw(pool):
    with pool.lease() as server:
        return server


def test_many_threads_get_each_server_once_within_the_limit_and_the_total(factory):
    with Pool(factory, 3, total=200, limit=4) as pool, ThreadPoolExecutor(12) as threads:
        servers = list(threads.map(draw, [pool] * 200))
    assert len(set(servers)) == len(factory.started) == 200
    assert factory.peak <= 4
    assert not factory.alive


def test_it_refills_behind_a_lease_and_serves_beyond_its_total(factory):
    with Pool(factory, 2, total=3) as pool, pool.lease() as first:
        pool.wait_until_full()
        assert len(pool.ready) == 2
        assert len({first, draw(pool), draw(pool), draw(pool)}) == len(factory.started) == 4


def test_teardown_is_off_the_callers_path_but_holds_back_starts_and_close(factory):
    factory.may_stop.clear()
    pool = Pool(factory, 1, limit=2)
    draw(pool), draw(pool)
    with pytest.raises(NotReady, match="2 stopping"):
        pool.acquire(timeout=0.1)
    closing = threading.Thread(target=pool.close)
    closing.start()
    closing.join(0.1)
    waited = closing.is_alive()
    factory.may_stop.set()
    closing.join()
    assert waited
    assert not factory.alive


@pytest.mark.parametrize(("fault", "most"), [(SandboxError("broken"), 5), (InputError("broken"), 3)])
def test_a_failing_factory_raises_in_the_caller_and_is_tried_again_by_the_next(factory, fault, most):
    factory.faults = itertools.repeat(fault)
    with Pool(factory, 2) as pool:
        with pytest.raises(type(fault), match="broken"):
            pool.acquire()
        with pytest.raises(type(fault)):
            pool.wait_until_full()
        assert len(factory.started) <= most
        factory.faults = iter(())
        assert draw(pool)


def test_one_failed_start_is_made_good(factory):
    factory.faults = iter([SandboxError("once")])
    with Pool(factory, 1) as pool:
        assert draw(pool) is factory.started[1]


def test_servers_that_always_die_at_once_raise(factory):
    factory.born_dead = True
    with Pool(factory, 2) as pool, pytest.raises(SandboxDied):
        pool.acquire()
    assert len(factory.started) < 12


def test_a_factory_that_never_repeats_itself_still_serves(factory):
    factory.version = itertools.count().__next__
    with Pool(factory, 2) as pool:
        pool.wait_until_full()
        old = pool.ready
        assert draw(pool) not in old


def test_a_lease_belongs_to_no_thread(factory):
    with Pool(factory, 1, limit=1) as pool:
        first = pool.acquire()
        threading.Timer(0.1, pool.release, [first]).start()
        assert pool.acquire(timeout=30) is not first


def test_the_wait_for_a_lease_can_be_cancelled(factory):
    threading.Timer(0.1, (cancel := threading.Event()).set).start()
    with Pool(factory, 1, limit=1) as pool:
        with pool.lease(), pytest.raises(Cancelled), cancel_on(cancel):
            pool.acquire()
        assert draw(pool) is factory.started[1]


def test_close_stops_leased_servers_and_reports_a_failed_teardown(factory):
    pool = Pool(factory, 0)
    kept, stuck = pool.acquire(), pool.acquire()
    stuck.stop = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        pool.close()
    assert kept not in factory.alive
    with pytest.raises(SandboxError, match="closed"):
        pool.acquire()


def test_of_the_ready_servers_the_one_with_the_least_lag_goes_first(factory):
    with Pool(factory, 3, total=3) as pool:
        pool.wait_until_full()
        first, second, third = pool.ready
        first.lag, second.lag, third.lag = (lambda: 0.9), (lambda: 0.2), (lambda: 0.9)
        assert [draw(pool), draw(pool), draw(pool)] == [second, first, third]
