"""The demo's last part: a small benchmark, with one task that the scripted model gets wrong."""

import json
from pathlib import Path

from orchestrator.batch.options import RunOptions
from orchestrator.batch.records import Outcome, read_attempts, standing
from orchestrator.batch.report import write_reports
from orchestrator.batch.run import run
from orchestrator.batch.tasks import Task
from orchestrator.demo.checks import Tell, expect, own_options
from orchestrator.demo.model import ScriptedModel
from orchestrator.demo.reference import reference_clone
from orchestrator.demo.steps import say, write
from orchestrator.options import SandboxOptions

# A function's name, what it is to return, the model's attempt, the check, and the outcome that this earns.
_EXERCISES = (
    ("double", "twice x", "2 * x", "double(4) == 8", Outcome.PASSED),
    ("reverse", "the text x backwards", "x[::-1]", "reverse('ab') == 'ba'", Outcome.PASSED),
    ("median", "the median of the list x", "x[len(x) // 2]", "median([3, 1, 2]) == 2", Outcome.FAILED),
    ("unique", "the distinct items of x, sorted", "sorted(set(x))", "unique([2, 1, 2]) == [1, 2]", Outcome.PASSED),
)
_LANES = 2


def benchmark(folder: Path, out: Path, sandbox_options: SandboxOptions, tell: Tell) -> Path:
    """Run the batch into `out`, with its inputs under `folder`. Returns the report's page."""
    tell(
        f"Run a benchmark: {len(_EXERCISES)} tasks on {_LANES} lanes, each on a fresh server and checked apart from it"
    )
    with ScriptedModel() as model:
        tasks = []
        for name, goal, attempt, check, _ in _EXERCISES:
            description = f"In solution.py, write {name}(x), which returns {goal}."
            tasks.append(Task(name, description, check=f'python -c "from solution import {name}; assert {check}"'))
            solution = write("solution.py", f"def {name}(x):\n    return {attempt}\n")
            model.playbook[description] = [solution, say(f"I wrote {name}.")]
        settings = folder / "batch-settings.json"
        settings.write_text(json.dumps(model.settings()))
        clone = reference_clone(folder / "batch-clone")
        run(tasks, own_options(RunOptions, sandbox_options, repo=clone, settings=settings, out=out, lanes=_LANES))
    page = write_reports(out).page
    outcomes = {key.id: attempt.outcome for key, attempt in standing(read_attempts(out)).items()}
    expect(f"each task earns its outcome (see {page})", outcomes, {name: earned for name, *_, earned in _EXERCISES})
    tell("  " + ", ".join(f"{name} {outcomes[name]}" for name, *_ in _EXERCISES))
    tell("  the model's median is wrong on purpose, and the check caught it")
    return page
