"""Interleaves the contenders of a benchmark, and records and prints their samples."""

import json
import random
import statistics
from collections import defaultdict

import click

ORCHESTRATOR = "orchestrator"


class Samples:
    """Values by metric and contender. `output_path` is rewritten after every sample, so a failed run loses none."""

    def __init__(self, output_path):
        self.output_path = output_path
        self.values = defaultdict(lambda: defaultdict(list))
        self._rng = random.Random(0)

    def iter_interleaved(self, contenders, rounds):
        """Yield every (name, contender) pair once per round, in a shuffled order."""
        for _ in range(rounds):
            yield from self._rng.sample(sorted(contenders.items()), len(contenders))

    def record_value(self, metric, name, value):
        self.values[metric][name].append(value)
        if self.output_path:
            self.output_path.write_text(json.dumps(self.values, indent=1))

    def print_summary(self):
        for metric, values_by_name in self.values.items():
            click.echo(f"\n{metric}: median (min to max)")
            medians = {name: statistics.median(values) for name, values in values_by_name.items()}
            baseline = medians.get(ORCHESTRATOR, 0)
            for name in sorted(medians, key=medians.get):
                values = values_by_name[name]
                median = medians[name]
                spread = f"{min(values):.3f} to {max(values):.3f}; {len(values)} samples"
                ratio = ""
                if name != ORCHESTRATOR and median > 0 and baseline > 0:
                    ratio = f"  {median / baseline:.2f}x {ORCHESTRATOR}; {ORCHESTRATOR} is {baseline / median:.2f}x"
                click.echo(f"  {name:34} {median:9.3f}  ({spread}){ratio}")
