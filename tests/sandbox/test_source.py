import os
import subprocess

import pytest

from orchestrator.demo import commit_all
from orchestrator.errors import InfrastructureError, SourceError
from orchestrator.files.git import git, git_lines
from orchestrator.image.clone.revision import current_commit
from orchestrator.image.clone.source import open_source
from orchestrator.image.clone.status import read_status
from tests.support.files import contents


@pytest.fixture
def repo(tmp_path):
    folder = tmp_path / "repo"
    folder.mkdir()
    (folder / ".gitignore").write_text("ignored\n")
    for text in "one", "two":
        (folder / "a.txt").write_text(text)
        (folder / "b.txt").write_text(text)
        commit_all(folder, text)
    return folder


def test_a_clean_clone_is_its_head(repo):
    with open_source(repo) as source:
        assert source.commit == source.head == git_lines(repo, "rev-parse", "HEAD")[0]


def test_edits_make_the_same_commit_each_time_and_leave_the_clone_alone(repo):
    (repo / "a.txt").write_text("edited")
    (repo / "b.txt").unlink()
    (repo / "odd \n name").write_text("staged")
    git(repo, "add", "odd \n name")
    before = contents(repo)
    with open_source(repo) as first, open_source(repo) as second:
        assert first.commit == second.commit != first.head
        assert (first.read("a.txt"), first.read("b.txt")) == (b"edited", None)
        first.write_objects(repo.parent / "objects", first.commit)
    assert contents(repo) == before


def test_an_untracked_file_stops_it_by_name_until_the_caller_chooses(repo):
    for name in "new.py", "ignored", ".env", "deploy.pem":
        (repo / name).write_text("text")
    with pytest.raises(SourceError, match=r"files: +new\.py\n +try"), open_source(repo):
        pass
    with open_source(repo, "exclude") as source:
        assert source.commit == source.head
    with open_source(repo, "include") as source:
        assert [name for name in ("new.py", "ignored", ".env", "deploy.pem") if source.read(name)] == ["new.py"]


def test_a_file_taken_out_of_the_index_stays_out(repo):
    (repo / ".gitignore").write_text("b.txt\n")
    git(repo, "rm", "-q", "--cached", "b.txt")
    with open_source(repo) as source:
        assert source.read("b.txt") is None


def test_a_withheld_file_never_goes_in(repo):
    keyed = repo / "settings.json"
    keyed.write_text("{}")
    with open_source(repo, "include", [keyed]) as source:
        assert source.read("settings.json") is None
    git(repo, "add", "settings.json")
    with open_source(repo, "refuse", [keyed]) as source, pytest.raises(SourceError, match=r"settings\.json"):
        source.check_content([keyed])


def test_a_tracked_dotenv_is_refused_but_its_example_is_not(repo):
    (repo / ".env.example").write_text("KEY=")
    with open_source(commit_all(repo, "Example")) as source:
        source.check_content([])
    (repo / ".env.local").write_text("KEY=secret")
    with open_source(commit_all(repo, "Oops")) as source, pytest.raises(SourceError, match=r"\.env\.local"):
        source.check_content([])


def test_git_variables_of_a_hook_do_not_redirect_it(repo, monkeypatch):
    head = git_lines(repo, "rev-parse", "HEAD")[0]
    monkeypatch.setenv("GIT_DIR", str(repo.parent))
    with open_source(repo) as source:
        assert source.commit == head


def test_what_is_no_clone_is_named(repo, tmp_path):
    (repo / "sub").mkdir()
    subprocess.run(["git", "init", "-q", tmp_path / "empty"], check=True)
    faults = {tmp_path / "missing": "not a folder", repo / "sub": "not the top folder", tmp_path / "empty": "no commit"}
    for folder, cause in faults.items():
        with pytest.raises(SourceError, match=cause), open_source(folder):
            pass


def test_a_full_disk_is_not_blamed_on_the_clone(repo):
    with pytest.raises(InfrastructureError, match="full"):
        git(repo, "-c", "alias.fill=!cat a.txt >/dev/full", "fill")


