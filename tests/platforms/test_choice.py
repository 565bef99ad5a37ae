"""Which engine is used, and what is concluded about it."""

import subprocess

import pytest

from orchestrator.engine.connection import Engine, connect
from orchestrator.engine.host import Host, Reach
from orchestrator.engine.spec import Bind, ContainerSpec, config
from orchestrator.errors import EngineError
from orchestrator.options import Limits
from orchestrator.sandbox.spec import Spec
from orchestrator.server import Sandbox

SERVE = Spec(["python3", "-m", "http.server", "8000"], 8000)
INFO = {"ServerVersion": "1", "Architecture": "x86_64", "NCPU": 2, "MemTotal": 1 << 30, "Name": "pc"}
INFO |= {"KernelVersion": "6.1", "OperatingSystem": "Debian"}
DESKTOP = {"OperatingSystem": "Docker Desktop", "Name": "docker-desktop", "KernelVersion": "6.10-linuxkit"}


@pytest.fixture
def use_context(tmp_path, monkeypatch):
    def use(endpoint):
        monkeypatch.delenv("DOCKER_HOST", raising=False)
        monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "docker"))
        for command in ["create", "mine", "--docker", f"host={endpoint}"], ["use", "mine"]:
            subprocess.run(["docker", "context", *command], check=True, capture_output=True)

    return use


def test_an_engine_named_only_by_a_context_runs_a_sandbox(options, use_context, tmp_path):
    """Field case 7."""
    (tmp_path / "s").symlink_to(connect().endpoint.removeprefix("unix://"))
    use_context(f"unix://{tmp_path}/s")
    with Sandbox(SERVE, options) as sandbox:
        assert sandbox.request("GET", "/").status == 200
        assert sandbox.handle.engine.endpoint == f"unix://{tmp_path}/s"


def test_a_context_whose_engine_is_down_is_named_with_one_that_is_there(use_context, tmp_path, monkeypatch):
    """Field case 7."""
    use_context(f"unix://{tmp_path}/down")
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    (tmp_path / "docker.sock").touch()
    with pytest.raises(EngineError, match=f"answers at unix://{tmp_path}/down") as raised:
        connect()
    assert f"DOCKER_HOST=unix://{tmp_path}/docker.sock" in raised.value.hint


def test_a_misspelt_context_is_not_replaced_by_the_default_engine(monkeypatch):
    monkeypatch.delenv("DOCKER_HOST", raising=False)
    monkeypatch.setenv("DOCKER_CONTEXT", "colmia")
    with pytest.raises(EngineError, match="context colmia does not exist"):
        connect()


@pytest.mark.parametrize(
    ("system", "info", "reach", "as_root"),
    [
        ("Linux", {}, Reach.NATIVE, False),
        ("Linux", {"SecurityOptions": ["name=seccomp,profile=default", "name=rootless"]}, Reach.APART, True),
        ("Linux", {"BuildahVersion": "1", "Rootless": True}, Reach.NATIVE, True),
        ("Linux", {"Name": "dind"}, Reach.APART, False),
        ("Linux", {"Name": "far", "KernelVersion": "5.4"}, Reach.REMOTE, False),
        ("Linux", {"Name": "colima", "KernelVersion": "6.8"}, Reach.VM, False),
        ("Linux", DESKTOP, Reach.VM, True),
        ("Linux", DESKTOP | {"KernelVersion": "5.15-microsoft-standard-WSL2"}, Reach.VM, False),
        ("Darwin", DESKTOP, Reach.VM, False),
        ("Darwin", {"Name": "orbstack"}, Reach.VM, False),
    ],
)
def test_where_the_containers_are(system, info, reach, as_root):
    host = Host.of(INFO | info)
    assert (host.reach(system, "pc", "6.1", in_container=False), host.maps_caller_to_root(system)) == (reach, as_root)


def engine_that_says(**info):
    engine = Engine()
    engine.host, engine.own_container = Host.of(engine.api.info() | info), None
    return engine


@pytest.mark.parametrize(
    ("info", "why"),
    [
        ({"KernelVersion": "2.6", "Name": "far"}, "another machine, far"),
        ({"SecurityOptions": ["name=userns"]}, "remaps"),
    ],
)
@pytest.mark.engine
def test_an_engine_that_cannot_use_our_folders_is_refused(info, why):
    with pytest.raises(EngineError, match=why):
        engine_that_says(**info).require_usable()


@pytest.mark.parametrize(
    ("info", "runtime", "network", "skipped"),
    [
        ({"DefaultRuntime": "runc"}, None, "none", True),
        ({"DefaultRuntime": "runc"}, None, "bridge", False),
        ({"DefaultRuntime": "runc"}, "runsc", "none", False),
        ({"DefaultRuntime": "runsc"}, None, "none", False),
        ({"DefaultRuntime": "runc", "BuildahVersion": "1"}, None, "none", False),
    ],
)
@pytest.mark.engine
def test_the_network_setup_is_skipped_only_where_runc_makes_the_loopback(info, runtime, network, skipped, tmp_path):
    plan = ContainerSpec("i", ["serve"], {}, Limits(runtime=runtime), network, hosts=tmp_path / "hosts")
    asked = config(engine_that_says(**info), plan)
    assert (asked["NetworkDisabled"], asked["HostConfig"]["NetworkMode"]) == (skipped, network)


@pytest.mark.engine
def test_under_selinux_a_family_shares_one_level_and_its_folders_get_that_label(tmp_path):
    engine = engine_that_says(SecurityOptions=["name=selinux"])

    def asked(family, command):
        plan = ContainerSpec("i", [command], {}, Limits(), binds=[Bind(tmp_path, "/d", True)], family=family)
        return config(engine, plan)["HostConfig"]

    server, gateway, other = asked("a", "serve"), asked("a", "caddy"), asked("b", "serve")
    assert server["SecurityOpt"] == gateway["SecurityOpt"] != other["SecurityOpt"]
    assert server["SecurityOpt"][1].startswith("label=level:s0:c")
    assert (server["Binds"], server["Mounts"]) == ([f"{tmp_path}:/d:rw,Z"], [])
