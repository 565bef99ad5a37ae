"""Runs lanes on this host, with its engine and its keys. This is where a run's agent is chosen."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.agent import Agent
from orchestrator.batch.attempt.lane import Lane, SharedLane
from orchestrator.batch.attempt.steps import LaneContext
from orchestrator.batch.evolve.backup import Remote
from orchestrator.batch.evolve.lane import EvolvingLane
from orchestrator.batch.lanes import Lanes, LocalLanes, Post
from orchestrator.batch.options import Execution, RunOptions
from orchestrator.batch.records import Mode
from orchestrator.batch.reference_agents import SOLUTION, ReferenceAgent
from orchestrator.batch.tasks import Task
from orchestrator.batch.tasks.harbor import read_task
from orchestrator.batch.tasks.shell import PARSE
from orchestrator.errors import InputError, OrchestratorError
from orchestrator.files.locks import private_folder, scratch_folder
from orchestrator.files.tree import Tree
from orchestrator.ouroboros import presets
from orchestrator.ouroboros.agent import OuroborosAgent
from orchestrator.ouroboros.boot.inputs import Inputs
from orchestrator.ouroboros.evolving import EvolvingAgent
from orchestrator.sandbox.cleanup import collect_garbage
from orchestrator.sandbox.commands import require_shared, run_once
from orchestrator.sandbox.limits import how_many_fit
from orchestrator.text import one_line

_PARSE_SECONDS = 1800
_MOST_ANSWERS = 1 << 30


def for_agent(options: RunOptions, *, has_folders: bool) -> RunOptions:
    """Without what its agent has no use for, or with the defaults that the agent has for Harbor's task folders."""
    execution, preset = options.execution, options.policy.preset or ("terminal-bench" if has_folders else None)
    if execution.agent != "ouroboros":
        if execution.mode is Mode.EVOLVE:
            raise InputError(f"the agent {execution.agent} does not evolve", hint="leave out --mode evolve")
        unused = dict.fromkeys(("repo", "snapshot", "settings", "from_live", "preset"))
        return options.replace(**unused, mode=Mode.FRESH, set={}, server={})
    if preset != "terminal-bench":
        return options
    fields = presets.get_task_fields(has_memory=execution.mode is Mode.EVOLVE or bool(options.code.snapshot))
    return options.replace(preset=preset, server=fields | dict(options.selection.server))


def fit_tasks(execution: Execution, tasks: list[Task]) -> list[Task]:
    """Refuses those that the run's agent cannot take."""
    if execution.mode is Mode.SHARED and (own := [task.id for task in tasks if task.image or task.folder]):
        cause = f"task {one_line(own[0])} has its own image, so it cannot share a server"
        raise InputError(cause, hint="leave out --mode shared")
    if execution.agent != "oracle":
        return tasks
    if unsolved := [task.id for task in tasks if not has_solution(task)]:
        shown = one_line(", ".join(unsolved), 400)
        raise InputError(
            f"the oracle has no solution for {shown}",
            hint="add a `solution`, or in a task folder solution/solve.sh; or --exclude",
        )
    # There it counts in the task's digest.
    return [task if task.folder else replace(task, server={SOLUTION: task.solution}) for task in tasks]


def has_solution(task: Task) -> bool:
    return bool(read_task(task.folder, task.variables).solution if task.folder else task.solution)


def _agent_of(options: RunOptions, authoritative: bool) -> Agent:
    if options.execution.agent != "ouroboros":
        return ReferenceAgent(options, solves=options.execution.agent == "oracle")
    kind = EvolvingAgent if options.execution.mode is Mode.EVOLVE else OuroborosAgent
    return kind.prepare(Inputs.of(options, authoritative=authoritative), options.timeouts, options.budget)


class LocalRunner:
    """Making one checks the settings and builds the images. A cluster has one on each worker."""

    def __init__(self, options: RunOptions, *, authoritative: bool = False) -> None:
        self._options, self._mode = options, options.execution.mode
        self._agent = _agent_of(options, authoritative)
        self._described = self._agent.describe()
        # A killed controller's sandboxes have stopped by themselves, but still take up the disk.
        with suppress(OrchestratorError):
            collect_garbage(options.state)

    def describe(self) -> dict[str, Any]:
        return self._described

    def capacity(self) -> int:
        return how_many_fit(self._options.limits)

    def parse_in_image(self, commands: bytes) -> str:
        """A `Bash` for a host that has none: the one in which the commands will run."""
        image, limits, home = self._described["image_id"], self._options.limits, self._options.state.home
        with scratch_folder(private_folder(home, "inputs")) as folder:
            (folder / "commands").write_bytes(commands)
            # A container's log is bounded, and need not keep a NUL.
            command = ["bash", "-c", f"exec <commands >answers\n{PARSE}"]
            run_once(image, command, folder=folder, limits=limits, home=home, timeout=_PARSE_SECONDS)
            return (Tree(folder).read("answers", _MOST_ANSWERS) or b"").decode(errors="replace")

    @contextmanager
    def lanes(self, folder: Path, post: Post, *, lanes: int, jobs: int) -> Iterator[Lanes]:
        require_shared(folder, self._described["image_id"], self._options.limits, self._options.state.home)
        with self.start_ahead(lanes, jobs):
            yield LocalLanes(partial(self.make_lane, folder=folder, post=post), folder, post)

    def start_ahead(self, lanes: int, jobs: int) -> AbstractContextManager[object]:
        """A block in which servers are kept ready for so many lanes and jobs, if each job gets a new one."""
        lanes = min(lanes, jobs, self._options.execution.lanes or lanes)
        return self._agent.start_ahead(lanes, jobs) if self._mode is Mode.FRESH and jobs else nullcontext()

    def make_lane(self, index: int, folder: Path, post: Post, remote: Remote | None = None) -> Lane:
        options = self._options
        context = LaneContext(index, folder, post, options.timeouts, options)
        if isinstance(self._agent, EvolvingAgent):
            return EvolvingLane(context, self._agent, remote, has_held_out=options.selection.held_out is not None)
        return (SharedLane if self._mode is Mode.SHARED else Lane)(context, self._agent)
