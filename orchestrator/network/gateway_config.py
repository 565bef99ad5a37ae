"""Turns a sandbox's routes into its gateway's configuration. Pure."""

import re
from collections.abc import Iterable
from urllib.parse import urlsplit

from orchestrator.network.certificates import Certificates
from orchestrator.network.gateway.config import BridgeConfig, Config, ExchangeConfig, Listener, RouteConfig
from orchestrator.network.route import SHORTEST_KEY, Route, TokenExchange
from orchestrator.network.topology import API_SOCKET, GATEWAY_PORT, PRIVATE, Destination, Topology, port_socket
from orchestrator.options import Network

UPSTREAM_CA = "/run/orchestrator/upstream-ca.pem"
RECORD = "/run/record"


def call_pattern(calls: Iterable[str]) -> str:
    """Matches a method and the target exactly as it was sent, so `..` and `%2f` match nothing."""
    segment = r"[\w-](?:[\w.:-]|%3[Aa])*"
    return "(" + "|".join(segment.join(map(re.escape, call.split("*"))) for call in calls) + r")(\?.*)?"


def _exchange(exchange: TokenExchange, topology: Topology) -> ExchangeConfig:
    return ExchangeConfig(
        address=topology.address(exchange.url),
        path=urlsplit(exchange.url).path or "/",
        headers=dict(exchange.headers),
        form=dict(exchange.form),
        request_id_header=exchange.request_id_header,
        token_fields=exchange.token_fields,
        expiry_fields=exchange.expiry_fields,
    )


def _route(route: Route, topology: Topology) -> RouteConfig:
    return RouteConfig(
        host=Destination.of(route.origin).host,
        calls=call_pattern(route.calls),
        placeholder=route.placeholder,
        headers=dict(route.headers),
        address=topology.address(route.upstream),
        exchange=_exchange(route.exchange, topology) if route.exchange else None,
        provider=route.provider,
        states_cost=route.states_cost,
    )


def _keys(routes: Iterable[Route]) -> list[str]:
    holders = (holder for route in routes for holder in (route, route.exchange) if holder)
    keys = (value.split(" ")[-1] for holder in holders for value in holder.headers.values())
    return [key for key in keys if len(key) >= SHORTEST_KEY]


def gateway_config(
    token: str, topology: Topology, certificates: Certificates | None, network: Network, bridge: BridgeConfig | None
) -> Config:
    """It holds the keys, so it may go only to the gateway's standard input."""
    listeners = [
        Listener(
            path=port_socket(port),
            tls=tls,
            routes=[_route(route, topology) for route in topology.routes if Destination.of(route.origin).port == port],
            refusal="the sandbox's gateway does not forward this call",
        )
        for port, tls in {origin.port: origin.tls for origin in topology.origins}.items()
    ]
    if not topology.egress:
        closed = "the sandbox may reach no other host; --allow-host opens one"
        listeners.append(Listener(path=port_socket(topology.proxy_port), tls=False, routes=[], refusal=closed))
    return Config(
        token=token,
        port=GATEWAY_PORT,
        bridge=bridge,
        api_socket=API_SOCKET,
        listeners=listeners,
        certificate=certificates.server + certificates.server_key if certificates else "",
        private=PRIVATE,
        ca_file=UPSTREAM_CA if network.ca_file else "",
        keys=_keys(topology.routes),
        record=RECORD,
        web_search=network.allows_web_search,
    )
