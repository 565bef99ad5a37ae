"""Expected answers, attachments, the server's fields, and a file's own column names."""

import json
from dataclasses import replace

import pytest

from orchestrator.agent import Assignment
from orchestrator.batch.options import RunOptions
from orchestrator.batch.run import choose_tasks
from orchestrator.batch.tasks import Task, task_digests
from orchestrator.errors import InputError
from orchestrator.ouroboros.api.task_fields import body_of

GAIA = ["id=task_id", "description=question", "expected=Final answer", "attachments=file_name", "tags=Level"]


@pytest.fixture
def read(tmp_path):
    (tmp_path / "a, b.txt").write_text("a")
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/a, b.txt").write_text("b")

    def read(content, **given):
        text = content if isinstance(content, str) else json.dumps({"id": "a", "description": "d"} | content)
        (tmp_path / "tasks").write_text(text)
        options = RunOptions(repo=tmp_path / "clone", out=tmp_path / "run", home=tmp_path / "home", **given)
        return choose_tasks(tmp_path / "tasks", options).tasks[0]

    return read


@pytest.mark.parametrize(
    "content",
    [
        '{"id": 7, "task_id": "a", "Question": "d", "Level": 1, "Final answer": 1.10, "file_name": "a, b.txt"}',
        'Questions\r\n\r\nid;Task ID;Question;Level;final_answer;file_name\r\n7;a;d;1;1.10;"a, b.txt"\r\n',
    ],
)
def test_a_file_is_read_under_its_own_column_names(read, tmp_path, content):
    task = read(content, field=GAIA)
    assert task == Task("a", "d", tags=("1",), expected="1.10", attachments=(tmp_path / "a, b.txt",))
    assert task.is_checked and task.instruction.endswith(": a, b.txt")


@pytest.mark.parametrize(("given", "kept"), [("None", "None"), (0, "0"), (True, "true"), (["a", 2], "a, 2"), ("", "")])
def test_an_expected_answer_is_text(read, given, kept):
    assert read({"expected": given}).expected == kept


@pytest.mark.parametrize(("given", "warns"), [("1,250", True), ("$12,000.50", True), ("1, 250", False), ("1,2", False)])
def test_a_number_that_will_be_compared_as_a_list_gets_a_warning(read, caplog, given, warns):
    read({"expected": given})
    assert ("remove the commas (a)" in caplog.text) == warns


def test_beside_a_check_an_answer_is_a_note(read):
    task = read({"check": "true", "expected": "?", "answer": "4"})
    assert not task.is_scored_on_its_answer


@pytest.mark.parametrize(
    "content",
    [
        {"server": {"disabled_tools": ["a", "b"], "depth": 1, "allowed_resources": {"web": False}}},
        'id,description,Server.Disabled Tools,server.context,server\na,d,"a,b",NA,'
        '"{""depth"": 1, ""allowed_resources"": {""web"": false}}"',
    ],
)
def test_server_fields_are_typed_and_win_over_the_runs(read, content):
    server = read(content, server=["memory_mode=empty", "disabled_tools=c"]).server
    own = {"disabled_tools": ["a", "b"], "depth": 1, "allowed_resources": {"web": False}}
    assert server == own | {"memory_mode": "empty"}


@pytest.mark.parametrize(
    ("row", "given", "message"),
    [
        ({"Memory Mode": "empty"}, {}, "put it inside 'server', or give --field 'server.memory_mode=Memory Mode'"),
        ({"server": {"memory_mode": "shared"}}, {}, "bad 'memory_mode': it should be 'forked' or 'empty'"),
        ({"server": {"disable_tools": []}}, {}, "did you mean 'disabled_tools'"),
        ({"server": {"timeout_sec": 5}}, {}, "the task's own 'timeout'"),
        ({"server": {"resource_policy": "{"}}, {}, "bad 'resource_policy'"),
        ({"server": "empty"}, {}, "must be a JSON object"),
        ({"server": {"context": "a"}, "server.context": "b"}, {}, "'context' twice"),
        ({"server.depth": float("nan")}, {}, "bad 'depth'"),
        ({}, {"server": ["memory_mode"]}, "--server takes NAME=VALUE"),
        ({}, {"server": ["workspace_root=/"]}, "--server 'workspace_root' is set by the run"),
        ({"expected": "?"}, {}, "only punctuation"),
        ({"Final answer": "4"}, {}, "--field 'expected=Final answer'"),
        ({}, {"field": ["expected=answer"]}, "names a column that no task has"),
        ({}, {"field": ["task_id=id"]}, "a task has no such field"),
        ({"attachments": "folder"}, {}, "is not a file"),
        ({"attachments": "gone.pdf"}, {}, "does not exist"),
        ({"attachments": "a, b.txt", "workspace": "folder"}, {}, "would overwrite"),
        ({"attachments": "tasks", "expected": "4"}, {}, "is part of a check"),
    ],
)
def test_a_fault_names_its_remedy(read, row, given, message):
    with pytest.raises(InputError, match=message):
        read(row, **given)


def test_a_column_can_be_sent_to_the_server_or_ignored(read):
    task = read({"context": "c", "solution": "It's 4."}, field=["server.context=context", "_solution=solution"])
    assert (task.server, task.solution) == ({"context": "c"}, "")


def test_each_counts_in_the_digest(tmp_path):
    (file := tmp_path / "a").write_text("a")
    changes = {}, {"expected": "1"}, {"expected": "2"}, {"server": {"a": 1}}, {"attachments": (file,)}
    digests = [task_digests([replace(Task("a", "d"), **change)])["a"] for change in changes]
    file.write_text("b")
    assert len({*digests, task_digests([Task("a", "d", attachments=(file,))])["a"]}) == len(changes) + 1


def test_the_server_is_given_the_fields_and_the_attachments_that_it_takes():
    paths = ["/w/a.png", "/w/api_key.txt"]
    body = body_of(Assignment("1", "d", "/w", 5, None, paths, {"memory_mode": "empty"}, True), 125)
    assert (body["attachments"], body["memory_mode"]) == (["/w/a.png"], "empty")
    assert body["answer_protocol"] == "final_answer_line"


def test_a_misspelt_column_is_named_beside_the_faults_that_it_causes(read):
    with pytest.raises(InputError, match="'description=Qeustion' names a column that no task has"):
        read('{"id": "a", "Question": "d"}', field=["description=Qeustion"])


def test_a_field_with_no_column_is_told_its_form(read):
    with pytest.raises(InputError, match="it takes OURS=THEIRS"):
        read({}, field=["id"])
