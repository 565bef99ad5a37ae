"""What must hold for any server that keeps the contract: the reference server, or the one given with `--checkout`."""

import pytest

from orchestrator.demo import commit_all
from orchestrator.ouroboros.server import IsolatedServer
from tests.support.files import contents


@pytest.fixture(autouse=True)
def _clone_stays_byte_for_byte(clone):
    before = contents(clone)
    yield
    assert contents(clone) == before


@pytest.fixture
def server(clone, settings_file, options):
    with IsolatedServer(clone, None, settings_file, options=options) as server:
        yield server


@pytest.fixture
def workspace(tmp_path):
    folder = tmp_path / "workspace"
    folder.mkdir()
    for name in ("kept.txt", "edited.txt", "deleted.txt"):
        (folder / name).write_text("before\n")
    return commit_all(folder, "Start")
