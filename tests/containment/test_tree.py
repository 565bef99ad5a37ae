"""Hostile files in a folder that a sandbox writes."""

import os
import socket
import subprocess

import pytest

from orchestrator.errors import LimitExceeded, SandboxError
from orchestrator.files import tree as tree_module
from orchestrator.files.disk import DiskFull, clear_setuid
from orchestrator.files.tree import MAX_DEPTH, Tree, remove_tree
from orchestrator.ouroboros.evolution.campaign import STATE, campaign_summary, read_state
from orchestrator.ouroboros.evolution.owner_state import seed_owner_state
from tests.support.small_disk import small_disk


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside" / "state.json").write_text('{"secret": 1}')
    yield tmp_path / "root"
    assert [path.read_text() for path in (tmp_path / "outside").iterdir()] == ['{"secret": 1}']


def nest(root, depth, then=""):
    """Deeper than a path can name."""
    code = f"import os\nfor _ in range({depth}): os.mkdir('d' * 20); os.chdir('d' * 20)\n{then}"
    subprocess.run(["python3", "-c", code], cwd=root, check=True)


def test_links_and_special_files_are_not_read(root, monkeypatch):
    monkeypatch.chdir(root)
    os.symlink("../outside", "folder")
    os.symlink("../outside/state.json", "link")
    os.symlink("loop", "loop")
    os.symlink("/dev/zero", "endless")
    os.mkfifo("fifo")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    for path in "folder/state.json", "link", "loop", "endless", "fifo", "fifo/x", "socket", "é" * 200:
        assert Tree(root).read(path, 100) is None
    for path in "../outside/state.json", "/etc/passwd", "a\0b":
        with pytest.raises(SandboxError, match="not a path inside"):
            Tree(root).read(path, 100)


def test_nothing_is_written_or_removed_through_a_link(root):
    (root / "state").symlink_to("../outside")
    with pytest.raises(SandboxError, match="in the way"):
        seed_owner_state(root)
    Tree(root).remove(STATE)
    assert read_state(root, STATE) == {}
    (root / "soft").symlink_to("../outside/state.json")
    (root / "hard").hardlink_to(root / "../outside/state.json")
    for name in "soft", "hard":
        Tree(root).write(name, b"new")
        assert (root / name).read_bytes() == b"new"


def test_a_huge_state_file_is_refused_unread(root):
    (root / "state").mkdir()
    with (root / "state" / "evolution_campaign.json").open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(LimitExceeded, match="over the limit"):
        campaign_summary(root)


def test_a_copy_keeps_holes(root, tmp_path):
    with (root / "sparse").open("wb") as file:
        for offset in 0, 1 << 30:
            file.seek(offset)
            file.write(b"data")
        file.truncate(4 << 30)
    Tree(root).copy_to(Tree(tmp_path / "copy"))
    found = (tmp_path / "copy" / "sparse").stat()
    assert found.st_size == 4 << 30
    assert found.st_blocks * 512 < 1 << 20
    with (tmp_path / "copy" / "sparse").open("rb") as file:
        assert [os.pread(file.fileno(), 5, offset) for offset in (0, 1 << 30)] == [b"data\0"] * 2


@pytest.mark.parametrize(("size", "names"), [(4 << 20, 10), (16 << 10, 2000)])
@pytest.mark.root
def test_a_file_with_many_names_does_not_fill_the_disk(root, tmp_path, size, names):
    (root / "one").write_bytes(b"x" * size)
    for index in range(names):
        (root / str(index)).hardlink_to(root / "one")
    with small_disk(tmp_path / "disk", 20) as disk:
        with pytest.raises(DiskFull, match="no room"):
            Tree(root).copy_to(Tree(disk))
        (disk / "ledger").write_bytes(bytes(512 << 10))


def test_a_deep_tree_is_refused_and_can_still_be_disarmed_and_removed(root):
    nest(root, 1500, "os.close(os.open('x', os.O_CREAT, 0o4755)); os.chmod('.', 0)")
    with pytest.raises(LimitExceeded, match=f"{MAX_DEPTH} levels"):
        list(Tree(root).walk())
    clear_setuid(root)
    modes = subprocess.run(["find", root, "-name", "x", "-printf", "%m"], capture_output=True, text=True).stdout
    assert modes == "755"
    remove_tree(root)
    assert not root.exists()


@pytest.mark.parametrize(("bound", "unit"), [("MAX_ENTRIES", "files"), ("MAX_PATH_BYTES", "bytes of paths")])
def test_a_walk_is_bounded(root, monkeypatch, bound, unit):
    monkeypatch.setattr(tree_module, bound, 3)
    for name in "abcd":
        (root / name).touch()
    with pytest.raises(LimitExceeded, match=f"3 {unit}"):
        list(Tree(root).walk())


def test_what_is_swapped_after_it_was_found_is_not_copied(root, tmp_path):
    (root / "link").symlink_to("fine")
    (root / "to-fifo").write_text("x")
    (tmp_path / "copy").mkdir()
    for entry in Tree(root).walk():
        (root / entry.path).unlink()
        if entry.is_link:
            (root / entry.path).symlink_to("../outside")
        else:
            os.mkfifo(root / entry.path)
        Tree(tmp_path / "copy").put(entry)
    assert [os.readlink(path) for path in (tmp_path / "copy").iterdir()] == ["fine"]
