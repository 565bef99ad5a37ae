"""The gateway of an environment that calls model providers. It is the same as a sandbox's."""

import secrets
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from typing import Any

from orchestrator.engine.connection import connect
from orchestrator.engine.containers import Container
from orchestrator.engine.folder import Folder
from orchestrator.environment.container import RUNTIME
from orchestrator.image.build import helper_images
from orchestrator.network.audit import Row, read_audit
from orchestrator.network.calls import CallRecord
from orchestrator.network.loopback import bridges_all, shares_sockets
from orchestrator.network.proxy import CompanyProxy
from orchestrator.network.route import Route
from orchestrator.network.topology import API_SOCKET, SOCKETS, Topology, port_socket
from orchestrator.options import SandboxOptions
from orchestrator.sandbox import diagnostics
from orchestrator.sandbox.http import Client, Reply
from orchestrator.sandbox.launch import CALLS, Helpers
from orchestrator.waiting import cancellable

_SOCKETS = f"{RUNTIME}/sockets"


class Gateway:
    """It publishes `port` of the main container's loopback to the controller, unless that is 0."""

    def __init__(self, folder: Folder, routes: Sequence[Route], port: int, options: SandboxOptions) -> None:
        network, token = options.network, secrets.token_hex(20)
        proxy, reach = CompanyProxy.chosen(network.proxy), (shares_sockets(connect()), bridges_all(connect()))
        self._topology = topology = Topology(port, routes, (), network.connect_to, False, proxy, *reach)
        self._helpers = Helpers(network, topology, folder, token, options.limits)
        self._images = helper_images(options.replace(egress="closed", allow_host=()))
        self._folder, self._limits, self._client = folder, options.limits, Client(token)
        self._started: Future[int] = Future()
        self._started.set_result(0)
        self.containers = {role: Container(connect(), folder.resource(role)) for role in topology.roles[1:]}
        self.volumes = [folder.resource(name) for name in topology.volumes]
        self.calls = CallRecord(folder.path / CALLS)
        self.authority = self._helpers.certificates.authority if self._helpers.certificates else ""
        # What the main container is given.
        self.mounts = {folder.resource("sockets"): _SOCKETS}
        self.sockets = {
            ("127.0.0.1" if each.on_loopback else each.host, each.port): port_socket(each.port).replace(
                SOCKETS, _SOCKETS
            )
            for each in topology.origins
        }
        self.inward = {API_SOCKET.replace(SOCKETS, _SOCKETS): port} if port else {}
        self._held = ExitStack()

    def start(self) -> None:
        """Returns at once, so that a server can boot meanwhile. `port` waits for it, and raises its failure."""
        thread = ThreadPoolExecutor(1)
        self._started = thread.submit(self._helpers.start, self._images, self.containers, self._held, [])
        thread.shutdown(wait=False)

    def port(self) -> int:
        return cancellable(self._started.result) if not self._started.done() else self._started.result()

    def hang_up(self) -> None:
        """No call is forwarded from now on, and its containers end."""
        wait([self._started])
        with suppress(OSError):
            self.calls.forward_no_more()
        self._client.close()
        self._held.close()

    def check(self) -> None:
        self.port()
        for role, container in self.containers.items():
            if not (state := container.state()).running:
                raise diagnostics.death(self._folder.name, role, state, [], self._limits, was_ready=True)

    def request(self, method: str, path: str, json: Any, timeout: float) -> Reply:
        address = f"127.0.0.1:{self.port()}"
        return cancellable(lambda: self._client.request(address, method, path, json, timeout))

    def audit(self) -> list[Row]:
        return read_audit(self.containers["gateway"].logs(stderr=False))
