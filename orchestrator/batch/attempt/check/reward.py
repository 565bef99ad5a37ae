"""Weighs what a check wrote to `$REWARD_FILE` against its exit status. Pure.

The agent's code runs inside the check and can write that file too, so the file never turns a failure into a pass.
"""

import re

from orchestrator.batch.attempt.verdict import Verdict, judge_check
from orchestrator.batch.records import Outcome
from orchestrator.sandbox.commands import Completed
from orchestrator.text import one_line

MAX_BYTES = 1000
_NUMBER = re.compile(r"\+?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)


def judge_reward(done: Completed, written: bytes | None, *, is_meant: bool) -> tuple[Verdict, float | None]:
    """`written` is None if there is no file. `is_meant` says that the check's own text names the file."""
    verdict = judge_check(done)
    has_passed = verdict.outcome is Outcome.PASSED
    if written is None or not (has_passed or is_meant) or done.timed_out or done.limit:
        return verdict, None
    text = written.decode("utf-8-sig", "replace").strip()
    if len(written) > MAX_BYTES or not _NUMBER.fullmatch(text) or float(text) > 1:
        # Not an error, or the agent's code could keep its failure out of the pass rate.
        reward, reason = 0.0, f"$REWARD_FILE holds '{one_line(text, 40)}', not a number from 0 to 1"
    elif (reward := float(text)) < 1:
        reason = f"the reward is {reward:.15g}"
    elif has_passed:
        return verdict, reward
    else:
        reward, reason = 0.0, "so its reward of 1 counts as 0"
    return Verdict(Outcome.FAILED, ", ".join(filter(None, [verdict.reason, reason]))), reward
