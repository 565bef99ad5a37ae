"""The files of compose/, run as docs/farms.md says. Building their image installs the package from the index."""

import ipaddress
import json
import os
import secrets
import shutil
import subprocess
from pathlib import Path

import pytest

from orchestrator.demo import script, write
from orchestrator.engine.connection import connect
from orchestrator.image.base import local_base
from tests.farm.tap import Tap

TOP = Path(__file__).parents[2]
RUN = "run", "--rm", "-T", "controller", "run", "tasks.jsonl", "--repo", "ouroboros", "--settings", "settings.json"
KEY = "OPENAI_COMPATIBLE_API_KEY"
pytestmark = pytest.mark.timeout(900)


def compose(top, name, *arguments, **variables):
    plugin = subprocess.run(["docker", "compose", "version"], capture_output=True).returncode == 0
    program = ["docker", "compose"] if plugin else ["docker-compose"]
    command = [*program, "-p", variables["IMAGE"], "-f", top / f"compose/{name}.yaml", *arguments]
    subprocess.run(command, env=os.environ | variables, check=True)


@pytest.fixture(scope="module")
def image(tmp_path_factory, uses_engine):
    """Built in a copy, which can take the host's certificate authorities."""
    top, name = tmp_path_factory.mktemp("top"), f"compose-test-{secrets.token_hex(4)}"
    subprocess.run(
        ["cp", "-r", "pyproject.toml", "README.md", "orchestrator", "images", "compose", top], cwd=TOP, check=True
    )
    if authorities := os.environ.get("PIP_CERT"):
        shutil.copyfile(authorities, top / "compose/build-ca.pem")
    # With no cache, since another test process may be removing the same layers.
    compose(top, "batch", "build", "--force-rm", "--no-cache", IMAGE=name, BASE=local_base(), WORK=str(top))
    yield name
    connect().api.remove_image(name)


@pytest.fixture
def work(bench, model, tmp_path_handed_back):
    """The model answers on the engine's bridge, since a container's loopback is its own."""
    bridge = connect().api.inspect_network("bridge")["IPAM"]["Config"][0]
    address = bridge.get("Gateway") or str(ipaddress.ip_network(bridge["Subnet"])[1])
    shutil.copytree(bench.clone, bench.root / "ouroboros")
    bench.tasks(*({"id": name, "description": script(write("a", "a")), "check": "test -f a"} for name in "ab"))
    with Tap((address, model.port), ("127.0.0.1", model.port)):
        bench.settings.write_text(json.dumps(model.settings()).replace("127.0.0.1", address))
        yield str(bench.root)


def test_the_image_has_no_trace_of_the_authorities(image):
    command = [
        "docker",
        "run",
        "--rm",
        "--network=none",
        "--entrypoint=find",
        image,
        "/",
        "-xdev",
        "-name",
        "build-ca*",
    ]
    assert subprocess.run(command, check=True, capture_output=True).stdout == b""


def test_batch(bench, image, work):
    try:
        compose(TOP, "batch", *RUN, "--out", "run", IMAGE=image, WORK=work)
    finally:
        compose(TOP, "batch", "down", "--volumes", IMAGE=image, WORK=work)
    assert sorted(bench.outcomes) == [("a", "passed"), ("b", "passed")]


def test_farm(bench, image, work, model, tmp_path_factory):
    settings, keys = json.loads(bench.settings.read_text()), tmp_path_factory.mktemp("keys") / "keys.json"
    keys.write_text(json.dumps({KEY: settings.pop(KEY)}))
    bench.settings.write_text(json.dumps(settings))
    variables = {"IMAGE": image, "WORK": work, "KEYS": str(keys)}
    try:
        compose(TOP, "farm", "up", "--detach", **variables)
        compose(TOP, "farm", *RUN, "--out", "run", **variables)
    finally:
        compose(TOP, "farm", "down", "--volumes", **variables)
    assert sorted(bench.outcomes) == [("a", "passed"), ("b", "passed")]
    assert {call.headers["authorization"] for call in model.calls} == {f"Bearer {model.key}"}
