"""`orchestrator demo`."""

import tempfile
from pathlib import Path

import click

from orchestrator.cli.flags import option_flags
from orchestrator.cli.output import say
from orchestrator.demo.benchmark import benchmark
from orchestrator.demo.task_folder import run_task_folder
from orchestrator.demo.walkthrough import walk_through
from orchestrator.files.locks import private_folder
from orchestrator.options import SandboxOptions


@click.command()
@option_flags(SandboxOptions, only=("home", "quiet", "base_image", "gateway_base_image", "runtime", "waive_limit"))
def demo(options: SandboxOptions) -> None:
    """See the main job done on the reference server, with a scripted model and no key.

    Only the benchmark's run folder stays behind, under `demo` in the state folder.
    """
    # An engine in a virtual machine sees the state folder, but often not the temporary one.
    demos = private_folder(options.state.home, "demo")
    with tempfile.TemporaryDirectory(dir=demos) as folder:
        walk_through(Path(folder), options, say)
        run_task_folder(Path(folder), options, say)
        page = benchmark(Path(folder), Path(tempfile.mkdtemp(prefix="run-", dir=demos)), options, say)
    say(f"Report: {page}")
