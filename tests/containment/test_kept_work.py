"""Nothing of the caller's is lost, and nothing of the task's. The test plays the task, so no container is needed."""

import json
import os
import random
import subprocess

import pytest
from click.testing import CliRunner

from orchestrator.cli.main import main
from orchestrator.files.disk import DiskFull
from orchestrator.workspace.copy import Workspace
from orchestrator.workspace.kept import Kept
from orchestrator.workspace.restore import restore
from tests.containment.test_workspace import CANARY, content, sh
from tests.support.small_disk import small_disk

INIT = "git init -q -b main --template=; git add -A; git commit -q --allow-empty -m One"


@pytest.fixture(autouse=True)
def user(tmp_path, monkeypatch):
    """The caller's home folder."""
    (tmp_path / "user").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return tmp_path / "user"


@pytest.fixture
def kept(tmp_path):
    return lambda: Kept.all(tmp_path / "home")


@pytest.fixture
def cli(tmp_path):
    def run(*arguments, status=0):
        result = CliRunner().invoke(main, ["restore", *map(str, arguments), "--home", str(tmp_path / "home")])
        assert result.exit_code == status, (result.output, result.exception)
        return result.output

    return run


def task(copy, command):
    """As in a sandbox, which has none of the caller's settings."""
    return sh(copy, f"export HOME=/nonexistent GIT_CONFIG_GLOBAL=/dev/null; {command}")


def test_w1_uncommitted_work_that_the_task_stashes_can_be_had_back(origin, copy_in, kept, cli, caplog):
    sh(origin, f"{INIT}; echo edited >a.txt; echo new >untracked; ln -s /etc link")
    before = content(origin)
    workspace, copy = copy_in(origin)
    task(copy, "git stash -qu")
    workspace.pull()
    (entry,) = kept()
    assert sh(origin, "git status --porcelain") == ""
    assert f"orchestrator restore {entry.id}" in caplog.text and str(entry.path / "files") in caplog.text
    assert (entry.path / "files/a.txt").read_text() == "edited\n"
    assert entry.id in cli() and "untracked" in cli(entry.id, "--show")
    cli(entry.id)
    assert content(origin) == before


def test_w1_a_nested_repository_is_one_in_the_copy_too(origin, copy_in, kept):
    sh(origin, f"{INIT}; mkdir lib; cd lib; echo one >committed; {INIT}; echo two >loose")
    sh(origin, f"git -C lib config remote.origin.url https://{CANARY}@example.invalid")
    before = content(origin)
    workspace, copy = copy_in(origin)
    assert task(copy, f"git clean -fd; git -C lib log --format=%s; grep -r {CANARY} . || true") == "One\n"
    workspace.pull()
    assert (content(origin), kept()) == (before, [])
    task(copy, "git clean -ffdq")
    workspace.pull()
    restore(kept()[0])
    sh(origin, "git -C lib checkout .")
    assert content(origin) == before


def test_a_submodule_is_one_in_the_copy_too(origin, copy_in, kept, tmp_path):
    sh(tmp_path, f"mkdir far; cd far; echo one >file; {INIT}")
    sh(origin, f"{INIT}; git -c protocol.file.allow=always submodule -q add ../far lib; git commit -qm Two")
    sh(origin, "echo edited >lib/file")
    workspace, copy = copy_in(origin)
    status = "git status --porcelain; git submodule status"
    assert task(copy, status) == sh(origin, status)
    task(copy, "git submodule -q foreach git stash -q")
    workspace.pull()
    assert (origin / "lib/file").read_text() == "one\n"
    (command,) = kept()[0].fetch_commands()
    sh(origin, f"{command} -q; git -C lib stash apply -q task-{kept()[0].id}/stash-0")
    assert (origin / "lib/file").read_text() == "edited\n"


def test_nothing_is_kept_that_git_has_or_that_stays(origin, copy_in, kept):
    sh(origin, f"ln -s a.txt link; {INIT}; echo same >untracked")
    workspace, copy = copy_in(origin)
    task(copy, "echo new >a.txt; rm -r sub link; echo same >untracked; git branch old")
    workspace.pull()
    workspace.keep_changes(origin.parent / "home")
    assert kept() == []


def test_an_edit_that_git_overlooks_is_kept(origin, copy_in, kept):
    sh(origin, f"{INIT}; git update-index --assume-unchanged a.txt; printf z >a.txt")
    workspace, copy = copy_in(origin)
    task(copy, "rm a.txt")
    workspace.pull()
    assert content(kept()[0].path / "files") == {"a.txt": (b"z", False)}


