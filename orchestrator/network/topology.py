"""Which addresses a sandbox can call, and the sockets that carry those calls out of it. Pure."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from urllib.parse import urlsplit

from orchestrator.errors import InputError
from orchestrator.network.gateway.config import UpstreamConfig
from orchestrator.network.proxy import CompanyProxy
from orchestrator.network.route import Route

# The sandbox can write here.
SOCKETS = "/run/sockets"
# Only the gateway and the relay see this one. A sandbox that could replace its sockets would be sent the keys.
RELAYED = "/run/relayed"
# Like `RELAYED`, but a folder of the host's, in which `bridge.py` listens.
BRIDGE = "/run/bridge"
# Between the helpers, for what holds no key: the egress proxy's log, and the way to a company's proxy.
OUTBOUND = "/run/outbound"
# Each container's own memory.
PRIVATE = "/run/private"
API_SOCKET = f"{SOCKETS}/api.sock"
GATEWAY_PORT = 8080


@dataclass(frozen=True)
class Destination:
    host: str
    port: int
    tls: bool = False

    @classmethod
    def of(cls, url: str) -> "Destination":
        parts = urlsplit(url)
        tls = parts.scheme == "https"
        return cls(parts.hostname or "", parts.port or (443 if tls else 80), tls)

    @property
    def on_loopback(self) -> bool:
        return self.host in ("localhost", "::1") or (self.host.startswith("127.") and self.host[-1].isdigit())

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


# On a helper's own loopback. The sandbox could point its API socket at a Unix socket, but not at these.
SQUID = Destination("127.0.0.1", 3128)
_HOP = Destination("127.0.0.1", 8082)


def port_socket(port: int) -> str:
    """Where calls to a port of the sandbox's loopback come out."""
    return f"{SOCKETS}/port-{port}.sock"


def _socat(listen: str, connect: str) -> list[str]:
    # Its complaints about each call made during a boot would bury the server's own output.
    return ["socat", "-lf/dev/null", "-b65536", f"{listen},fork,backlog=256", connect]


def tcp(target: Destination, *, tries: int = 0) -> str:
    """Socat's address for `target`, with more `tries` for one that may still be starting."""
    return f"TCP:{target},nodelay" + (f",retry={tries},interval=0.02" if tries else "")


def from_socket(path: str, target: str) -> list[str]:
    return _socat(f"UNIX-LISTEN:{path},unlink-early", target)


def _from_port(port: int, target: str) -> list[str]:
    return _socat(f"TCP-LISTEN:{port},bind=127.0.0.1,reuseaddr,nodelay", target)


def _to_socket(path: str) -> str:
    return f"UNIX-CONNECT:{path},retry=1000,interval=0.01"


