"""The containers of one of Harbor's trials, in our own types. Its calls block."""

import logging
import os
import posixpath
import shlex
import stat
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError
from requests import certs

from orchestrator.batch.attempt.check.verifier import workplace
from orchestrator.batch.tasks.harbor.config import EnvironmentTable
from orchestrator.batch.tasks.harbor.reader import read_environment
from orchestrator.batch.tasks.values import MAX_TIMEOUT
from orchestrator.environment.container import RUNTIME, Sink
from orchestrator.environment.environment import FILES, NOTHING_MORE, Additions, DiskVolume, Environment
from orchestrator.environment.spec import MAIN, NetworkPolicy
from orchestrator.environment.task import TaskEnvironment, Workplace
from orchestrator.errors import InputError, SandboxError
from orchestrator.files.tree import Tree
from orchestrator.harbor.keys import ProviderKey, allow_hint, routes_for
from orchestrator.harbor.substitution import Substitution
from orchestrator.network.certificates import read_authorities
from orchestrator.options import SandboxOptions
from orchestrator.options.fields import Group, Items, option
from orchestrator.sandbox.commands import Completed
from orchestrator.sandbox.launch import TRUST_VARIABLES

_STATE = f"{RUNTIME}/state"
_BUNDLE = f"{_STATE}/ca-bundle.pem"
_SYSTEM_BUNDLES = "/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"
_TABLE_KEYS = "docker_image", "cpus", "memory_mb", "storage_mb", "workdir", "env", "network_mode", "allowed_hosts"
_MAX_OUTPUT = 256 << 20


class PassedSecrets(Group, frozen=True):
    allow_secret: Items[str] = option((), "A variable whose real value the task may read.", "effect")


class EnvironmentOptions(PassedSecrets, SandboxOptions):
    """What `--ek` takes."""

    @property
    def secrets(self) -> PassedSecrets:
        return self.extract_group(PassedSecrets)

    def with_web_search(self) -> Self:
        """For a task with a public network, on which Harbor leaves an agent's web tools on."""
        return self.replace(web_search=True) if self.network.task_network == "public" else self


@dataclass(frozen=True)
class TrialKeys:
    """`keys` become placeholders. An agent that tries to take in one of the `refused` secrets fails."""

    keys: Sequence[ProviderKey] = ()
    refused: Sequence[ProviderKey] = ()


def _refuse(secret: ProviderKey) -> None:
    cause = f"the agent would take {secret.name} into the task, and the gateway cannot add it to a call"
    raise InputError(cause, hint=allow_hint(secret.name))


