"""Compares each plug-in with its tool's own Docker back end, then times many environments from one event loop.

    python scripts/bench/plugins.py [inspect] [harbor] [loop]

A plug-in is a module `NAME_plugin.py` in this directory, with `async def main(sample_count, command_count)`. It is
skipped if its tool is not installed. Each tool's Docker back end needs `docker compose`.
"""

import asyncio
import importlib
import statistics
import time
from collections import defaultdict
from pathlib import Path

import click

from orchestrator import Options, aio
from orchestrator.image.base import base_image

PLUGINS = sorted(path.stem.removesuffix("_plugin") for path in Path(__file__).parent.glob("*_plugin.py"))
TARGET_SPEEDUPS = {"a command": 5, "start and stop": 3, "start": None, "stop": None}
TIMER_INTERVAL = 0.01


async def measure_duration(awaitable):
    """Return the seconds that `awaitable` took, and its result."""
    start_time = time.perf_counter()
    result = await awaitable
    return time.perf_counter() - start_time, result


async def compare_contenders(contenders, sample_count):
    """Run the contenders in turn, and print a table of their median durations.

    Args:
        contenders: Coroutine functions by name, with orchestrator last. Each takes one sample, and returns the start
            duration, the stop duration and a list of command durations, in seconds.
        sample_count: The number of rounds after the warm-up.
    """
    durations = defaultdict(list)
    for round_index in range(sample_count + 1):
        for name, take_sample in contenders.items():
            start_seconds, stop_seconds, command_seconds = await take_sample()
            # The first round only warms caches.
            if round_index == 0:
                continue
            durations["a command", name].extend(command_seconds)
            durations["start and stop", name].append(start_seconds + stop_seconds)
            durations["start", name].append(start_seconds)
            durations["stop", name].append(stop_seconds)
    print(f"| Median | {' | '.join(contenders)} | Ratio | Goal |")
    print("|---" * (len(contenders) + 3) + "|")
    for metric, target_speedup in TARGET_SPEEDUPS.items():
        medians_ms = [1000 * statistics.median(durations[metric, name]) for name in contenders]
        median_cells = [f"{median:,.1f} ms" for median in medians_ms]
        ratio_cell = f"{medians_ms[0] / medians_ms[-1]:.1f}x" if len(medians_ms) > 1 else ""
        target_cell = f"{target_speedup}x" if target_speedup else ""
        cells = [metric, *median_cells, ratio_cell, target_cell]
        print(f"| {' | '.join(cells)} |")


async def measure_event_loop(environment_count, command_count):
    """Run `environment_count` environments concurrently, while a 10 ms timer measures the event loop's lag."""
    options = Options(quiet=True)
    loop_lags = []
    image = base_image(options.state)
    environments = [aio.Environment(image, options) for _ in range(environment_count)]

    async def record_loop_lag():
        while True:
            sleep_seconds, _ = await measure_duration(asyncio.sleep(TIMER_INTERVAL))
            loop_lags.append(sleep_seconds - TIMER_INTERVAL)

    async def run_commands(environment):
        for _ in range(command_count):
            result = await environment.exec(["echo", environment.name])
            assert result.stdout == f"{environment.name}\n"

    async def run_on_all(action):
        async with asyncio.TaskGroup() as tasks:
            for environment in environments:
                tasks.create_task(action(environment))

    async with environments[0]:
        lag_monitor = asyncio.create_task(record_loop_lag())
    try:
        start_seconds, _ = await measure_duration(run_on_all(aio.Environment.start))
        command_seconds, _ = await measure_duration(run_on_all(run_commands))
        sleep_seconds, _ = await measure_duration(run_on_all(lambda environment: environment.exec(["sleep", "1"])))
    finally:
        stop_seconds, _ = await measure_duration(run_on_all(aio.Environment.stop))
    lag_monitor.cancel()
    median_lag_ms = 1000 * statistics.median(loop_lags)
    max_lag_ms = 1000 * max(loop_lags)
    print(f"| {environment_count} environments from one loop | |")
    print("|---|---|")
    print(f"| Start all | {start_seconds:.1f} s |")
    print(f"| Commands a second | {environment_count * command_count / command_seconds:,.0f} |")
    print(f"| `sleep 1` in all | {sleep_seconds:.2f} s |")
    print(f"| Stop all | {stop_seconds:.1f} s |")
    print(f"| Event loop lag: median, max | {median_lag_ms:.1f}, {max_lag_ms:.0f} ms |")


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice([*PLUGINS, "loop"]))
@click.option("--samples", "sample_count", default=5, show_default=True)
@click.option("--commands", "command_count", default=20, show_default=True, help="Commands in each sample.")
@click.option("--environments", "environment_count", default=64, show_default=True)
def main(parts, sample_count, command_count, environment_count):
    for part in parts or (*PLUGINS, "loop"):
        print(f"\n## {part}\n")
        if part == "loop":
            asyncio.run(measure_event_loop(environment_count, command_count))
            continue
        try:
            module = importlib.import_module(f"{part}_plugin")
        except ModuleNotFoundError as error:
            print(f"Skipped: {error.name} is not installed.")
        else:
            asyncio.run(module.main(sample_count, command_count))


if __name__ == "__main__":
    main()
