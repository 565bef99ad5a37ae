import json
import os
from pathlib import Path

import pytest
from hypothesis import settings

from orchestrator.demo import ScriptedModel, reference_clone
from orchestrator.ouroboros.options import Options
from orchestrator.ouroboros.policy.secrets import is_secret_name
from orchestrator.sandbox.cleanup import collect_garbage
from tests.support.engine import leftovers

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

pytest_plugins = ["tests.support.markers", "tests.support.ownership"]


def pytest_addoption(parser):
    parser.addoption("--checkout", type=Path, help="Run the conformance suite on this Ouroboros checkout.")


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    """No key, setting or state of the developer's reaches a test."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if is_secret_name(name) or name.startswith(("ORCHESTRATOR_", "OUROBOROS_", "OPENAI_", "GITHUB_STEP_")):
                patch.delenv(name)
        folder = tmp_path_factory.mktemp("own")
        (folder / "config.toml").touch()
        patch.setenv("ORCHESTRATOR_CONFIG", str(folder / "config.toml"))
        patch.setenv("ORCHESTRATOR_HOME", str(folder / "home"))
        yield


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """A clone of the reference server that tests must not change."""
    return reference_clone(tmp_path_factory.mktemp("reference") / "clone")


@pytest.fixture
def clone(request, reference):
    return request.config.getoption("--checkout") or reference


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model


@pytest.fixture
def settings_file(tmp_path, model):
    path = tmp_path / "settings.json"
    path.write_text(json.dumps(model.settings()))
    return path


@pytest.fixture
def options(tmp_path_factory, monkeypatch):
    """Options with a home of the test's own. The test fails if it leaves anything that `gc` does not remove."""
    monkeypatch.setenv("ORCHESTRATOR_HOME", str(tmp_path_factory.mktemp("home")))
    options = Options(quiet=True)
    yield options
    collect_garbage(options.state)
    assert leftovers(options) == []
