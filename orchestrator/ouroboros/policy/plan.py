"""Everything that a sandbox will be told, worked out before anything starts."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from orchestrator.errors import SettingsError
from orchestrator.network.route import Route
from orchestrator.ouroboros.policy import environment, settings_file
from orchestrator.ouroboros.policy.checkout import CheckoutFacts
from orchestrator.ouroboros.policy.decisions import ALLOWED, Decision
from orchestrator.ouroboros.policy.keys.access import AUTH_URL, routes_of
from orchestrator.ouroboros.policy.keys.connections import Source
from orchestrator.ouroboros.policy.keys.credentials import (
    SHORTEST_DISTINCT_KEY,
    Credentials,
    distinct_keys,
    find_withheld_keys,
    granted_keys,
    handled_names,
    provider_keys,
    shown_settings,
)
from orchestrator.ouroboros.policy.keys.grants import Grants, get_main_target, grant_providers
from orchestrator.ouroboros.policy.owner_secrets import MCP_SERVERS, can_be_secret, find_setting_secrets
from orchestrator.ouroboros.policy.providers import LOCAL, Provider, Table, provider_table
from orchestrator.ouroboros.policy.secrets import secrets_among
from orchestrator.ouroboros.policy.settings import CONTEXT_MARKER, CONTEXT_MODE, left_behind, overridden
from orchestrator.ouroboros.policy.slots import (
    CLAUDE_SLOTS,
    STRUCTURED,
    parse_target,
    read_slots,
    remove_rows,
    split_models,
)
from orchestrator.ouroboros.policy.values import is_on, text
from orchestrator.text import one_line


@dataclass(frozen=True)
class Plan:
    """The settings, variables and provider routes that a server receives.

    `settings` and `env` contain no provider key, but may contain a secret that the caller allowed by name.

    Attributes:
        settings: The content of the sandbox's settings file.
        source_sha256: The digest of the caller's settings file, or "" without one.
        env: The server's environment variables.
        secrets: The secret values that no sandbox may read. Do not log them.
        warnings: A message for each input that was omitted.
    """

    settings: Mapping[str, Any] = field(repr=False)
    source_sha256: str  # of the caller's file; "" without one
    env: Mapping[str, str] = field(repr=False)
    secrets: frozenset[str] = field(repr=False)  # those in the caller's file or granted, which no sandbox may read
    keyed_file: bool  # the caller's file holds one of them
    allowed_secrets: frozenset[str]  # the names of the settings that may hold one all the same
    warnings: tuple[str, ...]  # each names an input that is left out
    _inputs: tuple[Decision, ...] = field(repr=False)
    _grants: Grants = field(repr=False)
    _credentials: Credentials = field(repr=False)

    @cached_property
    def settings_bytes(self) -> bytes:
        return settings_file.serialise(self.settings)

    @property
    def settings_sha256(self) -> str:
        return settings_file.sha256(self.settings_bytes)

    @property
    def effective(self) -> dict[str, Any]:
        return _effective(self.settings, self.env)

    @property
    def routes(self) -> tuple[Route, ...]:
        return routes_of(self._grants.accesses)

    @property
    def slots(self) -> Mapping[str, str]:
        """The models of each slot. Until `narrow`, one that is left to the server has `SERVER_DEFAULT`."""
        return self._grants.slots

    @property
    def grants(self) -> Mapping[str, Any]:
        """In the shape of `isolated_credential_grants`, with fingerprints of the real values."""
        return self._grants.disclose()

    @property
    def decisions(self) -> tuple[Decision, ...]:
        return (*self._grants.list_decisions(), *self._inputs)

    @property
    def env_names(self) -> dict[str, list[str]]:
        dropped = {decision.name for decision in self._inputs if decision.kind == "env"} - self.env.keys()
        return {"passed": sorted(self.env), "dropped": sorted(dropped)}

    @property
    def publishable_settings(self) -> dict[str, Any]:
        """The settings that a manifest may show. An MCP row is a command line, in which anything can be a secret."""
        private_names = {*self.allowed_secrets, MCP_SERVERS}
        return {name: value for name, value in self.settings.items() if not (name in private_names and value)}

    def narrow(self, facts: CheckoutFacts) -> "Plan":
        """Take the checkout's effective models, and drop each provider that none of them uses.

        Raises:
            SettingsError: the checkout takes a setting for a secret, or its main model has no granted provider.
        """
        exempt = {*self.allowed_secrets, *handled_names(self._grants.table), *CLAUDE_SLOTS}
        secret_names = set(facts.custom_secrets) - exempt
        _refuse_owner_secrets([name for name in secret_names if can_be_secret(self.settings.get(name))])
        grants = self._grants.narrow(self.effective, facts)
        if grants.served.keys() == self._grants.served.keys():
            return replace(self, _grants=grants)
        old_settings, old_env = _get_sandbox_credentials(self._grants, self._credentials)
        new_settings, new_env = _get_sandbox_credentials(grants, self._credentials)
        settings = {name: value for name, value in self.settings.items() if name not in old_settings} | new_settings
        env = {name: value for name, value in self.env.items() if name not in old_env} | new_env
        return replace(self, settings=settings, env=env, _grants=grants)

    def pin_slots(self, slots: Mapping[str, str]) -> "Plan":
        """Write the models `slots` into the settings. The grants stay as they are."""
        named = {name: models for name, models in slots.items() if name not in CLAUDE_SLOTS}
        merged = {name: models for name, models in {**self.slots, **named}.items() if models}
        return replace(self, settings={**self.settings, **slots}, _grants=replace(self._grants, slots=merged))


def make_plan(
    *,
    settings_path: Path | None,
    from_live: Path | None,
    overrides: Mapping[str, Any],
    env: Mapping[str, str | None],
    pass_env: Sequence[str],
    allow_secret: Collection[str],
    authoritative: bool,
    expected_sha256: str | None,
    host_env: Mapping[str, str],
    providers: Sequence[Provider] = (),
    read: Callable[[Path], bytes] = settings_file.read_regular_file,
) -> Plan:
    """Apply the whole policy. Raises `SettingsError`; touches nothing but `read`."""
    if settings_path and from_live:
        raise SettingsError("--settings and --from-live exclude each other", hint="--set changes single keys")
    table = provider_table(providers)
    handled = handled_names(table)
    expected = settings_file.checked_digest(expected_sha256, authoritative)
    stored, source_sha256 = _load(settings_path or from_live, expected, read)
    overrides = settings_file.checked_overrides(overrides)
    named = environment.named_by_caller(env, host_env)
    keys = distinct_keys((stored, overrides, named, host_env), table)

    settings, decisions = _choose_settings(stored, overrides, handled, live=from_live is not None)
    passed = {name: value for name, value in named.items() if name not in handled}
    decisions += [Decision("env", name, "passed", "named by the caller") for name in passed]
    inherited = {name: value for name, value in host_env.items() if name not in named}
    for name, value in inherited.items():
        if name in handled and not authoritative:
            continue
        reason = environment.withheld(
            name, value, patterns=pass_env, allow_secret=allow_secret, authoritative=authoritative
        )
        if name in handled:
            reason = environment.AUTHORITATIVE
        if not reason and _holds(value, keys):
            reason = "it holds a provider's key"
        if not reason:
            passed[name] = value
        decisions.append(Decision("env", name, "dropped" if reason else "passed", reason or ALLOWED))
    _refuse_copied_keys({**settings, **passed}, keys)

    warnings = _remove_unroutable_rows(settings, _effective(settings, passed), table)
    decisions += [Decision("setting", name, "passed", warning) for name, warning in warnings.items()]

    exported = {} if authoritative else inherited
    sources: dict[Source, Mapping[str, Any]] = {"settings": {**stored, **overrides}, "env": named, "host": exported}
    credentials = Credentials.among(table, sources)
    effective = {AUTH_URL: exported.get(AUTH_URL), **_effective(settings, passed)}
    _refuse_unreadable_budget(effective)
    grants = grant_providers(effective, credentials.offers, table, find_withheld_keys(table, sources, host_env))
    shown, shown_env = _get_sandbox_credentials(grants, credentials)
    _refuse_copied_keys(shown, keys)
    decisions += credentials.decisions(shown, grants)
    settings |= shown
    passed |= shown_env
    if get_main_target(grants.slots, effective).kind == LOCAL and not is_on(effective.get("USE_LOCAL_MAIN")):
        settings["USE_LOCAL_MAIN"] = True
        decisions.append(Decision("setting", "USE_LOCAL_MAIN", "passed", "turned on, as the main model is local"))
    for target, reason in grants.unserved.items():
        if any(name in reason for name in grants.withheld_keys):
            warnings[str(target)] = f"no call can go to {target}, since {reason}"

    held = {name: found for name, value in settings.items() if (found := find_setting_secrets(name, value, handled))}
    _refuse_owner_secrets(held.keys() - allow_secret)
    in_file = _find_file_secrets(stored, handled).difference(*held.values()) | provider_keys(stored, table)
    return Plan(
        settings=settings,
        source_sha256=source_sha256,
        env=dict(sorted(passed.items())),
        secrets=frozenset(in_file | granted_keys(grants)),
        keyed_file=bool(in_file),
        allowed_secrets=frozenset(name for name in allow_secret if name in settings and name not in handled),
        warnings=tuple(warnings.values()),
        _inputs=tuple(sorted(decisions, key=lambda decision: (decision.kind == "env", decision.name))),
        _grants=grants,
        _credentials=credentials,
    )


def _get_sandbox_credentials(grants: Grants, credentials: Credentials) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the settings and the variables that stand for the granted credentials in a sandbox."""
    offers = credentials.offers
    settings = shown_settings(grants, offers)
    env = {name: str(settings[name]) for name in offers if name in settings and offers[name].source != "settings"}
    for access in grants.accesses:
        env |= access.env
    return settings, env


