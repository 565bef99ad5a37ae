"""Compares Harbor with `orchestrator run` on one trial of a small task with a cached image, with interleaved samples.

\b
    pip install -e '.[bench]'
    python scripts/bench/trials.py VENV/bin/harbor CHECKOUT IMAGE --out figures.json

CHECKOUT is an Ouroboros clone, which has the adapter for Harbor. IMAGE is the task's base, with bash and apt.
It needs Linux and `docker compose`.

By default, Harbor gets the task's Dockerfile, with every layer cached. Tuned, it gets a prebuilt image with the Debian
packages that the adapter installs, and a wheel of each dependency, and uses no package index.

Each tool's recorded trial time spans from before its container starts until the container is removed. The whole command
also includes the tool's startup and report generation, which occur once per job.
"""

import io
import json
import os
import shutil
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack
from datetime import datetime
from functools import partial
from pathlib import Path

import click
import contenders
from samples import ORCHESTRATOR, Samples

from orchestrator.demo import ScriptedModel, script, write
from orchestrator.image.build import build_image

AGENTS = ("oracle", "server")
DEFAULT_HARBOR = "Harbor, usual"
TUNED_HARBOR = "Harbor, tuned"
ADAPTER = "devtools.benchmarks.terminal_bench.harbor_installed_agent:OuroborosTerminalBenchAgent"
# The adapter takes these only as arguments, such as max_workers for OUROBOROS_MAX_WORKERS.
AGENT_SETTINGS = {
    "max_workers": 4,
    "runtime_mode": "pro",
    "safety_mode": "light",
    "task_review_mode": "off",
    "review_enforcement": "blocking",
}
PACKAGES = "git curl procps python3-venv python3-pip"
INSTALL_COMMAND = f"apt-get update && apt-get install -y --no-install-recommends {PACKAGES}"
PIP_CACHE = "/opt/ouro-pip-cache"
TASK_FILES = {
    "instruction.md": script(write("hello.txt", "hello\n"), title="Write the word hello into hello.txt."),
    "task.toml": 'schema_version = "1.4"\n[agent]\ntimeout_sec = 900\n[verifier]\ntimeout_sec = 120\n[environment]\n',
    "solution/solve.sh": "#!/bin/bash\necho hello >/app/hello.txt\n",
    "tests/test.sh": "#!/bin/bash\n(grep -qx hello /app/hello.txt && echo 1 || echo 0) >/logs/verifier/reward.txt\n",
}


def write_task_directory(directory, base_image, prebuilt_image=None):
    files = TASK_FILES | {"environment/Dockerfile": f"FROM {base_image}\nWORKDIR /app\n"}
    if prebuilt_image:
        files["task.toml"] += f'docker_image = "{prebuilt_image}"\n'
    for name, text in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return directory


def build_wheels(cache_directory, checkout, image):
    """Build a wheel of each of the adapter's dependencies. pip caches nothing from an index without caching headers."""
    cache_directory.mkdir()
    shutil.copy(checkout / "requirements-runtime.lock", cache_directory / "lock")
    pip_wheel = f"python3 -m pip wheel -q -w {PIP_CACHE}/wheels"
    command = f"{pip_wheel} -r {PIP_CACHE}/lock && {pip_wheel} pip setuptools wheel imageio-ffmpeg"
    volumes = [f"{cache_directory}:{PIP_CACHE}"]
    contenders.engine.containers.run(image, ["sh", "-c", command], volumes=volumes, remove=True)


def make_adapter_arguments(temp_directory, settings_file, cache_directory=None):
    # The model is on the default bridge. Using it also saves Harbor from creating a network.
    service = {"network_mode": "bridge", "extra_hosts": contenders.BLOCKED_HOSTS}
    if cache_directory:
        service["environment"] = {"PIP_FIND_LINKS": f"{PIP_CACHE}/wheels", "PIP_NO_INDEX": "1"}
        service["volumes"] = [f"{cache_directory}:{PIP_CACHE}"]
    overlay = temp_directory / f"{uuid.uuid4().hex}.yaml"
    overlay.write_text(json.dumps({"services": {"main": service}}))
    model = json.loads(settings_file.read_text())["OUROBOROS_MODEL"]
    agent_kwargs = AGENT_SETTINGS | {
        "host_settings_path": settings_file,
        "ouroboros_model": model,
        "ouroboros_light_model": model,
    }
    arguments = ["-a", ADAPTER, "-m", "scripted", "--extra-docker-compose", overlay]
    arguments += ["--agent-setup-timeout-multiplier", 3]
    arguments += [f"--ak={name}={value}" for name, value in agent_kwargs.items()]
    return arguments


