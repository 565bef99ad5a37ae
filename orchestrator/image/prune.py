"""Lists and removes the images that were built here."""

import time

from orchestrator.engine import images
from orchestrator.engine.connection import connect
from orchestrator.image.layer import KIND_LABEL
from orchestrator.image.task.store import TAG_PREFIX
from orchestrator.image.volume import prune_volumes

_TOP_DOWN = (
    "repo-difference",
    "repo",
    "browser",
    "packages-difference",
    "dependencies",
    "gateway",
    "egress",
    "tools",
    "base",
)
_VOLUMES = ("source", "libraries", "programs", "runtime", "overlay")


def _is_ours(tag: str) -> bool:
    """A task's image has the label of its base, and is kept by `ImageStore`."""
    return tag.startswith("orchestrator-") and not tag.startswith(TAG_PREFIX)


def our_images() -> list[images.StoredImage]:
    """The images that we built, newest first. One that a user built on ours has our label, but not our name."""
    found = images.list_images(connect(), KIND_LABEL)
    ours = [image for image in found if any(map(_is_ours, image.tags))]
    return sorted(ours, key=lambda image: -image.created)


def prune_images(older_than: float = 0, *, everything: bool = False) -> list[str]:
    """Remove our repo images, or with `everything` all that can be built again, unless a container uses them."""
    engine = connect()
    old = [image for image in our_images() if image.created <= time.time() - older_than]
    return prune_volumes(_VOLUMES if everything else _VOLUMES[:1], time.time() - older_than) + [
        tag
        for kind in (_TOP_DOWN if everything else _TOP_DOWN[:2])
        for image in old
        for tag in image.tags
        if image.labels[KIND_LABEL] == kind and _is_ours(tag) and images.remove(engine, tag)
    ]
