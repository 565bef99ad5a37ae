"""Converts a validated Compose service to a `Service`."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from orchestrator.environment.compose.context import ComposeContext
from orchestrator.environment.compose.document import read_text
from orchestrator.environment.compose.env_file import parse_env_file
from orchestrator.environment.compose.models import ComposeBuild, ComposeEnvFile, ComposeHealthCheck, ComposeService
from orchestrator.environment.compose.mounts import ComposeMount
from orchestrator.environment.compose.values import MAX_ITEMS, check_name, shown
from orchestrator.environment.spec import Condition, HealthCheck, Service
from orchestrator.image.dockerfile import Dockerfile, ImageSource


def convert_service(name: str, model: ComposeService, base: Service, context: ComposeContext) -> Service:
    """Apply `model` over `base`. Errors are appended to `context.errors`."""
    location = f"services.{name}"
    service = _apply_limits(_apply_overrides(base, model), model)
    if model.memswap_limit not in (0, service.memory):
        context.errors.append(f"{location}.memswap_limit: swap is not supported; it must equal the memory limit")
    with context.collect_errors(f"{location}.build"):
        service = replace(service, image=_select_image(model, base.image, context))
    env = dict(base.env)
    for index, env_file in enumerate(model.env_file):
        with context.collect_errors(f"{location}.env_file.{index}"):
            env |= _read_env_file(env_file, context)
    env |= _resolve_variables(model.environment, context)
    service = replace(service, env=env)
    for index, mount in enumerate([*model.volumes, *model.tmpfs]):
        with context.collect_errors(f"{location}.volumes.{index}"):
            service = _add_mount(service, name, mount, context)
    network_aliases = [alias for attachment in model.networks.values() for alias in attachment.aliases]
    with context.collect_errors(location):
        return add_aliases(service, name, [model.hostname, model.container_name, *network_aliases])
    return service


def add_aliases(service: Service, name: str, aliases: Iterable[str | None]) -> Service:
    """Append those of `aliases` that are not None, the service's own `name` or duplicates."""
    merged = dict.fromkeys([*service.aliases, *(alias for alias in aliases if alias and alias != name)])
    if len(merged) > MAX_ITEMS:
        raise ValueError(f"has more than the limit of {MAX_ITEMS} aliases")
    return replace(service, aliases=tuple(merged))


def _apply_overrides(base: Service, model: ComposeService) -> Service:
    """Apply the keys that need no access to files or variables."""
    linked: dict[str, Condition] = {name: "service_started" for name, _alias in model.links}
    conditions = {name: dependency.condition for name, dependency in model.depends_on.items()}
    overrides: dict[str, Any] = {
        "entrypoint": model.entrypoint,
        "command": model.command,
        "user": model.user,
        "workdir": model.working_dir,
        "hostname": model.hostname,
        "health_check": _convert_health_check(model.healthcheck) if model.healthcheck else None,
        "extra_hosts": {**base.extra_hosts, **model.extra_hosts},
        "depends_on": {**linked, **base.depends_on, **conditions},
        "has_network": base.has_network and model.network_mode != "none",
    }
    return replace(base, **{field: value for field, value in overrides.items() if value is not None})


def _apply_limits(service: Service, model: ComposeService) -> Service:
    limits = model.deploy.resources.limits
    return replace(
        service,
        cpus=limits.cpus or model.cpu_count or model.cpus or service.cpus,
        memory=limits.memory or model.mem_limit or service.memory,
        shm_size=model.shm_size or service.shm_size,
        disk=model.storage_opt.size or service.disk,
    )


def _convert_health_check(model: ComposeHealthCheck) -> HealthCheck:
    if model.is_disabled:
        return HealthCheck(())
    test_type, *command = model.test
    shell = ("/bin/sh", "-c") if test_type == "CMD-SHELL" else ()
    parameters: dict[str, Any] = {
        "interval": model.interval,
        "timeout": model.timeout,
        "start_period": model.start_period,
        "start_interval": model.start_interval,
        "retries": int(model.retries),
    }
    return HealthCheck((*shell, *command), **{name: value for name, value in parameters.items() if value})


def _select_image(model: ComposeService, base_image: ImageSource, context: ComposeContext) -> ImageSource:
    """Return the image to run. If there is a build, the `image` key only names its result."""
    if model.build is None:
        return base_image if isinstance(base_image, Dockerfile) or model.image is None else model.image
    is_prebuilt = isinstance(base_image, str) and base_image and model.image in (None, "", base_image)
    return base_image if is_prebuilt else _convert_build(model.build, context)


def _convert_build(build: ComposeBuild, context: ComposeContext) -> Dockerfile:
    if re.match(r"\w+://|git@", build.context):
        raise ValueError("a remote context is not supported")
    build_directory = context.resolve_path(build.context or ".")
    dockerfile = context.resolve_path(build_directory / (build.dockerfile or "Dockerfile"))
    if not os.path.isfile(dockerfile):
        raise ValueError(f"{shown(os.path.relpath(dockerfile, context.directory))} is missing")
    arguments = _resolve_variables(build.args, context)
    return Dockerfile(build_directory, os.path.relpath(dockerfile, build_directory), arguments, build.target)


def _resolve_variables(variables: Mapping[str, str | None], context: ComposeContext) -> dict[str, str]:
    """Give each name without a value its value in `context.variables`, or omit it if it has none there."""
    resolved = {name: context.variables.get(name) if value is None else value for name, value in variables.items()}
    return {name: value for name, value in resolved.items() if value is not None}


def _read_env_file(env_file: ComposeEnvFile, context: ComposeContext) -> dict[str, str]:
    path = context.resolve_path(env_file.path)
    if not (env_file.required or os.path.exists(path)):
        return {}
    try:
        return parse_env_file(read_text(path), context.variables)
    except ValueError as error:
        raise ValueError(f"{shown(env_file.path)} {error}") from None


def _add_mount(service: Service, name: str, mount: ComposeMount, context: ComposeContext) -> Service:
    if mount.type == "tmpfs":
        sizes = {mount.target: mount.tmpfs.size} if mount.tmpfs and mount.tmpfs.size else {}
        paths = tuple(dict.fromkeys([*service.tmpfs, mount.target]))
        return replace(service, tmpfs=paths, tmpfs_sizes={**service.tmpfs_sizes, **sizes})
    if mount.type == "bind":
        return _add_bind_mount(service, mount, context)
    volume_name = check_name(mount.source) if mount.source else _make_volume_name(name, mount.target)
    return replace(service, volumes={**service.volumes, mount.target: volume_name})


def _add_bind_mount(service: Service, mount: ComposeMount, context: ComposeContext) -> Service:
    path = context.find_path(mount.source)
    if not path:
        raise ValueError(f"host mounts are not supported, and {shown(mount.source)} is outside the task's directory")
    if os.path.exists(path):
        return replace(service, files={**service.files, mount.target: path})
    if mount.bind and not mount.bind.create_host_path:
        raise ValueError(f"{shown(mount.source)} is missing, and 'create_host_path' is false")
    # The engine would create an empty directory at a missing source.
    volume_name = _make_volume_name("directory", str(path.relative_to(context.root)))
    return replace(service, volumes={**service.volumes, mount.target: volume_name})


def _make_volume_name(prefix: str, path: str) -> str:
    return f"{prefix[:40]}-{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"
