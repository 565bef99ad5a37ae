"""`--rescore` and `--redo`, with the real attempts and run folder. The agent answers at once and has no container."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from orchestrator.agent import Ending, Result, Timeouts
from orchestrator.batch.attempt.lane import Lane
from orchestrator.batch.attempt.steps import LaneContext
from orchestrator.batch.options import RunOptions
from orchestrator.batch.records import KEPT_WORK, RESULTS, read_attempts, read_manifest, standing
from orchestrator.batch.tasks import Task
from orchestrator.errors import InputError
from orchestrator.files.tree import Tree
from orchestrator.ouroboros.presets import get_task_fields
from tests.support.lanes import drive_fake_lanes

TASKS = [Task("a", "4", expected="5"), Task("b", "6", expected="6")]
MENDED = [replace(TASKS[0], expected="4"), TASKS[1]]


class Parrot:
    """Answers with its instruction. It is its own session and environment."""

    def __init__(self, root):
        self.root, self.out, self.environment, self.worked = root, root / "run", self, []
        self.workspaces = Tree(root / "workspaces")
        self.workspaces.root.mkdir()
        self.open = lambda *_, **__: self
        self.head = self.logs = self.close = lambda *_: ""
        self.breaches, self.audit = lambda *_, **__: {}, list

    def work(self, assignment):
        self.worked.append(assignment.instruction)
        return Result(Ending.ANSWERED, answer=assignment.instruction)

    def run(self, tasks, **given):
        """Returns what the agent has worked on."""
        usual = {"repo": self.root / "clone", "out": self.out, "home": self.root / "home", "lanes": 1}
        options, self.worked = RunOptions(**usual | given), []

        def lane(index, post):
            return Lane(LaneContext(index, self.out, post, Timeouts(), options), self)

        drive_fake_lanes(tasks, options, lane)
        return self.worked

    @contextmanager
    def killed_after(self, lines):
        before = (self.out / RESULTS).read_text().count("\n")
        yield
        (self.out / RESULTS).write_text("".join((self.out / RESULTS).read_text().splitlines(True)[: before + lines]))

    @property
    def scores(self):
        found = standing(read_attempts(self.out), read_manifest(self.out).withdrawn)
        return [(key.id, found[key].outcome, found[key].revision) for key in sorted(found)]


@pytest.fixture
def parrot(tmp_path):
    return Parrot(tmp_path)


def test_a_changed_answer_is_rescored_only_when_asked_and_by_adding_to_the_ledger(parrot):
    parrot.run(TASKS)
    ledger = (parrot.out / RESULTS).read_text()
    with pytest.raises(InputError, match=r'(?s)expected: "5" -> "4".*--rescore'):
        parrot.run(MENDED)
    assert parrot.run([*MENDED, Task("c", "new")], rescore=True) == []
    assert parrot.scores == [("a", "passed", "rescored"), ("b", "passed", None)]
    assert (parrot.out / RESULTS).read_text().startswith(ledger)
    first, _, again = read_attempts(parrot.out)
    assert (again.replaces, again.work_of, again.cost_usd) == (first.attempt, first.attempt, 0)
    assert parrot.run(TASKS, rescore=True) == []
    assert parrot.scores[0] == ("a", "failed", "rescored")


def test_after_a_kill_no_old_score_stands_and_any_resume_finishes_every_repeat(parrot):
    parrot.run(TASKS[:1], repeat=3)
    with parrot.killed_after(1):
        parrot.run(MENDED[:1], rescore=True)
    assert parrot.scores == [("a", "passed", "rescored")]
    assert parrot.run(MENDED[:1]) == []
    assert parrot.scores == [("a", "passed", "rescored")] * 3


def test_a_redo_that_was_killed_is_not_paid_for_twice(parrot):
    parrot.run(TASKS)
    tasks = [replace(TASKS[0], description="5"), TASKS[1]]
    with parrot.killed_after(1):
        assert parrot.run(tasks, redo=["a", "b"]) == ["5", "6"]
    assert parrot.run(tasks, redo=["a", "b"]) == ["6"]
    assert parrot.scores == [("a", "passed", "redone"), ("b", "passed", "redone")]
    assert parrot.run(tasks, redo=["a", "b"]) == ["5", "6"]


def test_what_cannot_be_rescored_is_refused_before_anything_changes(parrot, tmp_path):
    (workspace := tmp_path / "project").mkdir()
    (folder := tmp_path / "harbor").mkdir()
    third, fourth = Task("c", "7", workspace, expected="7"), Task("d", "8", expected="8")
    # The preset that a task folder brings.
    preset = {"preset": "terminal-bench", "server": get_task_fields(has_memory=False)}
    parrot.run([*TASKS, third, fourth], **preset)
    manifest = read_manifest(parrot.out)
    (parrot.out / "attempts" / next(read_attempts(parrot.out)).attempt / KEPT_WORK).write_bytes(b"cut")
    (workspace / "new").touch()
    tasks = [MENDED[0], replace(TASKS[1], server={"context": "x"}), third, replace(fourth, folder=folder)]
    with pytest.raises(InputError, match=r"(?s)a: .*not kept.*b: its server.*c: the files.*d: .*live container"):
        parrot.run(tasks, rescore=True, **preset)
    assert read_manifest(parrot.out) == manifest


def test_a_rescored_task_stays_in_its_lineage_and_cannot_be_redone(parrot):
    shape = {"mode": "evolve", "lanes": 2}
    parrot.run(TASKS[::-1], **shape)
    assert parrot.run(MENDED, rescore=True, **shape) == []
    assert [attempt.lane for attempt in read_attempts(parrot.out) if attempt.id == "a"] == [1, 1]
    with pytest.raises(InputError, match="its lineage has learned from it"):
        parrot.run(MENDED, redo=["a"], **shape)


def test_a_misspelt_folder_or_id_is_refused(parrot):
    with pytest.raises(InputError, match="there is no run"):
        parrot.run(TASKS, rescore=True)
    parrot.run(TASKS[:1])
    with pytest.raises(InputError, match="no task has the id 'z'"):
        parrot.run(TASKS, redo=["z"])


def test_a_redo_of_a_task_that_a_filter_leaves_out_says_so(parrot):
    parrot.run(TASKS)
    with pytest.raises(InputError, match=r"task b cannot be redone, since .* leaves it out"):
        parrot.run(TASKS, redo=["b"], limit=1)
