"""Runs at the start of every interpreter of the sandbox's virtual environment, through a `.pth` file."""

import gc
import os
import sys

SITE = os.path.dirname(__file__)
# In a task's own image, all that is ours lies under one hidden folder.
HIDDEN = sys.prefix.startswith("/.orchestrator/")
GATEWAY_CA = "/.orchestrator/files/ca.pem" if HIDDEN else "/run/orchestrator/ca.pem"
# The process for which the two short cuts are taken. Tasks, their commands and checks get neither.
SERVER_PID = "/.orchestrator/state/server.pid" if HIDDEN else "/run/private/server.pid"
LIBRARIES = "/.orchestrator/dependencies/site-packages" if HIDDEN else SITE
INSTALLED = os.path.join(sys.prefix, "installed")


def content(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def trust_gateway() -> None:
    """Add the gateway's CA to certifi's bundle: some clients trust nothing else, and an upgrade replaces the file."""
    ca = content(GATEWAY_CA)
    with open(os.path.join(SITE, "certifi", "cacert.pem"), "r+b") as bundle:
        bundle.seek(-len(ca), os.SEEK_END)
        if bundle.read() != ca:
            bundle.write(b"\n" + ca)


def state(requirements: str) -> bytes:
    """All that decides whether pip has work to do: what is asked for, and what is installed."""
    installed = sorted(name for name in os.listdir(SITE) if name.endswith((".dist-info", ".egg-info")))
    return os.fsencode("\0".join([os.path.relpath(requirements), *installed, ""])) + content(requirements)


def is_installed(requirements: str) -> bool:
    return state(requirements) == content(INSTALLED)


def preload() -> None:
    """Import the libraries that SANDBOX_PRELOAD names, in this interpreter alone, unless pip may yet replace them."""
    names = os.environ.pop("SANDBOX_PRELOAD", "").split()
    if not names or int(content(SERVER_PID)) != os.getpid():
        return
    if not is_installed(os.fsdecode(content(INSTALLED).partition(b"\0")[0])):
        return
    # What an import makes stays for good. Searching it for garbage costs a fifth of the import, and more in each fork.
    gc.disable()
    try:
        for name in names:
            top = name.partition(".")[0]
            if os.path.isdir(f"{LIBRARIES}/{top}") and not (os.path.exists(top) or os.path.exists(f"{top}.py")):
                __import__(name)
    finally:
        gc.freeze()
        gc.enable()


def skip_satisfied_install() -> None:
    """Answer the server's `python -m pip install -q -r FILE` at once if pip has met that file in this very state."""
    *command, requirements = getattr(sys, "orig_argv", [""])
    if (
        command[1:] == ["-m", "pip", "install", "-q", "-r"]
        and int(content(SERVER_PID)) == os.getppid()
        and is_installed(requirements)
    ):
        os._exit(0)


for step in trust_gateway, skip_satisfied_install, preload:
    try:  # noqa: SIM105 (contextlib would cost every interpreter a millisecond)
        step()
    except (OSError, ValueError, ImportError):
        pass
