"""The options of an Ouroboros server: its code, settings, variables and keys."""

import os
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator

from orchestrator.errors import InputError
from orchestrator.image.clone.source import Untracked
from orchestrator.options import SandboxOptions
from orchestrator.options.fields import Group, Items, OptionalLocation, Pairs, checked_path, option
from orchestrator.ouroboros import presets
from orchestrator.ouroboros.policy.keys.credentials import distinct_keys
from orchestrator.ouroboros.policy.plan import Plan, make_plan
from orchestrator.ouroboros.policy.providers import CONNECTIONS, Provider, key_names, provider_table


class Policy(Group, frozen=True, title="Server settings"):
    """Options that select the settings, variables and keys that a server receives."""

    from_live: OptionalLocation = option(
        None, "An owner's live settings file, read through the allowlist.", "effect", "converted"
    )
    set: Pairs[Any] = option(
        {}, "KEY=VALUE: a server setting that overrides the file.", "effect", "converted", repr=False
    )
    env: Pairs[str | None] = option(
        {}, "NAME[=VALUE]: a variable for the server; without a value, the host's.", "effect", "converted", repr=False
    )
    pass_env: Items[str] = option((), "Pattern of host variables to pass, such as 'MYBENCH_*'.", "effect", "converted")
    allow_secret: Items[str] = option((), "A secret setting that tasks may read.", "effect")
    providers: Items[Provider] = option((), "Additional rows for the table of providers.", "value")
    preset: Literal["terminal-bench", "none"] | None = option(
        None, "Defaults for unset server settings. For task directories it is `terminal-bench`.", "value"
    )

    def task_variables(self) -> dict[str, str | None]:
        """Return `env` for a task's `${NAME}` references. Provider keys, and variables containing one, are None."""
        table = provider_table(self.providers)
        resolved = {name: os.environ.get(name) if value is None else value for name, value in self.env.items()}
        defined = {name: value for name, value in resolved.items() if value is not None}
        keys = distinct_keys((self.set, defined, os.environ), table)
        copies = [name for name, value in defined.items() if any(key in value for key in keys)]
        return {**defined, **dict.fromkeys([*key_names(table), CONNECTIONS, *copies])}

    def plan(
        self,
        settings: Path | None,
        *,
        authoritative: bool = False,
        expected_sha256: str | None = None,
    ) -> Plan:
        """What a server would be given, with the host's environment as it is now."""
        make = partial(
            make_plan,
            settings_path=settings,
            from_live=self.from_live,
            env=self.env,
            pass_env=self.pass_env,
            allow_secret=self.allow_secret,
            authoritative=authoritative,
            expected_sha256=expected_sha256,
            host_env=os.environ,
            providers=self.providers,
        )
        plan = make(overrides=self.set)
        if self.preset != "terminal-bench":
            return plan
        return make(overrides={**presets.get_default_settings(plan.effective), **self.set})


def _check_snapshot_reference(reference: str) -> str:
    checked_path(reference)
    return reference


class CodeChoice(Group, frozen=True, title="Server inputs"):
    """Options that select the code that a server runs."""

    snapshot: Annotated[str, AfterValidator(_check_snapshot_reference)] | None = option(
        None, "A snapshot's name or file, instead of a clone.", "effect", "converted"
    )
    untracked: Untracked = option("refuse", "What to do with the clone's untracked files.", "effect")


class Paths(Group, frozen=True, title="Server inputs"):
    """The paths of the clone and the settings file of a run."""

    repo: OptionalLocation = option(None, "The Ouroboros clone.", "effect", "converted")
    settings: OptionalLocation = option(None, "The run's own settings file, used as written.", "effect", "converted")


class Options(CodeChoice, Policy, SandboxOptions):
    """Configure an `IsolatedServer` with keyword arguments, as in `Options(memory="2g")`.

    It accepts every field of `SandboxOptions`, `Policy` and `CodeChoice`.

    Raises:
        InputError: An option is unknown or invalid.
    """

    @property
    def policy(self) -> Policy:
        return self.extract_group(Policy)

    @property
    def code(self) -> CodeChoice:
        return self.extract_group(CodeChoice)


class LaunchOptions(Paths, Options):
    """`Options`, plus the paths of the clone and the settings file."""

    alternatives = (("repo", "snapshot"), ("settings", "from_live"))

    @property
    def paths(self) -> Paths:
        return self.extract_group(Paths)

    def find_clone(self) -> Path:
        """Return the directory of the clone or snapshot. An exported snapshot is imported first."""
        if self.code.snapshot:
            # Imported lazily, because `plan` uses these options and must not load the Docker SDK.
            from orchestrator.snapshots.snapshot import Snapshot

            return Snapshot.open(self.code.snapshot, self).path
        if self.paths.repo is None:
            raise InputError("no clone was named", hint="--repo DIR, or --snapshot NAME")
        return self.paths.repo