@dataclass(frozen=True)
class Topology:
    """The server listens on `port`; `routes` lead through the gateway, `forwarded` ports straight to the host.

    With `egress`, the sandbox's proxy port leads to Squid; without, to the gateway, which refuses and logs.
    With `shares_sockets`, the gateway can call sockets that we make, and so needs no relay to reach our loopback.
    With `bridges_all` too, it reaches other hosts in the same way, and needs no network unless there is a proxy.
    """

    port: int
    routes: Sequence[Route] = ()
    forwarded: Sequence[int] = ()
    connect_to: Mapping[str, str] | None = None
    egress: bool = False
    proxy: CompanyProxy | None = None
    shares_sockets: bool = False
    bridges_all: bool = False
    # In the names of the helpers' sockets, so that a sandbox cannot aim a link at one.
    salt: str = field(default_factory=lambda: secrets.token_hex(8))

    def __post_init__(self) -> None:
        users = {self.port: "the server"}
        claims = [(port, "a forwarded port") for port in self.forwarded]
        claims += [(origin.port, "HTTPS calls" if origin.tls else "HTTP calls") for origin in self.origins]
        for port, user in claims:
            if users.setdefault(port, user) != user:
                raise InputError(f"port {port} of the sandbox is wanted for both {users[port]} and {user}")

    @property
    def origins(self) -> list[Destination]:
        return [Destination.of(route.origin) for route in self.routes]

    @property
    def loopback_names(self) -> list[str]:
        """The names that must resolve to the sandbox's own loopback."""
        return sorted({origin.host for origin in self.origins if not origin.on_loopback})

    @property
    def tls_hosts(self) -> list[str]:
        return sorted({origin.host for origin in self.origins if origin.tls})

    @property
    def served_ports(self) -> set[int]:
        return {*self.forwarded, *(origin.port for origin in self.origins)}

    @property
    def proxy_port(self) -> int:
        """Where the sandbox's proxy variables point."""
        return next(port for port in count(SQUID.port) if port not in {self.port, *self.served_ports})

    @property
    def _upstreams(self) -> list[str]:
        return [route.upstream for route in self.routes] + [r.exchange.url for r in self.routes if r.exchange]

    def _destination(self, url: str) -> Destination:
        upstream = Destination.of(url)
        instead = (self.connect_to or {}).get(upstream.host)
        return replace(Destination.of(f"//{instead}"), tls=upstream.tls) if instead else upstream

    @cached_property
    def relayed(self) -> dict[Destination, str]:
        """The gateway's destinations that the host connects to, and the socket of each."""
        every = dict.fromkeys(map(self._destination, self._upstreams))
        near = [where for where in every if where.on_loopback or (self.bridges_all and where not in self._tunnelled)]
        folder = BRIDGE if self.shares_sockets else RELAYED
        return {where: f"{folder}/{self.salt}-{index}.sock" for index, where in enumerate(near)}

    @property
    def bridged(self) -> dict[Destination, str]:
        """Those for which we listen ourselves."""
        return self.relayed if self.shares_sockets else {}

    @property
    def gateway_needs_network(self) -> bool:
        return not all(self._destination(url) in self.relayed for url in self._upstreams)

    @cached_property
    def _tunnelled(self) -> set[Destination]:
        """The gateway's destinations behind the company's proxy."""
        far = (where for where in map(self._destination, self._upstreams) if where.tls and not where.on_loopback)
        return {where for where in far if self.proxy and self.proxy.carries(str(where))}

    def address(self, url: str) -> UpstreamConfig:
        """How the gateway reaches an upstream."""
        where, name = self._destination(url), Destination.of(url).host
        dial = self.relayed.get(where) or (where.host, where.port)
        address = UpstreamConfig(
            dial=dial,
            bridged=where in self.bridged,
            tunnel="",
            login="",
            tls_name=name if where.tls else "",
            authority=urlsplit(url).netloc,
        )
        if self.proxy and where in self._tunnelled:
            dial = self._outbound("proxy") if self._near_proxy else (self.proxy_hop.host, self.proxy_hop.port)
            address |= {"dial": dial, "tunnel": str(where), "login": self.proxy.login}
        return address

    @property
    def company_proxy(self) -> CompanyProxy | None:
        """The proxy, if anything goes through it."""
        return self.proxy if self.egress or self._tunnelled else None

    @property
    def proxy_hop(self) -> Destination:
        """The address at which a helper reaches the company's proxy."""
        where = Destination.of(f"//{self.proxy.address}") if self.proxy else _HOP
        return _HOP if where.on_loopback else where

    @property
    def _near_proxy(self) -> Destination | None:
        where = Destination.of(f"//{self.company_proxy.address}") if self.company_proxy else None
        return where if where and where.on_loopback else None

    def _outbound(self, name: str) -> str:
        return f"{OUTBOUND}/{self.salt}-{name}.sock"

    @property
    def roles(self) -> tuple[str, ...]:
        wanted = {"sandbox": True, "gateway": True, "relay": self.to_host, "egress": self.egress}
        return tuple(role for role, needed in wanted.items() if needed)

    @property
    def volumes(self) -> tuple[str, ...]:
        relayed = self.relayed and not self.bridged
        wanted = {"sockets": True, "relayed": relayed, "outbound": self.egress or self._near_proxy}
        return tuple(name for name, needed in wanted.items() if needed)

    def sandbox_relays(self) -> list[list[str]]:
        # Each waits a moment for its other end, so that a call made during a boot is answered as soon as it can be.
        inward = from_socket(API_SOCKET, tcp(Destination("127.0.0.1", self.port), tries=50))
        ports = sorted({*self.served_ports, self.proxy_port})
        return [inward, *(_from_port(port, _to_socket(port_socket(port))) for port in ports)]

    def gateway_relays(self) -> list[list[str]]:
        """The egress proxy's log joins the gateway's."""
        return [["socat", "-u", f"UNIX-LISTEN:{self._outbound('log')}", "STDOUT"]] if self.egress else []

    def egress_relays(self) -> list[list[str]]:
        inward = from_socket(port_socket(self.proxy_port), tcp(SQUID, tries=500))
        return [inward, *([_from_port(_HOP.port, _to_socket(self._outbound("proxy")))] if self._near_proxy else [])]

    @property
    def egress_log(self) -> str:
        """Where socat sends the egress proxy's log, to join the gateway's audit."""
        return f"UNIX-CONNECT:{self._outbound('log')},forever,interval=0.02"

    @property
    def to_host(self) -> dict[str, Destination]:
        """The relay's sockets, and where on the host's loopback each leads. With none there is no relay."""
        targets = {port_socket(port): Destination("127.0.0.1", port) for port in self.forwarded}
        targets |= {path: where for where, path in self.relayed.items() if where not in self.bridged}
        if self._near_proxy:
            targets[self._outbound("proxy")] = self._near_proxy
        return targets