@pytest.mark.parametrize(
    "make",
    [
        "git init -q -b main",
        "git init -q -b main --object-format=sha256",
        "git clone -q --depth 1 file://$PWD/../far .",
    ],
)
def test_w2_commits_and_stashes_can_be_fetched(tmp_path, copy_in, kept, caplog, make):
    sh(tmp_path, f"mkdir far w; cd far; {INIT}; git commit -q --allow-empty -m Two")
    origin = tmp_path / "w"
    sh(origin, f"{make}; echo a >a; git add a; git commit -qm Mine; echo mine >a; git stash -q")
    workspace, copy = copy_in(origin)
    task(copy, "git checkout -qb fix; echo fixed >a; git commit -qam Fix; git checkout -q --detach main")
    task(copy, "echo loose >a; git commit -qam Loose; git checkout -q main; echo 1 >a; git stash -q; echo 2 >a")
    task(copy, f"git stash -q; git gc -q; git config uploadpack.packObjectsHook {CANARY}")
    task(copy, "echo junk >.git/refs/heads/junk; git rev-parse fix >'.git/refs/heads/bad name'")
    workspace.pull()
    workspace.pull()
    workspace.discard()
    (entry,) = kept()
    (command,) = entry.fetch_commands()
    assert command in caplog.text
    assert sh(entry.path, f"grep -r {CANARY} . || true") == ""
    sh(origin, f"{command} -q; git fsck")
    names = sh(origin, f"git for-each-ref --format='%(refname)' refs/remotes/task-{entry.id}").split()
    assert [sh(origin, f"git show {name}:a") for name in names] == ["loose\n", "fixed\n", "2\n", "1\n"]


def test_w2_so_can_commits_that_were_reset_away_or_only_tagged(origin, copy_in, kept):
    sh(origin, INIT)
    workspace, copy = copy_in(origin)
    task(copy, "git commit -q --allow-empty -m Tagged; git tag -am V v1; git reset -q --hard HEAD~")
    task(copy, "git commit -q --allow-empty -m Reset; git reset -q --hard HEAD~")
    workspace.pull()
    sh(origin, f"{kept()[0].fetch_commands()[0]} -q; git fsck")
    assert sorted(sh(origin, "git log --all --format=%s").split()) == ["One", "Reset", "Tagged"]
    assert sh(origin, f"git log -1 --format=%s task-{kept()[0].id}-tags/v1; git tag") == "Tagged\n"


def test_w1_an_uncommitted_executable_bit_can_be_had_back(origin, copy_in, kept):
    sh(origin, f"{INIT}; chmod +x a.txt")
    workspace, copy = copy_in(origin)
    task(copy, "git reset -q --hard")
    workspace.pull()
    restore(kept()[0], [str(origin / "a.txt")])
    assert (origin / "a.txt").stat().st_mode & 0o100


def test_w2_so_can_those_of_a_plain_folder_and_of_a_new_repository_in_it(origin, copy_in, kept, tmp_path):
    workspace, copy = copy_in(origin)
    task(copy, f"git commit -q --allow-empty -m Top; mkdir new; cd new; {INIT}")
    workspace.pull()
    for command in kept()[0].fetch_commands():
        sh(tmp_path, f"{command} -q")
    assert sorted(sh(tmp_path, "for c in task-*; do git -C $c log -1 --format=%s; done").split()) == ["One", "Top"]


