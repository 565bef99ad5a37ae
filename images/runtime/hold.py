"""Holds every process but the launcher still while the host copies the data root.

The engine's pause would freeze the launcher too, which could then not end the container. So processes are stopped by a
signal. A task can arrange to be woken from that, so the launcher also finds out whether anything has run.

The host asks by writing `QUESTION BEAT` to a file that is read-only here, and raises the beat while it lives. Once all
is still, the answer is `still` if nothing has run since the last answer, and `moved` otherwise. It is given as the name
of an empty file, signed with a key that no task has.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import signal
from collections import Counter, namedtuple

# Without a beat for so long, the process that asked is taken for dead.
LAPSE = 10.0
# A thread that is waiting in the kernel may be in mid-write. But one that waits for a stopped child never stops.
PATIENCE = 1.0
# How often a thread may be found awake before its process is killed. In stopping, it can seem so once or twice.
WAKINGS = 3
STOPPED, DEAD = (b"T", b"t"), (b"Z", b"X")

# A thread cannot run and come to rest again without adding to `sleeps`.
Thread = namedtuple("Thread", "pid state sleeps stop_is_pending")


def answer_name(key: str, question: str, answer: str) -> str:
    return hashlib.blake2s(f"{question} {answer}".encode(), key=bytes.fromhex(key)).hexdigest()


def read_thread(pid: int, number: str) -> Thread:
    with open(f"/proc/{pid}/task/{number}/status", "rb") as lines:
        status = {name: value.strip() for name, _, value in (line.partition(b":") for line in lines)}
    # gVisor does not tell, and no process may be killed for that.
    pending = int(status.get(b"ShdPnd", b"-1"), 16) >> signal.SIGSTOP - 1 & 1
    return Thread(pid, status.get(b"State", b"R")[:1], status.get(b"voluntary_ctxt_switches"), pending)


def all_threads() -> dict[int, Thread]:
    found: dict[int, Thread] = {}
    for pid in {int(name) for name in os.listdir("/proc") if name.isdigit()} - {1}:
        try:
            found |= {int(number): read_thread(pid, number) for number in os.listdir(f"/proc/{pid}/task")}
        except (FileNotFoundError, ProcessLookupError):
            # To end, it had to run.
            found[pid] = Thread(pid, b"R", None, True)
    return found


def newest_pid() -> str:
    """It shows a process that has come and gone between two looks."""
    with open("/proc/loadavg", encoding="ascii") as file:
        return file.read().split()[-1]


def woken(before: dict[int, Thread], now: dict[int, Thread]) -> list[int]:
    """The threads that have shaken off a stop which was sent after `before`."""
    stopping = {thread.pid for thread in now.values() if thread.state in STOPPED or thread.stop_is_pending}
    return [
        number
        for number, thread in now.items()
        if (earlier := before.get(number))
        and thread.state not in DEAD
        and (thread.pid not in stopping or (earlier.state in STOPPED and earlier[:3] != thread[:3]))
    ]


def send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


class Hold:
    def __init__(self, request: str, answers: str, key: str) -> None:
        self.request, self.answers, self.key = request, answers, key
        self.heard: list[str] = []
        self.answered = ""
        self.silence = self.rest = 0.0
        self.holding = self.moved = False
        self.threads: dict[int, Thread] = {}
        self.newest = ""
        self.stopped_before: set[int] = set()
        self.wakings: Counter[int] = Counter()

    @property
    def owes_answer(self) -> bool:
        return self.holding and self.heard[0] != self.answered

    def look(self, seconds: float, spared: set[int]) -> None:
        """Take the next step, `seconds` after the last. The processes in `spared` are never killed."""
        self.listen(seconds)
        if not self.heard or self.silence > LAPSE:
            self.release()
            return
        before, self.threads = self.threads, all_threads()
        earlier, self.newest = self.newest, newest_pid()
        states = {thread.state for thread in self.threads.values()}
        if not self.holding:
            self.stopped_before = {thread.pid for thread in self.threads.values() if thread.state == b"T"}
        elif (before, earlier) == (self.threads, self.newest) and b"R" not in states:
            self.rest += seconds
            if self.owes_answer and (states <= {*STOPPED, *DEAD} or self.rest > PATIENCE):
                self.answer()
            return
        self.holding, self.moved, self.rest = True, True, 0
        send(-1, signal.SIGSTOP)
        for number in woken(before, self.threads):
            self.wakings[number] += 1
            if self.wakings[number] > WAKINGS and (pid := self.threads[number].pid) not in spared:
                send(pid, signal.SIGKILL)

    def listen(self, seconds: float) -> None:
        try:
            with open(self.request, encoding="ascii") as file:
                heard = file.read().split()
        except FileNotFoundError:
            heard = []
        self.heard, self.silence = heard, self.silence + seconds if heard == self.heard else 0

    def answer(self) -> None:
        name = answer_name(self.key, self.heard[0], "moved" if self.moved else "still")
        # On a full disk, it is tried again.
        with contextlib.suppress(OSError):
            folder = os.path.dirname(self.answers)
            if not os.access(folder, os.W_OK | os.X_OK):
                os.chmod(folder, 0o755)
            os.close(os.open(self.answers + name, os.O_CREAT | os.O_EXCL, 0o600))
            self.answered, self.moved = self.heard[0], False

    def release(self) -> None:
        if self.holding:
            # Children first, or a shell would see that its job has been stopped.
            for pid in sorted({thread.pid for thread in all_threads().values()} - self.stopped_before, reverse=True):
                send(pid, signal.SIGCONT)
            self.holding, self.threads = False, {}
            self.wakings.clear()
