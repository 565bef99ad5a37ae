"""Copies an owner's live settings through the allowlist, and discloses the credentials in a copy."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from orchestrator.ouroboros.policy.decisions import NOT_ALLOWED
from orchestrator.ouroboros.policy.keys.connections import find_redirect
from orchestrator.ouroboros.policy.providers import (
    COMPATIBLE,
    CONNECTIONS,
    LEGACY_KEY,
    LEGACY_URL,
    OPENROUTER,
    Table,
    credential_names,
    provider_table,
)
from orchestrator.ouroboros.policy.secrets import is_secret_name, secrets_in
from orchestrator.ouroboros.policy.slots import (
    RETIRED,
    SEARCH_BACKEND,
    SERVER_DEFAULT,
    SLOTS_WITH_DEFAULT,
    STRUCTURED,
    Target,
    get_declared_slots,
    parse_target,
    split_models,
)
from orchestrator.ouroboros.policy.values import is_off, text, unpacked

CONTEXT_MODE, CONTEXT_MARKER = "OUROBOROS_CONTEXT_MODE", "OUROBOROS_CONTEXT_MODE_AUTO_LOW"
_ALLOWED_PREFIXES = ("OUROBOROS_MODEL", "OUROBOROS_EFFORT", "LOCAL_MODEL_")
_ALLOWED = frozenset(
    {
        *SLOTS_WITH_DEFAULT,
        SEARCH_BACKEND,
        *STRUCTURED,
        CONTEXT_MODE,
        CONTEXT_MARKER,
        "OUROBOROS_TASK_REVIEW_MODE",
        "OUROBOROS_REVIEW_ENFORCEMENT",
        "OUROBOROS_REVIEW_MAX_CYCLES",
        "OUROBOROS_PER_TASK_COST_USD",
        "TOTAL_BUDGET",
    }
)


def build_isolated_settings(
    live_cfg: Mapping[str, Any] | None, *, include_claude_sdk_defaults: bool = True, **overrides: Any
) -> dict[str, Any]:
    """Build a sandbox's settings from the settings of a live server.

    Args:
        live_cfg: The live settings. Only model, effort, review and budget settings are copied, with the credentials of
            the providers that the result uses.
        include_claude_sdk_defaults: Accepted for compatibility with Ouroboros' runner. It has no effect.
        **overrides: Settings that replace the copied ones. They are never filtered.

    Returns:
        The content of a settings file.
    """
    live = {str(name): value for name, value in (live_cfg or {}).items()}
    settings = overridden({name: value for name, value in live.items() if not left_behind(name, value)}, overrides)
    table = provider_table()
    targets = _find_targets(_get_slots_with_search(settings, table), table)
    if CONNECTIONS not in overrides and (rows := _select_connection_rows(live.get(CONNECTIONS), targets)):
        settings[CONNECTIONS] = json.dumps(rows, ensure_ascii=False) if isinstance(live[CONNECTIONS], str) else rows
    disabled = {target.kind for target, row in _index_rows(settings.get(CONNECTIONS)).items() if _is_off(target, row)}
    kinds = {target.kind for target in targets if not target.connection and target.kind in table} - disabled
    for name in _select_credential_names(kinds, table, live, overrides):
        if name not in overrides and live.get(name) not in (None, ""):
            settings[name] = live[name]
    return settings


def _get_slots_with_search(settings: Mapping[str, Any], table: Table) -> dict[str, str]:
    backend = text(settings.get(SEARCH_BACKEND)).lower()
    search = {SEARCH_BACKEND: f"{backend}::{SERVER_DEFAULT}"} if backend in table else {}
    return get_declared_slots(settings) | search


def _index_rows(connections: object) -> dict[Target, Mapping[str, Any]]:
    """Return the first row of each connection. Like the server, it passes over whatever is not a row."""
    rows: dict[Target, Mapping[str, Any]] = {}
    for row in listed if isinstance(listed := unpacked(connections), list) else ():
        if isinstance(row, dict):
            rows.setdefault(Target(text(row.get("kind")), text(row.get("name"))), row)
    return rows


def _is_off(target: Target, row: Mapping[str, Any]) -> bool:
    """Whether `row` switches off the connection in its provider's own settings."""
    return target.connection == "default" and is_off(row.get("enabled"))


