"""The parts of a lane."""

import hashlib
import os
import time
from pathlib import Path

import pytest

from orchestrator.batch.attempt.files import add_check_files
from orchestrator.batch.attempt.job import SLEPT
from orchestrator.batch.events import LaneChanged, Phase, Stop
from orchestrator.batch.evolve.checkpoint import Checkpoint
from orchestrator.batch.options import RunOptions
from orchestrator.batch.run import choose_tasks, run
from orchestrator.batch.tasks import Task
from orchestrator.demo import commit_all
from orchestrator.errors import EngineError, InputError
from orchestrator.files.tree import Tree
from orchestrator.ouroboros.server import IsolatedServer


@pytest.mark.parametrize("price", ["m", "m=3", "m=3/x", "m=-1/2", "m=nan/1"])
def test_a_malformed_price_is_refused(price):
    with pytest.raises(InputError, match="price"):
        RunOptions(price=[price])


def test_check_files_replace_what_the_agent_planted_and_follow_no_link(tmp_path):
    names = ["ws/deep/in.txt", "checks/linked.txt", "checks/folder.txt", "checks/suite/test.py", "checks/data/d.txt"]
    for name in names:
        Tree(tmp_path).write(name, b"real")
    for name in ("outside/precious", "copy/folder.txt/x", "copy/suite/__pycache__/test.pyc", "copy/suite/work.py"):
        Tree(tmp_path).write(name, b"theirs")
    copy, outside = tmp_path / "copy", tmp_path / "outside"
    for name, target in {"linked.txt": outside / "precious", "deep": outside, "data": outside}.items():
        (copy / name).symlink_to(target)
    files = (tmp_path / names[0], *(tmp_path / "checks").iterdir())

    add_check_files(Task("a", "", workspace=tmp_path / "ws", check_files=files), copy)

    found = {str(path.relative_to(copy)): path.read_text() for path in copy.rglob("*") if path.is_file()}
    assert found == {name.partition("/")[2]: "real" for name in names} | {"suite/work.py": "theirs"}
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("precious", "theirs")]


def test_a_checkpoint_restores_its_latest_state_and_shares_unchanged_files(tmp_path):
    checkpoint = Checkpoint(tmp_path)
    data = Tree(checkpoint.data_root)
    data.root.mkdir()
    data.write("state/same", b"same")
    data.write("changed", b"old")
    os.utime(data.root / "changed", ns=(1, 1))
    time.sleep(0.02)  # file times have a coarse clock
    checkpoint.save("one")
    same = f"before.*/chunks/{hashlib.sha256(b'same').hexdigest()}"
    inode = next(tmp_path.glob(same)).stat().st_ino
    os.link(next(tmp_path.glob(same)), tmp_path / "keeps-the-inode-in-use")
    data.write("changed", b"new")
    os.utime(data.root / "changed", ns=(1, 1))
    checkpoint.save("two")
    data.write("later", b"unscored")
    data.remove("state/same")

    checkpoint.restore()

    assert checkpoint.attempt == "two"
    assert [data.read(name, 99) for name in ("state/same", "changed", "later")] == [b"same", b"new", None]
    assert [path.stat().st_ino for path in tmp_path.glob(same)] == [inode]


def test_an_attempt_during_which_the_host_slept_is_not_scored(bench, monkeypatch):
    wall, naps = time.time, [3600]

    def sleep_once(event):
        if isinstance(event, LaneChanged) and event.phase is Phase.WORKING and naps:
            nap = naps.pop()
            monkeypatch.setattr(time, "time", lambda: wall() + nap)

    run([Task("a", "Work", check="true")], bench.options(), sleep_once)

    assert [(each.outcome, each.reason) for each in bench.attempts] == [("error", SLEPT), ("passed", "")]


def test_an_engine_that_goes_down_stops_the_batch_and_fails_nothing(bench, monkeypatch):
    """Field case 21."""

    def unreachable(*_, **__):
        raise EngineError("cannot reach the engine")

    monkeypatch.setattr(IsolatedServer, "start", unreachable)

    ended = run([Task(str(number), "Work", check="true") for number in range(50)], bench.options())

    assert [each.outcome for each in bench.attempts] == ["error"] * 5
    assert (ended.stop, ended.reason) == (Stop.ERRORS, "5 errors in a row; the last: cannot reach the engine")


@pytest.mark.parametrize(
    ("workspace", "check_file", "out", "fault"),
    [
        ("ws", "ws/check.sh", "ws/run", "overlaps the run folder"),
        ("clone", "ws/check.sh", "run", "overlaps the clone"),
        ("home/ws", "ws/check.sh", "run", "overlaps our own state"),
        ("ws", "clone/check.sh", "run", "agents can read the clone"),
        ("ws", "ws", "run", "cannot be hidden"),
        ("ws", "ws/check.sh", "clone/run", "inside the clone"),
    ],
)
def test_a_layout_that_would_leak_a_check_or_change_the_users_files_is_refused(
    tmp_path, monkeypatch, workspace, check_file, out, fault
):
    monkeypatch.chdir(tmp_path)
    for name in ("ws/check.sh", "clone/check.sh", "home/ws/file"):
        Tree(tmp_path).write(name, b"true")
    commit_all(tmp_path / "clone", "Start")
    task = Task("a", "Work", Path(workspace), check="true", check_files=(Path(check_file),))

    with pytest.raises(InputError, match=fault):
        choose_tasks([task], RunOptions(repo="clone", out=out, home="home"))
