"""The plug-in under Inspect itself: its self-check, real evals with its mock model, and a kill."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
from inspect_ai.log import read_eval_log
from inspect_ai.util import SandboxTimeoutError, SandboxUnavailableError, SandboxUserUnsupportedError
from inspect_ai.util._sandbox import self_check

from orchestrator.image.base import base_image
from orchestrator.inspect import OrchestratorSandbox
from orchestrator.waiting import poll
from tests.support.docs import run_script, running
from tests.support.engine import leftovers
from tests.support.engine import running as running_containers

EVAL = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import solver, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import time_limit

@solver
def limited():
    async def solve(state, generate):
        with time_limit(state.metadata.get("seconds")):
            return await generate(state)
    return solve

def follow(messages, *_):
    if messages[-1].role == "tool":
        return ModelOutput.from_content("mockllm", messages[-1].text)
    return ModelOutput.for_tool_call("mockllm", "bash", {{"command": messages[-1].text}})

@task
def probe():
    model = get_model("mockllm/model", custom_outputs=follow)
    return Task({samples}, solver=[use_tools(bash()), limited()], scorer=includes(), sandbox="docker", model=model)
"""
COMMAND = "exec inspect eval probe.py --sandbox orchestrator --model none --display none --log-dir logs"


@pytest.fixture
def image(options):
    return base_image(options.state)


@pytest.fixture
def private(tmp_path):
    """Variables that keep Inspect's own files in the test's folder."""
    return {"XDG_DATA_HOME": str(tmp_path / "data"), "XDG_CACHE_HOME": str(tmp_path / "cache")}


@asynccontextmanager
async def sample(config):
    sandboxes = await OrchestratorSandbox.sample_init("test", str(config), {})
    try:
        yield sandboxes
    finally:
        await OrchestratorSandbox.sample_cleanup("test", str(config), sandboxes, False)


def test_inspects_self_check(image, options, tmp_path):
    # Three checks need a user who is not root, under Inspect's Docker provider too.
    dockerfile = f"FROM {image}\nRUN useradd -m agent\nUSER agent\nWORKDIR /home/agent\n"
    (tmp_path / "Dockerfile").write_text(dockerfile)
    outcomes = {}

    async def check(sandbox, names):
        for name in names:
            (outcomes[name],) = await asyncio.gather(getattr(self_check, name)(sandbox), return_exceptions=True)

    async def main():
        # These only wait, so they run beside the rest.
        slow = {name for name in self_check.__all__ if "timeout" in name}
        rest = [name for name in self_check.__all__ if name not in slow]
        async with sample(tmp_path / "Dockerfile") as sandboxes:
            await asyncio.gather(*(check(sandboxes["default"], names) for names in [rest, *([name] for name in slow)]))

    asyncio.run(main())
    assert len(outcomes) >= 50
    assert {name: error for name, error in outcomes.items() if error} == {}
    assert leftovers(options) == []


def test_services_their_own_commands_and_the_errors_that_inspect_knows(image, options, tmp_path):
    (tmp_path / "Dockerfile").write_text(f'FROM {image}\nCMD ["sh", "-c", "echo ran >/mark; exec tail -f /mark"]\n')
    (tmp_path / "compose.yaml").write_text(
        f"services:\n  other: {{image: '{image}', command: sleep infinity}}\n  agent: {{build: ., x-default: true}}"
    )

    async def main():
        async with sample(tmp_path / "compose.yaml") as sandboxes:
            assert list(sandboxes) == ["agent", "other"]
            agent, other = sandboxes.values()
            assert await agent.read_file("/mark") == "ran\n"
            with pytest.raises(FileNotFoundError):
                await other.read_file("/mark")
            with pytest.raises(SandboxUserUnsupportedError):
                await agent.write_file("/mark", "", user="absent")
            with pytest.raises(SandboxTimeoutError) as late:
                await agent.exec(["sh", "-c", "echo so far; sleep 60"], timeout=1)
            assert (late.value.truncated_output, late.value.reason) == ("so far\n", "command")
            subprocess.run(["docker", "kill", (await other.connection()).container], check=True, capture_output=True)
            for call in other.exec(["sleep", "60"]), other.read_file("/mark"):
                with pytest.raises(SandboxUnavailableError):
                    await call
            assert (await agent.exec(["true"])).success

    asyncio.run(main())
    assert leftovers(options) == []


def test_an_eval_that_was_written_for_docker(image, options, tmp_path, private):
    service = f"image: '{image}', command: tail -f /dev/null, environment: ['WORD=${{SAMPLE_METADATA_WORD}}']"
    (tmp_path / "compose.yaml").write_text(f"services:\n  default: {{{service}, network_mode: none}}")
    (tmp_path / "own.Dockerfile").write_text(f"FROM {image}\nENV WORD=built\n")
    samples = """[
        Sample("echo $WORD $(cat a b)", target="one 2 3", metadata={"word": "one"},
               files={"a": "2 "}, setup="echo 3 >b"),
        Sample("echo $WORD $(ls /sys/class/net)", target="built lo", sandbox=("docker", "own.Dockerfile")),
        Sample("sleep 600", target="never", metadata={"word": "late", "seconds": 0.5}),
    ]"""
    (tmp_path / "probe.py").write_text(EVAL.format(samples=samples))

    run_script(COMMAND, tmp_path, env=private)

    log = read_eval_log(next((tmp_path / "logs").glob("*.eval")))
    assert log.status == "success", log.error
    assert [each.output.completion for each in log.samples[:2]] == ["one 2 3\n", "built lo\n"]
    assert log.samples[2].limit.type == "time"
    assert leftovers(options) == []


def test_nothing_runs_after_inspect_is_killed(image, options, tmp_path, private):
    service = f"{{image: '{image}', command: tail -f /dev/null}}"
    (tmp_path / "compose.yaml").write_text(f"services:\n  default: {service}\n  other: {service}")
    (tmp_path / "probe.py").write_text(EVAL.format(samples='[Sample("setsid sleep 601 & sleep 601")]'))

    def is_at_work():
        assert process.poll() is None
        tops = (subprocess.run(["docker", "top", name], capture_output=True) for name in running_containers(options))
        return any(b"sleep 601" in top.stdout for top in tops) or None

    with running(COMMAND, tmp_path, env=private) as process:
        assert poll(is_at_work, 120, shortest=0.3)
        names = running_containers(options)
        listed = subprocess.check_output(["docker", "inspect", "--format={{.State.Pid}}", *names], text=True).split()
        assert len(listed) == 2
        os.kill(process.pid, signal.SIGKILL)
        # The engine's own record of an exit can lag on a busy machine, so its processes are asked for.
        assert poll(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in listed) or None, 2)
        assert poll(lambda: not running_containers(options) or None, 30)

    asyncio.run(OrchestratorSandbox.cli_cleanup(None))
    assert leftovers(options) == []


def test_neither_inspect_nor_anyio_is_imported_by_the_rest():
    code = "import sys, orchestrator.aio, orchestrator.cli.main; from orchestrator import *; print(*sys.modules)"
    assert not {"inspect_ai", "anyio"} & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