def _select_connection_rows(connections: object, targets: Mapping[Target, object]) -> list[Mapping[str, Any]]:
    """Return the rows that a slot names. A row that is off, or only switches a provider on or off, loses its key."""
    selected: list[Mapping[str, Any]] = []
    for target, row in _index_rows(connections).items():
        if target in targets and not is_off(row.get("enabled")):
            selected.append(row)
        elif "enabled" in row and (target in targets or target.connection == "default"):
            selected.append({name: row[name] for name in ("kind", "name", "enabled")})
    return selected


def _select_credential_names(
    kinds: set[str], table: Table, live: Mapping[str, Any], overrides: Mapping[str, Any]
) -> list[str]:
    """Return the settings of the providers `kinds`. OPENAI_API_KEY is never separated from OPENAI_BASE_URL."""
    names = [name for kind in sorted(kinds) for name in table[kind].settings.values()]
    merged = {**live, **overrides}
    if not any(find_redirect(table["openai"], values) for values in (live, merged)):
        return names
    names = [name for name in names if name != LEGACY_KEY]
    is_pair_intact = overrides.keys().isdisjoint((LEGACY_KEY, LEGACY_URL))
    if is_pair_intact and COMPATIBLE in kinds and not text(merged.get(table[COMPATIBLE].settings["base_url"])):
        names += [LEGACY_KEY, LEGACY_URL]
    return names


def isolated_credential_grants(
    settings: Mapping[str, Any] | None, *, include_claude_sdk_defaults: bool = True
) -> dict[str, Any]:
    """Describe the credentials that settings require and contain, without their values.

    Args:
        settings: The server's settings.
        include_claude_sdk_defaults: Accepted for compatibility with Ouroboros' runner. It has no effect.

    Returns:
        A dict with the models of each provider in `providers`, the required setting names in `planned_keys`, and a
        fingerprint of each credential that is present in `granted`.
    """
    settings, table = settings or {}, provider_table()
    held = {name: settings[name] for name in credential_names(table) if text(settings.get(name))}
    return disclose_grants(get_declared_slots(settings), held, table)


def left_behind(name: str, value: object) -> str:
    """Why the allowlist does not copy a live setting, or "" if it does."""
    if is_secret_name(name) or secrets_in(name, value):
        return "an owner's secret"
    if name in RETIRED:
        return "a retired model slot"
    return "" if name in _ALLOWED or name.startswith(_ALLOWED_PREFIXES) else NOT_ALLOWED


def overridden(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`base` under `overrides`, with the context pair in the form that the server does not rewrite."""
    settings = {**base, **overrides}
    if CONTEXT_MODE in settings or CONTEXT_MARKER in settings:
        mode = text(settings.get(CONTEXT_MODE)).lower()
        # A stored "low" may have been the server's own choice, unless its marker denies that. An override never is.
        chosen = CONTEXT_MODE in overrides and CONTEXT_MARKER not in overrides
        chosen |= str(settings.get(CONTEXT_MARKER)).strip().lower() in {"false", "0", "off"}
        settings[CONTEXT_MODE] = mode if mode == "nano" or (mode == "low" and chosen) else "max"
        settings[CONTEXT_MARKER] = "false"
    return settings


def _find_targets(slots: Mapping[str, str], table: Table) -> dict[Target, set[str]]:
    """Return the models of `slots` by the target to which the server sends them."""
    targets: dict[Target, set[str]] = {}
    for model in (model for slot in slots.values() for model in split_models(slot)):
        target = parse_target(model)
        if target.kind not in table and target.kind != "claudexor":
            target = Target(OPENROUTER)
        targets.setdefault(target, set()).add(model)
    return targets


def disclose_grants(slots: Mapping[str, str], credentials: Mapping[str, Any], table: Table) -> dict[str, Any]:
    """Return upstream's record of the providers that `slots` use, with a fingerprint of each of `credentials`."""
    providers: dict[str, set[str]] = {}
    planned_keys: set[str] = set()
    for target, models in _find_targets(slots, table).items():
        providers.setdefault(target.kind, set()).update(models)
        planned_keys.update(table[target.kind].group if target.kind in table else ())
        planned_keys.update([CONNECTIONS] if target.connection else ())
    granted = {name: {"present": True, "fingerprint": fingerprint(credentials[name])} for name in sorted(credentials)}
    return {
        "schema": "ouroboros.benchmark.provider_credentials.v1",
        "declared_model_slots": dict(slots),
        "providers": {kind: sorted(providers[kind]) for kind in sorted(providers)},
        "planned_keys": sorted(planned_keys),
        "fail_open": False,
        "granted": granted,
    }


def fingerprint(value: object) -> str:
    return "sha256:" + hashlib.sha256(str(value).encode(errors="backslashreplace")).hexdigest()[:16]
