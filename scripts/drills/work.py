"""The controller's workload in the drill. It reports each operation as soon as orchestrator has confirmed it."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from orchestrator.cli.main import main
from orchestrator.demo import script, write
from orchestrator.errors import InfrastructureError
from orchestrator.ouroboros.options import Options
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.snapshots.snapshot import Snapshot
from scripts.drills.plan import Step

_COMMIT_LOST_EXIT_CODE = 17
_CLI_PROGRAM = "from orchestrator.cli.main import main; main()"
# Receives a (kind, text) pair.
ReportCallback = Callable[[tuple[str, str]], None]


@dataclass(frozen=True)
class LanePaths:
    clone: Path
    settings: Path
    # A small disk with the home, the data root, the workspace and the run directories of one lane.
    disk: Path
    home: Path

    @property
    def evolve_settings(self) -> Path:
        return self.settings.with_name("evolve.json")


def run_lifecycle(paths: LanePaths, step: Step, last_confirmed: dict[str, str], report: ReportCallback) -> None:
    """Start a server on the lane's data root, verify the `last_confirmed` commit and task, and add one of each."""
    number = step.number
    options = Options(home=paths.home, quiet=True)
    server = IsolatedServer(paths.clone, paths.disk / "data", paths.settings, options=options)
    try:
        with server.start(60):
            git_result = server.exec(
                f"git merge-base --is-ancestor {last_confirmed.get('commit', 'HEAD')} HEAD || "
                f"{{ [ $? -gt 128 ] || exit {_COMMIT_LOST_EXIT_CODE}; exit 1; }}; "
                f"echo {number} >cycle && git add cycle && git commit -qm {number} && git rev-parse HEAD"
            )
            if git_result.exit_code == _COMMIT_LOST_EXIT_CODE:
                report(("violation", f"the commit {last_confirmed.get('commit')} was lost: {git_result.stderr}"))
            if git_result.exit_code:
                raise InfrastructureError(f"git exited with {git_result.exit_code}: {git_result.stderr}")
            head_commit = git_result.stdout.strip()
            report(("commit", head_commit))
            if step.fault == "snapshot":
                _save_snapshot_with_cli(server, paths, report)
            elif step.takes_snapshot:
                server.snapshot()
            for snapshot in Snapshot.all(options):
                if snapshot.name.startswith(server.name):
                    if snapshot.head == head_commit:
                        report(("snapshot", snapshot.name))
                    else:
                        report(("violation", f"a snapshot is at commit {snapshot.head}, expected {head_commit}"))
                snapshot.remove()
            if previous_task_id := last_confirmed.get("task"):
                response = server.request("GET", f"/api/tasks/{previous_task_id}")
                if response.status < 500 and response.json().get("status") != "completed":
                    report(("violation", f"the result of task {previous_task_id} was lost: {response.text}"))
            description = script(write("result", str(number)))
            task_id = server.submit(description, workspace_root=paths.disk / "workspace")
            result = server.wait_task(task_id, 60)
            if result["status"] == "completed":
                report(("task", task_id))
                report(("result", str(number)))
            else:
                report(("error", f"the task ended with status {result['status']}"))
    except InfrastructureError as error:
        report(("error", str(error)))


def _save_snapshot_with_cli(server: IsolatedServer, paths: LanePaths, report: ReportCallback) -> None:
    """Run `orchestrator snapshot save` on the detached `server`. Only the sandbox can detect that it was killed."""
    server.detach()
    command = [sys.executable, "-c", _CLI_PROGRAM, "snapshot", "save", f"--home={paths.home}", server.name]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode not in (0, -signal.SIGKILL):
        kind = "violation" if "Traceback" in process.stderr else "error"
        report((kind, process.stderr))


def write_tasks(path: Path, count: int) -> list[str]:
    task_ids = [f"task-{index}" for index in range(count)]
    lines = []
    for task_id in task_ids:
        task = {"id": task_id, "description": script(write("result", task_id)), "check": f"grep {task_id} result"}
        lines.append(json.dumps(task) + "\n")
    path.write_text("".join(lines))
    return task_ids


def run_command(paths: LanePaths, tasks_path: Path, run_directory: Path, log_path: Path, *, evolves: bool) -> None:
    """Run `orchestrator run` in this process, with stdout and stderr redirected to `log_path`."""
    with log_path.open("w") as log_file:
        os.dup2(log_file.fileno(), 1)
        os.dup2(log_file.fileno(), 2)
    flags = {"repo": paths.clone, "settings": paths.settings, "home": paths.home, "out": run_directory, "lanes": 2}
    if evolves:
        flags |= {"mode": "evolve", "settings": paths.evolve_settings, "lanes": 1}
    flag_arguments = [f"--{name}={value}" for name, value in flags.items()]
    main(["run", str(tasks_path), *flag_arguments])
