"""Where things go in the plot of score by generation."""

from dataclasses import dataclass
from math import ceil

from orchestrator.batch.report.summary import Generation

MAX_LINEAGES = 16


@dataclass(frozen=True)
class Plot:
    """Coordinates in the SVG's own units. There must be a generation."""

    generations: list[Generation]
    width = 960
    height = 290
    left = 52
    right = 940
    top = 26
    bottom = 240

    def x(self, generation: int) -> float:
        first, last = self.generations[0].generation, self.generations[-1].generation
        return round(self.left + (generation - first + 0.5) / (last - first + 1) * (self.right - self.left), 1)

    def y(self, share: float) -> float:
        return round(self.bottom - share * (self.bottom - self.top), 1)

    def labelled(self) -> list[Generation]:
        return self.generations[:: ceil(len(self.generations) / 14)]

    def has_bounds(self) -> bool:
        return any(point.pass_rate.at_most > point.pass_rate.value for point in self.generations)

    def line(self) -> str:
        return self._points({point.generation: point.pass_rate.value for point in self.generations})

    def band(self) -> str:
        highs = self._points({point.generation: point.pass_rate.high for point in self.generations})
        lows = self._points({point.generation: point.pass_rate.low for point in reversed(self.generations)})
        return f"{highs} {lows}"

    def lineages(self) -> list[str]:
        """A line for each lineage, unless there is but one, or too many to tell apart."""
        lanes = sorted({lane for point in self.generations for lane in point.by_lineage})
        return [
            self._points({p.generation: p.by_lineage[lane] for p in self.generations if lane in p.by_lineage})
            for lane in (lanes if 1 < len(lanes) <= MAX_LINEAGES else [])
        ]

    def _points(self, shares: dict[int, float]) -> str:
        return " ".join(f"{self.x(generation)},{self.y(share)}" for generation, share in shares.items())
