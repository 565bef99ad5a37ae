"""A workspace's way in, the record of its changes, and the patch. A shell on the host stands in for the agent."""

import os
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.batch.attempt import files
from orchestrator.batch.attempt.changes import Replay, list_files
from orchestrator.batch.attempt.check.runner_files import RunnerFiles
from orchestrator.batch.attempt.job import Job
from orchestrator.batch.attempt.patch import make_patch
from orchestrator.batch.attempt.work import changes_in
from orchestrator.batch.tasks import Task
from orchestrator.files.tree import Tree, remove_tree

GIT = {f"GIT_{who}_{what}": "a@b" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}


def sh(script, folder, check=True):
    env = os.environ | GIT | {"GIT_CONFIG_GLOBAL": os.devnull}
    done = subprocess.run(
        ["bash", "-ec" if check else "-c", script], cwd=folder, env=env, capture_output=True, text=True
    )
    assert not (check and done.returncode), done.stderr
    return done.stdout


class Scene:
    def __init__(self, root, original, setup="", agent="", check=True):
        self.root, self.origin, self.live = root, root / "origin", root / "mounted/id/ws"
        for folder in self.origin, root / "mounted":
            folder.mkdir()
        sh(original, self.origin)
        self.staged = files.stage(Job("id", Task("a", "", self.origin)), root / "staged")
        mounted, self.changes = Tree(root / "mounted"), changes_in(root)
        files.copy_in(self.staged, mounted, "id/ws")
        listing = list_files(mounted, "id/ws")
        for changes, script in zip(self.changes, (setup, agent), strict=True):
            sh(script, self.live, check)
            listing = changes.record(mounted, "id/ws", listing)

    def apply_patch(self):
        patch = make_patch(self.staged, self.changes[1], self.root / "patch")
        (self.root / "patch.diff").write_bytes(patch)
        sh("git apply --allow-empty ../patch.diff", self.origin)
        return patch.decode(errors="replace")

    def restore(self):
        replay = Replay(self.staged, None)
        for changes in self.changes:
            replay.apply(changes)
        replay.finish()
        return self.staged


def state(root, folders=True):
    return {
        entry.path: (
            entry.stat.st_mode if folders else stat.S_IFMT(entry.stat.st_mode),
            entry.target,
            entry.is_file and (root / entry.path).read_bytes(),
        )
        for entry in Tree(root).walk(skip=lambda entry: entry.name == ".git")
        if folders or not entry.is_folder
    }


def test_s17_a_workspace_holds_only_what_head_reaches(tmp_path):
    history = """git init -qb main; echo bug >m.py; git add .; git commit -qm Old; git tag -am Old v1
        echo FIX >m.py; git commit -qam Later; git tag -am Later v2; git gc -q; echo FIX2 >m.py; git stash -q
        git update-ref refs/remotes/origin/main main; echo FIX3 | git hash-object -w --stdin
        git checkout -qb task v1"""
    original = f"{history}; echo staged >new; git add new; mkdir inner; cd inner; {history}; git checkout -q --detach"
    look = "git cat-file --batch-all-objects --batch; git for-each-ref; git reflog --all; git fsck 2>&1; git describe"

    scene = Scene(tmp_path, original)

    for folder in scene.live, scene.live / "inner":
        seen = sh(f"{{ {look}; }} | cat -v", folder)
        assert ("bug" in seen, seen.split()[-1]) == (True, "v1")
        assert [word for word in ("FIX", "Later", "main", "missing", "error") if word in seen] == []
    assert sh("git status -sb; git show :new", scene.live) == "## task\nA  new\n?? inner/\nstaged\n"


@pytest.mark.parametrize(
    "how",
    [
        "git clone -q --depth 1 file://$PWD/../first .",
        "git -C ../first worktree add -q $PWD",
        "git clone -qs ../first .",
    ],
)
def test_s17_history_comes_from_any_kind_of_clone(tmp_path, how):
    sh("git init -q first; cd first; for n in 1 2; do echo $n >n; git add n; git commit -qm $n; done", tmp_path)
    scene = Scene(tmp_path, how)
    remove_tree(tmp_path / "first")
    assert sh("git fsck; git status -s; git show HEAD:n", scene.live) == "2\n"


def test_s24_the_patch_has_every_source_edit_and_names_what_it_leaves_out(tmp_path):
    original = """git init -q ../lib; echo 1 >../lib/lib.c; git -C ../lib add .; git -C ../lib commit -qm 1
        git init -q; git -c protocol.file.allow=always submodule -q add ../lib; echo '*.o' >.gitignore; seq 3 >conf
        git add .; git commit -qm Start"""
    agent = "echo 2 >>lib/lib.c; head -c 30M /dev/zero >core; echo 5 >>conf; touch a.o; printf '\\0' >$':z\\n\\xff'"
    scene = Scene(tmp_path, original, "echo 4 >>conf; touch prepared", agent)

    patch = scene.apply_patch()

    assert patch.startswith("# Left out: core (31,457,280 bytes)\n# Left out: a.o (ignored)\ndiff")
    left = state(scene.live)
    assert state(scene.origin) == {path: left[path] for path in left.keys() - {"core", "a.o", "prepared"}}


