"""Finds and ends the container's processes."""

from __future__ import annotations

import os
import signal
import time
from collections import namedtuple
from collections.abc import Callable
from contextlib import suppress

Process = namedtuple("Process", "pid parent state ticks")
_QUIET_LOOKS = 4


def living() -> list[Process]:
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            if pid != "1" and (fields[0] != b"Z" or fields[17] != b"1"):
                found.append(Process(int(pid), int(fields[1]), fields[0], fields[11:13]))
    return found


def command_line(pid: int) -> list[str]:
    with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return os.fsdecode(file.read(1 << 16)).split("\0")[:-1]
    return []


def running(program: str, script: str) -> list[int]:
    """The processes with this first and last word, which a program hands on to those that it forks."""
    lines = ((process.pid, command_line(process.pid)) for process in living())
    return [pid for pid, words in lines if [*words[:1], *words[-1:]] == [program, script]]


def descendants(root: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for process in living():
        children.setdefault(process.parent, []).append(process.pid)
    found = children.pop(root, [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def kill(find: Callable[[], list[int]]) -> None:
    """Until none is found. They are stopped first, so that none starts another in place of one that has died."""
    while pids := find():
        for number in signal.SIGSTOP, signal.SIGKILL:
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
        time.sleep(0.002)


def settle(seconds: float) -> None:
    """Wait until nothing computes or sleeps for a set time, which is how a service with no health check starts."""
    deadline, before, quiet = time.monotonic() + seconds, None, 0
    while quiet < _QUIET_LOOKS and time.monotonic() < deadline:
        time.sleep(0.05)
        now = living()
        busy = any(each.state in b"RD" or _is_pause(command_line(each.pid), seconds) for each in now)
        quiet, before = 0 if busy or now != before else quiet + 1, now


def _is_pause(words: list[str], seconds: float) -> bool:
    with suppress(ValueError):
        return len(words) == 2 and words[0].endswith("sleep") and float(words[1]) <= seconds
    return False
