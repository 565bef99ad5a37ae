"""The containers of one sandbox: what each mounts, and the plan that its launcher is sent."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.engine.connection import connect
from orchestrator.engine.containers import Container, explain_other_directory
from orchestrator.engine.folder import DATA_LABEL, Folder
from orchestrator.engine.hold import ANSWER, REQUEST, hold_key
from orchestrator.engine.lifeline import Lifeline
from orchestrator.engine.spec import HOSTNAME, Bind, ContainerSpec
from orchestrator.files.tree import Tree
from orchestrator.image.assets import ASSETS
from orchestrator.image.volume import SharedFiles, shared_programs
from orchestrator.network import egress
from orchestrator.network.calls import make_record_folder
from orchestrator.network.certificates import issue, read_authorities
from orchestrator.network.gateway_config import RECORD, UPSTREAM_CA, gateway_config
from orchestrator.network.loopback import Loopback, open_loopback
from orchestrator.network.topology import GATEWAY_PORT, OUTBOUND, PRIVATE, RELAYED, SOCKETS, Topology, from_socket
from orchestrator.options import Limits, Network
from orchestrator.sandbox import data_root
from orchestrator.sandbox.limits import BREACH_NOTE, watch_plan
from orchestrator.sandbox.record import Record
from orchestrator.sandbox.spec import CONTROL, DATA, FILES, HOME, REPO, Spec
from orchestrator.workspace.copy import WORKSPACES

LAUNCHER = ("python3", "-I", "-S", f"{CONTROL}/launcher.py")
SAVE_EDITS = ("sh", f"{CONTROL}/repo.sh", "save")
VENV_PATH = "/opt/venv/bin:"
USER = "sandbox"
# Of every container that runs a task's commands. The image's variables come over the first, and under the second.
DEFAULT_VARIABLES = {"LANG": "C.UTF-8"}
USER_VARIABLES = {"HOME": HOME, "USER": USER, "LOGNAME": USER}
WEEK = 7 * 86400
_BUNDLE = f"{PRIVATE}/ca-bundle.pem"
_PUBLIC_AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"
_MOUNTS = {"sockets": SOCKETS, "relayed": RELAYED, "outbound": OUTBOUND}
# Each is the only one that some common client heeds.
TRUST_VARIABLES = frozenset(
    {"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT", "NODE_EXTRA_CA_CERTS"}
)
# Squid will not run as user 0 and cannot leave it without capabilities, so there it is made to think that it has.
_NOT_ROOT = {"LD_PRELOAD": "libuid_wrapper.so", "UID_WRAPPER": "1"}
# The gateway needs so much only for the largest requests that it takes.
_HELPER_LIMITS = Limits(memory=1 << 30, cpus=1, pids=512)
_GATEWAY = ("python3", "-S", "-m", "gateway")
# In a sandbox's folder: the gateway's record.
CALLS = "calls"


@dataclass(frozen=True)
class Launch:
    """One container, and what its launcher does once folders have been given `modes`. `plan` may hold keys."""

    container_spec: ContainerSpec
    plan: Mapping[str, Any] = field(repr=False)
    modes: Mapping[str, str] = field(default_factory=dict)

    def start(self, container: Container) -> Lifeline:
        container.create(self.container_spec)
        lifeline = container.attach()
        try:
            container.start()
            if self.modes:
                container.set_modes(self.modes)
            lifeline.send(json.dumps(self.plan).encode() + b"\n")
        except BaseException:
            lifeline.close()
            raise
        lifeline.keep_alive()
        return lifeline

    def bring_up(self, container: Container, held: ExitStack, lifelines: list[Lifeline]) -> None:
        """It runs until `held` is closed."""
        lifelines.append(lifeline := container.bring_up(self.start))
        held.callback(lifeline.close)


def launcher_plan(limits: Limits, command: Sequence[str], env: Mapping[str, str], **more: Any) -> dict[str, Any]:
    """See `images/runtime/launcher.py`."""
    empty = {"sidecars": [], "digests": {}, "after": [], "input": ""}
    return empty | {"command": command, "env": env, "path": VENV_PATH, "ttl": limits.ttl or WEEK, **more}


def control_folder(folder: Folder, files: Mapping[str, bytes]) -> Bind:
    """The launcher and `files`, which every container of the sandbox sees read-only."""
    control = Tree(folder.path / "control")
    (control.root / "files").mkdir(parents=True)
    for path in control.root, control.root / "files":
        path.chmod(0o755)
    names = "launcher.py", "watch.py", "hold.py", "repo.sh"
    runtime = {name: (ASSETS / "runtime" / name).read_bytes() for name in names}
    for name, content in {**runtime, **files}.items():
        control.write(name, content)
    return Bind(control.root, CONTROL)


def hosts_file(control: Bind, loopback_names: Sequence[str] = (), name: str = "hosts") -> Path:
    """For a container with no network, in which these names too lead to its own loopback."""
    lines = ["127.0.0.1 localhost", "::1 localhost ip6-localhost ip6-loopback"]
    lines += [f"127.0.0.1 {host}" for host in (HOSTNAME, *loopback_names)]
    Tree(control.source).write(name, "".join(f"{line}\n" for line in lines).encode())
    return control.source / name


def account_files(control: Bind) -> list[Bind]:
    """No image knows the uid that a container gets, and many programs fail for a user with no name."""
    uid, gid = connect().user
    accounts = {
        "passwd": f"{USER}:x:{uid}:{gid}::{HOME}:/bin/bash\nroot:x:0:0::/root:/bin/bash\nnobody:x:65534:65534::/:\n",
        "group": f"{USER}:x:{gid}:\nroot:x:0:\nnogroup:x:65534:\n",
    }
    for name, lines in accounts.items():
        Tree(control.source).write(name, lines.encode())
    return [Bind(control.source / name, f"/etc/{name}") for name in accounts]


class Helpers:
    """The containers beside a sandbox. `files` go into the folder that all of them see."""

    def __init__(
        self,
        network: Network,
        topology: Topology,
        folder: Folder,
        token: str,
        limits: Limits,
        files: Mapping[str, bytes] = {},
    ) -> None:
        self._network, self._topology, self._folder, self._token, self._limits = (
            network,
            topology,
            folder,
            token,
            limits,
        )
        engine, files = connect(), dict(files)
        self.certificates = issue(topology.tls_hosts) if topology.tls_hosts else None
        if self.certificates:
            files["ca.pem"] = self.certificates.authority.encode()
        if network.ca_file:
            files[Path(UPSTREAM_CA).name] = read_authorities(network.ca_file)
        self._is_user_0 = engine.user[0] == 0
        self._control = control_folder(folder, files)
        make_record_folder(folder.path / CALLS)
        Tree(folder.path / CALLS, engine.owner).hand_over()

    def start(
        self, images: Mapping[str, str], containers: Mapping[str, Container], held: ExitStack, lifelines: list[Lifeline]
    ) -> int:
        """Returns the server's port on our loopback."""
        loopback = open_loopback(connect(), self._folder.path, self._topology, held)
        launches = self._launches(images, loopback)
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda role: launches[role].bring_up(containers[role], held, lifelines), launches))
        return loopback.port or containers["gateway"].state().port

    def _volumes(self, *names: str) -> dict[str, str]:
        return {self._folder.resource(name): _MOUNTS[name] for name in names if name in self._topology.volumes}

    def _helper(self, image: str, *volumes: str, binds: Sequence[Bind] = (), **network: Any) -> ContainerSpec:
        return ContainerSpec(
            image,
            LAUNCHER,
            self._folder.labels,
            _HELPER_LIMITS,
            binds=[self._control, *binds],
            volumes=self._volumes(*volumes),
            disk_volumes=shared_programs(image),
            scratch=[PRIVATE],
            read_only=True,
            family=self._folder.name,
            **network,
        )

    def _gateway(self, image: str, loopback: Loopback) -> Launch:
        config = json.dumps(
            gateway_config(self._token, self._topology, self.certificates, self._network, loopback.bridge)
        )
        sidecars = self._topology.gateway_relays()
        plan = launcher_plan(self._limits, _GATEWAY, {"PYTHONPATH": "/opt/gateway"}, input=config, sidecars=sidecars)
        binds = [*loopback.binds, Bind(self._folder.path / CALLS, RECORD, writable=True)]
        network: dict[str, Any] = {"network": "bridge", "published": None if loopback.bridge else GATEWAY_PORT}
        if loopback.bridge and not self._topology.gateway_needs_network:
            network = {"hosts": hosts_file(self._control, name="gateway-hosts")}
        return Launch(self._helper(image, *_MOUNTS, binds=binds, **network), plan)

    def _egress(self, image: str) -> Launch:
        """Squid parses what tasks send it, so it has a container of its own, which no key enters."""
        path = f"{PRIVATE}/squid.conf"
        script = f'cat >{path} && /usr/sbin/squid -N -d0 -f {path} | socat -u STDIN "$0"'
        plan = launcher_plan(
            self._limits,
            ["sh", "-c", script, self._topology.egress_log],
            _NOT_ROOT if self._is_user_0 else {},
            input=egress.squid_config(self._network, self._topology, egress.own_addresses()),
            sidecars=self._topology.egress_relays(),
        )
        return Launch(self._helper(image, "sockets", "outbound", network="bridge"), plan)

    def _launches(self, images: Mapping[str, str], loopback: Loopback) -> dict[str, Launch]:
        """The gateway; and where they are needed, the relay to the host's loopback and the egress proxy."""
        launches = {"gateway": self._gateway(images["gateway"], loopback)}
        if relays := [from_socket(path, loopback.ways[where]) for path, where in self._topology.to_host.items()]:
            plan = launcher_plan(self._limits, relays[0], {}, sidecars=relays[1:])
            container_spec = self._helper(
                images["gateway"], *_MOUNTS, binds=loopback.binds, network=loopback.relay_network
            )
            launches["relay"] = Launch(container_spec, plan)
        if self._topology.egress:
            launches["egress"] = self._egress(images["egress"])
        return launches


