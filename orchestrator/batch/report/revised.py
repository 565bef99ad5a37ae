"""The scores that `--rescore` and `--redo` have made anew."""

from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.batch.records import Attempt, Key, Outcome, Revision


@dataclass(frozen=True)
class RevisedScore:
    """A score that `--rescore` or `--redo` replaced. `was` is the first outcome, and `now` the current one."""

    task: str
    attempt: str
    revisions: list[Revision]
    was: Outcome
    now: Outcome
    reward_was: float | None
    reward_now: float | None


def revised_scores(attempts: list[Attempt], standing: list[Attempt], label: Callable[[Key], str]) -> list[RevisedScore]:
    earlier, found = {attempt.attempt: attempt for attempt in attempts}, []
    for now in (attempt for attempt in standing if attempt.revision and attempt.outcome.scored):
        first, seen = now, {now.revision}
        while replaced := earlier.pop(first.replaces, None):
            first = replaced
            seen.add(first.revision)
        ways = [each for each in Revision if each in seen]
        found.append(
            RevisedScore(label(now.key), now.attempt, ways, first.outcome, now.outcome, first.reward, now.reward)
        )
    return found
