"""What may travel between hosts, with no cluster and no engine."""

import contextlib
import io
import json
import os
import pickle
import sys
import tarfile

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from orchestrator.batch.attempt.job import Job
from orchestrator.batch.cluster import transfer
from orchestrator.batch.cluster.controller import file_server
from orchestrator.batch.cluster.messages import Fetch, Store
from orchestrator.batch.cluster.worker.file_client import FileClient
from orchestrator.batch.options import RunOptions
from orchestrator.batch.run import run
from orchestrator.batch.tasks import Task
from orchestrator.errors import InputError, LimitExceeded, SandboxError, SettingsError
from orchestrator.files.digest import digest
from orchestrator.ouroboros.portable import PortableOptions

KEY = "OPENROUTER_API_KEY"
KINDS = {"file": tarfile.REGTYPE, "folder": tarfile.DIRTYPE, "link": tarfile.SYMTYPE, "hard": tarfile.LNKTYPE}


def tar(*members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, kind, target in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = KINDS[kind], str(target)
            archive.addfile(member)
    return buffer.getvalue()


@pytest.fixture
def transfers(tmp_path):
    for name in "scratch", "run", "worker":
        (tmp_path / name).mkdir()
    return file_server.Transfers(file_server.FileServer(tmp_path / "scratch"))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(
            st.lists(st.sampled_from(["a", "b", "..", ".", "ROOT"]), min_size=1, max_size=3).map("/".join),
            st.sampled_from(sorted(KINDS)),
            st.sampled_from(["..", "../a", "ROOT", "ROOT/b"]),
        ),
        max_size=4,
    )
)
def test_no_archive_writes_outside_its_folder(tmp_path_factory, members):
    root = tmp_path_factory.mktemp("archive")
    (root / "a").write_text("mine")
    target = root / "x/y/z/in"
    members = [(name.replace("ROOT", str(root)), kind, to.replace("ROOT", str(root))) for name, kind, to in members]
    with contextlib.suppress(SandboxError):
        transfer.unpack(io.BytesIO(tar(*members)), target)
    assert [sorted(os.listdir(folder)) for folder in target.parents[:4]] == [["in"], ["z"], ["y"], ["a", "x"]]
    assert (root / "a").read_text() == "mine"


@pytest.mark.parametrize(
    ("place", "member"),
    [
        ("attempts/other", ("answer.txt", "file", "")),
        ("attempts/mine/../../x", ("answer.txt", "file", "")),
        ("lineages/2/data", ("a", "file", "")),
        ("lineages/11", ("evolved.bundle", "file", "")),
        ("lineages/1/generations/..", ("a", "file", "")),
        ("lineages/1", ("evolved.bundle", "link", "..")),
        ("attempts/mine", ("answer.txt", "link", "../../manifest.json")),
        ("attempts/mine", ("results.jsonl", "file", "")),
    ],
)
def test_a_lane_can_store_only_its_own_files(transfers, tmp_path, place, member):
    with pytest.raises(SandboxError):
        transfers.answer(Store(1, place, tar(member)), tmp_path / "run", "mine")
    assert [path.name for path in (tmp_path / "run").rglob("*")] in ([], ["scratch"])


def test_evidence_arrives_in_chunks_up_to_its_limit_and_not_from_a_lost_worker(transfers, tmp_path, monkeypatch):
    client = FileClient(lambda ask: transfers.answer(ask, tmp_path / "run", "mine"), tmp_path, tmp_path / "worker")
    log, copy = (tmp_path / side / "attempts/mine/server.log" for side in ("worker", "run"))
    log.parent.mkdir(parents=True)
    log.write_bytes(content := os.urandom(2 * transfer.CHUNK))
    client.store(0, log.parent)
    log.write_bytes(b"x" * transfer.CHUNK)

    monkeypatch.setattr(file_server, "MAX_EVIDENCE", transfer.CHUNK)
    with pytest.raises(LimitExceeded):
        client.store(0, log.parent)
    log.write_bytes(b"late")
    transfers.close()
    client.store(0, log.parent)

    assert copy.read_bytes() == content


def test_a_workspace_arrives_whole_or_is_refused_if_it_changed_on_the_way(tmp_path):
    work = tmp_path / "work"
    (work / "empty").mkdir(parents=True)
    (work / os.fsdecode(b"caf\xe9" * 30)).write_bytes(os.urandom(transfer.CHUNK + 1))
    (work / "link").symlink_to("/nowhere")
    (work / "tool").touch(0o755)
    store, job = file_server.FileServer(tmp_path), Job("a", Task("a", "", work))
    transfers = file_server.Transfers(store)
    name = store.look_up(job)[0]

    client = FileClient(lambda ask: transfers.answer(ask, tmp_path, ""), tmp_path / "home", tmp_path)
    assert digest(client.cached(name), modes=True) == digest(work, modes=True)

    (work / "tool").write_text("new")
    with pytest.raises(InputError, match="changed"):
        transfers.answer(Fetch(name, 0), tmp_path, "")
    assert store.look_up(job)[0] not in ("", name)


@pytest.mark.parametrize("source", ["own file", "environment", "same file", "changed file"])
def test_where_a_worker_finds_its_key(tmp_path, monkeypatch, source):
    file, own = tmp_path / "live.json", tmp_path / "own.json"
    file.write_text(json.dumps({KEY: "sk-or-canary-0123456789", "TELEGRAM_BOT_TOKEN": "canary", "PRIVATE": "canary"}))
    own.write_text(json.dumps({KEY: "own file", "TOTAL_BUDGET": 1}))
    monkeypatch.setenv("TOTAL_BUDGET", "7")
    sent = pickle.dumps(PortableOptions.of(RunOptions(from_live=file)))
    monkeypatch.setenv("TOTAL_BUDGET", "2")
    if source in ("own file", "environment"):
        monkeypatch.setenv(KEY, "environment")
    worker = RunOptions(settings=own if source == "own file" else None)
    (folder := tmp_path / "worker").mkdir()

    assert b"canary" not in sent
    if source == "changed file":
        file.write_text(file.read_text() + "\n")
        with pytest.raises(SettingsError, match=KEY):
            pickle.loads(sent).here(worker, folder)
        return
    options = pickle.loads(sent).here(worker, folder)
    plan = options.policy.plan(options.settings, authoritative=True)
    assert plan.secrets == {"sk-or-canary-0123456789" if source == "same file" else source}
    assert (plan.env["TOTAL_BUDGET"], plan.settings.get("TOTAL_BUDGET")) == ("7", None)
    assert [path.read_text().strip() for path in folder.iterdir()] == ["{}"]


def test_a_controller_needs_no_key(tmp_path, monkeypatch):
    terms = PortableOptions.of(RunOptions(env={"MY_TOKEN": None}))
    monkeypatch.setenv(KEY, "the worker's")
    monkeypatch.setenv("MY_TOKEN", "also")
    plan = terms.here(RunOptions(), tmp_path).policy.plan(None, authoritative=True)
    assert (plan.secrets, plan.env["MY_TOKEN"]) == ({"the worker's"}, "also")


def test_without_dask_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InputError, match=r"orchestrator\[cluster\]"):
        run([Task("a", "Work")], RunOptions(repo="clone", out="run", cluster="tcp://127.0.0.1:1"))


@pytest.mark.parametrize("address", ["http://127.0.0.1:8786", "tcp://127.0.0.1:99999", "scheduler"])
def test_a_malformed_address_is_bad_input(address):
    with pytest.raises(InputError, match="bad option cluster"):
        RunOptions(cluster=address)
