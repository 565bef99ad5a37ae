"""What the gateway is told at its start, as one line of JSON on its standard input. It holds keys."""

from typing import TypedDict

# In the folder that only the gateway and the host share. The host appends `Orders`, and the gateway the rest.
ORDERS, EVENTS, CONTENT = "orders.jsonl", "events.jsonl", "content-{}.jsonl"


class UpstreamConfig(TypedDict):
    """How to reach a service. With `tunnel`, `dial` leads to a proxy, which is asked to connect there."""

    dial: str | tuple[str, int]  # a Unix socket, or a host and port
    bridged: bool  # the socket is the bridge's, which first says in a line whether it could connect
    tunnel: str
    login: str
    tls_name: str
    authority: str


class ExchangeConfig(TypedDict):
    """A `TokenExchange`."""

    address: UpstreamConfig
    path: str
    headers: dict[str, str]
    form: dict[str, str]
    request_id_header: str
    token_fields: tuple[str, ...]
    expiry_fields: tuple[str, ...]


class RouteConfig(TypedDict):
    """A `Route`. `calls` is a pattern for the method and the target."""

    host: str
    calls: str
    placeholder: str
    headers: dict[str, str]
    address: UpstreamConfig
    exchange: ExchangeConfig | None
    provider: str
    states_cost: bool


class Listener(TypedDict):
    """A socket on which the sandbox's calls arrive. One that no route takes is answered with `refusal`."""

    path: str
    tls: bool
    routes: list[RouteConfig]
    refusal: str


class BridgeConfig(TypedDict):
    """The gateway listens at `api`, and holds a connection to `alive`. Each of the two programs ends with the other."""

    api: str
    alive: str


class Config(TypedDict):
    token: str
    port: int
    bridge: BridgeConfig | None  # in place of the port
    api_socket: str
    listeners: list[Listener]
    certificate: str  # with its key, as PEM
    private: str  # a folder in memory
    ca_file: str
    keys: list[str]
    record: str
    web_search: bool


class Orders(TypedDict):
    """How calls are counted from now on. A new `record` number starts the count and the allowance again."""

    record: int
    allowance: float | None  # dollars
    prices: dict[str, dict[str, float | None]]
