"""Measures the disk usage of 100 generations: `python scripts/bench/generations.py RUN CLONE OUT`.

RUN is an evolve run of CLONE with at least three generations. Each round replays the changes that its last task and
cycle made to the data root, with random bytes: it creates as many files and directories, appends as much to each log,
and rewrites each modified file with the same growth. It then saves the lineage in OUT, as a lane does.
"""

import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

from orchestrator import IsolatedServer, Snapshot
from orchestrator.batch.evolve.checkpoint import Checkpoint
from orchestrator.batch.evolve.generations import Generations
from orchestrator.sandbox.data_root import OWNER

GENERATION_COUNT = 100


def measure_disk_usage_mb(path: Path) -> float:
    du_output = subprocess.check_output(["du", "-sk", path])
    size_kib = int(du_output.split()[0])
    return size_kib * 1024 / 1e6


def replay_changes(old_root: Path, new_root: Path, data_root: Path, generation: int) -> None:
    """Apply changes of the same sizes as those from `old_root` to `new_root` to `data_root`, with random content."""
    relative_paths = sorted(path.relative_to(new_root) for path in new_root.rglob("*") if path.is_file())
    for path in relative_paths:
        new_content = (new_root / path).read_bytes()
        if not (old_root / path).exists():
            prefixes = [*reversed(path.parents), path]
            first_new_prefix = next(prefix for prefix in prefixes if not (old_root / prefix).exists())
            target = data_root / f"{first_new_prefix}-{generation}" / path.relative_to(first_new_prefix)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(os.urandom(len(new_content)))
            continue
        old_content = (old_root / path).read_bytes()
        if old_content == new_content:
            continue
        target = data_root / path
        added_bytes = max(0, len(new_content) - len(old_content))
        if new_content.startswith(old_content):
            with target.open("ab") as log:
                log.write(os.urandom(added_bytes))
        else:
            # Hexadecimal, so that a git ref still contains a commit hash.
            size = target.stat().st_size + added_bytes
            target.write_text(secrets.token_hex(size)[: size - 1] + "\n")


def main(run_directory: Path, clone: Path, output_directory: Path) -> None:
    generations_directory = Generations(run_directory, 0).path(0).parent
    *_, previous_snapshot, last_snapshot = Snapshot.all(folder=generations_directory)
    old_root = previous_snapshot.copy_data(output_directory / "old")
    new_root = last_snapshot.copy_data(output_directory / "new")
    generations = Generations(output_directory, 0)
    checkpoint = Checkpoint(generations.lineage)
    data_root = last_snapshot.copy_data(checkpoint.data_root)
    (data_root / OWNER).touch()
    server = IsolatedServer(clone, data_root)
    start_time = time.monotonic()
    for number in range(GENERATION_COUNT):
        replay_changes(old_root, new_root, data_root, number)
        checkpoint.save(f"attempt-{number}")
        generations.keep(number, server)
    last_generation = generations.path(GENERATION_COUNT - 1)
    plain_mb = measure_disk_usage_mb(data_root) + measure_disk_usage_mb(last_generation / "source")
    elapsed = time.monotonic() - start_time
    print(f"{GENERATION_COUNT} generations in {elapsed:.0f} s; the last as plain files: {plain_mb:.0f} MB")
    paths = {
        "the last": last_generation,
        "all": last_generation.parent,
        "with data and checkpoint": generations.lineage,
    }
    for label, path in paths.items():
        size_mb = measure_disk_usage_mb(path)
        print(f"{label}: {size_mb:.0f} MB, {size_mb / plain_mb:.2f} times that")


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
