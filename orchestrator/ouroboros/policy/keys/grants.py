"""Decides which providers a run may call."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.errors import SettingsError
from orchestrator.ouroboros.policy.checkout import CheckoutFacts
from orchestrator.ouroboros.policy.decisions import Decision
from orchestrator.ouroboros.policy.keys.access import Access, open_access
from orchestrator.ouroboros.policy.keys.connections import Connection, Offers, Rows, connection_rows, find_connection
from orchestrator.ouroboros.policy.providers import COMPATIBLE, CONNECTIONS, LOCAL, OPENROUTER, Table, key_names
from orchestrator.ouroboros.policy.settings import disclose_grants
from orchestrator.ouroboros.policy.slots import (
    CLAUDE_SLOTS,
    LOCAL_FLAGS,
    MAIN,
    RETIRED,
    SEARCH_BACKEND,
    SERVER_DEFAULT,
    Target,
    get_declared_slots,
    parse_target,
    split_models,
)
from orchestrator.ouroboros.policy.values import is_off, is_on, text
from orchestrator.text import one_line

_ONLY_KEY = "the only key, to which the server moves its default slots"
_ANTHROPIC = Target("anthropic")
# Each target, with the reasons for which it is required.
_Requirements = dict[Target, list[str]]


@dataclass(frozen=True)
class Grants:
    """Each `required` target is either `served` or has a reason in `unserved`.

    `withheld_keys` has the reason for each key setting whose value is meant for another host than its provider's.
    """

    table: Table = field(repr=False)
    slots: Mapping[str, str]
    required: Mapping[Target, Sequence[str]]
    served: Mapping[Target, Access]
    unserved: Mapping[Target, str]
    withheld_keys: Mapping[str, str]
    rows: Rows = field(repr=False)

    @property
    def accesses(self) -> list[Access]:
        return list(self.served.values())

    def narrow(self, effective: Mapping[str, Any], facts: CheckoutFacts) -> "Grants":
        """Keep the providers that the checkout's effective models use. No provider is gained or moved."""
        slots = facts.get_slots()
        if MAIN not in slots:
            return self
        required = _find_requirements(slots, effective, self.table)
        if declarers := _find_claude_declarers(effective, facts.setting_names):
            required.setdefault(_ANTHROPIC, []).extend(declarers)
        served = {target: access for target, access in self.served.items() if target in required}
        unserved = {target: self.unserved.get(target, "it was not granted") for target in required.keys() - served}
        narrowed = replace(self, slots=slots, required=required, served=served, unserved=unserved)
        if (main := get_main_target(slots, effective)) not in served:
            raise _make_unserved_error(main, narrowed, ())
        return narrowed

    def disclose(self) -> dict[str, Any]:
        connections = [access.connection for access in self.accesses]
        values = {each.names[role]: value for each in connections for role, value in each.values.items()}
        return disclose_grants(self.slots, values, self.table)

    def list_decisions(self) -> list[Decision]:
        decisions = []
        for target, declarers in self.required.items():
            reason = declarers[0] + (f" and {len(declarers) - 1} more" if len(declarers) > 1 else "")
            if access := self.served.get(target):
                reason += f"; calls go to {access.route.upstream}{_describe_credentials(access)}"
                decisions.append(Decision("provider", str(target), "granted", reason))
            else:
                decisions.append(Decision("provider", str(target), "dropped", f"{reason}, but {self.unserved[target]}"))
        return decisions


def grant_providers(
    effective: Mapping[str, Any], offers: Offers, table: Table, withheld_keys: Mapping[str, str]
) -> Grants:
    """Grant what any version of the server could need. `Grants.narrow` then fits that to one checkout.

    Args:
        effective: the run's settings over its environment.
        offers: the credentials from any source.
        table: the providers that the gateway can route.
        withheld_keys: why each of these key settings may not go to its provider.
    """
    slots = get_declared_slots(effective, RETIRED)
    _refuse_unknown_providers(slots, table)
    required = _find_requirements(slots, effective, table)
    rows = connection_rows(offers[CONNECTIONS].value) if CONNECTIONS in offers else {}
    usable: dict[Target, Connection] = {}
    unserved = {}
    for target in required:
        connection = find_connection(target, table, offers, rows)
        if obstacle := _find_obstacle(connection, withheld_keys):
            unserved[target] = obstacle
        elif connection:
            usable[target] = connection
    main = get_main_target(slots, effective)
    remote = [target for target in usable if target.kind != LOCAL]
    is_main_movable = main == Target(OPENROUTER) and main not in usable
    if is_main_movable and not remote and (only := _find_only_direct_key(table, offers, rows, withheld_keys)):
        remote = [only.target]
        usable[only.target] = only
        required[only.target] = [_ONLY_KEY]
    has_one_direct_provider = len(remote) == 1 and table[remote[0].kind].direct
    if declarers := _find_claude_declarers(effective, CLAUDE_SLOTS):
        if _ANTHROPIC not in required:
            connection = find_connection(_ANTHROPIC, table, offers, rows)
            if obstacle := _find_obstacle(connection, withheld_keys):
                unserved[_ANTHROPIC] = obstacle
            elif Target(OPENROUTER) in unserved and has_one_direct_provider:
                unserved[_ANTHROPIC] = f"with a second key the server would not move its default slots to {remote[0]}"
            elif connection:
                usable[_ANTHROPIC] = connection
        required.setdefault(_ANTHROPIC, []).extend(declarers)
    served = {target: open_access(connection, effective) for target, connection in usable.items()}
    grants = Grants(table, slots, required, served, unserved, withheld_keys, rows)
    if main not in served and not (is_main_movable and has_one_direct_provider):
        raise _make_unserved_error(main, grants, offers.keys() & key_names(table))
    return grants


