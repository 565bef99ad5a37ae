"""Puts a layer on an image without a container of that image."""

import hashlib
import json
import os
import posixpath
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import IO

from orchestrator.engine import images
from orchestrator.engine.connection import Engine, translated
from orchestrator.engine.containers import Container
from orchestrator.errors import EngineError
from orchestrator.waiting import raise_if_cancelled

_CHUNK = 1 << 20


def write_layer(container: Container, folders: Sequence[str], layer: IO[bytes]) -> str:
    """Write these folders of a build's container as one archive. Returns its digest."""
    api = container.engine.api
    with tarfile.TarFile(fileobj=layer, mode="w", copybufsize=_CHUNK) as joined:
        for folder in folders:
            above = posixpath.dirname(folder).lstrip("/")
            url = f"{api.base_url}/v{api.api_version}/containers/{container.name}/archive"
            with translated(f"copy {folder} out of {container.name}"):
                plain = {"Accept-Encoding": "identity"}
                response = api.get(url, params={"path": folder}, headers=plain, timeout=api.timeout, stream=True)
                api._raise_for_status(response)  # type: ignore[attr-defined]
                with response, tarfile.open(fileobj=response.raw, mode="r|", bufsize=_CHUNK // 4) as part:
                    for member in part:
                        raise_if_cancelled()
                        member.name, member.pax_headers = posixpath.join(above, member.name), {}
                        if member.islnk():
                            member.linkname = posixpath.join(above, member.linkname)
                        joined.addfile(member, part.extractfile(member) if member.isfile() else None)
    layer.seek(0)
    return "sha256:" + hashlib.file_digest(layer, "sha256").hexdigest()  # type: ignore[call-overload,no-any-return]


def _header(name: str, size: int) -> bytes:
    member = tarfile.TarInfo(name)
    member.size = size
    return member.tobuf()


def stack(engine: Engine, parent: str, layer: IO[bytes], digest: str, tag: str, labels: Mapping[str, str]) -> str:
    """Returns the new image's id. Docker's own store takes an archive without the layers that it already has."""
    with translated(f"inspect the image {parent}"):
        below = engine.api.inspect_image(parent)
    digests = [*below["RootFS"]["Layers"], digest]
    config = {
        "architecture": below["Architecture"],
        "os": below["Os"],
        "created": datetime.now(UTC).isoformat(),
        "config": below["Config"] | {"Labels": below["Config"]["Labels"] | labels},
        "rootfs": {"type": "layers", "diff_ids": digests},
        "history": [{} for _ in digests],
    }
    texts = {"config.json": config, "manifest.json": [{"Config": "config.json", "RepoTags": [tag], "Layers": digests}]}

    def archive() -> Iterator[bytes]:
        for name, value in texts.items():
            text = json.dumps(value).encode()
            yield _header(name, len(text)) + text + bytes(-len(text) % tarfile.BLOCKSIZE)
        yield _header(digest, layer.seek(0, os.SEEK_END))
        layer.seek(0)
        yield from iter(lambda: layer.read(_CHUNK), b"")
        yield bytes(2 * tarfile.BLOCKSIZE)

    images.load(engine, archive())
    if not (found := images.find(engine, tag)):
        raise EngineError(f"the engine did not keep the image {tag}")
    return found
