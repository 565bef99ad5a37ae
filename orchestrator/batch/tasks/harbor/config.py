"""The keys of task.toml, with Harbor's defaults and older spellings."""

import ipaddress
import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError, model_validator

from orchestrator.batch.tasks.values import MAX_ITEMS, MAX_TIMEOUT
from orchestrator.environment.compose.document import read_text
from orchestrator.environment.compose.values import shown, unknown_key
from orchestrator.environment.spec import MAIN, NetworkMode, NetworkPolicy
from orchestrator.options.fields import check_text
from orchestrator.text import one_line

_LABEL = "[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_MEGABYTES = {"G": 1024, "M": 1, "K": 1 / 1024}


def _unsupported(what: str) -> AfterValidator:
    def check(value: object) -> None:
        if value:
            raise ValueError(f"{what} not supported")

    return AfterValidator(check)


def _linux(value: str) -> str:
    if value.lower() != "linux":
        raise ValueError("Windows is not supported" if value.lower() == "windows" else "must be linux")
    return value


def _host(written: str) -> str:
    host = written.strip().lower().rstrip(".")
    with suppress(ValueError):
        if "%" not in host:
            return str(ipaddress.ip_network(host) if "/" in host else ipaddress.ip_address(host))
    is_name = len(host) < 256 and re.fullmatch(rf"(\*\.)?({_LABEL}\.)*{_LABEL}", host)
    if not is_name or re.fullmatch(r"\*(\.\d+){4}", host):
        # A pasted URL may hold a password.
        what = "a URL" if "@" in host else shown(written)
        raise ValueError(f"{what} is not a host name, *.name, address or range; leave out any scheme, port and path")
    return host


def _megabytes(value: object) -> object:
    """Harbor passes over any size that is not text."""
    if not isinstance(value, str):
        return None
    if not (match := re.fullmatch(r"(\d{1,12}\.?\d{0,12}|\.\d{1,12}) *([GMK])", value.strip().upper())):
        raise ValueError(f"must be a size such as 2G or 512M, not {shown(value)}")
    return int(float(match[1]) * _MEGABYTES[match[2]])


def _no_parent(path: str) -> str:
    if ".." in path.split("/"):
        raise ValueError("must not hold '..'")
    return path


def _variable_name(name: str) -> str:
    if not name or "=" in name:
        raise ValueError("is not a variable's name")
    return name


_Timeout = Annotated[float, Field(gt=0, le=MAX_TIMEOUT * 52)]
_Pause = Annotated[float, Field(ge=0, le=MAX_TIMEOUT)]
_Megabytes = Annotated[int, Field(ge=0, le=1 << 40)]
_OlderSize = Annotated[int | None, BeforeValidator(_megabytes)]
_User = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]
_Path = Annotated[str, AfterValidator(_no_parent)]
_Service = Annotated[str, AfterValidator(str.strip)]
_Env = dict[Annotated[str, AfterValidator(_variable_name)], str]


class _Table(BaseModel, extra="allow", defer_build=True):
    def strays(self, where: str = "") -> Iterator[str]:
        for key in self.model_extra or ():
            yield (f"[{where}] has an " if where else "") + unknown_key(key, type(self).model_fields)
        for key in type(self).model_fields:
            for item in value if isinstance(value := getattr(self, key), list) else [value]:
                if isinstance(item, _Table):
                    yield from item.strays(f"{where}.{key}".lstrip("."))


class NetworkTable(_Table):
    network_mode: NetworkMode | None = None
    allowed_hosts: Annotated[list[Annotated[str, AfterValidator(_host)]], Field(max_length=MAX_ITEMS)] | None = None

    @model_validator(mode="after")
    def _hosts_need_an_allowlist(self) -> Self:
        if self.allowed_hosts and self.network_mode != "allowlist":
            raise ValueError("'allowed_hosts' needs network_mode = \"allowlist\"")
        return self

    def network(self, otherwise: NetworkPolicy) -> NetworkPolicy:
        return NetworkPolicy(self.network_mode, tuple(self.allowed_hosts or ())) if self.network_mode else otherwise


class HealthTable(_Table):
    command: str
    interval_sec: _Pause = 5
    timeout_sec: _Timeout = 30
    start_period_sec: _Pause = 0
    start_interval_sec: _Pause = 5
    retries: int = 3


