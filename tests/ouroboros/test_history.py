"""What is recorded of a generation's commits. The sandbox is a local repository of the test's own."""

import json
import subprocess
from types import SimpleNamespace

import pytest

from orchestrator.files.tree import Tree
from orchestrator.ouroboros.evolution import history
from orchestrator.ouroboros.evolution.campaign import CAMPAIGN
from orchestrator.sandbox.commands import Completed
from orchestrator.sandbox.spec import REPO


@pytest.fixture
def server(tmp_path):
    def run(command, **_):
        command = command.replace(f"={REPO}/", f"={tmp_path}/")
        done = subprocess.run(command, shell=True, cwd="/", capture_output=True, text=True, errors="replace")
        return Completed(done.returncode, done.stdout, done.stderr)

    def commit(subject, files):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content)
        git = f"git -C {tmp_path} -c user.name=a -c user.email=a@b"
        return run(f"{git} init -q && {git} add . && {git} commit -qm {subject} && {git} rev-parse HEAD").stdout.strip()

    return SimpleNamespace(exec=run, commit=commit, data=Tree(tmp_path))


def absorb(server, commit):
    ended = [{"commit_sha": commit, "cycle_outcome": "absorbed"}]
    server.data.write(CAMPAIGN, json.dumps({"objective": "Learn \ud800", "transaction_history": ended}).encode())


def test_a_long_history_is_cut_but_counted_and_no_attribute_hides_a_change(server, monkeypatch):
    monkeypatch.setattr(history, "MAX_COMMITS", 2)
    monkeypatch.setattr(history, "MAX_DIFF", 600)
    first = server.commit("first", {"code": b"old\n"})
    server.commit("hide", {".gitattributes": b"* -diff\n"})
    server.commit("edit", {"code": b"new \xff\n"})
    absorb(server, last := server.commit("grow", {"long": b"x\n" * 1000}))

    fields, diff = history.changes_between(server, first, last)

    assert [line["subject"] for line in fields.pop("commits")] == ["grow", "edit"]
    counts = {"commits_omitted": 1, "files_changed": 3, "insertions": 1002, "deletions": 1}
    assert fields == counts | {"objective": "Learn ?", "diff_cut": True}
    assert (len(diff), b"-old\n+new" in diff) == (600, True)


def test_a_rollback_has_a_diff_but_no_objective_and_a_lost_commit_has_neither(server):
    first = server.commit("first", {"code": b"old\n"})
    absorb(server, last := server.commit("edit", {"code": b"new\n"}))

    fields, diff = history.changes_between(server, last, first)
    assert (fields["objective"], fields["commits"], diff.endswith(b"-new\n+old\n")) == ("", [], True)
    fields, diff = history.changes_between(server, "1" * 40, last)
    assert ("files_changed" in fields, diff) == (False, b"")
