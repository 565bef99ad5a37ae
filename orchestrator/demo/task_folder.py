"""The demo's task in Harbor's format, which brings its own image."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

from orchestrator.batch.options import RunOptions
from orchestrator.batch.records import read_attempts
from orchestrator.batch.run import run
from orchestrator.demo.checks import Tell, expect, own_options
from orchestrator.demo.model import ScriptedModel
from orchestrator.demo.reference import reference_clone
from orchestrator.demo.steps import shell
from orchestrator.image.build import build_image
from orchestrator.options import SandboxOptions

INSTRUCTION = "Serve the folder /srv/site on port 80, and leave the server running."
SOLUTION = "setsid python3 -m http.server 80 --directory /srv/site >/dev/null 2>&1 &"
_TEST = """#!/bin/sh
page=$(curl -s --retry 3 --retry-connrefused --retry-delay 1 http://localhost/index.html)
[ "$page" = welcome ] && reward=1 || reward=0
echo $reward >/logs/verifier/reward.txt
"""


def write_task_folder(folder: Path, base: str) -> Path:
    files = {
        "task.toml": '[agent]\ntimeout_sec = 120\n\n[environment]\nnetwork_mode = "no-network"\n',
        "instruction.md": INSTRUCTION,
        "environment/Dockerfile": f"FROM {base}\nWORKDIR /srv/site\nRUN echo welcome >index.html\n",
        "solution/solve.sh": f"#!/bin/sh\n{SOLUTION}\n",
        "tests/test.sh": _TEST,
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def run_task_folder(folder: Path, sandbox_options: SandboxOptions, tell: Tell) -> None:
    tell("Run a task in Terminal-Bench's format: the server works inside the task's own image")
    # Not under `folder`, since a task may not lie in our own state.
    with TemporaryDirectory() as tasks, ScriptedModel(playbook={INSTRUCTION: [shell(SOLUTION)]}) as model:
        task = write_task_folder(Path(tasks, "web-server"), build_image(None, sandbox_options).tag)
        (settings := folder / "folder-settings.json").write_text(json.dumps(model.settings()))
        given = {"repo": reference_clone(folder / "folder-clone"), "settings": settings, "out": folder / "folder-run"}
        run(task, own_options(RunOptions, sandbox_options, **given))
    expect(
        "the task's verifier gives a reward of 1", [each.reward for each in read_attempts(folder / "folder-run")], [1]
    )
    tell("  the agent was stopped, its web server lived on, and the task's tests gave a reward of 1")
