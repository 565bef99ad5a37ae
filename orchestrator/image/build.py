"""The images of a sandbox: base, then dependencies and any browser, then the repo; and the gateway's."""

import codecs
import hashlib
import posixpath
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from orchestrator.engine import images
from orchestrator.engine.connection import connect
from orchestrator.errors import BuildError, SourceError
from orchestrator.image.base import base_image
from orchestrator.image.clone.source import Source, Untracked, open_source
from orchestrator.image.layer import KIND_LABEL, Layer
from orchestrator.image.stacked import StackedLayer
from orchestrator.options import Build, SandboxOptions, State

# Where `browser.sh` puts what Playwright looks for.
BROWSERS = "/opt/browsers"
_INCLUDE = re.compile(rb"^\s*(?:-[rc]\s*|--(?:requirement|constraint)[\s=]+)(\S+)", re.M)
_PIN = re.compile(rb"[A-Za-z0-9][\w.-]*(?:\[[\w.,\s-]*\])?\s*==\s*[\w.+!-]+(?:\s*;|\s+[#\\]|\s+--hash[= ]|\s*$)")


@dataclass(frozen=True)
class Layout:
    """The layout of a repository in an image.

    Attributes:
        requirements: Candidate requirements files. The first that exists is installed.
        branch: The branch that is checked out.
        author: The git author name for commits in the sandbox.
        email: The git author address.
    """

    requirements: tuple[str, ...] = ("requirements.lock", "requirements.txt")
    branch: str = "main"
    author: str = "sandbox"
    email: str = "sandbox@localhost"


@dataclass(frozen=True)
class Image:
    """A built image. The commit fields are empty if it has no repository.

    Attributes:
        id: The engine's image id.
        tag: The image's tag.
        commit: The commit that is checked out: `head`, plus the clone's uncommitted edits.
        head: The clone's HEAD.
        tree: The git tree id of `commit`.
        dependencies_sha256: The digest of the requirements files.
    """

    id: str
    tag: str
    commit: str = ""
    head: str = ""
    tree: str = ""
    dependencies_sha256: str = ""


@dataclass(frozen=True)
class _Locked(Layer):
    """The dependencies of a lock file, which are first tried as wheels alone.

    A wheel writes only to the virtual environment, and Debian packages cannot change what it installs. So those go on
    top, and another choice of them installs nothing else again.
    """

    def ensure(self, state: State) -> str:
        base = self.ancestry[0]
        if (base.arguments or connect().host.saves_slowly) and not self.find():
            plain = Layer(self.kind, replace(base, arguments=()), self.arguments, self.files)
            arguments = [*self.arguments[:1], "only-wheels"] if self.arguments else []
            wheels = StackedLayer(self.kind, plain.parent, arguments, self.files, same_as=plain, folders=["/opt/venv"])
            try:
                top = Layer("packages", wheels, base.arguments, same_as=self) if base.arguments else wheels
                return top.ensure(state)
            except BuildError:
                state.note("wheels alone did not do, so the dependencies are installed by pip, after any --packages")
        return super().ensure(state)


def _base_layer(build: Build, state: State) -> Layer:
    return Layer("base", base_image(state, build.base_image), sorted(set(build.packages)))


def _with_browser(below: Layer, build: Build) -> Layer:
    return Layer("browser", below) if build.browser else below


def _requirement_files(source: Source, candidates: tuple[str, ...]) -> dict[str, bytes]:
    """The first candidate that exists, then every file that it includes."""
    files: dict[str, bytes] = {}

    def add(path: str, content: bytes) -> None:
        files[path] = content
        for name in _INCLUDE.findall(content):
            included = posixpath.normpath(posixpath.join(posixpath.dirname(path), name.decode(errors="replace")))
            if included not in files and b"://" not in name:
                text = None if included.startswith(("/", "../")) else source.read(included)
                if text is None:
                    raise SourceError(f"{path} includes {included}, which is not a tracked file of {source.folder}")
                add(included, text)

    for path in candidates:
        if (content := source.read(path)) is not None:
            add(path, content)
            break
    return files


def pins_every_version(requirements: bytes) -> bool:
    """Whether it names only exact versions from the index, and other files, so that no installer has a choice."""
    lines = (line.strip() for line in requirements.removeprefix(codecs.BOM_UTF8).splitlines())
    asked = (line for line in lines if line and not line.startswith((b"#", b"--hash")))
    return all(_PIN.match(line) or (_INCLUDE.match(line) and b"://" not in line) for line in asked)


