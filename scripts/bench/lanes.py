"""Measures a farm's lane utilization: `lanes.py [--lanes 1000] [--workers 8] [--seconds 60] [--rounds 3]`.

The controller, the ledger, the cluster code and Dask are real, in processes of their own. Only the lanes are simulated:
each sleeps for its task's duration, reports its phases and costs, and writes 20 KB of evidence. Every task has a
workspace and a check file. `busy` is the total attempt time / (lane count * time from the first job to the end).
"""

import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import nullcontext
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path

import click
from distributed import LocalCluster

from orchestrator.agent import Spent
from orchestrator.batch.cluster.controller.runner import ClusterRunner
from orchestrator.batch.controller import Controller
from orchestrator.batch.events import AttemptEnded, Event, LaneChanged, Phase
from orchestrator.batch.options import RunOptions
from orchestrator.batch.records import Attempt, Evidence, Outcome, read_attempts
from orchestrator.batch.run import begin, choose_tasks
from orchestrator.batch.store.folder import hold
from orchestrator.batch.tasks import Task
from orchestrator.demo import reference_clone

LINE_COUNTS = {Evidence.PATCH: 40, Evidence.ANSWER: 4, Evidence.CHECK_LOG: 20, Evidence.SERVER_LOG: 340}
MODEL_CALL_COUNT = 10


class SleepingLane:
    def __init__(self, index, directory, emit_event, remote):
        self.index = index
        self.emit_event = emit_event

    def do(self, job, attempts_directory):
        evidence_directory = attempts_directory / job.attempt
        started_at = datetime.now(UTC)
        start_time = time.monotonic()
        for phase in Phase.STARTING, Phase.WORKING:
            self.emit_event(LaneChanged(self.index, phase, job.task.id))
        for call_number in range(1, MODEL_CALL_COUNT + 1):
            call_end_time = start_time + job.task.timeout * call_number / MODEL_CALL_COUNT
            time.sleep(max(0, call_end_time - time.monotonic()))
            self.emit_event(Spent(0.01))
        for phase in Phase.CHECKING, Phase.IDLE:
            self.emit_event(LaneChanged(self.index, phase, job.task.id))
        evidence_directory.mkdir(parents=True)
        for kind, line_count in LINE_COUNTS.items():
            (evidence_directory / kind).write_text("INFO worker called a tool, which gave id 5f0c21aa\n" * line_count)
        fields = {"attempt": job.attempt, "id": job.task.id, "lane": self.index, "started_at": started_at}
        return Attempt(**fields, outcome=Outcome.PASSED, seconds=job.task.timeout, cost_usd=0.01 * MODEL_CALL_COUNT)

    def close(self):
        pass


class SleepingRunner:
    make_lane = SleepingLane

    def __init__(self, options, authoritative):
        pass

    def start_ahead(self, lanes, jobs):
        return nullcontext()

    def describe(self):
        return {}


def get_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_utime + usage.ru_stime


def measure_controller(address, root, lane_count, task_seconds, rounds):
    (root / "work").mkdir()
    for name in "work/main.py", "check.sh":
        (root / name).write_text("true\n")
    task_fields = {"workspace": root / "work", "check": "sh check.sh", "check_files": (root / "check.sh",)}
    task_count = lane_count * rounds
    tasks = [Task(str(index), "Work. " * 170, timeout=task_seconds, **task_fields) for index in range(task_count)]
    options = RunOptions(repo=reference_clone(root / "clone"), out=root / "run", lanes=lane_count, cluster=address)
    batch = choose_tasks(tasks, options)
    run_path = options.execution.folder
    end_times = []

    def handle_event(event: Event):
        if isinstance(event, AttemptEnded):
            end_times.append(time.time())

    with ClusterRunner(options, handle_event, SleepingRunner) as runner, hold(run_path) as run_directory:
        schedule = begin(run_directory, runner.describe(), batch, options, lane_count)
        controller = Controller(run_directory, schedule, options.execution, None, handle_event)
        start_time = time.time()
        start_cpu = get_cpu_seconds()
        with runner.lanes(run_directory.path, controller.post, jobs=task_count) as cluster_lanes:
            controller.drive(cluster_lanes)
        cpu_seconds = get_cpu_seconds() - start_cpu
    scored_attempts = [attempt for attempt in read_attempts(run_path) if attempt.outcome.scored]
    assert sorted(attempt.id for attempt in scored_attempts) == sorted(task.id for task in tasks)
    wall_seconds = end_times[-1] - start_time
    print(
        f"{lane_count:,} lanes, {task_count:,} tasks of {task_seconds:g} s in {wall_seconds:.1f} s "
        f"({task_count / wall_seconds:.0f} a second)"
    )
    busy_seconds = sum(attempt.seconds for attempt in scored_attempts)
    print(f"busy: {busy_seconds / lane_count / wall_seconds:.1%}")
    print_lane_delays(scored_attempts, start_time, task_seconds)
    cpu_ms_per_attempt = 1000 * cpu_seconds / task_count
    print(f"controller: {cpu_ms_per_attempt:.1f} ms of CPU an attempt, {cpu_seconds / wall_seconds:.0%} of a core")


def print_lane_delays(attempts, start_time, task_seconds):
    start_times_by_lane = defaultdict(list)
    for attempt in attempts:
        start_times_by_lane[attempt.lane].append(attempt.started_at.timestamp())
    startup_delays = []
    idle_gaps = []
    for start_times in start_times_by_lane.values():
        startup_delays.append(start_times[0] - start_time)
        idle_gaps += [later - earlier - task_seconds for earlier, later in pairwise(start_times)]
    idle_gaps = idle_gaps or [0]
    print(f"lanes started {min(startup_delays):.1f} to {max(startup_delays):.1f} s after the first job")
    print(f"between a lane's tasks: median {statistics.median(idle_gaps):.2f} s, max {max(idle_gaps):.2f} s")


@click.command(help=__doc__)
@click.option("--lanes", "lane_count", default=1000)
@click.option("--workers", "worker_count", default=8)
@click.option("--seconds", "task_seconds", default=60.0)
@click.option("--rounds", default=3)
@click.option("--address", hidden=True)
def main(lane_count, worker_count, task_seconds, rounds, address):
    if address:
        with tempfile.TemporaryDirectory() as root:
            measure_controller(address, Path(root), lane_count, task_seconds, rounds)
        return
    with tempfile.TemporaryDirectory() as home:
        os.environ["ORCHESTRATOR_HOME"] = home
        thread_count = math.ceil(lane_count / worker_count)
        with LocalCluster(
            n_workers=worker_count, threads_per_worker=thread_count, memory_limit=0, dashboard_address="127.0.0.1:0"
        ) as cluster:
            start_cpu = get_cpu_seconds()
            subprocess.run([sys.executable, *sys.argv, "--address", cluster.scheduler_address], check=True)
            cpu_seconds = get_cpu_seconds() - start_cpu
            print(f"scheduler: {1000 * cpu_seconds / (lane_count * rounds):.1f} ms of CPU an attempt")


if __name__ == "__main__":
    main()
