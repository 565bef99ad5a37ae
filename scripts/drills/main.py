"""Starts a private engine, runs the lanes in its namespaces, and prints a summary."""

import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from multiprocessing.queues import Queue
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click

from orchestrator.demo import ScriptedModel, reference_clone
from orchestrator.engine.connection import connect
from orchestrator.image.build import helper_images
from orchestrator.image.layer import KIND_LABEL
from orchestrator.ouroboros.options import Options
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.waiting import poll
from scripts.drills import processes
from scripts.drills.faults import SharedEngine
from scripts.drills.lane import FORK_CONTEXT, Lane, StepResult
from scripts.drills.plan import Step, make_plan
from scripts.drills.work import LanePaths
from tests.support.cycles import let_tasks_steer_cycles
from tests.support.lossy_proxy import LossyProxy
from tests.support.private_engine import PrivateEngine
from tests.support.small_disk import small_disk

REPLY_LOSS_RATE = 0.12
_STEP_RESULT_TIMEOUT = 900
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_SANDBOX_COMMANDS = ("launcher.py", "server.py", "socat", "-m gateway", "bridge.py")


def _run_lanes(plan: list[Step], lane_count: int, clone: Path, engine: SharedEngine, seed: int) -> Iterator[StepResult]:
    """Run `plan` in `lane_count` processes, and yield the result of each step as it arrives."""
    temp_directory = engine.lossy_socket.parent
    settings_path = temp_directory / "settings.json"
    results: Queue[StepResult | None] = FORK_CONTEXT.Queue()
    next_step_index = FORK_CONTEXT.Value("i", 0)
    start_barrier = FORK_CONTEXT.Barrier(lane_count + 1)

    def run_final_step(lane: Lane) -> bool | None:
        result = lane.run_step(Step(-1, "none"))
        results.put(result)
        return True if result.confirmed["result"] else None

    def run_lane(index: int) -> None:
        lane_directory = temp_directory / f"lane-{index}"
        with small_disk(lane_directory / "disk", 96) as disk:
            paths = LanePaths(clone, settings_path, disk, disk / f"home-{index}")
            lane = Lane(paths, engine, lane_directory)
            start_barrier.wait(60)
            while True:
                with next_step_index.get_lock():
                    step_index = next_step_index.value
                    next_step_index.value += 1
                if step_index >= len(plan):
                    break
                results.put(lane.run_step(plan[step_index]))
            # An extra lifecycle verifies the data of the last one. Retry it, because another lane may kill the engine.
            poll(lambda: run_final_step(lane), 30)
        results.put(None)

    # Fork before this process has a thread or a socket that the workers could inherit.
    workers = [FORK_CONTEXT.Process(target=run_lane, args=[index]) for index in range(lane_count)]
    for worker in workers:
        worker.start()
    rng = random.Random(seed)

    def choose_reply_fault(_request: object) -> str | None:
        return "lost" if rng.random() < REPLY_LOSS_RATE else None

    proxy = LossyProxy(engine.lossy_socket, engine.socket, choose_reply_fault)
    with ScriptedModel() as model, proxy:
        settings_path.write_text(json.dumps(model.settings()))
        let_tasks_steer_cycles(SimpleNamespace(settings=temp_directory / "evolve.json"), model)
        start_barrier.wait(60)
        # Each worker sends None when it has finished.
        for _ in workers:
            yield from iter(lambda: results.get(timeout=_STEP_RESULT_TIMEOUT), None)
    for worker in workers:
        worker.join()


def _list_leaked_resources(engine_orphans: set[processes.Process]) -> list[str]:
    """Return the containers, volumes and processes that remain on the engine, except `engine_orphans`."""
    api = connect().api
    leaked = [container["Names"][0] for container in api.containers(all=True)]
    for volume in api.volumes()["Volumes"] or []:
        if KIND_LABEL not in (volume["Labels"] or {}):
            leaked.append(volume["Name"])
    for process in set(processes.iter_processes()) - engine_orphans:
        if process.is_engine_helper or any(command in process.command for command in _SANDBOX_COMMANDS):
            leaked.append(process.command)
    return leaked


