"""A controller in a container is root there, so another user could not delete what it writes."""

import os
import subprocess

import pytest

from orchestrator import build_image


@pytest.fixture
def tmp_path_handed_back(tmp_path, options):
    """Gives all that is in `tmp_path` to the caller when the test ends."""
    yield
    if os.geteuid() != 0:
        run = ["docker", "run", "--rm", "--network=none", "--user=0", f"--volume={tmp_path}:/given"]
        # `--reference` is right on a rootless engine too, where the caller has another id inside.
        chown = ["chown", "--recursive", "--no-dereference", "--reference=/given", "/given"]
        subprocess.run([*run, build_image(None, options).id, *chown], check=True)
