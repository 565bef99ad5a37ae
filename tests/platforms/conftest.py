import subprocess
import uuid
from textwrap import dedent

import pytest

from orchestrator.engine.connection import connect
from orchestrator.image.build import build_image, helper_images
from orchestrator.ouroboros.boot.inputs import LAYOUT
from tests.platforms.runtime import ENV, FOLDERS, PYTHON


@pytest.fixture
def in_container(reference, options, tmp_path_handed_back):
    """Runs Python in a container that has the engine's socket, the reference clone at /clone, and no network."""
    helper_images(options)
    build_image(reference, options, layout=LAYOUT)
    mounts = {**FOLDERS, "/clone": reference, "/var/run/docker.sock": connect().endpoint.removeprefix("unix://")}
    name = f"controller-{uuid.uuid4().hex}"

    def run(code, *flags):
        command = ["docker", "run", "--rm", "--init", "--name", name, "--network", "none", *flags]
        command += [f"--volume={ours}:{at}:ro" for at, ours in mounts.items()]
        command += [f"--env={key}={value}" for key, value in ENV.items()]
        command += [build_image(None, options).id, PYTHON, "-c", dedent(code)]
        return subprocess.run(command, capture_output=True, text=True, timeout=200)

    yield run
    subprocess.run(["docker", "rm", "--force", name], capture_output=True)


@pytest.fixture
def volume():
    name = f"state-{uuid.uuid4().hex}"
    yield name
    subprocess.run(["docker", "volume", "rm", "--force", name], capture_output=True, check=True)
