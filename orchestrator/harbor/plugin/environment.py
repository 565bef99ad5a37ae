"""Harbor's environment interface over a `TrialEnvironment`."""

import codecs
import inspect
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.models.task.config import NetworkPolicy as HarborPolicy
from harbor.trial.hooks import TrialEvent
from harbor.trial.trial import Trial

from orchestrator.aio.threads import in_thread, on_loop
from orchestrator.environment.spec import MAIN, NetworkPolicy
from orchestrator.errors import BuildError, InputError, SandboxError
from orchestrator.harbor.plugin.agent import MountedOuroboros
from orchestrator.harbor.plugin.credentials import keys_of
from orchestrator.harbor.trial import EnvironmentOptions, TrialEnvironment
from orchestrator.sandbox.cleanup import collect_garbage

_HARBORS = frozenset(inspect.signature(BaseEnvironment.__init__).parameters)
_ALLOWLISTS = [name for name in EnvironmentCapabilities.model_fields if name.startswith("network_allowlist")]


def _calling_trial() -> Trial | None:
    """Harbor tells an environment nothing of its agent, but the gateway and the volumes are needed at the start."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), Trial):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


class OrchestratorEnvironment(BaseEnvironment):
    """Arguments that are not Harbor's own are options."""

    def __init__(self, **arguments: Any) -> None:
        self._given = {name: value for name, value in arguments.items() if name not in _HARBORS}
        self._trial, self._of_user = _calling_trial(), dict(arguments.get("persistent_env") or {})
        # A trial makes its agent's environment first. Any later one is a verifier's.
        self._verifies = hasattr(self._trial, "agent_environment")
        self._running: TrialEnvironment | None = None
        super().__init__(**{name: value for name, value in arguments.items() if name in _HARBORS})
        if self._trial and not self._verifies:
            self._trial.add_hook(TrialEvent.AGENT_START, partial(self._set_model_access, True))
            self._trial.add_hook(TrialEvent.AGENT_END, partial(self._set_model_access, False))

    @staticmethod
    def type() -> str:
        return "orchestrator"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        allowlists = dict.fromkeys(_ALLOWLISTS, True)
        return EnvironmentCapabilities(
            disable_internet=True, dynamic_network_policy=True, docker_compose=True, **allowlists
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        """A killed job's containers have stopped by themselves, but still take up the disk."""
        given = {name: value for name, value in (kwargs or {}).items() if name not in _HARBORS}
        collect_garbage(EnvironmentOptions(**given).state)

    def _validate_definition(self) -> None:
        """A task's own faults are raised by `start`, where they end its trial and not the whole job."""
        if self._host_mounts or self.extra_docker_compose_paths:
            raise InputError(
                "--mounts and --extra-docker-compose are not supported", hint="put it in the task's folder"
            )

    @property
    def running(self) -> TrialEnvironment:
        if not self._running:
            raise SandboxError("the environment has not been started")
        return self._running

    async def start(self, force_build: bool) -> None:
        try:
            await in_thread(partial(self._start, force_build))
        except BuildError as error:
            raise SandboxBuildFailedError(str(error)) from error
        await self._upload_environment_dir_after_start()

    def _start(self, force_build: bool) -> None:
        trial, options, env = self._trial, EnvironmentOptions(**self._given), self._startup_env()
        if any(policy.network_mode == "public" for policy in self._phase_network_policies[:1]):
            options = options.with_web_search()
        keys = keys_of(trial, self._of_user, env, options.secrets.allow_secret, verifies=self._verifies)
        self._running = running = TrialEnvironment(options, keys, self.logger)
        table = self.task_env_config.model_dump() | self.network_policy.model_dump(mode="json") | {"env": env}
        table |= {"cpus": self._effective_cpus, "memory_mb": self._effective_memory_mb}
        if force_build and (self.environment_dir / "Dockerfile").exists():
            del table["docker_image"]
        task = trial.task.paths.task_dir if trial else self.environment_dir.parent
        place = running.read(task, self.environment_dir, table)
        place = replace(place, folders={**place.folders, **dict.fromkeys(self._mount_targets(), 0o777)})
        if not (trial and isinstance(trial.agent, MountedOuroboros)) or self._verifies:
            return running.start(place)
        if trial.task.has_steps:
            raise InputError("this agent does not take tasks with steps")
        user = trial.task.config.agent.user
        server = trial.agent.server(self._given, trial.agent_timeout_sec)
        return running.start(replace(place, user="" if user is None else str(user)), server.start)

    async def stop(self, delete: bool) -> None:
        """The containers never outlive Harbor, and the images stay within their budget, whatever `delete` is."""
        if self._running:
            await in_thread(self._running.stop)

    async def stop_service(self, service: str) -> None:
        await in_thread(partial(self.running.stop_service, service))

    async def _set_model_access(self, is_open: bool, _event: object) -> None:
        self.running.set_model_access(is_open)

    async def _apply_network_policy(self, network_policy: HarborPolicy) -> None:
        self.running.set_network(NetworkPolicy(network_policy.network_mode.value, tuple(network_policy.allowed_hosts)))

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        return await self.service_exec(command, cwd=cwd, env=env, timeout_sec=timeout_sec, user=user)

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if self.is_main_service(service):
            env, user = self._merge_env(env), self._resolve_user(user)
        tell, decoder = self._output_callback(), codecs.getincrementaldecoder("utf-8")("replace")
        sink = on_loop(lambda content, _: tell(decoder.decode(content), "stdout")) if tell else None
        run = partial(self.running.exec, command, service=service or MAIN, user=user, cwd=cwd, env=env or {})
        done = await in_thread(partial(run, timeout=timeout_sec, on_output=sink))
        if done.timed_out:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        return ExecResult(stdout=done.stdout + done.stderr or None, return_code=done.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await in_thread(partial(self.running.upload, Path(source_path), str(target_path)))

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self.upload_file(source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        await in_thread(partial(self.running.download, str(source_path), Path(target_path), service or MAIN))

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        await self.service_download_file(f"{source_dir}/.", target_dir, service=service)
