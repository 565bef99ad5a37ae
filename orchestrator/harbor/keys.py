"""Finds the provider keys that Harbor may hand to a container, and the gateway's routes for those in use. Pure."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from orchestrator.errors import InputError
from orchestrator.network.route import SHORTEST_KEY, Route
from orchestrator.ouroboros.policy.keys.endpoints import parse_endpoint
from orchestrator.ouroboros.policy.providers import BUILT_IN, key_names, provider_table
from orchestrator.ouroboros.policy.secrets import is_placeholder, is_secret_name, placeholder

# They sign requests or stand for a login, so the gateway cannot add them to a call.
_LOGINS = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN", "ANTHROPIC_OAUTH_TOKEN")
_HEADERS = {"Authorization": "Bearer ", "x-api-key": "", "x-goog-api-key": "", "api-key": ""}
_USUAL_HEADER = {"anthropic": "x-api-key", "gemini": "x-goog-api-key", "azure": "api-key"}
_CALLS = (
    *(f"POST /{path}" for path in ("chat/completions", "completions", "embeddings", "responses", "responses/compact")),
    *("POST /messages", "POST /messages/count_tokens", "GET /models", "GET /models/*"),
)
# Harbor's agents differ in how much of a path they want in a base URL.
_BELOW = {"azure": ("/openai", "/openai/v1", "/openai/deployments/*"), "gemini": ("/v1beta", "/v1beta/openai")}


@dataclass(frozen=True)
class KnownProvider:
    """A row of Harbor's table: the variables that may hold its key and its base URL, and its usual base URL."""

    name: str
    key_names: Sequence[str]
    url_names: Sequence[str] = ()
    base_url: str = ""


@dataclass(frozen=True)
class ProviderKey:
    """`name` is the variable that held it. Only one with a `base_url` has a route. A local server may need no key."""

    name: str
    value: str = field(repr=False)
    provider: str = ""
    base_url: str = ""

    @property
    def placeholder(self) -> str:
        return placeholder(self.name)


def allow_hint(name: str) -> str:
    return f"--ek allow_secret={name} lets the task read it"


def find_keys(
    providers: Sequence[KnownProvider],
    host: Mapping[str, str],
    given: Mapping[str, str],
    *,
    connections: Sequence[ProviderKey] = (),
    asked: Collection[str] = (),
    allowed: Collection[str] = (),
) -> list[ProviderKey]:
    """Every key once, except those of the `allowed` variables. `given` are the variables that the user gave to Harbor.

    The agent's `connections` get routes, and so do the keys that are `given` or among the values that a task `asked`
    for. The host's other keys are only kept out.
    """
    variables, wanted = {**host, **given}, {value.strip() for value in (*given.values(), *asked)}
    ours = {row.name: row.base_url for row in BUILT_IN if row.settings}
    usual = {row.name: row.base_url for row in providers if row.base_url}
    found = [
        replace(each, base_url=each.base_url or usual.get(each.provider) or ours.get(each.provider, ""))
        for each in connections
    ]
    for each in found:
        if not each.base_url and each.name not in allowed:
            cause = f"the gateway does not know where to send {each.name}"
            raise InputError(cause, hint=f"--base-url URL; or {allow_hint(each.name)}")
    for row in (*providers, KnownProvider("", [*sorted(key_names(provider_table())), *_LOGINS])):
        url = next(filter(None, map(variables.get, row.url_names)), row.base_url or ours.get(row.name, ""))
        for source in given, host:
            for name in filter(is_secret_name, row.key_names):
                if value := source.get(name, "").strip():
                    found.append(ProviderKey(name, value, row.name, url if value in wanted else ""))
    passed = {source[name].strip() for source in (given, host) for name in allowed if name in source}
    return _once_each(
        each
        for each in found
        if each.name not in allowed and each.value not in passed and not is_placeholder(each.value)
    )


def other_secrets(variables: Mapping[str, str], passed: Collection[str]) -> list[ProviderKey]:
    """The secrets among `variables`, except the values that are `passed` in one way or another."""
    secret = ((name, value.strip()) for name, value in variables.items() if is_secret_name(name))
    return [
        ProviderKey(name, value)
        for name, value in secret
        if len(value) >= SHORTEST_KEY and value not in passed and not is_placeholder(value)
    ]


def _once_each(keys: Iterable[ProviderKey]) -> list[ProviderKey]:
    """Two keys may come under one name, and each needs its own placeholder."""
    found: dict[str, ProviderKey] = {}
    for key in keys:
        is_taken = any(other.name == key.name for other in found.values())
        found.setdefault(key.value or key.base_url, replace(key, name=f"{key.name}-{len(found)}") if is_taken else key)
    return list(found.values())


def routes_for(keys: Sequence[ProviderKey]) -> list[Route]:
    """A key goes into the header in which the client sent its placeholder, or else into the provider's usual one."""
    marked, rest = [], []
    for key in (each for each in keys if each.base_url):
        if not (key.value.isascii() and key.value.isprintable()):
            raise InputError(f"{key.name} cannot go into an HTTP header: it must be one line of ASCII")
        endpoint = parse_endpoint(key.base_url, f"the base URL for {key.name}")
        root = endpoint.path.removesuffix("/v1").removesuffix("/v1beta")
        calls = (*_CALLS, *(["POST /models/*"] if key.provider == "gemini" else []))
        folders = "", "/v1", *_BELOW.get(key.provider, ())
        paths = tuple(call.replace(" ", f" {root}{folder}", 1) for folder in folders for call in calls)
        route = Route(endpoint.origin, endpoint.origin, paths, provider=key.provider or "unknown")
        headers = {name: {name: prefix + key.value} for name, prefix in _HEADERS.items() if key.value}
        marked += [replace(route, headers=each, placeholder=key.placeholder) for each in headers.values()]
        rest.append(replace(route, headers=headers.get(_USUAL_HEADER.get(key.provider, "Authorization"), {})))
    return [*marked, *rest]
