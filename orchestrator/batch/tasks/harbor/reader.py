"""Reads one of Harbor's task folders, and finds all its faults."""

import os
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from orchestrator.batch.tasks.faults import quoted
from orchestrator.batch.tasks.harbor.config import EnvironmentTable, TaskToml, read_config
from orchestrator.batch.tasks.harbor.task import Artifact, CollectHook, HarborEnvironment, HarborTask, Role
from orchestrator.batch.tasks.values import MAX_DESCRIPTION
from orchestrator.environment.compose import Refusal, read_project
from orchestrator.environment.compose.document import read_text, unset
from orchestrator.environment.spec import MAIN, EnvironmentSpec, HealthCheck, NetworkPolicy, Service
from orchestrator.errors import SandboxError
from orchestrator.files.tree import Tree
from orchestrator.image.dockerfile import Dockerfile

CONFIG = "task.toml"
OLDER_CONFIG = "task.yaml"
_COMPOSE = "docker-compose.yaml"
_ARTIFACTS = "/logs/artifacts"
_TEMPLATE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")
# Older Compose files mount Harbor's log folders by variables. Here each is a volume of that name.
_LOGS = {"VERIFIER_LOGS": "/logs/verifier", "AGENT_LOGS": "/logs/agent", "ARTIFACTS": _ARTIFACTS}
# `harbor task migrate` writes this variable, which Harbor no longer sets, so that Compose makes it empty.
_DEFAULTS = {"TEST_DIR": ""}


def read_task(folder: Path, variables: Mapping[str, str]) -> HarborTask:
    """Raises an InputError that lists every fault."""
    reader = TaskReader(folder, variables)
    if reader.faults or not reader.task:
        raise Refusal.of(f"task {folder.name}", reader.faults)
    return reader.task


def read_environment(
    task: Path, folder: Path, table: EnvironmentTable, variables: Mapping[str, str]
) -> HarborEnvironment:
    """One `folder` of a task whose task.toml Harbor itself has read."""
    reader = _FolderReader(task, variables)
    found = reader._environment(table, task.resolve() / folder.relative_to(task), "environment")
    if reader.faults:
        raise Refusal.of(f"task {task.name}", reader.faults)
    return found


