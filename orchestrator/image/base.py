"""The image that everything is built on: the user's, one bootstrapped from Debian's packages, or a public one."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from orchestrator.engine import images
from orchestrator.engine.connection import connect
from orchestrator.errors import BuildError, EngineError
from orchestrator.image.layer import KIND_LABEL
from orchestrator.options import State
from orchestrator.text import printable

PUBLIC_BASE = "python:3.11-slim-bookworm"
BOOTSTRAPPED = "orchestrator-bootstrap:bookworm"
_PACKAGES = "python3,python3-venv,git,procps,curl,socat,ca-certificates"
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def local_base() -> str | None:
    """The id of a default base that the engine already has."""
    return images.find(connect(), BOOTSTRAPPED) or images.find(connect(), PUBLIC_BASE)


def base_names(named: str | None) -> tuple[str, ...]:
    """The names that a base may have, in the order in which they are tried."""
    return (named,) if named else (BOOTSTRAPPED, PUBLIC_BASE)


def base_image(state: State, named: str | None = None) -> str:
    """The id of the image `named`, or of the default base, pulled if need be."""
    engine = connect()
    if found := images.find(engine, named) if named else local_base():
        return found
    reference = named or PUBLIC_BASE
    state.note(f"pulling {reference}")
    try:
        images.pull(engine, reference)
    except EngineError as error:
        hint = "" if named else "`orchestrator image bootstrap`, or --base-image and --gateway-base-image"
        raise BuildError(f"cannot pull the base image {reference}", details={"error": error.cause}, hint=hint) from None
    if not (found := images.find(engine, reference)):
        raise BuildError(f"the pull of the base image {reference} was cut short", hint="try again")
    return found


def bootstrap(state: State) -> str:
    """Make a base from Debian's packages, for a machine that reaches no registry. Later builds use it."""
    engine = connect()
    if not shutil.which("mmdebstrap"):
        raise BuildError("bootstrapping a base image needs mmdebstrap", hint="apt-get install mmdebstrap")
    state.note(f"bootstrapping {BOOTSTRAPPED} from Debian's packages")
    with tempfile.TemporaryDirectory(prefix="orchestrator-") as scratch:
        tar = Path(scratch, "base.tar")
        result = subprocess.run(
            ["mmdebstrap", "--variant=apt", f"--include={_PACKAGES}", "bookworm", tar],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if result.returncode:
            raise BuildError("mmdebstrap failed", details={"last output": printable(result.stderr[-1500:])})
        images.import_tar(engine, tar, BOOTSTRAPPED, [f"ENV PATH={_PATH}", f"LABEL {KIND_LABEL}=bootstrap"])
    return base_image(state, BOOTSTRAPPED)
