"""How a final answer and a reward are judged."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.batch.attempt.check.answer import judge_answer
from orchestrator.batch.attempt.check.reward import judge_reward
from orchestrator.sandbox.commands import Completed


@pytest.mark.parametrize(
    ("reply", "expected", "outcome"),
    [
        ("FINAL ANSWER: $1,250.00", "1250", "passed"),
        ("FINAL ANSWER: 17%", "17", "passed"),
        ("FINAL ANSWER: 17 km", "17", "failed"),
        ("FINAL ANSWER: 1.5", "15", "failed"),
        ("FINAL ANSWER: -3", "3", "failed"),
        ("FINAL ANSWER: 12345678901234567891", "12345678901234567890", "failed"),
        ("FINAL ANSWER: 1.2e20", "120000000000000000000", "passed"),
        ("FINAL ANSWER: 1e-999", "0", "failed"),
        ("FINAL ANSWER: 1e-" + "9" * 30, "0", "failed"),
        ("Sea gull.\n", "seagull", "passed"),
        ("It is a seagull", "seagull", "failed"),
        ("final answer: a\r\nNo.\r\n**Final Answer:** `b`\r\nBye", "b", "passed"),
        ("**FINAL ANSWER**:\n\n4", "4", "passed"),
        ("FINAL ANSWER: B ;2.0,c", "b, 2, c", "passed"),
        ("FINAL ANSWER: c, b", "b, c", "failed"),
        ("FINAL ANSWER: b, c, d", "b, c", "failed"),
        ("FINAL ANSWER: St Paul, x", "St. Paul, x", "failed"),
        ("FINAL ANSWER: I do not know", "Infinity", "failed"),
        ("FINAL ANSWER: nan", "Nan", "passed"),
        ("FINAL ANSWER:", "a", "failed"),
    ],
)
def test_an_answer_is_compared_as_gaia_does(reply, expected, outcome):
    assert judge_answer(reply, expected).outcome == outcome


@given(st.text(), st.from_regex(r"\w[\w ,;.$-]{0,20}\w", fullmatch=True))
def test_the_expected_answer_passes_whatever_comes_before_it(before, expected):
    assert judge_answer(f"{before}\nFINAL ANSWER: {expected}", expected).outcome == "passed"


@pytest.mark.parametrize(
    ("status", "written", "outcome", "reward"),
    [
        (0, None, "passed", None),
        (0, b"\xef\xbb\xbf1.0\r\n", "passed", 1),
        (0, b".75", "failed", 0.75),
        (1, b"5e-1", "failed", 0.5),
        (1, b"1", "failed", 0),
        *((0, bad, "failed", 0) for bad in (b"", b"nan", b"85%", b"1.5", b"-1", b"0.5\n1", b"1" + b" " * 1000)),
    ],
)
def test_a_pass_takes_status_0_and_no_lesser_reward(status, written, outcome, reward):
    verdict, found = judge_reward(Completed(status, "", ""), written, is_meant=True)
    assert (verdict.outcome, found) == (outcome, reward)


@given(st.binary() | st.floats(0, 1).map(lambda number: str(number).encode()), st.booleans())
def test_a_forged_reward_earns_nothing_from_a_check_that_gives_none_or_hangs(written, timed_out):
    verdict, reward = judge_reward(Completed(1, "", "", timed_out), written, is_meant=timed_out)
    assert (verdict.outcome, reward) == ("failed", None)
