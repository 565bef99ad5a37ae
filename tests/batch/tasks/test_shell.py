"""S9: a command that bash cannot run is refused before anything is paid for."""

import json
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.batch.tasks import Task, load_tasks, shell
from orchestrator.errors import InputError

REFUSED = {
    "def check(candidate):\n    assert candidate(1) == 2": "is Python",
    "assert total == 3": "is Python",
    "import solution; assert solution.x == 42": "is Python",
    "# the test\nfrom m import f\n    assert f": "is Python",
    '"""Tests."""\nimport m': "is Python",
    "x=1\nassert x": "is Python",
    "x = 1": "is Python",
    'print("ok")': "is Python",
    "#!/usr/bin/env python3\nx=1": "script for python",
    "```bash\npytest\n```": "Markdown",
    "$ pytest -q": "prompt",
    '["pytest", "-q"]': "is a list",
    "['tests/a.py::test_b']": "is a list",
    "# TODO": "always pass",
    "if true; then echo": "does not parse",
    "grep 'x file": "does not parse",
    "The file should (still) exist": "does not parse",
    "[[ a b ]]": "does not parse",
    "true &&": "does not parse",
    "done": "does not parse",
}
ACCEPTED = [
    "python3 <<END\nimport m\nassert m.x\nEND",
    "python -c 'import m; assert m.f(1)'",
    'python -c "\nimport m\nassert m.x\n"',
    "cat <<END\nnever closed",
    "grep -qx 42 n &>> log |& cat; diff <(a) <(b)",
    "shopt -s extglob\nls !(x)",
    "#!/bin/bash\n# import the data\nmake -j",
    '[ "$(cat a)" = "a,b" ]',
    '[ "a", = "$x" ]',
    "source ./lib.sh; assert x",
    "import -window root shot.png",
    "f() { true; }; f",
    "x=1",
    "./import-data",
]


def faults(*commands, bash=None):
    tasks = [Task("a", "d", check=command) for command in commands]
    return {task.check: fault for task, fault in shell.faults_in(tasks, bash or shell.host_bash())}


def test_s9_what_people_paste():
    found = faults(*REFUSED, *ACCEPTED)
    assert found.keys() == REFUSED.keys()
    assert {command: fault for command, fault in found.items() if REFUSED[command] not in fault} == {}


def test_nothing_is_run(tmp_path):
    touch = f": >{tmp_path}/ran"
    shapes = "{}", "set +n\n{}", "}}; {}; {{", ") ; {} ; (", '"; {}; "', "echo $({})", "echo `{}`", "x[$({})]=1"
    faults(*(shape.format(touch) for shape in (*shapes, "cat <<E\n$({})\nE", "{}\nfi", "coproc {}", "time {} &")))
    assert list(tmp_path.iterdir()) == []


pieces = st.sampled_from(
    ["a", " ", "x=1", "'", '"', "'b c'", "if", "fi", "in", "(", ")", "|", "&&", ";", "\n", "$(", "{", "}", "-"]
)


@given(st.lists(pieces, min_size=1, max_size=6).map("".join).map(str.strip).filter(bool))
def test_the_verdict_is_that_of_bash(command):
    done = subprocess.run(["bash", "-n", "-c", "--", command], capture_output=True)
    assert bool(faults(command)) == bool(done.returncode)


def test_a_fault_has_its_line_and_spares_a_task_that_has_a_score(tmp_path):
    rows = [{"id": "a", "description": "d", "setup": "# none"}, {"id": "b", "description": "d", "setup": "fi"}]
    (file := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(InputError, match="1 fault\n  line 2: 'setup' does not parse in bash: syntax error near"):
        load_tasks(file)
    assert len(load_tasks(file, scored={"b"})) == 2


def test_s9_without_bash_on_the_host_that_of_the_image_decides(bench, model, monkeypatch):
    monkeypatch.setattr(shell, "host_bash", lambda: None)
    bench.tasks(
        *({"id": name, "description": "d", "check": check} for name, check in {"a": "a |& b", "b": "if"}.items())
    )
    with pytest.raises(InputError, match=r"be run\n  task b: 'check' does not parse[^\n]*$"):
        bench.run()
    assert (bench.attempts, model.calls) == ([], [])
