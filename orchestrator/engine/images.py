"""Images on the engine."""

import hashlib
import json
import os
import re
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

import requests
from docker import auth
from docker.utils import parse_repository_tag
from docker.utils.json_stream import json_stream

from orchestrator.engine.connection import Engine, Refused, translated
from orchestrator.engine.containers import Container
from orchestrator.files import descriptors
from orchestrator.waiting import cancellable, poll

_MISSING, _IN_USE = 404, 409
# Importing or committing a large image can keep the engine silent for minutes.
_SLOW = 1800
# What a container takes from its image's configuration. Engines fill the other fields in as they please.
_INHERITED = ("Env", "User", "WorkingDir", "Entrypoint", "Cmd", "Volumes")


@dataclass(frozen=True)
class StoredImage:
    id: str
    tags: tuple[str, ...]
    labels: Mapping[str, str]
    size: int
    created: int


@dataclass(frozen=True)
class BuildRequest:
    """`file` is the Dockerfile's path in the context. `timeout` is in seconds."""

    tag: str
    file: str
    arguments: Mapping[str, str]
    target: str
    timeout: float


def _short(name: str) -> str:
    """Podman spells out the registry of a name that has none."""
    return name.removeprefix("localhost/").removeprefix("docker.io/library/")


def find(engine: Engine, reference: str) -> str | None:
    """The id of an image that the engine has."""
    with translated(f"inspect the image {reference}", ignore=(_MISSING,)):
        return str(engine.api.inspect_image(reference)["Id"])
    return None


@cache
def settings_of(engine: Engine, image_id: str) -> Mapping[str, Any]:
    """Its `Env`, `User`, `Entrypoint` and so on, less the empty ones."""
    with translated(f"inspect the image {image_id}"):
        return {name: value for name, value in (engine.api.inspect_image(image_id)["Config"] or {}).items() if value}


@cache
def layers_of(engine: Engine, image_id: str) -> tuple[list[str], list[str]]:
    """The digests of an image's layers, from the lowest up, and its tags."""
    with translated(f"inspect the image {image_id}"):
        found = engine.api.inspect_image(image_id)
    return found["RootFS"]["Layers"], [_short(tag) for tag in found["RepoTags"] or []]


@cache
def content_digest(engine: Engine, image_id: str) -> str:
    """Of an image's layers, platform and configuration.

    Its id will not do. In containerd's store that is the digest of a manifest or an index, which a push can change.
    """
    with translated(f"inspect the image {image_id}"):
        found = engine.api.inspect_image(image_id)
    config = {name: value for name, value in (found["Config"] or {}).items() if name in _INHERITED and value}
    content = [found["RootFS"]["Layers"], found["Os"], found["Architecture"], config]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _follow(action: str, events: Callable[[], Iterable[Mapping[str, Any]]]) -> list[Mapping[str, Any]]:
    """The events of a long call. Its status is sent first, so a failure can show only in one of them."""
    with translated(action):
        seen = cancellable(lambda: [event for event in events() if not event.get("progressDetail")])
    if error := next((event["error"] for event in seen if "error" in event), None):
        raise Refused(f"the engine could not {action}: {error}")
    return seen


def pull(engine: Engine, reference: str) -> None:
    _follow(f"pull {reference}", lambda: engine.api.pull(reference, stream=True, decode=True))


def _until_done(
    engine: Engine, action: str, post: Callable[[], requests.Response], timeout: float, note: Callable[[str], None]
) -> str:
    """Follow a long call, and return its error or "". Raises TimeoutError.

    The engine gives the call up when its connection closes: at the time-out, at a cancellation, or if we are killed.
    """
    outcome: Future[str] = Future()
    guard = threading.Lock()
    line: socket.socket | None = None
    is_abandoned = False

    def follow() -> str:
        nonlocal line
        with translated(action), post() as response:
            engine.api._raise_for_status(response)  # type: ignore[attr-defined]
            descriptor = descriptors.keep_from_children(os.dup(response.raw.fileno()))
            with guard:
                line = socket.socket(fileno=descriptor)
            try:
                events: Iterable[Any] = () if is_abandoned else json_stream(response.iter_content(None))
                for event in events:
                    if "error" in event:
                        return str(event["error"])
                    note(event.get("stream", ""))
                return ""
            finally:
                with guard:
                    descriptors.close(line.detach())
                    line = None

    def run() -> None:
        try:
            outcome.set_result(follow())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        if not poll(lambda: outcome.done() or None, timeout, shortest=0.01):
            raise TimeoutError
        return outcome.result()
    finally:
        with guard, suppress(OSError):
            is_abandoned = True
            if line:
                line.shutdown(socket.SHUT_RDWR)


def pull_within(engine: Engine, reference: str, platform: str, timeout: float) -> str:
    """Returns why it failed, or "". Raises TimeoutError."""
    api = engine.api
    repository, tag = parse_repository_tag(reference)

    def post() -> requests.Response:
        login = auth.get_config_header(api, auth.resolve_repository_name(repository)[0])
        return api.post(
            f"{api.base_url}/v{api.api_version}/images/create",
            params={"fromImage": repository, "tag": tag or "latest", "platform": platform or None},
            headers={"X-Registry-Auth": login} if login else {},
            stream=True,
            timeout=timeout + 60,
        )

    return _until_done(engine, f"pull {reference}", post, timeout, lambda _: None)


