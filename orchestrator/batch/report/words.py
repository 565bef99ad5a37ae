"""Figures as people read them, the same on the page, in Markdown and on a terminal."""

from collections import Counter
from collections.abc import Callable
from itertools import pairwise

from orchestrator.batch.records import Outcome, Revision
from orchestrator.batch.report.comparison import Comparison
from orchestrator.batch.report.evolution.steps import GenerationStep
from orchestrator.batch.report.revised import RevisedScore
from orchestrator.batch.report.stats import Estimate, Rate
from orchestrator.batch.report.summary import Figures, Gate, Summary
from orchestrator.network.calls import ModelUse
from orchestrator.text import one_line

MODELS_SHOWN = 10
REWARDS_SHOWN = 10
IDS_SHOWN = 6


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def percent(share: float) -> str:
    # One failure in 10,000 must not round to a perfect score.
    return f"{min(max(share, 0.001), 0.999) if 0 < share < 1 else share:.1%}".replace(".0%", "%")


def interval(estimate: Estimate) -> str:
    return f"{percent(estimate.low)} to {percent(estimate.high)}"


def between(least: float, most: float) -> str:
    return percent(least) if least == most else f"{percent(least)} to {percent(most)}"


def rate(of: Rate) -> str:
    """A range while some tasks have no score."""
    return between(of.value, of.at_most)


def passes(summary: Figures) -> str:
    unscored = f", {summary.unscored:,} without a score" if summary.unscored else ""
    return f"{summary.passed:,} of {summary.rated + summary.unscored:,}{unscored}"


def rate_label(summary: Summary) -> str:
    return "Held-out pass rate" if summary.held_out else "Pass rate"


def score(of: Figures) -> str:
    found = of.pass_rate
    return f"{rate(found)} ({passes(of)}; 95% interval {interval(found)})" if found else "none (no task has a check)"


def last_generations(summary: Summary) -> str:
    last = list(summary.last_generations.values())
    return f"generation {last[0]}" if len(last) == 1 else f"the last generations of {count(len(last), 'lineage')}"


def reward(value: float | None) -> str:
    if value is None:
        return ""
    # As with a rate, a shortfall must not round to a perfect score.
    return f"{min(value, 0.999) if value < 1 else value:z.{3 if abs(value) < 1 else 6}g}"


def mean_reward(of: Figures, quote: Callable[[str], str] = str) -> str:
    named = [f"{quote(one_line(name, 40))} {reward(value)}" for name, value in of.rewards.items()]
    notes = [f"of the {of.rated:,} with a score"] * bool(of.unscored) + named[:REWARDS_SHOWN]
    return reward(of.reward) + (f" ({', '.join(notes)})" if notes else "")


def outcomes(summary: Summary) -> dict[str, int]:
    """Of the run's own tasks and its held-out ones together."""
    parts = [summary, *filter(None, [summary.held_out])]
    counts = {outcome.value: sum(part.outcomes[outcome] for part in parts) for outcome in Outcome}
    return counts | {"not run": sum(part.not_run for part in parts)}


def revisions(summary: Summary) -> dict[str, str]:
    """A labelled line for what was rescored, and one for what was redone."""
    lines = {}
    for revision in Revision:
        if scores := [each for each in summary.revised if revision in each.revisions]:
            moves = Counter(f"{each.was} to {each.now}" for each in scores if each.was is not each.now)
            moved = ", ".join(f"{number:,} from {move}" for move, number in moves.most_common())
            lines[revision.capitalize()] = f"{count(len(scores), 'score')}; {moved or 'no outcome changed'}"
    return lines


def revised(of: RevisedScore) -> str:
    sides = (of.was, of.reward_was), (of.now, of.reward_now)
    was, now = (outcome + ("" if given is None else f" (reward {reward(given)})") for outcome, given in sides)
    return f"{' and '.join(of.revisions)}, {f'still {now}' if was == now else f'from {was} to {now}'}"


def revised_first(summary: Summary) -> list[RevisedScore]:
    """Those whose outcome has changed come first."""
    return sorted(summary.revised, key=lambda each: each.was is each.now)


def gate(of: Gate) -> str:
    return f"{'passed' if of.passed else 'failed'}: {'; '.join(of.reasons)}"


