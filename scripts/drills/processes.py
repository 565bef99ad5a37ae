"""Lists the processes in the private engine's PID namespace, which contains only the engine and the drill."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

# The processes that a killed engine can orphan: the init process of a container that it was creating, which has run
# nothing yet, and the proxy for a published port.
_ENGINE_HELPER_COMMANDS = ("runc init", "docker-proxy")


@dataclass(frozen=True)
class Process:
    pid: int
    # Together with `pid`, this identifies a process even after its PID is reused.
    start_time: int
    parent_pid: int = field(compare=False)
    command: str = field(compare=False)
    is_stopped: bool = field(compare=False)

    @property
    def is_engine_helper(self) -> bool:
        return any(name in self.command for name in _ENGINE_HELPER_COMMANDS)


def iter_processes(home: Path | None = None) -> Iterator[Process]:
    """Yield the processes in the containers that belong to `home`, or all processes if it is None."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        proc_directory = Path("/proc", pid)
        with contextlib.suppress(OSError):
            raw_command = (proc_directory / "cmdline").read_text(errors="replace")
            command = raw_command.replace("\0", " ").strip()
            if not command:
                continue
            if home is not None and f" /{home.name}/sandboxes/" not in (proc_directory / "mountinfo").read_text():
                continue
            _, _, stat_fields = (proc_directory / "stat").read_text().rpartition(")")
            state, parent_pid, *other_fields = stat_fields.split()
            start_time = int(other_fields[17])
            yield Process(int(pid), start_time, int(parent_pid), command, is_stopped=state == "T")


def find_pids_by_role(role: str, home: Path) -> list[int]:
    """Return the PIDs that belong to `home` and have `role`: "server", "worker", "gateway" or "snapshot"."""
    if role == "snapshot":
        snapshot_processes = [process for process in iter_processes() if " snapshot " in process.command]
        return [process.pid for process in snapshot_processes if f"--home={home} " in process.command]
    candidates = list(iter_processes(home))
    if role == "gateway":
        return [process.pid for process in candidates if process.command.endswith(" -m gateway")]
    launcher_pids = {process.pid for process in candidates if "launcher.py" in process.command}
    launcher_children = [process for process in candidates if process.parent_pid in launcher_pids]
    server_pids = [process.pid for process in launcher_children if process.command.startswith("python server.py")]
    if role == "server":
        return server_pids
    server_children = [process for process in candidates if process.parent_pid in server_pids]
    return [process.pid for process in server_children if "python" in process.command]
