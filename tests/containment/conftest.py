import contextlib

import pytest

from orchestrator.sandbox.spec import Spec
from orchestrator.server import Sandbox
from orchestrator.workspace.copy import Workspace

FILE_SERVER = ["python3", "-m", "http.server", "-b", "127.0.0.1", "8000"]


@pytest.fixture
def sandbox(options):
    """Starts a file server in a sandbox; the keywords are options."""
    with contextlib.ExitStack() as stack:

        def start(data_root=None, **changes):
            spec = Spec(FILE_SERVER, 8000, data_root=data_root)
            return stack.enter_context(Sandbox(spec, options.replace(**changes)))

        yield start


@pytest.fixture
def origin(tmp_path):
    (tmp_path / "origin" / "sub").mkdir(parents=True)
    (tmp_path / "origin" / "a.txt").write_text("a")
    (tmp_path / "origin" / "sub" / "b.txt").write_text("b")
    return tmp_path / "origin"


@pytest.fixture
def copy_in(tmp_path):
    """Copies a folder in with no container; returns the workspace, and the copy, where the test plays the task.

    The state folder is `tmp_path / "home"`.
    """
    private = tmp_path / "private"
    (private / "workspaces").mkdir(parents=True)

    def copy(folder):
        workspace = Workspace.copy_in(private, folder, None, home=tmp_path / "home")
        return workspace, private / "workspaces" / workspace.id

    return copy