ROT = "tr a-z n-za-m"
FILTERED = "echo '*.txt filter=x' >.gitattributes"
HOSTS = {
    "filter": f"git config filter.x.clean '{ROT} #{CANARY}'; git config filter.x.smudge '{ROT}'; {FILTERED}",
    "program of the host": f"echo '{ROT}' >~/rot; git config --global filter.x.clean 'sh ~/rot'; "
    f"git config --global filter.x.smudge 'sh ~/rot'; git config --global filter.x.required true; {FILTERED}",
    "script of the workspace": f"echo '{ROT}' >rot; git config filter.x.clean 'sh rot %f'; "
    f"git config filter.x.smudge 'sh rot'; {FILTERED}",
    "autocrlf": "git config --global core.autocrlf true",
    "global attributes": "mkdir -p ~/.config/git; echo '* text eol=crlf' >~/.config/git/attributes",
    "global ignore": "echo '*.env' >~/ignore; git config --global core.excludesFile '~/ignore'",
}


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize(
    "command",
    ["git checkout -q .", "rm *.txt; git checkout -q .", "git reset -q --hard HEAD~; git clean -fdq", "git stash -qu"],
)
def test_w3_git_does_in_the_copy_what_it_does_on_the_host(origin, copy_in, tmp_path, host, command):
    sh(origin, f"git init -q -b main --template=; {HOSTS[host]}; printf 'old\\r\\n' | tee a.txt >'b c.txt'; {INIT}")
    sh(origin, "printf 'new\\r\\n' >a.txt; touch -d yesterday *.txt; git commit -qam Two")
    sh(origin, "printf 'edited\\r\\n' >'b c.txt'; echo key >my.env; cp -a . ../twin")
    workspace, copy = copy_in(origin)
    assert task(copy, f"grep -r {CANARY} . || git status --porcelain") == sh(origin, "git status --porcelain")
    task(copy, command)
    sh(tmp_path / "twin", command)
    assert workspace.pull() == []
    assert content(origin) == content(tmp_path / "twin")


def test_a_filter_on_the_host_runs_nothing_that_a_task_wrote(origin, copy_in, tmp_path):
    sh(origin, f"{FILTERED}; echo cat >f.sh; echo cat >g.sh; echo '. ./g.sh' >~/f; {INIT}")
    sh(origin, "git config filter.x.clean 'sh f.sh'; git config filter.y.smudge 'sh ~/f'")
    workspace, copy = copy_in(origin)
    task(copy, f"echo 'touch {tmp_path}/ran' | tee f.sh >g.sh; echo '* filter=y' >sub/.gitattributes; echo >sub/b.txt")
    assert workspace.pull() == ["f.sh"]
    sh(origin, "git add sub/.gitattributes")
    copy_in(origin)
    assert not (tmp_path / "ran").exists()


def test_a_plain_folder_gets_its_very_bytes_back_from_git(origin, copy_in):
    sh(origin, "echo '* text=auto' >.gitattributes; printf 'a\\r\\n' >a.txt")
    before = content(origin)
    workspace, copy = copy_in(origin)
    task(copy, "rm a.txt; git checkout .")
    workspace.pull()
    assert content(origin) == before


@pytest.mark.parametrize("put", ["ln -s $away sub", "mkfifo sub", "ln -s $away hop; ln -s hop sub"])
def test_w4_a_folder_stays_if_what_took_its_place_is_held_back(origin, copy_in, tmp_path, put):
    before = content(origin)
    workspace, copy = copy_in(origin)
    task(copy, f"away={tmp_path}/away; mv sub $away; {put}")
    assert "sub" in workspace.pull()
    assert "sub" in workspace.pull()
    assert content(origin) == before


def test_a_file_that_is_held_back_is_kept_once(origin, copy_in, kept):
    sh(origin, f"{INIT}; git config core.hooksPath hooks")
    workspace, copy = copy_in(origin)
    task(copy, "mkdir hooks; echo work >hooks/pre-commit; chmod 4755 hooks/pre-commit; ln -s /etc out")
    workspace.pull()
    workspace.keep_changes(origin.parent / "home")
    (entry,) = kept()
    file = entry.path / entry.held_back["hooks/pre-commit"]
    assert (file.read_text(), file.stat().st_mode & 0o7777) == ("work\n", 0o755)
    assert entry.held_back["out"] == "a link to /etc"


@pytest.mark.root
def test_w6_owners_stay(origin, copy_in, kept):
    def owners():
        return sh(origin, "stat -c '%n %u:%g %a' a.txt sub/b.txt")

    sh(origin, "chown -R 1234:1235 .; chown 77:78 a.txt sub/b.txt; chmod 600 a.txt")
    before = owners()
    workspace, copy = copy_in(origin)
    task(copy, "echo new | tee a.txt >sub/b.txt; mkdir d; touch d/new")
    workspace.pull()
    assert owners() == before
    assert sh(origin, "stat -c %u:%g d d/new").split() == ["1234:1235"] * 2
    sh(origin, "rm a.txt")
    restore(kept()[0])
    assert owners() == before


@pytest.mark.root
def test_nothing_is_replaced_if_it_cannot_be_kept(origin, tmp_path):
    sh(origin, "head -c 9M /dev/urandom >big")
    before = content(origin)
    (tmp_path / "private/workspaces").mkdir(parents=True)
    with small_disk(tmp_path / "disk", 8) as disk:
        workspace = Workspace.copy_in(tmp_path / "private", origin, None, home=disk)
        task(tmp_path / "private/workspaces" / workspace.id, "rm big a.txt")
        with pytest.raises(DiskFull):
            workspace.pull()
        assert Kept.all(disk) == []
    assert content(origin) == before