def test_a_clone_whose_index_is_stale_is_read_through_once_and_no_edit_is_missed(repo, tmp_path):
    reads = tmp_path / "reads"
    (repo / ".git/info").mkdir(exist_ok=True)
    (repo / ".git/info/attributes").write_text("a.txt filter=count\n")
    git(repo, "config", "filter.count.clean", f"echo >>{reads}; cat")
    os.utime(repo / "a.txt", (1000, 1000))
    before = contents(repo)
    assert [read_status(repo, untracked=True).changes for _ in range(3)] == [[]] * 3
    assert reads.read_text() == "\n"
    assert contents(repo) == before

    # As long as the old text, and in the second in which git last looked.
    (repo / "b.txt").write_text("two")
    assert read_status(repo, untracked=True).changes == []
    (repo / "b.txt").write_text("owt")
    assert read_status(repo, untracked=True).changes == [(".M", "b.txt")]
    git(repo, "add", "b.txt")
    assert read_status(repo, untracked=True).changes == [("M.", "b.txt")]


def test_a_linked_work_tree_is_read_by_its_own_index(repo, tmp_path):
    git(repo, "worktree", "add", "-q", "--detach", tmp_path / "linked", "HEAD~")
    (tmp_path / "linked/new file").write_text("text")
    before = contents(repo)
    status = read_status(tmp_path / "linked", untracked=True)
    assert (status.head, status.changes) == (git_lines(repo, "rev-parse", "HEAD~")[0], [("??", "new file")])
    assert contents(repo) == before


@pytest.mark.parametrize(
    "marks", [["--assume-unchanged"], ["--skip-worktree"], ["--assume-unchanged", "--skip-worktree"]]
)
def test_an_edit_that_git_overlooks_stops_it_by_name_until_the_caller_chooses(repo, marks):
    for mark in marks:
        git(repo, "update-index", mark, "a.txt", "b.txt")
    head = current_commit(repo, "refuse", ())
    (repo / "a.txt").write_text("owt")
    before = contents(repo)
    with pytest.raises(SourceError, match=r"skip-worktree.*\n +files: +a\.txt\n +try"):
        current_commit(repo, "refuse", ())
    assert current_commit(repo, "exclude", ()) == head
    with open_source(repo, "include") as source:
        assert source.read("a.txt") == b"owt"
    assert contents(repo) == before


@pytest.mark.parametrize("index", ["--sparse-index", "--no-sparse-index"])
def test_what_a_sparse_checkout_leaves_out_still_goes_in(repo, index):
    (repo / "far").mkdir()
    (repo / "far/c.txt").write_text("far")
    git(commit_all(repo, "Far"), "sparse-checkout", "set", "--cone", index, "near")
    (repo / "a.txt").write_text("edited")
    assert not (repo / "far").exists()
    with open_source(repo) as source:
        assert (source.read("a.txt"), source.read("far/c.txt")) == (b"edited", b"far")


def test_a_file_of_secrets_that_was_once_committed_is_left_out_of_the_history(repo, tmp_path):
    (repo / ".env").write_text("KEY=secret")
    (repo / ".env.folder").mkdir()
    (repo / ".env.folder/code").write_text("code")
    (repo / ".env.local").write_text("KEY=")
    commit_all(repo, "Oops")
    secret, code, blank = git_lines(repo, "rev-parse", "HEAD:.env", "HEAD:.env.folder/code", "HEAD:.env.local")
    git(repo, "rm", "-rq", ".env", ".env.folder", ".env.local")
    before = git_lines(commit_all(repo, "Mend"), "rev-parse", "HEAD")[0]
    (repo / ".env.example").write_text("KEY=")

    def packed(name, commit, **more):
        source.write_objects(tmp_path / name, commit, **more)
        (index,) = (tmp_path / name).glob("objects/pack/*.idx")
        return git(repo, "show-index", stdin=index.read_bytes()).decode()

    with open_source(commit_all(repo, "Example")) as source:
        whole, difference = packed("whole", before), packed("difference", source.commit, without=before)
    assert [name in whole for name in (secret, code, blank)] == [False, True, False]
    assert [name in difference for name in (secret, code, blank)] == [False, False, True]