class TrialEnvironment:
    """Nothing that passes through it carries a provider's key into a container."""

    def __init__(self, options: SandboxOptions, keys: TrialKeys, log: logging.Logger) -> None:
        self.options, self._keys, self._log = options, keys, log
        self._routes, self._warned = routes_for(keys.keys), set[str]()
        self._substitution, self._guard = Substitution(keys.keys, self._note_use), Substitution(keys.refused, _refuse)
        self._task: TaskEnvironment | None = None
        self._trust: dict[str, str] = {}
        self._has_access, self._is_offline = True, False

    @property
    def inner(self) -> Environment:
        if not self._task:
            raise SandboxError("the environment has not been started")
        return self._task.inner

    def read(self, task: Path, folder: Path, table: Mapping[str, Any]) -> Workplace:
        """`table` is the task's `[environment]` as Harbor has settled it.

        Harbor itself limits the build's time, uploads the folder and runs the health check.
        """
        given = {key: table[key] for key in _TABLE_KEYS if table.get(key)}
        given |= {"env": self._substitution.variables(given.get("env", {})), "build_timeout_sec": MAX_TIMEOUT}
        try:
            settled = EnvironmentTable.model_validate(given)
        except ValidationError as error:
            faults = (f"{each['loc'][0] if each['loc'] else 'environment'}: {each['msg']}" for each in error.errors())
            raise InputError(f"task {task.name}: {'; '.join(faults)}") from None
        found = read_environment(task, folder, settled, Substitution(self._keys.keys).variables(os.environ))
        self._is_offline = found.environment.network != settled.baseline
        return replace(workplace(found, "", None), upload=None)

    def start(self, place: Workplace, start: Callable[[Workplace], TaskEnvironment] | None = None) -> None:
        """`start` is that of an agent which brings its own gateway."""
        if start:
            self._task = start(place)
            return
        self._task = TaskEnvironment.start(place, self.options, self._additions())
        if self.inner.gateway and self.inner.gateway.authority:
            named = [path for name, path in self.inner.service().env.items() if name in TRUST_VARIABLES]
            sources = shlex.join([f"{FILES}/ca.pem", f"{FILES}/roots.pem", *{*named, *_SYSTEM_BUNDLES}])
            self._task.as_root("sh", "-c", f'for each in {sources}; do cat "$each"; echo; done >{_BUNDLE}')
            self._trust = dict.fromkeys(TRUST_VARIABLES, _BUNDLE)

    def _additions(self) -> Additions:
        if not self._routes:
            return NOTHING_MORE
        # The variables hide the system's authorities, which an agent may install only later.
        roots = Path(certs.where()).read_bytes()  # type: ignore[attr-defined]
        roots += read_authorities(more) if (more := self.options.network.ca_file) else b""
        return Additions(
            self._routes, 0, [DiskVolume("", _STATE, writable=True)], {_STATE: 0o755}, {"roots.pem": roots}
        )

    def stop(self) -> None:
        if self._task:
            self._task.inner.stop()

    def stop_service(self, service: str) -> None:
        self.inner.service(service).container.hang_up()

    def set_model_access(self, is_open: bool) -> None:
        """A task with steps gets it back after each verifier."""
        if is_open != self._has_access and (gateway := self.inner.gateway):
            gateway.calls.begin(None, {}) if is_open else gateway.calls.forward_no_more()
        self._has_access = is_open

    def set_network(self, policy: NetworkPolicy) -> None:
        """A Compose file that keeps its services from the internet does so in every phase."""
        if not self._is_offline:
            self.inner.set_network(policy)

    def exec(
        self,
        command: str,
        *,
        service: str = MAIN,
        user: str | int | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] = {},
        timeout: float | None = None,
        on_output: Sink | None = None,
    ) -> Completed:
        """As under Harbor's Docker environment: in bash, or in sh in another service, with both streams as one."""
        if self._has_access:
            self._guard.variables({**env, "": command})
        variables = self._substitution.variables(env) | (self._trust if self._has_access and service == MAIN else {})
        argv = ["bash" if service == MAIN else "sh", "-c", f"exec 2>&1; {self._substitution.text(command)}"]
        return self.inner.exec(
            argv,
            user="" if user is None else user,
            env=variables,
            cwd=cwd,
            timeout=timeout or None,
            on_output=on_output,
            max_output=_MAX_OUTPUT,
            service=service,
        )

    def upload(self, source: Path, target: str) -> None:
        """As `docker cp`: it belongs to root, and a file that is sent to a folder keeps its name."""
        main = self.inner.service()
        found = main.container.ask("stat", path=main.absolute(target)).get("fields")
        if source.is_file() and (target.endswith("/") or (found and stat.S_ISDIR(found[0]))):
            target = posixpath.join(target, source.name)
        scratch, guard = self.inner.folder.path, self._guard if self._has_access else Substitution(())
        with guard.files(source, scratch), self._substitution.files(source, scratch) as keyless:
            self.inner.upload(keyless, target, user=0)

    def download(self, source: str, target: Path, service: str = MAIN) -> None:
        """A link that leads out of the folder is left out, since Harbor would read and write through it."""
        self.inner.download(source, target, service=service)
        if target.is_dir():
            top, links = target.resolve(), [entry.path for entry in Tree(target).walk() if entry.is_link]
            for path in [each for each in links if not Path(os.path.realpath(top / each)).is_relative_to(top)]:
                (top / path).unlink()

    def _note_use(self, key: ProviderKey) -> None:
        """Some agents take in every key that they find, so an unused one is no error."""
        if not key.base_url and key.name not in self._warned:
            self._warned.add(key.name)
            hint = f"name it with --ae if the agent needs it, or {allow_hint(key.name)}"
            self._log.warning("%s was replaced by a placeholder that has no route; %s", key.name, hint)