def test_w5_changes_that_were_never_pulled_can_be_applied_later(origin, copy_in, kept, cli, tmp_path):
    before = content(origin)
    workspace, copy = copy_in(origin)
    task(copy, "echo task >a.txt; rm -r sub; echo file >sub; mkdir -p new/empty; echo x >new/x; chmod 4755 new/x")
    after = content(copy)
    workspace.keep_changes(tmp_path / "home")
    workspace.discard()
    (entry,) = kept()
    assert content(origin) == before
    assert sh(entry.path, "find . -perm -4000 -o -name .git") == ""
    assert json.loads(cli(entry.id, "new", "--json"))["written"] == ["new/x"]
    assert (origin / "a.txt").read_text() == "a"
    cli(entry.id)
    cli(entry.id)
    assert content(origin) == after
    cli(kept()[1].id)
    assert content(origin).items() >= before.items()


def test_w5_a_copy_over_a_limit_is_kept_whole(origin, copy_in, kept, tmp_path, caplog):
    workspace, copy = copy_in(origin)
    task(copy, "echo work >a.txt; mkdir -p " + "d/" * 200)
    workspace.keep_changes(tmp_path / "home")
    assert (kept()[0].path / "unchecked/a.txt").read_text() == "work\n"
    assert str(kept()[0].path / "unchecked") in caplog.text


def test_w5_so_is_one_whose_record_a_power_cut_has_emptied(origin, copy_in, kept, tmp_path):
    workspace, copy = copy_in(origin)
    task(copy, "echo work >a.txt")
    (workspace.folder / f"workspace-{workspace.id}.json").write_text("")
    workspace.keep_changes(tmp_path / "home")
    assert (kept()[0].path / "unchecked/a.txt").read_text() == "work\n"


def test_a_repository_with_reftables_gives_a_copy_that_any_git_reads(origin, copy_in, kept):
    if sh(origin, "git init -q -b main --ref-format=reftable || echo old"):
        pytest.skip("git is older than 2.45")
    sh(origin, INIT)
    workspace, copy = copy_in(origin)
    assert task(copy, "git rev-parse --show-ref-format; git status --porcelain; git log --format=%s") == "files\nOne\n"
    task(copy, "git commit -q --allow-empty -m Two")
    workspace.pull()
    assert sh(origin, f"{kept()[0].fetch_commands()[0]} -q; git log --remotes --format=%s") == "Two\nOne\n"


def test_nothing_of_a_throwaway_copy_is_kept(origin, tmp_path, kept):
    (tmp_path / "private/workspaces").mkdir(parents=True)
    workspace = Workspace.copy_in(tmp_path / "private", origin, None)
    task(tmp_path / "private/workspaces" / workspace.id, "echo work >a.txt")
    workspace.keep_changes(tmp_path / "home")
    assert kept() == []


def test_restore_refuses_bad_input_and_removes_only_what_is_named(origin, copy_in, kept, cli, tmp_path):
    assert cli() == "nothing is kept\n"
    workspace, copy = copy_in(origin)
    task(copy, "rm a.txt")
    workspace.pull()
    name = kept()[0].id
    (tmp_path / "loop").symlink_to("loop")
    wrong = [[""], [".."], ["--remove"], ["", "--remove"], [name, "x", "--remove"], [name, "../a"], [name, "absent"]]
    wrong += [[name, "--to", place] for place in (tmp_path / "loop", origin / "sub/b.txt", kept()[0].path)]
    for arguments in wrong:
        cli(*arguments, status=2)
    origin.rename(tmp_path / "moved")
    assert "--to" in cli(name, status=2)
    cli(name[:4], "--to", tmp_path / "elsewhere")
    assert content(tmp_path / "elsewhere") == {"a.txt": (b"a", False)}
    cli(name, "--remove")
    assert kept() == []


