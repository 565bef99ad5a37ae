"""A run scores the inputs that its manifest names, and continues only on the same."""

import json
import os
import subprocess
from contextlib import contextmanager

import pytest

from orchestrator.batch import run as running
from orchestrator.batch.lanes import LocalLanes
from orchestrator.batch.options import RunOptions
from orchestrator.batch.records import MANIFEST, read_attempts, read_manifest
from orchestrator.batch.store import inputs
from orchestrator.batch.tasks import Task
from orchestrator.demo import script
from orchestrator.errors import InputError


class Rig:
    """The real `run`, with lanes that call `act` in place of an attempt."""

    def __init__(self, root):
        self.root, self.out, self.agent, self.built = root, root / "run", {}, 0
        self.act = lambda job: None

    def run(self, tasks, **given):
        usual = {"repo": self.root / "clone", "out": self.out, "home": self.root / "home", "lanes": 1}
        return running.run(tasks, RunOptions(**usual | given))

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)

    @contextmanager
    def open(self, *_):
        self.built += 1
        yield self

    def describe(self):
        return self.agent

    @contextmanager
    def lanes(self, folder, post, **_):
        yield LocalLanes(lambda lane: self, folder, post)

    def do(self, job, evidence):
        self.act(job)
        return job.answer(0, "passed")

    def close(self):
        pass


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "_open_runner", (rig := Rig(tmp_path)).open)
    return rig


def git(folder, *arguments):
    return subprocess.check_output(
        ["git", "-C", folder, "-c", "user.name=a", "-c", "user.email=a@b", *arguments], text=True
    )


def test_s19_edits_in_mid_run_reach_no_attempt(rig):
    files = {"project/code": "old", "project/tests/inside": "old", "check": "old", "target": "old", "folder/own": "old"}
    rig.write(files)
    (rig.root / "folder/link").symlink_to("../target")
    (rig.root / "project/tests").chmod(0o700)
    os.mkfifo(rig.root / "project/pipe")
    checks = tuple(rig.root / name for name in ("check", "folder", "project/tests/inside"))
    seen = []

    def act(job):
        rig.write(dict.fromkeys(files, "new"))
        task = job.task
        check, folder, inside = task.check_files
        seen.append([path.read_text() for path in (task.workspace / "code", check, folder / "link", inside)])
        assert [task.place_of(path) for path in task.check_files] == ["check", "folder", "tests/inside"]
        assert (task.workspace.name, (task.workspace / "tests").stat().st_mode & 0o777) == ("project", 0o700)
        assert list((task.workspace / "tests").iterdir()) == []

    rig.act = act
    rig.run([Task(name, "d", rig.root / "project", "", "true", checks) for name in "ab"], repeat=2)

    assert seen == [["old"] * 4] * 4
    assert list((rig.root / "home/inputs").iterdir()) == []


@pytest.mark.parametrize("kind", ["main", "linked", "shared"])
def test_s19_nor_does_a_commit(rig, kind):
    rig.write({"main/code": "old"})
    for command in "init -q", "add .", "commit -qm Old", "worktree add -q ../linked", "clone -q --shared . ../shared":
        git(rig.root / "main", *command.split())
    seen = []

    def act(job):
        git(rig.root / kind, "commit", "-q", "--allow-empty", "-m", "New")
        seen.append(git(job.task.workspace, "log", "--all", "--format=%s") + git(job.task.workspace, "status", "-s"))

    rig.act = act
    rig.run([Task("a", "d", rig.root / kind)], repeat=2)
    assert seen == ["Old\n"] * 2


def test_s19_past_the_bound_copies_come_and_go_and_a_changed_task_gets_no_score(rig, monkeypatch):
    monkeypatch.setattr(inputs, "AHEAD_BYTES", 0)
    rig.write({f"{name}/code": "old" for name in "abcd"})
    tasks, copies = [Task(name, "d", rig.root / name) for name in "abcd"], []

    def act(job):
        rig.write({"c/code": "new"})
        copies.append([path.name for path in rig.root.glob("home/inputs/*/*/*")])

    rig.act = act
    rig.run(tasks, retries=0)

    assert copies == [["a"], ["b"], ["d"]]
    (lost,) = (each for each in read_attempts(rig.out) if each.outcome == "error")
    assert (lost.id, lost.cost_usd, "has changed since the run began" in lost.reason) == ("c", 0, True)
    assert rig.run(tasks).tally.outcomes == {"passed": 4}


def test_a_lane_that_never_got_a_job_lets_the_run_end(rig, monkeypatch):
    rig.write({"a/code": "old"})
    rig.describe = lambda: rig.write({"a/code": "new"}) or {}
    assert rig.run([Task("a", "d", rig.root / "a")]).tally.outcomes == {"error": 1}


def test_s19_in_real_attempts(bench):
    bench.write({"ws/code": "old", "target": "grep -qx old code", "checks/own": ""})
    (bench.root / "checks/test.sh").symlink_to("../target")
    task = Task("a", script(), bench.root / "ws", "", "sh checks/test.sh", (bench.root / "checks",))

    running.run([task], bench.options(), lambda event: bench.write({"ws/code": "new", "target": "false"}))

    assert bench.outcomes == [("a", "passed")]


def row(port):
    return [{"name": "mine", "base_url": f"http://127.0.0.1:{port}/v1", "key_optional": True}]


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("connect_to", ["a.test=127.0.0.1:1"], ["a.test=127.0.0.1:2"]),
        ("connect_to", [], ["a.test=127.0.0.1:2"]),
        ("providers", row(1), row(2)),
        ("forward_port", [1], [2]),
        ("mode", "fresh", "shared"),
    ],
)
def test_s20_another_model_is_refused_before_anything_is_built(rig, name, first, second):
    rig.run([Task("a", "d")], **{name: first})
    with pytest.raises(InputError, match=f"{name}: .* -> "):
        rig.run([Task("a", "d"), Task("b", "d")], **{name: second})
    assert rig.built == 1


def test_what_an_old_manifest_lacks_is_filled_in_and_then_held(rig):
    rig.run([Task("a", "d")])
    old = json.loads((rig.out / MANIFEST).read_text())
    del old["model"], old["conditions"]["connect_to"]
    (rig.out / MANIFEST).write_text(json.dumps(old))

    rig.agent = {"model": "big"}
    rig.run([Task("a", "d")], connect_to=["a.test=127.0.0.1:1"])

    assert read_manifest(rig.out).model == "big"
    rig.agent = {"model": "small"}
    with pytest.raises(InputError, match='model: "big" -> "small"'):
        rig.run([Task("a", "d")], connect_to=["a.test=127.0.0.1:1"])


def test_a_task_made_in_python_is_judged_too(rig):
    with pytest.raises(InputError, match="task a: 'check' is Python"):
        rig.run([Task("a", "d", check="assert done")])
    assert rig.built == 0