class Containers(Helpers):
    """With the sandbox itself."""

    def __init__(self, spec: Spec, network: Network, topology: Topology, folder: Folder, record: Record) -> None:
        # `hold` is there from the start, since a virtual machine may remember that a path was missing.
        files = {"hold": b"", **{f"files/{name}": content for name, content in spec.files.items()}}
        super().__init__(network, topology, folder, record.token, record.limits, files)
        self._spec, self._record = spec, record
        self._workspaces = Tree(folder.path / "workspaces", connect().owner)
        self._workspaces.root.mkdir()
        self._workspaces.hand_over()

    def sandbox(self, shared: SharedFiles) -> Launch:
        spec, root, has_repo = self._spec, self._record.data_root, bool(self._record.image.commit)
        writable = [Bind(self._record.data_folder, DATA, True), Bind(self._workspaces.root, WORKSPACES, True)]
        if has_repo:
            writable.append(Bind(self._record.data_folder / data_root.GIT, f"{REPO}/.git", True))
        container_spec = ContainerSpec(
            self._record.image.id,
            LAUNCHER,
            {**self._folder.labels, DATA_LABEL: data_root.label(root)},
            self._record.limits,
            workdir=REPO if has_repo else DATA,
            binds=[self._control, *account_files(self._control), *writable],
            volumes=self._volumes("sockets"),
            disk_volumes=[
                *shared.programs,
                *(v for over in shared.overlays for v in (over.mount(self._folder), over.held)),
            ],
            scratch=[PRIVATE],
            hosts=hosts_file(self._control, self._topology.loopback_names),
            family=self._folder.name,
        )
        overlaid = [overlay.target for overlay in shared.overlays]
        env = {**USER_VARIABLES, **spec.env, **egress.proxy_variables(self._topology, spec.env)}
        steps = [f"sh {CONTROL}/repo.sh enter"] if has_repo else []
        authorities = [f"{CONTROL}/ca.pem"] if self.certificates else []
        if self._topology.egress and self._network.ca_file:
            authorities.append(UPSTREAM_CA)
            env = dict.fromkeys(sorted(TRUST_VARIABLES), _BUNDLE) | env
        if authorities:
            # Each new client takes 25 ms to read the public ones, which are of no use if it can reach only the gateway.
            public = [_PUBLIC_AUTHORITIES] if self._topology.egress or self._topology.forwarded else []
            steps.append(f"cat {' '.join([*public, *authorities])} >{_BUNDLE}")
            env.setdefault("SSL_CERT_FILE", _BUNDLE)
        checks = {f"{DATA}/{data_root.OWNER}": (self._folder.name.encode(), explain_other_directory(root))}
        checks |= {
            f"{FILES}/{name}": (text, f"{name} does not have its pinned digest") for name, text in spec.files.items()
        }
        plan = launcher_plan(
            self._record.limits,
            ["sh", "-c", " && ".join([*steps, 'exec "$@"']), "sh", *spec.command],
            env,
            defaults=DEFAULT_VARIABLES,
            sidecars=self._topology.sandbox_relays(),
            digests={path: (hashlib.sha256(text).hexdigest(), why) for path, (text, why) in checks.items()},
            after=SAVE_EDITS if has_repo else [],
            sign_off=True,
            watch=watch_plan(self._record.limits, DATA, WORKSPACES, *overlaid, notes=f"{WORKSPACES}/{BREACH_NOTE}"),
            hold={
                "request": f"{CONTROL}/{REQUEST}",
                "answers": f"{WORKSPACES}/{ANSWER}",
                "key": hold_key(self._record.token),
            },
        )
        # An overlay's top folder has the mode of a new volume, not the image's.
        modes = dict.fromkeys(overlaid, "777")
        if connect().reads_through_fuse:
            # The kernel asks that driver for the root folder's access list at every path that anyone but its owner
            # looks up, unless the folder gives its group no rights. Nobody in the container is in that group.
            modes["/"] = "g="
        return Launch(container_spec, plan, modes)
