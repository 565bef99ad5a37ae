"""Times `orchestrator view` on a large run, in Chromium: `python -m scripts.bench.viewer [ATTEMPTS [TURNS]]`.

Each trajectory has a system prompt of 600 KB, as Ouroboros' has, and 2 KB of output and a safety call at each turn.
The attempts share one file through hard links, so all reading is from the page cache.
"""

import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from orchestrator.batch.records import Evidence
from orchestrator.batch.report import write_reports
from orchestrator.ouroboros.prompts import OUROBOROS
from orchestrator.trajectory.atif import keep_trajectory
from tests.batch.report.runs import attempt, write_run
from tests.support.browser import chromium
from tests.support.calls import Calls
from tests.support.files import evidence_path

ROUNDS = 5
WAIT_FOR_PAINT = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def measure_action(label: str, action: Callable[[], object], rounds: int = 1) -> None:
    durations = []
    for _ in range(rounds):
        start_time = time.perf_counter()
        action()
        durations.append(time.perf_counter() - start_time)
    summary = f"{label}: {statistics.median(durations):.2f} s"
    if rounds > 1:
        summary += f" (max {max(durations):.2f})"
    print(summary)


def make_run(root: Path, attempt_count: int = 2000, turn_count: int = 200) -> Path:
    rng = random.Random(0)

    def generate_text(line_count: int) -> str:
        return "".join(f"src/part_{rng.getrandbits(32):08x}.py:12: a line of the output\n" for _ in range(line_count))

    tool_calls = [(f"grep {turn}", generate_text(43)) for turn in range(turn_count - 1)]
    calls = Calls().work("Fix it", tool_calls, system=generate_text(13_000))
    safety_prompt = "You are a security supervisor. " * 280
    for turn in range(turn_count - 1):
        calls.ask(safety_prompt, f"Proposed tool call: grep {turn}\n{generate_text(25)}", "SAFE")
    calls_path = root / Evidence.CALLS
    calls_path.write_bytes(bytes(calls))
    trajectory_path = root / Evidence.TRAJECTORY
    measure_action("write a trajectory", lambda: keep_trajectory(trajectory_path, calls_path, OUROBOROS, ""), ROUNDS)
    print(f"  of {trajectory_path.stat().st_size / 1e6:.1f} MB")
    records = [attempt(f"task-{number}", "passed" if number % 3 else "failed") for number in range(attempt_count)]
    run_directory = write_run(root / "run", records)
    for record, _ in records:
        link = evidence_path(run_directory, record, Evidence.TRAJECTORY)
        link.parent.mkdir(parents=True)
        link.hardlink_to(trajectory_path)
    return run_directory


def measure_viewer(run_directory: Path) -> None:
    command = [Path(sys.executable).with_name("orchestrator"), "view", run_directory]
    with chromium() as browser, subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as viewer:
        url_lines: list[str] = []

        def open_run() -> None:
            browser.open(url_lines[0].strip())
            browser.js(WAIT_FOR_PAINT)

        def open_attempt() -> None:
            browser.press("Escape")
            browser.click("#table tbody button")
            browser.wait("document.querySelector('dialog[open] .turn')")
            browser.js(WAIT_FOR_PAINT)

        def search_run(text: str, end_condition: str) -> None:
            browser.js(f"document.getElementById('query').value = '{text}'; document.getElementById('query').focus()")
            browser.press("Enter")
            browser.wait(end_condition)

        try:
            measure_action("start the command", lambda: url_lines.append(viewer.stdout.readline()))
            measure_action("open the run", open_run, ROUNDS)
            measure_action("open an attempt", open_attempt, ROUNDS)
            heap_bytes = browser.call("Runtime.getHeapUsage")["usedSize"]
            print(f"  JavaScript heap: {heap_bytes / 2**20:.0f} MiB")
            browser.press("Escape")
            status = "document.getElementById('searched').textContent"
            measure_action(
                "search, to the first results", lambda: search_run("grep 7", f"{status}.startsWith('Found')")
            )
            measure_action(
                "search, with no result", lambda: search_run("nowhere", f"/^Found in 0 of [0-9]/.test({status})")
            )
            process_status = Path(f"/proc/{viewer.pid}/status").read_text()
            peak_kib = int(re.search(r"VmHWM:\s+(\d+)", process_status)[1])
            print(f"the viewer's peak memory: {peak_kib / 1024:.0f} MiB")
        finally:
            viewer.terminate()
    measure_action("write the reports", lambda: write_reports(run_directory))
    print(f"  report.html has {(run_directory / 'report.html').stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    counts = [int(argument) for argument in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as temp_directory:
        measure_viewer(make_run(Path(temp_directory), *counts))
