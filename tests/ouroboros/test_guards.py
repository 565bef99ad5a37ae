"""Bad input is refused before anything starts, and the caller's keyed file stays hidden."""

import json
import os
import shutil

import pytest

from orchestrator.engine.connection import connect
from orchestrator.errors import DataRootError, EngineError, InputError, SettingsError, SourceError
from orchestrator.ouroboros.evolution.campaign import campaign_summary
from orchestrator.ouroboros.evolution.owner_state import seed_owner_state
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.sandbox.cleanup import collect_garbage
from tests.support.engine import leftovers
from tests.support.files import contents


@pytest.fixture
def refused(reference, settings_file, options, tmp_path):
    def refused(kind, cause, *, clone=reference, data_root=tmp_path / "data", settings=settings_file, **more):
        before = contents(tmp_path), contents(reference)
        with pytest.raises(kind, match=cause):
            IsolatedServer(clone, data_root, settings, options=options, **more).start()
        assert (contents(tmp_path), contents(reference)) == before

    return refused


@pytest.fixture
def keyed(settings_file, tmp_path):
    """The settings file in the data root, where drivers keep it."""
    (tmp_path / "data").mkdir()
    return settings_file.rename(tmp_path / "data/settings.json")


def test_no_engine(refused, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
        refused(EngineError, r"none\.sock")
    assert not (tmp_path / "data").exists()


def test_bad_arguments(refused, settings_file, tmp_path, options):
    (tmp_path / "plain").mkdir()
    refused(SourceError, "git repository", clone=tmp_path / "plain")
    refused(InputError, "loopback", host="0.0.0.0")
    refused(ValueError, "requires settings_authoritative_env", expected_settings_sha256="0" * 64)
    refused(SettingsError, "changed", expected_settings_sha256="0" * 64, settings_authoritative_env=True)
    refused(
        DataRootError,
        "cannot use",
        data_root=settings_file / "below",
        settings=shutil.copy(settings_file, tmp_path / "copy"),
    )
    settings_file.write_text('{"A": 1,}')
    refused(SettingsError, "line 1")
    assert leftovers(options) == []


def test_a_data_root_may_not_overlap_the_clone_or_the_live_one(refused, reference, tmp_path, monkeypatch):
    refused(DataRootError, "the clone", data_root=reference / "data")
    refused(DataRootError, "the clone", data_root=reference.parent)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home/Ouroboros/data").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "home/Ouroboros/data")
    refused(DataRootError, "live server", data_root=tmp_path / "link")
    monkeypatch.setenv("OUROBOROS_DATA_DIR", str(tmp_path / "data"))
    refused(DataRootError, "OUROBOROS_DATA_DIR")


def test_a_driver_may_export_its_own_marked_data_root(reference, keyed, options, monkeypatch):
    monkeypatch.setenv("OUROBOROS_DATA_DIR", str(keyed.parent))
    (keyed.parent / ".ouroboros_isolated_benchmark").touch()
    assert IsolatedServer(reference, keyed.parent, keyed, options=options).prepare()["image_id"]


def test_a_data_root_in_use(reference, settings_file, options, tmp_path):
    with IsolatedServer(reference, tmp_path / "data", settings_file, options=options) as first:
        with pytest.raises(DataRootError, match="in use"):
            first.sibling(tmp_path / "data").start()
        assert first.wait_for_health(5)


def test_w11_the_keyed_file_is_in_no_mount_however_it_is_replaced(reference, keyed, model, options):
    root, original = keyed.parent, keyed.read_bytes()
    seed_owner_state(root, evolution_enabled=True)
    with IsolatedServer(reference, root, keyed, options=options) as server:
        mounts = connect().api.inspect_container(server.handle.containers["sandbox"].name)["Mounts"]
        assert not [each for each in mounts if keyed.is_relative_to(each["Source"])]
        for _ in range(3):
            os.rename(shutil.copy(keyed, root / "settings.json.tmp"), keyed)
        backup = shutil.copy(keyed, root / "settings.json~")
        done = server.exec(f"cat /data/settings.json; grep -rs {model.key} /data")
        assert "placeholder" in json.loads(done.stdout)["OPENAI_COMPATIBLE_API_KEY"]
        backup.unlink()

        server.exec("cd /data; rm settings.json; echo {} >settings.json; echo made >new")
        assert (server.data_root, (root / "new").read_text()) == (root, "made\n")
        task = server.submit("Look.")
        assert server.wait_task(task, 60)["status"] == "completed"
        assert task.encode() in (root / "state/current.sqlite").read_bytes()
        assert campaign_summary(root)["present"]
        assert IsolatedServer.attach(server.name, options).data_root == root
        saved = server.snapshot().copy_data(root.parent / "saved")
        assert (saved / "new").is_file() and not (saved / "settings.json").exists()
    assert (keyed.read_bytes(), keyed.stat().st_uid) == (original, os.getuid())
    assert not [path for path in root.iterdir() if path.is_symlink() or path.name.startswith(".sandbox")]
    assert (root / "new").is_file() and server.head()


def test_w11_a_data_root_whose_sandbox_was_killed_is_whole_again(reference, keyed, options):
    root = keyed.parent
    for number, recover in enumerate([lambda: None, lambda: collect_garbage(options.state)]):
        server = IsolatedServer(reference, root, keyed, options=options).start()
        server.exec(f"echo {number} >>/data/count")
        server.detach()
        server.handle.containers["sandbox"].remove()
        assert (root / "count").is_symlink()
        recover()
    assert (root / "count").read_text() == "0\n1\n"
    assert not [path for path in root.iterdir() if path.is_symlink() or path.name.startswith(".sandbox")]


def test_a_keyed_file_that_no_mask_would_hide(refused, keyed, tmp_path):
    backup = shutil.copy(keyed, keyed.with_name("notes.txt~"))
    refused(DataRootError, r"notes\.txt~ holds a key", settings=keyed)
    backup.unlink()
    os.link(keyed, tmp_path / "second-name")
    refused(DataRootError, "cannot be hidden", settings=keyed)
    keyed.unlink()
    keyed.symlink_to(tmp_path / "second-name")
    refused(DataRootError, "cannot be hidden", settings=keyed)
    (keyed.parent / "sub").mkdir()
    refused(DataRootError, "cannot be hidden", settings=shutil.copy(keyed, keyed.parent / "sub/settings.json"))
    keyed.unlink()
    keyed.write_text('{"GITHUB_TOKEN": "from-another-run"}')
    refused(DataRootError, r"settings\.json holds a key", settings=tmp_path / "second-name")


def test_what_a_task_may_not_be_given(reference, settings_file, options, tmp_path):
    with IsolatedServer(reference, None, settings_file, options=options) as server:
        for folder, cause in {reference: "the clone", tmp_path: "its keys", tmp_path / "no": "not a folder"}.items():
            with pytest.raises(InputError, match=cause):
                server.submit("Look.", workspace_root=folder)
        with pytest.raises(InputError, match="docker_exec"):
            server.submit("Look.", executor_ref={"type": "docker_exec"})
        with pytest.raises(InputError, match="refused to show"):
            server.wait_task("../state", 30)
