"""Whether an attempt counts."""

import pytest

from orchestrator.agent import Ending, Models, Result
from orchestrator.batch.attempt.fairness import rule
from orchestrator.network.calls import ModelCall

MODELS = Models("a::main-4.6", ("a::spare",), ("light",))
OK = {}
TOO_LONG = {"status": 400, "error": "context_length_exceeded: 9 tokens over"}
DOWN = {"status": 503, "error": "overloaded"}
SAFETY = {"thread": "safety", "has_tools": False}
EMPTY = {"empty": True}
OPEN = {"status": None, "answered_by": ""}
ANSWERED, GAVE_UP, LATE, CRASHED = Ending.ANSWERED, Ending.GAVE_UP, Ending.OUT_OF_TIME, Ending.CRASHED


def calls(*changes):
    usual = {"started_at": 0, "model": "main-4-6", "thread": "task", "has_tools": True, "status": 200}
    return [
        ModelCall(call=number, **usual | {"answered_by": "" if "error" in change else "m"} | change)
        for number, change in enumerate(changes, 1)
    ]


@pytest.mark.parametrize(
    ("ending", "made", "fairness", "words"),
    [
        (ANSWERED, [OK], "COUNTS", ""),
        (Ending.FAULT, [OK], "UNFAIR", "said"),
        *(
            (ANSWERED, [OK, {"status": s, "error": "no"}], "UNFAIR", "no")
            for s in (0, 200, 401, 402, 403, 404, 429, 500)
        ),
        (ANSWERED, [DOWN, DOWN, OK], "COUNTS", ""),
        (ANSWERED, [OK, DOWN | SAFETY, OK], "UNFAIR", "503: overloaded"),  # S4
        (ANSWERED, [OK, DOWN | SAFETY | {"model": "light"}, SAFETY | {"model": "light"}], "COUNTS", ""),
        (ANSWERED, [OK, {"status": 404, "error": "what?", "model": "made-up-by-the-task"}], "COUNTS", ""),
        (
            ANSWERED,
            [{"status": 404, "error": "no"}, {"model": "other"}],
            "UNFAIR",
            "main-4-6, and other answered",
        ),  # S3
        (ANSWERED, [DOWN, {"model": "spare"}], "UNFAIR", "spare answered"),
        (ANSWERED, [EMPTY, {"model": "other"}], "UNFAIR", "other answered in place of main-4-6"),
        (ANSWERED, [TOO_LONG, {"model": "other"}], "UNFAIR", "no such fallback"),
        (ANSWERED, [EMPTY, {"model": "spare"}], "COUNTS", ""),
        (ANSWERED, [OK, {"model": "light"}], "COUNTS", ""),
        (CRASHED, [OK, TOO_LONG], "COUNTS", "9 tokens over"),  # S2
        (CRASHED, [TOO_LONG], "COUNTS", "9 tokens over"),
        (CRASHED, [OK, DOWN, TOO_LONG], "COUNTS", "9 tokens over"),
        (CRASHED, [OK, TOO_LONG | {"status": 200}], "COUNTS", "9 tokens over"),
        (CRASHED, [OK, {"status": 400, "error": "content_filter"}], "COUNTS", "content_filter"),
        (CRASHED, [OK, EMPTY | {"finish": "content_filter"}], "COUNTS", "content_filter"),
        (CRASHED, [OK, {"status": 400, "error": "an image is broken"}], "COUNTS", "an image is broken"),
        (CRASHED, [OK, {"status": 413, "error": "too big", "refused": "size", "model": ""}], "COUNTS", "too big"),
        (CRASHED, [{"status": 400, "error": "not a valid model ID"}], "UNFAIR", "not a valid model"),
        (CRASHED, [OK, {"status": 400, "error": "Your credit balance is too low"}], "UNFAIR", "credit"),
        (CRASHED, [OK, {"status": 429, "error": "Request too large: tokens per min"}], "UNFAIR", "429"),
        (ANSWERED, [OK, {"status": 403, "error": "no search", "refused": "web"}], "COUNTS", ""),
        (GAVE_UP, [OK, {"status": 402, "error": "cap", "refused": "cap"}], "CAPPED", "cap"),
        (LATE, [], "UNFAIR", "no model call"),  # S6
        (LATE, [OPEN | {"silent_seconds": 100}], "UNFAIR", "silent for 100 of the task's 100 s"),  # S5
        (LATE, [{"silent_seconds": 50}, OK], "UNFAIR", "silent"),
        (LATE, [{"silent_seconds": 49}, OPEN | {"silent_seconds": 49}], "COUNTS", "said"),
        (ANSWERED, [{"silent_seconds": 90}], "COUNTS", ""),
        (Ending.AT_LIMIT, [OK], "COUNTS", "said"),
        (CRASHED, [OK], "CRASHED", "said"),
        (CRASHED, [OK, EMPTY, EMPTY], "CRASHED", "stayed empty"),
        (ANSWERED, [EMPTY], "CRASHED", "stayed empty"),
        (ANSWERED, [OK, EMPTY], "COUNTS", ""),
    ],
)
def test_the_table(ending, made, fairness, words):
    ruling = rule(Result(ending, "said", models=MODELS, calls=calls(*made)), 100)
    assert (ruling.fairness.name, words in ruling.reason, bool(ruling.reason)) == (fairness, True, bool(words))


def test_silence_after_the_deadline_is_no_excuse():
    late = Result(LATE, calls=calls(OPEN | {"silent_seconds": 121}), calls_at_deadline=calls(OPEN))
    assert rule(late, 100).fairness.name == "COUNTS"


def test_a_worker_that_dies_at_a_limit_counts():
    assert rule(Result(CRASHED, calls=calls(OK)), 100, hit_a_limit=True).fairness.name == "COUNTS"