def _run_drill(
    lifecycles: int, seed: int, lane_count: int, orphan_limit: float, engine_directory: Path, clone: Path
) -> dict[str, Any]:
    """Run the drill inside the private engine's namespaces, and return its summary."""
    start_time = time.monotonic()
    plan = make_plan(seed, lifecycles)
    temp_directory = Path(tempfile.mkdtemp(dir="/run"))
    tempfile.tempdir = str(temp_directory)
    os.environ["TMPDIR"] = str(temp_directory)
    engine = SharedEngine(engine_directory, temp_directory / "lossy.sock", FORK_CONTEXT.Value("i", 0))
    injected_faults: Counter[str] = Counter()
    confirmed: Counter[str] = Counter()
    engine_orphans: set[processes.Process] = set()
    orphan_durations = []
    violations = []
    completed_lifecycles = 0
    for result in _run_lanes(plan, lane_count, clone, engine, seed):
        confirmed += result.confirmed
        engine_orphans |= result.engine_orphans
        if result.orphan_seconds is not None:
            orphan_durations.append(round(result.orphan_seconds, 2))
            if result.orphan_seconds > orphan_limit:
                result.violations.append(f"a sandbox outlived its controller by {orphan_durations[-1]} s")
        for violation in result.violations:
            violations.append(f"{result.step}: {violation}")
            click.echo(violations[-1], err=True)
        if result.step.number >= 0:
            injected_faults[result.step.fault] += int(result.fault_injected)
            completed_lifecycles += result.step.lifecycles
            if completed_lifecycles % 50 < result.step.lifecycles:
                elapsed = time.monotonic() - start_time
                click.echo(f"{completed_lifecycles} of {lifecycles} after {elapsed:.0f} s", err=True)
    if not poll(lambda: None if _list_leaked_resources(engine_orphans) else True, 10):
        violations.append(f"leaked on the engine: {_list_leaked_resources(engine_orphans)}")
    return {
        "seed": seed,
        "lifecycles": completed_lifecycles,
        "through_run": sum(step.lifecycles for step in plan if step.tasks),
        "lineages": sum(step.evolves for step in plan),
        "seconds": round(time.monotonic() - start_time),
        "faults_landed": dict(injected_faults),
        "confirmed": dict(confirmed),
        "orphan_seconds": _summarize_durations(orphan_durations),
        "forgotten_by_a_killed_engine": len(engine_orphans & set(processes.iter_processes())),
        "violations": violations,
    }


def _summarize_durations(durations: list[float]) -> dict[str, float] | None:
    if not durations:
        return None
    return {"count": len(durations), "median": statistics.median(durations), "max": max(durations)}


def _raise_cpu_weight(cgroup: str) -> None:
    """Raise the CPU weight of `cgroup`. By default, all of an engine's containers share the weight of one process."""
    for controller, file_name, weight in ("cpu", "cpu.shares", 16384), ("", "cpu.weight", 1600):
        if (_CGROUP_ROOT / controller / "cgroup.procs").exists():
            cgroup_directory = _CGROUP_ROOT / controller / cgroup
            with contextlib.suppress(OSError):
                cgroup_directory.mkdir(exist_ok=True)
                (cgroup_directory / file_name).write_text(str(weight))


def _run_on_private_engine(*, priority: bool) -> int:
    """Build the images on the host's engine, then rerun this command in a private engine's namespaces."""
    for name in list(os.environ):
        if name.startswith(("ORCHESTRATOR_", "OUROBOROS_")):
            del os.environ[name]
    with contextlib.ExitStack() as stack:
        temp_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="drill-")))
        os.environ["ORCHESTRATOR_CONFIG"] = os.devnull
        options = Options(home=temp_directory / "home")
        clone = reference_clone(temp_directory / "clone")
        settings_path = temp_directory / "settings.json"
        # The model is not started, so its URL has port 0. These settings are used only to build the image.
        settings_json = json.dumps(ScriptedModel().settings())
        settings_path.write_text(settings_json.replace(":0/", ":1/"))
        image = IsolatedServer(clone, None, settings_path, options=options).prepare()["image_id"]
        with contextlib.suppress(PermissionError):
            os.nice(-5 if priority else 0)
        engine = stack.enter_context(PrivateEngine([image, *helper_images(options).values()]))
        engine_directory = engine.folder
        if priority:
            _raise_cpu_weight(engine_directory.name)
        command = [sys.executable, "-m", "scripts.drills.main", *sys.argv[1:], "--inner", engine_directory, clone]
        return subprocess.run([*engine.enter, *command], env=engine.env).returncode


@click.command(context_settings={"show_default": True})
@click.option("--lifecycles", "-n", type=click.IntRange(1), default=1000, help="Number of sandbox lifecycles.")
@click.option("--seed", default=1, help="Random seed for each step's fault and injection time.")
@click.option("--lanes", type=click.IntRange(1), default=os.cpu_count(), help="Number of concurrent steps.")
@click.option("--orphan-limit", default=2.0, help="Seconds by which a sandbox may outlive its controller.")
@click.option("--priority/--no-priority", default=True, help="Raise CPU priority, so that other load adds no latency.")
@click.option("--inner", "inner_paths", type=click.Path(path_type=Path), nargs=2, hidden=True)
def main(
    lifecycles: int, seed: int, lanes: int, orphan_limit: float, priority: bool, inner_paths: tuple[Path, Path] | None
) -> None:
    """Run sandboxes while processes are killed, replies are dropped and the disk fills. Exits 1 on a violation."""
    if not inner_paths:
        sys.exit(_run_on_private_engine(priority=priority))
    engine_directory, clone = inner_paths
    summary = _run_drill(lifecycles, seed, lanes, orphan_limit, engine_directory, clone)
    click.echo(json.dumps(summary, indent=2))
    sys.exit(1 if summary["violations"] else 0)


if __name__ == "__main__":
    main()
