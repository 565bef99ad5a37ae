"""A way out of a sandbox, through its gateway."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# Local model servers take keys such as "x" or "ollama". They are no secret, and a search would find them everywhere.
SHORTEST_KEY = 8


@dataclass(frozen=True)
class TokenExchange:
    """How to get the short-lived bearer token of a route. Neither the request nor its reply reaches the sandbox.

    POST to `url` with `headers`, a fresh UUID4 in `request_id_header` if one is named, and `form` as a URL-encoded
    body if it is not empty. The JSON reply has the token in the first of `token_fields` that it holds, and the
    expiry in the first of `expiry_fields`, as Unix time in milliseconds (in seconds if below 10**11; 0 for never).
    Calls are forwarded with `Authorization: Bearer <token>`, and the token is renewed a minute before it expires.

    The sandbox's client holds a placeholder token. On a 401 it throws that away for good and tries an exchange of
    its own, which is refused. So answer a 401 from upstream, like a failed exchange, with 502, and renew the token.
    """

    url: str
    headers: Mapping[str, str] = field(repr=False)
    form: Mapping[str, str] = field(default_factory=dict)
    request_id_header: str = ""
    token_fields: tuple[str, ...] = ("access_token", "tok")
    expiry_fields: tuple[str, ...] = ("expires_at", "exp")


@dataclass(frozen=True)
class Route:
    """Calls that the gateway forwards to one service, adding headers that the sandbox never sees.

    `origin` is the `scheme://host[:port]` that the sandbox calls; its host is a DNS name or `127.0.0.1`.
    `upstream` is where the calls really go. Each of `calls` is a method and an exact path, such as
    `POST /v1/messages`, in which `*` stands for one path segment. Any other call is refused.

    Several routes can share an origin, and the first that applies takes the call. One with a `placeholder` applies
    only if the call's credential header contains it: that is the header in `headers`, or else `Authorization`.

    With the name of a `provider`, each POST is a model call: it is recorded, priced and held to a run's cap.
    The exception is a metadata request, such as Ollama's `POST /api/show`.
    `states_cost` says that the replies name their cost, so that a cap needs no price for them.
    """

    origin: str
    upstream: str
    calls: tuple[str, ...]
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    placeholder: str = ""
    exchange: TokenExchange | None = None
    provider: str = ""
    states_cost: bool = False
