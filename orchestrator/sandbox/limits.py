"""The limits of a container: how many fit on a host, what its launcher watches, and what that reports back."""

import re
from typing import Any

from orchestrator.engine.connection import connect
from orchestrator.options import Limits

# The launcher touches this name plus the limit's, in the folder of workspaces, whenever a process runs into a limit.
BREACH_NOTE = ".breach-"
_FIRST_LINE = b"launcher: the log begins\n"
_VERDICT = re.compile(rb"launcher: verdict: ([\w ]+)\n")


def size(count: float) -> str:
    """Bytes, as people say them."""
    for unit in "bytes", "KiB", "MiB", "GiB":
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{round(count, 1):g} {unit}"


def more_memory(limits: Limits) -> str:
    return f"--memory {max(limits.memory >> 19, 512)}m"


def ending(limits: Limits, limit: str) -> tuple[str, str] | None:
    """How a sandbox ended at this limit, and what to try."""
    return {
        "memory": (f"killed at its {size(limits.memory)} memory limit", more_memory(limits)),
        "pids": (f"at its limit of {limits.pids} processes", f"--pids {2 * limits.pids}"),
        "disk": (f"stopped at its {size(limits.disk)} disk limit", f"--disk {max(limits.disk >> 19, 1)}m"),
        "room": ("stopped because the host's disk is nearly full", "free some space; `orchestrator gc`"),
        "ttl": ("stopped at the end of its time to live", "a longer --ttl"),
    }.get(limit)


def breaches(limits: Limits) -> dict[str, str]:
    """The limits that a sandbox can outlive, and what has happened at each."""
    return {
        "memory": f"a process was killed at the {size(limits.memory)} memory limit",
        "pids": f"a process could not start at the limit of {limits.pids} processes",
    }


def whole_log(limits: Limits, log: bytes) -> bytes:
    """A log for people: it says so if the engine has dropped its beginning."""
    # The engine counts its own record of each line, which for the shortest is 70 times as long.
    if _FIRST_LINE in log or len(log) < limits.log_size // 256:
        return without_first_line(log)
    return f"[earlier output was dropped at the {size(limits.log_size)} log limit]\n".encode() + log


def cores_of_one(limits: Limits) -> float:
    """The cores that one sandbox can really use."""
    return min(limits.cpus, connect().host.cpus)


def how_many_fit_in_memory(limits: Limits) -> int:
    """How many could all reach their memory limit at once, with a tenth of the host's memory to spare."""
    return max(1, int(connect().host.memory * 0.9) // limits.memory)


def how_many_fit(limits: Limits) -> int:
    """How many to keep busy at once: two a core, since a sandbox mostly waits for its model, if memory allows."""
    return min(2 * connect().host.cpus, how_many_fit_in_memory(limits))


def watch_plan(limits: Limits, *roots: str, notes: str = "") -> dict[str, Any]:
    """The part of a launcher's plan that has it read the limits back, and watch its own files and `roots`."""
    asked = {"memory": limits.memory, "cpus": cores_of_one(limits), "pids": limits.pids}
    enforced = {name: value for name, value in asked.items() if name not in limits.waive_limit}
    return {"enforced": enforced, "roots": [*roots, "/"], "disk": limits.disk, "notes": notes}


def verdict(errors: bytes) -> list[str]:
    """The words of the launcher's last line, which it writes once nothing else can write."""
    found = _VERDICT.search(errors[-200:])
    return found[1].decode().split() if found and errors.endswith(found[0]) else []


def without_first_line(log: bytes) -> bytes:
    """Nor with the launcher's sign-off, which would read as a success."""
    return log.replace(_FIRST_LINE, b"", 1).removesuffix(b"launcher: verdict: done\n")
