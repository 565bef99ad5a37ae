"""Tries each thing that a sandbox needs of this machine."""

import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from orchestrator.demo import ScriptedModel
from orchestrator.engine.connection import connect
from orchestrator.engine.folder import sandboxes_folder
from orchestrator.engine.host import Reach
from orchestrator.errors import EngineError, OrchestratorError, SandboxError
from orchestrator.files.disk import require_room
from orchestrator.files.git import git_lines
from orchestrator.image.build import build_image, helper_images
from orchestrator.network.route import Route
from orchestrator.options import SandboxOptions
from orchestrator.sandbox.limits import cores_of_one, how_many_fit, size
from orchestrator.sandbox.spec import DATA, Spec
from orchestrator.server import Sandbox
from orchestrator.text import one_line

_PROVIDER = "doctor.invalid"
_READY_SECONDS = 45
_ROOM = 1 << 30


class MachineChecks:
    """Each check returns its finding, or raises. The later ones use the sandbox that `check_sandbox` starts."""

    def __init__(self, options: SandboxOptions, stack: ExitStack) -> None:
        self._options, self._stack = options, stack

    def check_git(self) -> str:
        if not shutil.which("git"):
            raise OrchestratorError("git is not on PATH", hint="install git")
        return git_lines(Path("/"), "--version")[0]

    def check_engine(self) -> str:
        engine = connect()
        engine.require_usable()
        host = engine.host
        kind = f"{'rootless ' * host.rootless}{'Podman' if host.podman else 'Docker'} {host.version}"
        return (
            f"{kind} at {engine.endpoint}, {engine.reach}; {host.architecture}, {host.cpus} cores, {size(host.memory)}"
        )

    def check_home(self) -> str:
        home = self._options.state.home.resolve()
        there = connect().shared(home)
        require_room(sandboxes_folder(home), _ROOM)
        return f"{home}{f' ({there} to the engine)' * (there != home)}, {size(shutil.disk_usage(home).free)} free"

    def check_images(self) -> str:
        helper_images(self._options)
        return build_image(None, self._options).tag

    def check_sandbox(self) -> str:
        self._mock = mock = self._stack.enter_context(ScriptedModel(tls_hosts=[_PROVIDER]))
        origin = f"https://{_PROVIDER}"
        route = Route(origin, origin, ("POST /v1/chat/completions",), {"Authorization": f"Bearer {mock.key}"})
        options = self._options.replace(connect_to=mock.connect_to, ca_file=mock.ca_file)
        self._sandbox = Sandbox(Spec(["python3", "-m", "http.server", "8000"], 8000, routes=[route]), options)
        self._stack.enter_context(self._sandbox.start(_READY_SECONDS))
        return f"{self._sandbox.name} answered on port {self._sandbox.port}"

    def _run_command(self, command: str) -> str:
        done = self._sandbox.exec(command, timeout=30)
        if done.exit_code:
            raise SandboxError(
                f"a command in the sandbox failed (exit {done.exit_code})", details={"output": done.stderr}
            )
        return done.stdout.strip()

    def check_mounts(self) -> str:
        data = self._sandbox.handle.data
        data.write("in", b"there and back")
        user = self._run_command(f"umask 077 && mkdir {DATA}/own && cp {DATA}/in {DATA}/own/out && id -u")
        try:
            if data.read("own/out", 100) != b"there and back":
                raise SandboxError(f"a file that the sandbox wrote did not appear in {data.root}")
            data.remove("own")
        except PermissionError:
            raise SandboxError(f"the sandbox's files in {data.root} do not belong to user {os.getuid()}") from None
        return f"files go both ways; the sandbox's user is {user}"

    def check_sharing(self) -> str:
        """A virtual machine may cache a shared folder. Sandboxes rely on new names and on files changed in place."""
        data = self._sandbox.handle.data

        def seen(name: str) -> str:
            return self._run_command(f"cat {DATA}/{name} 2>/dev/null || true")

        for name in "grown", "swapped":
            data.write(name, b"old")
            seen(name)
        with (data.root / "grown").open("ab") as file:
            file.write(b" and new")
        data.write("swapped", b"another file")
        data.write("added/file", b"new")
        for name, text in {"grown": "old and new", "added/file": "new"}.items():
            if (found := seen(name)) != text:
                details = {"expected": text, "the sandbox read": one_line(found)}
                raise SandboxError(f"the sandbox does not see a change to {data.root / name}", details=details)
        if seen("swapped") == "another file":
            return "the sandbox sees files that are added, changed or swapped"
        return "the sandbox sees files that are added or changed; swapped ones go stale, so swap none in a data root"

    def check_sealing(self) -> str:
        status = self._run_command("grep -E '^(CapEff|CapPrm):' /proc/self/status | cut -f2").split()
        if not status or any(int(mask, 16) for mask in status):
            raise SandboxError("the sandbox has capabilities")
        if routes := self._run_command("tail -n +2 /proc/net/route | grep -v ^lo || true"):
            raise SandboxError("the sandbox has a network", details={"routes": routes})
        return "no capabilities, no network"

    def check_limits(self) -> str:
        """The launcher has read each limit back from the kernel, or the sandbox would not have started."""
        options = self._options
        asked = {
            "memory": size(options.limits.memory),
            "cpus": f"{cores_of_one(options.limits):g}",
            "pids": str(options.limits.pids),
        }
        found = [f"{name} {'WAIVED' if name in options.limits.waive_limit else value}" for name, value in asked.items()]
        small = "; the engine has less memory than that" * (connect().host.memory < options.limits.memory)
        return f"{', '.join(found)}{small}; room for {how_many_fit(options.limits)} at once"

    def check_gateway(self) -> str:
        body = '{"model": "scripted", "messages": [{"role": "user", "content": "Hello"}]}'
        self._run_command(f"curl -fsS -m 20 -o /dev/null -d '{body}' https://{_PROVIDER}/v1/chat/completions")
        if not any(self._mock.key in value for call in self._mock.calls for value in call.headers.values()):
            raise SandboxError("the call arrived without its key")
        return "a call to port 443 reached a mock on our loopback, with its key added"

    def check_cleanup(self) -> str:
        self._sandbox.stop()
        if left := [each.name for each in self._sandbox.handle.containers.values() if each.state().status != "missing"]:
            raise EngineError(f"the engine still has {', '.join(left)}")
        return "nothing is left"

    def list_checks(self) -> list[Callable[[], str]]:
        """Return the checks in order. Each depends on those before it."""
        return [
            self.check_git,
            self.check_engine,
            self.check_home,
            self.check_images,
            self.check_sandbox,
            self.check_mounts,
            self.check_sharing,
            self.check_sealing,
            self.check_limits,
            self.check_gateway,
            self.check_cleanup,
        ]


