"""Splits a connection in two: a route with the real key, and what the sandbox sees in its place."""

import base64
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.errors import SettingsError
from orchestrator.network.route import Route, TokenExchange
from orchestrator.ouroboros.policy.keys.connections import Connection
from orchestrator.ouroboros.policy.keys.endpoints import Endpoint, parse_endpoint
from orchestrator.ouroboros.policy.providers import LOCAL, SECRET_ROLES
from orchestrator.ouroboros.policy.secrets import placeholder
from orchestrator.ouroboros.policy.values import text

LOCAL_PORT = "LOCAL_MODEL_PORT"
ACCESS_TOKEN, AUTH_URL = "GIGACHAT_ACCESS_TOKEN", "GIGACHAT_AUTH_URL"
_CONSENT = "continue_unconfirmed"
_HEADER_VALUE = re.compile(r"[ -~]{1,8192}")


@dataclass(frozen=True)
class Access:
    connection: Connection
    route: Route
    shown: Mapping[str, Any]  # by role: the connection's values as the sandbox sees them
    settings: Mapping[str, Any] = field(default_factory=dict)  # other settings that this calls for
    env: Mapping[str, str] = field(default_factory=dict)


def open_access(connection: Connection, effective: Mapping[str, Any]) -> Access:
    """`effective` holds the run's settings over its environment."""
    provider = connection.provider
    if provider.name == LOCAL:
        return _local_access(connection, effective)
    real = inside = _endpoint(connection)
    shown = {
        role: placeholder(connection.names[role]) if role in SECRET_ROLES else value
        for role, value in connection.values.items()
    }
    if "api_key" in connection.names:
        # The server's client makes no call without a key, even to an endpoint that wants none.
        shown["api_key"] = placeholder(connection.names["api_key"])
    # All connections that exchange tokens send the same placeholder, so only a host name can tell them apart.
    if not real.usable_inside or (provider.token_url and connection.target.connection):
        if "base_url" not in connection.names:
            raise SettingsError(f"provider {provider.name} needs a DNS name in base_url, or settings.base_url")
        inside = real.stand_in(str(connection.target))
    if connection.get("base_url") or inside != real:
        shown["base_url"] = inside.url
    if _CONSENT in connection.names and _has_consent(connection, real, inside):
        shown[_CONSENT] = inside.url
    route = _route(connection, inside, real)
    if provider.token_url:
        # Given a token, GigaChat's library takes it as valid for ever and attempts no exchange.
        route = replace(route, exchange=_exchange(connection, real, text(effective.get(AUTH_URL))))
        return Access(connection, route, shown, env={ACCESS_TOKEN: placeholder(ACCESS_TOKEN)})
    if connection.get("api_key"):
        route = replace(route, headers={provider.header: provider.key_prefix + _header_value(connection, "api_key")})
    return Access(connection, route, shown)


def routes_of(accesses: Sequence[Access]) -> tuple[Route, ...]:
    """Routes that share an origin are told apart by placeholder.

    The last keeps none, and so also takes the calls that carry no placeholder: the server asks for
    OpenRouter's model list without a key, and has a fixed one for a local model.
    """
    ordered = sorted(accesses, key=lambda one: ("api_key" not in one.shown, not one.connection.target.connection))
    to_come = Counter(access.route.origin for access in ordered)
    routes = []
    for access in ordered:
        to_come[access.route.origin] -= 1
        mark = access.shown.get("api_key", "") if to_come[access.route.origin] else ""
        routes.append(replace(access.route, placeholder=mark))
    return tuple(routes)


def _endpoint(connection: Connection) -> Endpoint:
    provider = connection.provider
    if url := connection.get("base_url"):
        return parse_endpoint(url, connection.names["base_url"])
    url = provider.base_url
    for role in ("region", "plan"):
        if variant := connection.get(role).lower():
            if variant not in provider.variants:
                raise SettingsError(f"{connection.names[role]} must be {' or '.join(provider.variants)}")
            url = provider.variants[variant]
    return parse_endpoint(url, f"the base URL of provider {provider.name}")


def _has_consent(connection: Connection, real: Endpoint, inside: Endpoint) -> bool:
    """Whether the server may call `inside`, as a private URL, without identifying the program there.

    The consent setting must equal the base URL, so it follows a rewritten one. A public host needs no consent, but its
    substitute name looks private.
    """
    if inside != real and real.is_public:
        return True
    return connection.get(_CONSENT).rstrip("/") == connection.get("base_url").rstrip("/")


def _route(connection: Connection, inside: Endpoint, real: Endpoint) -> Route:
    provider = connection.provider
    prefixes = {real.path: provider.calls}
    root = real.path.removesuffix("/v1")
    prefixes[root] = (*prefixes.get(root, ()), *provider.root_calls)
    calls = tuple(call.replace(" ", f" {prefix}", 1) for prefix, group in prefixes.items() for call in group)
    return Route(inside.origin, real.origin, calls, provider=provider.name, states_cost=provider.states_cost)


def _local_access(connection: Connection, effective: Mapping[str, Any]) -> Access:
    # The server asks the usual port for the model's context length, whatever port it is set to.
    inside = _endpoint(connection)
    port = text(effective.get(LOCAL_PORT)) or str(inside.port)
    if not re.fullmatch("[1-9][0-9]{0,4}", port) or int(port) > 65535:
        raise SettingsError(f"{LOCAL_PORT} must be a port number from 1 to 65535")
    real = replace(inside, port=int(port))
    return Access(connection, _route(connection, inside, real), {}, settings={LOCAL_PORT: inside.port})


def _exchange(connection: Connection, endpoint: Endpoint, auth_url: str) -> TokenExchange:
    if connection.get("credentials"):
        return TokenExchange(
            parse_endpoint(auth_url or connection.provider.token_url, AUTH_URL).url,
            headers={"Authorization": "Basic " + _header_value(connection, "credentials")},
            form={"scope": connection.get("scope") or "GIGACHAT_API_PERS"},
            request_id_header="RqUID",
        )
    pair = f"{connection.get('user')}:{connection.values['password']}".encode(errors="replace")
    return TokenExchange(endpoint.url + "/token", headers={"Authorization": "Basic " + base64.b64encode(pair).decode()})


def _header_value(connection: Connection, role: str) -> str:
    if not isinstance(connection.values[role], str | int) or not _HEADER_VALUE.fullmatch(connection.get(role)):
        raise SettingsError(
            f"{connection.names[role]} cannot go into an HTTP header: it must be one line of ASCII, 8 KiB at most",
            hint="copy the key again, without line breaks, curly quotes or invisible characters",
        )
    return connection.get(role)