def some(names: list[str], quote: Callable[[str], str] = str, most: int = IDS_SHOWN) -> str:
    rest = len(names) - most
    return ", ".join(quote(one_line(name, 60)) for name in names[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def step_name(step: GenerationStep, summary: Summary) -> str:
    several = summary.evolution[0].lineage != summary.evolution[-1].lineage
    return f"Lineage {step.lineage}, generation {step.generation}" if several else f"Generation {step.generation}"


def step_size(step: GenerationStep) -> str:
    """Its commits, diff and cost; empty if the run folder does not say."""
    if not (record := step.record) or not record.parent:
        return ""
    cost = money(record.cost_usd, record.cost_final).replace("unknown", "cost unknown")
    if record.files_changed is None:
        return f"changes unknown, {cost}"
    commits = count(len(record.commits) + record.commits_omitted, "commit")
    return f"{commits}, {count(record.files_changed, 'file')} +{record.insertions:,} -{record.deletions:,}, {cost}"


def steps(summary: Summary, most: int, quote: Callable[[str], str] = str) -> dict[str, str]:
    """A labelled line for each of the `most` latest generations that came from another."""
    lines = {}
    later = [step for before, step in pairwise(summary.evolution) if before.lineage == step.lineage]
    for step in sorted(sorted(later, key=lambda step: step.generation)[-most:], key=lambda step: step.lineage):
        objective = one_line(step.record.objective, 120) if step.record else ""
        parts = [
            step_size(step) or (step.commit and f"commit {quote(one_line(step.commit[:12]))}"),
            step.gained and f"gained {some(step.gained, quote, 3)}",
            step.lost and f"lost {some(step.lost, quote, 3)}",
            objective and f"objective: {quote(objective)}",
        ]
        lines[step_name(step, summary)] = "; ".join(str(part) for part in parts if part)
    return {label: text for label, text in lines.items() if text}


def use(of: ModelUse) -> str:
    cost = "cost unknown" if of.cost_usd is None else money(of.cost_usd)
    return f"{count(of.calls, 'call')}, {of.prompt_tokens:,} tokens in, {of.completion_tokens:,} out, {cost}"


def uses(summary: Summary, quote: Callable[[str], str] = str) -> list[str]:
    """A line for each model that answered."""
    lines = [f"{quote(one_line(name, 100))}: {use(each)}" for name, each in summary.models.items()]
    rest = len(lines) - MODELS_SHOWN
    return lines[:MODELS_SHOWN] + ([f"and {rest:,} more"] if rest > 0 else [])


def mixed_rules(summary: Summary) -> str:
    if len(summary.rules) < 2:
        return ""
    parts = (
        f"{count(scores, 'score')} by {'those of 0.1.0' if rules == 1 else f'version {rules}'}"
        for rules, scores in summary.rules.items()
    )
    return f"{'two' if len(summary.rules) == 2 else len(summary.rules)} sets of rules were used: {', '.join(parts)}"


def points(change: float) -> str:
    return f"{change * 100:+z.1f}"


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m {rest:02}s" if minutes < 60 else f"{minutes // 60}h {minutes % 60:02}m"


def money(usd: float | None, complete: bool = True) -> str:
    if usd is None or not (usd or complete):
        return "unknown"
    digits = 4 if 0 < usd < 0.01 else 2
    amount = "<$0.0001" if 0 < usd < 0.0001 else f"${usd:,.{digits}f}"
    return amount if complete else f"at least {amount}"


def verdict(comparison: Comparison) -> str:
    change = comparison.change
    if change is None:
        return "The runs share no scored task."
    moved = "no change" if not change.value else "within the noise"
    if comparison.beyond_noise:
        moved = "better" if change.value > 0 else "worse"
    return (
        f"{points(change.value)} points on {count(change.tasks, 'shared task')}: {moved} "
        f"(95% interval {points(change.low)} to {points(change.high)})"
    )


def ranking(comparison: Comparison, quote: Callable[[str], str] = str) -> list[list[str]]:
    """A table of more than two runs, with its heading; empty for two."""

    def row(of: Summary, against_first: str) -> list[str]:
        found = of.headline.pass_rate
        return [
            quote(one_line(of.name, 60)),
            of.model and quote(one_line(of.model, 60)),
            f"{rate(found)}{' held out' * bool(of.held_out)}" if found else "none",
            reward(of.headline.reward),
            money(of.cost.usd, of.cost.complete),
            duration(of.time.elapsed),
            against_first,
        ]

    if not comparison.between:
        return []
    heading = ["Run", "Model", "Pass rate", "Reward", "Cost", "Time", "Against the first"]
    others = (row(each.after, verdict(each)) for each in (*comparison.between, comparison))
    return [heading, row(comparison.before, ""), *others]


def facts(summary: Summary, quote: Callable[[str], str] = str) -> dict[str, str]:
    """A run in a few labelled lines. Their text from outside goes through `quote`."""
    top, cost = summary.headline, summary.cost
    headline = f"{score(top)} on {last_generations(summary)}" if summary.held_out else score(top)
    errors = sum(summary.errors.values())
    generations = (
        summary.generations if len(summary.generations) < 9 else summary.generations[:1] + summary.generations[-7:]
    )
    lines = {
        rate_label(summary): f"{headline} with {quote(one_line(summary.model, 100))}" if summary.model else headline,
        "Reward": "" if top.reward is None else f"mean {mean_reward(top, quote)}",
        "pass@k": ", ".join(f"@{k} {between(low, top.pass_at_most[k])}" for k, low in top.pass_at.items()),
        "Training pass rate": score(summary) if summary.held_out else "",
        **revisions(summary),
        "Rules": mixed_rules(summary),
        "Outcomes": ", ".join(f"{number:,} {outcome}" for outcome, number in outcomes(summary).items() if number),
        "Out of time": f"{count(summary.timed_out, 'attempt')}, stopped at the deadline" if summary.timed_out else "",
        "Errors": f"{count(errors, 'attempt')}, not scored" if errors else "",
        "Held out" if summary.generations_held_out else "Generations": ", ".join(
            f"g{point.generation} {rate(point.pass_rate)}" for point in generations
        ),
        "Time": duration(summary.time.elapsed),
        "Cost": money(cost.usd, cost.complete),
    }
    return {label: text for label, text in lines.items() if text}


def changes(comparison: Comparison) -> dict[str, list[str]]:
    """The ids in each group that a comparison has."""
    groups = {
        "Regressed": comparison.regressed,
        "Improved": comparison.improved,
        "Edited, so not compared": comparison.edited,
        "Scored only before": comparison.only_before,
        "Scored only after": comparison.only_after,
    }
    return {label: ids for label, ids in groups.items() if ids}
