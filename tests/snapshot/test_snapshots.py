import json
import os
import shutil
import subprocess
import uuid

import pytest
from click.testing import CliRunner

from orchestrator.cli.main import main
from orchestrator.demo import commit_all, reference_clone, say, script
from orchestrator.engine import images
from orchestrator.engine.connection import connect
from orchestrator.errors import DataRootError, InputError
from orchestrator.files.tree import remove_tree
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.snapshots.snapshot import Snapshot
from tests.support.index import make_wheel

EVOLVE = (
    "echo one >new.txt && git add new.txt && git commit -qm 'Add new' && echo draft >draft.txt && echo m >/data/memo"
)


def cli(*arguments, status=0):
    result = CliRunner().invoke(main, [str(each) for each in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout.strip()


def test_it_is_whole_without_the_clone_the_image_or_the_machine(tmp_path, settings_file, options):
    clone = reference_clone(tmp_path / "clone")
    (clone / "unique").write_text(uuid.uuid4().hex)
    commit_all(clone, "Differ from every other clone")
    with IsolatedServer(clone, None, settings_file, options=options) as server:
        server.exec(f"{EVOLVE} && ln -s /data/memo /data/link && mkfifo /data/pipe")
        head, tag = server.head(), server.handle.record.image.tag
        saved = server.snapshot("gen1")
    file = saved.export(tmp_path / "gen1.tar.gz")
    saved.remove()
    shutil.move(clone, tmp_path / "moved")
    assert images.remove(connect(), tag)

    elsewhere = options.replace(home=tmp_path / "other-home")
    moved = Snapshot.import_file(file, options=elsewhere)
    assert "+one" in moved.export_patch(tmp_path / "patch").read_text()
    subprocess.run(["git", "-C", tmp_path / "moved", "fetch", moved.export_bundle(tmp_path / "b"), head], check=True)
    with IsolatedServer(moved, None, settings_file, options=options) as fork:
        assert fork.exec("cat new.txt draft.txt /data/link; git status -s").stdout == "one\ndraft\nm\n?? draft.txt\n"
        assert fork.head() == head
        assert fork.attestation["snapshot"] == saved.identity() | {"dependencies": "unchanged"}
    images.remove(connect(), tag)


def test_unfinished_tasks_locks_and_process_ids_stay_behind(reference, settings_file, options):
    with IsolatedServer(reference, None, settings_file, options=options) as server:
        done = server.submit("hello")
        server.wait_task(done, 60)
        unfinished = [server.submit(script(say("late", after=60))) for _ in range(12)]
        server.exec("cd /data; mkdir locks; touch locks/state.lock state/worker_pids.json user_files/Cargo.lock")
        saved = server.snapshot()
        assert server.wait_task(unfinished[0], 0.1) == {"status": "timeout"}
        assert server.attestation["snapshot"] is None
    with IsolatedServer(saved, None, settings_file, options=options) as fork:
        assert fork.wait_task(done, 5)["status"] == "completed"
        assert {fork.wait_task(task, 5)["status"] for task in unfinished} == {"cancelled"}
        assert fork.exec("find /data -name '*.lock' -o -name '*pids*'").stdout == "/data/user_files/Cargo.lock\n"


def test_no_key_gets_in_whether_attached_or_stopped(tmp_path, reference, settings_file, model, options):
    root = tmp_path / "data"
    root.mkdir()
    keyed = settings_file.rename(root / "settings.json")
    with IsolatedServer(reference, root, keyed, options=options) as server:
        server.exec(EVOLVE)
        attached = IsolatedServer.attach(server.name, options)
        attached.snapshot("attached")
        (root / "state/leak").write_text(f"the key is {model.key}")
        with pytest.raises(DataRootError, match="state/leak holds a key"):
            attached.snapshot("leaky")
        (root / "state/leak").unlink()
        with pytest.raises(DataRootError, match="in use"):
            IsolatedServer(reference, root, keyed, options=options).snapshot()
        token = server.handle.record.token
    server.snapshot("stopped")
    cli("snapshot", "--data-root", root, "--repo", reference, "--settings", keyed, "--name", "kept")
    with pytest.raises(DataRootError, match="holds a key"):
        IsolatedServer(reference, root, options=options).snapshot()

    found = Snapshot.all(options)
    assert [(each.name, each.head) for each in found] == [(n, server.head()) for n in ("attached", "stopped", "kept")]
    everything = b"".join(path.read_bytes() for path in (options.home / "snapshots").rglob("*") if path.is_file())
    assert model.key.encode() not in everything
    assert token.encode() not in everything
    assert {pack.stat().st_nlink for pack in found[0].path.glob("source/*.pack")} == {3}


def test_a_kept_data_root_is_filled_once_and_never_overwritten(tmp_path, reference, settings_file, options):
    with IsolatedServer(reference, None, settings_file, options=options) as server:
        server.exec(EVOLVE)
        saved = server.snapshot("gen1", folder=tmp_path / "run")
        for name in "gen1", "../up":
            with pytest.raises(InputError, match=r"already exists|cannot name"):
                server.snapshot(name, folder=tmp_path / "run")
    with pytest.raises(InputError, match="temporary data root"):
        server.snapshot()
    fork = IsolatedServer(saved.path, tmp_path / "data", settings_file, options=options)
    with fork:
        fork.exec("echo more >>/data/memo")
    with fork:
        assert fork.exec("cat /data/memo").stdout == "m\nmore\n"
    assert (saved.path / "data/memo").read_text() == "m\n"
    remove_tree(tmp_path / "data/.orchestrator")
    with pytest.raises(DataRootError, match="not empty"):
        fork.start()
    assert (tmp_path / "data/memo").read_text() == "m\nmore\n"


@pytest.mark.parametrize("state", ["installed", "missing"])
def test_evolved_requirements_are_installed_in_the_fork(state, tmp_path, reference, settings_file, options):
    wheel = make_wheel(tmp_path, "evolved", "1.0", {"evolved.py": ""})
    with IsolatedServer(reference, None, settings_file, options=options) as server:
        if state == "installed":
            server.handle.data.write(wheel.name, wheel.read_bytes())
        server.exec(f"echo /data/{wheel.name} >requirements-runtime.lock && git add -A && git commit -qm Depend")
        saved = server.snapshot()
    with IsolatedServer(saved, None, settings_file, options=options) as fork:
        assert fork.attestation["snapshot"]["dependencies"] == state
        assert (fork.exec("python -c 'import evolved'").exit_code == 0) == (state == "installed")


def test_the_commands(tmp_path, reference, settings_file, options):
    with IsolatedServer(reference, None, settings_file, options=options) as server:
        server.exec(EVOLVE)
        name = cli("snapshot", server.name)
    cli("snapshot", "patch", name, tmp_path / "patch")
    assert "Add new" in (tmp_path / "patch").read_text()
    cli("snapshot", "export", name, file := tmp_path / "one.tar.gz")
    assert cli("snapshot", "import", file, "--name", "copy") == "copy"
    assert {row["name"] for row in json.loads(cli("snapshot", "ls", "--json"))} == {name, "copy"}
    cli("snapshot", "rm", name, tmp_path, status=2)
    cli("snapshot", "rm", name, "copy")
    assert [each for each in os.listdir(options.home / "snapshots") if not each.endswith(".lock")] == []
    up = json.loads(cli("up", "--snapshot", file, "--settings", settings_file, "--json"))
    cli("down", up["name"])
    assert up["commit"] == server.head()
