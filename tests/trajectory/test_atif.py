import json
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.ouroboros.prompts import OUROBOROS
from orchestrator.trajectory import requests
from orchestrator.trajectory.atif import encode, keep_trajectory, trajectory_of
from orchestrator.trajectory.conversation import Turn, conversation_of
from orchestrator.trajectory.schema import ATIF
from tests.support.calls import TOOLS, Calls, chat, runs, said

TASK = said("user", "List the files.")


def chat_completions():
    first = runs("c1", "ls") | {"content": "Looking.", "reasoning_content": "Hm."}
    start = [said("system", "Be useful."), TASK]
    later = [*start, first, {"role": "tool", "tool_call_id": "c1", "content": [{"type": "text", "text": "a b"}]}]
    calls = Calls().add({"messages": start, "tools": TOOLS}, chat(first))
    return calls.add({"messages": later, "tools": TOOLS}, chat(said("assistant", "Two.")))


def anthropic():
    use = {"type": "tool_use", "id": "c1", "name": "run", "input": {"cmd": "ls"}}
    first = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Looking."}, use]
    rest = {"system": [{"type": "text", "text": "Be useful."}], "tools": [{"name": "run", "input_schema": {}}]}
    # The mark for the cache moves on at each round, so the same message is stored twice.
    marked = said("user", [{"type": "text", "text": TASK["content"], "cache_control": {"type": "ephemeral"}}])
    result = said("user", [{"type": "tool_result", "tool_use_id": "c1", "content": "a b"}])
    calls = Calls().add({"messages": [marked], **rest}, {"content": first})
    later = [TASK, said("assistant", first), result]
    return calls.add({"messages": later, **rest}, {"content": [{"type": "text", "text": "Two."}]})


def responses(stateful=False):
    def message(text):
        return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}

    use = {"type": "function_call", "id": "f1", "call_id": "c1", "name": "run", "arguments": '{"cmd": "ls"}'}
    first = [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}, message("Looking."), use]
    rest = {"instructions": "Be useful.", "tools": [{"type": "function", "name": "run", "parameters": {}}]}
    result = {"type": "function_call_output", "call_id": "c1", "output": "a b"}
    calls = Calls().add({"input": [TASK], **rest}, {"output": first})
    later = {"input": [result], "tools": rest["tools"]} if stateful else {"input": [TASK, *first, result], **rest}
    return calls.add(later, {"output": [message("Two.")]})


def build_ollama_calls():
    function = {"name": "run", "arguments": {"cmd": "ls"}}
    first = said("assistant", "Looking.") | {"thinking": "Hm.", "tool_calls": [{"id": "c1", "function": function}]}
    start = [said("system", "Be useful."), TASK]
    later = [*start, first, said("tool", "a b") | {"tool_name": "run", "tool_call_id": "c1"}]
    calls = Calls().add({"messages": start, "tools": TOOLS}, {"message": first, "done": True})
    return calls.add({"messages": later, "tools": TOOLS}, {"message": said("assistant", "Two."), "done": True})


def build_custom_tool_calls():
    tool_call = {"id": "c1", "type": "custom", "custom": {"name": "run", "input": '{"cmd": "ls"}'}}
    first = said("assistant", "Looking.") | {"reasoning": "Hm.", "tool_calls": [tool_call]}
    start = [said("system", "Be useful."), TASK]
    later = [*start, first, said("tool", "a b") | {"tool_call_id": "c1"}]
    tools = [{"type": "custom", "custom": {"name": "run"}}]
    calls = Calls().add({"messages": start, "tools": tools}, chat(first))
    return calls.add({"messages": later, "tools": tools}, chat(said("assistant", "Two.")))


def gist(trajectory):
    return [(step["source"], step["message"]) for step in trajectory["steps"]]


def assert_keeps_the_rules_of_atif(trajectory):
    others = trajectory.get("subagent_trajectories", [])
    names = [each["trajectory_id"] for each in others]
    assert len(set(names)) == len(names)
    for steps in (each["steps"] for each in (trajectory, *others)):
        assert [step["step_id"] for step in steps] == list(range(1, len(steps) + 1)) != []
        for step in steps:
            assert isinstance(step["message"], str)
            assert step["source"] == "agent" or not {"metrics", "tool_calls", "reasoning_content"} & step.keys()
            ids = {None, *(call["tool_call_id"] for call in step.get("tool_calls", ()))}
            assert all(each.get("source_call_id") in ids for each in step.get("observation", {}).get("results", ()))


