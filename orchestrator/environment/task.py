"""An environment as one task of a benchmark uses it."""

import codecs
import filecmp
import os
import posixpath
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from orchestrator.environment.container import SHELLS, TOOLS, tool
from orchestrator.environment.environment import NOTHING_MORE, Additions, Environment
from orchestrator.environment.spec import MAIN, EnvironmentSpec, HealthCheck, NetworkPolicy, Service
from orchestrator.environment.transfer import CopyFailed
from orchestrator.errors import InputError, LimitReached, SandboxError
from orchestrator.files.tree import Entry, Tree, remove_tree
from orchestrator.image.dockerfile import ImageSource
from orchestrator.network.audit import Row
from orchestrator.network.calls import CallRecord
from orchestrator.options import SandboxOptions
from orchestrator.sandbox.commands import Completed
from orchestrator.text import one_line
from orchestrator.workspace.copy import WORKSPACES

_LARGEST_SCRIPT = 1 << 20


@dataclass(frozen=True)
class Workplace:
    """Where a task is worked on, and as whom.

    Once it has started, the content of `upload` goes into its working folder and `health_check` must pass. `network`
    holds from then on.
    """

    spec: EnvironmentSpec
    user: str = ""
    workdir: str = ""
    folders: Mapping[str, int] = field(default_factory=lambda: {WORKSPACES: 0o1777})
    upload: Path | None = None
    health_check: HealthCheck | None = None
    network: NetworkPolicy | None = None

    @classmethod
    def of(cls, image: ImageSource) -> "Workplace":
        return cls(EnvironmentSpec({MAIN: Service(image)}))


class TaskEnvironment:
    """No host folder is mounted, so `workspaces` is a copy on the host, which `send` and `fetch` keep in step."""

    def __init__(self, environment: Environment, user: str = "") -> None:
        self.inner, self.user = environment, user or environment.service().user
        self.workspaces = Tree(environment.folder.path / "workspaces")
        self.workspaces.root.mkdir(exist_ok=True)
        # The agent sets these.
        self.commit = ""
        self.agent_log: Callable[[], bytes | bytearray] = bytes

    @classmethod
    def start(cls, place: Workplace, options: SandboxOptions, additions: Additions = NOTHING_MORE) -> "TaskEnvironment":
        folders = {**({place.workdir: 0} if place.workdir else {}), **place.folders, **additions.folders}
        environment = Environment(place.spec, options, replace(additions, folders=folders)).start()
        try:
            main = environment.service()
            main.workdir = place.workdir or main.workdir
            if place.upload:
                environment.upload(place.upload, main.workdir, user=0)
            if place.health_check:
                main.await_health(place.health_check)
            if place.network:
                environment.set_network(place.network)
            if place.user and (done := environment.exec([f"{TOOLS}/uname"], user=place.user, cwd="/")).exit_code:
                raise InputError(one_line(done.stderr))
            return cls(environment, place.user)
        except BaseException:
            environment.stop()
            raise

    @property
    def calls(self) -> CallRecord:
        assert self.inner.gateway
        return self.inner.gateway.calls

    def head(self) -> str:
        return self.commit

    def exec(
        self,
        command: str | Sequence[str],
        *,
        cwd: str | None = None,
        timeout: float = 600,
        env: Mapping[str, str] = {},
    ) -> Completed:
        """As the agent's user. It finds a shell even if the image has none."""
        path = {"PATH": f"{self.inner.service().env['PATH']}:{SHELLS}"}
        return self.inner.exec(command, user=self.user, cwd=cwd, timeout=timeout, env={**path, **env})

    def as_root(self, name: str, *arguments: str) -> int | None:
        """Run one of the runtime's own programs. Returns its exit code, or None after a timeout."""
        return self.inner.service().container.run(tool(name, *arguments), lambda *_: None, timeout=60)

    def add_script(self, folder: Path | None, path: str) -> None:
        """Copy in the folder of the script `path`, and make that fit to run however it was saved."""
        if folder:
            self.inner.upload(folder, posixpath.dirname(path), user=0)
            # One with a carriage return only further down may mean it.
            fit = as_script(source := folder / posixpath.basename(path))
            if fit and not source.read_bytes().startswith(fit.partition(b"\n")[0] + b"\n"):
                self.inner.write_file(path, fit, user=0)
        self.as_root("chmod", "a+rx", path)

    def run_script(self, path: str, log: str, user: str, env: Mapping[str, str], timeout: float) -> Completed:
        """As Harbor does: with both streams in the file `log`, which the script may read. `stdout` is its content."""
        done = self.inner.exec(
            [f"{TOOLS}/bash", "-c", '("$0") >"$1" 2>&1', path, log], user=user, env=env, timeout=timeout
        )
        with suppress(SandboxError):
            return replace(done, stdout=self.inner.exec([f"{TOOLS}/cat", log], user=0, cwd="/", timeout=30).stdout)
        return done

    def logs(self, tail: int | None = None) -> str:
        """The agent's output, and then that of each service."""
        own = {name: self.inner.logs(name) for name in self.inner.spec.services}
        logs = [
            self.agent_log().decode(errors="replace"),
            *(f"\n[service {name}]\n{log}" for name, log in own.items() if log),
        ]
        return "".join(line for log in logs for line in log.splitlines(keepends=True)[-(tail or 0) :])

    def breaches(self, since: float, *, wait: float) -> dict[str, str]:
        return self.inner.breaches(since, wait=wait)

    def audit(self) -> list[Row]:
        return self.inner.audit()

    def send(self, under: str) -> None:
        self.inner.upload(self.workspaces.root / under, f"{WORKSPACES}/{under}", user=self.user)

    def fetch(self, under: str) -> None:
        """What has not changed is left untouched, so that a comparison of times finds only the changes."""
        ours, fresh = self.workspaces.root / under, self.inner.folder.path / "fetched"
        remove_tree(fresh)
        try:
            self.inner.download(f"{WORKSPACES}/{under}/.", fresh)
        except CopyFailed:
            if self.inner.service().container.ask("stat", path=f"{WORKSPACES}/{under}/.").get("fields"):
                raise
            remove_tree(ours)
            return
        _take_changes(fresh, ours)


