"""Brings a sandbox up. Whatever step fails, nothing is left."""

import secrets
import threading
import time
from contextlib import suppress
from dataclasses import replace

from orchestrator.engine.connection import connect
from orchestrator.engine.folder import Folder
from orchestrator.engine.lifeline import Lifeline
from orchestrator.errors import InputError, NotReady, OrchestratorError, SandboxDied, SandboxUnreachable
from orchestrator.files import alias, subfolder
from orchestrator.files.disk import disk_errors
from orchestrator.files.tree import Tree
from orchestrator.image.build import build_image, helper_images
from orchestrator.image.volume import SharedFiles
from orchestrator.network.loopback import bridges_all, shares_sockets
from orchestrator.network.proxy import CompanyProxy
from orchestrator.network.topology import Topology
from orchestrator.options import SandboxOptions
from orchestrator.sandbox import data_root
from orchestrator.sandbox.handle import Handle
from orchestrator.sandbox.http import Reply
from orchestrator.sandbox.launch import LAUNCHER, Containers
from orchestrator.sandbox.limits import more_memory, size
from orchestrator.sandbox.record import Record
from orchestrator.sandbox.spec import Spec
from orchestrator.waiting import poll

_DETACHED_SECONDS = 8 * 3600
_FEWEST_SECONDS_BETWEEN_CHECKS, _MOST_SECONDS_BETWEEN_CHECKS = 1, 3
_SECONDS_BETWEEN_LINKS = 0.25
_NO_LAUNCHER = f"can't open file '{LAUNCHER[-1]}'"


class OwnedHandle(Handle):
    """The handle of the process that starts a sandbox. The sandbox ends when this process does."""

    def __init__(self, spec: Spec, options: SandboxOptions) -> None:
        network, home = options.network, options.state.home
        proxy = CompanyProxy.chosen(network.proxy)
        topology = Topology(spec.port, spec.routes, network.forward_port, network.connect_to, network.has_egress, proxy)
        root = spec.data_root and alias.own_name(spec.data_root.resolve())
        if nested := [path for path in spec.masks if "/" in path]:
            raise InputError(f"only a file at the top of the data root can be masked, not {nested[0]}")
        if root:
            data_root.refuse_overlap(root, {"our own state": home / "sandboxes", **spec.off_limits})
        connect().require_usable()
        for path in filter(None, [home.resolve(), root]):
            connect().shared(path)
        # One that outlives its controller should need no process of the host's, which a logout may end.
        topology = replace(
            topology, shares_sockets=shares_sockets(connect()), bridges_all=spec.attached and bridges_all(connect())
        )
        image = spec.image or build_image(None, options)
        self._helper_images = helper_images(options)
        self._shared = SharedFiles.of(image.id, options.state, has_own_base=bool(options.build.base_image))
        # No helper can write to its image.
        SharedFiles.of(self._helper_images["gateway"], options.state, has_own_base=False)
        self._spec, self._network, self._topology = spec, network, topology
        self._lifelines: list[Lifeline] = []
        folder = Folder.new(home)
        record = Record(
            image=image,
            data_root=root or folder.path / "data",
            off_limits={**spec.off_limits, **({"the data root": root} if root else {})},
            masks=tuple(spec.masks),
            limits=options.limits,
            roles=topology.roles,
            volumes=(*topology.volumes, *(name for overlay in self._shared.overlays for name in overlay.volumes)),
            token=secrets.token_hex(20),
            started=time.time(),
        )
        super().__init__(folder, record, options.state)
        self.owns_data_root = False

    def start(self, timeout: float) -> None:
        try:
            with disk_errors(f"start sandbox {self.name}"):
                self._take_data_root()
                self._start_containers()
                self._await_ready(timeout)
                self._keep_links_current()
        except BaseException as error:
            with suppress(OrchestratorError):
                self.stop()
            # Podman mounts an empty folder in place of one that it does not have.
            if isinstance(error, SandboxDied) and _NO_LAUNCHER in error.details.get("last output", ""):
                raise self.engine.cannot_see(self.state.home) from None
            raise

    def detach(self) -> None:
        """Let the sandbox outlive this process, until it is stopped or its time to live ends."""
        seconds = self.record.limits.ttl or _DETACHED_SECONDS
        self.update(expires=time.time() + seconds)
        for lifeline in self._lifelines:
            lifeline.send(f"detach {seconds}\n".encode())
        self.held.close()
        self.folder.release()

    def _take_data_root(self) -> None:
        if self.is_throwaway:
            self.data.root.mkdir()
        else:
            self.held.enter_context(data_root.taken(self.record.data_root))
            self.owns_data_root = True
            self.update(mounted=data_root.place_to_mount(self.record.data_root, self.name, self._spec.masks))
            self.data = Tree(self.record.data_folder, self.engine.owner)
        if self._spec.seed:
            self._spec.seed(self.data)
        if self.record.image.commit:
            data_root.bind_to_code(self.data, self.record.image)
            data_root.make_git_mount_source(self.data)
        for path, name in self._spec.masks.items():
            self.data.write(path, self._spec.files[name], 0o444)
        self.data.hand_over()
        self.data.write(data_root.OWNER, self.name.encode())

    def _keep_links_current(self) -> None:
        """The caller reads the data root by its own paths, whatever the server adds to the top of it."""

        def follow() -> None:
            while not released.wait(_SECONDS_BETWEEN_LINKS):
                subfolder.update_links(self.record.data_root)

        if self._spec.masks:
            subfolder.update_links(self.record.data_root)
            released = threading.Event()
            self.held.callback(released.set)
            threading.Thread(target=follow, daemon=True).start()

    def _start_containers(self) -> None:
        # From here on `gc` must know the data root, whenever this process dies.
        self.update()

        containers = Containers(self._spec, self._network, self._topology, self.folder, self.record)
        # The server's boot takes longest, so the engine does nothing else until that has begun.
        containers.sandbox(self._shared).bring_up(self.containers["sandbox"], self.held, self._lifelines)
        self.update(port=containers.start(self._helper_images, self.containers, self.held, self._lifelines))

    def _await_ready(self, timeout: float) -> None:
        spec, seen = self._spec, ""
        began = checked = time.monotonic()

        def get(path: str) -> Reply:
            return self.request("GET", path, None, min(timeout, 5), check=False)

        def ready() -> bool | None:
            nonlocal seen, checked
            # A slow boot is a sign of a busy machine, which questions to the engine would make busier.
            pause = min(max((checked - began) / 3, _FEWEST_SECONDS_BETWEEN_CHECKS), _MOST_SECONDS_BETWEEN_CHECKS)
            if time.monotonic() > checked + pause:
                self.check()
                checked = time.monotonic()
            try:
                seen = spec.probe(get, self.data) if spec.probe else spec.not_ready(get(spec.ready_path))
            except SandboxUnreachable as error:
                seen = error.cause
            return None if seen else True

        try:
            if not poll(ready, timeout, shortest=0.01, longest=0.1):
                self.check()
                raise self._too_late(timeout, seen)
        except NotReady as error:
            raise self.explain(error) from None
        self.update(ready=True)

    def _too_late(self, timeout: float, seen: str) -> NotReady:
        error = NotReady(f"sandbox {self.name} was not ready in {timeout:g} s", details={"last seen": seen})
        limits = self.record.limits
        # Just short of its limit, a server is not killed, but spends its time reading its own code again.
        with suppress(OrchestratorError):
            if self.containers["sandbox"].memory_used() > 0.95 * limits.memory:
                error.details["memory"] = f"it was at its {size(limits.memory)} limit"
                error.hint = more_memory(limits)
        return error
