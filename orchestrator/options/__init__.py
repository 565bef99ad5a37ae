"""Options of every sandbox. `ouroboros.options` and `batch.options` add those of a server and of a run."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, Self

import platformdirs
from pydantic import AfterValidator, Field, model_validator

from orchestrator.errors import InputError
from orchestrator.options.fields import (
    Address,
    Group,
    Items,
    Location,
    OptionalDuration,
    OptionalFile,
    OptionalLocation,
    Pairs,
    Size,
    checked_path,
    option,
    require_min_size,
)
from orchestrator.options.hosts import normalize_host, normalize_mirror
from orchestrator.options.option_set import OptionSet


def _get_default_home() -> Path:
    with suppress(RuntimeError, ValueError):
        path = platformdirs.user_state_path("orchestrator")
        if path.is_absolute():
            return Path(checked_path(path))
    raise InputError("this user has no home directory for the state directory", hint="set HOME, or --home DIR")


class State(Group, frozen=True, title="State and logs"):
    """The state and log directories, and verbosity."""

    home: Location = option(
        _get_default_home,
        "State directory: records of running sandboxes, caches, logs of failed starts.",
        "no",
        "own",
    )
    log_dir: OptionalLocation = option(None, "Directory that receives each sandbox's log when it stops.", "no", "own")
    quiet: bool = option(False, "Show no progress of image builds.", "no", "own")

    def note(self, text: str) -> None:
        if not self.quiet:
            print(f"orchestrator: {text}", file=sys.stderr, flush=True)


class Build(Group, frozen=True, title="Images"):
    """Options that control how images are built."""

    base_image: str | None = option(None, "Image to build sandboxes on.", "value")
    gateway_base_image: str | None = option(None, "Debian-based image for the gateway.", "no", "controller if set")
    packages: Items[Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9+.-]+$")]] = option(
        (), "Debian package to add to the sandbox.", "value"
    )
    browser: bool = option(False, "Add Chromium to the sandbox, and offer the agent its browser tools.", "value")
    image_budget: Size = option(50 << 30, "Disk space for images built or pulled for tasks.", "no", "own")


class Limits(Group, frozen=True, title="Resource limits"):
    """Resource limits. A resumed run may change them, because raising a limit is the fix for exceeding it."""

    memory: Annotated[Size, require_min_size("16m")] = option(4 << 30, "Memory limit, such as 4g.", "no")
    cpus: float = option(2, "CPU limit, in cores.", "no", ge=0.01, le=1 << 16)
    pids: int = option(2048, "Limit on processes and threads.", "no", ge=16, le=1 << 22)
    disk: Size = option(10 << 30, "Limit on the disk space that a sandbox may add.", "no")
    log_size: Annotated[Size, require_min_size("64k")] = option(32 << 20, "Maximum size of the log.", "no")
    ttl: OptionalDuration = option(None, "Time to live: 8h under `up`, otherwise 7d.", "no")
    waive_limit: Items[Literal["memory", "cpus", "pids"]] = option(
        (), "A limit to skip if the engine cannot enforce it: memory, cpus or pids.", "no", "controller if set"
    )
    runtime: str | None = option(None, "Container runtime, such as runsc.", "value", "controller if set")


class Network(Group, frozen=True, title="Network"):
    """Options that control which hosts a sandbox can reach."""

    egress: Literal["closed", "open"] = option("closed", "`open` lets tasks reach any public host.", "value")
    allow_host: Items[Annotated[str, AfterValidator(normalize_host)]] = option(
        (), "Host that tasks may reach: example.org, *.example.org, or a preset such as pypi.", "value", max_length=1000
    )
    task_network: Literal["public", "allowlist", "no-network"] = option(
        "public", "Maximum network access of a task directory. `allowlist` uses --allow-host.", "value"
    )
    mirror: Items[Annotated[str, AfterValidator(normalize_mirror)]] = option(
        (), "HOST[:PORT] of a package mirror that a task's own image may reach, although it is private.", "value"
    )
    web_search: bool = option(False, "Let the agent search the web although egress is closed.", "value")
    forward_port: Items[Annotated[int, Field(ge=1, le=65535)]] = option(
        (), "Port of the host's loopback that the sandbox reaches at the same address.", "value", "controller if set"
    )
    connect_to: Pairs[Address] = option(
        {}, "HOST=ADDRESS:PORT: redirect a provider's calls, such as to a mock.", "value", "controller if set"
    )
    proxy: str | None = option(
        None, "Corporate HTTP proxy, or `none`. The default is HTTPS_PROXY.", "no", "converted", repr=False
    )
    ca_file: OptionalFile = option(None, "PEM file of additional certificate authorities to trust.", "no", "converted")

    @model_validator(mode="after")
    def _derive_task_network(self) -> Self:
        """Default `task_network` to `allowlist` if egress was restricted explicitly, so that no task reopens it."""
        is_restricted = self.egress == "closed" and ("egress" in self.model_fields_set or bool(self.allow_host))
        if is_restricted and "task_network" not in self.model_fields_set:
            # The field stays out of `model_fields_set`, so `replace` derives it again.
            object.__setattr__(self, "task_network", "allowlist")
        return self

    @property
    def has_egress(self) -> bool:
        return self.egress == "open" or bool(self.allow_host)

    @property
    def allows_web_search(self) -> bool:
        """Whether web search is enabled. It reaches every public host, so `allow_host` does not enable it."""
        return self.web_search or self.egress == "open"


class SandboxOptions(Network, Limits, Build, State, OptionSet):
    """Configure a `Sandbox` or an `Environment` with keyword arguments.

    It accepts every field of `Limits`, `Network`, `Build` and `State`. An option that is not passed comes from its
    `ORCHESTRATOR_*` variable, then from the TOML file, then from its default.

    Raises:
        InputError: An option is unknown or invalid.
    """

    @property
    def state(self) -> State:
        return self.extract_group(State)

    @property
    def build(self) -> Build:
        return self.extract_group(Build)

    @property
    def limits(self) -> Limits:
        return self.extract_group(Limits)

    @property
    def network(self) -> Network:
        return self.extract_group(Network)
