"""A trajectory separates the task from the server's notices, and labels the server's other calls."""

import pytest

from orchestrator.ouroboros.prompts import OUROBOROS
from orchestrator.trajectory.atif import trajectory_of
from orchestrator.trajectory.conversation import conversation_of
from orchestrator.trajectory.schema import ATIF
from tests.support.calls import TOOLS, Calls, chat, runs, said
from tests.support.layouts import LAYOUTS, build_request, build_safety_question, build_tool_round, make_status_rows

TASK = "List the files."
DONE = chat(said("assistant", "Done."))


def record_retried_task(layout):
    calls = Calls().add(build_request(layout, TASK, 1), {"error": {}}, status=529, error="overloaded")
    calls.add(build_request(layout, TASK, 2), chat(runs("c1", "ls")))
    return calls.add(build_request(layout, TASK, 2, [*build_tool_round(3), said("user", "Time is up.")]), DONE)


def read_conversation(calls, room=None):
    return conversation_of(ATIF.validate_python(trajectory_of(calls.lines, OUROBOROS)), room)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_task_is_the_only_user_step(layout):
    trajectory = trajectory_of(record_retried_task(layout).lines, OUROBOROS)
    assert [step["message"] for step in trajectory["steps"] if step["source"] == "user"] == [TASK]
    assert "subagent_trajectories" not in trajectory


@pytest.mark.parametrize("layout", LAYOUTS)
def test_notices_are_labelled_by_kind(layout):
    turns = list(read_conversation(record_retried_task(layout)).turns())
    task_index = [turn.source for turn in turns].index("user")
    assert all((turn.source, turn.note) == ("system", "context") for turn in turns[1:task_index])
    labels = [turn.note or turn.source for turn in turns[task_index + 1 :]]
    assert labels == ["context", "clock", "agent"] * 2 + ["context", "clock", "notice", "agent"]


def test_shortened_conversation_drops_context_and_clocks_before_the_agents_turns():
    calls, messages = Calls(), [said("user", TASK)]
    for second in range(10):
        messages += [said("user", row) for row in make_status_rows(second)]
        calls.add({"messages": messages, "tools": TOOLS}, DONE)
        messages.append(said("assistant", "Done."))
    assert [turn.source for turn in read_conversation(calls, room=1700).turns()] == ["user"] + ["agent"] * 10


def test_subagent_behind_the_same_notice_is_a_separate_thread():
    calls = record_retried_task("custom-tools").add(build_request("custom-tools", "[OBJECTIVE]\nCount.", 4), DONE)
    _, subagent = read_conversation(calls).threads
    assert subagent.kind == "subagent"
    assert [turn.text for turn in subagent.turns if turn.source == "user"] == ["[OBJECTIVE]\nCount."]


def test_repeated_safety_question_is_shown_under_its_own_turn():
    calls = Calls().add(build_request("openrouter", TASK, 1), chat(runs("c1", "ls")))
    calls.add(build_safety_question("ls", 2), {"error": {}}, status=429, error="slow down")
    calls.add(build_safety_question("ls", 2), DONE)
    calls.add(build_request("openrouter", TASK, 1, build_tool_round(3)), chat(runs("c2", "ls")))
    calls.add(build_safety_question("ls", 4), DONE)
    threads = read_conversation(calls).threads[1:]
    assert [(thread.id, thread.parent, [turn.source for turn in thread.turns]) for thread in threads] == [
        ("safety-1", "main.5", ["system", "user", "agent", "agent"]),
        ("safety-2", "main.8", ["system", "user", "agent"]),
    ]


@pytest.mark.parametrize(
    ("system", "tools", "kind"),
    [
        ("## REVIEW RULES\nCheck the result.", [], "review"),
        ("You are an outside reviewer with read-only tools.", TOOLS, "review"),
        ("You are one member of a council.", [], "review"),
        ("You are an assistant drafting a memory page.", [], "memory"),
        ("Name this project.", [], "other"),
    ],
)
def test_side_thread_is_labelled_by_its_system_text(system, tools, kind):
    request = {"messages": [said("system", system), said("user", "Begin.")], "tools": tools}
    threads = read_conversation(Calls().work(TASK, []).add(request, DONE)).threads
    assert [thread.kind for thread in threads] == ["main", kind]


@pytest.mark.parametrize("task", ["You are a reviewer. Read this.", "[OBJECTIVE] Win.", "[SYSTEM TEST] Reboot."])
def test_task_that_resembles_a_server_prompt_stays_visible_in_the_main_thread(task):
    [main] = read_conversation(Calls().work(task, [])).threads
    assert [turn.text for turn in main.turns if turn.source != "system"] == [task, "done"]
