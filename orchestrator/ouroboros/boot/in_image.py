"""A server that runs inside a task's own image, from volumes that are mounted beside the image's files."""

import io
import os
import posixpath
import shlex
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from orchestrator.environment.container import RUNTIME, TOOLS, Background, tool
from orchestrator.environment.environment import FILES, Additions, DiskVolume
from orchestrator.environment.task import TaskEnvironment
from orchestrator.environment.transfer import CopyFailed
from orchestrator.errors import NotReady, OrchestratorError, SandboxDied, SandboxError, SandboxUnreachable
from orchestrator.files.tree import Tree
from orchestrator.image.assets import ASSETS
from orchestrator.image.volume import Overlay, can_share_by_overlay, server_volumes
from orchestrator.ouroboros.boot.readiness import ReadinessProbe
from orchestrator.ouroboros.boot.template import PROGRAM, SETTINGS, Template
from orchestrator.sandbox import data_root
from orchestrator.sandbox.diagnostics import last_lines
from orchestrator.sandbox.http import Reply
from orchestrator.sandbox.launch import TRUST_VARIABLES
from orchestrator.text import one_line
from orchestrator.waiting import poll

E = TypeVar("E", bound=OrchestratorError)
_STATE = f"{RUNTIME}/state"
_DATA, _REPO, _PYTHON = f"{_STATE}/data", f"{_STATE}/repo", f"{_STATE}/venv/bin/python"
# Not the server's usual ones, which a task may want for a service.
_PORT, _HOST_SERVICE_PORT = 28765, 28767
_PLACES = {
    "OUROBOROS_APP_ROOT": f"{_STATE}/app",
    "OUROBOROS_REPO_DIR": _REPO,
    "OUROBOROS_DATA_DIR": _DATA,
    "OUROBOROS_SETTINGS_PATH": f"{FILES}/{SETTINGS}",
    "OUROBOROS_SERVER_PORT": str(_PORT),
    "OUROBOROS_HOST_SERVICE_PORT": str(_HOST_SERVICE_PORT),
}
# A task's commands would inherit these. Its "user files" are those of its user's home, as under Harbor.
_NOT_HERE = (
    "OUROBOROS_USER_FILES_ROOT",
    "OUROBOROS_DELIVERABLES_ROOT",
    "PIP_DISABLE_PIP_VERSION_CHECK",
    "PLAYWRIGHT_BROWSERS_PATH",
)
_LAY_OUT = f"""
    cp -r --preserve=mode,timestamps {RUNTIME}/dependencies/venv {_STATE}
    [ -d {_REPO} ] || cp -r --preserve=mode,timestamps {RUNTIME}/source/repo {_STATE}
    ln -s {RUNTIME}/source/opt {_STATE}/opt
    sh {FILES}/repo.sh enter {_STATE}"""


@dataclass(frozen=True)
class _RemoteData:
    """The data root, on a volume of the container's own."""

    environment: TaskEnvironment

    def stat(self, path: str) -> os.stat_result | None:
        found = self.environment.inner.service().container.ask("stat", path=f"{_DATA}/{path}")
        return os.stat_result(found["fields"], {"st_mtime_ns": found["mtime_ns"]}) if "fields" in found else None

    def open(self, path: str) -> BinaryIO | None:
        with suppress(CopyFailed):
            return io.BytesIO(self.environment.inner.read_file(f"{_DATA}/{path}"))
        return None

    def text(self, path: str, limit: int = 1 << 16) -> str:
        with suppress(CopyFailed):
            return self.environment.inner.read_file(f"{_DATA}/{path}", limit=limit).decode(errors="replace").strip()
        return ""


def additions(template: Template) -> Additions:
    """What an environment must be started with, for an `ImageServer` to run in it. Missing volumes are filled."""
    options = template.inputs.options
    libraries, source = (volume.ensure(options.state) for volume in server_volumes(template.image.id))
    volumes = [
        DiskVolume(libraries, f"{RUNTIME}/dependencies"),
        DiskVolume(source, f"{RUNTIME}/source"),
        DiskVolume("", _STATE, writable=True),
    ]
    files = {SETTINGS: template.plan.settings_bytes, "repo.sh": (ASSETS / "runtime/repo.sh").read_bytes()}
    overlays = [Overlay(source, "repo", _REPO)] if can_share_by_overlay(template.image.id, options.state) else []
    return Additions(template.plan.routes, _PORT, volumes, {_STATE: 0o1777}, files, overlays)


