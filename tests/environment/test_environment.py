import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest

from orchestrator import Cancelled, Environment, EnvironmentSpec, NetworkPolicy, Service, cancel_on
from orchestrator.engine.connection import connect
from orchestrator.environment.spec import HealthCheck
from orchestrator.errors import InputError, LimitExceeded, LimitReached, NotReady, SandboxError
from orchestrator.network.egress import own_addresses
from orchestrator.options import SandboxOptions
from orchestrator.sandbox.commands import CUT
from orchestrator.waiting import poll
from tests.network.mocks import Listener
from tests.support.engine import leftovers, running

SERVE = ["python3", "-m", "http.server", "80"]


@pytest.fixture(scope="module")
def box(base):
    service = Service(base, env={"GREETING": "hello"}, workdir="/app", user="nobody")
    with Environment(EnvironmentSpec({"main": service}), SandboxOptions(quiet=True)) as environment:
        yield environment


def sleepers(box):
    return box.exec("ps -eo args= | grep '^sleep' | sort").stdout.split("\n")[:-1]


def curl(box, url, **more):
    return box.exec(["curl", "-sS", "--noproxy", "*", "--max-time", "20", url], **more)


@pytest.mark.quick
def test_a_command_gets_its_input_user_variables_and_folder(box):
    done = box.exec("cat; id -un; pwd; echo $GREETING $MORE >/dev/stderr; exit 3", input="in\n", env={"MORE": "you"})
    assert (done.exit_code, done.stdout, done.stderr) == (3, "in\nnobody\n/app\n", "hello you\n")
    assert box.exec("id -u; pwd; echo $HOME", user="root", cwd="/etc").stdout == "0\n/etc\n/root\n"


@pytest.mark.parametrize(
    ("command", "more", "code", "words"),
    [
        (["absent"], {}, 127, "absent: No such file"),
        ("true", {"cwd": "/absent"}, 126, "/absent: No such file"),
        ("true", {"user": "absent"}, 126, "the image has no user absent"),
        ("kill -TERM $$", {}, 143, ""),
    ],
)
def test_a_command_that_cannot_run_is_a_result(box, command, more, code, words):
    done = box.exec(command, **more)
    assert done.exit_code == code and words in done.stderr


def test_output_is_streamed_and_bounded_and_unread_input_does_not_block(box):
    pieces = []
    done = box.exec(
        "yes | head -c 5000000; echo end",
        input=bytes(8 << 20),
        max_output=1000,
        on_output=lambda piece, _: pieces.append(piece),
    )
    assert sum(map(len, pieces)) == 5_000_004
    assert done.stdout.startswith(CUT) and done.stdout.endswith("y\nend\n") and len(done.stdout) == 1000


def test_a_time_out_or_a_cancellation_kills_the_whole_tree_and_no_other(box):
    assert box.exec("sleep 900 & echo left").stdout == "left\n"
    done = box.exec("(setsid sleep 901 &); trap '' TERM; echo began; sleep 902", timeout=2)
    assert (done.exit_code, done.timed_out, done.stdout) == (124, True, "began\n")
    with cancel_on(stop := threading.Event()), pytest.raises(Cancelled):
        box.exec("(setsid sleep 903 &); echo began; sleep 904", on_output=lambda *_: stop.set())
    assert sleepers(box) == ["sleep 900"]


def test_a_slow_reader_neither_delays_a_time_out_nor_causes_one(box):
    def until_killed(*_):
        assert poll(lambda: "sleep 905" not in sleepers(box) or None, 30)

    assert box.exec("sleep 905 & sleep 0.2; echo began; wait", timeout=1, on_output=until_killed).timed_out
    done = box.exec(
        "echo out; echo err >&2; exit 3", timeout=2, on_output=lambda _, is_error: is_error or time.sleep(2)
    )
    assert (done.exit_code, done.timed_out, done.stdout, done.stderr) == (3, False, "out\n", "err\n")


