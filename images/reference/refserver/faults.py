"""Fault injection. A fault is `name` or `name:number`, in a setting or after `FAULT` in a task's description."""

import os
import re
import signal
import sys
import threading
import time

from . import files

_allocated_blocks: list[bytes] = []


def get_fault_value(name: str, description: str = "") -> int | None:
    """Return the number of the fault `name` (1 by default), or None if the fault is not enabled."""
    server_faults = os.environ["OUROBOROS_REFERENCE_FAULT"].split(",")
    task_faults = re.findall(r"\bFAULT (\S+)", description)
    for fault in server_faults + task_faults:
        fault_name, _, value = fault.strip().partition(":")
        if fault_name == name:
            return int(value or 1)
    return None


def inject_boot_faults() -> None:
    _exit_if_enabled("exit")
    if get_fault_value("ignore-sigterm"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)


def inject_supervisor_faults() -> None:
    if get_fault_value("never-ready"):
        for line_number in range(1, 10_501):
            line = f"still warming up, line {line_number:05} ".ljust(99, ".")
            sys.stderr.write(line + "\n")
        sys.stderr.flush()
        threading.Event().wait()
    if get_fault_value("supervisor-error"):
        raise RuntimeError("the supervisor was told to fail")


def inject_worker_boot_faults() -> None:
    """Block or delay the worker's boot. `stalled-worker:N` applies to the first N boots on a data root."""
    if stalled_boot_count := get_fault_value("stalled-worker"):
        boot_count = files.EVENTS_PATH.read_text().count("server_boot")
        if boot_count <= stalled_boot_count:
            threading.Event().wait()
    files.log_event("worker_starting")
    time.sleep(get_fault_value("slow-worker") or 0)


def inject_server_task_faults(description: str) -> None:
    if get_fault_value("die", description) is not None:
        # Let the submit response reach the client first, so that it sees a crash during the task.
        time.sleep(0.3)
    _exit_if_enabled("die", description)
    _allocate_memory_if_enabled("server-memory", description)


def inject_worker_task_faults(description: str) -> None:
    _exit_if_enabled("worker-dies", description)
    _allocate_memory_if_enabled("worker-memory", description)
    if get_fault_value("hang", description):
        threading.Event().wait()


def _exit_if_enabled(name: str, description: str = "") -> None:
    exit_code = get_fault_value(name, description)
    if exit_code is not None:
        print(f"told to exit with {exit_code}", file=sys.stderr, flush=True)
        os._exit(exit_code)


def _allocate_memory_if_enabled(name: str, description: str) -> None:
    size_mib = get_fault_value(name, description) or 0
    _allocated_blocks.extend(b"x" * 2**20 for _ in range(size_mib))
