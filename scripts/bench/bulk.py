"""Times each command, and operations on large clones, workspaces, logs and many sandboxes. `cp -r` is the baseline.

`bulk.py gaps OTHER [--clone CLONE]` compares the slowest operations with the checkout OTHER, which has a `.venv`.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import click
from gaps import PARTS, SERVER_COMMAND, compare_checkouts, create_random_files, make_sandbox

from orchestrator.demo import ScriptedModel, commit_all, reference_clone
from orchestrator.engine import images
from orchestrator.engine.connection import connect
from orchestrator.image.build import build_image
from orchestrator.options import SandboxOptions
from orchestrator.sandbox.cleanup import collect_garbage, side_by_side
from orchestrator.sandbox.handle import Handle, list_sandboxes
from orchestrator.sandbox.spec import Spec
from orchestrator.server import Sandbox
from orchestrator.waiting import poll

T = TypeVar("T")


def get_cpu_seconds() -> float:
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def measure_action(label: str, action: Callable[[], T]) -> T:
    """Run `action`, print its wall and CPU time after `label`, and return its result."""
    start_time = time.monotonic()
    start_cpu = get_cpu_seconds()
    result = action()
    seconds = time.monotonic() - start_time
    cpu_seconds = get_cpu_seconds() - start_cpu
    print(f"{label:48} {seconds:6.2f} s {cpu_seconds:6.2f} s of client CPU", flush=True)
    return result


def measure_large_clone(temp_directory: Path) -> None:
    repo = create_random_files(temp_directory / "clone", 50_000, 1000)
    commit_all(repo, "Start")
    options = SandboxOptions(home=temp_directory / "home", quiet=True)
    first_image = measure_action("50,000-file clone: first image", lambda: build_image(repo, options))
    measure_action("50,000-file clone: cached image lookup", lambda: build_image(repo, options))
    (repo / "0/0").write_text("edited")
    edited_image = measure_action("50,000-file clone: image after an edit", lambda: build_image(repo, options))
    spec = Spec(["sh", "-c", SERVER_COMMAND], 8000, edited_image, data_root=temp_directory / "data")
    sandbox = Sandbox(spec, options)
    for label in "first", "later":
        measure_action(f"50,000-file clone: {label} start", sandbox.start)
        measure_action("50,000-file clone: stop, saving edits", sandbox.stop)
    for image in edited_image, first_image:
        images.remove(connect(), image.tag)


def measure_commands(temp_directory: Path) -> None:
    def run_cli(*arguments: str | Path) -> str:
        argv = [Path(sys.executable).with_name("orchestrator"), *arguments]
        return measure_action(f"orchestrator {arguments[0]}", lambda: subprocess.check_output(argv, env=env, text=True))

    with ScriptedModel() as model:
        repo = reference_clone(temp_directory / "clone")
        env = os.environ | {
            "ORCHESTRATOR_HOME": str(temp_directory / "home"),
            "ORCHESTRATOR_SET": json.dumps(model.settings()),
        }
        run_cli("--help")
        run_cli("plan")
        run_cli("image", "build", "--repo", repo)
        up_output = run_cli("up", "--repo", repo, "--json")
        name = json.loads(up_output)["name"]
        task_id = run_cli("submit", name, "Say done.").strip()
        run_cli("wait", name, task_id)
        run_cli("ls")
        run_cli("logs", name)
        run_cli("exec", name, "true")
        run_cli("snapshot", name)
        run_cli("down", name)
        run_cli("gc")


def measure_workspace(temp_directory: Path, name: str, file_count: int, file_size: int) -> None:
    workspace = create_random_files(temp_directory / name, file_count, file_size)
    measure_action(f"{name}: cp -r", lambda: subprocess.run(["cp", "-r", workspace, f"{workspace}.cp"], check=True))
    with make_sandbox(temp_directory) as sandbox:
        copy = measure_action(f"{name}: copy_in, with a first commit", lambda: sandbox.copy_in(workspace))
        sandbox.exec("echo >>0/0", cwd=copy.path)
        measure_action(f"{name}: pull, one file changed", copy.pull)
        sandbox.exec("find . -name .git -prune -o -type f -exec truncate -s +1 {} +", cwd=copy.path)
        measure_action(f"{name}: pull, all changed", copy.pull)
        measure_action(f"{name}: export", lambda: copy.export(temp_directory / f"{name}.export"))


def measure_large_workspaces(temp_directory: Path) -> None:
    measure_workspace(temp_directory, "500 MB", 50, 10_000_000)
    measure_workspace(temp_directory, "50,000 files", 50_000, 1000)


def measure_large_log(temp_directory: Path) -> None:
    with make_sandbox(temp_directory, "seq -f %099.0f 1000000") as sandbox:
        poll(lambda: "1000000\n" in sandbox.logs(100) or None, 120)
        measure_action("100 MB of log: the last 100 lines", lambda: sandbox.logs(100))
        measure_action("100 MB of log: all", sandbox.logs)
        measure_action("100 MB of log: stop", sandbox.stop)


def measure_many_sandboxes(temp_directory: Path) -> None:
    def start_detached_sandbox(_index: int) -> None:
        sandbox = make_sandbox(temp_directory).start()
        sandbox.detach()

    def terminate_container(container) -> None:
        container.terminate()
        container.wait(30)

    options = SandboxOptions(home=temp_directory)
    try:
        measure_action("64 sandboxes: start", lambda: side_by_side(start_detached_sandbox, range(64)))
        sandboxes = measure_action("64 sandboxes: ls", lambda: list_sandboxes(options.state))
        measure_action("64 sandboxes: gc, all running", lambda: collect_garbage(options.state))
        containers = [container for handle, _ in sandboxes for container in handle.containers.values()]
        side_by_side(terminate_container, containers)
        measure_action("64 sandboxes: gc, all ended", lambda: collect_garbage(options.state))
    finally:
        side_by_side(Handle.stop, [handle for handle, _ in list_sandboxes(options.state)])


@click.command("gaps")
@click.argument("other", type=click.Path(exists=True, path_type=Path))
@click.option("--clone", type=click.Path(exists=True), help="A server's clone, to measure builds too.")
@click.option("--files", "file_count", default=50_000)
@click.option("--lines", "line_count", default=1_000_000)
@click.option("--rounds", default=5, help="Interleaved samples per checkout.")
@click.option("--part", "parts", type=click.Choice(PARTS), multiple=True, default=PARTS)
def run_gaps_command(**arguments) -> None:
    compare_checkouts(**arguments)


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["gaps"]:
        run_gaps_command(arguments[1:])
    benchmarks = {
        "commands": measure_commands,
        "clone": measure_large_clone,
        "workspaces": measure_large_workspaces,
        "logs": measure_large_log,
        "sandboxes": measure_many_sandboxes,
    }
    for name, benchmark in benchmarks.items():
        if not arguments or name in arguments:
            with tempfile.TemporaryDirectory() as temp_directory:
                benchmark(Path(temp_directory))


if __name__ == "__main__":
    main(sys.argv[1:])
