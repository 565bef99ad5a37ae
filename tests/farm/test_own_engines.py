"""Workers that share nothing with the controller or each other: no engine, no folder, no network, no name.

FARM_TASKS=60 runs the full size, with three workers at the start in place of two.
"""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import docker
import pytest
from distributed import Client

from orchestrator.batch.events import Notice
from orchestrator.batch.records import Evidence, read_manifest
from orchestrator.demo import say, script, shell
from orchestrator.image.base import base_image
from orchestrator.image.build import helper_images
from orchestrator.image.layer import KIND_LABEL
from orchestrator.ouroboros.server import IsolatedServer
from tests.farm import tap
from tests.support.files import evidence_path
from tests.support.private_engine import PrivateEngine

TASKS = int(os.environ.get("FARM_TASKS", 8))
WORKERS = 3 if TASKS >= 60 else 2


class Machine:
    def __init__(self, name, cluster, images, hidden):
        self.name, self.cluster = name, cluster
        self.engine = cluster.stack.enter_context(PrivateEngine(images))
        self.near, self.far = self.engine.link()
        self.run("mount", "-t", "tmpfs", "tmpfs", hidden)

    def run(self, *command):
        subprocess.run([*self.engine.enter, *command], check=True)

    def join(self, scheduler_host, model):
        cluster, engine = self.cluster, self.engine
        self.run("ip", "route", "add", f"{scheduler_host}/32", "via", self.near)
        cluster.stack.enter_context(tap.Tap((self.near, model.port), ("127.0.0.1", model.port)))
        cluster.spawn(*engine.enter, sys.executable, tap.__file__, "127.0.0.1", self.near, model.port)
        named = "unshare", "--uts", "sh", "-c", f'echo $$ >{engine.folder}/pid; hostname $0; exec "$@"', self.name
        own = {"ORCHESTRATOR_CONFIG": os.devnull, "OPENAI_COMPATIBLE_API_KEY": model.key}
        home = engine.folder / "home"
        cluster.add_worker(enter=[*engine.enter, *named], host=self.far, home=home, env=engine.env, **own)

    def kill_worker(self):
        self.run("sh", "-c", f"kill -{signal.SIGKILL:d} $(cat {self.engine.folder}/pid)")

    def leftovers(self):
        home = self.engine.folder / "home"
        with docker.APIClient(self.engine.url, "1.41") as api:
            volumes = [each for each in api.volumes()["Volumes"] or [] if KIND_LABEL not in (each["Labels"] or {})]
            found = [*api.containers(all=True), *volumes]
        return [*found, *home.glob("sandboxes/*/*"), *home.glob("cluster/runs/*")]


def images_beside(image, options):
    return [image, *helper_images(options).values(), base_image(options.state)]


def task(number):
    """One in four fails its check, and one in four has none."""
    work = script(shell(f"echo $(($(cat seed) + {number})) >sum"), say(f"answer {number}", after=1))
    check = f"sh expect.sh {40 + number + (number % 4 == 1)}"
    checked = {"check": check, "check_files": ["expect.sh"]} if number % 4 != 3 else {}
    return {"id": f"t{number}", "description": work, "workspace": "work", **checked}


@pytest.mark.timeout(900)
@pytest.mark.root
def test_each_task_is_scored_once_while_one_worker_is_killed_and_another_joins(
    bench, cluster, model, options, tmp_path_factory
):
    bench.write({"work/seed": "40", "expect.sh": 'test "$(cat sum)" = "$1"'})
    bench.tasks(*map(task, range(TASKS)))
    bench.run(lanes=4)
    local, here = dict(bench.outcomes), read_manifest(bench.out)
    bench.out = Path(f"{bench.out}-farm")
    images = images_beside(here.image_id, options)
    *first, late = machines = [
        Machine(f"host{number}", cluster, images, tmp_path_factory.getbasetemp()) for number in range(WORKERS + 1)
    ]
    cluster.start(first[0].near)
    for machine in first:
        machine.join(first[0].near, model)

    def busy_on_the_first():
        """Each lane has one worker's one thread, so a lane's last record tells where it is."""
        lanes = {each.lane for each in bench.attempts if each.host == "host0"}
        phases = {event.lane: event.phase for event in bench.events if hasattr(event, "phase")}
        return any(phases[lane] == "working" for lane in lanes)

    with ThreadPoolExecutor() as threads:
        bench.events.clear()
        run = threads.submit(bench.run, cluster=cluster.address, lanes=None)
        bench.until(lambda: run.done() or (len(bench.attempts) >= TASKS // 4 and busy_on_the_first()))
        model.delay = 5  # or the tasks might be over before the new worker is up
        first[0].kill_worker()
        late.join(first[0].near, model)
        bench.until(lambda: run.done() or any(each.host == late.name for each in bench.attempts))
        model.delay = 0
        run.result()

    scored = [each for each in bench.attempts if each.outcome.scored]
    assert sorted((each.id, each.outcome) for each in scored) == sorted(local.items())
    assert set(local.values()) == {"passed", "failed", "completed"}
    assert [(a.host, a.reason) for a in bench.attempts if not a.outcome.scored] == [("host0", "its worker was lost")]
    assert {each.host for each in scored} == {machine.name for machine in machines}
    assert {(each.tree, each.dependencies_sha256) for each in scored} == {(here.tree, here.dependencies_sha256)}
    assert all(evidence_path(bench.out, a, Evidence.ANSWER).read_text() == f"answer {a.id[1:]}" for a in scored)
    bench.until(lambda: not first[0].leftovers())
    assert [found for machine in machines for found in machine.leftovers()] == []


@pytest.mark.root
def test_a_worker_that_loses_its_engine_leaves_the_run_to_the_others(bench, cluster, model, options, tmp_path_factory):
    bench.write({"work/seed": "40", "expect.sh": "true"})
    bench.tasks(task(0), task(1))
    image = IsolatedServer(bench.clone, settings_path=bench.settings).prepare()["image_id"]
    machine = Machine("doomed", cluster, images_beside(image, options), tmp_path_factory.getbasetemp())
    cluster.start(machine.near)
    machine.join(machine.near, model)
    model.delay = 600

    with ThreadPoolExecutor() as threads:
        run = threads.submit(bench.run, cluster=cluster.address, retries=0, max_errors=1)
        bench.until(lambda: run.done() or any(call.kind == "task" for call in model.calls))
        cluster.add_worker(host=machine.near)
        with Client(cluster.address) as client:
            client.wait_for_workers(2, timeout=120)
        machine.engine.kill()
        model.delay = 0
        run.result()

    assert sorted(each.id for each in bench.attempts if each.outcome == "passed") == ["t0", "t1"]
    assert any("cannot take part" in event.text for event in bench.events if isinstance(event, Notice))
