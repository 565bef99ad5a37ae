"""Copies that store equal content once."""

import gzip
import json
import os
import random
import stat
import subprocess
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.errors import SandboxError
from orchestrator.files.digest import listing
from orchestrator.files.tree import Tree, remove_tree
from orchestrator.snapshots import chunks

PATHS = st.sampled_from(["a", "b", "d/a", "d/e/a", os.fsdecode(b"caf\xe9\n")])
SIZES = st.sampled_from([0, 1, chunks.SIZE - 1, chunks.SIZE, 2 * chunks.SIZE + 1])
CHANGES = st.tuples(st.sampled_from(["write", "append", "hole", "edit", "link", "remove", "chmod"]), PATHS, SIZES)


def change(data, kind, name, size):
    path = data / name
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink() or kind in ("write", "link", "remove"):
        path.unlink(missing_ok=True)
    if kind == "link":
        path.symlink_to("/nowhere")
    elif kind != "remove":
        with open(os.open(path, os.O_RDWR | os.O_CREAT), "r+b") as file:
            end = file.seek(0, os.SEEK_END)
            if kind == "hole":
                file.truncate(end + size)
            elif kind == "edit":
                file.seek(end // 2)
                file.write(b"%d" % size)
            else:
                file.write(random.Random(end).randbytes(size))
        path.chmod(0o700 if kind == "chmod" else 0o644)
        os.utime(path, ns=(1, 1))


@settings(max_examples=40)
@given(st.lists(st.lists(CHANGES, max_size=5), min_size=1, max_size=4))
def test_each_copy_is_whole_without_the_others(tmp_path_factory, rounds):
    root = tmp_path_factory.mktemp("chunks")
    (data := root / "data").mkdir()
    copies, expected = [], []
    for number, changes in enumerate(rounds):
        for each in changes:
            change(data, *each)
        chunks.save(Tree(data), root / str(number), copies[-1:])
        copies.append(root / str(number))
        expected.append(listing(data, modes=True))
    for copy, files in zip(copies, expected, strict=True):
        chunks.restore(copy, restored := copy.with_suffix(".restored"))
        assert listing(restored, modes=True) == files
        assert set(os.listdir(copy / "chunks")) == {name for row in chunks.rows(copy) for name in row.chunks if name}
        remove_tree(copy)


def test_a_file_that_is_swapped_for_an_old_one_of_its_size_and_time_is_read_again(tmp_path):
    for name in "ab":
        (tmp_path / "data" / name).mkdir(parents=True)
        (tmp_path / "data" / name / "file").write_text(name)
        os.utime(tmp_path / "data" / name / "file", ns=(1, 1))
    time.sleep(0.02)  # file times have a coarse clock
    chunks.save(Tree(tmp_path / "data"), tmp_path / "first")
    subprocess.run("mv a c; mv b a", shell=True, cwd=tmp_path / "data", check=True)

    chunks.save(Tree(tmp_path / "data"), tmp_path / "second", [tmp_path / "first"])

    chunks.restore(tmp_path / "second", tmp_path / "restored")
    assert listing(tmp_path / "restored") == listing(tmp_path / "data")


def row(path, mode=stat.S_IFREG, size=0, target="", names=()):
    return json.dumps([path, mode, size, 0, target, names, []])


@pytest.mark.parametrize(
    "lines",
    [
        [row("../escaped")],
        [row("/escaped")],
        [row("l", stat.S_IFLNK, target=".."), row("l/escaped")],
        [row("l", stat.S_IFLNK, target="../escaped"), row("l")],
        [row("l", stat.S_IFLNK, target=".."), row("l", stat.S_IFDIR), row("l/escaped")],
        [row("a", size=1, names=["../index.gz"])],
        [row("a", size=1, names=["0" * 64])],
        [row("a", size=1 << 40)],
        [row("a", mode="text")],
        [row(7)],
        ["[1, 2"],
        ["null"],
    ],
)
def test_a_damaged_or_hostile_copy_is_refused(tmp_path, lines):
    (tmp_path / "copy/chunks").mkdir(parents=True)
    (tmp_path / "copy/chunks" / ("0" * 64)).write_text("x")
    (tmp_path / "copy/index.gz").write_bytes(gzip.compress("\n".join(['{"format": 1}', *lines]).encode()))
    with pytest.raises(SandboxError, match="damaged"):
        chunks.restore(tmp_path / "copy", tmp_path / "restored")
    assert not (tmp_path / "escaped").exists()
