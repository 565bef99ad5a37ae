"""Compares `Environment.exec` with `docker exec` on commands whose output outlives their first process."""

import random
import subprocess
import time

import pytest

from orchestrator import Environment
from orchestrator.options import SandboxOptions

RANDOM_COMMAND_COUNT = 24


@pytest.fixture(scope="module")
def environment(base):
    with Environment(base, SandboxOptions(quiet=True)) as started:
        yield started


@pytest.fixture(scope="module")
def run_docker_exec(base):
    """Return a function that runs a Bash script in a plain container, and returns (exit code, stdout, stderr)."""
    run = ["docker", "run", "--detach", "--rm", "--init", "--network=none", "--entrypoint=sleep", base, "1800"]
    container_id = subprocess.check_output(run, text=True).strip()

    def run_script(script, stdin=""):
        command = ["docker", "exec", "--interactive", container_id, "bash", "-c", script]
        result = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)
        return result.returncode, result.stdout, result.stderr

    yield run_script
    subprocess.run(["docker", "rm", "--force", container_id], check=True, capture_output=True)


def run_exec(environment, script, stdin="", **arguments):
    result = environment.exec(["bash", "-c", script], input=stdin, **arguments)
    return result.exit_code, result.stdout, result.stderr


def generate_script(seed):
    """Return a script with one writer at a time on each stream, so that its output is deterministic."""
    generator = random.Random(seed)
    lines = []
    for descriptor in 1, 2:
        filters = ["cat", "tee /dev/null", "tac", "tr 0-9 a-j", "{ sleep 0.2; cat; }"]
        for command in generator.sample(filters, generator.randrange(3)):
            lines.append(f"exec {descriptor}> >({command} >&{descriptor})")
    writers = ["echo line", "printf unterminated", "cat", "seq 10", "seq 30000"]
    for _ in range(generator.randint(1, 4)):
        lines.append(f"{generator.choice(writers)} >&{generator.choice([1, 2])}")
    late_writer = f"sleep 0.{generator.randrange(4)}; {generator.choice(['echo late', 'seq 20000'])}"
    late_writer += f" >&{generator.choice([1, 2])}"
    templates = ["", "({}) &", "( ({}) & )", "setsid sh -c '{}' &", "({}) >/dev/null 2>&1 &"]
    lines.append(generator.choice(templates).format(late_writer))
    lines.append(generator.choice(["exit 0", f"exit {generator.randint(1, 255)}", "kill -TERM $$", "kill -KILL $$"]))
    return "\n".join(lines)


@pytest.mark.parametrize(
    "script",
    [
        "exec > >(tee /tmp/log); echo one",
        "exec > >(tee /tmp/log) 2>&1; echo one; echo two >&2",
        "exec 2> >(sleep 0.3; cat >&2); echo error >&2; exit 3",
        "exec > >(sort -n); seq 100000",
        "(sleep 0.5; echo late) & echo early",
        "(sleep 20; echo too late) & echo early",
    ],
)
def test_output_after_exit_matches_docker_exec(environment, run_docker_exec, script):
    expected = run_docker_exec(script)
    assert expected[1] or expected[2]
    assert run_exec(environment, script) == expected


@pytest.mark.parametrize("seed", range(RANDOM_COMMAND_COUNT))
def test_random_command_matches_docker_exec(environment, run_docker_exec, seed):
    script = generate_script(seed)
    assert run_exec(environment, script, "input\n") == run_docker_exec(script, "input\n"), script


def test_background_process_survives_a_write_after_the_result(environment):
    """`docker exec` closes the pipe instead, which kills a server that a setup command started when it logs."""
    script = "(until [ -e /tmp/go ]; do sleep 0.1; done; sh -c 'echo late'; echo $? >/tmp/status) &"
    assert run_exec(environment, script) == (0, "", "")
    read_status = "touch /tmp/go; until [ -s /tmp/status ]; do sleep 0.1; done; cat /tmp/status"
    assert run_exec(environment, read_status, timeout=30) == (0, "0\n", "")


def test_redirected_background_process_does_not_delay_the_result(environment):
    durations = []
    for _ in range(3):
        start_time = time.monotonic()
        assert run_exec(environment, "sleep 60 >/dev/null 2>&1 & echo started") == (0, "started\n", "")
        durations.append(time.monotonic() - start_time)
    assert min(durations) < 1


def test_background_process_that_never_stops_writing_does_not_block_the_result(environment):
    result = environment.exec("yes & exit 5", timeout=60, max_output=1000)
    assert (result.exit_code, result.timed_out) == (5, False)
    assert "y\ny\n" in result.stdout


@pytest.mark.parametrize("on_output", [None, lambda *_: None], ids=["buffered", "streamed"])
def test_timeout_after_exit_keeps_the_exit_code_and_background_processes(environment, on_output):
    result = environment.exec("sleep 60 & echo $!; exit 3", timeout=1, on_output=on_output)
    assert (result.exit_code, result.timed_out) == (3, False)
    assert environment.exec(["ps", "-o", "args=", result.stdout.strip()]).stdout == "sleep 60\n"
