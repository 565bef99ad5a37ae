"""Field case 2: the engine acts, but its reply is lost or late."""

import re
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from orchestrator.engine.connection import connect
from orchestrator.engine.containers import Container
from orchestrator.errors import SandboxDied
from orchestrator.image.build import build_image
from orchestrator.sandbox.cleanup import collect_garbage
from orchestrator.sandbox.commands import run_once
from tests.support.engine import leftovers, running
from tests.support.lossy_proxy import LossyProxy


@pytest.fixture
def proxy(monkeypatch):
    """Its `fates` are by pattern, each for the first request that matches. Ask for this before `options`."""
    waiting = {}

    def fate(request):
        return next((waiting.pop(pattern, None) for pattern in list(waiting) if re.search(pattern, request)), None)

    engine = connect().endpoint.removeprefix("unix://")
    with tempfile.TemporaryDirectory() as folder, LossyProxy(Path(folder, "engine.sock"), engine, fate) as proxy:
        monkeypatch.setenv("DOCKER_HOST", f"unix://{folder}/engine.sock")
        proxy.fates = waiting
        yield proxy


@pytest.mark.parametrize(
    "call",
    [
        "create.*-sandbox",
        "create.*-gateway",
        "-sandbox/attach",
        "-sandbox/start",
        "-gateway/json",
        "DELETE .*-sandbox",
        "DELETE .*/volumes/",
    ],
)
def test_case_2_one_container_is_made_and_none_is_left(proxy, sandbox, options, call):
    proxy.fates[call] = "lost"
    box = sandbox()
    assert running(options) == [f"orchestrator-{box.name}-{role}" for role in ("gateway", "sandbox")]
    assert box.request("GET", "/").status == 200
    box.stop()
    assert not proxy.fates
    assert leftovers(options) == []


@pytest.mark.parametrize("stop_first", [False, True])
def test_case_2_a_create_that_arrives_after_its_retry_makes_nothing_that_stays(proxy, sandbox, options, stop_first):
    proxy.fates["create.*-sandbox"] = "late"
    box = sandbox()
    if not stop_first:
        assert proxy.deliver() == 409
        assert box.request("GET", "/").status == 200
    box.stop()
    if stop_first:
        proxy.deliver()
        collect_garbage(options.state)
    assert leftovers(options) == []


def test_a_lone_command_is_not_blamed_for_its_engine(options, tmp_path, monkeypatch):
    image, api = build_image(None, options).id, connect().api
    wait = api.wait

    def lose_the_answer(*_, **__):
        monkeypatch.setattr(api, "wait", wait)
        raise ConnectionResetError

    def kill_first(name, **more):
        api.kill(name)
        return wait(name, **more)

    monkeypatch.setattr(api, "wait", lose_the_answer)
    done = run_once(
        image,
        "sleep 1; printf own >&2; exit 255",
        folder=tmp_path,
        limits=options.limits,
        home=options.home,
        timeout=60,
    )
    assert (done.exit_code, done.timed_out, done.stderr) == (255, False, "own")
    monkeypatch.setattr(api, "wait", kill_first)
    with pytest.raises(SandboxDied, match="from outside"):
        run_once(image, "sleep 60", folder=tmp_path, limits=options.limits, home=options.home, timeout=60)


def test_an_exit_status_that_a_restarted_engine_makes_up_is_not_the_commands(options, tmp_path, monkeypatch):
    def run(command):
        return run_once(image, command, folder=tmp_path, limits=options.limits, home=options.home, timeout=60)

    image, state = build_image(None, options).id, Container.state
    monkeypatch.setattr(Container, "state", lambda self: replace(state(self), exit_code=255))
    assert run("exit 255").exit_code == 255
    with pytest.raises(SandboxDied, match="ended from outside"):
        run("true")