def test_files_and_folders_go_both_ways_and_nothing_dangerous_comes_back(box, tmp_path):
    (tmp_path / "in/deep").mkdir(parents=True)
    (tmp_path / "in/deep/é run").write_bytes(content := os.urandom(3 << 20))
    (tmp_path / "in/deep/é run").chmod(0o755)
    box.upload(tmp_path / "in", "/tmp/moved")
    box.write_file("/tmp/moved/new/text", "text")
    box.exec(f"cd /tmp/moved; chmod u+s deep/*; mkfifo fifo; ln -s {tmp_path}/victim link; touch skip.log")
    box.download("/tmp/moved", out := tmp_path / "out", exclude=["*.log"])
    box.download("/tmp/moved/new/text", out / "link")
    assert sorted(path.name for path in out.iterdir()) == ["deep", "link", "new"]
    assert (out / "deep/é run").read_bytes() == content and (out / "deep/é run").stat().st_mode & 0o7777 == 0o755
    assert (out / "link").read_text() == "text" and not (tmp_path / "victim").exists()
    with pytest.raises(LimitExceeded):
        box.read_file("/dev/zero", limit=1 << 20)
    for path in "/tmp/moved/fifo", "/absent":
        with pytest.raises(SandboxError, match=f"cannot read {path}"):
            box.read_file(path)