def _dependencies_layer(files: dict[str, bytes], build: Build, state: State) -> Layer:
    inputs = {f"source/{path}": content for path, content in files.items()}
    base, is_locked = _base_layer(build, state), all(map(pins_every_version, files.values()))
    arguments = [*list(files)[:1], *(["try-wheels"] if files and is_locked else [])]
    return (_Locked if is_locked else Layer)("dependencies", base, arguments, inputs)


def _repo_layer(source: Source, layout: Layout, dependencies: Layer) -> Layer:
    """The layer for the source's commit: only the difference, if one of its recent ancestors has a whole image."""

    def checkout(commit: str) -> StackedLayer:
        arguments = [commit, layout.branch, layout.author, layout.email]
        lay_out = partial(source.write_objects, commit=commit)
        return StackedLayer("repo", dependencies, arguments, lay_out=lay_out, folders=("/opt/source", "/repo"))

    engine, wanted = connect(), checkout(source.commit)
    if images.find(engine, wanted.tag):
        return wanted
    whole = {tag for image in images.list_images(engine, f"{KIND_LABEL}=repo") for tag in image.tags}
    start = next((commit for commit in source.recent_commits() if checkout(commit).tag in whole), source.head)
    # Uncommitted edits may have removed such a file, which the image below would still hold.
    if start == source.commit or source.has_secret_files(start):
        return wanted
    difference = partial(source.write_objects, commit=source.commit, without=start)
    return replace(wanted, parent=checkout(start), lay_out=difference, same_as=wanted, folders=())


def top_layer(source: Source, layout: Layout, build: Build, state: State) -> Layer:
    """The layer that a sandbox of this source runs. It can be built only while the source is open."""
    dependencies = _dependencies_layer(_requirement_files(source, layout.requirements), build, state)
    return _repo_layer(source, layout, _with_browser(dependencies, build))


@cache
def _gateway_files() -> dict[str, bytes]:
    import h11  # slow to import, and every command imports this module

    folders = Path(__file__).parents[1] / "network/gateway", Path(h11.__file__).parent
    return {
        str(file.relative_to(top.parent)): file.read_bytes() for top in folders for file in sorted(top.rglob("*.py"))
    }


def helper_layers(options: SandboxOptions) -> list[Layer]:
    base = Layer("base", base_image(options.state, options.build.gateway_base_image))
    gateway = Layer("gateway", base, files=_gateway_files())
    return [gateway, Layer("egress", base)] if options.network.has_egress else [gateway]


def helper_images(options: SandboxOptions) -> dict[str, str]:
    """The images of the containers beside a sandbox, by role. Missing ones are built."""
    return {layer.kind: layer.ensure(options.state) for layer in helper_layers(options)}


def build_image(
    repo: Path | str | None = None,
    options: SandboxOptions | None = None,
    *,
    layout: Layout = Layout(),
    untracked: Untracked = "refuse",
    withheld: Collection[Path] = (),
    before_building: Callable[[], None] | None = None,
) -> Image:
    """Build an image of a git clone, including its uncommitted edits. Existing layers are reused.

    Args:
        repo: The clone, or None for an image without a repository.
        options: Options for the build. The default is `SandboxOptions()`.
        layout: The requirements files, branch and git author.
        untracked: Whether to "refuse", "include" or "exclude" untracked files.
        withheld: Files that must not be in the image.
        before_building: Called before the build, unless the image already exists.

    Returns:
        The image.

    Raises:
        SourceError: The clone has refused untracked files or submodules, or tracks a secret or withheld file.
        BuildError: A build step failed.
    """
    options = options or SandboxOptions()
    if repo is None:
        bare = _with_browser(_base_layer(options.build, options.state), options.build)
        return Image(bare.ensure(options.state), bare.tag)
    with open_source(Path(repo), untracked, withheld) as source:
        source.check_content(withheld)
        layer = top_layer(source, layout, options.build, options.state)
        if before_building and not images.find(connect(), layer.tag):
            before_building()
        files = next(each.files for each in layer.ancestry if each.kind == "dependencies")
        digest = hashlib.sha256(b"\0".join(files.values())).hexdigest()
        return Image(layer.ensure(options.state), layer.tag, source.commit, source.head, source.tree, digest)


def without_clone(options: SandboxOptions) -> str:
    """The id of what a sandbox would be with no repo and no dependencies. It still has `/opt/venv/bin/python`."""
    return Layer("dependencies", _base_layer(options.build, options.state)).ensure(options.state)
