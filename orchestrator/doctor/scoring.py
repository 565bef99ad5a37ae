"""Scores one task on a checkout, as `orchestrator run` would with no settings file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from orchestrator.batch.options import RunOptions
from orchestrator.batch.records import Outcome, read_attempts
from orchestrator.batch.report.model_label import is_same_model
from orchestrator.batch.report.summary import read_run
from orchestrator.batch.run import run
from orchestrator.batch.tasks import Task
from orchestrator.demo import ScriptedModel, say, script, shell
from orchestrator.demo.task_folder import INSTRUCTION, SOLUTION, write_task_folder
from orchestrator.doctor.errors import require_equal
from orchestrator.image.build import build_image
from orchestrator.ouroboros.policy.providers import Provider

_TASK = Task("answer", script(shell("echo 42 >answer.txt"), say("Done.")), check="grep -qx 42 answer.txt")
_TASK_TIMEOUT = 300
# The reward shows that commands ran as root in the task's image. Whether their background processes outlive the
# task is the server's own policy, which differs between versions, so it is reported apart.
_MARK_IMAGE = "cp index.html /etc/agent-was-here"
_VERIFIER = """#!/bin/sh
grep -qx welcome /etc/agent-was-here && reward=1 || reward=0
curl -s --retry 3 --retry-connrefused --retry-delay 1 http://localhost/ | grep -qx welcome && service=1 || service=0
printf '{"reward": %s, "service": %s}' $reward $service >/logs/verifier/reward.json
"""


def score_with_key(provider: Provider, directory: Path, option_values: Mapping[str, Any]) -> str:
    """Score a task with only `provider`'s key, and a mock under its host name."""
    with ScriptedModel(tls_hosts=[str(urlsplit(provider.base_url).hostname)]) as model:
        key = {provider.settings["api_key"]: model.key}
        values = {**option_values, "set": key, "connect_to": model.connect_to, "ca_file": model.ca_file}
        return _score([_TASK], model, directory, values)


def score_with_local_model(program: str, directory: Path, option_values: Mapping[str, Any]) -> str:
    with ScriptedModel(program=program) as model:
        settings = {"OUROBOROS_MODEL": "openai-compatible::scripted", "OPENAI_COMPATIBLE_BASE_URL": model.url}
        return _score([_TASK], model, directory, {**option_values, "set": settings})


def score_task_directory(directory: Path, option_values: Mapping[str, Any]) -> str:
    """Score a task in Terminal-Bench's format, for which the server runs inside the task's own image."""
    base_image = build_image(None, RunOptions.of(**option_values)).tag
    task = write_task_folder(directory / "web-server", base_image)
    (task / "tests/test.sh").write_text(_VERIFIER)
    with ScriptedModel(playbook={INSTRUCTION: [shell(SOLUTION), shell(_MARK_IMAGE)]}) as model:
        description = _score(task, model, directory, {**option_values, "set": model.settings()})
    (attempt,) = read_attempts(directory / "run")
    if attempt.rewards["service"]:
        return f"{description}; a background process outlived the task"
    return f"{description}; the server ended a background process, so tasks that leave a service that way fail"


def _score(tasks: Path | list[Task], model: ScriptedModel, directory: Path, option_values: Mapping[str, Any]) -> str:
    output_directory = directory / "run"
    run(tasks, RunOptions.of(**option_values, out=output_directory, lanes=1, retries=0, timeout=_TASK_TIMEOUT))
    result = read_run(output_directory)
    (attempt,) = result.attempts
    require_equal(f"the outcome ({attempt.reason or 'no reason'})", attempt.outcome.value, Outcome.PASSED.value)
    # After the task, a server may give tools to another model, as for a memory update.
    first_round = next(call for call in model.calls if call.kind == "task")
    for called in first_round.model, attempt.agent_model:
        if not is_same_model(result.manifest.model, called):
            require_equal("the model that was called", called, result.manifest.model)
    recorded_count = sum(use.calls for use in attempt.models.values())
    require_equal("the number of recorded calls", recorded_count, sum(call.kind != "get" for call in model.calls))
    return f"a checked task passed with {result.model}, through {first_round.path}"