def test_paths_are_arguments_and_one_pattern_is_not_taken_letter_by_letter(box, tmp_path):
    box.exec(["sh", "-c", 'mkdir "$0"; touch "$0/kept" "$LOG"', Path("/tmp/one")], env={"LOG": Path("/tmp/one/a.log")})
    box.download("/tmp/one", tmp_path, exclude="*.log")
    assert os.listdir(tmp_path) == ["kept"]
    with pytest.raises(SandboxError, match="which is a file"):
        box.download("/tmp/one", tmp_path / "kept")
    box.exec("mkfifo /tmp/one/fifo")
    with pytest.raises(SandboxError, match="It is a FIFO"):
        box.write_file("/tmp/one/fifo", "text")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda box: box.exec(["echo", 1]), "argument 1 of the command"),
        (lambda box: box.exec("true", env={"PORT": 80}), "the variable PORT"),
        (lambda box: box.exec("true", timeout="5"), "`timeout`"),
        (lambda box: box.exec("true", max_output=None), "`max_output`"),
        (lambda box: box.exec("cat", input=5), "`input`"),
        (lambda box: box.write_file("/tmp/none", None), "`content`"),
        (lambda box: box.set_network("public"), "must be a NetworkPolicy"),
        (lambda _: NetworkPolicy("pubic"), "no network mode"),
        (lambda _: NetworkPolicy("allowlist", "site.test"), "not one string"),
        (lambda _: NetworkPolicy("allowlist", ("https://site.test",)), "not URLs"),
        (lambda _: Service("image", command="sleep 1"), "not one string"),
        (lambda _: Service("image", depends_on=["web"]), "must be a dict"),
        (lambda _: Service("image", depends_on={"web": "healthy"}), "no condition"),
        (lambda _: Service("image", memory="1g"), "number of bytes"),
        (lambda _: Environment(None), "a name or a Dockerfile"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_named(box, call, words):
    with pytest.raises(InputError, match=words):
        call(box)


def test_root_can_neither_stop_nor_reach_process_1_nor_change_what_is_ours(box):
    box.exec("kill -STOP 1; kill -9 1; kill -INT 1; pkill -9 python; echo /absent.so >/etc/ld.so.preload", user=0)
    try:
        for attempt in (
            "renice 19 1",
            "cat /proc/1/environ",
            "echo >/proc/1/fd/1",
            "touch /.orchestrator/x",
            "mv /.orchestrator /x",
        ):
            assert box.exec(attempt, user=0).exit_code, attempt
        assert box.exec(["/.orchestrator/bin/cat", "/dev/null"]).stderr == ""
    finally:
        box.exec("rm /etc/ld.so.preload", user=0)
    bounding = int(box.exec("grep CapBnd /proc/self/status", user=0).stdout.split()[1], 16)
    assert [bounding >> bit & 1 for bit in (0, 7, 12, 19, 21, 27)] == [1, 1, 0, 0, 0, 0]
    container = box.service().container.container
    assert [each for each in connect().api.inspect_container(container.name)["Mounts"] if each["RW"]] == []


def test_it_ends_with_its_controller_whatever_root_does(base, options):
    code = f"""if True:
        from orchestrator import Environment
        box = Environment({base!r}).start()
        box.exec("(while :; do kill -STOP -1 1; done >/dev/null 2>&1 &)", timeout=1)
        print("ready", flush=True)
        input()"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as controller:
        assert controller.stdout.readline() == b"ready\n" and running(options)
        controller.send_signal(signal.SIGKILL)
    assert poll(lambda: not running(options) or None, 20)


def test_the_disk_limit_ends_it(base, options):
    with Environment(base, options.replace(disk="20m")) as box, pytest.raises(LimitReached, match="disk limit"):
        box.exec("head -c 60000000 /dev/zero >/usr/big; sleep 60")


def test_the_network_follows_its_policy_for_programs_that_know_no_proxy(base, options):
    with Listener() as site:
        here = f"127.0.0.1:{site.port}"
        options = options.replace(connect_to={"site.test": here, "other.test": here})
        with Environment(EnvironmentSpec({"main": Service(base)}, NetworkPolicy("public")), options) as box:
            assert [curl(box, f"http://{name}.test/").stdout for name in ("site", "other")] == ["ok", "ok"]
            box.set_network(NetworkPolicy("allowlist", ("site.test",)))
            assert [curl(box, f"http://{name}.test/").exit_code for name in ("site", "other")] == [0, 6]
            box.set_network(NetworkPolicy("no-network"))
            assert [curl(box, url).exit_code for url in ("http://site.test/", "http://198.18.0.1/")] == [6, 7]
            assert len(site.seen) == 3
            assert [row["host"] for row in box.audit() if row["refused"]][-1] == "site.test"


def test_a_private_host_is_closed_unless_it_is_named_as_a_mirror(base, options):
    host = next(each for each in own_addresses() if "." in each and not each.startswith("127."))
    with Listener(host) as site:
        spec, url = EnvironmentSpec({"main": Service(base)}, NetworkPolicy("public")), f"http://{host}:{site.port}/"
        with Environment(spec, options) as box:
            assert curl(box, url).exit_code == 7 and site.seen == []
        with Environment(spec, options.replace(mirror=f"{host}:{site.port}")) as box:
            assert curl(box, url).stdout == "ok"


def test_services_reach_each_other_by_name_and_share_volumes(base, options):
    healthy = HealthCheck(["curl", "-s", "http://localhost/"], interval=5, retries=12)
    shared = {"/shared": "files"}
    web = Service(base, command=SERVE, workdir="/shared", volumes=shared, health_check=healthy, aliases=["www"])
    services = {
        "seed": Service(base, command=["sh", "-c", "echo seeded >/shared/page"], volumes=shared),
        "web": replace(web, depends_on={"seed": "service_completed_successfully"}),
        "main": Service(base, depends_on={"web": "service_healthy"}),
    }
    with Environment(EnvironmentSpec(services), options) as box:
        assert curl(box, "http://www/page").stdout == "seeded\n"
        assert [curl(box, url).exit_code for url in ("http://web:81/", "http://localhost/")] == [7, 7]
        assert box.exec("hostname", service="web").stdout == "web\n"
        assert poll(lambda: "GET /page" in box.logs("web") or None, 10)
    assert leftovers(options) == []


def test_a_service_that_fails_is_named_and_nothing_is_left(base, options):
    db = Service(base, command=["sh", "-c", "echo no disk; exit 4"], health_check=HealthCheck(["false"]))
    with pytest.raises(NotReady, match=r"(?s)the service db exited 4.*no disk"):
        Environment(
            EnvironmentSpec({"db": db, "main": Service(base, depends_on={"db": "service_healthy"})}), options
        ).start()
    assert leftovers(options) == []
    with pytest.raises(InputError, match="no service 'db'"):
        Environment(EnvironmentSpec({"main": Service(base, depends_on={"db": "service_started"})}), options)
