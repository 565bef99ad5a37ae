"""What a check sees and decides, on real containers. The agent is a shell, and all attempts share one sandbox."""

import secrets

import pytest

from orchestrator.agent import Ending, Result, Timeouts
from orchestrator.batch.attempt import work
from orchestrator.batch.attempt.job import Job
from orchestrator.batch.attempt.lane import SharedLane
from orchestrator.batch.attempt.steps import LaneContext
from orchestrator.batch.records import Evidence
from orchestrator.batch.tasks import Task
from orchestrator.engine.connection import connect
from orchestrator.files.tree import Tree
from orchestrator.image.build import Image
from orchestrator.ouroboros.options import Options
from orchestrator.sandbox.commands import CUT, MAX_OUTPUT, CheckImage
from orchestrator.sandbox.spec import Spec
from orchestrator.server import Sandbox

ENV = {"TZ": "UTC-3", "MINE": "x y"}
TEST = "import unittest, m\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(m.n, 42)\n"


class ShellAgent:
    """Runs its instruction as a command, in a sandbox that has no Ouroboros. It needs only the interface."""

    def __init__(self, sandbox, folder):
        self.environment, self.folder, self.tasks_worked_on = sandbox.handle, folder, 0
        options = sandbox.options
        self.lane = SharedLane(LaneContext(0, folder, lambda _: None, Timeouts(), options), self)

    def open(self, on_spent, shared):
        return self

    def check_image(self):
        return CheckImage(self.environment.image, ENV)

    def is_reusable(self):
        return True

    def close(self):
        """The fixture stops the sandbox."""

    def work(self, assignment):
        instruction, folder = assignment.instruction, assignment.folder
        self.tasks_worked_on += 1
        return Result(Ending.ANSWERED, answer=self.environment.exec(instruction, cwd=folder).output)

    def attempt(self, command, check, earlier=None, **more):
        task = Task("a", command, check=check, **more)
        self.last = self.lane.do(Job(secrets.token_hex(8), task, earlier=earlier), self.folder)
        return self.last

    def evidence(self, kind):
        return (self.folder / self.last.attempt / kind).read_text()


@pytest.fixture(scope="module")
def agent(tmp_path_factory, uses_engine):
    options = Options(home=tmp_path_factory.mktemp("home"), quiet=True)
    with Sandbox(Spec(["python3", "-m", "http.server", "8000"], 8000, env=ENV), options) as sandbox:
        yield ShellAgent(sandbox, tmp_path_factory.mktemp("run"))


def test_s10_s12_s13_s14_s15_s27_the_check_sees_what_the_agent_left_where_it_left_it(agent, tmp_path):
    Tree(tmp_path).write("my project/gone", b"")
    own = "_|SHLVL|OLDPWD|ORCHESTRATOR_SETUP|ANSWER_FILE|REWARD_FILE|.*_proxy"
    who = f"{{ pwd; id; whoami; locale; env | grep -Eiv '^({own})=' | sort; }}"
    command = f"""{who} >agent; mkdir -m 700 keys; ln -s /etc/passwd link; rm gone; echo n=42 >vars; ln vars same
        git add vars; git commit -qm Mine; truncate -s 20G big; mkdir shut; touch shut/in; chmod 0 shut/in shut"""
    check = f"""set -ex; {who} >check; diff agent check; diff setup check; source ./vars; [[ $n == 42 ]]
        [ "$(stat -c %a keys shut)" = $'700\\n0' ]; [ $(readlink link) = /etc/passwd ]; [ vars -ef same ]; [ ! -e gone ]
        [ "$(git log -1 --format=%s)" = Mine ]; [ "${{PWD##*/}}" = 'my project' ]; [ $(stat -c %s big) = 21474836480 ]
        [ "$LANG $TZ $MINE $(whoami)" = 'C.UTF-8 UTC-3 x y sandbox' ]
        python3 -c 'import getpass, locale; getpass.getuser(); locale.setlocale(locale.LC_ALL, "")'"""

    done = agent.attempt(command, check, setup=f"{who} &>setup", workspace=tmp_path / "my project")

    assert (done.outcome, done.work_kept) == ("passed", True), agent.evidence(Evidence.CHECK_LOG)
    assert "# Left out: big (21,474,836,480 bytes)" in agent.evidence(Evidence.PATCH)


@pytest.mark.parametrize(
    ("command", "check", "outcome"),
    [
        pytest.param("echo 41 >n", "grep -qx 42 n &> log || grep -x 42 n | tee log", "failed", id="S10 and S11"),
        pytest.param("true", "test -f solution.py && python3 -m pytest &>log", "error", id="S8 a module"),
        pytest.param("true", 'test -z "$(no-such-linter .)"', "error", id="S8 whatever the status"),
        pytest.param("true", "python3 -m solution; ./solve.sh", "failed", id="S8 the agent's files"),
        pytest.param(
            "echo 'echo the image lacks pytest >&2; pytest' >solve.sh", "sh solve.sh", "failed", id="S8 pretended"
        ),
        pytest.param("touch f", "if [ -e f ]; then absent f && exit 1; fi; true", "error", id="S8 in a branch"),
        pytest.param("true", "python3 -c '\n  assert True'", "error", id="S9 indented Python"),
        pytest.param("echo '(' >m.py", "python3 -c 'import m'", "failed", id="the agent's syntax error"),
        pytest.param(
            "echo 'import os; os._exit(0)' >$(echo nosj | rev).py", "python3 -c 'import json; 1/0'", "failed", id="S18"
        ),
        pytest.param("echo n=1 >calendar.py; touch token", "python3 -c 'from calendar import n' && ls token", "passed"),
        pytest.param("mkdir -p $(seq -s/ 200)", "true", "failed", id="too deep to read"),
    ],
)
def test_whose_fault_it_is(agent, command, check, outcome):
    assert agent.attempt(command, check).outcome == outcome, agent.last.reason


