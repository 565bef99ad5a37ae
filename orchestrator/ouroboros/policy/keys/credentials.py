"""Takes the credential settings out of every source, and puts back what a sandbox may see of them."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from orchestrator.errors import SettingsError
from orchestrator.ouroboros.policy.decisions import Decision, Kind
from orchestrator.ouroboros.policy.keys.connections import Offer, Offers, Source, find_redirect, is_given
from orchestrator.ouroboros.policy.keys.grants import Grants
from orchestrator.ouroboros.policy.providers import (
    COMPATIBLE,
    CONNECTIONS,
    LEGACY_KEY,
    LEGACY_URL,
    SECRET_ROLES,
    Table,
    credential_names,
    key_names,
)
from orchestrator.ouroboros.policy.secrets import is_placeholder, secrets_in
from orchestrator.ouroboros.policy.slots import Target
from orchestrator.ouroboros.policy.values import text

# Endpoints that check no key are given words such as "ollama", which also occur in model names.
SHORTEST_DISTINCT_KEY = 16
MAX_KEYS = 1024


@dataclass(frozen=True)
class Credentials:
    """The credential settings that each source holds, strongest source first."""

    table: Table
    by_source: Mapping[Source, Mapping[str, Any]] = field(repr=False)

    @classmethod
    def among(cls, table: Table, sources: Mapping[Source, Mapping[str, Any]]) -> "Credentials":
        names = handled_names(table)
        return cls(
            table,
            {
                source: {name: value for name, value in values.items() if name in names and is_given(value)}
                for source, values in sources.items()
            },
        )

    @property
    def offers(self) -> Offers:
        weakest_first = reversed(list(self.by_source.items()))
        return {name: Offer(value, source) for source, values in weakest_first for name, value in values.items()}

    def decisions(self, shown: Mapping[str, Any], grants: Grants) -> Iterator[Decision]:
        offers = self.offers
        for source, values in self.by_source.items():
            kind: Kind = "setting" if source == "settings" else "env"
            for name, value in values.items():
                if offers[name].source != source:
                    if offers[name].source == "settings":
                        yield Decision(kind, name, "dropped", "the settings hold a value too, which wins")
                elif name not in shown:
                    yield Decision(kind, name, "dropped", _unused(name, grants, offers))
                elif is_placeholder(shown[name]) or name == CONNECTIONS:
                    yield Decision(kind, name, "placeholder", "the gateway holds the key")
                elif shown[name] != value:
                    yield Decision(kind, name, "passed", f"as {shown[name]}, which leads to the gateway")
                else:
                    yield Decision(kind, name, "passed", "it belongs to a granted provider")


def handled_names(table: Table) -> frozenset[str]:
    return credential_names(table) | {CONNECTIONS}


def provider_keys(values: Mapping[str, Any], table: Table) -> set[str]:
    """The real provider keys among settings or variables."""
    keys = {text(values[name]) for name in key_names(table) if is_given(values.get(name))}
    return keys | secrets_in(CONNECTIONS, values.get(CONNECTIONS))


def distinct_keys(sources: Iterable[Mapping[str, Any]], table: Table) -> set[str]:
    """The provider keys that are long enough to be recognised inside another value."""
    keys = {key for values in sources for key in provider_keys(values, table) if len(key) >= SHORTEST_DISTINCT_KEY}
    if len(keys) > MAX_KEYS:
        raise SettingsError(f"{CONNECTIONS} holds more than {MAX_KEYS} keys")
    return keys


def find_withheld_keys(
    table: Table, sources: Mapping[Source, Mapping[str, Any]], host_env: Mapping[str, str]
) -> dict[str, str]:
    """Return the reason for each key setting whose value is paired with a base URL on another host.

    `sources` has the settings and variables of each source, strongest first. A base URL speaks for the key if the
    server would read it, or if it stands beside that very value, as in a shell that is set up for a company's proxy.
    """
    withheld = {}
    merged = {name: value for values in reversed(list(sources.values())) for name, value in values.items() if value}
    for provider in table.values():
        key_name = provider.settings.get("api_key", "")
        if not is_given(key := merged.get(key_name)):
            continue
        paired = [values for values in (*sources.values(), host_env) if values.get(key_name) == key]
        for values in ({LEGACY_URL: merged.get(LEGACY_URL)}, *paired):
            if url_name := find_redirect(provider, values):
                withheld[key_name] = f"{url_name} shows that it is meant for another host than {provider.name}'s"
    return withheld


def granted_keys(grants: Grants) -> set[str]:
    return {access.connection.get(role) for access in grants.accesses for role in SECRET_ROLES} - {""}


def shown_settings(grants: Grants, offers: Offers) -> dict[str, Any]:
    """The credential settings of the sandbox's copy."""
    shown: dict[str, Any] = {}
    accounts = {}
    for access in grants.accesses:
        connection = access.connection
        shown |= access.settings
        if connection.target.connection:
            accounts[connection.target] = access.shown
        else:
            shown |= {connection.names[role]: value for role, value in access.shown.items()}
    rows = [
        {name: value for name, value in row.items() if name not in SECRET_ROLES} | dict(accounts.get(target, {}))
        for target, row in grants.rows.items()
        if target in accounts or target.connection == "default"
    ]
    if rows:
        shown[CONNECTIONS] = json.dumps(rows, sort_keys=True) if isinstance(offers[CONNECTIONS].value, str) else rows
    return shown


def _unused(name: str, grants: Grants, offers: Offers) -> str:
    if reason := grants.withheld_keys.get(name):
        return reason
    if access := grants.served.get(Target(COMPATIBLE)):
        url_name = access.connection.names["base_url"]
        if name == LEGACY_KEY:
            return f"it goes only to OpenAI or with {LEGACY_URL}, and the endpoint is {url_name}"
        if name == LEGACY_URL:
            return f"{url_name} wins" if url_name in offers else f"its value is passed as {url_name}"
    return "no declared model uses it"