class ImageServer:
    def __init__(self, template: Template, environment: TaskEnvironment) -> None:
        assert environment.inner.gateway
        self.template, self.environment, self._gateway = template, environment, environment.inner.gateway
        self.name, self.address = environment.inner.name, f"127.0.0.1:{_PORT}"
        self.data: data_root.Readable = _RemoteData(environment)
        self.calls = environment.calls
        self.attestation: dict[str, Any] = {}
        self._main, self._process = environment.inner.service(), Background(template.inputs.options.limits.log_size)
        environment.agent_log = lambda: self._process.output

    def start(self, timeout: float, past: Path | None = None) -> None:
        """With `past`, it goes on from a copy of that data root."""
        template, inner, user = self.template, self.environment.inner, self.environment.user
        probe = ReadinessProbe(template.stall_count)
        data = Tree(past or inner.folder.path / "data")
        data.root.mkdir(exist_ok=True)
        template.seed(data)
        data_root.bind_to_code(data, template.image)
        probe.begin(data)
        inner.upload(data.root, _DATA, user=user)
        if self._uid != "0":
            # git refuses a repository that is another user's, as that under an overlay is.
            script = f"[ ! -d {_REPO} ] || chown -h {self._uid} {_REPO} {_REPO}/.git"
            self._run_tool("give the server its repo", script, user="0")
        self._run_tool("lay the server's files out", _LAY_OUT)
        script = template.script(f"{_PYTHON} -E -s", _DATA, _STATE, has_past=bool(past), ahead=False)
        command = self._main.command([f"{TOOLS}/sh", "-c", script], user, _REPO, self._variables())
        self._process.start(self._main.container, command)
        self._await_ready(probe, timeout)
        self.attestation = template.attest(self, ahead=False) | {"browser": False}
        self.environment.commit = self.attestation["repo_head"]

    @cached_property
    def _uid(self) -> str:
        return self._run_tool("find the agent's user", "echo $UID").strip()

    def _variables(self) -> dict[str, str]:
        """Beside the image's own. A bundle of authorities that the image names gets the gateway's too."""
        env = {name: value for name, value in self.template.variables().items() if name not in _NOT_HERE} | _PLACES
        of_image = self._main.env
        for name in TRUST_VARIABLES & of_image.keys() if self._gateway.authority else ():
            env[name] = f"{_STATE}/{name}.pem"
            self._run_tool(
                "trust the gateway", f"cat {FILES}/ca.pem {shlex.quote(of_image[name])} >{env[name]} || true"
            )
        return env | {"PATH": f"{of_image['PATH']}:{RUNTIME}/server"}

    def _await_ready(self, probe: ReadinessProbe, timeout: float) -> None:
        seen = ""

        def ready() -> bool | None:
            nonlocal seen
            self._check_process()
            try:
                seen = probe(lambda path: self._gateway.request("GET", path, None, 5), self.data)
            except SandboxUnreachable as error:
                seen = error.cause
            return None if seen else True

        try:
            if not poll(ready, timeout, shortest=0.04, longest=0.1):
                self.check()
                raise NotReady(f"sandbox {self.name} was not ready in {timeout:g} s", details={"last seen": seen})
        except NotReady as error:
            raise self.explain(error) from None

    def make_workspace(self, folder: str) -> str:
        """The server works only in the top folder of a git repository, and not in one above its own files."""
        folder, uid = "/app" if posixpath.normpath(folder) in ("/", "//") else folder, self._uid
        script = f"""
            [ -d "$0" ] || {{ mkdir -p "$0" && chown {uid} "$0"; }}
            cd "$0"
            [ -e .git ] || {{
                git -c init.defaultBranch=master init -q --template=
                git --git-dir=.git config user.name Ouroboros
                git --git-dir=.git config user.email ouroboros@localhost
                : >.git/ours
                chown -R {uid} .git
            }}
            [ -z "$(find . .git -maxdepth 0 ! -uid {uid})" ] ||
                git config -f /etc/gitconfig --add safe.directory "$(pwd -P)"
            pwd -P"""
        return self._run_tool(f"make {one_line(folder)} a git repository", script, folder, user="0").strip()

    def tidy_workspace(self, folder: str) -> None:
        """Tests may list the folder, so a repository that we have made goes again, unless the agent has used it."""
        script = """
            cd "$0/.git" && [ -f ours ] || exit
            used=$(find refs -type f; find . -maxdepth 1 -type f -newer ours)
            if [ -z "$used" ]; then rm -rf "$0/.git"; else rm ours; fi"""
        self.environment.as_root("sh", "-c", script, folder)

    def _run_tool(self, what: str, script: str, argument: str = "sh", user: str | None = None) -> str:
        output = bytearray()
        command = tool("sh", "-ec", script, argument, user=self.environment.user if user is None else user)
        # The image's own settings for git are no business of ours.
        command = replace(command, env={**command.env, "GIT_CONFIG_NOSYSTEM": "1", "HOME": _STATE})
        if (
            self._main.container.run(command, lambda content, _: output.extend(content[: 4096 - len(output)]), (), 120)
            != 0
        ):
            raise SandboxError(f"cannot {what}", details={"output": last_lines(bytes(output))})
        return output.decode(errors="replace")

    def request(self, method: str, path: str, json: Any = None, timeout: float = 60) -> Reply:
        try:
            return self._gateway.request(method, path, json, timeout)
        except SandboxUnreachable:
            self.check()
            raise

    def check(self) -> None:
        self._check_process()
        self._gateway.check()

    def _check_process(self) -> None:
        self._main.container.check()
        if self._process.has_ended:
            when = "" if self.attestation else "before it was ready "
            died = SandboxDied(f"the server in sandbox {self.name} exited {when}(exit {self._process.exit_code})")
            died.exit_code, died.by_itself = self._process.exit_code, True
            with suppress(OrchestratorError):
                died.details["limits"] = "; ".join(self.environment.breaches(0, wait=0.2).values())
            raise self.explain(died)

    def explain(self, error: E) -> E:
        error.details["last output"] = last_lines(bytes(self._process.output[-8000:]))
        return error

    def head(self) -> str:
        return data_root.head(self.data)

    def kill(self) -> None:
        """End its model access and its own processes. With time to tidy up, it would end its task's services too."""
        self._gateway.hang_up()
        self._main.container.ask("kill", program=_PYTHON, script=PROGRAM)

    def save_data(self, target: Path) -> None:
        """Copy the data root to `target`, with the repo's git directory in it."""
        exit_code = self.environment.as_root("sh", f"{FILES}/repo.sh", "leave", _STATE)
        if exit_code != 0:
            raise CopyFailed(f"cannot copy the server's git directory (exit code {exit_code})")
        self.environment.inner.download(_DATA, target)
