"""A run's options on their way to a worker: the controller takes every secret out, and the worker puts its own in."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from orchestrator.errors import SettingsError
from orchestrator.network.proxy import CompanyProxy
from orchestrator.ouroboros.options import LaunchOptions, Policy
from orchestrator.ouroboros.policy import environment, settings_file
from orchestrator.ouroboros.policy.keys.access import AUTH_URL
from orchestrator.ouroboros.policy.keys.connections import is_given
from orchestrator.ouroboros.policy.keys.credentials import distinct_keys, handled_names, provider_keys
from orchestrator.ouroboros.policy.owner_secrets import find_setting_secrets
from orchestrator.ouroboros.policy.providers import CONNECTIONS, Table, provider_table
from orchestrator.ouroboros.policy.secrets import is_secret_name, without_secrets
from orchestrator.ouroboros.policy.settings import left_behind
from orchestrator.ouroboros.policy.settings_file import read_regular_file
from orchestrator.ouroboros.policy.slots import CLAUDE_SLOTS
from orchestrator.text import one_line

L = TypeVar("L", bound=LaunchOptions)


@dataclass(frozen=True)
class PortableOptions:
    """`stored` is the settings file less its secrets. A worker must find the values of `owed_set` and `owed_env`.

    If those include no provider's key, `open_choice` is set, and the worker brings whichever it has.
    """

    options: dict[str, Any]
    file: Path | None
    file_sha256: str
    live: bool
    keyed: bool
    stored: dict[str, Any]
    overrides: dict[str, Any]
    env: dict[str, str | None]
    owed_set: frozenset[str]
    owed_env: frozenset[str]
    not_from_file: frozenset[str]
    open_choice: bool
    owes_proxy: bool
    authorities: bytes

    @classmethod
    def of(cls, options: LaunchOptions, *, needs_keys: bool = True) -> Self:
        policy, network = options.policy, options.network
        table, file = provider_table(policy.providers), options.paths.settings or policy.from_live
        handled = handled_names(table)
        granted = _granted(policy, options.paths.settings) if needs_keys else set()
        raw = read_regular_file(file) if file else b""
        whole = stored = settings_file.parse(raw, file) if file else {}
        if policy.from_live:
            wanted = {*handled, *CLAUDE_SLOTS}
            stored = {name: value for name, value in whole.items() if name in wanted or not left_behind(name, value)}
        keys = distinct_keys((whole, policy.set, policy.env, os.environ), table)
        env = {**_inherited(policy, handled, keys), **policy.env}

        def get_public_settings(values: Mapping[str, Any]) -> dict[str, Any]:
            public = _remove_secrets(values, table)
            return {name: value for name, value in public.items() if not find_setting_secrets(name, value, handled)}

        def get_owed_names(values: Mapping[str, Any], public: Mapping[str, Any]) -> frozenset[str]:
            hidden = values.keys() - public.keys()
            return frozenset(hidden - handled | hidden & granted)

        # A bare name stands for the host's value, which for a secret has to be the worker's to find.
        env |= {name: os.environ.get(name, "?") for name in env if env[name] is None and is_secret_name(name)}
        settings = {**stored, **policy.set}
        owed_set = get_owed_names(settings, get_public_settings(settings))
        owed_env = get_owed_names(env, _remove_secrets(env, table)) - (owed_set & handled)
        owes_proxy = bool((proxy := CompanyProxy.chosen(network.proxy or "none")) and "@" in proxy.url)
        if_set = options.values(worker="controller if set") | {"proxy": None if owes_proxy else network.proxy}
        return cls(
            options=options.values(worker="controller") | {name: value for name, value in if_set.items() if value},
            file=file,
            file_sha256=settings_file.sha256(raw),
            live=policy.from_live is not None,
            keyed=len(get_public_settings(whole)) < len(whole),
            stored=get_public_settings(stored),
            overrides=get_public_settings(policy.set),
            env=_remove_secrets(env, table),
            owed_set=owed_set,
            owed_env=owed_env,
            not_from_file=frozenset(policy.set),
            open_choice=handled.isdisjoint(owed_set | owed_env),
            owes_proxy=owes_proxy,
            authorities=network.ca_file.read_bytes() if network.ca_file else b"",
        )

    def here(self, own: L, folder: Path) -> L:
        """The run's options on this worker, whose settings are `own`. Its keys stay in memory; `folder` gets none."""
        found = self._values(own)
        if missing := sorted((self.owed_set | self.owed_env) - found.keys()):
            same = f", or put the controller's {self.file} there" if self.keyed else ""
            raise SettingsError(
                f"it has no value for {one_line(', '.join(missing))}, and no secret is sent to a worker",
                hint=f"export that where the worker starts, or name a file with ORCHESTRATOR_SETTINGS{same}",
            )
        if self.owes_proxy and not CompanyProxy.chosen(own.network.proxy):
            raise SettingsError(
                "it has no proxy, and one with a password is not sent to a worker",
                hint="export ORCHESTRATOR_PROXY or HTTPS_PROXY where the worker starts",
            )
        spoken_for = {name for name, value in (self.env | self.stored | self.overrides).items() if is_given(value)}
        brought = handled_names(provider_table(self.options["providers"])) & found.keys() - spoken_for
        names = self.owed_set | (brought if self.open_choice else set())
        local: dict[str, Any] = {
            "set": self.overrides | {name: found[name] for name in sorted(names)},
            "env": self.env | {name: _as_text(found[name]) for name in sorted(self.owed_env)},
            **dict.fromkeys(("settings", "from_live", "repo", "snapshot")),
            "pass_env": (),
        }
        if self.file:
            copy = local["from_live" if self.live else "settings"] = folder / "settings.json"
            copy.write_bytes(settings_file.serialise(self.stored))
        if self.authorities:
            bundle = local["ca_file"] = folder / "authorities.pem"
            bundle.write_bytes(
                self.authorities + b"\n" + (own.network.ca_file.read_bytes() if own.network.ca_file else b"")
            )
        return own.replace(**self.options | local)

    def _values(self, own: LaunchOptions) -> dict[str, Any]:
        """All that this worker could fill a secret in from. A later source wins."""
        same: dict[str, Any] = {}
        with suppress(SettingsError):
            if self.file and settings_file.sha256(raw := read_regular_file(self.file)) == self.file_sha256:
                same = {k: v for k, v in settings_file.parse(raw, self.file).items() if k not in self.not_from_file}
        file = own.paths.settings or own.policy.from_live
        sources = (
            same,
            os.environ,
            own.policy.env,
            settings_file.parse(read_regular_file(file), file) if file else {},
            own.policy.set,
        )
        return {name: value for source in sources for name, value in source.items() if is_given(value)}


def _remove_secrets(values: Mapping[str, Any], table: Table) -> dict[str, Any]:
    return {name: value for name, value in without_secrets(values).items() if not provider_keys({name: value}, table)}


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _granted(policy: Policy, settings: Path | None) -> set[str]:
    """The credentials that a run on this host would use. A controller need not have any."""
    env = {name: value for name, value in policy.env.items() if value is not None or name in os.environ}
    try:
        plan = policy.model_copy(update={"env": env}).plan(settings)
    except SettingsError as error:
        if "keys found" not in error.details:
            raise
        return set()
    return {*plan.grants["granted"], *({CONNECTIONS} & plan.settings.keys())}


def _inherited(policy: Policy, handled: frozenset[str], keys: set[str]) -> dict[str, str]:
    """The controller's variables that a run on its own host would heed."""

    def passes(name: str, value: str) -> bool:
        why_not = environment.withheld(
            name, value, patterns=policy.pass_env, allow_secret=policy.allow_secret, authoritative=False
        )
        return not why_not and not any(key in value for key in keys)

    return {
        name: value for name, value in os.environ.items() if name in handled or name == AUTH_URL or passes(name, value)
    }
