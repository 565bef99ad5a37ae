"""The launcher's eyes on a container's limits: its own cgroup, and what it has put on the disk."""

from __future__ import annotations

import contextlib
import os
import stat
import threading
import time
from collections.abc import Iterator

# No file counts for less, or millions of empty ones could use up the disk's inodes unseen.
BLOCK = 4096
# Each level holds two descriptors while it is listed, and a container may have only 1,024.
MAX_DEPTH = 400
RESERVE = 1 << 30
RECOUNT_SECONDS = 300
CLEARING_SECONDS = 10
SETUID = stat.S_ISUID | stat.S_ISGID
# Bytes a second. A small limit is counted again as often as such a writer could use it up.
MODEST_RATE = 32 << 20
FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
COUNTERS = {
    "memory": ("oom_kill", "memory.events", "memory/memory.oom_control"),
    "pids": ("max", "pids.events", "pids/pids.events"),
}


class Cgroup:
    """Version 2 has its files side by side; version 1 has a folder for each controller."""

    def __init__(self, root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> None:
        self.root = root
        # They are read twenty times a second, so they stay open.
        self.files: dict[str, int | None] = {}
        # Without a cgroup namespace, version 2 shows the host's whole hierarchy.
        with contextlib.suppress(OSError), open(membership, encoding="utf-8") as lines:
            own = next((root + line[3:].strip() for line in lines if line.startswith("0::")), root)
            self.root = own if os.path.isdir(own) else root

    def words(self, *names: str) -> list[str]:
        """The words of those of these files that exist."""
        found: list[str] = []
        for name in names:
            if name not in self.files:
                path = f"{self.root}/{name}"
                self.files[name] = os.open(path, os.O_RDONLY) if os.path.exists(path) else None
            if (file := self.files[name]) is not None:
                found += os.pread(file, 4096, 0).decode().split()
        return found

    def limit(self, *names: str) -> float:
        """A number, or a quota over its period. No file, `max` and -1 all mean that there is no limit."""
        value, period, *_ = *(self.words(*names) or ["max"]), "1"
        return int(value) / int(period) if value.isdigit() else float("inf")

    def unenforced(self, wanted: dict[str, float]) -> list[str]:
        found = {
            "memory": self.limit("memory.max", "memory/memory.limit_in_bytes"),
            "cpus": self.limit("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"),
            "pids": self.limit("pids.max", "pids/pids.max"),
        }
        return [name for name, value in wanted.items() if found[name] > value * 1.01]

    def breaches(self, limit: str) -> int:
        key, *names = COUNTERS[limit]
        words = self.words(*names)
        return int(words[words.index(key) + 1]) if key in words else 0


def open_files() -> Iterator[os.stat_result]:
    """What the container's processes hold open, deleted or not. The launcher's files have a bound of their own."""
    for pid in set(filter(str.isdigit, os.listdir("/proc"))) - {"1"}:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            for number in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    found = os.stat(f"/proc/{pid}/fd/{number}")
                    if stat.S_ISREG(found.st_mode):
                        yield found


def is_sealed(parent: str, name: str, found: os.stat_result) -> bool:
    """Most of an image's files lie in /usr, where only its owner can write."""
    return (parent, name) == ("/", "usr") and found.st_uid != os.getuid()


def files_in(name: str, parent: int | None = None, depth: int = 0, *, clear: int = 0) -> Iterator[os.stat_result]:
    """A folder and all below it on the same file system. The bits `clear` are taken from each file's mode."""
    if depth > MAX_DEPTH:
        raise RecursionError
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        top = os.stat(name, dir_fd=parent, follow_symlinks=False)
        yield top
        # A task's folders are ours too, so it cannot hide one behind its mode.
        if locked := stat.S_ISDIR(top.st_mode) and top.st_mode & 0o500 != 0o500:
            os.chmod(name, top.st_mode | 0o500, dir_fd=parent)
        folder = os.open(name, FOLDER, dir_fd=parent)
        try:
            for child in os.listdir(folder):
                with contextlib.suppress(FileNotFoundError):
                    found = os.stat(child, dir_fd=folder, follow_symlinks=False)
                    if not stat.S_ISDIR(found.st_mode):
                        if found.st_mode & clear:
                            with contextlib.suppress(PermissionError):
                                os.chmod(child, found.st_mode & ~clear, dir_fd=folder)
                        yield found
                    elif found.st_dev == top.st_dev and not is_sealed(name, child, found):
                        yield from files_in(child, folder, depth + 1, clear=clear)
        finally:
            # A check may test the mode.
            if locked and os.fstat(folder).st_mode == top.st_mode | 0o500:
                os.fchmod(folder, top.st_mode)
            os.close(folder)


def written(roots: list[str], since_ns: int, enough: float) -> float:
    """The bytes on the disk of files made or changed since then. The count ends once it is over `enough`.

    A change time cannot be forged, and going by it spares a count of the image and the data root at every start.
    """
    devices = {os.stat(root).st_dev for root in roots}
    seen = set()
    total = 0
    try:
        # Open files first: whatever is filling the disk right now is among them.
        for files in open_files(), *map(files_in, roots):
            for found in files:
                if found.st_ctime_ns >= since_ns and found.st_dev in devices and (key := found[1:3]) not in seen:
                    seen.add(key)
                    total += max(found.st_blocks * 512, BLOCK)
                    if total > enough:
                        return total
    except RecursionError:
        return float("inf")
    return total


class Disk:
    """Counting files is dear, so it waits until the free space has fallen by as much as the limit still allows."""

    def __init__(self, roots: list[str], limit: int, since_ns: int) -> None:
        self.roots, self.limit, self.since_ns = roots, limit, since_ns
        self.free: dict[str, int] = {}
        self.fallen = 0
        self.moved = False
        self.used = 0.0
        self.allowed = float(limit)
        self.counted = time.monotonic()
        self.verdict = ""
        self.due = threading.Event()
        # Started now, since a task may use up the process limit later.
        threading.Thread(target=self.count, daemon=True).start()

    def look(self) -> str:
        """`disk` if the container is over its limit, `room` if it must stop for the host's sake, or ""."""
        allowed = self.limit
        for root in self.roots:
            disk = os.statvfs(root)
            room, reserve = disk.f_bavail * disk.f_frsize, min(RESERVE, disk.f_blocks * disk.f_frsize // 5)
            if room < reserve // 8 or (disk.f_files and disk.f_favail < 256):
                return "room"
            # Those who have written much stop first, so that the others can go on.
            if room < reserve:
                allowed = min(allowed, reserve // 4)
            free = room + disk.f_favail * BLOCK
            self.fallen += max(0, self.free.get(root, free) - free)
            self.moved |= self.free.get(root, free) != free
            self.free[root] = free
        self.allowed = allowed
        # Space that something else frees at the same moment can hide a fall.
        stale = self.moved and time.monotonic() > self.counted + min(RECOUNT_SECONDS, 1 + allowed / MODEST_RATE)
        if stale or self.used > allowed or self.fallen > max(allowed - self.used, allowed / 16):
            self.due.set()
        return self.verdict

    def count(self) -> None:
        while not self.verdict and self.due.wait():
            began, allowed, self.fallen, self.moved = time.monotonic(), self.allowed, 0, False
            try:
                self.used = written(self.roots, self.since_ns, allowed)
            except (OSError, MemoryError) as error:
                self.verdict = f"blind {type(error).__name__}"
            if self.used > allowed:
                self.verdict = "disk" if allowed == self.limit else "room"
            self.counted = time.monotonic()
            time.sleep(min(self.counted - began, 1))
            self.due.clear()


class Watch:
    def __init__(self, roots: list[str], disk: int, notes: str, since_ns: int) -> None:
        self.cgroup, self.disk, self.notes = Cgroup(), Disk(roots, disk, since_ns), notes
        self.counts = dict.fromkeys(COUNTERS, 0)
        self.last_breach: dict[str, float] = {}

    def look(self) -> str:
        """Note each new breach of the cgroup's limits. Returns the limit at which the container must stop, if any."""
        for limit, known in self.counts.items():
            if (count := self.cgroup.breaches(limit)) > known:
                self.counts[limit], self.last_breach[limit] = count, time.monotonic()
                self.note(self.notes + limit)
        return self.disk.look()

    def note(self, path: str) -> None:
        """The controller reads only the time. Nothing is opened, since a task may have put a FIFO there."""
        if self.notes:
            with contextlib.suppress(OSError):
                os.mknod(path)
            with contextlib.suppress(OSError):
                os.utime(path, follow_symlinks=False)

    def clear_setuid(self) -> None:
        """In the first root, which is the caller's folder. The others lie where no other user of the host can reach."""
        deadline = time.monotonic() + CLEARING_SECONDS
        with contextlib.suppress(OSError, RecursionError):
            for _ in files_in(self.disk.roots[0], clear=SETUID):
                if time.monotonic() > deadline:
                    break

    def blame(self, exit_code: int) -> str:
        """The limit that has just ended a program, if one has."""
        recent = [limit for limit, moment in self.last_breach.items() if time.monotonic() < moment + 1]
        if exit_code == 137 and "memory" in recent:
            return "memory"
        return "pids" if exit_code and "pids" in recent else ""
