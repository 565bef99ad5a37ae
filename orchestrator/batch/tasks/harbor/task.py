"""What one of Harbor's task folders asks for. An empty user or working folder is the container's own."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.environment.spec import MAIN, EnvironmentSpec, HealthCheck, NetworkPolicy


@dataclass(frozen=True)
class Role:
    """How the agent or the verifier runs. `env` adds to the container's; `network` holds while it runs."""

    user: str
    timeout: float | None
    env: Mapping[str, str] = field(repr=False)
    network: NetworkPolicy


@dataclass(frozen=True)
class HarborEnvironment:
    """Once it has started, the content of `upload` goes into the working folder, and `health_check` must pass."""

    environment: EnvironmentSpec
    workdir: str
    health_check: HealthCheck | None
    upload: Path | None


@dataclass(frozen=True)
class Artifact:
    """A path to save after the agent. A separate verifier finds it at `source` too. `exclude` is as for tar."""

    source: str
    service: str = MAIN
    exclude: tuple[str, ...] = ()
    destination: str = ""


@dataclass(frozen=True)
class CollectHook:
    """A shell command that runs before the artifacts are saved: under bash in `main`, elsewhere under sh."""

    command: str
    service: str
    timeout: float
    user: str


@dataclass(frozen=True)
class HarborTask(HarborEnvironment):
    """`solution` holds solve.sh and `tests` holds test.sh. `tests` is None if the verifier's image has them.

    Without a `verifier_environment`, the verifier runs where the agent did. `artifacts` includes /logs/artifacts.
    """

    instruction: str
    agent: Role
    verifier: Role
    solution: Path | None
    solution_env: Mapping[str, str] = field(repr=False)
    tests: Path | None
    verifier_environment: HarborEnvironment | None
    artifacts: tuple[Artifact, ...]
    collect: tuple[CollectHook, ...]
