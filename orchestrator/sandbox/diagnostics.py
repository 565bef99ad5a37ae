"""Says why a sandbox failed."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from orchestrator.engine.connection import connect
from orchestrator.engine.containers import ContainerState
from orchestrator.errors import LimitReached, SandboxDied
from orchestrator.files.locks import private_folder
from orchestrator.files.tree import remove_tree
from orchestrator.options import Limits
from orchestrator.sandbox.limits import ending
from orchestrator.text import printable

_KEPT_FAILURES = 100


def last_lines(log: bytes, count: int = 12) -> str:
    lines = log[-8000:].decode(errors="replace").strip().splitlines()[-count:]
    return printable("\n".join(line[-300:] for line in lines))


def limit_reached(state: ContainerState, verdict: Sequence[str]) -> str:
    """The launcher's word for what ended a container. It has none if the kernel has killed the launcher itself."""
    return verdict[0] if verdict else "memory" if state.oom_killed and state.exit_code == 137 else ""


def refusal(verdict: Sequence[str]) -> SandboxDied | None:
    """The error for a container whose limits could not be relied on."""
    match verdict:
        case ["unenforced", *names]:
            hint = " ".join(f"--waive-limit {name}" for name in names) + ", to go without"
            if connect().host.rootless:
                hint += "; a rootless engine needs cgroup v2, with these controllers delegated to your user"
            return SandboxDied(f"the engine does not enforce the limit on {' and '.join(names)}", hint=hint)
        case ["blind", why]:
            return SandboxDied(f"a container was stopped because its disk use could no longer be counted ({why})")
    return None


def death(
    name: str, role: str, state: ContainerState, verdict: Sequence[str], limits: Limits, *, was_ready: bool
) -> SandboxDied:
    """The error for a container that has ended."""
    limit = limit_reached(state, verdict)
    who = f"sandbox {name}" if role == "sandbox" or limit == "ttl" else f"the {role} of sandbox {name}"
    if state.status == "missing":
        return SandboxDied(f"{who} was removed")
    how = f"{who} exited {'' if was_ready else 'before it was ready '}(exit {state.exit_code}"
    if role != "sandbox" and limit == "memory":
        error = SandboxDied(f"{how}, killed at its memory limit)")
    elif end := ending(limits, limit):
        error = LimitReached(f"{how}, {end[0]})", hint=end[1])
        error.limit = limit
    else:
        error = refusal(verdict) or SandboxDied(f"{how})")
    error.exit_code, error.oom_killed = state.exit_code, limit == "memory"
    error.by_itself = role == "sandbox" and limit in ("done", "unrelated")
    return error


def failure_folder(home: Path) -> Path:
    """Where the logs of failed sandboxes go by default. Only the newest are kept."""
    folder = private_folder(home, "logs")
    ages = []
    for entry in folder.iterdir():
        # Another controller may be clearing out the same ones.
        with suppress(FileNotFoundError):
            ages.append((entry.stat().st_mtime, entry))
    for _, old in sorted(ages)[: 1 - _KEPT_FAILURES]:
        remove_tree(old)
    return folder


def keep_logs(folder: Path, logs: Mapping[str, bytes]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in logs.items():
        (folder / name).write_bytes(content)
