import json
import socket
from contextlib import ExitStack

from click.testing import CliRunner

from orchestrator.cli.main import main
from orchestrator.demo import ScriptedModel, commit_all, reference_clone
from orchestrator.engine.connection import connect
from orchestrator.engine.host import Reach
from orchestrator.files.tree import Tree
from orchestrator.network.loopback import open_loopback
from orchestrator.network.topology import Destination, Topology


def doctor(*arguments):
    done = CliRunner().invoke(main, ["doctor", "--json", *arguments])
    return done.exit_code, json.loads(done.stdout)


def test_a_waived_limit_is_shown_as_such(options):
    status, found = doctor("--waive-limit", "pids", "--memory", "300m")
    assert (status, list(found)[-2:]) == (0, ["gateway", "cleanup"])
    assert "memory 300 MiB" in found["limits"] and "pids WAIVED" in found["limits"]


def test_p2_a_shared_folder_that_hides_a_change_fails_the_check(options, monkeypatch):
    write = Tree.write
    monkeypatch.setattr(Tree, "write", lambda tree, path, *rest: path == "added/file" or write(tree, path, *rest))
    status, found = doctor()
    assert (status, found["failed"]["check"]) == (3, "sharing")
    assert "file sharing" in found["failed"]["remedy"]


def test_a_missing_runtime_has_its_remedy(options):
    status, found = doctor("--runtime", "absent")
    assert (status, found["failed"]["check"]) == (3, "sandbox")
    assert "has the runtime absent" in found["failed"]["remedy"]


def test_a_loopback_that_cannot_be_reached_fails_the_gateway_check(options, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(ScriptedModel, "connect_to", {"doctor.invalid": f"127.0.0.1:{closed.getsockname()[1]}"})
        status, found = doctor()
    assert (status, found["failed"]["check"]) == (3, "gateway")
    assert "firewall" in found["failed"]["remedy"]


def test_missing_git_has_its_remedy(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert doctor() == (3, {"failed": {"check": "git", "cause": "git is not on PATH", "remedy": "install git"}})


def test_in_a_virtual_machine_the_relay_calls_the_host_by_name(monkeypatch, tmp_path, uses_engine):
    monkeypatch.setitem(vars(connect()), "reach", Reach.VM)
    model = Destination("127.0.0.1", 8766)
    loopback = open_loopback(connect(), tmp_path, Topology(8000, forwarded=[model.port]), ExitStack())
    assert loopback.ways[model].startswith("TCP:host.docker.internal:8766")
    assert (loopback.relay_network, loopback.port) == ("bridge", 0)


def test_every_feature_works_on_the_reference_server_and_no_exported_key_is_used(reference, options, monkeypatch):
    monkeypatch.setenv("OPENROUTER_API_KEY", "sk-or-canary-of-the-user")
    status, found = doctor("--repo", str(reference), "--evolve")
    assert (status, found.get("failures")) == (0, None)
    assert "anthropic::reference-default" in found["anthropic"]
    assert found["task-image"].endswith("a background process outlived the task")
    assert found["evolution"].startswith("a cycle was absorbed")


def test_broken_feature_is_named_and_the_others_are_still_tried(options, tmp_path):
    clone = reference_clone(tmp_path / "clone")
    providers = clone / "refserver/providers.py"
    providers.write_text(providers.read_text().replace('path = "/messages"', 'path = "/v2/messages"'))
    status, found = doctor("--repo", str(commit_all(clone, "Call another route")))
    assert (status != 0, list(found["failures"])) == (True, ["anthropic"])
    assert found["task-image"].startswith("a checked task passed")


def test_evolve_needs_a_checkout():
    completed = CliRunner().invoke(main, ["doctor", "--evolve"])
    assert (completed.exit_code, "--repo" in completed.output) == (2, True)