class EnvironmentTable(NetworkTable):
    build_timeout_sec: _Timeout = 600
    docker_image: str = ""
    os: Annotated[str, AfterValidator(_linux)] = "linux"
    cpus: Annotated[float, Field(ge=0, le=1 << 16)] | None = None
    memory_mb: _Megabytes | None = None
    storage_mb: _Megabytes | None = None
    memory: _OlderSize = None
    storage: _OlderSize = None
    gpus: Annotated[int | None, _unsupported("GPUs are")] = None
    gpu_types: list[str] = Field(default_factory=list)
    tpu: Annotated[Any, _unsupported("TPUs are")] = None
    mcp_servers: Annotated[Any, _unsupported("MCP servers are")] = None
    skills_dir: Annotated[Any, _unsupported("skills are")] = None
    env: _Env = Field(default_factory=dict)
    healthcheck: HealthTable | None = None
    workdir: Annotated[str, Field(pattern="^(/|$)")] = ""
    allow_internet: bool = True

    @model_validator(mode="after")
    def _older_sizes(self) -> Self:
        for name in ("memory", "storage"):
            if (older := getattr(self, name)) is not None:
                if getattr(self, f"{name}_mb") not in (None, older):
                    raise ValueError(f"'{name}' and '{name}_mb' disagree")
                setattr(self, f"{name}_mb", older)
        return self

    @property
    def baseline(self) -> NetworkPolicy:
        return self.network(NetworkPolicy("public" if self.allow_internet else "no-network"))


class AgentTable(NetworkTable):
    timeout_sec: _Timeout | None = None
    user: _User = ""


class CollectTable(_Table):
    command: str
    service: _Service = MAIN
    timeout_sec: _Timeout = 60
    user: _User = ""


class VerifierTable(NetworkTable):
    timeout_sec: _Timeout = 600
    user: _User = ""
    env: _Env = Field(default_factory=dict)
    environment_mode: Literal["shared", "separate"] | None = None
    environment: EnvironmentTable | None = None
    collect: list[CollectTable] = Field(default_factory=list)

    @model_validator(mode="after")
    def _one_mode(self) -> Self:
        if self.environment and self.environment_mode == "shared":
            raise ValueError('environment_mode = "shared" cannot have a [verifier.environment]')
        return self


class SolutionTable(_Table):
    env: _Env = Field(default_factory=dict)


class ArtifactTable(_Table):
    source: Annotated[_Path, Field(min_length=1)]
    destination: Annotated[_Path, Field(pattern=r"^([^/\\][^\\]*)?$")] = ""
    exclude: list[str] = Field(default_factory=list)
    service: _Service = MAIN

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, value: object) -> object:
        return {"source": value} if isinstance(value, str) else value


class TaskToml(_Table):
    schema_version: Any = None
    version: Any = None
    source: Any = None
    task: dict[str, Any] = Field(default_factory=dict)
    metadata: dict[str, Any] = Field(default_factory=dict)
    agent: AgentTable = Field(default_factory=AgentTable)
    verifier: VerifierTable = Field(default_factory=VerifierTable)
    environment: EnvironmentTable = Field(default_factory=EnvironmentTable)
    solution: SolutionTable = Field(default_factory=SolutionTable)
    artifacts: list[ArtifactTable] = Field(default_factory=list)
    steps: Annotated[Any, _unsupported("tasks with steps are")] = None
    multi_step_reward_strategy: Any = None

    @property
    def tags(self) -> tuple[str, ...]:
        given = [*map(self.metadata.get, ("difficulty", "category", "tags")), self.task.get("keywords")]
        words = (word for item in given for word in (item if isinstance(item, list) else [item]))
        return tuple(dict.fromkeys(word.strip() for word in words if isinstance(word, str) and word.strip()))


def read_config(path: Path, faults: list[str]) -> TaskToml | None:
    """What has a fault is left out, so that the rest can be checked too. None: the file cannot be read at all."""
    try:
        data = tomllib.loads(read_text(path))
        check_text(data)
    except (ValueError, RecursionError) as error:
        prefix = "is not TOML: " * isinstance(error, tomllib.TOMLDecodeError)
        faults.append(f"task.toml: {'is nested too deep' if isinstance(error, RecursionError) else f'{prefix}{error}'}")
        return None
    while True:
        try:
            return TaskToml.model_validate(data)
        except ValidationError as error:
            for each in error.errors():
                message = each["msg"].removeprefix("Value error, ").replace("Input should", "must")
                message = "is missing" if each["type"] == "missing" else message
                message = "must be a table" if each["type"] in ("model_type", "dict_type") else message
                faults.append(f"task.toml: {one_line('.'.join(map(str, each['loc'])))}: {message}")
            for location in {each["loc"][:2] for each in error.errors()}:
                section, key = str(location[0]), location[-1]
                if len(location) > 1 and isinstance(data.get(section), dict):
                    data[section].pop(key, None)
                else:
                    data.pop(section, None)
