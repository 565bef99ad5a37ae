"""Starts that fail, and what a started sandbox is given."""

import hashlib
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests

from orchestrator.engine.connection import _connect, connect
from orchestrator.engine.containers import Container
from orchestrator.errors import (
    EngineError,
    NotReady,
    RuntimeAttestationRefused,
    SandboxDied,
    SandboxError,
    SandboxUnreachable,
)
from orchestrator.files.locks import LockedFolder
from orchestrator.ouroboros.boot import template
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.sandbox import start
from orchestrator.sandbox.spec import Spec
from orchestrator.server import Sandbox
from orchestrator.waiting import poll
from tests.support.engine import leftovers


@pytest.fixture
def make(reference, settings_file, options):
    def make(fault="", data_root=None, **arguments):
        env = {"OUROBOROS_REFERENCE_FAULT": fault} if fault else {}
        return IsolatedServer(reference, data_root, settings_file, **{"options": options, "env": env, **arguments})

    return make


def test_one_that_never_gets_ready_fails_with_its_log_beside_a_good_one(make, options):
    """Field case 3."""
    with ThreadPoolExecutor() as threads:
        stuck = threads.submit(make("never-ready").start, 15)
        with make() as good:
            assert not stuck.done()
            assert good.wait_task(good.submit("Say done."))["status"] == "completed"
        error = stuck.exception()
    assert isinstance(error, NotReady)
    assert "not ready in 15 s" in error.cause
    log = Path(error.details["full log"]).read_text()
    assert len(log) > 1_000_000
    assert error.details["last output"].splitlines()[-1] in log
    assert len(str(error)) < 5000
    assert leftovers(options) == []


@pytest.mark.parametrize(
    ("fault", "kind", "cause"),
    [
        ("exit:7", SandboxDied, r"exited before it was ready \(exit 7\)"),
        ("supervisor-error", NotReady, "supervisor failed"),
        ("no-workers", NotReady, "no worker"),
        ("wrong-version", RuntimeAttestationRefused, "runtime_skew"),
    ],
)
def test_a_failed_boot_says_why_without_waiting(fault, kind, cause, make, options):
    with pytest.raises(kind, match=cause) as failure:
        make(fault).start(ready_timeout=120)
    assert Path(failure.value.details["full log"]).exists()
    assert leftovers(options) == []


def test_a_version_skew_can_be_waived(make, monkeypatch):
    monkeypatch.setenv("OBO_ALLOW_EVOLVED_VOLUME", "yes")
    with make("wrong-version") as server:
        assert (server.attestation["ok"], server.attestation["overridden"]) == (False, True)


STEPS = [(Container, step, role) for step in ("create", "attach", "start") for role in ("sandbox", "gateway", "relay")]
STEPS += [
    (start.OwnedHandle, "_take_data_root", ""),
    (start.OwnedHandle, "_await_ready", ""),
    (template, "attest", ""),
]


@pytest.mark.parametrize(("owner", "step", "role"), STEPS, ids=[f"{step} {role}" for _, step, role in STEPS])
def test_whichever_step_fails_nothing_is_left(owner, step, role, make, options, monkeypatch, tmp_path):
    """Field case 4. The step takes effect and then fails, which leaves the most to clean up."""
    real = getattr(owner, step)

    def failing(subject, *arguments):
        result = real(subject, *arguments)
        if subject.name.endswith(role):
            getattr(result, "close", lambda: None)()
            raise KeyboardInterrupt if step == "_await_ready" else EngineError("injected")
        return result

    server = make(data_root=tmp_path / "data", options=options.replace(forward_port=[5432] if role == "relay" else []))
    server.prepare()
    with monkeypatch.context() as patch, pytest.raises((EngineError, KeyboardInterrupt)):
        patch.setattr(owner, step, failing)
        server.start()
    assert leftovers(options) == []
    assert LockedFolder.take(tmp_path / "data")


def test_proxies_are_neither_used_nor_passed_and_the_environment_is_the_plan(make, tmp_path, monkeypatch):
    """Field case 10."""
    make().prepare()
    dead = "http://127.0.0.1:9"
    (tmp_path / "config.json").write_text(json.dumps({"proxies": {"default": {"httpProxy": dead, "httpsProxy": dead}}}))
    host = {"HTTP_PROXY": dead, "DOCKER_HOST": connect().endpoint, "DOCKER_CONFIG": str(tmp_path), "TZ": "UTC"}
    for name, value in {**host, "AWS_ACCESS_KEY_ID": "id", "DATABASE_URL": "db", "OUROBOROS_X_TOKEN": "t"}.items():
        monkeypatch.setenv(name, value)
    with make(env={"MINE": "yes"}) as server:
        assert server.wait_task(server.submit("Say done."))["status"] == "completed"
        environ = server.exec("cat /proc/$(pgrep -of 'python server.py')/environ").stdout
        seen = dict(entry.split("=", 1) for entry in environ.split("\0") if entry)
        inspected = json.dumps(
            [connect().api.inspect_container(each.name) for each in server.handle.containers.values()]
        )
    assert dead not in environ + inspected
    assert (seen["MINE"], seen["TZ"]) == ("yes", "UTC")
    names = server.attestation["env"]
    fixed = "PATH|USER|LOGNAME|LANG|HOME|PWD|PIP_DISABLE_PIP.*|GIT_OPTIONAL_LOCKS|SANDBOX_PRELOAD"
    ours = re.compile(rf"{fixed}|OUROBOROS_(?!X_).*|(?i:(https?|no)_proxy)")
    assert {name for name in seen if not ours.fullmatch(name)} == set(names["passed"])
    assert {"HTTP_PROXY", "AWS_ACCESS_KEY_ID", "DATABASE_URL", "OUROBOROS_X_TOKEN"} <= set(names["dropped"])
    _connect.cache_clear()


