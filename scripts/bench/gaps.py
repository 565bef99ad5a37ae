"""Compares this checkout with another on the slowest operations of 0.1.0. `bulk.py gaps` runs it.

Each checkout's own interpreter runs this file, so the benchmarks use only public names and commands.
"""

import json
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from orchestrator import Options, Sandbox, Spec, build_image

SERVER_COMMAND = "exec socat TCP-LISTEN:8000,fork 'SYSTEM:echo HTTP/1.0 200 OK; echo; sleep 0.1'"
CLI_PATH = Path(sys.executable).with_name("orchestrator")
FIRST_BUILD_LABEL = "first build"
PARTS = ("files", "log", "packages", "first")


def make_sandbox(home, setup_command="true"):
    spec = Spec(["sh", "-c", f"{setup_command}; {SERVER_COMMAND}"], 8000)
    return Sandbox(spec, Options(home=home, log_size="1g"))


def create_random_files(directory, file_count, file_size):
    for index in range(file_count):
        subdirectory = directory / str(index // 100)
        subdirectory.mkdir(parents=True, exist_ok=True)
        (subdirectory / str(index)).write_bytes(os.urandom(file_size))
    return directory


def get_cpu_seconds():
    """Return the user and system time of this process and its terminated children."""
    usages = [resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)]
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def measure_action(label, action, sample_count=1):
    """Print `label` and the median wall and CPU time of `action` as a JSON line. Return its last result."""
    wall_times = []
    cpu_times = []
    for _ in range(sample_count):
        start_time = time.monotonic()
        start_cpu = get_cpu_seconds()
        result = action()
        wall_times.append(time.monotonic() - start_time)
        cpu_times.append(get_cpu_seconds() - start_cpu)
    print(json.dumps([label, statistics.median(wall_times), statistics.median(cpu_times)]), flush=True)
    return result


def measure_file_transfer(temp_directory, file_count):
    file_count = int(file_count)
    workspace = create_random_files(temp_directory / "files", file_count, 1000)
    with make_sandbox(temp_directory / "home") as sandbox:
        # Flush the previous step's writes, so that they do not count toward this measurement.
        os.sync()
        copy = measure_action(f"copy {file_count:,} files in", lambda: sandbox.copy_in(workspace))
        sandbox.exec("find . -name .git -prune -o -type f -exec truncate -s +1 {} +", cwd=copy.path)
        os.sync()
        measure_action(f"bring {file_count:,} changed files back", copy.pull)
        assert (workspace / "0/0").stat().st_size == 1001


def measure_large_log(temp_directory, line_count):
    line_count = int(line_count)
    with make_sandbox(temp_directory, f"seq -f %099.0f {line_count}") as sandbox:
        while f"{line_count}\n" not in sandbox.logs(100):
            time.sleep(0.2)
        # An installed program has bytecode, which a checkout may lack. The first sample writes it.
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(temp_directory / "bytecode")}
        ls_command = [CLI_PATH, "ls", "--home", temp_directory]
        measure_action("ls", lambda: subprocess.check_output(ls_command, env=env), sample_count=7)
        measure_action(f"stop with {line_count:,} lines of log", sandbox.stop)
        log = measure_action("  then logs()", sandbox.logs)
        assert log.count("\n") >= line_count


def make_uncached_clone(temp_directory, origin):
    """Clone `origin` and change its lock file, so that no existing image has its dependencies."""
    clone = temp_directory / "clone"
    subprocess.run(["git", "clone", "-q", origin, clone], check=True)
    candidates = [clone / "requirements-runtime.lock", clone / "requirements.txt"]
    lock_file = next(path for path in candidates if path.exists())
    lock_file.write_text(f"{lock_file.read_text()}\n# {uuid.uuid4()}\n")
    identity_flags = ["-c", "user.name=bench", "-c", "user.email=bench@localhost"]
    subprocess.run(["git", "-C", clone, *identity_flags, "commit", "-qam", "Change the lock file"], check=True)
    return clone


def build_with_cli(home, clone, *flags):
    """Run `orchestrator image build`, and return the tags of the images that were not cached."""
    command = [CLI_PATH, "image", "build", "--home", home, "--repo", clone, *flags]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    tags = re.findall(r"building (orchestrator-\S+)", process.stderr)
    return list(dict.fromkeys(tags))


def measure_build(label, *arguments):
    tags = measure_action(label, lambda: build_with_cli(*arguments))
    assert tags, f"{label}: the image is cached from an earlier build; remove it"
    subprocess.run(["docker", "rmi", *reversed(tags)], capture_output=True, check=True)


def measure_package_change(temp_directory, origin):
    build_with_cli(temp_directory, origin)
    measure_build("a change of --packages", temp_directory, origin, "--packages", "tree")


def measure_first_build(temp_directory, origin):
    # Build the base and gateway images first, to exclude them from the measurement.
    make_sandbox(temp_directory).start().stop()
    clone = make_uncached_clone(temp_directory, origin)
    measure_build(FIRST_BUILD_LABEL, temp_directory, clone)


def measure_plain_build(temp_directory, origin):
    from contenders import build_plain_image, engine

    clone = make_uncached_clone(temp_directory, origin)
    base_image = build_image().id
    tag = f"bench-{uuid.uuid4().hex}"
    measure_action(FIRST_BUILD_LABEL, lambda: build_plain_image(clone, base_image, tag))
    engine.images.remove(tag)


def compare_checkouts(other, clone, file_count, line_count, rounds, parts):
    from samples import ORCHESTRATOR, Samples

    samples = Samples(None)
    argument_by_part = {"files": file_count, "log": line_count, "packages": clone, "first": clone}
    for part in parts:
        argument = argument_by_part[part]
        if not argument:
            continue
        contenders = {ORCHESTRATOR: (sys.executable, part)}
        if part == "first":
            contenders["a plain Dockerfile"] = (sys.executable, "plain")
        else:
            contenders["the other checkout"] = (other / ".venv/bin/python", part)
        for name, (python, benchmark_name) in samples.iter_interleaved(contenders, rounds):
            output = subprocess.check_output([python, __file__, benchmark_name, str(argument)])
            for line in output.splitlines():
                label, seconds, cpu_seconds = json.loads(line)
                samples.record_value(f"{label}, s", name, seconds)
                samples.record_value(f"{label}, CPU-seconds without the engine", name, cpu_seconds)
    samples.print_summary()


def main(benchmark_name, *arguments):
    benchmarks = {
        "files": measure_file_transfer,
        "log": measure_large_log,
        "packages": measure_package_change,
        "first": measure_first_build,
        "plain": measure_plain_build,
    }
    with tempfile.TemporaryDirectory() as temp_directory:
        benchmarks[benchmark_name](Path(temp_directory), *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
