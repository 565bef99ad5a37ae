"""The suite's own rules, in tests/support/markers.py."""

import os
from pathlib import Path

import pytest

pytest_plugins = ["pytester"]

TOP = Path(__file__).parents[1]
GIVEN = "unix:///nonexistent/given"
TESTS = f"""
import os, pytest

@pytest.fixture
def options(): pass

@pytest.fixture(scope="module")
def shared(uses_engine):
    assert os.environ["DOCKER_HOST"] == {GIVEN!r}
    yield
    assert os.environ["DOCKER_HOST"] == {GIVEN!r}

def test_patches(monkeypatch): monkeypatch.delenv("DOCKER_HOST")
def test_container(options): assert os.environ["DOCKER_HOST"] == {GIVEN!r}
def test_shared(shared): pass
@pytest.mark.quick
def test_chosen(options): pass
@pytest.mark.slow
def test_slow(): pass
@pytest.mark.root
def test_mounts(): pass
def test_chowns(uses_root): pass
def test_other_skip(): pytest.skip("for another reason")
def test_undeclared(): assert "needs-the-engine-marker" in os.environ["DOCKER_HOST"]
"""


@pytest.fixture
def run(pytester, monkeypatch):
    def run(uid, *arguments):
        pytester.makeconftest(f"import os\nos.geteuid = lambda: {uid}\npytest_plugins = ['tests.support.markers']")
        pytester.makepyfile(test_it=TESTS)
        return pytester.runpytest_subprocess("-rp", "-W", "ignore::pytest.PytestUnknownMarkWarning", *arguments)

    monkeypatch.setenv("PYTHONPATH", os.fspath(TOP))
    monkeypatch.setenv("DOCKER_HOST", GIVEN)
    return run


def test_quick_leaves_out_what_uses_the_engine_or_is_slow(run):
    result = run(0, "--quick")
    result.assert_outcomes(passed=5, skipped=1, deselected=3)
    passed = {line.partition("::test_")[2] for line in result.outlines if line.startswith("PASSED")}
    assert passed == {"patches", "chosen", "mounts", "chowns", "undeclared"}


def test_root_runs_everything(run):
    result = run(0)
    result.assert_outcomes(passed=8, skipped=1)
    result.stdout.no_fnmatch_line("*need root*")


def test_another_user_is_told_which_tests_need_root(run):
    result = run(1000, "--numprocesses", "1")
    result.assert_outcomes(passed=6, skipped=3)
    result.stdout.fnmatch_lines(["*need root: 2*", "*::test_chowns", "*::test_mounts"], consecutive=True)
