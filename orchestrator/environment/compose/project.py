"""Reads a Compose file: parses, interpolates and validates it, then converts its services."""

import os
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.environment.compose import relations
from orchestrator.environment.compose.context import ComposeContext
from orchestrator.environment.compose.document import MAX_CHARACTERS, Value, parse_yaml, read_text
from orchestrator.environment.compose.env_file import parse_env_file
from orchestrator.environment.compose.interpolation import interpolate
from orchestrator.environment.compose.models import ComposeFile, ComposeNetwork, ComposeService, ComposeVolume
from orchestrator.environment.compose.service import convert_service
from orchestrator.environment.compose.validation import ModelT, validate_mapping
from orchestrator.environment.compose.values import check_name, parse_list
from orchestrator.environment.spec import MAIN, Service
from orchestrator.errors import InputError
from orchestrator.text import one_line

MAX_SERVICES = 32
MAX_LISTED_ERRORS = 100


class Refusal(InputError):
    """A file or directory is invalid or uses unsupported features. `faults` has one message per error."""

    faults: Sequence[str] = ()

    @classmethod
    def of(cls, subject: str, faults: Sequence[str]) -> "Refusal":
        rows = "".join(f"\n  {one_line(fault, 1000)}" for fault in faults[:MAX_LISTED_ERRORS])
        noun = "faults" if len(faults) > 1 else "fault"
        error = cls(f"{one_line(subject)} has {len(faults):,} {noun}{rows}")
        error.faults = tuple(faults)
        return error


@dataclass(frozen=True)
class ComposeProject:
    """The services of a Compose file.

    main: the first of `base`, else the service with `x-default`, else `default`, else `main`, else the first.
    is_offline: no service reaches the internet, because of `internal` networks or `network_mode: none`.
    """

    services: dict[str, Service]
    main: str
    is_offline: bool


def read_compose(
    path: Path, variables: Mapping[str, str], *, base: Mapping[str, Service] = {}, root: Path | None = None
) -> dict[str, Service]:
    """Return the services of `read_project`."""
    return read_project(path, variables, base=base, root=root).services


def read_project(
    path: Path,
    variables: Mapping[str, str],
    *,
    base: Mapping[str, Service] = {},
    root: Path | None = None,
    text: str = "",
) -> ComposeProject:
    """Read the Compose file at `path`.

    Args:
        path: The Compose file. A `.env` file in its directory supplies defaults for `variables`.
        variables: Values for interpolation.
        base: Services that the file's services are merged over.
        root: The directory that the file may refer to. Defaults to the directory of `path`.
        text: The content of the file, if the caller has already read it.

    Raises:
        Refusal: The file is invalid or uses unsupported features.
    """
    directory = path.parent.resolve()
    defaults: dict[str, str] = {}
    context = ComposeContext(directory, (root or directory).resolve(), ChainMap(variables, defaults))  # type: ignore[arg-type]
    project = None
    with context.collect_errors(".env"):
        if os.path.isfile(directory / ".env"):
            defaults |= parse_env_file(read_text(context.resolve_path(".env")), variables)
    try:
        project = _build_project(parse_yaml(text or read_text(path)), base, context)
    except ValueError as error:
        context.errors.append(str(error))
    if context.errors or not project:
        raise Refusal.of(str(path), context.errors)
    return project


def _build_project(document: Value, base: Mapping[str, Service], context: ComposeContext) -> ComposeProject | None:
    """Return the project, or None if the `services` section is malformed. Errors go to `context.errors`."""
    document = document or {}
    if not isinstance(document, dict):
        raise ValueError("expected a mapping at the top level")
    file = validate_mapping(ComposeFile, document, "", context.errors)
    if document.get("services") and not file.services:
        return None
    models = _validate_section(ComposeService, _select_services(file, base, context), "services", context)
    volumes = _validate_section(ComposeVolume, file.volumes, "volumes", context)
    networks = _validate_section(ComposeNetwork, file.networks, "networks", context)

    services = {name: convert_service(name, models[name], base.get(name, Service("")), context) for name in models}
    marked_default = [name for name, model in models.items() if model.is_default]
    main = next(name for name in (*base, *marked_default, "default", MAIN, *models) if name in models)
    relations.resolve_images(services, models, context)
    relations.resolve_dependencies(services, models, context)
    relations.check_volume_names(volumes, context)
    relations.check_mounts(services, models, main, context)
    is_offline = relations.check_networks(services, models, networks, main, context)
    return ComposeProject(services, main, is_offline)


def _select_services(file: ComposeFile, base: Mapping[str, Service], context: ComposeContext) -> dict[str, Any]:
    """Return the unvalidated entries of the services that `docker compose up` would start."""
    active_profiles = context.variables.get("COMPOSE_PROFILES", "").split(",")
    selected: dict[str, Any] = dict.fromkeys(base)
    for name, entry in file.services.items():
        with context.collect_errors(f"services.{one_line(name, 80)}"):
            profiles = parse_list((entry or {}).get("profiles") or [])
            if not profiles or "*" in active_profiles or any(profile in active_profiles for profile in profiles):
                selected[check_name(name)] = entry
    if not selected:
        raise ValueError("has no services")
    if len(selected) > MAX_SERVICES:
        raise ValueError(f"has more than the limit of {MAX_SERVICES} services")
    return selected


def _validate_section(
    model: type[ModelT], section: dict[str, Any], location: str, context: ComposeContext
) -> dict[str, ModelT]:
    return {
        name: validate_mapping(model, entry or {}, f"{location}.{one_line(name, 80)}", context.errors)
        for name, entry in _interpolate_section(section, location, context).items()
    }


def _interpolate_section(section: dict[str, Any], location: str, context: ComposeContext) -> Any:
    """Interpolate every string in `section`. A string that fails is omitted, so that it is reported only once."""
    character_count = 0

    def interpolate_value(value: Value, location: str) -> Value:
        nonlocal character_count
        if character_count > MAX_CHARACTERS:
            raise ValueError(f"expands past the limit of {MAX_CHARACTERS:,} characters")
        if isinstance(value, dict):
            return {key: interpolate_value(item, f"{location}.{one_line(key, 80)}") for key, item in value.items()}
        if isinstance(value, list):
            items = (interpolate_value(item, location) for item in value)
            return [item for item in items if item is not None]
        if value is not None:
            with context.collect_errors(location):
                text = interpolate(value, context.variables.get)
                character_count += len(text)
                return text
        return None

    return interpolate_value(section, location)
