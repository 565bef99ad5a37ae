"""Whether a run may turn a pipeline green."""

from orchestrator.batch.lineages import LINEAGES, SETTLED
from orchestrator.batch.records import Outcome
from orchestrator.batch.report import words
from orchestrator.batch.report.comparison import Comparison
from orchestrator.batch.report.summary import Gate, Run, Summary
from orchestrator.batch.schedule import History
from orchestrator.files.tree import Tree

# A mean of fractions may fall short of its true value in the last digit.
_ROUNDING = 1e-12


def decide(
    run: Run, summary: Summary, least: float | None, against: tuple[Run, Comparison] | None, stopped: bool
) -> Gate:
    """By the `least` pass rate, and by a comparison with an earlier run. What has no score could hide a failure."""
    findings = []
    if least is not None:
        findings.append(_reaches(summary, least))
    if against:
        findings.append(_holds(against[1]))
    runs = {"the run": run} | ({"the first run": against[0]} if against else {})
    gaps = [f"{name} {gap}" for name, each in runs.items() for gap in _gaps(each)]
    gaps = gaps or ["the run was stopped with work left"] * stopped
    faults = gaps + [text for holds, text in findings if not holds]
    return Gate(
        passed=not faults,
        has_errors=any(attempt.outcome is Outcome.ERROR for attempt in run.standing),
        reasons=faults or [text for _, text in findings],
    )


def _reaches(summary: Summary, least: float) -> tuple[bool, str]:
    if (rate := summary.headline.pass_rate) is None:
        return False, f"no {'held-out ' * bool(summary.held_out)}task has a check, so there is no pass rate"
    holds = rate.value >= least - _ROUNDING
    verb = "reaches" if holds else "is below" if rate.at_most < least - _ROUNDING else "may be below"
    found = f"{words.rate(rate)} ({words.passes(summary.headline)})"
    return holds, f"the {words.rate_label(summary).lower()}, {found}, {verb} {least * 100:.10g}%"


def _holds(comparison: Comparison) -> tuple[bool, str]:
    if (change := comparison.change) is None:
        return False, "the runs share no scored task"
    moved = f"{words.points(change.value)} points on {words.count(change.tasks, 'shared task')}"
    if comparison.beyond_noise and change.value < 0:
        return False, f"a drop beyond the noise, {moved}"
    blind = "" if comparison.can_show_a_drop else ", but the first run has too few passes for any drop to show"
    return True, f"no drop beyond the noise, {moved}{blind}"


def _gaps(run: Run) -> list[str]:
    outcomes = [attempt.outcome for attempt in run.standing]
    exams = run.exams_not_run({*run.generations, *run.last_generations.items()})
    waiting = outcomes.count(Outcome.CANCELLED) + len(run.not_run()) + len(exams)
    counts = {"that ended in an error": outcomes.count(Outcome.ERROR), "not run to the end": waiting}
    gaps = [f"has {words.count(number, 'task')} {what}" for what, number in counts.items() if number]
    return gaps or ["has a lineage that did not end its last cycle"] * _is_unsettled(run)


def _is_unsettled(run: Run) -> bool:
    """The cap can stop a run after its last score."""
    tree, last = Tree(run.folder), History(run.attempts, run.manifest.withdrawn).last_scored
    return any(
        tree.is_folder(f"{LINEAGES}/{lane}") and tree.text(f"{LINEAGES}/{lane}/{SETTLED}") != attempt
        for lane, attempt in last.items()
    )