@pytest.mark.parametrize(
    "calls",
    [
        chat_completions(),
        build_custom_tool_calls(),
        anthropic(),
        responses(),
        responses(stateful=True),
        build_ollama_calls(),
    ],
)
def test_every_format_gives_the_same_steps(calls):
    trajectory = trajectory_of(calls.lines)
    expected = [("system", "Be useful."), ("user", "List the files."), ("agent", "Looking."), ("agent", "Two.")]
    assert gist(trajectory) == expected
    step = trajectory["steps"][2]
    assert (step["reasoning_content"], step["model_name"], step["extra"]["seconds"]) == ("Hm.", "m", 1)
    assert step["tool_calls"] == [{"tool_call_id": "c1", "function_name": "run", "arguments": {"cmd": "ls"}}]
    assert step["observation"] == {"results": [{"source_call_id": "c1", "content": "a b"}]}
    assert step["metrics"] == {"prompt_tokens": 100, "completion_tokens": 10, "cached_tokens": 0, "cost_usd": 0.01}
    assert trajectory["agent"]["tool_definitions"][0]["function"]["name"] == "run"
    assert trajectory["final_metrics"]["total_cost_usd"] == 0.02
    assert "subagent_trajectories" not in trajectory


def test_another_try_repeats_no_message_but_another_round_may():
    nudge, reply, calls = said("user", "Go on."), said("assistant", "Yes."), Calls()
    calls.add({"messages": [TASK], "tools": TOOLS}, {"error": {}}, status=429, error="slow down")
    for messages in [TASK], [TASK, reply, nudge], [TASK, reply, nudge, reply, nudge]:
        calls.add({"messages": messages, "tools": TOOLS}, chat(reply))
    trajectory = trajectory_of(calls.lines)
    assert [text for _, text in gist(trajectory)] == ["List the files.", "", "Yes.", "Go on.", "Yes.", "Go on.", "Yes."]
    assert trajectory["steps"][1]["extra"] == {"call": 1, "seconds": 1, "status": 429, "error": "slow down"}


def test_a_summary_in_place_of_old_turns_is_shown():
    calls, last = Calls().work("Task", [("a", "1"), ("b", "2")], None), runs("c1", "b")
    result = {"role": "tool", "tool_call_id": "c1", "content": "2"}
    calls.add({"messages": [said("user", "Task"), said("user", "So far: a"), last, result], "tools": TOOLS}, None)
    steps = trajectory_of(calls.lines)["steps"]
    assert (steps[4]["message"], steps[4]["extra"]) == ("So far: a", {"rewritten": True})
    assert steps[3]["observation"]["results"] == [{"source_call_id": "c1", "content": "2"}]


def test_side_calls_are_told_apart_and_hang_on_the_turn_that_caused_them():
    rules, job = "You are a security supervisor. " * 100, "Read every file of the project"
    calls = Calls().ask("", "What is 1 + 1?", "2").work("Task", [(job, "queued"), ("rm x", "⚠️ TOOL_ERROR")], "ok")
    calls.ask(rules, "Proposed tool call: a", "SAFE").ask(rules, "Proposed tool call: b", "SAFE")
    calls.work(f"[SUBAGENT ROLE]\n{job}", [("cat", "text")])
    calls.ask("You are a pre-commit reviewer for Ouroboros.", "Review the diff", "PASS")
    calls.ask("", "You are performing a post-task experience review for Ouroboros", "Fine")
    trajectory = trajectory_of(calls.lines, OUROBOROS)

    others = {each["trajectory_id"]: each for each in trajectory["subagent_trajectories"]}
    assert list(others) == ["other-1", "safety-1", "safety-2", "subagent-1", "review-1", "reflection-1"]
    assert gist(others["safety-2"])[0] == ("system", "[The same text as in step 1 of safety-1.]")
    assert trajectory["final_metrics"]["total_prompt_tokens"] == 100 * len(calls.lines)
    conversation = conversation_of(ATIF.validate_python(trajectory))
    parents = {thread.id: thread.parent for thread in conversation.threads}
    assert (parents["other-1"], parents["safety-1"], parents["subagent-1"]) == ("", "main.5", "main.3")
    assert [turn.id for turn in conversation.turns() if turn.went_wrong] == ["main.4"]
    assert_keeps_the_rules_of_atif(trajectory)


@pytest.mark.parametrize("last", [["Task", "Time is up."], ["Task\n\nTime is up."]])
def test_a_last_call_without_tools_stays_in_the_main_thread(last):
    calls = Calls().work("Task", [], "")
    calls.add({"messages": [said("system", "Be useful."), said("user", "Task")], "tools": TOOLS}, {})
    messages = [said("system", "Be useful."), *(said("user", text) for text in last)]
    trajectory = trajectory_of(calls.add({"messages": messages}, chat(said("assistant", "Sorry."))).lines)
    assert gist(trajectory)[-2:] == [("user", last[-1]), ("agent", "Sorry.")]
    assert "subagent_trajectories" not in trajectory


