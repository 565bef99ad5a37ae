import os

import pytest

from tests.support.engine import leftovers

pytest_plugins = ["pytester"]

TESTS = """
import pytest

@pytest.mark.parametrize("n", range(3))
def test_fresh(fresh_server, n):
    assert fresh_server.exec("test ! -e /data/mark && touch /data/mark").exit_code == 0

def test_fails(fresh_server):
    assert False

def test_fails_shared(shared_server):
    assert False
"""


@pytest.fixture
def run(pytester):
    def run(tests, *arguments):
        pytester.makepyfile(tests)
        return pytester.runpytest_subprocess(*arguments)

    return run


@pytest.mark.parametrize("workers", ["0", "2"])
def test_fresh_servers_and_the_logs_of_failed_tests(workers, run, pytester, reference, settings_file, options):
    pytester.makeini(f"[pytest]\norchestrator_repo = {os.path.relpath(reference, pytester.path)}")
    result = run(TESTS, "-n", workers, f"--orchestrator-settings={settings_file}")
    result.assert_outcomes(passed=3, failed=2)
    result.stdout.fnmatch_lines(["*Log of server*", "*Supervisor ready*"] * 2)
    assert leftovers(options) == []


def test_a_shared_server_from_an_overridden_fixture(run, reference, settings_file, options):
    tests = f"""
    import pytest
    from orchestrator import IsolatedServer

    @pytest.fixture(scope="session")
    def orchestrator_factory():
        return lambda: IsolatedServer("{reference}", None, "{settings_file}")

    def test_writes(shared_server):
        shared_server.exec("echo kept >/data/mark")

    def test_reads(shared_server):
        assert shared_server.exec("cat /data/mark").stdout.strip() == "kept"
    """
    run(tests).assert_outcomes(passed=2)


def test_the_command_line_beats_the_variable_which_beats_the_ini_file(run, pytester, monkeypatch):
    pytester.makeini("[pytest]\norchestrator_repo = ini\norchestrator_settings = ini\norchestrator_snapshot = ini")
    monkeypatch.setenv("ORCHESTRATOR_REPO", "variable")
    monkeypatch.setenv("ORCHESTRATOR_SETTINGS", "variable")
    tests = """
    def test_it(orchestrator_options):
        given = orchestrator_options
        assert (given.repo.name, given.settings.name, given.snapshot) == ("flag", "variable", None)
    """
    run(tests, "--orchestrator-repo=flag").assert_outcomes(passed=1)


def test_it_is_inert_until_used_and_then_says_what_is_missing(run):
    tests = """
    import sys

    def test_plain():
        assert "orchestrator.pytest_plugin" in sys.modules
        assert not {"docker", "pydantic_settings", "orchestrator.sandbox"} & set(sys.modules)

    def test_unconfigured(fresh_server):
        pass
    """
    result = run(tests)
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(["*no clone was named*", "*--orchestrator-repo*"])


def test_a_flag_that_would_hide_the_ini_file_is_refused(run):
    run("def test_nothing(): pass", "--orchestrator-repo", "..").stderr.fnmatch_lines(["*--orchestrator-repo=PATH*"])
