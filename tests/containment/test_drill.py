import json
import os
import subprocess
import sys
from pathlib import Path

from scripts.drills.plan import FAULTS, make_plan


def test_a_plan_is_seeded_and_has_every_fault_in_each_kind_of_step():
    plan = make_plan(1, 1000)
    assert plan == make_plan(1, 1000) != make_plan(2, 1000)
    assert sum(step.lifecycles for step in plan) == 1000
    assert {step.fault for step in plan if not step.tasks} == set(FAULTS)
    assert {step.fault for step in plan if step.tasks and not step.evolves} == set(FAULTS) - {"paused", "snapshot"}
    assert {step.fault for step in plan if step.evolves} == set(FAULTS) - {"snapshot"}


def test_the_short_drill_loses_and_leaves_nothing(uses_engine, uses_root):
    # The bound of 2 s is for a quiet machine, which one that runs tests is not.
    command = [Path(__file__).parents[2] / "scripts" / "drill", "-n", "16", "--lanes", "2", "--orphan-limit", "30"]
    command.append("--no-priority")
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "PYTHON": sys.executable})
    assert done.returncode == 0, done.stdout + done.stderr
    summary = json.loads(done.stdout)
    assert (summary["lifecycles"], summary["confirmed"]["scored"], summary["violations"]) == (16, 7, [])
    assert summary["confirmed"]["commit"] >= 2
    assert summary["faults_landed"]["controller"] >= 1