def test_s24_the_patch_keeps_line_endings(tmp_path):
    scene = Scene(tmp_path, r"echo '* text=auto' >.gitattributes; printf 'a\r\nb\r\n' >f", agent="sed -i s/b/c/ f")
    scene.apply_patch()
    assert (scene.origin / "f").read_bytes() == b"a\r\nc\r\n"


STEP = st.builds(
    str.format,
    st.sampled_from(
        [
            "echo $RANDOM >>{0}",
            "rm -rf {0}",
            "rm -rf {0}; mkdir -m 750 {0}",
            "rm -rf {0}; ln -s e {0}",
            "mv {0} {1}",
            "ln {0} {1}",
            "chmod u+x,o+w {0}",
            "truncate -s 70K {0}; echo end >>{0}",
        ]
    ),
    *[st.sampled_from(["a", "d", "d/b", "e", "e/c"])] * 2,
)
STEPS = st.lists(STEP, max_size=5).map("; ".join)


@settings(max_examples=40)
@given(STEPS, STEPS)
def test_changes_restore_exactly_and_the_patch_applies(setup, agent):
    with tempfile.TemporaryDirectory() as folder:
        scene = Scene(Path(folder), "mkdir d e; echo 1 >a; echo 2 >d/b", setup, agent, check=False)
        scene.apply_patch()
        assert setup or state(scene.origin, folders=False) == state(scene.live, folders=False)
        assert state(scene.restore()) == state(scene.live)


@pytest.mark.parametrize(
    "agent", ["rm -rf $PWD", "cd ..; rm -rf ws; ln -s ../../origin ws", "cd ../..; rm -rf id; touch id"]
)
def test_s1_a_workspace_that_has_gone_is_empty(tmp_path, agent):
    assert list(Scene(tmp_path, "touch a", agent=agent).restore().iterdir()) == []


def test_s12_locked_files_are_read_and_stay_locked(tmp_path):
    scene = Scene(tmp_path, "", agent="mkdir -p d/e; echo 1 >d/e/f; mkfifo pipe; chmod 0 d/e/f d/e d")
    for root in scene.live, scene.restore():
        look = "for p in d d/e d/e/f; do stat -c %a $p; chmod 700 $p; done; cat d/e/f; test -p pipe"
        assert sh(look, root) == "0\n0\n0\n1\n"


def test_damaged_work_writes_nothing_outside(tmp_path):
    scene = Scene(tmp_path, "ln -s ../origin link")
    (tmp_path / "agent.jsonl").write_text('["link/planted", 33188]\n["../planted", 33188]\n')
    with pytest.raises(RuntimeError, match="not a path inside"):
        scene.restore()
    assert list(tmp_path.rglob("planted")) == []


def test_s18_which_changes_are_to_a_test_runner(tmp_path):
    original = """mkdir a b c; for f in conftest.py a/conftest.py; do echo pass >$f; done
        for f in a b; do echo '[project]' >$f/pyproject.toml; echo '{}' >$f/package.json; done"""
    agent = """touch conftest.py statistics.py b/pytest.py difflib.py pytest.ini sitecustomize.py; rm a/conftest.py
        mkdir pytest __pycache__; touch pytest/__main__.py __pycache__/{conftest,m}.cpython-311.pyc c/conftest.py
        echo 'name = "x"' >>a/pyproject.toml; echo '[tool.pytest.ini_options]' >>b/pyproject.toml
        echo '{"type": "module"}' >a/package.json; echo '{"scripts": {"test": "true"}}' >b/package.json"""
    scene = Scene(tmp_path, original, agent=agent)
    before, changes = Tree(scene.staged), scene.changes[1]
    pytest_files = RunnerFiles(["c", "**/pytest.ini"], [], "python -m pytest", "Write a statistics module.")

    always = {"a/conftest.py", "pytest/__main__.py", "sitecustomize.py", "b/pyproject.toml", "b/package.json"}
    assert pytest_files.changed(before, changes) == always | {"difflib.py"}
    assert pytest_files.bytecode(changes) == {"__pycache__/conftest.cpython-311.pyc"}
    assert RunnerFiles([], [], "python difflib.py", "Write statistics.py").changed(before, changes) == always | {
        "c/conftest.py",
        "pytest.ini",
    }
