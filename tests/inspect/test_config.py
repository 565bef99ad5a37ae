"""Which file an eval gets, and what follows from it."""

import pytest
from inspect_ai.util import ComposeConfig, ComposeService
from inspect_ai.util._sandbox.docker.config import COMPOSE_GENERIC_YAML
from inspect_ai.util._sandbox.docker.docker import DockerSandboxEnvironment

from orchestrator import InputError
from orchestrator.inspect import OrchestratorSandbox
from orchestrator.inspect.config import DEFAULT_IMAGE, is_same_for_all_samples, spec_of


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_defaults_are_those_of_the_docker_provider():
    assert OrchestratorSandbox.config_files() == DockerSandboxEnvironment.config_files()
    assert OrchestratorSandbox.is_docker_compatible()
    assert f'image: "{DEFAULT_IMAGE}"' in COMPOSE_GENERIC_YAML


def test_a_compose_file_comes_before_a_dockerfile_and_only_it_can_give_a_network(tmp_path, monkeypatch):
    def found():
        spec = spec_of(None, {})
        return getattr(image := spec.services[spec.main].image, "context", image), spec.network.mode

    monkeypatch.setenv("ORCHESTRATOR_EGRESS", "open")
    assert found() == (DEFAULT_IMAGE, "no-network")
    (tmp_path / "Dockerfile").touch()
    assert found() == (tmp_path, "no-network")
    (tmp_path / "docker-compose.yml").write_text("services: {default: {image: a}}")
    assert found() == ("a", "public")
    (tmp_path / "compose.yaml").write_text("\ufeffservices:\r\n  default: {image: b, network_mode: none}\r\n")
    assert found() == ("b", "no-network")


def test_a_samples_metadata_fills_in_the_file_and_stays_text(tmp_path):
    (tmp_path / "compose.yaml").write_text("services: {default: {image: '${SAMPLE_METADATA_THE_IMAGE}'}}")
    assert spec_of("compose.yaml", {"the image": "a', user: '$X"}).services["default"].image == "a', user: '$X"
    assert not is_same_for_all_samples("compose.yaml")


def test_a_config_object_and_a_context_outside_the_files_folder(tmp_path):
    (tmp_path / "Dockerfile").touch()
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/compose.yaml").write_text("services: {default: {build: ..}}")
    made = ComposeConfig(
        services={"a": ComposeService(image="a"), "b": ComposeService(build=".", **{"x-default": True})}
    )
    for config in "inner/compose.yaml", made:
        spec = spec_of(config, {})
        assert spec.services[spec.main].image.context == tmp_path
        assert is_same_for_all_samples(config)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "there is no Dockerfile or Compose file"),
        (b"", "compose.yaml has 1 fault"),
        (b"\xff\xfe", "is not UTF-8 text"),
        (b"services: {default: {image: a, privileged: true}}", "privileged services are not supported"),
        (
            b"services: {default: {image: a}}\nx-inspect_docker_sandbox: {unsafe_allow_writable_host_mounts: true}",
            "only copies",
        ),
    ],
)
def test_a_file_that_cannot_be_used(content, message, tmp_path):
    if content is not None:
        (tmp_path / "compose.yaml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        spec_of("compose.yaml", {})