class _Recorded(Mapping[str, str]):
    """Remembers which values were asked for."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = values
        self.used: dict[str, str] = {}

    def __getitem__(self, name: str) -> str:
        return self.used.setdefault(name, self._values[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class _FolderReader:
    def __init__(self, folder: Path, variables: Mapping[str, str]) -> None:
        self._folder = folder.resolve()
        self.variables = _Recorded(variables)
        self.faults: list[str] = []

    def _is_inside(self, path: Path) -> bool:
        if not (is_inside := Path(os.path.realpath(path)).is_relative_to(self._folder)):
            self.faults.append(f"{path.relative_to(self._folder)} is a link that leads out of the task's folder")
        return is_inside

    def _resolved(self, env: Mapping[str, str], table: str) -> dict[str, str]:
        """Only a value that is nothing but ${NAME} or ${NAME:-default} is replaced."""
        found = dict(env)
        for name, written in env.items():
            if match := _TEMPLATE.fullmatch(written):
                if (value := self.variables.get(match[1], match[2])) is None:
                    self.faults.append(f"{CONFIG}: {table}.env.{name}: {unset(match[1])}")
                found[name] = value or ""
        return found

    def _environment(self, table: EnvironmentTable, folder: Path, where: str) -> HarborEnvironment:
        env, network = self._resolved(table.env, where), table.baseline
        has_dockerfile = self._is_inside(folder) and os.path.isfile(folder / "Dockerfile")
        if has_dockerfile:
            self._is_inside(folder / "Dockerfile")
        main = Service(
            table.docker_image or (Dockerfile(folder) if has_dockerfile else ""),
            cpus=table.cpus or None,
            memory=table.memory_mb << 20 if table.memory_mb else None,
            disk=table.storage_mb << 20 if table.storage_mb else None,
        )
        services = {MAIN: main}
        if os.path.lexists(folder / _COMPOSE) and self._is_inside(folder / _COMPOSE):
            variables = ChainMap(_harbor_variables(table, folder), env, self.variables, _DEFAULTS)  # type: ignore[arg-type]
            try:
                project = read_project(folder / _COMPOSE, variables, base=services, root=self._folder)
                services = _with_shared_logs(project.services)
                network = NetworkPolicy("no-network") if project.is_offline else network
            except Refusal as refusal:
                self.faults += [f"{folder.name}/{_COMPOSE}: {fault}" for fault in refusal.faults]
        elif not main.image:
            self.faults.append(f"{folder.name}/Dockerfile is missing, and [{where}] has no docker_image")
        services[MAIN] = replace(services[MAIN], env={**services[MAIN].env, **env})
        for name, service in services.items():
            if isinstance(service.image, Dockerfile):
                services[name] = replace(service, image=replace(service.image, timeout=table.build_timeout_sec))
        has_files = os.path.isdir(folder) and any(folder.glob("*"))
        upload = folder if table.docker_image and has_files and not _has_definition(folder) else None
        return HarborEnvironment(EnvironmentSpec(services, network), table.workdir, _health_check(table), upload)


class TaskReader(_FolderReader):
    """`task` means something only if there are no `faults`. `ignored` has the keys that mean nothing to Harbor."""

    def __init__(self, folder: Path, variables: Mapping[str, str]) -> None:
        super().__init__(folder, variables)
        self.ignored: list[str] = []
        self.task: HarborTask | None = None
        self.config = None
        if os.path.lexists(self._folder / OLDER_CONFIG) and not os.path.lexists(self._folder / CONFIG):
            self.faults.append("it is a task of Terminal-Bench 1; convert it with `harbor task migrate`")
        elif self._is_inside(self._folder / CONFIG):
            self.config = read_config(self._folder / CONFIG, self.faults)
        if self.config:
            for stray in self.config.strays():
                (self.faults if stray.endswith("?") else self.ignored).append(f"{CONFIG}: {stray}")
            # The files of such a task lie elsewhere, and to miss each one would hide the cause.
            if not any(fault.startswith(f"{CONFIG}: steps") for fault in self.faults):
                self.task = self._read(self.config)
        self.faults = list(dict.fromkeys(self.faults))

    def _read(self, config: TaskToml) -> HarborTask:
        tests, solution, verifier = self._folder / "tests", self._folder / "solution", config.verifier
        own = self._environment(config.environment, self._folder / "environment", "environment")
        separate, is_bundled = self._separate_verifier(config)
        if not is_bundled and not os.path.isfile(tests / "test.sh"):
            self.faults.append("tests/test.sh is missing")
        self._check_files(tests)
        self._check_files(solution)
        artifacts = [Artifact(a.source, a.service, tuple(a.exclude), a.destination) for a in config.artifacts]
        if not any(each.service == MAIN and each.source.rstrip("/") == _ARTIFACTS for each in artifacts):
            artifacts.insert(0, Artifact(_ARTIFACTS))
        hooks = [CollectHook(each.command, each.service, each.timeout_sec, each.user) for each in verifier.collect]
        for each in artifacts:
            if each.service != MAIN and not each.source.startswith("/"):
                self.faults.append(f"{CONFIG}: artifacts: {quoted(each.source)} must be an absolute path")
        if not self.faults:
            named = {each.service for each in artifacts} | {each.service for each in hooks}
            missing = sorted(named - own.environment.services.keys())
            self.faults += [f"{CONFIG}: there is no service {quoted(name)} to collect from" for name in missing]
        return HarborTask(
            **vars(own),
            instruction=self._instruction(),
            agent=Role(
                config.agent.user,
                config.agent.timeout_sec,
                {},
                config.agent.network(own.environment.network or NetworkPolicy()),
            ),
            verifier=Role(
                verifier.user,
                verifier.timeout_sec,
                self._resolved(verifier.env, "verifier"),
                verifier.network((separate or own).environment.network or NetworkPolicy()),
            ),
            solution=solution if os.path.isfile(solution / "solve.sh") else None,
            solution_env=self._resolved(config.solution.env, "solution"),
            tests=None if is_bundled else tests,
            verifier_environment=separate,
            artifacts=tuple(artifacts),
            collect=tuple(hooks),
        )

    def _check_files(self, top: Path) -> None:
        try:
            for entry in Tree(top).walk() if self._is_inside(top) and os.path.isdir(top) else ():
                if entry.name == ".harborignore":
                    self.faults.append(f"{top.name}/{entry.path}: it is not supported; delete it and what it names")
                elif entry.is_link:
                    self._is_inside(top / entry.path)
        except SandboxError as error:
            self.faults.append(error.cause)

    def _instruction(self) -> str:
        path = self._folder / "instruction.md"
        try:
            text = _without_canary(read_text(path, MAX_DESCRIPTION)) if self._is_inside(path) else "-"
            if not text.strip():
                raise ValueError("is empty")
        except ValueError as error:
            self.faults.append(f"{path.name} {error}")
            return ""
        return text

    def _separate_verifier(self, config: TaskToml) -> tuple[HarborEnvironment | None, bool]:
        """Its environment, and whether the image has the tests."""
        given, tests = config.verifier.environment, self._folder / "tests"
        if not given and config.verifier.environment_mode != "separate":
            return None, False
        table, where = (given, "verifier.environment") if given else (config.environment, "environment")
        if (image := given.docker_image if given else "") or _has_definition(tests):
            found = self._environment(table.model_copy(update={"docker_image": image}), tests, where)
            return replace(found, upload=None), True
        table = table.model_copy(update={"docker_image": config.environment.docker_image})
        return self._environment(table, self._folder / "environment", where), False


def _has_definition(folder: Path) -> bool:
    return os.path.isfile(folder / "Dockerfile") or os.path.isfile(folder / _COMPOSE)


def _without_canary(text: str) -> str:
    """Comments at the top that mark a benchmark's data are not shown to the agent."""
    lines, start = text.split("\n"), 0
    for line in map(str.strip, lines):
        is_comment = line.startswith("#") or (line.startswith("<!--") and line.endswith("-->"))
        if not (is_comment and "canary" in line.lower()):
            break
        start += 1
    while start < len(lines) and not lines[start].strip():
        start += 1
    return "\n".join(lines[start:])


