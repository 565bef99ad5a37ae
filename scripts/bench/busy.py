"""Measures the cost of an attempt at full CPU load, and the memory of idle sandboxes, with interleaved samples.

\b
    pip install -e '.[bench]'
    python scripts/bench/busy.py CHECKOUT --other VENV/bin/orchestrator --out figures.json

CHECKOUT is any Ouroboros clone. The counters are system-wide, so it needs an otherwise idle Linux host.

`busy` times the whole command `orchestrator run`, its imports and report included. Each task gets a fresh server and a
copy of a workspace, fixes one file, and is checked in a new container. testcontainers does the same from this process.

`idle` drops the host's page cache, which needs root, and then starts sandboxes from one Python process.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import click
import contenders
import machine
from samples import ORCHESTRATOR, Samples

from orchestrator.demo import ScriptedModel, commit_all, script, write
from orchestrator.image.build import build_image
from orchestrator.ouroboros.server import IsolatedServer

MEASURES = ("busy", "idle")
OTHER_INSTALLATION = "other installation"
TUNED_PEER = "testcontainers, tuned"
DEFAULT_PEER = "testcontainers, usual"
TASK_DESCRIPTION = script(write("total.py", "def total(items):\n    return sum(items)\n"), title="Mend total().")
BROKEN_SOURCE = "def total(items):\n    return items[0] + sum(items[1:])\n"
TEST_SOURCE = "from total import total\n\nassert total([]) == 0\nassert total([1, 2]) == 3\n"
CHECK_COMMAND = "python test_total.py"
# Time for a server to finish its startup work, and for the kernel to free the memory of removed containers.
SETTLE_SECONDS = 3
# Each installation's own interpreter runs this, so it uses only names that exist in every release.
IDLE_SANDBOXES_PROGRAM = """\
import sys
from concurrent.futures import ThreadPoolExecutor
from orchestrator import IsolatedServer

checkout, settings, count, concurrency = sys.argv[1:]
servers = [IsolatedServer(checkout, None, settings) for _ in range(int(count))]
with ThreadPoolExecutor(int(concurrency)) as executor:
    try:
        list(executor.map(IsolatedServer.start, servers))
        print("ready", flush=True)
        sys.stdin.read()
        assert all(server.request("GET", "/api/health").status == 200 for server in servers)
    finally:
        list(executor.map(IsolatedServer.stop, servers))
"""


class Workload:
    """One small task, with one method per contender that runs and checks it `task_count` times."""

    def __init__(self, temp_directory, checkout, settings, lane_count):
        self.temp_directory = temp_directory
        self.checkout = checkout
        self.settings = settings
        self.lane_count = lane_count
        self.workspace = temp_directory / "workspace"
        self.test_file = temp_directory / "test_total.py"
        self.settings_file = temp_directory / "settings.json"
        self.workspace.mkdir()
        (self.workspace / "total.py").write_text(BROKEN_SOURCE)
        commit_all(self.workspace, "Start")
        self.test_file.write_text(TEST_SOURCE)
        self.settings_file.write_text(json.dumps(settings))

    def make_installation(self, name, command):
        return contenders.Installation(command, self.temp_directory / name.replace(" ", "-"))

    def run_with_cli(self, installation, task_count):
        task_fields = {
            "description": TASK_DESCRIPTION,
            "workspace": str(self.workspace),
            "check": CHECK_COMMAND,
            "check_files": [str(self.test_file)],
        }
        tasks_file = self.temp_directory / "tasks.jsonl"
        lines = [json.dumps({"id": str(index), **task_fields}) for index in range(task_count)]
        tasks_file.write_text("\n".join(lines))
        flags = ["--repo", self.checkout, "--settings", self.settings_file, "--lanes", self.lane_count]
        return installation.run_batch(tasks_file, *flags)

    def run_with_testcontainers(self, config, task_count):
        run_directory = self.temp_directory / uuid.uuid4().hex

        def run_attempt(index):
            final_workspace = run_directory / str(index)
            with contenders.start_with_testcontainers(config, self.settings) as server:
                server.run_task(TASK_DESCRIPTION, self.workspace)
                shutil.move(server.shared_directory / "workspace", final_workspace)
            shutil.copy(self.test_file, final_workspace)
            exit_code, log = contenders.check_with_testcontainers(config, final_workspace, CHECK_COMMAND)
            record = {"id": str(index), "outcome": "failed" if exit_code else "passed", "reason": log}
            with (run_directory / "results.jsonl").open("a") as results_file:
                print(json.dumps(record), file=results_file)
            return record

        run_directory.mkdir()
        with ThreadPoolExecutor(self.lane_count) as executor:
            return list(executor.map(run_attempt, range(task_count)))


def take_sample(samples, name, run_tasks, model, task_count):
    """Call `run_tasks`, require that every task passed, and return the machine's usage and the records."""
    for _ in range(3):
        os.sync()
        model.calls.clear()
        try:
            with machine.measure_usage() as usage:
                records = run_tasks(task_count)
        except contenders.ServerStalledError:
            # A peer's stall is excluded from its result. A retry inside `orchestrator run` is included.
            samples.record_value("samples dropped for a stall", name, 1)
        else:
            contenders.require_all_passed(name, records, task_count)
            return usage, records
    raise click.ClickException(f"the server of {name} stalled 3 consecutive times; check the machine for other load")


