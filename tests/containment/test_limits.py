import time

import pytest

from orchestrator.engine import containers
from orchestrator.errors import LimitReached, SandboxDied
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.sandbox.commands import run_once
from orchestrator.sandbox.handle import Handle
from orchestrator.waiting import poll
from tests.support.engine import leftovers
from tests.support.small_disk import small_disk

MIB = 1 << 20


def death_of(sandbox):
    with pytest.raises(SandboxDied) as caught:
        poll(sandbox.check, 60)
    return caught.value


def in_background(sandbox, command):
    try:
        sandbox.exec(["sh", "-c", 'setsid sh -c "$0" >/dev/null 2>&1 &', command])
    except LimitReached:
        return


@pytest.fixture
def server(reference, settings_file, options):
    small = options.replace(memory=192 * MIB, cpus=0.9)
    with IsolatedServer(reference, None, settings_file, options=small) as server:
        yield server


def test_case_12_a_server_out_of_memory_is_an_error_that_names_the_limit(server):
    with pytest.raises(LimitReached, match="killed at its 192 MiB memory limit") as caught:
        server.wait_task(server.submit("FAULT server-memory:400"), 60)
    assert (caught.value.limit, caught.value.oom_killed, caught.value.hint) == ("memory", True, "--memory 512m")


def test_case_12_a_worker_out_of_memory_is_a_failed_task_and_a_later_exit_137_is_neither(server):
    assert server.handle.breaches() == {}
    assert server.wait_task(server.submit("FAULT worker-memory:400"), 60)["status"] == "failed"
    assert server.handle.breaches(wait=5) == {"memory": "a process was killed at the 192 MiB memory limit"}
    assert server.handle.breaches(since=time.time()) == {}

    # Long enough for the launcher to take the two for unrelated.
    time.sleep(1)
    with pytest.raises(SandboxDied, match=r"\(exit 137\)") as caught:
        server.wait_task(server.submit("FAULT die:137"), 60)
    assert not caught.value.oom_killed
    assert not isinstance(caught.value, LimitReached)


def test_case_12_a_deadline_is_a_timeout(server):
    assert server.wait_task(server.submit("FAULT hang"), 0.5)["status"] == "timeout"
    assert server.handle.breaches() == {}
    server.check()


def test_case_22_the_number_of_test_workers_follows_the_cpu_limit(server):
    assert server.exec("echo $OUROBOROS_PREFLIGHT_TEST_WORKERS").stdout == "1\n"
    quota = server.exec("cd /sys/fs/cgroup; cat cpu.max || cat cpu/cpu.cfs_quota_us").stdout
    assert quota.split()[0] == "90000"


def test_the_process_limit_is_named(sandbox):
    box = sandbox(pids=40)
    box.exec("for i in $(seq 60); do sleep 0.5 & done")
    assert box.handle.breaches(wait=5) == {"pids": "a process could not start at the limit of 40 processes"}


@pytest.mark.parametrize(("limit", "field"), [("memory", "Memory"), ("cpus", "CpuQuota"), ("pids", "PidsLimit")])
def test_a_limit_that_the_engine_ignores_is_refused_unless_waived(sandbox, options, monkeypatch, limit, field):
    honest = containers.config

    def ignoring(engine, plan):
        config = honest(engine, plan)
        for name in field, f"{field}Swap":
            config["HostConfig"].pop(name, None)
        return config

    monkeypatch.setattr(containers, "config", ignoring)
    with pytest.raises(SandboxDied, match=f"does not enforce the limit on {limit}") as caught:
        sandbox()
    assert f"--waive-limit {limit}" in caught.value.hint
    assert leftovers(options) == []
    assert sandbox(waive_limit=(limit,)).request("GET", "/").status == 200


@pytest.mark.parametrize(
    "command",
    [
        "head -c 30M /dev/zero >/data/big",
        "head -c 30M /dev/zero >/workspaces/big",
        "head -c 30M /dev/zero >/tmp/big",
        "exec 3>/data/big; rm /data/big; head -c 30M /dev/zero >&3; sleep 60",
        "mkdir /data/d; cd /data/d; exec 3>big; chmod 0 .; head -c 30M /dev/zero >&3; exec 3>&-",
        "cd /data; seq 7000 | xargs touch",
    ],
    ids=["data root", "workspaces", "own layer", "deleted but open", "behind mode 000", "empty files"],
)
def test_the_disk_limit_stops_a_sandbox(sandbox, command):
    box = sandbox(disk=20 * MIB)
    in_background(box, command)
    died = death_of(box)
    assert died.limit == "disk"
    assert "stopped at its 20 MiB disk limit" in died.cause