def get_main_target(slots: Mapping[str, str], effective: Mapping[str, Any]) -> Target:
    if is_on(effective.get("USE_LOCAL_MAIN")):
        return Target(LOCAL)
    return parse_target(slots.get(MAIN, SERVER_DEFAULT))


def _refuse_unknown_providers(slots: Mapping[str, str], table: Table) -> None:
    for name, models in slots.items():
        for target in map(parse_target, split_models(models)):
            if target.kind not in table:
                raise SettingsError(
                    f"{name} names the provider {one_line(target.kind, 40)}, which the gateway cannot route",
                    details={"known": ", ".join(table)},
                    hint="another model, or a [[providers]] row if it is an HTTP API that takes a key",
                )


def _find_requirements(slots: Mapping[str, str], effective: Mapping[str, Any], table: Table) -> _Requirements:
    required: _Requirements = {}
    for name, models in slots.items():
        for target in dict.fromkeys(map(parse_target, split_models(models))):
            required.setdefault(target, []).append(f"declared by {name}")
    for flag in LOCAL_FLAGS:
        if is_on(effective.get(flag)):
            required.setdefault(Target(LOCAL), []).append(f"declared by {flag}")
    if (backend := text(effective.get(SEARCH_BACKEND)).lower()) in table:
        required.setdefault(Target(backend), []).append(f"declared by {SEARCH_BACKEND}")
    return required


def _find_claude_declarers(effective: Mapping[str, Any], known_names: Collection[str]) -> list[str]:
    if CLAUDE_SLOTS[0] not in known_names:
        return []
    return [f"declared by {name}, if the checkout reads it" for name in CLAUDE_SLOTS if text(effective.get(name))]


def _find_obstacle(connection: Connection | None, withheld_keys: Mapping[str, str]) -> str:
    """Return why `connection` cannot be called, or ""."""
    if connection is None:
        return f"it is off or missing in {CONNECTIONS}"
    if connection.lacks:
        return f"{connection.lacks} is not set"
    key_name = connection.names.get("api_key", "")
    # A compatible endpoint is the other host that such a key is meant for.
    if key_name in withheld_keys and connection.provider.name != COMPATIBLE:
        return f"{key_name} is withheld: {withheld_keys[key_name]}"
    return ""


def _find_only_direct_key(
    table: Table, offers: Offers, rows: Rows, withheld_keys: Mapping[str, str]
) -> Connection | None:
    """A key that the caller gave outranks any that the host happens to export."""
    given = {name: offer for name, offer in offers.items() if offer.source != "host"}
    direct_targets = [Target(provider.name) for provider in table.values() if provider.direct]
    for candidates in given, offers:
        keyed = [
            target
            for target in direct_targets
            if not _find_obstacle(find_connection(target, table, candidates, rows), withheld_keys)
        ]
        if keyed:
            return find_connection(keyed[0], table, offers, rows) if len(keyed) == 1 else None
    return None


def _make_unserved_error(main: Target, grants: Grants, key_settings: Collection[str]) -> SettingsError:
    cause = f"{MAIN} is on {one_line(str(main), 80)}, but {grants.unserved.get(main, 'it names no single model')}"
    withheld = "; ".join(f"{name}: {reason}" for name, reason in grants.withheld_keys.items())
    other_model_hint = f"name a model that you have a key for: --set {MAIN}=PROVIDER::MODEL"
    hint = f"give that, or {other_model_hint}"
    if withheld:
        hint = (
            f"unset that base URL if the key is the provider's own, or {other_model_hint}\n"
            f"for that URL, use an {COMPATIBLE}:: model with OPENAI_COMPATIBLE_BASE_URL and OPENAI_COMPATIBLE_API_KEY"
        )
    elif not key_settings:
        hint += "\nwith no settings, one other provider's key is enough, such as ANTHROPIC_API_KEY"
    return SettingsError(
        cause if grants.served else f"no usable model provider: {cause}",
        details={"keys found": ", ".join(sorted(key_settings)), **({"withheld": withheld} if withheld else {})},
        hint=hint,
    )


def _describe_credentials(access: Access) -> str:
    connection = access.connection
    if connection.provider.name == COMPATIBLE and not access.route.headers:
        return f" with no key, as {connection.names['api_key']} is not set"
    remarks = f" with a token from {access.route.exchange.url}" if access.route.exchange else ""
    if is_off(connection.values.get("verify_ssl_certs")):
        remarks += "; the gateway verifies certificates all the same (see --ca-file)"
    return remarks
