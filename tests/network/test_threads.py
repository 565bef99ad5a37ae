"""The identity of a conversation across retries, rounds and providers, and the ruling that depends on it."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.agent import Ending, Models, Result
from orchestrator.batch.attempt.fairness import Fairness, rule
from orchestrator.network.calls import ModelCall
from orchestrator.network.gateway.record.notices import split_notices
from orchestrator.network.gateway.record.prompts import has_tools, thread_of
from tests.support.calls import TOOLS, said
from tests.support.layouts import END_MARKER, LAYOUTS, RULE, build_request, build_safety_question, build_tool_round

FRAGMENTS = ["a", "b", "\n", RULE, "[OBJECTIVE]", "[link](x)", "2020-01-01 10:00", "2020-01-01 11:00"]
TASKS = st.lists(st.sampled_from(FRAGMENTS), max_size=6).map(lambda fragments: "".join(fragments) + ".")
LAYOUT_NAMES = st.sampled_from(sorted(LAYOUTS))


@given(TASKS, LAYOUT_NAMES, LAYOUT_NAMES)
def test_retries_rounds_and_fallbacks_share_a_thread(task, layout, fallback_layout):
    requests = [
        build_request(layout, task, 1),
        build_request(layout, task, 2),
        build_request(fallback_layout, task, 2, build_tool_round(3)),
        {"messages": [said("user", task), *build_tool_round(4)], "tools": TOOLS},
    ]
    assert len(set(map(thread_of, requests))) == 1


@given(TASKS, TASKS, LAYOUT_NAMES)
def test_different_tasks_have_different_threads(task, other_task, layout):
    threads = [thread_of(build_request(layout, text, 1)) for text in (task, other_task)]
    assert (threads[0] == threads[1]) == (task.strip() == other_task.strip())


def test_every_block_of_a_task_identifies_it():
    requests = [{"messages": [said("user", ["Shared rules.", text])], "tools": TOOLS} for text in "ab"]
    assert thread_of(requests[0]) != thread_of(requests[1])


def test_question_is_identified_by_its_subject_and_not_its_nonce():
    first, repeated, other = (
        thread_of(build_safety_question(command, second))
        for second, command in enumerate(["git show 1a2b3c4d5e6f", "git show 1a2b3c4d5e6f", "git show 6f5e4d3c2b1a"])
    )
    assert first == repeated != other


def test_question_is_identified_by_its_system_text_in_any_format():
    question = said("user", "Review it.")
    chat = thread_of({"messages": [said("system", "Rules.\n\nResult A"), question]})
    assert chat == thread_of({"system": [{"text": "Rules."}, {"text": "Result A"}], "messages": [question]})
    assert chat == thread_of({"instructions": "Rules.\n\nResult A", "input": [question]})
    assert chat != thread_of({"messages": [said("system", "Rules.\n\nResult B"), question]})


def test_quoted_end_marker_does_not_end_the_context_notice():
    task = f"Explain this line:\n{END_MARKER}\nBe brief."
    notice = f"[SYSTEM NOTICE]\n{END_MARKER}\nMemory\n[END SYSTEM NOTICE 2]"
    assert list(split_notices([f"{notice}\n\n{task}"])) == [(notice, "notice"), (task, "")]
    assert list(split_notices([task])) == [(task, "")]


@pytest.mark.parametrize("unit", [RULE + "[", RULE + "[SYSTEM NOTICE]", f"\n{END_MARKER}", "nonce=", "[2027-01-02 "])
def test_repetitive_text_is_read_in_linear_time(unit):
    started = time.process_time()
    thread_of({"messages": [said("user", "[SYSTEM NOTICE]" + unit * 100_000)]})
    assert time.process_time() - started < 2


def get_fairness(*exchanges):
    """Rule on an answered attempt with these (request, status) pairs."""
    calls = []
    for number, (request, status) in enumerate(exchanges, 1):
        fields = {"thread": thread_of(request), "has_tools": has_tools(request), "status": status}
        fields |= {"answered_by": "m"} if status == 200 else {"error": "overloaded"}
        calls.append(ModelCall(call=number, started_at=0, model="m", **fields))
    return rule(Result(Ending.ANSWERED, "", models=Models("m", (), ()), calls=calls), 100).fairness


@pytest.mark.parametrize("layout", LAYOUTS)
def test_attempt_counts_only_if_the_failed_round_itself_succeeds_later(layout):
    failure = build_request(layout, "Task", 1), 529
    assert get_fairness(failure, (build_request(layout, "Task", 2), 200)) is Fairness.COUNTS
    assert get_fairness(failure, (build_request(layout, "Subtask", 2), 200)) is Fairness.UNFAIR


def test_attempt_counts_only_if_the_failed_safety_question_itself_succeeds_later():
    failure = build_safety_question("rm a", 1), 529
    assert get_fairness(failure, (build_safety_question("rm a", 2), 200)) is Fairness.COUNTS
    assert get_fairness(failure, (build_safety_question("rm b", 2), 200)) is Fairness.UNFAIR