def run_harbor_trial(harbor, checkout, temp_directory, task, *arguments):
    jobs_directory = temp_directory / uuid.uuid4().hex
    env = contenders.get_clean_environment() | {
        "HARBOR_TELEMETRY": "0",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "PYTHONPATH": str(checkout),
        # The only key that the adapter can find is the scripted model's.
        "OUROBOROS_BENCH_ALLOW_CONTAINER_SECRETS": "1",
        # Leave the checkout unmodified.
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    contenders.run_command([harbor, "run", "-n", 1, "-q", "-y", "-o", jobs_directory, "-p", task, *arguments], env)
    [result_path] = jobs_directory.glob("*/*/result.json")
    record = json.loads(result_path.read_text())
    # Harbor exits with 0 after a failed trial too.
    if record["exception_info"] or (record["verifier_result"] or {}).get("rewards") != {"reward": 1}:
        raise click.ClickException(f"Harbor's trial failed: {record['exception_info'] or record['verifier_result']}")
    started_at = datetime.fromisoformat(record["started_at"])
    verified_at = datetime.fromisoformat(record["verifier"]["finished_at"])
    finished_at = datetime.fromisoformat(record["finished_at"])
    return {
        "recorded trial": (finished_at - started_at).total_seconds(),
        "of which the stop": (finished_at - verified_at).total_seconds(),
    }


def run_orchestrator_trial(installation, task, *arguments):
    records = installation.run_batch(task, *arguments)
    contenders.require_all_passed(ORCHESTRATOR, records, 1)
    return {"recorded trial": sum(record["seconds"] for record in records)}


def measure_trials(samples, agent, runners, model, sample_counts):
    for round_index in range(max(sample_counts.values(), default=0)):
        active_runners = {name: runners[name] for name, count in sample_counts.items() if round_index < count}
        for name, run_trial in samples.iter_interleaved(active_runners, 1):
            model.calls.clear()
            # Flush the previous contender's writes, so that they do not count toward this sample.
            os.sync()
            start_time = time.perf_counter()
            durations = run_trial()
            seconds = time.perf_counter() - start_time
            for label, value in {"whole command": seconds, **durations}.items():
                samples.record_value(f"{agent}: {label}, s", name, value)
            if agent == "server":
                call_count = sum(call.kind != "get" for call in model.calls)
                samples.record_value("server: model calls", name, call_count)
            click.echo(f"{agent}, {name}: {seconds:.1f} s", err=True)


@click.command(help=__doc__)
@click.argument("harbor", type=click.Path(exists=True, dir_okay=False, resolve_path=True))
@click.argument("checkout", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("image")
@click.option("--rounds", default=5, show_default=True, help="Samples of orchestrator, and of Harbor's oracle.")
@click.option("--adapter-rounds", default=2, show_default=True, help="Samples of Harbor's adapter; each takes minutes.")
@click.option("--agent", "agents", type=click.Choice(AGENTS), multiple=True, default=AGENTS)
@click.option("--only", multiple=True, help="Run only the contenders whose name has this prefix.")
@click.option("--out", type=click.Path(path_type=Path), help="Write all samples to this JSON file.")
def main(harbor, checkout, image, rounds, adapter_rounds, agents, only, out):
    samples = Samples(out)
    selected_names = [name for name in (ORCHESTRATOR, DEFAULT_HARBOR, TUNED_HARBOR) if name.startswith(only or "")]
    with ExitStack() as stack:
        stack.callback(samples.print_summary)
        # Harbor's containers leave files that belong to root.
        temp_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        model = stack.enter_context(ScriptedModel())
        prebuilt_image = f"bench-{uuid.uuid4().hex}"
        task = write_task_directory(temp_directory / "default", image)
        tuned_task = write_task_directory(temp_directory / "tuned", image, prebuilt_image)
        dockerfile = (task / "environment/Dockerfile").read_text() + f"RUN {INSTALL_COMMAND}\n"
        contenders.engine.images.build(fileobj=io.BytesIO(dockerfile.encode()), tag=prebuilt_image, rm=True)
        stack.callback(contenders.engine.images.remove, prebuilt_image)
        cli_path = Path(sys.executable).with_name("orchestrator")
        installation = contenders.Installation(cli_path, temp_directory / "orchestrator")
        run_harbor = partial(run_harbor_trial, harbor, checkout, temp_directory)
        run_orchestrator = partial(run_orchestrator_trial, installation, task)
        if "oracle" in agents:
            runners = {
                ORCHESTRATOR: partial(run_orchestrator, "--agent", "oracle"),
                DEFAULT_HARBOR: partial(run_harbor, task, "-a", "oracle"),
                TUNED_HARBOR: partial(run_harbor, tuned_task, "-a", "oracle"),
            }
            # An untimed warm-up builds missing images and loads each tool's files into the page cache.
            for name in selected_names:
                runners[name]()
            measure_trials(samples, "oracle", runners, model, dict.fromkeys(selected_names, rounds))
        if "server" in agents:
            settings = stack.enter_context(contenders.forward_model_to_bridge(model, build_image().id))
            agent_settings = {f"OUROBOROS_{name.upper()}": value for name, value in AGENT_SETTINGS.items()}
            settings_file = temp_directory / "settings.json"
            settings_file.write_text(json.dumps(settings | agent_settings))
            cache_directory = temp_directory / "pip-cache"
            default_arguments = make_adapter_arguments(temp_directory, settings_file)
            tuned_arguments = make_adapter_arguments(temp_directory, settings_file, cache_directory)
            runners = {
                ORCHESTRATOR: partial(run_orchestrator, "--repo", checkout, "--settings", settings_file),
                DEFAULT_HARBOR: partial(run_harbor, task, *default_arguments),
                TUNED_HARBOR: partial(run_harbor, tuned_task, *tuned_arguments),
            }
            sample_counts = {name: rounds if name == ORCHESTRATOR else adapter_rounds for name in selected_names}
            if sample_counts.get(ORCHESTRATOR):
                runners[ORCHESTRATOR]()
            if sample_counts.get(TUNED_HARBOR):
                build_wheels(cache_directory, checkout, prebuilt_image)
            measure_trials(samples, "server", runners, model, sample_counts)


if __name__ == "__main__":
    main()
