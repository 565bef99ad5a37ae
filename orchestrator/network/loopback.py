"""How calls pass between our loopback and a sandbox's helpers, wherever the engine has put those."""

import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from orchestrator.engine.connection import Engine
from orchestrator.engine.host import Reach
from orchestrator.engine.spec import Bind
from orchestrator.errors import EngineError
from orchestrator.files.tree import Tree
from orchestrator.network.gateway.config import BridgeConfig
from orchestrator.network.topology import BRIDGE, Destination, Topology, tcp


@dataclass(frozen=True)
class Loopback:
    """What the gateway and the relay need. `ways` are socat's addresses for the relay's destinations."""

    ways: dict[Destination, str]
    relay_network: Literal["none", "bridge", "host"]
    # The server's port on our loopback; 0 if the engine is to publish one.
    port: int = 0
    binds: Sequence[Bind] = ()
    bridge: BridgeConfig | None = None


def shares_sockets(engine: Engine) -> bool:
    """Whether a helper is to call sockets of ours. SELinux usually forbids that."""
    return engine.reach is Reach.APART or (engine.reach is Reach.NATIVE and "selinux" not in engine.host.security)


def bridges_all(engine: Engine) -> bool:
    """Whether we reach all that a container could. The engine's set-up of a network costs more than the container."""
    return engine.reach is Reach.NATIVE and not engine.host.rootless and shares_sockets(engine)


def open_loopback(engine: Engine, folder: Path, topology: Topology, held: ExitStack) -> Loopback:
    """`held` is closed when the controller stops the sandbox or lets go of it."""
    if engine.reach is Reach.APART or topology.bridged:
        return _start_bridge(Tree(folder / "bridge", engine.owner), topology, held)
    destinations = topology.to_host.values()
    if engine.reach is Reach.VM:
        name = engine.host.name_of_our_loopback
        return Loopback({where: tcp(replace(where, host=name)) for where in destinations}, "bridge")
    return Loopback({where: tcp(where) for where in destinations}, "host")


def _start_bridge(shared: Tree, topology: Topology, held: ExitStack) -> Loopback:
    shared.root.mkdir()
    api, alive = (f"{topology.salt}-{name}.sock" for name in ("api", "alive"))
    names = {where: f"{topology.salt}-relay-{index}.sock" for index, where in enumerate(topology.to_host.values())}
    of_gateway = {where: os.path.basename(path) for where, path in topology.bridged.items()}
    with ExitStack() as ours:
        folder = os.open(shared.root, os.O_RDONLY | os.O_DIRECTORY)
        ours.callback(os.close, folder)

        def listen(name: str) -> int:
            try:
                # A socket's path may have only 107 bytes.
                server = socket.create_server(f"/proc/self/fd/{folder}/{name}", family=socket.AF_UNIX, backlog=256)
            except OSError as error:
                cause = f"cannot make a socket in {shared.root}: {error.strerror}"
                raise EngineError(cause, hint="--home DIR, on a volume or a local disk") from None
            # The private folder above keeps other users out.
            os.chmod(name, 0o666, dir_fd=folder)
            return ours.enter_context(server).fileno()

        shared.hand_over()
        inward = ours.enter_context(socket.create_server(("127.0.0.1", 0), backlog=256))
        descriptors = {"folder": folder, "inward": inward.fileno(), "alive": listen(alive)}
        outward = [
            (listen(name), where.host, where.port, each is of_gateway)
            for each in (names, of_gateway)
            for where, name in each.items()
        ]
        plan = json.dumps({**descriptors, "api": api, "outward": outward})
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", Path(__file__).with_name("bridge.py"), plan],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[*descriptors.values(), *(row[0] for row in outward)],
            cwd="/",
            # No key goes along. Some builds of Python cannot start without this one variable.
            env={name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"},
            start_new_session=True,
        )
        port = inward.getsockname()[1]
    assert process.stdin
    held.callback(process.stdin.close)
    threading.Thread(target=process.wait, name="bridge", daemon=True).start()
    return Loopback(
        {where: f"UNIX-CONNECT:{BRIDGE}/{name}" for where, name in names.items()},
        "none",
        port,
        [Bind(shared.root, BRIDGE, writable=True)],
        BridgeConfig(api=f"{BRIDGE}/{api}", alive=f"{BRIDGE}/{alive}"),
    )
