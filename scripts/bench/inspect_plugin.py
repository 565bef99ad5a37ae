"""Compares orchestrator's Inspect sandbox with the Docker one, using an eval's calls. `plugins.py` runs it.

Both get the same Compose file, which is Inspect's default one with a local image. Inspect's Docker provider needs
Docker 24.0.6 and Compose 2.21. If it fails to start, its error is printed and only orchestrator is timed.
"""

import tempfile
from functools import partial
from pathlib import Path

from inspect_ai._util.error import PrerequisiteError
from inspect_ai.util._sandbox.docker.config import COMPOSE_GENERIC_YAML
from inspect_ai.util._sandbox.docker.docker import DockerSandboxEnvironment
from plugins import compare_contenders, measure_duration

from orchestrator import Options
from orchestrator.image.base import base_image
from orchestrator.inspect import OrchestratorSandbox
from orchestrator.inspect.config import DEFAULT_IMAGE

SANDBOX_CLASSES = {"Inspect's Docker": DockerSandboxEnvironment, "orchestrator": OrchestratorSandbox}


async def take_sample(sandbox_class, compose_path, command_count):
    start_seconds, sandboxes = await measure_duration(sandbox_class.sample_init("bench", compose_path, {}))
    try:
        executions = [
            await measure_duration(sandboxes["default"].exec(["echo", "hello"])) for _ in range(command_count)
        ]
    finally:
        stop_seconds, _ = await measure_duration(sandbox_class.sample_cleanup("bench", compose_path, sandboxes, False))
    assert all((result.returncode, result.stdout) == (0, "hello\n") for _, result in executions)
    return start_seconds, stop_seconds, [seconds for seconds, _ in executions]


async def main(sample_count, command_count):
    with tempfile.TemporaryDirectory() as temp_directory:
        compose_path = f"{temp_directory}/compose.yaml"
        image = base_image(Options().state)
        Path(compose_path).write_text(COMPOSE_GENERIC_YAML.replace(DEFAULT_IMAGE, image))
        initialized_classes = {}
        try:
            for name, sandbox_class in SANDBOX_CLASSES.items():
                try:
                    await sandbox_class.task_init("bench", compose_path)
                    initialized_classes[name] = sandbox_class
                except PrerequisiteError as error:
                    first_line = str(error.message).splitlines()[0]
                    print(f"{name} failed to start. {first_line}\n")
            contenders = {
                name: partial(take_sample, sandbox_class, compose_path, command_count)
                for name, sandbox_class in initialized_classes.items()
            }
            await compare_contenders(contenders, sample_count)
        finally:
            for sandbox_class in initialized_classes.values():
                await sandbox_class.task_cleanup("bench", compose_path, True)
