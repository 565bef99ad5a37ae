"""What a test needs, and so when it runs. pyproject.toml describes each marker."""

import os

import pytest

_NEEDS_ROOT = "needs root"
_MARKER_OF_FIXTURE = {"options": "engine", "uses_engine": "engine", "uses_root": "root"}
_GIVEN_HOST = os.environ.get("DOCKER_HOST")
_NO_ENGINE = "unix:///nonexistent/this-test-needs-the-engine-marker"


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Leave out `engine` and `slow` tests, unless `quick`.")


@pytest.fixture(scope="session")
def uses_engine():
    """A fixture cannot carry a marker. One that asks for this gives `engine` to its tests."""


@pytest.fixture(scope="session")
def uses_root():
    """The same for `root`."""


# Before `-m` is applied, so that it sees the markers that come from fixtures.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        for fixture in _MARKER_OF_FIXTURE.keys() & item.fixturenames:
            item.add_marker(_MARKER_OF_FIXTURE[fixture])
        if item.get_closest_marker("root") and os.geteuid() != 0:
            item.add_marker(pytest.mark.skip(reason=_NEEDS_ROOT))
    if config.getoption("--quick"):
        config.hook.pytest_deselected(items=[item for item in items if not _is_quick(item)])
        items[:] = filter(_is_quick, items)


def _is_quick(item):
    marks = {mark.name for mark in item.iter_markers()}
    return "quick" in marks or not marks & {"engine", "slow"}


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """A test that used the engine unnoticed would slow `--quick` down. It fails, with the remedy in the address."""
    if not item.get_closest_marker("engine"):
        os.environ["DOCKER_HOST"] = _NO_ENGINE


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    # Before, for the module's fixtures, which end with its last test; after, as `monkeypatch` restores what it found.
    _restore_engine()
    try:
        return (yield)
    finally:
        _restore_engine()


def _restore_engine():
    os.environ.pop("DOCKER_HOST", None)
    if _GIVEN_HOST is not None:
        os.environ["DOCKER_HOST"] = _GIVEN_HOST


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if names := sorted(report.nodeid for report in skipped if report.longrepr[2].endswith(_NEEDS_ROOT)):
        terminalreporter.section(f"skipped because they need root: {len(names)}")
        for name in names:
            terminalreporter.line(name)