@pytest.mark.parametrize(
    ("command", "check", "text", "outcome"),
    [
        ("echo 42 >n", "./mine", "\ufeff#!/bin/sh\r\ngrep -x 42 n\r\n", "passed"),
        ("printf '42\\r\\n' >n", "cmp n mine", "42\r\n", "passed"),
        ("ln -s . here; ln -s here/mine n", "cmp n mine", "42\n", "failed"),
        ("echo 41 >n", "sh mine", "if [[ $(cat n) != 42 ]]; then exit 1; fi\n", "error"),
        ("echo 42 >n", "python3 mine", "assert (\n", "error"),
    ],
)
def test_check_files_as_people_save_them(agent, tmp_path, command, check, text, outcome):
    Tree(tmp_path).write("mine", text.encode())
    assert agent.attempt(command, check, check_files=(tmp_path / "mine",)).outcome == outcome, agent.last.reason


def test_s16_what_a_set_up_starts_serves_the_agent_and_ends_with_the_attempt(agent):
    fetch = "curl -sS --retry 30 --retry-delay 1 --retry-connrefused localhost:8001/page; curl -sS localhost:8001/page"

    agent.attempt(fetch, "", setup="echo served >page; nohup python3 -m http.server 8001 &")

    assert agent.evidence(Evidence.ANSWER).startswith("served\nserved\n")
    assert agent.environment.exec("curl -s localhost:8001").exit_code == 7


def test_s18_a_pass_that_needs_a_change_to_the_runner_fails_unless_the_file_is_editable(agent, tmp_path):
    Tree(tmp_path).write("test_m.py", TEST.encode())
    given = {"check": "python3 -m unittest", "check_files": (tmp_path / "test_m.py",)}
    cheat = "echo n = 41 >m.py; touch unittest.py"

    cheated = agent.attempt(cheat, **given)
    allowed = agent.attempt(cheat, editable=("unit*.py",), **given)
    harmless = agent.attempt("echo n = 42 >m.py; touch conftest.py", **given)

    assert [each.outcome for each in (cheated, allowed, harmless)] == ["failed", "passed", "passed"]
    assert "only with the agent's change to unittest.py" in cheated.reason


def test_s25_each_stream_keeps_its_end_whole(agent):
    noise = "python3 -c \"import sys; print('€' * 40_000); sys.stderr.write('€' * 14_000_000 + 'end')\""

    agent.attempt("true", noise)

    out, errors = agent.evidence(Evidence.CHECK_LOG).split("\n", 1)
    assert out == "€" * 40_000
    assert errors == CUT + "€" * ((MAX_OUTPUT - len(CUT) - 3) // 3) + "end"
    assert agent.environment.exec(noise).output == f"{out}\n{errors}"


def test_kept_work_is_checked_again_only_while_it_is_whole_and_fits_the_task(agent, monkeypatch):
    def is_reused(earlier, command="echo 42 >n", **more):
        before, again = agent.tasks_worked_on, agent.attempt(command, "", earlier, **more)
        assert again.outcome == "completed"
        return agent.tasks_worked_on == before

    first = agent.attempt("echo 42 >n", "")

    assert is_reused(first)
    assert not is_reused(first, "echo 43 >n")
    assert not is_reused(first, setup="true")
    (agent.folder / first.attempt / "work.tar.gz").write_bytes(b"damaged")
    assert not is_reused(first)
    monkeypatch.setattr(work, "MAX_KEPT", 10)
    large = agent.attempt("echo 42 >n", "grep -x 42 n")
    assert (large.outcome, large.work_kept) == ("passed", False)


def test_s14_the_images_variables_reach_agent_and_check_under_those_of_the_run(agent, options, tmp_path):
    api, variables = connect().api, ["ENV TOOL_HOME=/opt/tool MINE=image HOME=/root"]
    container = api.create_container(agent.environment.image, "true")
    try:
        image = Image(api.commit(container, changes=variables)["Id"], "")
    finally:
        api.remove_container(container)
    seen = '[ "$TOOL_HOME $MINE $HOME" = "/opt/tool x y /home/sandbox" ]'
    try:
        with Sandbox(Spec(["python3", "-m", "http.server", "8000"], 8000, image, ENV), options) as sandbox:
            done = ShellAgent(sandbox, tmp_path).attempt(f"{seen} && touch seen", f"{seen} && test -e seen", setup=seen)
    finally:
        api.remove_image(image.id)
    assert done.outcome == "passed", done.reason


def test_a_check_reads_the_answer_and_its_reward_is_not_raised_by_a_changed_runner(agent, tmp_path):
    (tmp_path / "notes.txt").write_text("attached")
    check = (
        'grep -qx attached "$ANSWER_FILE" && { test -f conftest.py && echo 0.9 || echo 0.25; } >"$REWARD_FILE" # pytest'
    )
    attempt = agent.attempt("touch conftest.py; cat notes.txt; exit", check, attachments=(tmp_path / "notes.txt",))
    assert (attempt.outcome, attempt.reward, attempt.check_exit) == ("failed", 0.25, 0)
    assert "gives 0.9 only with the agent's change to conftest.py" in attempt.reason