def as_script(source: Path) -> bytes | None:
    """A script without the byte-order mark and line ends that would keep it from running. None if it is no text."""
    if source.is_file() and source.stat().st_size < _LARGEST_SCRIPT and b"\0" not in (text := source.read_bytes()):
        return text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    return None


def _take_changes(fresh: Path, ours: Path) -> None:
    """Both are copies that we have made. A folder comes before its content, so no path below leads through a link."""
    new = {entry.path: entry for entry in Tree(fresh).walk()}

    def is_same(old: Entry) -> bool:
        if not (now := new.get(old.path)) or (now.is_folder, now.target) != (old.is_folder, old.target):
            return False
        # A copy out of a container keeps no more of a mode than this.
        has_same_mode = now.stat.st_mode & 0o775 == old.stat.st_mode & 0o775 | 0o400
        return not old.is_file or (has_same_mode and filecmp.cmp(ours / old.path, fresh / old.path, shallow=False))

    def remove_unless_same(old: Entry) -> bool:
        if same := is_same(old):
            del new[old.path]
        else:
            remove_tree(ours / old.path) if old.is_folder else os.unlink(ours / old.path)
        return not same

    ours.mkdir(parents=True, exist_ok=True)
    for _ in Tree(ours).walk(skip=remove_unless_same):
        pass
    for path, entry in new.items():
        (ours / path).mkdir() if entry.is_folder else os.rename(fresh / path, ours / path)


@dataclass(frozen=True)
class TaskImage:
    """A task's own image, as its check runs in it."""

    source: ImageSource
    options: SandboxOptions

    def run(
        self, command: Sequence[str], folder: Path, at: str, env: Mapping[str, str], timeout: float, wanted: str
    ) -> Completed:
        """In a new container with no network, on a copy of `folder` that lies `at`. The file `wanted` comes back."""
        spec = EnvironmentSpec({MAIN: Service(self.source, entrypoint=())}, NetworkPolicy("no-network"))
        environment = TaskEnvironment.start(Workplace(spec, folders={at: 0o777}), self.options)
        with environment.inner as inner:
            try:
                inner.upload(folder, at)
                done = environment.exec(command, cwd=at, timeout=timeout, env=env)
                if inner.service().container.ask("stat", path=f"{at}/{wanted}").get("fields"):
                    Tree(folder).write(
                        wanted, inner.exec([f"{TOOLS}/cat", f"{at}/{wanted}"], timeout=5).stdout.encode()
                    )
            except LimitReached as error:
                return Completed(137, "", "", limit=error.limit)
        return replace(done, limit="memory" if done.oom_killed else "")
