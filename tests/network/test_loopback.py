"""The ways between the host's loopback and a gateway."""

import os
import signal
import subprocess
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_network

import pytest

from orchestrator.engine.connection import connect
from orchestrator.errors import SandboxDied
from orchestrator.network.loopback import bridges_all
from orchestrator.network.proxy import CompanyProxy
from orchestrator.network.route import Route
from orchestrator.network.topology import Topology
from orchestrator.sandbox import start
from orchestrator.waiting import poll
from tests.network.mocks import curl, sandbox

ONE = "https://api.one.test"
ROUTES = [Route(ONE, ONE, ("GET /v1/models",))]


def gateway_of(box):
    return connect().api.inspect_container(box.handle.containers["gateway"].name)


def bridges_of(box):
    name = next((box.handle.folder.path / "bridge").glob("*-api.sock")).name
    return lambda: subprocess.run(["pgrep", "-f", name], capture_output=True, text=True).stdout.split()


def test_a_local_model_needs_no_relay_and_no_network_and_the_bridge_ends_with_the_sandbox(options, provider):
    with sandbox(options, ROUTES, **provider.options) as box:
        assert curl(box, f"{ONE}/v1/models")[0] == 200
        assert list(box.handle.containers) == ["sandbox", "gateway"]
        assert gateway_of(box)["HostConfig"]["NetworkMode"] == "none"
        assert len((bridges := bridges_of(box))()) == 1
    assert poll(lambda: not bridges() or None, 30)


def test_a_sandbox_ends_with_its_bridge(options, provider):
    with sandbox(options, ROUTES, **provider.options) as box:
        (bridge,) = bridges_of(box)()
        os.kill(int(bridge), signal.SIGKILL)
        with pytest.raises(SandboxDied, match="carries calls"):
            poll(box.handle.check, 30)


def test_without_shared_sockets_there_is_a_relay_and_a_port_on_the_loopback_alone(options, provider, monkeypatch):
    monkeypatch.setattr(start, "shares_sockets", lambda _: False)
    with sandbox(options, ROUTES, **provider.options) as box:
        assert curl(box, f"{ONE}/v1/models")[0] == 200
        assert list(box.handle.containers) == ["sandbox", "gateway", "relay"]
        ports = gateway_of(box)["NetworkSettings"]["Ports"]
        assert list(ports.values()) == [[{"HostIp": "127.0.0.1", "HostPort": str(box.handle.record.port)}]]


def test_one_hosted_provider_gives_the_gateway_a_network():
    local = Route("http://127.0.0.1:9000", "http://127.0.0.1:9000", ())
    assert not Topology(8000, [local]).gateway_needs_network
    assert Topology(8000, [local, *ROUTES]).gateway_needs_network
    bridged = Topology(8000, [local, *ROUTES], shares_sockets=True, bridges_all=True)
    assert not bridged.gateway_needs_network and len(bridged.bridged) == 2
    assert replace(bridged, proxy=CompanyProxy.chosen("http://proxy.test:3128")).gateway_needs_network


@pytest.mark.parametrize("attached", [False, True])
def test_a_provider_off_the_loopback_is_reached_and_a_failure_to_connect_is_named(options, attached):
    # The host's own address on the engine's default network.
    address = str(ip_network(connect().api.inspect_network("bridge")["IPAM"]["Config"][0]["Subnet"])[1])
    with ThreadingHTTPServer((address, 0), BaseHTTPRequestHandler) as far:
        threading.Thread(target=far.serve_forever, daemon=True).start()
        url = f"http://{address}:{far.server_port}"
        routes = [Route("http://far.test", url, ("GET /",))]
        with sandbox(options, routes, spec={"attached": attached}) as box:
            assert (gateway_of(box)["HostConfig"]["NetworkMode"] == "none") == (attached and bridges_all(connect()))
            assert curl(box, "http://far.test/")[0] == 501
            far.shutdown()
            far.server_close()
            status, text = curl(box, "http://far.test/")
            assert status == 502 and "Connection refused" in text
