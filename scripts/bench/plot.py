"""Plots the samples that `peers.py` wrote: python scripts/bench/plot.py docs/performance.svg FIGURES.json..."""

import json
import statistics
import sys
from pathlib import Path

from matplotlib import pyplot

PANELS = ("cold start, s", "tasks a minute, 0 s model", "tasks a minute, 2 s model")
ORCHESTRATOR_COLOR = "#1f6feb"
PEER_COLOR = "#9aa4b2"


def main(output_path, *input_paths):
    samples = {}
    for input_path in input_paths:
        samples |= json.loads(Path(input_path).read_text())
    pyplot.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    figure, axes = pyplot.subplots(1, len(PANELS), figsize=(10, 3), sharey=True, layout="constrained")
    names = sorted(samples[PANELS[1]], key=lambda name: -statistics.median(samples[PANELS[0]][name]))
    for panel, title in zip(axes, PANELS, strict=True):
        for row, name in enumerate(names):
            values = samples[title][name]
            median = statistics.median(values)
            error_bar = [[median - min(values)], [max(values) - median]]
            color = ORCHESTRATOR_COLOR if name == "orchestrator" else PEER_COLOR
            panel.barh(row, median, xerr=error_bar, color=color, ecolor="#444")
            panel.annotate(f" {median:.3g}", (max(values), row), va="center")
        direction = "less" if title.endswith(", s") else "more"
        panel.set_title(f"{title}\n({direction} is better)", fontsize=9)
        panel.set_yticks(range(len(names)), names)
        panel.margins(x=0.15)
        panel.spines[["top", "right"]].set_visible(False)
    metadata = {"Date": None, "Creator": None} if output_path.endswith(".svg") else None
    figure.savefig(output_path, metadata=metadata)


if __name__ == "__main__":
    main(*sys.argv[1:])
