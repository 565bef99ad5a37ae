import pytest

from orchestrator.image.build import build_image
from orchestrator.options import SandboxOptions


@pytest.fixture(scope="module")
def base(uses_engine):
    return build_image(None, SandboxOptions(quiet=True)).tag
