"""Moves all the images that a clone's sandboxes need to and from a file or a registry, so that a start builds none."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from orchestrator.engine import images
from orchestrator.engine.connection import connect
from orchestrator.errors import InputError
from orchestrator.files import durable
from orchestrator.image.base import base_names
from orchestrator.image.build import Layout, helper_layers, top_layer
from orchestrator.image.clone.source import Source
from orchestrator.image.layer import Layer
from orchestrator.options import Build, SandboxOptions, State

_PART = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
# Without a host, the engine would send the clone's code to Docker Hub.
_REPOSITORY = re.compile(rf"(?:(?:localhost|[\w-]+(?:\.[\w-]+)+)(?::\d+)?|[\w-]+:\d+)(?:/{_PART})+")


def _tops(source: Source, options: SandboxOptions, layout: Layout) -> list[Layer]:
    return [top_layer(source, layout, options.build, options.state), *helper_layers(options)]


def _tags(tops: Sequence[Layer]) -> list[str]:
    return list(dict.fromkeys(layer.tag for top in tops for layer in top.ancestry))


def _bases(build: Build) -> list[tuple[str, ...]]:
    return [base_names(named) for named in dict.fromkeys([build.base_image, build.gateway_base_image])]


def build_all(source: Source, options: SandboxOptions, layout: Layout) -> list[str]:
    """Build what is missing, and return every image's name. The bases go too, since each tag depends on them."""
    engine = connect()
    source.check_content(())
    tops = _tops(source, options, layout)
    for top in tops:
        top.ensure(options.state)
    bases = [next(name for name in names if images.find(engine, name)) for names in _bases(options.build)]
    return [name for name in dict.fromkeys([*bases, *_tags(tops)]) if images.find(engine, name)]


def save(names: Sequence[str], target: Path) -> None:
    """The file appears whole or not at all, so a CI cache never keeps half of one."""
    with durable.writing(target) as file:
        file.writelines(images.save(connect(), names))


def load(archive: Path) -> list[str]:
    try:
        with archive.open("rb") as file:
            return images.load(connect(), file)
    except OSError as error:
        raise InputError(f"cannot read {archive}: {error.strerror}") from None


class Registry:
    """One repository of the user's, which holds each image under a tag of its own."""

    def __init__(self, repository: str) -> None:
        if not _REPOSITORY.fullmatch(repository):
            hint = "a host and a path in lower case, with no tag, such as registry.example.org/team/sandboxes"
            raise InputError(f"{repository!r} is not the name of a repository in a registry", hint=hint)
        self._repository = repository

    def _remote(self, name: str) -> str:
        ours = re.fullmatch(r"orchestrator-(\w+):(\w+)", name)
        tag = f"{ours[1]}-{ours[2]}" if ours else f"from-{hashlib.sha256(name.encode()).hexdigest()[:20]}"
        return f"{self._repository}:{tag}"

    def push(self, names: Sequence[str], state: State) -> None:
        for name in names:
            state.note(f"pushing {name}")
            images.push_as(connect(), name, self._remote(name))

    def pull(self, source: Source, options: SandboxOptions, layout: Layout) -> list[str]:
        """Fetch those of a source's images that the registry has and the engine lacks. Returns their names."""
        engine = connect()

        def fetch(name: str) -> bool:
            options.state.note(f"looking for {name}")
            return images.pull_as(engine, self._remote(name), name)

        pulled: list[str] = []
        for names in _bases(options.build):
            if any(images.find(engine, name) for name in names):
                continue
            # A digest or an id cannot be given to a copy. Such a base is the same wherever it is pulled from.
            if nameable := [name for name in names if "sha256:" not in name]:
                if not (found := next(filter(fetch, nameable), None)):
                    return pulled
                pulled.append(found)
        wanted = _tags(_tops(source, options, layout))
        return pulled + [tag for tag in wanted if not images.find(engine, tag) and fetch(tag)]