def measure_busy(samples, runners, model, rounds, task_count, lane_count):
    for name, run_tasks in samples.iter_interleaved(runners, rounds):
        usage, records = take_sample(samples, name, run_tasks, model, task_count)
        metrics = {
            "checked tasks a minute, every core busy": 60 * task_count / usage.seconds,
            "CPU-seconds an attempt": usage.cpu_seconds / task_count,
            "memory an attempt, GiB-seconds": statistics.mean(usage.added_mib) / 1024 * usage.seconds / task_count,
            "memory a lane at the peak, MiB": max(usage.added_mib) / min(lane_count, task_count),
            "share of the cores in use, %": 100 * usage.cpu_utilization,
            "model calls a task": sum(call.kind != "get" for call in model.calls) / task_count,
            "attempts a task": len(records) / task_count,
        }
        for metric, value in metrics.items():
            samples.record_value(metric, name, value)
        click.echo(f"{name}: {task_count} tasks in {usage.seconds:.1f} s", err=True)


def measure_idle(samples, installations, workload, rounds, sandbox_count):
    arguments = [workload.checkout, workload.settings_file, str(sandbox_count), str(workload.lane_count)]
    for name, installation in samples.iter_interleaved(installations, rounds):
        time.sleep(SETTLE_SECONDS)
        machine.drop_page_cache()
        baseline_mib = machine.read_memory_usage()
        # Without -P, a package named orchestrator in the working directory would shadow the installed one.
        command = [installation.command.with_name("python"), "-P", "-c", IDLE_SANDBOXES_PROGRAM, *arguments]
        with subprocess.Popen(command, env=installation.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            time.sleep(SETTLE_SECONDS)
            used_mib = machine.read_memory_usage()
        if process.returncode:
            raise click.ClickException(f"{name} did not keep {sandbox_count} sandboxes running")
        added_mib = {category: mib - baseline_mib[category] for category, mib in used_mib.items()}
        total_mib = sum(added_mib.values())
        samples.record_value(f"memory of {sandbox_count} idle sandboxes, MiB", name, total_mib)
        for category, mib in added_mib.items():
            samples.record_value(f"of which {category}, MiB", name, mib)
        click.echo(f"{name}: {sandbox_count} sandboxes use {total_mib:.0f} MiB", err=True)


@click.command(help=__doc__)
@click.argument("checkout", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--other", type=click.Path(exists=True, path_type=Path), help="The command of another installation.")
@click.option("--rounds", default=5, show_default=True, help="Samples of each contender.")
@click.option("--tasks", default=9 * os.cpu_count(), show_default=True, help="Tasks in each sample.")
@click.option("--lanes", default=3 * os.cpu_count(), show_default=True, help="Concurrent tasks, for every contender.")
@click.option("--sandboxes", default=16, show_default=True, help="Idle sandboxes in each sample.")
@click.option("--tuned-image", help="The tuned peer's image, with dependencies installed. Default: orchestrator's.")
@click.option("--measure", "measures", type=click.Choice(MEASURES), multiple=True, default=MEASURES)
@click.option("--only", multiple=True, help="Run only the contenders whose name has this prefix.")
@click.option("--out", type=click.Path(path_type=Path), help="Write all samples to this JSON file.")
def main(checkout, other, rounds, tasks, lanes, sandboxes, tuned_image, measures, only, out):
    if "idle" in measures and not os.access(machine.DROP_CACHES, os.W_OK):
        raise click.UsageError("--measure idle needs root to drop the page cache; try --measure busy")
    samples = Samples(out)
    name_prefixes = only or ""
    with ExitStack() as stack:
        stack.callback(samples.print_summary)
        temp_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = stack.enter_context(ScriptedModel())
        base_image = build_image().id
        settings = stack.enter_context(contenders.forward_model_to_bridge(model, base_image))
        workload = Workload(temp_directory, checkout, settings, lanes)
        commands = {ORCHESTRATOR: Path(sys.executable).with_name("orchestrator")}
        if other:
            commands[OTHER_INSTALLATION] = other.resolve()
        installations = {
            name: workload.make_installation(name, command)
            for name, command in commands.items()
            if name.startswith(name_prefixes)
        }
        runners = {name: partial(workload.run_with_cli, installation) for name, installation in installations.items()}
        if "busy" in measures and TUNED_PEER.startswith(name_prefixes):
            image = tuned_image or IsolatedServer(checkout, None, workload.settings_file).prepare()["image_id"]
            runners[TUNED_PEER] = partial(workload.run_with_testcontainers, contenders.PeerConfig.make_tuned(image))
        if "busy" in measures and DEFAULT_PEER.startswith(name_prefixes):
            image = contenders.build_plain_image(checkout, base_image, f"bench-{uuid.uuid4().hex}")
            stack.callback(contenders.engine.images.remove, image)
            runners[DEFAULT_PEER] = partial(workload.run_with_testcontainers, contenders.PeerConfig.make_default(image))
        # An untimed warm-up builds missing images and loads each contender's files into the page cache.
        for name, run_tasks in runners.items():
            take_sample(samples, name, run_tasks, model, 1)
        if "busy" in measures:
            measure_busy(samples, runners, model, rounds, tasks, lanes)
        if "idle" in measures:
            measure_idle(samples, installations, workload, rounds, sandboxes)


if __name__ == "__main__":
    main()