def _get_start_remedy(options: SandboxOptions) -> str:
    if options.limits.runtime:
        return f"check that the engine has the runtime {options.limits.runtime}; gVisor's needs the flag --host-uds=all"
    if "selinux" in connect().host.security:
        return "look for a denial with `ausearch -m avc -ts recent`"
    return {
        Reach.APART: "put --home on a volume or a local disk; sockets do not work in every shared folder",
        Reach.VM: "check that the virtual machine forwards published ports to 127.0.0.1",
    }.get(connect().reach, "check that the engine can publish a port on 127.0.0.1, and that no firewall blocks it")


def get_remedy(check: str, options: SandboxOptions) -> str:
    """Return the hint for a failure of `check` whose error has none."""
    if check == "sandbox":
        return _get_start_remedy(options)
    if check == "gateway" and connect().reach is Reach.VM:
        return f"check that containers can reach this machine as {connect().host.name_of_our_loopback}"
    return {
        "images": "builds need Debian's packages; set https_proxy or SSL_CERT_FILE, or use `orchestrator image load`",
        "mounts": "put --home on a local disk that the engine shares for writing, and use an engine of your own user",
        "sharing": "choose another kind of file sharing in the settings of the engine's virtual machine",
        "sealing": "look for a runtime or an engine setting that overrides a container's own",
        "gateway": "check that no firewall blocks calls on the loopback",
        "cleanup": "`orchestrator gc`",
    }.get(check, "read the engine's own log")
