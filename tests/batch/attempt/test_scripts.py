"""What is read from a check's text and output."""

import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.batch.attempt.check.pipelines import with_true_status
from orchestrator.batch.attempt.check.tools import lacking, probe
from orchestrator.sandbox.commands import Completed


def bash(script, folder):
    return subprocess.run(["bash", "-c", script], cwd=folder, capture_output=True, text=True, stdin=subprocess.DEVNULL)


@pytest.mark.parametrize(
    "check",
    [
        "TEST | tee log",
        "TEST 2>&1 | tee log | tail -n 3 >/dev/null # a | comment",
        "TEST |& /usr/bin/tee log && echo fine",
        "set -e\nTEST |\n  cat\necho fine",
        "(cd . && TEST) | sed 's/^/ | /'",
        "{ echo a; TEST; } | tee log; exit $?",
        "for n in 1; do TEST; done | tee log",
        "if ! TEST | tee log; then exit 1; fi",
        "f() { TEST | tee log; }; f",
        "function f { TEST | tee log; }; f",
        "bash <<'END' | tee log\necho ') | cat'; TEST\nEND",
        'case cat in dog|cat) TEST | tee "$(echo log | cat)";; esac',
        "[[ a =~ (a|cat) ]] && (( 1 | 2 )) && a=(1 2) && TEST | cat",
        "yes | grep -q y && TEST",
        "(echo usage; exit 2) | grep usage | tee log && TEST",
        "yes | head -1 >input; test $? = 0 && TEST",
        "x=$(false | wc -l) && TEST",
        "false | tee log; test ${PIPESTATUS[1]} = 0 && TEST",
        "false | awk '{} END {exit 0}' && TEST",
        "false | tee log || TEST",
        "TEST || yes | head -1",
    ],
)
def test_s11_a_filter_hides_no_failure_and_makes_none(check, tmp_path):
    right, wrong = (bash(with_true_status(check.replace("TEST", test)), tmp_path) for test in ("true", "false"))
    assert (right.returncode, right.stderr) == (0, "")
    assert wrong.returncode


PARTS = [
    "a",
    "tee",
    "cat",
    "|",
    "||",
    "&&",
    ";",
    "\n",
    "(",
    ")",
    "{",
    "}",
    "'",
    '"',
    "$(",
    "`",
    "#",
    "!",
    ">f",
    "<<E",
    "E",
]
SCRIPTS = st.recursive(
    st.sampled_from(["a", "tee log", "cat >f", "x='|' b", 'c "$(d | cat)"', "[[ a || b ]]", "e \\| cat"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            [
                "{} | {}",
                "{} && {}",
                "{}\n{}",
                "( {} ) || {}",
                "{{ {}; }} | {}",
                "if {}; then {}; fi",
                "case a in a|cat) {};; (b|tee) {};; esac",
            ]
        ),
        inner,
        inner,
    ),
    max_leaves=8,
)


@given(SCRIPTS | st.lists(st.sampled_from(PARTS), max_size=10).map(" ".join))
def test_a_script_that_parses_still_does(script):
    def parses(text):
        return subprocess.run(["bash", "-n", "-c", text], capture_output=True).returncode == 0

    assert parses(probe(script))
    assert parses(with_true_status(script)) or not parses(script)


@pytest.mark.parametrize(
    ("check", "needed"),
    [
        ("absent -q", True),
        ("test -f x && A=1 timeout 60 absent &>log", True),
        ('[[ "$(absent a.js)" == 42 ]]', True),
        ("for f in *; do absent $f || exit 1; done", True),
        ("absent || { echo failed; exit 1; }; echo fine", True),
        ("/usr/bin/absent", True),
        ("./absent; echo absent; grep 'a; absent' f # ; absent", False),
        ("cat <<END\nabsent\nEND", False),
        ("absent || true", False),
        ("(absent; true) || true", False),
        ("true || absent", False),
        ("test -f x && absent; true", False),
        ("command -v absent && absent", False),
        ("if false; then absent; fi", False),
        ("if absent TODO out; then exit 1; fi", True),
        ("if [ $(echo 1 | absent) = 1 ]; then true; fi", True),
        ("if absent --version; then absent; fi", False),
        ("if true; then true; elif absent; then true; fi", False),
        ("grep -q 42 n && exit 0; absent", False),
        ("PATH=$PWD/bin:$PATH absent", False),
        ("source ./functions && absent", False),
        ("absent() { true; }; absent", False),
        ("function absent { true; }; absent", False),
        ("for absent in a; do true; done", False),
    ],
)
def test_s8_which_commands_a_check_needs_whatever_the_agent_did(check, needed, tmp_path):
    assert ("absent" in bash(probe(check), tmp_path).stderr) == needed


NO_NUMPY = "ModuleNotFoundError: No module named 'numpy'"


@pytest.mark.parametrize(
    ("check", "own_file", "errors", "tool"),
    [
        ("sh t.sh", "jq .", "t.sh: 1: jq: not found", "jq"),
        ("make test", "", "make: pytest: No such file or directory\nmake: *** [test] Error 127", "pytest"),
        (
            "PYTHONPATH=. python -m pytest",
            "",
            "/opt/venv/bin/python: No module named pytest",
            "the Python module pytest",
        ),
        ("python t.sh", "import numpy", NO_NUMPY, "the Python module numpy"),
        ("python main.py", "", NO_NUMPY, ""),
        ("python t.sh", "import solution", "ModuleNotFoundError: No module named 'solution'", ""),
        ("bash mend-me.sh", "", "mend-me.sh: line 1: ehco: command not found", ""),
        ("PATH=bin:$PATH mine", "", "check: line 1: mine: command not found", ""),
        ("pytest || grep -q 42 n", "", "check: line 1: pytest: command not found", ""),
        (
            ". v/activate; pytest",
            "",
            "v/activate: No such file or directory\ncheck: line 1: pytest: command not found",
            "",
        ),
    ],
)
def test_s8_what_a_failure_without_the_agents_work_shows(check, own_file, errors, tool):
    assert lacking(Completed(127, "", errors + "\n"), check, {"t.sh": own_file}) == tool
