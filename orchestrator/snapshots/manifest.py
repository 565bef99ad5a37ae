"""What a snapshot's folder holds, and the file that describes it."""

from pathlib import Path
from typing import Annotated

from pydantic import AwareDatetime, BaseModel, StringConstraints, ValidationError

from orchestrator.errors import InputError, LimitExceeded
from orchestrator.files.tree import Tree
from orchestrator.files.untrusted_json import parse_json

# The formats: with the data root as plain files, or as chunks.
PLAIN, CHUNKED = 1, 2
MANIFEST = "snapshot.json"
MAX_MANIFEST = 1 << 16
# The data root, which has the evolved commits; and the packs of the commit that it grew from.
DATA, SOURCE = "data", "source"

Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$")]
Commit = Annotated[str, StringConstraints(pattern=r"^([0-9a-f]{40})?$")]


class SnapshotManifest(BaseModel, frozen=True):
    """The content of a snapshot's `snapshot.json`. The commits are empty for a sandbox without a repository.

    Attributes:
        head: The commit that the sandbox's repository was at.
        clone_head: The clone's HEAD.
        commit: The commit in the image: `clone_head`, or a child of it with the clone's uncommitted edits.
    """

    format: int = PLAIN
    id: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{16}$")]
    name: Name
    created: AwareDatetime
    # Where the sandbox's repo stood.
    head: Commit
    # The clone's HEAD, and the commit in the image: the same, or a child that holds the clone's uncommitted edits.
    clone_head: Commit
    commit: Commit
    # The image that the packs came out of, if that was on this machine.
    image_id: str = ""

    def save(self, folder: Path) -> None:
        Tree(folder).write(MANIFEST, self.model_dump_json(indent=2).encode())

    @classmethod
    def parse(cls, content: bytes, where: Path) -> "SnapshotManifest":
        stored = parse_json(content)
        version = stored.get("format") if isinstance(stored, dict) else None
        if isinstance(version, int) and version > CHUNKED:
            cause = f"the snapshot {where} has format {version}; this release reads up to {CHUNKED}"
            raise InputError(cause, hint="upgrade")
        try:
            if version in (PLAIN, CHUNKED):
                return cls.model_validate(stored)
        except ValidationError:
            pass
        raise InputError(f"{where} is not a snapshot, or its {MANIFEST} is damaged")

    @classmethod
    def load(cls, folder: Path) -> "SnapshotManifest":
        try:
            content = Tree(folder).read(MANIFEST, MAX_MANIFEST)
        except LimitExceeded:
            content = None
        return cls.parse(content or b"", folder)
