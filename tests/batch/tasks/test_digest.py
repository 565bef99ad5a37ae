import shutil
from dataclasses import replace

import pytest

from orchestrator.batch.tasks import Task, task_digests
from orchestrator.batch.tasks.digest import same_task
from orchestrator.errors import InputError
from orchestrator.files import digest


def task_in(root):
    return Task("a", "d", root / "ws", "s", "c", (root / "hidden.py",), 60)


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "one"
    (root / "ws" / "src").mkdir(parents=True)
    (root / "ws" / "src" / "a.py").write_text("a")
    (root / "ws" / "loop").symlink_to(".")
    (root / "hidden.py").write_text("h")
    return root


def test_place_tags_and_caches_do_not_count(root, tmp_path):
    moved = shutil.copytree(root, tmp_path / "two", symlinks=True)
    for name in (".git", "__pycache__"):
        (moved / "ws" / name).mkdir()
    assert task_digests([replace(task_in(moved), tags=("x",), timeout=60.0)]) == task_digests([task_in(root)])


@pytest.mark.parametrize(
    "change",
    [{"description": "e"}, {"setup": ""}, {"check": "x"}, {"timeout": 61}, {"workspace": None}, {"check_files": ()}],
)
def test_each_field_counts(root, change):
    assert task_digests([replace(task_in(root), **change)]) != task_digests([task_in(root)])


@pytest.mark.parametrize(
    "change",
    [
        lambda root: (root / "ws/src/a.py").write_text("b"),
        lambda root: (root / "ws/src/a.py").chmod(0o755),
        lambda root: (root / "ws/src/a.py").rename(root / "ws/a.py"),
        lambda root: (root / "ws/empty").mkdir(),
        lambda root: (root / "ws/loop").unlink() or (root / "ws/loop").symlink_to("src"),
        lambda root: (root / "hidden.py").write_text("i"),
    ],
)
def test_each_change_to_a_file_counts(root, change):
    before = task_digests([task_in(root)])
    change(root)
    assert task_digests([task_in(root)]) != before


def test_editable_counts_but_not_its_order(root):
    none, one, other = (task_digests([replace(task_in(root), editable=e)]) for e in ((), ("a", "b"), ("b", "a")))
    assert none != one == other


def test_s19_what_a_link_in_a_check_folder_leads_to_counts(root):
    (root / "checks").mkdir()
    (root / "checks/link").symlink_to("../hidden.py")
    task = replace(task_in(root), check_files=(root / "checks",))
    before = task_digests([task])["a"]
    (root / "hidden.py").write_text("changed")
    after = task_digests([task])["a"]
    assert not same_task(before, after)
    assert same_task(before.partition("+")[0], after)
    (root / "checks/round").symlink_to(".")
    with pytest.raises(InputError, match="circle"):
        task_digests([task])


def test_a_shared_workspace_is_read_once(root, monkeypatch):
    read = []
    monkeypatch.setattr(digest, "file_sha256", lambda file, path: read.append(str(path)) or file.close())
    assert len(task_digests(replace(task_in(root), id=str(n)) for n in range(5))) == 5
    assert read.count(str(root / "ws/src/a.py")) == 1


def test_ignored_paths_leave_the_workspace_but_not_the_check_files(root):
    task, ignore = replace(task_in(root), workspace=root), [root / "tasks.csv", root / "hidden.py"]
    before = task_digests([task], ignore)
    (root / "tasks.csv").write_text("more")
    assert task_digests([task], ignore) == before
    (root / "hidden.py").write_text("changed")
    assert task_digests([task], ignore) != before
