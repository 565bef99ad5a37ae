"""What a lineage's generations take, on disk and between hosts. No engine: the server is a folder that grows."""

import json
import os
import random
import subprocess

import pytest

from orchestrator.batch.cluster.controller.file_server import FileServer, Transfers
from orchestrator.batch.cluster.messages import Store
from orchestrator.batch.cluster.worker.file_client import FileClient
from orchestrator.batch.evolve.backup import Backup
from orchestrator.batch.evolve.checkpoint import Checkpoint
from orchestrator.batch.evolve.generations import Generations
from orchestrator.files.digest import listing
from orchestrator.files.tree import Tree, remove_tree
from orchestrator.image.build import Image
from orchestrator.options import SandboxOptions
from orchestrator.sandbox.commits import at_once
from orchestrator.snapshots.save import SnapshotSource, save
from orchestrator.snapshots.snapshot import Snapshot

MIB = 1 << 20
PACK = f"source/pack-{'0' * 40}.pack"


class Lineage:
    def __init__(self, run, home):
        self.generations, self.options = Generations(run, 0), SandboxOptions(home=home)
        self.checkpoint = Checkpoint(self.generations.lineage)
        self.data = self.checkpoint.data_root

    def snapshot(self, name, folder):
        source = SnapshotSource("data", Tree(self.data), Image("", ""), (), at_once)
        saved = save(source, name, folder, self.options)
        if packs := self.generations.packs():
            os.link(packs.parent / PACK, saved.path / PACK)
        else:
            (saved.path / PACK).write_bytes(bytes(MIB))
        return saved

    def grow(self, number):
        noise = random.Random(number).randbytes
        (self.data / f"tasks/{number}/logs").mkdir(parents=True)
        (self.data / f"tasks/{number}/result").write_bytes(noise(100_000 if number else 2 * MIB))
        (self.data / "state.json").write_bytes(noise(2000))
        with (self.data / "events.jsonl").open("ab") as log:
            log.write(noise(50_000))

    def evolve(self, number):
        self.grow(number)
        self.checkpoint.save(f"attempt-{number}")
        self.generations.keep(number, self)
        return listing(self.data)

    def files_of(self, number, target):
        return listing(Snapshot.open(self.generations.path(number), self.options).copy_data(target))


def on_disk(path):
    return int(subprocess.check_output(["du", "-sk", path]).split()[0]) << 10


def test_forty_generations_with_a_growing_log_take_little_more_than_the_last(tmp_path):
    """W8. Hard links alone would store the log forty times: 41 MB."""
    lineage = Lineage(tmp_path / "run", tmp_path / "home")
    states = [lineage.evolve(number) for number in range(40)]

    assert on_disk(lineage.generations.path(0).parent) < 1.6 * on_disk(lineage.data)
    assert on_disk(lineage.generations.lineage) < 2.6 * on_disk(lineage.data)
    moved = lineage.generations.path(20).rename(tmp_path / "moved")
    remove_tree(tmp_path / "run")
    generation = Snapshot.open(moved, lineage.options)
    assert listing(generation.copy_data(tmp_path / "files")) == states[20]
    imported = Snapshot.import_file(generation.export(tmp_path / "20.tar.gz"), options=lineage.options)
    assert (imported.digest(), listing(imported.path / "data")) == (generation.digest(), states[20])
    assert json.loads((imported.path / "snapshot.json").read_text())["format"] == 1


def test_snapshots_in_one_folder_store_an_unchanged_file_once(tmp_path):
    """W8."""
    lineage, saved = Lineage(tmp_path / "run", tmp_path / "home"), []
    for number in range(3):
        lineage.grow(number)
        os.utime(lineage.data / "state.json", ns=(1, 1))
        saved.append((lineage.snapshot(str(number), tmp_path / "kept"), listing(lineage.data)))

    assert (tmp_path / "kept/0/data/tasks/0/result").stat().st_nlink == 3
    for snapshot, files in saved:
        assert listing(snapshot.path / "data") == files
        snapshot.remove()


class Worker(Lineage):
    def __init__(self, root, name):
        super().__init__(root / name, root / "home")
        (root / name).mkdir()
        self.moved, transfers = 0, Transfers(FileServer(root))

        def ask(request):
            answer = transfers.answer(request, root / "run", "")
            self.moved += len(request.chunk if isinstance(request, Store) else answer)
            return answer

        self.backup = Backup(self.generations, FileClient(ask, root / "home", root / name))

    def cost(self, step, *arguments):
        before = self.moved
        step(*arguments)
        return self.moved - before


@pytest.mark.parametrize("begun_by_0_1_0", [False, True])
def test_only_what_the_other_host_lacks_is_sent(tmp_path, begun_by_0_1_0):
    home, first, second = Lineage(tmp_path / "run", tmp_path / "home"), *(Worker(tmp_path, name) for name in "ab")
    (tmp_path / "run").mkdir()
    states = []
    if begun_by_0_1_0:
        home.grow(0)
        Tree(home.data).copy_to(Tree(home.generations.lineage / "before.0.old"))
        states.append(listing(home.snapshot("0", home.generations.path(0).parent).path / "data"))
    first.backup.fetch(None)
    for number in range(len(states), 5):
        states.append(first.evolve(number))
        (first.data / "diary").write_text(f"task {number}")
        sent = first.cost(first.backup.store, at_once)
        assert sent < MIB / 2 or number <= begun_by_0_1_0
    assert listing(home.data) == listing(first.data)
    assert on_disk(home.generations.lineage) < (3.3 if begun_by_0_1_0 else 2.8) * on_disk(home.data) + MIB

    assert second.cost(second.backup.fetch, None) < on_disk(home.data) + MIB / 4
    assert listing(second.data) == listing(first.data)
    costs = [second.cost(second.backup.fetch, number) for number in (4, 3, 2, 1)]
    assert MIB < costs[0] < 1.2 * MIB and max(costs[1:]) < MIB / 8
    second.backup.fetch(0)
    for lineage in home, second:
        assert [lineage.files_of(n, lineage.data.with_name(f"files-{n}")) for n in range(5)] == states
        assert {(lineage.generations.path(n) / PACK).stat().st_nlink for n in range(5)} == {5}
    second.checkpoint.restore()
    assert listing(second.data) == states[-1]