def test_it_is_sealed(make):
    with make() as server:
        status = server.exec("grep -E 'CapBnd|NoNewPrivs' /proc/self/status; ls /sys/class/net").stdout.split()
        assert status == ["CapBnd:", "0000000000000000", "NoNewPrivs:", "1", "lo"]
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.2", server.port))


def test_base_url_needs_its_token_and_the_attestation_has_none(make):
    server = make()
    assert (server.base_url, server.port, server.attestation) == ("", 0, {})
    with server:
        assert requests.get(server.base_url + "/api/health").json()["status"] == "ok"
        assert requests.get(server.attestation["base_url"] + "/api/health").status_code == 401
        assert server.base_url.rpartition("/")[2] not in json.dumps(server.attestation)
    server.stop()
    assert "Supervisor ready" in server.logs()
    with pytest.raises(SandboxError, match="stopped"):
        server.exec("true")


def test_the_settings_are_pinned_and_read_only(make, settings_file):
    digest = hashlib.sha256(settings_file.read_bytes()).hexdigest()
    with make(settings_authoritative_env=True, expected_settings_sha256=digest) as server:
        done = server.exec(
            "p=$OUROBOROS_SETTINGS_PATH; echo >>$p; rm -f $p; sha256sum <$p; echo $OUROBOROS_SETTINGS_SHA256"
        )
        pinned = server.attestation["settings_sha256"]
        assert done.stdout.split() == [pinned, "-", pinned]
        assert server.attestation["source_settings_sha256"] == digest != pinned


def test_the_container_checks_the_pin_again(make, monkeypatch):
    real = Container.start

    def tampering(container):
        for path in server.handle.folder.path.rglob("settings.json"):
            path.write_text("{}")
        real(container)

    server = make()
    server.prepare()
    monkeypatch.setattr(Container, "start", tampering)
    with pytest.raises(SandboxDied, match="pinned digest"):
        server.start()


def test_a_death_in_mid_task_is_an_error_and_a_restart_is_none(make):
    """Field case 13."""
    with make() as server:
        task = server.submit("Say done.")
        assert server.wait_task(task)["status"] == "completed"
        server.request("POST", "/api/command", {"cmd": "/restart"})

        def restarted():
            assert server.wait_task(task)["status"] == "completed"
            return server.logs().count("Supervisor ready") == 2 or None

        assert poll(restarted, 60)
        with pytest.raises(SandboxDied, match="exit 9") as death:
            server.wait_task(server.submit("FAULT die:9"), timeout=120)
        assert (death.value.exit_code, death.value.oom_killed) == (9, False)
        assert server.cancel_task(task)["status"] == 0


def test_a_submit_whose_answer_is_lost_makes_one_task(make, monkeypatch, model):
    with make() as server:
        real, posts = server.handle.request, []

        def losing(method, *arguments, **more):
            reply = real(method, *arguments, **more)
            if method == "POST":
                posts.append(reply.status)
                if len(posts) == 1:
                    raise SandboxUnreachable("lost")
            return reply

        monkeypatch.setattr(server.handle, "request", losing)
        assert server.wait_task(server.submit("Say done."))["status"] == "completed"
    assert posts == [200, 409]
    assert [call.kind for call in model.calls].count("task") == 1


def test_orphans_leave_no_zombies(make, options):
    """Field case 14."""
    with make(options=options.replace(pids=100)) as server:
        done = server.exec("set -e; for i in $(seq 500); do (true &); done; sleep 0.3; ps -eo stat=")
    assert done.exit_code == 0, done.stderr
    assert "Z" not in done.stdout


def test_a_boot_that_is_stuck_at_its_memory_limit_says_so(options):
    churn = "dd if=/dev/zero of=/data/file bs=1M count=100 oflag=direct; while cat /data/file; do :; done >/dev/null"
    small = options.replace(memory=48 << 20)
    with pytest.raises(NotReady, match="at its 48 MiB limit"):
        Sandbox(Spec(["sh", "-c", churn], 8000), small).start(ready_timeout=8)
