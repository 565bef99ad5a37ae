import inspect
import re
import shutil
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import orchestrator
from orchestrator import errors
from orchestrator.ouroboros.server import IsolatedServer

ROOT = Path(__file__).parents[1]


def test_every_public_name_loads():
    assert all(getattr(orchestrator, name) for name in orchestrator.__all__)


def test_every_error_is_public_and_a_runtime_error():
    tree = {name: kind for name, kind in vars(errors).items() if isinstance(kind, type) and issubclass(kind, Exception)}
    assert set(tree) <= set(orchestrator.__all__)
    assert all(issubclass(kind, orchestrator.OrchestratorError) for kind in tree.values())
    assert issubclass(orchestrator.OrchestratorError, RuntimeError)
    assert issubclass(orchestrator.InputError, ValueError)


def test_an_error_lines_up_its_details():
    error = errors.SandboxError("it broke", details={"last output": "one\ntwo"}, hint="--memory 2g")
    assert str(error) == "it broke\n  last output: one\n               two\n  try:         --memory 2g"


def test_defaults_are_those_of_the_upstream_runner():
    def defaults(method):
        parameters = inspect.signature(getattr(IsolatedServer, method)).parameters.values()
        return {each.name: each.default for each in parameters if each.default is not each.empty}

    assert defaults("start")["ready_timeout"] == 180
    assert defaults("submit") == {"workspace_root": "", "memory_mode": "forked", "timeout_sec": 1800}
    assert defaults("wait_task") == {"timeout": 2400}
    assert defaults("cancel_task") == {"cascade": False, "stop_policy": "", "timeout": 300}
    assert defaults("hurry_task") == {"request_id": ""}
    assert defaults("wait_for_health") == {"timeout": 180}
    assert defaults("wait_for_absorb") == {"timeout": 1800, "idle_grace": 90, "idle_polls": 6}


def test_the_generic_layers_do_not_know_the_server():
    generic = "sandbox", "snapshots", "image", "network", "workspace", "engine", "files"
    sources = [path for name in generic for path in (ROOT / "orchestrator" / name).rglob("*.py")]
    assert sources
    assert [path for path in sources if "ouroboros" in path.read_text().lower()] == []


def test_help_does_not_import_the_docker_sdk():
    code = "import sys, orchestrator.cli.main as m; m.main(['--help'], standalone_mode=False); print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "Commands:" in output
    assert not {"docker", "pydantic", "requests"} & set(output.split())


SOURCES = sorted((ROOT / "orchestrator").rglob("*.py"))


def test_no_two_classes_share_a_name():
    names = Counter(name for path in SOURCES for name in re.findall(r"^ *class (\w+)", path.read_text(), re.M))
    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1] == []


def test_no_folder_is_a_flat_heap():
    modules = Counter(path.parent for path in SOURCES if path.name != "__init__.py")
    assert max(modules.values()) <= 12


def test_a_batch_knows_no_reason_code_or_state_file_of_its_agent():
    words = "reason_code|usage_attempts|state/|/api/|OUROBOROS_|campaign"
    batch = [path for path in SOURCES if "batch" in path.relative_to(ROOT).parts]
    assert batch
    assert [path for path in batch if re.search(words, path.read_text())] == []


def test_p6_no_release_of_requests_that_cannot_reach_the_engine_is_allowed():
    needed = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    (versions,) = (each.specifier for each in needed if each.name == "requests")
    assert list(versions.filter(["2.32.0", "2.32.1", "2.32.3"])) == ["2.32.3"]


def test_p6_the_github_example_can_check_out_a_private_benchmark():
    assert re.search(r"token: .*secrets\.BENCHMARK_TOKEN", (ROOT / "examples/ci/github.yml").read_text())


def test_ls_imports_nothing_that_starts_a_server():
    code = "import sys, orchestrator.cli.commands.ls; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "orchestrator.sandbox.record" in loaded
    assert not {"orchestrator.ouroboros", "orchestrator.sandbox.handle", "orchestrator.workspace", "h11"} & set(loaded)


def test_importing_the_package_loads_only_the_error_classes():
    code = "import sys, orchestrator; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert [name for name in loaded if name.startswith("orchestrator.")] == ["orchestrator.errors"]
    assert "lazy_loader" not in loaded


def read_locked_requirements():
    lines = (ROOT / "requirements-dev.lock").read_text().splitlines()
    return [Requirement(line) for line in lines if not line.startswith("#")]


def test_lock_file_has_only_exact_versions_and_no_urls():
    assert "://" not in (ROOT / "requirements-dev.lock").read_text()
    operators = {tuple(specifier.operator for specifier in pin.specifier) for pin in read_locked_requirements()}
    assert operators == {("==",)}


@pytest.mark.parametrize("python_version", ["3.11.0", "3.11.9", "3.12.0", "3.13.0", "3.14.0"])
def test_lock_file_satisfies_every_development_requirement(python_version):
    locked_versions = {}
    for pin in read_locked_requirements():
        if pin.marker is None or pin.marker.evaluate({"python_full_version": python_version}):
            (specifier,) = pin.specifier
            locked_versions[canonicalize_name(pin.name)] = specifier.version
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for requirement in map(Requirement, project["dependencies"] + project["optional-dependencies"]["dev"]):
        version = locked_versions.get(canonicalize_name(requirement.name))
        assert version and version in requirement.specifier, f"update requirements-dev.lock for {requirement}"


def test_setup_installs_from_the_lock_file_and_again_when_it_changes(tmp_path):
    for name in "scripts/setup", "pyproject.toml", "requirements-dev.lock":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    bin_directory = tmp_path / ".venv/bin"
    bin_directory.mkdir(parents=True)
    (bin_directory / "python").symlink_to(sys.executable)
    (bin_directory / "pip").write_text('#!/bin/sh\necho "$@"\n')
    (bin_directory / "pip").chmod(0o755)

    def run_setup():
        command = ["bash", "-c", '. scripts/setup; install_package "[dev]"']
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    pip_arguments = run_setup()
    assert "--constraint requirements-dev.lock" in pip_arguments
    assert run_setup() == ""
    (tmp_path / "requirements-dev.lock").write_text("click==8.2.0\n")
    assert run_setup() == pip_arguments
