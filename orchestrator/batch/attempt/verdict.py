"""What the end of each step means for an attempt's outcome. Pure."""

from typing import NamedTuple

from orchestrator.agent import Ending, Result
from orchestrator.batch.attempt.fairness import Fairness, Ruling
from orchestrator.batch.records import Outcome
from orchestrator.errors import OrchestratorError
from orchestrator.sandbox.commands import Completed
from orchestrator.text import one_line
from orchestrator.waiting import Cancelled

_OUTCOMES = {
    Ending.ANSWERED: Outcome.COMPLETED,
    Ending.GAVE_UP: Outcome.FAILED,
    Ending.OUT_OF_TIME: Outcome.TIMEOUT,
    Ending.AT_LIMIT: Outcome.FAILED,
    Ending.CRASHED: Outcome.FAILED,
}


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str = ""


def judge_error(error: BaseException) -> Verdict:
    if isinstance(error, Cancelled):
        return Verdict(Outcome.CANCELLED, "the run was stopped")
    kind = "the host failed" if isinstance(error, OSError) else type(error).__name__
    return Verdict(
        Outcome.ERROR, one_line(error.cause if isinstance(error, OrchestratorError) else f"{kind}: {error}", 500)
    )


def judge_agent(result: Result, ruling: Ruling, *, is_last_try: bool) -> Verdict:
    """If the attempt counts, its check has the last word."""
    match ruling.fairness:
        case Fairness.COUNTS:
            return Verdict(_OUTCOMES[result.ending], ruling.reason)
        case Fairness.CRASHED if is_last_try:
            return Verdict(Outcome.FAILED, f"at every try: {ruling.reason}")
        case Fairness.CAPPED:
            return Verdict(Outcome.CANCELLED, ruling.reason)
    if result.error and result.ending is Ending.FAULT:
        return judge_error(result.error)
    return Verdict(Outcome.ERROR, ruling.reason)


def judge_both(agent: Verdict, check: Verdict) -> Verdict:
    """The outcome of a try that counts and was checked."""
    if check.outcome is not Outcome.FAILED:
        return check
    outcome = Outcome.TIMEOUT if agent.outcome is Outcome.TIMEOUT else Outcome.FAILED
    return Verdict(outcome, "; ".join(filter(None, [agent.reason, check.reason])))


def judge_check(check: Completed) -> Verdict:
    """The check runs the agent's code, so a hang or a lack of memory is the agent's failure."""
    if check.limit == "room":
        return Verdict(Outcome.ERROR, "the host's disk is nearly full")
    if check.timed_out:
        return Verdict(Outcome.FAILED, "the check did not end in time")
    if check.exit_code == 0:
        return Verdict(Outcome.PASSED)
    limit = f", at its {check.limit} limit" if check.limit else ""
    meaning = " (command not found)" if check.exit_code == 127 else ""
    return Verdict(Outcome.FAILED, f"the check exited {check.exit_code}{meaning}{limit}")
