"""Times loading, running, resuming and reporting a batch as it grows: `scale.py [SIZE...]`.

Each step runs three times, each in a process of its own. Lanes are simulated, so no engine is needed.
A task has a 1 KB description, its own workspace of three files, a check file, a 2 KB patch and a 16 KB log.
"""

import json
import random
import resource
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime
from multiprocessing import get_context
from pathlib import Path

from orchestrator.batch.attempt.job import Job
from orchestrator.batch.controller import Controller
from orchestrator.batch.lanes import LocalLanes
from orchestrator.batch.options import RunOptions
from orchestrator.batch.records import Attempt, Evidence, Outcome
from orchestrator.batch.report import write_reports
from orchestrator.batch.run import begin, choose_tasks
from orchestrator.batch.schedule import Schedule
from orchestrator.batch.store.folder import RunFolder, hold
from orchestrator.batch.tasks import load_tasks

LANE_COUNT = 8
ROUNDS = 3
LINE_COUNTS = {Evidence.PATCH: 40, Evidence.ANSWER: 4, Evidence.CHECK_LOG: 20, Evidence.SERVER_LOG: 320}


class InstantLane:
    def __init__(self, index: int) -> None:
        self.index = index

    def do(self, job: Job, attempts_directory: Path) -> Attempt:
        evidence_directory = attempts_directory / job.attempt
        rng = random.Random(job.task.id)
        evidence_directory.mkdir()
        for kind, line_count in LINE_COUNTS.items():
            lines = (f"INFO worker called a tool, which gave id {rng.getrandbits(32):08x}\n" for _ in range(line_count))
            (evidence_directory / kind).write_text("".join(lines))
        return Attempt(
            attempt=job.attempt,
            id=job.task.id,
            outcome=Outcome.PASSED if rng.random() < 0.7 else Outcome.FAILED,
            checked=True,
            started_at=datetime.now(UTC),
            seconds=60,
            cost_usd=0.1,
            lane=self.index,
        )

    def close(self) -> None:
        pass


def write_tasks(root: Path, task_count: int) -> None:
    (root / "checks").mkdir()
    with (root / "tasks.jsonl").open("w") as tasks_file:
        for index in range(task_count):
            workspace = f"ws/{index}"
            check_file = f"checks/{index}.py"
            (root / workspace).mkdir(parents=True)
            for name in "a.py", "b.py", "c.py":
                (root / workspace / name).write_text("x" * 1000)
            (root / check_file).write_text("x" * 1000)
            task = {
                "id": index,
                "description": "word " * 200,
                "workspace": workspace,
                "check": f"python {index}.py",
                "check_files": [check_file],
            }
            print(json.dumps(task), file=tasks_file)


def make_options(root: Path) -> RunOptions:
    return RunOptions(repo=root / "clone", out=root / "run", lanes=LANE_COUNT)


def make_schedule(root: Path, run_directory: RunFolder) -> Schedule:
    batch = choose_tasks(root / "tasks.jsonl", make_options(root))
    return begin(run_directory, {}, batch, make_options(root), LANE_COUNT)


def load_batch(root: Path) -> None:
    load_tasks(root / "tasks.jsonl")


def run_batch(root: Path) -> None:
    with hold(root / "run") as run_directory:
        schedule = make_schedule(root, run_directory)
        controller = Controller(run_directory, schedule, make_options(root).execution, None, lambda _: None)
        controller.drive(LocalLanes(InstantLane, run_directory.path, controller.post))


def resume_batch(root: Path) -> None:
    """Read the task file, hash every workspace, and determine that no task remains."""
    with hold(root / "run") as run_directory:
        assert make_schedule(root, run_directory).waiting == 0


def report_batch(root: Path) -> None:
    write_reports(root / "run")


STEPS = {"load": load_batch, "run": run_batch, "resume": resume_batch, "report": report_batch}


def measure_step(step: str, root: Path) -> tuple[float, float, float]:
    """Run `step`, and return its wall seconds, its CPU seconds and the process's peak memory in MiB."""
    if step == "run":
        shutil.rmtree(root / "run", ignore_errors=True)
    start_time = time.perf_counter()
    start_cpu = time.process_time()
    STEPS[step](root)
    rss_units_per_mib = 2**20 if sys.platform == "darwin" else 2**10
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / rss_units_per_mib
    return time.perf_counter() - start_time, time.process_time() - start_cpu, peak_mib


def main() -> None:
    print(f"{'tasks':>7} {'step':7} {'wall s':>7} {'CPU s':>7} {'MiB':>5}   (medians of {ROUNDS})")
    for task_count in map(int, sys.argv[1:] or (1_000, 3_000, 10_000)):
        with (
            tempfile.TemporaryDirectory() as temp_directory,
            ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as executor,
        ):
            root = Path(temp_directory)
            write_tasks(root, task_count)
            for step in STEPS:
                samples = [executor.submit(measure_step, step, root).result() for _ in range(ROUNDS)]
                wall_seconds, cpu_seconds, peak_mib = map(statistics.median, zip(*samples, strict=True))
                print(f"{task_count:7,} {step:7} {wall_seconds:7.2f} {cpu_seconds:7.2f} {peak_mib:5.0f}", flush=True)


if __name__ == "__main__":
    main()