def test_holes_hard_links_and_earlier_data_do_not_count(sandbox, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "earlier").write_bytes(bytes(30 * MIB))
    box = sandbox(tmp_path / "data", disk=20 * MIB)
    box.exec("truncate -s 1T sparse; head -c 8M /dev/zero >one; for i in 1 2 3 4; do ln one link$i; done")
    # Enough passing writes to have the files counted.
    churn = "for i in 1 2 3 4 5; do head -c 8M /dev/zero >passing; sleep 0.2; rm passing; sleep 0.1; done; sleep 1"
    assert box.exec(churn).exit_code == 0
    box.check()


def test_the_disk_limit_holds_with_no_controller(sandbox, options):
    box = sandbox(disk=20 * MIB)
    box.detach()
    other = Handle.attach(box.name, options.state)
    in_background(other, "head -c 30M /dev/zero >/data/big")
    assert death_of(other).limit == "disk"


@pytest.mark.root
def test_a_sandbox_that_fills_the_disk_stops_while_there_is_room_and_its_neighbour_goes_on(sandbox, tmp_path):
    with small_disk(tmp_path / "disk", 200) as disk:
        hog, neighbour = sandbox(disk / "hog"), sandbox(disk / "neighbour")
        in_background(hog, "while :; do head -c 2M /dev/zero; sleep 0.02; done >/data/big")
        died = death_of(hog)
        assert (died.limit, "the host's disk is nearly full" in died.cause) == ("room", True)
        (disk / "ledger").write_bytes(bytes(MIB))
        assert neighbour.exec("echo still here >note; sleep 0.3; cat note").stdout == "still here\n"


def test_the_time_to_live_is_named(sandbox):
    box = sandbox()
    box.handle.update(limits=box.options.replace(ttl=0.2).limits)
    box.detach()
    died = death_of(box)
    assert (died.limit, "time to live" in died.cause) == ("ttl", True)


def test_a_log_over_its_limit_keeps_its_end_and_says_so(sandbox, options):
    box = sandbox(log_size=64 << 10)
    assert "dropped" not in box.logs()
    assert "launcher" not in box.logs()
    box.exec("seq -f %099g 3000 >/proc/$(pgrep -of '^python3 -m http')/fd/1")
    assert poll(lambda: box.logs(1).endswith("3000\n") or None, 10)
    box.stop()
    assert box.logs().startswith("[earlier output was dropped at the 64 KiB log limit]\n")
    assert len(box.logs()) < 64 << 10
    assert [line[-4:] for line in box.logs(2).splitlines()] == ["2999", "3000"]


@pytest.mark.parametrize(
    ("command", "limit"),
    [("head -c 30M /dev/zero >big; sleep 60", "disk"), ("python3 -c 'b\"x\" * 2**28'", "memory"), ("exit 137", "")],
)
def test_a_lone_command_has_the_same_limits(sandbox, options, tmp_path, command, limit):
    small = options.replace(disk=20 * MIB, memory=64 * MIB)
    done = run_once(sandbox().image, command, folder=tmp_path, limits=small.limits, home=small.home, timeout=50)
    assert (done.exit_code, done.limit, done.timed_out) == (137, limit, False)


def test_one_sandbox_at_all_its_limits_does_not_starve_another(sandbox):
    greedy, modest = sandbox(memory=96 * MIB, pids=64, cpus=0.2), sandbox()
    eat = "python3 -c 'b\"x\" * 2**28'; for i in $(seq 99); do while :; do :; done & done"
    in_background(greedy, eat)
    assert poll(lambda: len(greedy.handle.breaches()) == 2 or None, 60)
    assert modest.exec(["python3", "-c", "print(len(b'x' * 2**27))"]).stdout == f"{2**27}\n"
    assert modest.request("GET", "/").status == 200
    assert modest.handle.breaches() == {}


def test_setuid_bits_do_not_stay_in_a_kept_data_root(sandbox, tmp_path):
    box = sandbox(tmp_path / "data")
    box.exec("mkdir locked; cp /bin/true locked/x; cp /bin/true y; chmod 6755 locked/x y; chmod 0 locked")
    assert (tmp_path / "data" / "y").stat().st_mode & 0o6000
    box.stop()
    assert [(tmp_path / "data" / name).stat().st_mode & 0o7777 for name in ("locked/x", "y")] == [0o755] * 2


@pytest.mark.parametrize("saved", [False, True])
def test_a_long_log_is_whole_after_stop(sandbox, tmp_path, saved):
    box = sandbox(log_size="40m", log_dir=tmp_path / "logs" if saved else None)
    # More than the sockets can hold, and enough for the engine to begin a second file.
    box.exec("seq -f %0999g 25000 >/proc/$(pgrep -of '^python3 -m http')/fd/1")
    assert poll(lambda: box.logs(1).endswith("25000\n") or None, 30)
    box.stop()
    assert box.handle.containers["sandbox"].state().status == "missing"
    assert [int(line) for line in box.logs().splitlines() if len(line) == 999] == list(range(1, 25001))
    assert not saved or (tmp_path / "logs" / box.name / "server.log").read_text() == box.logs()
