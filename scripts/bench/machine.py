"""Linux's counters for the whole machine. They include the engine and every helper, so nothing else may be running."""

import os
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

DROP_CACHES = Path("/proc/sys/vm/drop_caches")
# MemFree would be simpler, but it excludes the free pages on per-CPU lists, which can total hundreds of MiB.
_MEMINFO_FIELDS = {
    "processes": ("Active(anon)", "Inactive(anon)", "Unevictable"),
    "file cache": ("Active(file)", "Inactive(file)"),
    "kernel": ("Slab", "PageTables", "VmallocUsed", "Percpu"),
}


def read_memory_usage():
    """Return the used memory in MiB, by category."""
    kib_by_field = {}
    for line in Path("/proc/meminfo").read_text().splitlines():
        label, size, *_ = line.split()
        kib_by_field[label.removesuffix(":")] = int(size)
    return {category: sum(kib_by_field[name] for name in names) / 1024 for category, names in _MEMINFO_FIELDS.items()}


def drop_page_cache():
    os.sync()
    DROP_CACHES.write_text("3")


def _read_cpu_seconds():
    """Return the busy and the idle CPU-seconds since boot. Steal time counts as neither."""
    counters = Path("/proc/stat").read_text().split()[1:8]
    user, nice, system, idle, iowait, irq, softirq = map(int, counters)
    ticks_per_second = os.sysconf("SC_CLK_TCK")
    busy_ticks = user + nice + system + irq + softirq
    idle_ticks = idle + iowait
    return busy_ticks / ticks_per_second, idle_ticks / ticks_per_second


@dataclass
class Usage:
    seconds: float = 0
    cpu_seconds: float = 0
    cpu_utilization: float = 0
    added_mib: list = field(default_factory=list)


@contextmanager
def measure_usage():
    """Yield the machine's `Usage` during the block. Memory is sampled every 0.2 s, relative to its initial value."""
    usage = Usage()
    stop_event = threading.Event()
    baseline_mib = sum(read_memory_usage().values())

    def record_memory_usage():
        while not stop_event.wait(0.2):
            used_mib = sum(read_memory_usage().values())
            usage.added_mib.append(used_mib - baseline_mib)

    sampler = threading.Thread(target=record_memory_usage)
    start_time = time.perf_counter()
    busy_before, idle_before = _read_cpu_seconds()
    sampler.start()
    try:
        yield usage
    finally:
        stop_event.set()
        sampler.join()
    usage.seconds = time.perf_counter() - start_time
    busy_after, idle_after = _read_cpu_seconds()
    usage.cpu_seconds = busy_after - busy_before
    usage.cpu_utilization = usage.cpu_seconds / (usage.cpu_seconds + idle_after - idle_before)
