"""Reads a sandbox's config as Inspect's Docker provider does."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import yaml
from inspect_ai.util import ComposeConfig, SandboxEnvironmentConfigType, is_dockerfile

from orchestrator.engine.connection import connect
from orchestrator.engine.images import settings_of
from orchestrator.environment.compose import read_project
from orchestrator.environment.compose.document import parse_yaml, read_text
from orchestrator.environment.spec import EnvironmentSpec, NetworkPolicy, Service
from orchestrator.errors import InputError
from orchestrator.image.dockerfile import Dockerfile, ImageSource, ensure_image
from orchestrator.options import SandboxOptions
from orchestrator.text import one_line

# In the order in which Inspect looks for them.
FILES = "compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"
DEFAULT_IMAGE = "python:3.12-bookworm"
_METADATA = "SAMPLE_METADATA_"
_HOST_WRITES = "unsafe_allow_writable_host_mounts"
# Inspect sets no limit on a build.
_BUILD_SECONDS = 6 * 3600

Config = SandboxEnvironmentConfigType | None


def spec_of(config: Config, metadata: Mapping[str, object]) -> EnvironmentSpec:
    if isinstance(config, ComposeConfig):
        text = yaml.safe_dump(config.model_dump(mode="json", by_alias=True, exclude_none=True), sort_keys=False)
        return _from_compose(Path("ComposeConfig"), text, {})
    if (path := _file_of(config)) is None:
        return _alone(DEFAULT_IMAGE)
    if is_dockerfile(path.name):
        return _alone(Dockerfile(path.parent, path.name, timeout=_BUILD_SECONDS))
    return _from_compose(path, _text_of(path), metadata)


def is_same_for_all_samples(config: Config) -> bool:
    path = None if isinstance(config, ComposeConfig) else _file_of(config)
    return path is None or is_dockerfile(path.name) or _METADATA not in _text_of(path)


def with_own_command(spec: EnvironmentSpec, options: SandboxOptions) -> EnvironmentSpec:
    """Compose runs the image's command in the default service too, where an `Environment` would only wait."""
    main = spec.services[spec.main]
    if main.command is not None or main.entrypoint is not None:
        return spec
    command = settings_of(connect(), ensure_image(main.image, options)).get("Cmd", ())
    return replace(spec, services={**spec.services, spec.main: replace(main, command=command)})


def _file_of(config: Config) -> Path | None:
    if config is None:
        return next((Path(name).resolve() for name in FILES if os.path.isfile(name)), None)
    if not isinstance(config, str):
        raise InputError(f"a sandbox's config is a file's path or a ComposeConfig, not a {type(config).__name__}")
    if not os.path.isfile(config):
        raise InputError(f"there is no Dockerfile or Compose file {one_line(config)}")
    return Path(config).resolve()


def _text_of(path: Path) -> str:
    try:
        return read_text(path)
    except ValueError as error:
        raise InputError(f"{one_line(str(path))} {error}") from None


def _alone(image: ImageSource) -> EnvironmentSpec:
    service = Service(image, command=("tail", "-f", "/dev/null"), has_network=False)
    return EnvironmentSpec({"default": service}, NetworkPolicy("no-network"), "default")


def _from_compose(path: Path, text: str, metadata: Mapping[str, object]) -> EnvironmentSpec:
    named = {_METADATA + key.replace(" ", "_").upper(): value for key, value in metadata.items()}
    variables = {**os.environ, **{name: str(value) for name, value in named.items() if name in text}}
    # An eval is a program of the host, so its file may name any path there.
    project = read_project(path, variables, root=Path("/"), text=text)
    match parse_yaml(text):
        case {"x-inspect_docker_sandbox": dict(settings)} if str(settings.get(_HOST_WRITES)).lower() == "true":
            raise InputError(f"{one_line(str(path))}: {_HOST_WRITES} is not supported; a sandbox gets only copies")
    services = {
        name: replace(each, image=replace(each.image, timeout=_BUILD_SECONDS))
        if isinstance(each.image, Dockerfile)
        else each
        for name, each in project.services.items()
    }
    return EnvironmentSpec(services, NetworkPolicy("no-network" if project.is_offline else "public"), project.main)
