"""A data root is moved to where it can be mounted, and back, without loss."""

import itertools
import os
import shutil
from pathlib import Path, PurePosixPath

import pytest

from orchestrator.engine.connection import Engine, connect
from orchestrator.files import alias, subfolder
from orchestrator.ouroboros.server import IsolatedServer

NAME = "calm-otter-0a1b2c"


class Killed(BaseException):
    pass


def files(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_text() for path in folder.rglob("*")}


@pytest.fixture
def root(tmp_path):
    (tmp_path / "data/state").mkdir(parents=True)
    for name in "settings.json", "state/a", "notes":
        (tmp_path / "data" / name).write_text(name)
    return tmp_path / "data"


def test_w11_p2_a_kill_at_any_step_loses_nothing(root, monkeypatch):
    before, fresh = files(root.parent), alias.alias_of(root, NAME)

    def back():
        alias.finish_renaming(root)
        subfolder.empty_subfolders(root)
        alias.drop_aliases(root)

    for last in itertools.count():
        steps, rename = itertools.count(), Path.rename

        def until_killed(path, target, steps=steps, last=last, rename=rename):
            moved = rename(path, target)
            if next(steps) == last:
                raise Killed
            return moved

        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", until_killed)
            try:
                assert alias.give_alias(root, fresh)
                subfolder.fill_subfolder(fresh, NAME, ["settings.json"])
                assert (root / "state/a").read_text() == "state/a"
                back()
                break
            except Killed:
                pass
        back()
        assert {path: text for path, text in files(root.parent).items() if ".link" not in path} == before, last
        for link in root.parent.glob("*.link"):
            link.unlink()
    assert last == 8
    assert files(root.parent) == before


def test_w11_nothing_of_a_sandbox_takes_the_place_of_a_file_of_the_callers(root):
    subfolder.fill_subfolder(root, NAME, ["settings.json"])
    content = subfolder.content_folder(root, NAME)
    for name in "settings.json", "both", ".sandbox-planted":
        (content / name).write_text("theirs")
    (content / "notes").unlink()
    (root / "both").write_text("ours")
    (root / "settings.json").unlink()
    subfolder.update_links(root)
    assert set(os.listdir(root)) == {"state", "both", content.parent.name}
    subfolder.empty_subfolders(root)
    left = {name.split("-", 3)[-1] + "*" * name.startswith("from-"): text for name, text in files(root).items()}
    assert left == {
        "state": False,
        "state/a": "state/a",
        "both": "ours",
        "both*": "theirs",
        ".sandbox-planted*": "theirs",
    }


def test_a_link_in_the_place_of_a_subfolder_is_not_followed(root, tmp_path):
    (outside := tmp_path / "outside/data").mkdir(parents=True)
    for path in outside / "secret", outside.parent / "note.json":
        path.write_text("{}")
    (root / ".sandbox-planted").symlink_to(outside.parent)
    subfolder.empty_subfolders(root)
    assert (outside / "secret").exists() and subfolder.inside(root, "secret") == "secret"


def test_a_removed_link_does_not_bring_the_old_data_back(root):
    alias.give_alias(root, alias.alias_of(root, NAME))
    root.unlink()
    alias.drop_aliases(root)
    assert not root.exists()


def test_in_a_virtual_machine_no_path_is_mounted_twice_or_inside_a_shared_directory(
    reference, settings_file, options, tmp_path, monkeypatch
):
    monkeypatch.setattr(Engine, "caches_folders", True)
    root, sources = tmp_path / "data", []
    for number in range(3):
        with IsolatedServer(reference, root, settings_file, options=options) as server:
            mounts = connect().api.inspect_container(server.handle.containers["sandbox"].name)["Mounts"]
            # An engine's volumes are inside its virtual machine, which caches only our folders.
            shared_targets = {PurePosixPath(each["Destination"]) for each in mounts if each["Type"] == "bind"}
            assert not [each for each in mounts if shared_targets & {*PurePosixPath(each["Destination"]).parents}]
            sources += [each["Source"] for each in mounts if each["Type"] == "bind"]
            server.exec(f"echo {number} >>/data/count")
            assert (root / "count").read_text().split() == [*map(str, range(number + 1))]
        assert not root.is_symlink() and not [*tmp_path.glob("data.*")]
        # As a lineage goes back to its checkpoint.
        shutil.copytree(root, tmp_path / "copy", symlinks=True)
        shutil.rmtree(root)
        (tmp_path / "copy").rename(root)
        if not number:
            settings_file = settings_file.rename(root / "settings.json")
    assert len(set(sources)) == len(sources)
