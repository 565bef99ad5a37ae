"""Gathers a provider's key and endpoint from its own settings, or from a named connection."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import urlsplit

from orchestrator.errors import SettingsError
from orchestrator.ouroboros.policy.providers import COMPATIBLE, CONNECTIONS, LEGACY_KEY, LEGACY_URL, Provider, Table
from orchestrator.ouroboros.policy.secrets import is_placeholder
from orchestrator.ouroboros.policy.slots import Target
from orchestrator.ouroboros.policy.values import is_off, text, unpacked

Source = Literal["settings", "env", "host"]
MAX_CONNECTIONS = 256
_CONNECTION_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,31}")


@dataclass(frozen=True)
class Offer:
    """The value that wins for one credential setting, and who gave it."""

    value: Any = field(repr=False)
    source: Source


Offers = Mapping[str, Offer]
Rows = Mapping[Target, Mapping[str, Any]]


@dataclass(frozen=True)
class Connection:
    """One account at one provider. Both mappings go by role; `names` says where each value belongs."""

    provider: Provider
    target: Target
    names: Mapping[str, str]
    values: Mapping[str, Any] = field(repr=False)

    def get(self, role: str) -> str:
        return text(self.values.get(role))

    @property
    def lacks(self) -> str:
        """The name of what is missing for a call, or "" if nothing is."""
        if not (self.provider.base_url or self.get("base_url")):
            return self.names["base_url"]
        keyed = self.get("api_key") or self.get("credentials") or (self.get("user") and self.get("password"))
        return "" if keyed or self.provider.key_optional else next(iter(self.names.values()))


def is_given(value: object) -> bool:
    """A placeholder counts as no value, so that a sandbox's copy of the settings can start another run."""
    return (value is False or bool(text(value))) and not is_placeholder(value)


def own_connection(provider: Provider, offers: Offers) -> Connection:
    names: dict[str, str] = {str(role): name for role, name in provider.settings.items()}
    values = {role: offers[name].value for role, name in names.items() if name in offers}
    connection = Connection(provider, Target(provider.name), names, values)
    return _with_legacy_pair(connection, offers) if provider.name == COMPATIBLE else connection


def _with_legacy_pair(own: Connection, offers: Offers) -> Connection:
    """The server would send OPENAI_API_KEY to any compatible URL. Here it follows only OPENAI_BASE_URL."""
    key, url = offers.get(LEGACY_KEY), offers.get(LEGACY_URL)
    if own.get("base_url") or not url:
        return own
    key_name = own.names["api_key"] if own.get("api_key") else LEGACY_KEY
    if key_name in offers and (offers[key_name].source == "host") != (url.source == "host"):
        exported = LEGACY_URL if url.source == "host" else key_name
        own_names = f"{own.names['api_key']} and {own.names['base_url']}"
        raise SettingsError(
            f"{key_name} may not be meant for {LEGACY_URL}: only {exported} comes from the host's environment",
            hint=f"--env {exported} if they belong together; otherwise set {own_names}",
        )
    if key and key_name == LEGACY_KEY:
        names = {**own.names, "api_key": LEGACY_KEY, "base_url": LEGACY_URL}
        return Connection(own.provider, own.target, names, {**own.values, "api_key": key.value, "base_url": url.value})
    return Connection(own.provider, own.target, own.names, {**own.values, "base_url": url.value})


def find_redirect(provider: Provider, values: Mapping[str, Any]) -> str:
    """Return the name in `values` of a base URL which shows that the provider's key setting is for another host."""
    for name in provider.redirect_names:
        if url := text(values.get(name)):
            own_urls = (provider.base_url, *provider.variants.values())
            if _parse_host(url) not in map(_parse_host, own_urls):
                return name
    return ""


def _parse_host(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def connection_rows(value: object) -> Rows:
    """The rows of OUROBOROS_CONNECTIONS. The one named "default" can only switch a provider's own settings off."""
    listed = unpacked(value) or []
    if not isinstance(listed, list) or not all(isinstance(row, dict) for row in listed):
        raise SettingsError(f"{CONNECTIONS} must be a JSON list of objects")
    if len(listed) > MAX_CONNECTIONS:
        raise SettingsError(f"{CONNECTIONS} has more than {MAX_CONNECTIONS} rows")
    rows: dict[Target, Mapping[str, Any]] = {}
    for number, row in enumerate(listed, 1):
        target = Target(text(row.get("kind")), text(row.get("name")))
        if not all(_CONNECTION_NAME.fullmatch(part) for part in target):
            raise SettingsError(f"{CONNECTIONS}, row {number}: kind and name must match {_CONNECTION_NAME.pattern}")
        if target in rows:
            raise SettingsError(f"{CONNECTIONS}, row {number}: {target} is defined twice")
        rows[target] = row
    return rows


def find_connection(target: Target, table: Table, offers: Offers, rows: Rows) -> Connection | None:
    """Return the connection that serves the models of `target`, or None if it is switched off or missing."""
    provider = table[target.kind]
    row = rows.get(Target(target.kind, target.connection or "default"))
    if row is not None and is_off(row.get("enabled")):
        return None
    if not target.connection:
        return own_connection(provider, offers)
    if row and row.get("members"):
        raise SettingsError(
            f"{CONNECTIONS}: {target} has `members`, and Ouroboros has no pools of connections",
            hint="name one of the members in the model, as in kind@member::model",
        )
    return None if row is None else _named_connection(provider, target, row)


def _named_connection(provider: Provider, target: Target, row: Mapping[str, Any]) -> Connection:
    names: dict[str, str] = {role: f"{CONNECTIONS}.{'.'.join(target)}.{role}" for role in provider.settings}
    return Connection(provider, target, names, {role: row[role] for role in names if is_given(row.get(role))})
