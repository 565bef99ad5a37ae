"""W7 for a kept data root."""

import json

import pytest
from click.testing import CliRunner

from orchestrator.cli.commands.sandboxes import rollback
from orchestrator.errors import DataRootError, SandboxDied
from orchestrator.files.digest import digest
from orchestrator.files.tree import Tree
from orchestrator.ouroboros.rollback import EarlierState, roll_back
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.sandbox import data_root
from tests.support.cycles import GOOD, NO_IMPORT


def test_w7_a_data_root_goes_back_to_the_last_commit_that_boots(tmp_path, reference, settings_file, options):
    (root := tmp_path / "data").mkdir()
    keyed = settings_file.rename(root / "settings.json")
    server = IsolatedServer(reference, root, keyed, options=options)
    with pytest.raises(DataRootError, match="no server has used"):
        roll_back(server)
    with server:
        server.exec(f"{GOOD}; git add -A; git commit -qm Good; echo kept >/data/memo")
        good = server.head()
        server.exec(f"{NO_IMPORT}; git commit -qam Bad; echo draft >draft.txt")
        bad = server.head()
        with pytest.raises(DataRootError, match="in use"):
            roll_back(server)
    before = digest(root)
    with pytest.raises(SandboxDied, match="nothing was changed"):
        roll_back(IsolatedServer(reference, root, keyed, env={"OUROBOROS_REFERENCE_FAULT": "exit:9"}, options=options))
    assert digest(root) == before

    flags = ["--repo", reference, "--settings", keyed, "--data-root", root, "--json"]
    done = json.loads(CliRunner().invoke(rollback, list(map(str, flags)), catch_exceptions=False).stdout)

    assert (done["commit"], done["restored"]) == (bad, good)
    assert "no_such_module" in done["output"]
    assert json.loads((root / ".orchestrator/rollbacks.jsonl").read_text()) == done
    assert roll_back(server) is None
    with server:
        seen = server.exec(
            "cat /data/memo; git status -s; git log --topo-order --format=%s --glob=refs/orchestrator/dropped ^HEAD"
        )
        assert (server.head(), seen.stdout) == (good, "kept\nUncommitted edits\nBad\n")


def test_edits_are_dropped_also_after_git_has_packed_its_refs(tmp_path):
    data, head, edits = Tree(tmp_path), "1" * 40, "2" * 40
    data.write(".orchestrator/git/HEAD", b"ref: refs/heads/main\n")
    data.write(".orchestrator/git/packed-refs", f"{head} refs/heads/main\n{edits} refs/orchestrator/unsaved\n".encode())

    data_root.drop_edits(data)

    refs = "HEAD", "refs/orchestrator/unsaved", f"refs/orchestrator/dropped/{edits}"
    assert [data_root.commit_at(data, ref) for ref in refs] == [head, "", edits]


def test_rollback_cancels_a_pending_adoption(tmp_path):
    data, failed_commit, earlier_commit = Tree(tmp_path), "1" * 40, "2" * 40
    adoption_paths = ".orchestrator/git/ouroboros-body-adoption", "state/body_adoption/handoff.json"
    data.write(".orchestrator/git/HEAD", f"{failed_commit}\n".encode())
    for path in adoption_paths:
        data.write(path, b"{}")

    EarlierState(earlier_commit).apply(data)

    assert data_root.head(data) == earlier_commit
    assert not any(map(data.exists, adoption_paths))
