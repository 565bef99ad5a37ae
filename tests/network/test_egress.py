"""Egress, tried on a made-up internet: one container with no network, which holds every address itself."""

import json
from dataclasses import replace

import pytest

from orchestrator import Environment
from orchestrator.engine.connection import Engine, connect
from orchestrator.errors import InputError
from orchestrator.image.build import build_image
from orchestrator.network import egress
from orchestrator.network.audit import refused_hosts
from orchestrator.network.route import Route
from orchestrator.network.topology import Topology
from orchestrator.options.hosts import PRESETS
from orchestrator.ouroboros.options import Options
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.sandbox.launch import Containers
from orchestrator.waiting import poll
from tests.network.mocks import CompanyProxy, Listener, curl, files_with, sandbox

PUBLIC, HOST = "203.0.113.10", "203.0.113.20"
CLOSED = ["127.0.0.1", "10.7.7.7", "172.17.7.7", "192.168.7.7", "169.254.7.7", "100.64.7.7", HOST, "::1", "fd07::7"]
NAMES = {f"n{index}.inner.test": address for index, address in enumerate(CLOSED)}
NAMES |= dict.fromkeys(["one.test", "other.test", "a.wild.test", "wild.test", "api.one.test"], PUBLIC)
INTERNET = """
import fcntl, http.server, socket, struct, sys
for number, address in enumerate(sys.argv[1:]):
    if ":" in address:
        request = socket.inet_pton(socket.AF_INET6, address) + struct.pack("Ii", 128, 1)
        fcntl.ioctl(six := socket.socket(socket.AF_INET6), 0x8916, request)
    else:
        request = struct.pack("16sH2x4s16x", b"lo:%d" % number, socket.AF_INET, socket.inet_aton(address))
        fcntl.ioctl(four := socket.socket(), 0x8916, request)
http.server.ThreadingHTTPServer.address_family = socket.AF_INET6
server = http.server.ThreadingHTTPServer(("::", 80), http.server.SimpleHTTPRequestHandler)
print("up", flush=True)
server.serve_forever()
"""


def url(host):
    return f"http://[{host}]/" if "::" in host else f"http://{host}/"


def fetch(box, host):
    """The statuses of a plain call and of a tunnel."""
    return {curl(box, "--noproxy", "", *how, url(host))[0] for how in ([], ["--proxytunnel"])}


@pytest.fixture
def internet(options, monkeypatch):
    api = connect().api
    hosts = [f"{name}:{address}" for name, address in NAMES.items()]
    ipv6 = {"net.ipv6.conf.all.disable_ipv6": "0"}
    config = api.create_host_config(
        network_mode="none", cap_add=["NET_ADMIN"], extra_hosts=hosts, dns=["127.0.0.1"], sysctls=ipv6
    )
    command = ["python3", "-c", INTERNET, PUBLIC, *(each for each in CLOSED if each not in ("127.0.0.1", "::1"))]
    name = api.create_container(build_image(None, options).id, command, host_config=config)["Id"]
    real = Containers._egress

    def moved(launch, image):
        part = real(launch, image)
        return replace(part, container_spec=replace(part.container_spec, network=f"container:{name}"))

    monkeypatch.setattr(Containers, "_egress", moved)
    monkeypatch.setattr(egress, "own_addresses", lambda: [HOST])
    try:
        api.start(name)
        assert poll(lambda: api.logs(name) or None, 60) == b"up\n"
        yield
    finally:
        api.remove_container(name, force=True)


def test_only_allowed_names_are_reached_and_refusals_are_logged(options, internet):
    with sandbox(options, allow_host=["One.Test", "*.wild.test", "*.inner.test"]) as box:
        assert fetch(box, "one.test") == fetch(box, "a.wild.test") == {200}, box.audit()
        refused = ["other.test", "wild.test", "one.test:81", PUBLIC, "n1.inner.test"]
        assert [fetch(box, host) for host in refused] == [{403}] * len(refused)
        assert poll(lambda: refused_hosts(box.audit()) == refused or None, 10), box.audit()


def test_open_egress_keeps_the_host_and_private_addresses_closed(options, internet):
    with sandbox(options, egress="open") as box:
        assert fetch(box, "other.test") == fetch(box, PUBLIC) == {200}
        closed = [*CLOSED, *(name for name in NAMES if "inner" in name), "::ffff:10.7.7.7", "0.0.0.0"]
        script = 'for u; do for how in -s -p; do curl -sg $how --noproxy "" -o /dev/null "$u" '
        script += '-w "%{http_code}%{http_connect}\n"; done; done'
        assert box.exec(["sh", "-c", script, "sh", *map(url, closed)]).stdout.split() == ["403000", "000403"] * len(
            closed
        )
        # Each of them does answer, to one who is let through.
        direct = box.handle.containers["egress"].exec(["curl", "-sgfI", *map(url, CLOSED)], None, 60, 1 << 16)
        assert direct[1].count(b"200 OK") == len(CLOSED)


PROBED_PORTS = [22, 25, 79, 80, 81, 443, 587, 1023, 1024, 8443, 65535]
OPEN_PORTS = {80, 443, 1024, 8443, 65535}