NAMES = ["a", "b.txt", "c.log", "d", "d/a", "d/b.txt", "d/e/f", "lib/a", "lib/g.txt", "ü x"]
FILE_COMMANDS = [
    *["mkdir -p \"$(dirname '{0}')\"; printf '{text}' >'{0}'"] * 4,
    "printf '{text}' >>'{0}'",
    "rm -rf '{0}'",
    "mv -T '{0}' '{1}'",
    "rm -rf '{0}'; mkdir -p '{0}'",
    "rm -rf '{0}'; ln -s '{1}' '{0}'",
    "rm -rf '{0}'; ln -s /nonexistent/{number} '{0}'",
    "ln -f '{0}' '{1}'",
    "chmod +x '{0}'",
]
GIT_COMMANDS = [
    *("add -A", "add '{0}'", "commit -qam {number}", "commit -qm {number}", "commit -q --amend -m {number}"),
    *("stash", "stash -u", "stash -a", "stash pop", "clean -fd", "clean -ffdx", "checkout .", "reset --hard"),
    *("reset --hard HEAD~", "checkout -b b{number}", "checkout -f main", "checkout --detach", "rm -rf '{0}'"),
    *("update-index --assume-unchanged '{0}'", "mv '{0}' '{1}'"),
]
SET_UPS = [
    "echo '*.log' >.gitignore",
    "echo '* text=auto' >.gitattributes",
    "git config core.autocrlf true",
    "git config filter.x.clean 'tr -d 0-4'; echo '*.txt filter=x' >>.gitattributes",
    f"git config filter.y.clean '{ROT}'; git config filter.y.smudge '{ROT}'; echo 'a filter=y' >>.gitattributes",
    f"(cd lib && {{ {INIT}; }})",
]


def play(dice, folder, count, first=()):
    """Random commands, of which many fail."""
    commands = list(first)
    for _ in range(count):
        where = dice.choice(["git ", "git ", "git -C lib "])
        command = dice.choice(FILE_COMMANDS) if dice.random() < 0.55 else where + dice.choice(GIT_COMMANDS)
        number = dice.getrandbits(48)
        text = f"text {number}" + dice.choice(["", "\\n", "\\r\\n"])
        commands.append(command.format(*dice.sample(NAMES, 2), number=number, text=text))
    sh(folder, f"export GIT_CEILING_DIRECTORIES={folder.parent}; set +e; " + "\n".join([*commands, "true"]))


def pieces(*folders):
    """The bytes of each file and the target of each link."""
    found = (what for folder in folders for what in content(folder).values() if what)
    return {os.fsencode(what) if isinstance(what, str) else what[0] for what in found}


def history(origin):
    """Each object that a ref reaches, in one string."""
    command = "git rev-list --objects --no-object-names --all | git cat-file --batch"
    folders = [path.parent for path in origin.rglob(".git")]
    return b"".join(subprocess.run(command, shell=True, cwd=at, capture_output=True).stdout for at in folders)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("WORKSPACE_SEEDS", 40))))
def test_every_byte_is_in_the_folder_in_its_history_or_kept(tmp_path, copy_in, kept, seed):
    dice, origin = random.Random(seed), tmp_path / "origin"
    (origin / "d/e").mkdir(parents=True)
    (origin / "lib").mkdir()
    for name in set(NAMES) - {"d"}:
        (origin / name).write_text(f"first {name} {seed}\n")
    set_up = [each for each in SET_UPS if dice.random() < 0.35]
    play(dice, origin, 12, ["git init -q -b main", *set_up, INIT] if dice.random() < 0.8 else set_up)
    had, destroyed = pieces(origin), set()
    workspace, copy = copy_in(origin)
    for is_last in False, False, True:
        play(dice, copy, 7)
        if dice.random() < 0.3:
            # What the caller destroys is not ours to keep.
            name, text = dice.choice(["a", "b.txt", "c.log", "new"]), f"meanwhile {dice.random()}"
            if not (origin / name).is_dir():
                before = pieces(origin)
                (origin / name).unlink(missing_ok=True)
                (origin / name).write_text(text)
                destroyed |= before - pieces(origin)
                had = had - destroyed | {text.encode()}
        if is_last and dice.random() < 0.5:
            workspace.keep_changes(tmp_path / "home")
            for entry in kept()[-1:]:
                restore(entry)
        else:
            workspace.pull()
        present, objects = pieces(origin, *(entry.path / "files" for entry in kept())), history(origin)
        assert [piece for piece in had - present if b" blob %d\n%b\n" % (len(piece), piece) not in objects] == []
    if not any("filter.y" in each for each in set_up):
        # The other half: what the task wrote last is there too.
        own = {what[0] for what in content(copy).values() if isinstance(what, tuple) and b"text" in what[0]}
        assert own - had - destroyed <= present | pieces(*(entry.path / "held-back" for entry in kept()))