def _remove_unroutable_rows(settings: dict[str, Any], effective: Mapping[str, Any], table: Table) -> dict[str, str]:
    """Remove from the structured slots each row whose provider has no route. Returns a warning for each slot."""

    def is_unroutable(model: str) -> bool:
        return parse_target(model).kind not in table

    warnings = {}
    for name, slot in read_slots(effective, ()).items():
        if name in STRUCTURED and (models := [*filter(is_unroutable, split_models(slot))]):
            settings[name] = remove_rows(effective[name], is_unroutable)
            warnings[name] = f"{name} is passed without {_listed(models)}, which the gateway cannot route"
    return warnings


def _find_file_secrets(stored: Mapping[str, Any], provider_names: Collection[str]) -> set[str]:
    """Return the values to keep out of data roots and snapshots. A short custom value may be a common word."""
    found = (secret for name, value in stored.items() for secret in find_setting_secrets(name, value, provider_names))
    return secrets_among(stored) | {secret for secret in found if len(secret) >= SHORTEST_DISTINCT_KEY}


def _load(path: Path | None, expected: str, read: Callable[[Path], bytes]) -> tuple[dict[str, Any], str]:
    if path is None:
        if expected:
            raise SettingsError("expected_settings_sha256 requires a settings file")
        return {}, ""
    digest = settings_file.sha256(raw := read(path))
    if expected and digest != expected and len(raw) <= settings_file.MAX_BYTES:
        raise SettingsError(
            "the settings file has changed: it does not have the expected digest",
            details={"file": str(path), "expected": expected, "found": digest},
        )
    return settings_file.parse(raw, path), digest


