"""The arithmetic of a score. Every interval is at 95%."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from math import comb, fsum, sqrt
from statistics import NormalDist, fmean
from typing import NamedTuple

_Z = NormalDist().inv_cdf(0.975)
# Above this variance, the normal curve is as good as the exact distribution, whose cost grows with its width.
_EXACT_VARIANCE = 100
_NEGLIGIBLE = 1e-18


class Score(NamedTuple):
    """Of one task's repeats: those that passed, those with a score, and those that have none yet."""

    passed: int
    rated: int
    unscored: int = 0

    @property
    def share(self) -> float:
        return self.passed / self.rated

    @property
    def worst(self) -> "Score":
        return Score(self.passed, self.rated + self.unscored)

    @property
    def best(self) -> "Score":
        return Score(self.passed + self.unscored, self.rated + self.unscored)


@dataclass(frozen=True)
class Estimate:
    """A `value` that was measured on a number of `tasks`, with a 95% confidence interval from `low` to `high`."""

    value: float
    low: float
    high: float
    tasks: int


@dataclass(frozen=True)
class Rate(Estimate):
    """A pass rate. `value` assumes that unscored tasks fail, and `at_most` that they pass. The interval covers both."""

    at_most: float


def pass_rate(scores: Collection[Score]) -> Rate | None:
    if not scores:
        return None
    worst, best = _wilson([score.worst for score in scores]), _wilson([score.best for score in scores])
    return Rate(worst.value, min(worst.low, best.low), max(worst.high, best.high), worst.tasks, best.value)


def _wilson(scores: Collection[Score]) -> Estimate:
    """The mean of the tasks' own rates, with Wilson's interval at the effective sample size.

    Repeats of a task tend to agree, so counting each as a sample would claim too much. The effective size runs from
    the number of tasks, when repeats always agree, to the number of attempts.
    """
    tasks = len(scores)
    rate = fmean(score.share for score in scores)
    widest = rate * (1 - rate)
    # Two imagined tasks of the widest spread keep a few look-alike tasks from giving a variance of 0.
    spread = (fsum((score.share - rate) ** 2 for score in scores) + 2 * widest) / (tasks + 2)
    size = min(tasks * widest / spread, sum(score.rated for score in scores)) if widest else tasks
    centre = (rate + _Z**2 / (2 * size)) / (1 + _Z**2 / size)
    half = _Z * sqrt(widest / size + _Z**2 / (4 * size**2)) / (1 + _Z**2 / size)
    return Estimate(rate, max(0.0, min(rate, centre - half)), min(1.0, max(rate, centre + half)), tasks)


def pass_at(k: int, scores: Iterable[Score]) -> float | None:
    """The unbiased chance of a pass in `k` tries, over the tasks that have had as many."""
    chances = [1 - comb(rated - passed, k) / comb(rated, k) for passed, rated, _ in scores if rated >= k]
    return fmean(chances) if chances else None


def paired_change(changes: Collection[float]) -> Estimate | None:
    """The mean change per task, with Agresti and Min's interval for matched pairs."""
    if not changes:
        return None
    # Two imagined tasks: half a gain, half a loss, and one unchanged.
    size = len(changes) + 2
    centre = fsum(changes) / size
    half = _Z * sqrt(((fsum(change**2 for change in changes) + 1) / size - centre**2) / size)
    mean = fmean(changes)
    return Estimate(mean, max(-1.0, min(mean, centre - half)), min(1.0, max(mean, centre + half)), len(changes))


def paired_test(pairs: Iterable[tuple[Score, Score]]) -> tuple[float, float]:
    """The passes that the second run has over its fair share, and the two-sided chance of so uneven a split.

    If two runs are equally good, a task's passes fall on its repeats in either at random. This is the exact form of
    the Cochran-Mantel-Haenszel test, with a stratum for each task. Without repeats it is the sign test.
    """
    tasks: Counter[tuple[int, int, int]] = Counter()
    seen = 0
    for first, second in pairs:
        tasks[first.rated, second.rated, first.passed + second.passed] += 1
        seen += second.passed
    excess = seen - fsum(n * b * passes / (a + b) for (a, b, passes), n in tasks.items())
    variance = fsum(
        n * a * b * passes * (a + b - passes) / ((a + b) ** 2 * (a + b - 1)) for (a, b, passes), n in tasks.items()
    )
    if variance > _EXACT_VARIANCE:
        return excess, min(1.0, 2 * NormalDist().cdf((0.5 - abs(excess)) / sqrt(variance)))
    chances = {0: 1.0}
    for (a, b, passes), n in tasks.items():
        ways = range(max(0, passes - a), min(b, passes) + 1)
        if len(ways) == 1:
            seen -= n * ways[0]
            continue
        own = {k: p for k in ways if (p := comb(b, k) * comb(a, passes - k) / comb(a + b, passes)) > _NEGLIGIBLE}
        for _ in range(n):
            chances = _of_sum(chances, own)
    tails = fsum(p for k, p in chances.items() if k <= seen), fsum(p for k, p in chances.items() if k >= seen)
    return excess, min(1.0, 2 * min(tails))


def _of_sum(one: dict[int, float], other: dict[int, float]) -> dict[int, float]:
    total: dict[int, float] = {}
    for x, p in one.items():
        for y, q in other.items():
            total[x + y] = total.get(x + y, 0) + p * q
    return {value: chance for value, chance in total.items() if chance > _NEGLIGIBLE}
