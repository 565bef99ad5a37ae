"""The two agents that try a benchmark itself: `oracle` runs each task's solution, and `nop` does nothing."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from orchestrator.agent import Assignment, Ending, Result, Spent, ending_by, warn_if_it_fails
from orchestrator.environment.task import TaskEnvironment, Workplace
from orchestrator.errors import OrchestratorError
from orchestrator.image.build import build_image, without_clone
from orchestrator.options import SandboxOptions
from orchestrator.sandbox.commands import CheckImage, Completed
from orchestrator.sandbox.launch import VENV_PATH
from orchestrator.text import one_line
from orchestrator.waiting import Cancelled

# The field of a task's `server` in which the oracle gets a solution that is a command.
SOLUTION = "solution"
_SOLVE = "/solution/solve.sh"


class ReferenceAgent:
    """A task with no image of its own gets that of a sandbox, less the clone and its dependencies."""

    def __init__(self, options: SandboxOptions, *, solves: bool) -> None:
        self._options, self._solves = options, solves

    def describe(self) -> dict[str, Any]:
        return {"image_id": build_image(None, self._options).id}

    def check_image(self) -> CheckImage:
        return CheckImage(without_clone(self._options))

    def start_ahead(self, lanes: int, total: int) -> AbstractContextManager[object]:
        return nullcontext()

    def open(self, on_spent: Callable[[Spent], None], *, shared: bool = False) -> "ReferenceSession":
        session = self.open_in(Workplace.of(self.check_image().id), on_spent)
        env = session.environment.inner.service().env
        env["PATH"] = f"{VENV_PATH}{env['PATH']}"
        return session

    def open_in(self, place: Workplace, on_spent: Callable[[Spent], None]) -> "ReferenceSession":
        return ReferenceSession(TaskEnvironment.start(place, self._options), solves=self._solves)


class ReferenceSession:
    def __init__(self, environment: TaskEnvironment, *, solves: bool) -> None:
        self.environment, self._solves = environment, solves

    def work(self, assignment: Assignment) -> Result:
        began = time.monotonic()
        try:
            done = self._solve(assignment) if self._solves else Completed(0, "", "")
        except (OrchestratorError, Cancelled) as error:
            return Result(ending_by(error), one_line(getattr(error, "cause", "")), error=error, needs_model=False)
        self.environment.agent_log = done.output.encode
        ending, reason = Ending.ANSWERED, ""
        if done.timed_out:
            ending, reason = Ending.OUT_OF_TIME, "the solution did not end in time"
        elif done.exit_code:
            ending, reason = Ending.GAVE_UP, f"the solution exited {done.exit_code}"
        return Result(ending, reason, done.stdout, round(time.monotonic() - began, 3), needs_model=False)

    def _solve(self, assignment: Assignment) -> Completed:
        environment, folder, seconds = self.environment, assignment.folder, assignment.seconds
        if not assignment.solution:
            return environment.exec(
                ["bash", "-c", assignment.server[SOLUTION], "solution"], cwd=folder, timeout=seconds
            )
        environment.add_script(assignment.solution, _SOLVE)
        env = {"DEBIAN_FRONTEND": "noninteractive", **assignment.solution_env}
        return environment.run_script(_SOLVE, "/logs/agent/oracle.txt", environment.user, env, seconds)

    def is_reusable(self) -> bool:
        return False

    def close(self) -> None:
        warn_if_it_fails(self.environment.inner.stop)