def _choose_settings(
    stored: Mapping[str, Any],
    overrides: Mapping[str, Any],
    handled: Collection[str],
    *,
    live: bool,
) -> tuple[dict[str, Any], list[Decision]]:
    """All settings but the credentials."""
    given = {name: value for name, value in {**stored, **overrides}.items() if name not in handled}
    dropped = {name: environment.RESERVED_REASON for name in given if name in environment.RESERVED}
    if live:
        filtered = [name for name in given if name not in overrides and name not in CLAUDE_SLOTS]
        dropped |= {name: why for name in filtered if (why := left_behind(name, given[name]))}
    kept = {name: value for name, value in given.items() if name not in dropped}
    settings = overridden(kept, {name: value for name, value in overrides.items() if name in kept})
    decisions = [Decision("setting", name, "dropped", why) for name, why in dropped.items()]
    for name, value in settings.items():
        why = "set by the caller" if name in overrides else ALLOWED if live else "as written"
        if name in (CONTEXT_MODE, CONTEXT_MARKER) and value != given.get(name):
            why = f"as {value!r}, the server's normal form of the context pair"
        decisions.append(Decision("setting", name, "passed", why))
    return settings, decisions


def _effective(settings: Mapping[str, Any], env: Mapping[str, str]) -> dict[str, Any]:
    """The server's precedence: a value in the file that is not empty, then the environment's."""
    return {**env, **{name: value for name, value in settings.items() if value is not None and value != ""}}


def _refuse_unreadable_budget(effective: Mapping[str, Any]) -> None:
    """The server would put its default in the place of a limit that it cannot read."""
    for name in "TOTAL_BUDGET", "OUROBOROS_PER_TASK_COST_USD":
        if (value := text(effective.get(name))) and not re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", value):
            raise SettingsError(f"{name} must be a plain number of dollars, such as 12.5, not {one_line(value, 20)}")


def _holds(content: str, keys: Iterable[str]) -> bool:
    return any(key in content for key in keys)


def _refuse_copied_keys(values: Mapping[str, Any], keys: Collection[str]) -> None:
    if _holds("\n".join(map(text, values.values())), keys):
        names = [name for name, value in values.items() if _holds(text(value), keys)]
        raise SettingsError(
            f"{_listed(names)} holds a copy of a provider's key, and no real key enters a sandbox",
            hint="give the key only under the provider's own name; the gateway adds it to each call",
        )


def _refuse_owner_secrets(names: Collection[str]) -> None:
    if names:
        flags = " ".join(f"--allow-secret {name}" for name in sorted(names))
        raise SettingsError(
            f"the settings hold an owner's secret, which every task could read: {_listed(names)}",
            details={"note": "the server takes each upper-case name that is not one of its settings for a secret"},
            hint=f"remove it, use --from-live, or let it in with {one_line(flags, 400)}",
        )


def _listed(names: Iterable[str]) -> str:
    return one_line(", ".join(sorted(names)), 400)
