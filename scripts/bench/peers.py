"""Compares orchestrator with its peers and with a baseline of direct engine API calls, with interleaved samples.

    pip install -e '.[bench]'
    python scripts/bench/peers.py CHECKOUT --python VENV/bin/python --out figures.json

CHECKOUT is any Ouroboros clone. --python is an interpreter with its dependencies, and adds a host process as a peer.
It needs Linux and `docker compose`. `plot.py` draws the result. `busy.py` measures with every core busy.
"""

import re
import shutil
import subprocess
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import click
import contenders
from samples import ORCHESTRATOR, Samples

from orchestrator.demo import ScriptedModel, commit_all, script, write
from orchestrator.image.build import build_image
from orchestrator.ouroboros.boot.inputs import LAYOUT
from orchestrator.ouroboros.options import Options
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.pool import Pool

MEASURES = ("start", "pool", "tasks", "edits", "build")
POOL_SIZE = 2


class Benchmark:
    def __init__(self, stack, checkout, python, rounds, name_prefixes, samples):
        self.checkout = checkout
        self.rounds = rounds
        self.name_prefixes = name_prefixes or ""
        self.samples = samples
        self.temp_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.model = stack.enter_context(ScriptedModel())
        self.base_image = build_image().id
        self.bridge_settings = stack.enter_context(contenders.forward_model_to_bridge(self.model, self.base_image))
        self.options = Options(set=self.bridge_settings, quiet=True)
        tuned_image = self.make_server().prepare()["image_id"]
        self.tuned_config = contenders.PeerConfig.make_tuned(tuned_image)
        plain_image = contenders.build_plain_image(checkout, self.base_image, "bench-plain")
        stack.callback(contenders.engine.images.remove, plain_image)
        default_arguments = (contenders.PeerConfig.make_default(plain_image), self.bridge_settings)
        tuned_arguments = (self.tuned_config, self.bridge_settings)
        self.server_factories = {
            ORCHESTRATOR: partial(contenders.start_with_orchestrator, self.make_server),
            "bare engine calls": partial(contenders.start_with_engine_api, *tuned_arguments),
            "testcontainers, usual": partial(contenders.start_with_testcontainers, *default_arguments),
            "testcontainers, tuned": partial(contenders.start_with_testcontainers, *tuned_arguments),
            "compose, usual": partial(contenders.start_with_compose, *default_arguments),
            "compose, tuned": partial(contenders.start_with_compose, *tuned_arguments),
        }
        if python:
            start_on_host = partial(contenders.start_host_process, checkout, python, self.model.settings())
            self.server_factories["host process, usual"] = partial(start_on_host, fast=False)
            self.server_factories["host process, tuned"] = partial(start_on_host, fast=True)

    def make_server(self, data_root=None, source=None):
        return IsolatedServer(source or self.checkout, data_root, options=self.options)

    def filter_by_name(self, factories):
        return {name: factory for name, factory in factories.items() if name.startswith(self.name_prefixes)}

    def measure_start(self):
        with self.make_server() as server:
            task_id = server.submit("Say done.")
            server.wait_task(task_id)
            snapshot = server.snapshot()

        def start_from_snapshot():
            return contenders.start_with_orchestrator(lambda: self.make_server(source=snapshot))

        def start_with_data_root():
            return contenders.start_with_orchestrator(lambda: self.make_server(self.temp_directory / uuid.uuid4().hex))

        def start_with_graceful_stop():
            return contenders.start_with_engine_api(self.tuned_config, self.bridge_settings, graceful=True)

        factories = self.server_factories | {
            "orchestrator, from a snapshot": start_from_snapshot,
            "orchestrator, data root kept": start_with_data_root,
            "bare engine calls, SIGTERM first": start_with_graceful_stop,
        }
        for name, start_server in self.samples.iter_interleaved(self.filter_by_name(factories), 2 * self.rounds - 1):
            start_time = time.perf_counter()
            with start_server() as server:
                self.samples.record_value("cold start, s", name, time.perf_counter() - start_time)
                time.sleep(1)
                memory_mib = sum(read_pss_mib(pid) for pid in server.list_pids())
                self.samples.record_value("memory, MiB", name, memory_mib)
                teardown_start_time = time.perf_counter()
            self.samples.record_value("teardown, s", name, time.perf_counter() - teardown_start_time)
        snapshot.remove()

    def measure_pool(self):
        with Pool(self.make_server, size=POOL_SIZE) as pool:
            for _ in range(2 * self.rounds - 1):
                time.sleep(5)
                start_time = time.perf_counter()
                with pool.lease() as server:
                    assert server.request("GET", "/api/health").status == 200
                    elapsed = time.perf_counter() - start_time
                    self.samples.record_value("lease from a warm pool, s", ORCHESTRATOR, elapsed)
            lease_count = 12
            start_time = time.perf_counter()
            for _ in range(lease_count):
                with pool.lease():
                    pass
            elapsed = time.perf_counter() - start_time
            self.samples.record_value("leases a minute from a dry pool", ORCHESTRATOR, lease_count * 60 / elapsed)

    @contextmanager
    def open_server_factory(self, name, server_count):
        """Yield the factory of `name`. orchestrator uses a pool, as `run` does, which opens and closes while timed."""
        if name != ORCHESTRATOR:
            yield self.server_factories[name]
            return
        with Pool(self.make_server, size=POOL_SIZE, total=server_count) as pool:
            yield partial(contenders.start_with_orchestrator, pool.lease)

    def measure_throughput(self, metric, *, model_delay, task_count, workspace=None):
        self.model.delay = model_delay
        description = script(write("note.txt", "done")) if workspace else "Say done."

        for name, _ in self.samples.iter_interleaved(self.filter_by_name(self.server_factories), self.rounds):
            # A peer shares no state between tasks, so one task is representative of a sequence.
            server_count = task_count if name == ORCHESTRATOR else 1
            start_time = time.perf_counter()
            try:
                with self.open_server_factory(name, server_count) as start_server:
                    for _ in range(server_count):
                        with start_server() as server:
                            assert server.run_task(description, workspace) == "completed"
            except contenders.ServerStalledError:
                # A peer's stall is excluded from its result.
                self.samples.record_value("samples dropped for a stall", name, 1)
                continue
            elapsed = time.perf_counter() - start_time
            self.samples.record_value(metric, name, 60 * server_count / elapsed)

    def measure_build(self):
        builders = {
            ORCHESTRATOR: lambda clone: build_image(clone, self.options, layout=LAYOUT),
            "plain Dockerfile": self.build_plain_image,
        }
        for name, build_clone in self.samples.iter_interleaved(builders, self.rounds):
            clone = self.temp_directory / "clone"
            subprocess.run(["git", "clone", "-q", self.checkout, clone], check=True)
            candidates = [clone / file_name for file_name in LAYOUT.requirements]
            requirements = next(path for path in candidates if path.exists())
            existing_image_ids = {image.id for image in contenders.engine.images.list()}
            edited_paths = {"first build, s": requirements, "rebuild after an edit, s": clone / "server.py"}
            for metric, path in edited_paths.items():
                with path.open("a") as file:
                    file.write(f"# {uuid.uuid4()}\n")
                start_time = time.perf_counter()
                build_clone(clone)
                self.samples.record_value(metric, name, time.perf_counter() - start_time)
            for image in contenders.engine.images.list():
                if image.id not in existing_image_ids and image.tags:
                    contenders.engine.images.remove(image.tags[0])
            shutil.rmtree(clone)

    def build_plain_image(self, clone):
        contenders.build_plain_image(clone, self.base_image, f"bench-{uuid.uuid4().hex}")


