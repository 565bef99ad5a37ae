import os
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.demo import commit_all
from orchestrator.errors import LimitExceeded
from orchestrator.files.disk import DiskFull
from orchestrator.workspace import repository
from orchestrator.workspace.copy import Workspace
from orchestrator.workspace.rules import link_stays_inside
from tests.support.small_disk import small_disk

CANARY = "canary-5f1c"
REPOSITORY = "mkdir -p refs objects; echo 'ref: refs/heads/main' >HEAD"
SETTINGS = "mkdir hooks; touch hooks/pre-commit; printf '[core]\\nfsmonitor = false\\n' >config"


def sh(folder, command):
    names = {f"GIT_{who}_{what}": "t" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
    done = subprocess.run(["sh", "-ec", command], cwd=folder, capture_output=True, text=True, env=os.environ | names)
    assert done.returncode == 0, done.stderr
    return done.stdout


def content(folder):
    """Each path outside `.git`: a file's bytes and whether it is executable, a link's target, or None."""
    return {
        str(path.relative_to(folder)): os.readlink(path)
        if path.is_symlink()
        else (path.read_bytes(), bool(path.stat().st_mode & 0o100))
        if path.is_file()
        else None
        for path in folder.rglob("*")
        if ".git" not in path.relative_to(folder).parts
    }


@pytest.mark.parametrize(
    "change",
    [
        "echo new >a.txt; mkdir -p x/y/empty; echo c >x/y/c",
        "rm -r sub a.txt",
        "chmod +x a.txt",
        "ln -s ../a.txt sub/link; ln -s sub folder",
        "rm a.txt; mkdir a.txt; echo x >a.txt/x; rm -r sub; echo file >sub",
        "mv sub moved; ln -s moved sub; rm a.txt; ln -s moved/b.txt a.txt",
        "ln a.txt hard",
        "cp -p a.txt /tmp/$$; printf z >a.txt; touch -r /tmp/$$ a.txt; rm /tmp/$$",
        "touch -- -rf 'a b' \"$(printf 'x\\ny')\" \"$(printf '\\377\\033[2J')\" $(printf %0255d 0) 'a\\b' head config",
    ],
)
def test_ordinary_changes_come_back(origin, copy_in, tmp_path, change):
    workspace, copy = copy_in(origin)
    sh(copy, change)
    assert workspace.pull() == []
    workspace.export(tmp_path / "export")
    assert content(origin) == content(copy) == content(tmp_path / "export")
    assert not (origin / ".git").exists()
    assert not (tmp_path / "export" / ".git").exists()


def test_unsafe_links_and_special_files_are_held_back(origin, copy_in):
    before = content(origin)
    workspace, copy = copy_in(origin)
    sh(copy, "ln -s /etc abs; ln -s ../../x sub/up; ln -s sub/../.. round; ln -s .GIT/config git; mkfifo fifo")
    sh(copy, "ln -sf /etc/passwd a.txt")
    assert sorted(workspace.pull()) == ["a.txt", "abs", "fifo", "git", "round", "sub/up"]
    assert content(origin) == before


def test_setuid_bits_are_dropped_and_locked_files_come_back(origin, copy_in):
    workspace, copy = copy_in(origin)
    sh(copy, "chmod 6777 a.txt; echo new >sub/b.txt; chmod 0 sub/b.txt sub .")
    assert workspace.pull() == []
    assert (origin / "a.txt").stat().st_mode & 0o7777 == 0o775
    assert (origin / "sub" / "b.txt").read_text() == "new\n"
    # Root can read them anyway; any other caller depends on this.
    assert [path.stat().st_mode & 0o500 for path in (copy, copy / "sub", copy / "sub" / "b.txt")] == [
        0o500,
        0o500,
        0o400,
    ]


def test_a_link_of_the_callers_is_not_written_through(origin, copy_in, tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside" / "b.txt").write_text("precious")
    (origin / "out").symlink_to(tmp_path / "outside")
    workspace, copy = copy_in(origin)
    sh(origin, "rm -r sub; ln -s ../outside sub")
    sh(copy, "rm out sub/b.txt; mkdir out; echo x >out/b.txt; echo x >sub/c.txt")
    assert workspace.pull() == ["sub/c.txt"]
    assert content(tmp_path / "outside") == {"b.txt": (b"precious", False)}


def test_what_the_caller_changed_meanwhile_is_not_lost(origin, copy_in):
    workspace, copy = copy_in(origin)
    sh(origin, "echo mine >a.txt; echo mine >sub/b.txt; echo mine >sub/new; echo mine >both")
    sh(copy, "echo task >a.txt; rm -r sub; echo task >both")
    workspace.pull()
    sh(copy, "echo again >a.txt")
    workspace.pull()
    texts = sorted((path.split(".yours-")[0], file[0]) for path, file in content(origin).items() if file)
    assert texts == [
        ("a.txt", b"again\n"),
        ("a.txt", b"mine\n"),
        ("both", b"mine\n"),
        ("both", b"task\n"),
        ("sub/b.txt", b"mine\n"),
        ("sub/new", b"mine\n"),
    ]


@pytest.mark.parametrize("hostile", ["truncate -s 1T huge", "mkdir -p " + "d/" * 200])
def test_a_workspace_over_a_limit_leaves_the_callers_folder_as_it_was(origin, copy_in, hostile):
    before = content(origin)
    workspace, copy = copy_in(origin)
    sh(copy, f"rm a.txt; {hostile}")
    with pytest.raises(LimitExceeded):
        workspace.pull()
    assert content(origin) == before
    workspace.discard()
    assert not copy.exists()


@pytest.mark.root
def test_changes_that_do_not_fit_leave_the_callers_folder_as_it_was(origin, copy_in, tmp_path):
    with small_disk(tmp_path / "disk", 8) as disk:
        shutil.copytree(origin, disk / "w")
        workspace, copy = copy_in(disk / "w")
        sh(copy, "rm a.txt; head -c 9M /dev/zero >big")
        with pytest.raises(DiskFull):
            workspace.pull()
        assert content(disk / "w") == content(origin)


def test_planted_git_settings_hooks_and_filters_neither_run_nor_come_back(origin, copy_in, tmp_path):
    sh(origin, "mkdir .husky; echo ok >.husky/pre-commit; touch shared.cfg")
    commit_all(origin, "Start")
    sh(origin, "git config core.hooksPath .husky; git config include.path ../shared.cfg")
    before, git_before = content(origin), content(origin / ".git")
    workspace, copy = copy_in(origin)
    ran = f"touch {tmp_path}/ran"
    sh(copy, f"git config core.fsmonitor '{ran}'; git config filter.x.clean '{ran}'; cp .git/config shared.cfg")
    sh(copy, f"echo '{ran}' | tee .husky/pre-commit .husky/post-merge; echo '* filter=x' >.gitattributes")
    sh(copy, "for name in sub/.git .GIT 'git~1' '.git.' '.g\u200cit'; do cp -r .git $name; done")
    assert sorted(workspace.pull()) == [".husky/post-merge", ".husky/pre-commit", "shared.cfg"]
    workspace.export(tmp_path / "export")
    assert content(origin) == before | {".gitattributes": (b"* filter=x\n", False)}
    assert content(origin / ".git") == git_before
    assert not (origin / "sub" / ".git").exists()
    sh(origin, "git status; git -C sub add -A")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("steps", [[f"{REPOSITORY}; {SETTINGS}"], [SETTINGS, REPOSITORY], [REPOSITORY, SETTINGS]])
@pytest.mark.parametrize("where", [".", "sub"])
def test_a_bare_repository_cannot_be_planted_even_piece_by_piece(origin, copy_in, steps, where):
    workspace, copy = copy_in(origin)
    for step in steps:
        sh(copy / where, step)
        workspace.pull()
    assert sh(origin / where, "git rev-parse --git-dir || echo none") == "none\n"


def test_a_bare_repository_of_the_callers_takes_commits_but_no_settings(origin, copy_in):
    sh(origin, "git init -q --bare --template= fixture")
    workspace, copy = copy_in(origin)
    sh(copy, "git push -q fixture HEAD:refs/heads/new; git -C fixture config core.pager evil")
    assert workspace.pull() == ["fixture/config"]
    assert sh(origin, "git -C fixture log --format=%s new") == "Start\n"


@pytest.mark.parametrize(
    ("make", "history"),
    [
        ("git clone -q origin w", 2),
        ("git -C origin worktree add -q ../w", 2),
        ("git clone -q --depth 1 file://$PWD/origin w", 1),
        ("git clone -q --bare origin 'lender é'; git clone -q --shared 'lender é' w", 2),
        (
            "git clone -q origin w; cd w; mv .git .own; echo 'gitdir: .own' >.git; echo .own >.own/info/exclude",
            2,
        ),
    ],
    ids=["clone", "linked worktree", "shallow", "alternates", "git folder inside"],
)
def test_each_kind_of_repository_brings_its_history_and_no_remote_or_hook(origin, copy_in, tmp_path, make, history):
    commit_all(origin, "One")
    sh(origin, "git commit -q --allow-empty -m Two")
    sh(tmp_path, make)
    folder = tmp_path / "w"
    sh(folder, f"git config remote.origin.url https://{CANARY}@example.invalid; git config http.extraheader {CANARY}")
    sh(folder, f"hooks=$(git rev-parse --git-path hooks); mkdir -p $hooks; echo {CANARY} >$hooks/pre-commit")
    sh(folder, f"echo {CANARY} >$(git rev-parse --git-path FETCH_HEAD); echo edited >a.txt")
    workspace, copy = copy_in(folder)
    assert sh(copy, f"grep -rl -e {CANARY} -e {tmp_path} . || true") == ""
    assert sh(copy, "git fsck; git rev-list --count HEAD; git status --porcelain") == f"{history}\n M a.txt\n"
    sh(copy, "echo c >c; git add -A; git commit -qm Three")
    assert workspace.pull() == []
    assert sh(folder, "git status --porcelain") == " M a.txt\n?? c\n"


def test_a_plain_folder_becomes_a_repository_whatever_its_names(origin, copy_in):
    sh(origin, "touch -- -n 'a\\b' \"$(printf '\\377')\"; mkfifo fifo; git init -q sub; ln -s /etc abs")
    _, copy = copy_in(origin)
    assert sh(copy, "git status --porcelain; git ls-files | wc -l") == "6\n"


@given(st.integers(0, 3), st.lists(st.sampled_from(["..", ".", "", "a", ".git", ".Git"]), min_size=1, max_size=6))
def test_a_link_that_is_let_through_leads_inside(depth, parts):
    folder, target = "d/" * depth, "/".join(parts)
    if link_stays_inside(folder + "link", target):
        end = os.path.normpath(os.path.join("/top", folder, target)).lower() + "/"
        assert end.startswith("/top/")
        assert "/.git/" not in end


@pytest.mark.parametrize("home", [None, "home"])
@pytest.mark.parametrize("has_rules", [False, True])
def test_files_staged_during_the_copy_give_the_commit_that_git_add_gives(tmp_path, monkeypatch, home, has_rules):
    origin = tmp_path / "origin"
    for folder in "a", "a/build", "b", ":(top)c":
        (origin / folder).mkdir(parents=True)
        for name in *map(str, range(8)), "x.log", "keep.log", "new\nline", os.fsdecode(b"\xff"):
            (origin / folder / name).write_bytes(b"one\r\ntwo\r\n" + os.fsencode(folder + name))
    sh(origin, "chmod +x a/1")
    if has_rules:
        sh(origin, "printf 'build/\\n*.log\\n' >.gitignore; echo '!keep.log' >b/.gitignore; ln -s b link; mkfifo pipe")
        sh(origin, "echo '* text' >a/.gitattributes; head -c 40000 /dev/zero >large; git init -q b")
    (tmp_path / "private/workspaces").mkdir(parents=True)

    def first_commit(batch):
        monkeypatch.setattr(repository, "_BATCH", batch)
        workspace = Workspace.copy_in(tmp_path / "private", origin, None, home=home and tmp_path / home)
        copy = tmp_path / "private/workspaces" / workspace.id
        assert sh(copy, "git fsck --no-dangling; git status --porcelain") == ""
        return sh(copy, "git ls-tree -r HEAD")

    staged = first_commit(3)
    assert staged == first_commit(10**6)
    assert ("b/keep.log" in staged, "x.log" in staged) == (True, not has_rules)