@pytest.mark.parametrize(
    ("settings", "expected_ports"),
    [
        ({"egress": "open"}, {"one.test": OPEN_PORTS, "a.wild.test": OPEN_PORTS}),
        (
            {"egress": "open", "allow_host": ["one.test:22", "*.wild.test:25"]},
            {"one.test": {22, *OPEN_PORTS}, "a.wild.test": {25, *OPEN_PORTS}},
        ),
        ({"allow_host": ["one.test:22", "*.wild.test"]}, {"one.test": {22}, "a.wild.test": {80, 443}}),
    ],
    ids=["open", "open_with_named_ports", "allowlist"],
)
def test_sandbox_and_environment_allow_the_same_ports(options, internet, settings, expected_ports):
    def find_allowed_ports(container, host, curl_flags, is_allowed):
        script = f'for port; do curl -s -o /dev/null {curl_flags} "http://{host}:$port/"; done'
        statuses = container.exec(["sh", "-c", script, "sh", *map(str, PROBED_PORTS)]).stdout.split()
        return {port for port, status in zip(PROBED_PORTS, statuses, strict=True) if is_allowed(status)}

    with sandbox(options, proxy="none", **settings) as box:
        # Squid answers 503 for an allowed port on which nothing listens.
        flags = "--proxytunnel -w '%{http_connect} '"
        for host, ports in expected_ports.items():
            assert find_allowed_ports(box, host, flags, lambda status: status in ("200", "503")) == ports
    with Listener() as site:
        connect_to = dict.fromkeys(expected_ports, f"127.0.0.1:{site.port}")
        image = build_image(None, options).tag
        with Environment(image, options.replace(connect_to=connect_to, **settings)) as environment:
            flags = "-w '%{http_code} '"
            for host, ports in expected_ports.items():
                assert find_allowed_ports(environment, host, flags, lambda status: status == "200") == ports


def test_routes_and_egress_go_through_a_companys_proxy_and_ca(options, internet, provider):
    routes = [Route("https://api.two.test", "https://api.two.test", ("GET /m",), {"x-api-key": "canary-key"})]
    # Were the proxy skipped, this address would lead nowhere but the gateway's own container.
    settings = {"connect_to": {"api.two.test": "0.0.0.0:1"}, "ca_file": provider.options["ca_file"]}
    with CompanyProxy(provider.port) as proxy:
        address = f"http://me:canary%40%25 p@127.0.0.1:{proxy.port}"
        with sandbox(options, routes, proxy=address, allow_host=["api.one.test"], **settings) as box:
            assert curl(box, "https://api.two.test/m") == curl(box, "https://api.one.test/curl") == (200, "ok")
            box.exec("git ls-remote https://api.one.test/git")
            assert files_with(box, ["canary%40", "canary@% p", "canary-key"]) == []
    assert [call.target.split("/")[1] for call in provider.seen][:3] == ["m", "curl", "git"]
    assert {call.target for call in proxy.seen} == {"0.0.0.0:1", "api.one.test:443"}
    assert {call.headers["Proxy-Authorization"] for call in proxy.seen} == {"Basic bWU6Y2FuYXJ5QCUgcA=="}


def test_egress_starts_as_user_0_as_on_a_rootless_engine(options, internet, monkeypatch):
    monkeypatch.setattr(Engine, "user", (0, 0))
    with sandbox(options, allow_host=["one.test"]) as box:
        assert fetch(box, "one.test") == {200}


def test_a_forwarded_port_is_reached_at_the_same_address_and_no_other(options):
    with Listener() as open_, Listener() as shut, sandbox(options, forward_port=[open_.port]) as box:
        assert curl(box, f"http://127.0.0.1:{open_.port}/") == (200, "ok")
        assert curl(box, f"http://127.0.0.1:{shut.port}/")[0] == 0
    assert shut.seen == []


def test_a_task_that_did_not_complete_names_the_hosts_refused_since_it_began(reference, settings_file, options):
    with IsolatedServer(reference, None, settings_file, options=options) as server:
        curl(server, "https://earlier.test/")
        task = server.submit("FAULT hang")
        curl(server, "https://wanted.test/")
        assert server.wait_task(task, 0.5) == {"status": "timeout", "refused_hosts": ["wanted.test"]}


def test_closed_by_default_and_nothing_more_is_started():
    assert egress.policy(Options().network) == {
        "mode": "closed",
        "hosts": [],
        "forwarded_ports": [],
        "web_search": False,
    }
    assert Topology(8000).roles == ("sandbox", "gateway")


def test_the_policy_spells_out_presets_and_holds_no_secret():
    policy = egress.policy(Options(allow_host="PyPI, example.org.", proxy="http://me:canary@proxy.test:1").network)
    assert policy["hosts"] == sorted(["example.org", *PRESETS["pypi"]])
    assert "canary" not in json.dumps(policy)


@pytest.mark.parametrize("host", ["*", "*.org", "pipy", "10.0.0.1", "a.org:0", "a.org\nb", "https://me:canary@a.org/"])
def test_a_bad_host_is_refused_by_name(host):
    with pytest.raises(InputError, match="neither a host name") as error:
        Options(allow_host=[host])
    assert "canary" not in str(error.value)
