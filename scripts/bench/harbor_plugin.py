"""Compares orchestrator's environment for Harbor with Harbor's Docker environment. `plugins.py` runs it.

It needs the extra `harbor` and Docker's Compose plug-in. Both get the same prebuilt image.
"""

import tempfile
import uuid
from functools import partial
from pathlib import Path

from harbor.environments.docker.docker import DockerEnvironment
from harbor.models.task.config import EnvironmentConfig
from harbor.models.trial.paths import TrialPaths
from plugins import compare_contenders, measure_duration

from orchestrator import Options
from orchestrator.harbor import Environment
from orchestrator.image.base import base_image

ENVIRONMENT_CLASSES = {"Harbor's Docker": DockerEnvironment, "orchestrator": Environment}


async def take_sample(environment_class, image, command_count):
    with tempfile.TemporaryDirectory() as temp_directory:
        environment_directory = Path(temp_directory) / "environment"
        environment_directory.mkdir()
        paths = TrialPaths(trial_dir=Path(temp_directory) / "trial")
        paths.mkdir()
        environment = environment_class(
            environment_dir=environment_directory,
            environment_name="bench",
            session_id=f"bench-{uuid.uuid4().hex[:8]}",
            trial_paths=paths,
            task_env_config=EnvironmentConfig(docker_image=image),
        )
        try:
            start_seconds, _ = await measure_duration(environment.start(force_build=False))
            executions = [await measure_duration(environment.exec("echo hello")) for _ in range(command_count)]
        finally:
            # With `delete`, Harbor also removes images, which takes longer.
            stop_seconds, _ = await measure_duration(environment.stop(delete=False))
    assert all((result.return_code, result.stdout) == (0, "hello\n") for _, result in executions)
    return start_seconds, stop_seconds, [seconds for seconds, _ in executions]


async def main(sample_count, command_count):
    image = base_image(Options().state)
    contenders = {
        name: partial(take_sample, environment_class, image, command_count)
        for name, environment_class in ENVIRONMENT_CLASSES.items()
    }
    await compare_contenders(contenders, sample_count)
