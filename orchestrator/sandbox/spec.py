"""What to run in a sandbox, and where things lie inside one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.files.tree import Tree
from orchestrator.image.build import Image
from orchestrator.network.route import Route
from orchestrator.sandbox.http import Reply

REPO = "/repo"
DATA = "/data"
HOME = "/home/sandbox"
CONTROL = "/run/orchestrator"
FILES = f"{CONTROL}/files"


def unless_server_error(reply: Reply) -> str:
    return f"status {reply.status}" if reply.status >= 500 else ""


@dataclass(frozen=True)
class Spec:
    """Describe the HTTP server that a `Sandbox` runs.

    Attributes:
        command: The argument list that starts the server.
        port: The port on which it listens, on the sandbox's loopback.
        image: An image from `build_image`. The default has Python and no repository.
        env: The server's variables, in addition to the image's own, `PATH`, `HOME`, `USER`, `LOGNAME` and `LANG`.
        files: File contents by name. They appear read-only under `/run/orchestrator/files`, and their digests are
            verified before the server starts.
        routes: The services that the server may call through the gateway.
        data_root: A host directory to mount at `/data`. The default is a temporary directory.
        masks: Top-level files of the data root to exclude from the mount. Each maps to the entry of `files` that
            replaces it.
        off_limits: Host paths, by description, that neither the data root nor a workspace may overlap.
        seed: Fills the data root after it has been locked.
        ready_path: The path that is polled for readiness.
        not_ready: Returns why a reply from `ready_path` is not ready, or "" if it is. It may raise `NotReady`.
        probe: Replaces `ready_path` and `not_ready`. It receives a function that GETs a path, and the data root.
        attached: Set this if the server will not be detached. It makes the start faster.
    """

    command: Sequence[str]
    port: int
    image: Image | None = None
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    routes: Sequence[Route] = ()
    data_root: Path | None = None
    masks: Mapping[str, str] = field(default_factory=dict)
    off_limits: Mapping[str, Path] = field(default_factory=dict)
    seed: Callable[[Tree], None] | None = None
    ready_path: str = "/"
    not_ready: Callable[[Reply], str] = unless_server_error
    probe: Callable[[Callable[[str], Reply], Tree], str] | None = None
    attached: bool = False
