"""What changed between runs, task by task."""

import json
from dataclasses import dataclass, field, replace

from orchestrator.batch.report.stats import Estimate, Score, paired_change, paired_test
from orchestrator.batch.report.summary import Run, Summary, scores, summarize
from orchestrator.batch.tasks.digest import same_task

# Two-sided, so between equal runs a drop is called at most half as often.
SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Comparison:
    """The differences between two or more runs. The lists of strings contain task ids.

    Attributes:
        change: The change in pass rate, over tasks that both runs scored and that were not edited in between.
        beyond_noise: Whether `change` is statistically significant.
        can_show_a_drop: Whether there are enough tasks for any drop to be significant.
        differences: The old and new value of each run condition that differs.
        between: With more than two runs, each intermediate run compared with the first.
        by_task: With more than two runs, every run's pass rate on each task where they differ. An entry is None if that
            run has no score, or has another version of the task.
    """

    before: Summary
    after: Summary
    change: Estimate | None
    p_value: float
    beyond_noise: bool
    can_show_a_drop: bool
    improved: list[str]
    regressed: list[str]
    edited: list[str]
    only_before: list[str]
    only_after: list[str]
    differences: dict[str, tuple[str, str]]
    between: list["Comparison"] = field(default_factory=list)
    by_task: dict[str, list[float | None]] = field(default_factory=dict)


def compare(first: Run, *others: Run) -> Comparison:
    """The last run against the first."""
    baseline = summarize(first)
    *between, last = (_pair(first, baseline, run) for run in others)
    return replace(last, between=between, by_task=_by_task([first, *others])) if between else last


def _pair(before: Run, baseline: Summary, after: Run) -> Comparison:
    old, new = _comparable([before, after])
    digests = _digests(before), _digests(after)
    edited = {id for id in old.keys() & new.keys() if not same_task(*(each.get(id, "") for each in digests))}
    pairs = {id: (old[id], new[id]) for id in new if id in old and id not in edited}
    changes = {id: second.share - first.share for id, (first, second) in pairs.items()}
    change = paired_change(changes.values())
    excess, p_value = paired_test(pairs.values())
    _, if_all_failed = paired_test((first, Score(0, second.rated)) for first, second in pairs.values())
    was, now = conditions(before), conditions(after)
    return Comparison(
        before=baseline,
        after=summarize(after),
        change=change,
        p_value=p_value,
        # The test gives a task with more repeats more weight, and the pass rate does not.
        beyond_noise=bool(change and p_value < SIGNIFICANCE and excess * change.value > 0),
        can_show_a_drop=if_all_failed < SIGNIFICANCE,
        improved=[id for id, moved in changes.items() if moved > 0],
        regressed=[id for id, moved in changes.items() if moved < 0],
        edited=sorted(edited),
        only_before=[id for id in old if id not in new],
        only_after=[id for id in new if id not in old],
        differences={
            name: (was.get(name, ""), now.get(name, "")) for name in was | now if was.get(name) != now.get(name)
        },
    )


def _comparable(runs: list[Run]) -> list[dict[str, Score]]:
    """The scores behind each run's headline; or of their own tasks, if the headlines have no task in common."""
    if set.intersection(*(set(run.manifest.held_out or run.manifest.tasks) for run in runs)):
        return [scores(run.exams if run.manifest.held_out else run.results) for run in runs]
    return [scores(run.results) for run in runs]


def _digests(run: Run) -> dict[str, str]:
    return run.manifest.tasks | run.manifest.held_out


def _by_task(runs: list[Run]) -> dict[str, list[float | None]]:
    sides = list(zip(_comparable(runs), map(_digests, runs), strict=True))
    # The version of a task is that of the first run that scored it.
    versions: dict[str, str] = {}
    for found, digests in sides:
        versions |= {id: digests.get(id, "") for id in found if id not in versions}
    rows = {
        id: [found[id].share if id in found and same_task(version, own.get(id, "")) else None for found, own in sides]
        for id, version in versions.items()
    }
    return {id: row for id, row in rows.items() if len(set(row) - {None}) > 1}


def conditions(run: Run) -> dict[str, str]:
    """What a run was measured on, flat, such as `commit` and `conditions.timeout`."""
    manifest = run.manifest.model_copy(update={"model": run.model})
    rules = sorted({attempt.rules for attempt in run.standing if attempt.outcome.scored})
    flat: dict[str, object] = {"rules": " and ".join(map(str, rules))}
    left_out = {"format", "created_at", "tasks", "held_out", "withdrawn", "redoing"}
    left_out |= set() if manifest.snapshot else {"snapshot"}
    for name, value in manifest.model_dump(mode="json", exclude=left_out).items():
        flat |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
    return {
        name: value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)
        for name, value in flat.items()
        if value != ""
    }