@pytest.mark.parametrize(
    ("output", "failed"),
    [
        ("exit_code=0\nERROR in the log", False),
        ("exit_code=2\n", True),
        ("⚠️ SHELL_EXIT_ERROR: command exited", True),
        ("⚠️ WRITE_BLOCKED: too short", True),
        ("⚠️ NOT_FOUND: a.txt", True),
        ("⚠️ SOME_FUTURE_CODE: it did not work", True),
        ("⚠️ CRITICAL SAFETY_VIOLATION: no", True),
        ("⚠️ Unknown tool: 'x'", True),
        ("⚠️ AUTO_COMMIT_FAILED: no", True),
        ("⚠️ OUTPUT_TRUNCATED: long", False),
        ("⚠️ SAFETY_NOTE: odd\n\nexit_code=0", False),
        ("⚠️ A line of a file", False),
        ("⚠️ SHELL_REGEX_AUTO_CORRECTED: a pattern\nexit_code=0", False),
        ("⚠️ SAFETY_WARNING: odd\n\n⚠️ SHELL_EXIT_ERROR: command exited", True),
    ],
)
def test_which_output_is_a_failure(output, failed):
    assert OUROBOROS.is_failure(output) is failed


def test_an_attempt_that_was_broken_off_has_what_there_was():
    calls = Calls().work("Task", [("sleep 999", "")], None)
    calls.add({"messages": [said("user", "Is it safe?")]}, None, status=None, silent_seconds=40, cost_usd=None)
    trajectory = trajectory_of(calls.lines)
    main, other = conversation_of(ATIF.validate_python(trajectory)).threads
    assert (main.turns[-1].tools[0].input, main.turns[-1].tools[0].output) == ("cmd: sleep 999", None)
    assert (other.turns[-1].seconds, "no reply" in other.turns[-1].error) == (40, True)
    assert gist(trajectory_of([], instruction="Task")) == [("user", "Task")]
    assert gist(trajectory_of(Calls().ask("Be brief.", "Task", "No tools.").lines))[-1] == ("agent", "No tools.")


def test_a_damaged_record_keeps_its_figures_and_says_so():
    lines = Calls().work("Task", [("a", "1"), ("b", "2")]).lines
    trajectory = trajectory_of([lines[0], lines[1][:-20], lines[2]])
    assert "from call 2" in trajectory["notes"]
    assert trajectory["final_metrics"]["total_cost_usd"] == 0.03


def test_a_small_record_cannot_stand_for_a_huge_trajectory(monkeypatch):
    monkeypatch.setattr(requests, "MAX_VALUES", 10_000)
    calls, big = Calls(), runs("c", "x" * 100_000)
    for number in range(100):
        calls.add({"messages": [said("user", str(number)), big]}, {})
    trajectory = trajectory_of(calls.lines)
    assert len(encode(trajectory)) < 1_100_000
    assert "past a limit" in trajectory["notes"]


def test_a_failure_to_write_one_is_only_a_warning(tmp_path, caplog):
    keep_trajectory(tmp_path / "gone/trajectory.json", tmp_path, OUROBOROS, "Task")
    assert "could not write" in caplog.text


NAMES = "role content type text tool_calls function name arguments id tool_call_id tool_use_id input output summary"
WORDS = "user assistant tool system tool_use tool_result function_call function_call_output reasoning {} \ud800"
VALUES = st.recursive(
    st.sampled_from([None, 1, 1e999, *WORDS.split()]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES.split()), inner, max_size=4),
    max_leaves=12,
)
REQUESTS = st.dictionaries(st.sampled_from(["messages", "input", "system", "tools"]), VALUES)
REPLIES = st.dictionaries(st.sampled_from(["content", "output"]), VALUES) | VALUES.map(chat) | VALUES


@given(st.lists(st.tuples(REQUESTS, REPLIES), max_size=4))
def test_whatever_a_task_sends_gives_a_whole_trajectory(exchanges):
    calls = Calls()
    for request, reply in exchanges:
        calls.add(request, reply)
    data = encode(trajectory_of(calls.lines))
    trajectory = json.loads(data.decode(), parse_constant=pytest.fail)
    assert "notes" not in trajectory
    assert_keeps_the_rules_of_atif(trajectory)
    turns = conversation_of(ATIF.validate_json(data)).turns()
    assert sum(turn.seconds is not None for turn in turns) == len(exchanges)


@pytest.mark.parametrize("room", [4000, 40_000, 400_000])
def test_a_shortened_conversation_keeps_the_task_the_errors_and_the_end(room):
    rounds = [(f"step {n}", ("ERROR " if n == 50 else "") + "x" * 5000 + "last") for n in range(100)]
    whole = ATIF.validate_python(trajectory_of(Calls().work("Task", rounds).lines, OUROBOROS))
    turns = {turn.id: turn for turn in conversation_of(whole, room).turns()}
    assert sum(len(text) for turn in turns.values() for text in turn.texts()) <= room
    assert (turns["main.2"].text, turns["main.103"].text) == ("Task", "done")
    assert turns["main.53"].tools[0].output.endswith("last")


def test_turns_that_are_left_out_are_never_made(monkeypatch):
    whole = ATIF.validate_python(trajectory_of(Calls().work("Task", [(f"step {n}", "x") for n in range(100)]).lines))
    monkeypatch.setattr("orchestrator.trajectory.conversation.Turn", counted := Mock(wraps=Turn))
    kept = list(conversation_of(whole, 4000).turns())
    assert counted.call_count == len(kept) < 30
