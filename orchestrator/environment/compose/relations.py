"""Resolves and checks the relations between services: shared images, dependencies, volumes and networks."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from itertools import combinations, permutations

from orchestrator.environment.compose.context import ComposeContext
from orchestrator.environment.compose.models import ComposeNetwork, ComposeService, ComposeVolume
from orchestrator.environment.compose.service import add_aliases
from orchestrator.environment.compose.values import shown
from orchestrator.environment.spec import Service
from orchestrator.image.dockerfile import Dockerfile

ServiceModels = Mapping[str, ComposeService]


def resolve_images(services: dict[str, Service], models: ServiceModels, context: ComposeContext) -> None:
    """Update `services` so that a service which names the image that another one builds uses that build."""
    builds = {
        models[name].image: service.image
        for name, service in services.items()
        if models[name].image and isinstance(service.image, Dockerfile)
    }
    for name, service in services.items():
        if isinstance(service.image, str):
            services[name] = replace(service, image=builds.get(service.image, service.image))
        locations = f"services.{name}.image", f"services.{name}.build"
        if not service.image and not any(error.startswith(locations) for error in context.errors):
            context.errors.append(f"services.{name}: has neither 'image' nor 'build'")


def resolve_dependencies(services: dict[str, Service], models: ServiceModels, context: ComposeContext) -> None:
    """Update `services` with the aliases of links, and drop optional dependencies that do not start."""
    for name, model in models.items():
        dependencies = services[name].depends_on
        optional = {other for other, dependency in model.depends_on.items() if not dependency.required}
        if missing := dependencies.keys() - services.keys() - optional:
            cause = f"depends on {shown(min(missing))}, which is not a service that starts"
            context.errors.append(f"services.{name}: {cause}")
        started = {other: condition for other, condition in dependencies.items() if other in services}
        services[name] = replace(services[name], depends_on=started)
        with context.collect_errors(f"services.{name}.links"):
            for other, alias in model.links:
                if other in services:
                    services[other] = add_aliases(services[other], other, [alias])
    try:
        TopologicalSorter({name: service.depends_on for name, service in services.items()}).prepare()
    except CycleError as error:
        context.errors.append(f"services depend on each other in a cycle: {', '.join(reversed(error.args[1]))}")


def check_volume_names(volumes: Mapping[str, ComposeVolume], context: ComposeContext) -> None:
    """Reject volumes with the same `name`. Compose would make them one volume."""
    for name, count in Counter(volume.name for volume in volumes.values() if volume.name).items():
        if count > 1:
            context.errors.append(f"volumes: sharing the name {shown(name)} between volumes is not supported")


def check_mounts(services: Mapping[str, Service], models: ServiceModels, main: str, context: ComposeContext) -> None:
    """Reject a read-only volume in the `main` service, and a writable directory that two services bind-mount."""
    read_only = {name: {mount.target for mount in model.volumes if mount.read_only} for name, model in models.items()}
    for target in sorted(read_only[main] & services[main].volumes.keys()):
        context.errors.append(f"services.{main}.volumes: a read-only volume, as at {shown(target)}, is not supported")
    for writer, reader in permutations(services, 2):
        files = services[writer].files
        writable = {path for target, path in files.items() if target not in read_only[writer] and path.is_dir()}
        for path in sorted(writable.intersection(services[reader].files.values())):
            context.errors.append(
                f"services.{writer}.volumes: it would get a copy of {shown(os.path.relpath(path, context.directory))}, "
                f"so {reader} would not see what it writes; use a named volume"
            )


def check_networks(
    services: Mapping[str, Service],
    models: ServiceModels,
    networks: Mapping[str, ComposeNetwork],
    main: str,
    context: ComposeContext,
) -> bool:
    """Reject a topology that one shared network cannot represent. Return whether no service reaches the internet."""
    attached = {name: set(models[name].networks or ["default"]) for name in services if services[name].has_network}
    for name, network_names in attached.items():
        if missing := network_names - networks.keys() - {"default"}:
            context.errors.append(f"services.{name}.networks: {shown(min(missing))} is not declared")
    for first, second in combinations(attached, 2):
        if attached[first].isdisjoint(attached[second]):
            cause = f"keeping {first} and {second} apart is not supported; all services share one network"
            context.errors.append(f"networks: {cause}")
    internal = {name for name, network in networks.items() if network.internal}
    online = [name for name, network_names in attached.items() if network_names - internal]
    if online and main in attached and main not in online:
        context.errors.append(f"networks: keeping {main} from the internet, but not {online[0]}, is not supported")
    return not online