def _health_check(table: EnvironmentTable) -> HealthCheck | None:
    if not (check := table.healthcheck):
        return None
    times = check.interval_sec, check.timeout_sec, check.start_period_sec, check.start_interval_sec
    return HealthCheck(("bash", "-c", check.command), *times, retries=max(check.retries, 1))


def _harbor_variables(table: EnvironmentTable, folder: Path) -> dict[str, str]:
    """What Harbor itself gives to a Compose file."""
    return {
        "MAIN_IMAGE_NAME": "harbor-main",
        "CONTEXT_DIR": str(folder),
        "PREBUILT_IMAGE_NAME": table.docker_image,
        "CPUS": f"{table.cpus:f}" if table.cpus else "",
        "MEMORY": f"{table.memory_mb}M" if table.memory_mb else "",
        **{f"HOST_{name}_PATH": name for name in _LOGS},
        **{f"ENV_{name}_PATH": path for name, path in _LOGS.items()},
    }


def _with_shared_logs(services: Mapping[str, Service]) -> dict[str, Service]:
    """`main` has the log folders anyway, and needs a volume only for one that another service mounts."""
    others = {volume for name, service in services.items() if name != MAIN for volume in service.volumes.values()}
    own = {path: volume for path, volume in services[MAIN].volumes.items() if _LOGS.get(volume) != path}
    shared = {path: name for name, path in _LOGS.items() if name in others}
    return {**services, MAIN: replace(services[MAIN], volumes=own | shared)}
