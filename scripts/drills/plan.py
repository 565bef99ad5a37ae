"""Assigns a fault and an injection time to each step. It performs no I/O."""

import itertools
import random
from dataclasses import dataclass

# Occurrences per 45 steps. An engine crash is rare because it also affects all other lanes.
FAULTS = {
    "none": 4,
    "controller": 11,
    "server": 5,
    "worker": 4,
    "gateway": 5,
    "replies": 5,
    "disk": 5,
    "engine": 1,
    "paused": 4,
    "snapshot": 1,
}
# A run pauses a sandbox only if it evolves, and no other process takes a snapshot of it.
RUN_FAULTS = ["controller", "server", "worker", "gateway", "replies", "disk", "engine", "none"]
LINEAGE_FAULTS = [fault for other in RUN_FAULTS for fault in ("paused", other)]
TASKS_PER_RUN = 4
TASKS_PER_LINEAGE = 3
RUN_STEP_INTERVAL = 13
LINEAGE_STEP_INTERVAL = 26


@dataclass(frozen=True)
class Step:
    """One sandbox lifecycle or, if `tasks` > 0, an `orchestrator run` with one sandbox per task unless it evolves."""

    number: int
    fault: str
    # The delay before the fault is injected, as a fraction of the step's average duration.
    delay_fraction: float = 0
    tasks: int = 0
    evolves: bool = False

    @property
    def lifecycles(self) -> int:
        """The number of sandboxes. A lineage has its first one and at least one more after its broken generation."""
        if self.evolves:
            return 2
        return self.tasks or 1

    @property
    def takes_snapshot(self) -> bool:
        return self.fault == "paused" or self.number % 4 == 3


def make_plan(seed: int, lifecycles: int) -> list[Step]:
    """Return steps that total `lifecycles`. The first steps use each fault once, so a short drill covers them all."""
    rng = random.Random(seed)
    pending_faults = list(FAULTS)
    # There are too few runs for random sampling to cover their faults.
    run_faults = itertools.cycle(RUN_FAULTS)
    lineage_faults = itertools.cycle(LINEAGE_FAULTS)
    steps: list[Step] = []
    remaining_lifecycles = lifecycles
    while remaining_lifecycles:
        if not pending_faults:
            pending_faults = rng.sample(list(FAULTS), counts=list(FAULTS.values()), k=sum(FAULTS.values()))
        number = len(steps)
        delay_fraction = rng.random()
        if number % RUN_STEP_INTERVAL == len(FAULTS):
            task_count = min(TASKS_PER_RUN, remaining_lifecycles)
            step = Step(number, next(run_faults), delay_fraction, task_count)
        elif number % LINEAGE_STEP_INTERVAL == len(FAULTS) + 1 and remaining_lifecycles >= 2:
            step = Step(number, next(lineage_faults), delay_fraction, TASKS_PER_LINEAGE, evolves=True)
        else:
            step = Step(number, pending_faults.pop(0), delay_fraction)
        steps.append(step)
        remaining_lifecycles -= step.lifecycles
    return steps
