"""What the page's figures need beyond the summary."""

import math
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from orchestrator.batch.lineages import DIFF
from orchestrator.batch.records import Attempt, Revision
from orchestrator.batch.report import words
from orchestrator.batch.report.evolution.plot import Plot
from orchestrator.batch.report.evolution.steps import GenerationStep
from orchestrator.batch.report.summary import Run, Summary, reward_of
from orchestrator.files.tree import Tree
from orchestrator.text import one_line, printable

# What the diffs of all generations may add to the page, and what one may.
DIFF_BYTES = 2 << 20
LONGEST_DIFF = 128 << 10


@dataclass(frozen=True)
class Scoreboard:
    run: Run
    summary: Summary

    @property
    def title(self) -> str:
        rate, model = self.summary.headline.pass_rate, self.summary.model
        passed = f": {words.rate(rate)} passed" if rate else ""
        return one_line(self.summary.name) + passed + (f" with {one_line(model, 100)}" if model else "")

    @property
    def plot(self) -> Plot:
        return Plot(self.summary.generations)

    def objective(self, step: GenerationStep) -> str:
        return printable(step.record.objective).strip() if step.record else ""

    def diff(self, step: GenerationStep) -> tuple[list[tuple[str, str]], bool]:
        """Stretches of inert text, each with its style, and whether more follows."""
        limit = min(LONGEST_DIFF, DIFF_BYTES // len(self.summary.evolution))
        if (file := Tree(self.run.folder).open(f"{step.path}/{DIFF}")) is None:
            return [], False
        with file:
            text, is_cut = printable(file.read(limit).decode(errors="replace")), bool(file.read(1))
        lines, in_hunk = [], False
        for line in text.removesuffix("\n").split("\n"):
            in_hunk = line.startswith("@@") or (in_hunk and not line.startswith("diff "))
            lines.append(
                ({"+": "added", "-": "removed", "@": "hunk"}.get(line[:1], "") if in_hunk else "heading", line)
            )
        stretches = groupby(lines, key=lambda pair: pair[0])
        return [(style, "".join(f"{line}\n" for _, line in same)) for style, same in stretches], is_cut


def row_marks(run: Run, attempt: Attempt) -> dict[str, Any]:
    """What the table of tasks shows of an attempt's score."""
    reward = reward_of(attempt) if run.has_rewards else None
    marks = {"held out": attempt.held_out, "replaced": attempt.attempt in run.manifest.withdrawn}
    marks |= {revision.value: attempt.revision is revision for revision in Revision}
    return {
        "reward": float(words.reward(reward)) if reward is not None and math.isfinite(reward) else None,
        "earlier": not run.is_current(attempt) or None,
        "marks": [mark for mark, applies in marks.items() if applies],
    }