def build(engine: Engine, request: BuildRequest, context: IO[bytes], note: Callable[[str], None]) -> str:
    """With the classic builder, from a tar of the context. Returns why it failed, or "". Raises TimeoutError."""
    api = engine.api

    def post() -> requests.Response:
        # As `docker build` does, it passes the proxies of Docker's own config.json.
        arguments = {**api._proxy_configs.get_environment(), **request.arguments}  # type: ignore[attr-defined]
        query = {"t": request.tag, "dockerfile": request.file, "target": request.target, "forcerm": "1"}
        return api.post(
            f"{api.base_url}/v{api.api_version}/build",
            params={**query, "buildargs": json.dumps(arguments)},
            headers={"Content-Type": "application/x-tar"},
            data=context,
            stream=True,
            timeout=request.timeout + 60,
        )

    try:
        return _until_done(engine, "build an image", post, request.timeout, note)
    except Refused as refusal:
        # It turns down a Dockerfile that it cannot parse before it starts.
        if refusal.status == 400 or "dockerfile" in refusal.cause.lower():
            return refusal.cause.partition(": ")[2]
        raise


def _tag(engine: Engine, image: str, reference: str) -> None:
    repository, tag = parse_repository_tag(reference)
    with translated(f"name an image {reference}"):
        engine.api.tag(image, repository, tag)


def push_as(engine: Engine, image: str, remote: str) -> None:
    """Send an image to a registry, with the credentials of `docker login`. The remote name does not stay here."""
    _tag(engine, image, remote)
    try:
        _follow(f"push {remote}", lambda: engine.api.push(remote, stream=True, decode=True))
    finally:
        remove(engine, remote)


def pull_as(engine: Engine, remote: str, reference: str) -> bool:
    """Fetch an image and keep it under another name. False: the registry has no such image."""
    try:
        pull(engine, remote)
    except Refused as refusal:
        # Engines agree on the registry's word for it, but not on a status.
        if re.search("(manifest|name) unknown|: not found$", refusal.cause):
            return False
        raise
    _tag(engine, remote, reference)
    remove(engine, remote)
    return True


def save(engine: Engine, references: Sequence[str]) -> Iterator[bytes]:
    """One archive of several images, with each shared layer once. The SDK can save only one."""
    api = engine.api
    with translated("save images"):
        url = f"{api.base_url}/v{api.api_version}/images/get"
        with api.get(url, params={"names": references}, stream=True, timeout=_SLOW) as response:
            api._raise_for_status(response)  # type: ignore[attr-defined]
            yield from response.iter_content(1 << 20)


def load(engine: Engine, archive: Iterable[bytes]) -> list[str]:
    """Returns the names of the images that were in it."""
    api = engine.api

    def events() -> Iterator[Any]:
        url = f"{api.base_url}/v{api.api_version}/images/load"
        response = api.post(url, params={"quiet": 1}, data=archive, timeout=_SLOW)
        api._raise_for_status(response)  # type: ignore[attr-defined]
        return json_stream(iter([response.text]))

    text = "\n".join(event.get("stream", "") for event in _follow("load the archive", events))
    return [_short(name) for names in re.findall(r"Loaded image.*: (\S+)", text) for name in names.split(",")]


def import_tar(engine: Engine, tar: Path, reference: str, changes: list[str]) -> None:
    repository, tag = reference.split(":")
    with translated(f"import {reference}"):
        engine.api.import_image_from_file(str(tar), repository=repository, tag=tag, changes=changes)


def commit(container: Container, reference: str, labels: Mapping[str, str]) -> str:
    """Save a stopped container's files as an image; return its id."""
    api = container.engine.api
    repository, tag = reference.split(":")
    query = {"container": container.name, "repo": repository, "tag": tag}
    if container.engine.host.podman:
        # It ignores the configuration in the body.
        changes = [f"LABEL {name}={value}" for name, value in labels.items()]
        query["changes"] = "\n".join([*changes, "ENTRYPOINT []", 'CMD ["sh"]', "WORKDIR /"])
    with translated(f"save {reference}"):
        response = api.post(
            f"{api.base_url}/v{api.api_version}/commit",
            params=query,
            json={"Labels": labels, "Entrypoint": [], "Cmd": ["sh"], "WorkingDir": "/"},
            timeout=_SLOW,
        )
        api._raise_for_status(response)  # type: ignore[attr-defined]
        return "sha256:" + str(response.json()["Id"]).removeprefix("sha256:")


def list_images(engine: Engine, label: str) -> list[StoredImage]:
    with translated("list images"):
        rows = engine.api.images(filters={"label": label})
    return [
        StoredImage(row["Id"], tuple(map(_short, row["RepoTags"] or ())), row["Labels"], row["Size"], row["Created"])
        for row in rows
    ]


def all_ids(engine: Engine) -> set[str]:
    with translated("list images"):
        return set(engine.api.images(quiet=True))


def unnamed(engine: Engine) -> set[str]:
    """The ids of the images that have no name, and that no other is built on."""
    with translated("list images"):
        return set(engine.api.images(quiet=True, filters={"dangling": True}))


def names_of(engine: Engine, image_id: str) -> list[str] | None:
    """None if the engine has no such image."""
    with translated(f"inspect the image {image_id}", ignore=(_MISSING,)):
        return list(engine.api.inspect_image(image_id)["RepoTags"] or ())
    return None


def size_above(engine: Engine, image_id: str, base: str = "") -> int:
    """An image's bytes, less those of `base` if it is built on that."""
    with translated(f"inspect the image {image_id}"):
        found = engine.api.inspect_image(image_id)
        below = engine.api.inspect_image(base) if base else None
    shared = below["RootFS"].get("Layers", []) if below else []
    is_on_it = below and found["RootFS"].get("Layers", [])[: len(shared)] == shared
    return max(int(found["Size"] - (below["Size"] if below and is_on_it else 0)), 0)


def remove(engine: Engine, reference: str) -> bool:
    """Remove an image, unless a container uses it."""
    with translated(f"remove the image {reference}", ignore=(_MISSING, _IN_USE)):
        engine.api.remove_image(reference)
        return True
    return False
