"""The controller's side of an environment's network. Its containers have no other way out, or to each other."""

import re
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from http.client import HTTPException
from ipaddress import IPv4Address, IPv4Network
from typing import Any

from orchestrator.environment.init.channel import DATA, Stream
from orchestrator.environment.init.relay import LINGER_TIMEOUT, Relay
from orchestrator.environment.outbound import open_connection, open_tunnel, resolve_host
from orchestrator.environment.policy import allows, is_mirror, select_policies
from orchestrator.environment.quota import Quota, QuotaExceeded
from orchestrator.environment.spec import NetworkPolicy, Service
from orchestrator.errors import InputError
from orchestrator.network.audit import Row, audit_row
from orchestrator.network.egress import own_addresses
from orchestrator.network.egress_rule import is_public
from orchestrator.network.proxy import CompanyProxy
from orchestrator.network.topology import Destination
from orchestrator.options import Network

_SERVICES = IPv4Network("10.213.0.0/24")
ROUTER = str(_SERVICES[1])
MAX_SERVICES = 64
# Each name outside gets one of these, by which a connection tells which name was meant.
_STAND_INS = IPv4Network("198.18.0.0/16")
# Below the size of that range, which leaves addresses for the providers' names.
_MAX_NAMES = 65_000
_MAX_CONNECTIONS = 256
_MAX_LOOKUPS = 256
_MOST_ROWS = 10_000
_BREACH_DESCRIPTIONS = {
    "connections": f"a connection was refused at the limit of {_MAX_CONNECTIONS} open connections",
    "lookups": f"a DNS query failed at the limit of {_MAX_LOOKUPS} concurrent lookups",
    "names": f"a DNS query failed at the limit of {_MAX_NAMES:,} host names",
}
_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.){0,30}[a-z_][a-z0-9_-]{0,62}")


class Router:
    """`routes` has the gateway's socket for each host and port that it answers for. `policy` may change at any time."""

    def __init__(self, services: Mapping[str, Service], network: Network, asked: NetworkPolicy | None) -> None:
        self._network, self._proxy = network, CompanyProxy.chosen(network.proxy)
        self.addresses = {name: str(_SERVICES[10 + number]) for number, name in enumerate(services)}
        self.routes: dict[tuple[str, int], str] = {}
        self.rows: deque[Row] = deque(maxlen=_MOST_ROWS)
        self._known = {
            alias.lower(): self.addresses[name]
            for name, service in services.items()
            for alias in (name, service.hostname, *service.aliases)
            if alias and service.has_network
        }
        self._names: dict[str, str] = {}
        self._stand_ins: dict[str, str] = {}
        self._links: dict[bytes, Stream] = {}
        self._open: dict[Stream, tuple[str, int]] = {}
        self._lock = threading.Lock()
        # Model calls use neither quota: PID 1 connects to the gateway, which has its own.
        self._connection_quota = Quota("connections", _MAX_CONNECTIONS)
        self._lookup_quota = Quota("lookups", _MAX_LOOKUPS)
        self._breach_times: dict[str, float] = {}
        self.set_policy(asked)

    def set_policy(self, asked: NetworkPolicy | None) -> None:
        """None is what the options give. A connection that is no longer allowed is cut."""
        if not isinstance(asked, NetworkPolicy | None):
            raise InputError(f"a network policy must be a NetworkPolicy or None, not {asked!r}")
        self._policies = select_policies(self._network, asked)
        for stream, (host, port) in list(self._open.items()):
            if not self._allows(host, port):
                stream.close()

    def get_breaches(self, since: float) -> dict[str, str]:
        """Return a description of each network limit that was exceeded at or after the Unix time `since`."""
        breach_times = self._breach_times.copy()
        return {limit: _BREACH_DESCRIPTIONS[limit] for limit in breach_times if breach_times[limit] >= since}

    def serve(self, service: str, stream: Stream, request: Mapping[str, Any]) -> None:
        if request["do"] == "link":
            self._link(service, stream)
            return
        is_lookup = request["do"] == "resolve"
        host = request["name"] if is_lookup else self._names.get(request["address"], request["address"])
        port = None if is_lookup else request["port"]
        try:
            if port is None:
                stream.tell(address=self._resolve(host))
            else:
                self._connect(stream, host, port)
        except QuotaExceeded as error:
            self._breach_times[error.limit] = time.time()
            self._note(host, port, 503)
            stream.tell(failed=True)
        finally:
            self._open.pop(stream, None)

    def _link(self, service: str, stream: Stream) -> None:
        self._links[IPv4Address(self.addresses[service]).packed] = stream
        while received := stream.receive():
            if peer := self._links.get(received[1][16:20]):
                with suppress(OSError):
                    peer.send(DATA, received[1])

    def _allows(self, host: str, port: int | None = None) -> bool:
        if host == "127.0.0.1" and port in self._network.forward_port:
            return True
        return all(allows(policy, self._network.mirror, host, port) for policy in self._policies)

    def _note(self, host: str, port: int | None, status: int) -> None:
        method, where = ("CONNECT", f"{host}:{port}") if port else ("DNS", host)
        self.rows.append(audit_row(time.time(), method, where, "/", status, 0, refused=status == 403) | {"path": ""})

    def _resolve(self, name: str) -> str:
        if name in self._known or not _NAME.fullmatch(name):
            return self._known.get(name, "")
        is_provider = any(name == host for host, _ in self.routes)
        if not is_provider:
            # To look up a name that is not allowed would carry data out.
            if not self._allows(name):
                self._note(name, None, 403)
                return ""
            if not (name in self._network.connect_to or self._is_proxied(name)):
                with self._lookup_quota.acquire_slot():
                    if not resolve_host(name):
                        return ""
        with self._lock:
            if name not in self._stand_ins:
                if len(self._names) >= _MAX_NAMES and not is_provider:
                    raise QuotaExceeded("names")
                self._stand_ins[name] = address = str(_STAND_INS[len(self._names) + 1])
                self._names[address] = name
        return self._stand_ins[name]

    def _is_proxied(self, host: str) -> bool:
        return bool(self._proxy and host != "127.0.0.1" and self._proxy.carries(host))

    def _connect(self, stream: Stream, host: str, port: int) -> None:
        if path := self.routes.get((host, port)):
            stream.tell(connected=True, path=path)
            return
        self._open[stream] = host, port
        if not self._allows(host, port):
            self._note(host, port, 403)
            return
        with self._connection_quota.acquire_slot():
            try:
                connection = self._dial(host, port, lambda: stream.closed)
            except (OSError, HTTPException, InputError):
                self._note(host, port, 502)
                stream.tell(failed=True)
                return
            self._note(host, port, 200 if connection else 403)
            if connection:
                with connection:
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    stream.tell(connected=True)
                    Relay(connection, stream, write_timeout=LINGER_TIMEOUT).run()

    def _dial(self, host: str, port: int, is_cancelled: Callable[[], bool]) -> socket.socket | None:
        """None if it is not a public host. What was checked is what is connected to, however the name changes."""
        network = self._network
        if instead := network.connect_to.get(host):
            destination = Destination.of(f"//{instead}")
            return open_connection(resolve_host(destination.host), destination.port, is_cancelled)
        addresses, own = resolve_host(host), own_addresses()
        is_named = is_mirror(network.mirror, host, port) or (host == "127.0.0.1" and port in network.forward_port)
        if not (is_named or all(is_public(address, own) for address in addresses)):
            return None
        if self._proxy and self._is_proxied(host):
            return open_tunnel(self._proxy, host, port)
        return open_connection(addresses, port, is_cancelled)
