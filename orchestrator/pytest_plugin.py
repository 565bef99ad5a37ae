"""Fixtures that give tests a server. pytest loads this in every project, so the rest is imported only on use."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from orchestrator.errors import InputError, OrchestratorError, require_posix
from orchestrator.text import printable

if TYPE_CHECKING:
    from orchestrator.ouroboros.options import LaunchOptions
    from orchestrator.ouroboros.server import IsolatedServer
    from orchestrator.pool import Pool

_SETTINGS = {
    "repo": "The Ouroboros clone that servers are built from.",
    "settings": "The servers' settings file.",
    "snapshot": "A snapshot to start servers from, in place of the clone.",
    "pool_size": "How many servers to keep ready. The default is 2, or 1 in each xdist worker.",
}
_LOG_LINES = 200
_SERVERS = pytest.StashKey[list["IsolatedServer"]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("orchestrator")
    for name, text in _SETTINGS.items():
        group.addoption(f"--orchestrator-{name.replace('_', '-')}", help=text)
        parser.addini(f"orchestrator_{name}", text)


def pytest_configure(config: pytest.Config) -> None:
    # Before it knows our flags, pytest takes a path that follows one for a test's, and may miss the ini file.
    for flag in () if config.getoption("file_or_dir") else config.invocation_params.args:
        if str(flag) in ("--orchestrator-repo", "--orchestrator-settings", "--orchestrator-snapshot"):
            raise pytest.UsageError(f"write {flag}=PATH with the =, or pytest may not find its ini file")


def _configured(config: pytest.Config, *names: str) -> dict[str, str]:
    """Those of `names` that the first source with any has: the command line, the variables, or the ini file.

    A path counts from where it was given.
    """
    here, ini = config.invocation_params.dir, config.inipath.parent if config.inipath else config.rootpath
    sources: list[tuple[Callable[[str], Any], Path]] = [
        (config.getoption, here),
        (lambda key: os.environ.get(key.upper()), here),
        (config.getini, ini),
    ]
    for read, base in sources:
        if found := {name: value for name in names if (value := read(f"orchestrator_{name}"))}:
            return {name: _from(base, name, value) for name, value in found.items()}
    return {}


def _from(base: Path, name: str, value: str) -> str:
    path = base / os.path.expanduser(value)
    return str(path if name in ("repo", "settings") or (name == "snapshot" and os.path.exists(path)) else value)


@pytest.fixture(scope="session")
def orchestrator_options(pytestconfig: pytest.Config) -> LaunchOptions:
    """The options of every server. Override it to set them in code."""
    require_posix()
    from orchestrator.ouroboros.options import LaunchOptions

    arguments: dict[str, Any] = _configured(pytestconfig, "repo", "snapshot") | _configured(pytestconfig, "settings")
    return LaunchOptions(**arguments)


@pytest.fixture(scope="session")
def orchestrator_factory(orchestrator_options: LaunchOptions) -> Callable[[], IsolatedServer]:
    """Makes one unstarted server. Override it for full control."""
    from orchestrator.ouroboros.server import IsolatedServer

    options = orchestrator_options
    if not (options.paths.repo or options.code.snapshot):
        hint = "--orchestrator-repo=DIR, orchestrator_repo in the ini file, or ORCHESTRATOR_REPO"
        raise InputError("no clone was named", hint=hint)
    return lambda: IsolatedServer(options.find_clone(), None, options.paths.settings, options=options)


@pytest.fixture(scope="session")
def orchestrator_pool(
    request: pytest.FixtureRequest, orchestrator_factory: Callable[[], IsolatedServer]
) -> Iterator[Pool[IsolatedServer]]:
    """The pool behind `fresh_server`; each xdist worker has its own."""
    from orchestrator.pool import Pool
    from orchestrator.sandbox.limits import how_many_fit_in_memory

    workers = getattr(request.config, "workerinput", {}).get("workercount")
    size = _configured(request.config, "pool_size").get("pool_size") or ("1" if workers else "2")
    if not size.isdecimal() or len(size) > 6:
        raise InputError(f"the pool size must be a whole number below a million, not {size[:40]!r}")
    total = sum("fresh_server" in getattr(item, "fixturenames", ()) for item in request.session.items)
    limit = max(2, how_many_fit_in_memory(orchestrator_factory().options.limits) // workers) if workers else None
    with Pool(orchestrator_factory, int(size), total=total or None, limit=limit) as pool:
        yield pool


@pytest.fixture
def fresh_server(request: pytest.FixtureRequest, orchestrator_pool: Pool[IsolatedServer]) -> Iterator[IsolatedServer]:
    """A ready server that no other test has used or will use."""
    with orchestrator_pool.lease() as server:
        request.node.stash.setdefault(_SERVERS, []).append(server)
        yield server


@pytest.fixture(scope="session")
def shared_server(
    pytestconfig: pytest.Config, orchestrator_factory: Callable[[], IsolatedServer]
) -> Iterator[IsolatedServer]:
    """One server for the whole session, or for each xdist worker."""
    with orchestrator_factory() as server:
        pytestconfig.stash[_SERVERS] = [server]
        yield server


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if not report.failed:
        return
    shared = item.config.stash.get(_SERVERS, []) if "shared_server" in getattr(item, "fixturenames", ()) else []
    for server in [*item.stash.get(_SERVERS, []), *shared]:
        try:
            log = server.logs(_LOG_LINES)
        except OrchestratorError as error:
            log = f"it could not be read: {error}"
        report.sections.append((f"Log of server {server.name}", printable(log)))