def read_pss_mib(pid):
    """Return the proportional set size of `pid` in MiB, or 0 if it cannot be read."""
    try:
        smaps = Path(f"/proc/{pid}/smaps_rollup").read_text()
    except OSError:
        return 0
    pss_kib = int(re.search(r"Pss: +(\d+)", smaps)[1])
    return pss_kib / 1024


@click.command(help=__doc__)
@click.argument("checkout", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--python", help="An interpreter that has the checkout's dependencies.")
@click.option("--rounds", default=3, show_default=True, help="Samples N of each slow measurement. Starts get 2N - 1.")
@click.option("--tasks", default=10, show_default=True, help="Tasks in each sample of orchestrator's throughput.")
@click.option("--measure", "measures", type=click.Choice(MEASURES), multiple=True, default=MEASURES)
@click.option("--only", multiple=True, help="Run only the contenders whose name has this prefix.")
@click.option("--out", type=click.Path(path_type=Path), help="Write all samples to this JSON file.")
def main(checkout, python, rounds, tasks, measures, only, out):
    samples = Samples(out)
    with ExitStack() as stack:
        benchmark = Benchmark(stack, checkout, python, rounds, only, samples)
        workspace = benchmark.temp_directory / "workspace"
        workspace.mkdir()
        (workspace / "README.md").write_text("A workspace.\n")
        commit_all(workspace, "Start")
        measure_throughput = partial(benchmark.measure_throughput, task_count=tasks)
        for measure in measures:
            match measure:
                case "start":
                    benchmark.measure_start()
                case "pool":
                    benchmark.measure_pool()
                case "tasks":
                    for delay in (0, 2):
                        measure_throughput(f"tasks a minute, {delay} s model", model_delay=delay)
                case "edits":
                    measure_throughput("workspace edits a minute, 2 s model", model_delay=2, workspace=workspace)
                case "build":
                    benchmark.measure_build()
    samples.print_summary()


if __name__ == "__main__":
    main()
