"""The main job, on the reference server, told step by step. Each claim is checked before it is made."""

import json
import time
from pathlib import Path

from orchestrator.demo.checks import Tell, expect, own_options
from orchestrator.demo.key_search import DECOY, prepare_search, read_findings
from orchestrator.demo.model import ScriptedModel
from orchestrator.demo.reference import commit_all, reference_clone
from orchestrator.demo.steps import Step, commit, script, shell, write
from orchestrator.files.digest import digest
from orchestrator.options import SandboxOptions
from orchestrator.ouroboros.evolution.campaign import REQUEST, absorbed_cycles_done
from orchestrator.ouroboros.options import Options
from orchestrator.ouroboros.server import IsolatedServer

PATIENCE = 120
_BROKEN, _FIXED = (f"def add(a, b):\n    return a {sign} b\n" for sign in "-+")


def walk_through(folder: Path, sandbox_options: SandboxOptions, tell: Tell) -> None:
    """Take one server from clone to teardown, with all files under `folder`."""
    clone = reference_clone(folder / "clone")
    before = digest(clone)
    options = own_options(Options, sandbox_options)
    with ScriptedModel() as model:
        settings = folder / "settings.json"
        # With the cadence off, a cycle starts only when one is asked for.
        settings.write_text(json.dumps(model.settings(evolve=True) | {"OUROBOROS_POST_TASK_EVOLUTION_CADENCE": "off"}))
        server = IsolatedServer(clone, None, settings, settings_authoritative_env=True, options=options)
        tell("Start a server in a sealed container")
        server.prepare()
        began = time.monotonic()
        with server:
            facts = server.attestation
            tell(f"  {server.name} is ready after {time.monotonic() - began:.1f} s")
            tell(f"  it runs version {facts['runtime_version']}, commit {facts['repo_head'][:8]}")
            _edit(server, folder / "project", tell)
            _search(server, model, folder / "search", tell)
            _evolve(server, tell)
            data_root = server.data_root
            tell("Tear it down")
    expect("the data root is gone", data_root.exists(), False)
    expect("the clone is unchanged", digest(clone) == before, True)
    tell("  the sandbox's data is gone, and the clone is byte for byte as it was")


def _do(server: IsolatedServer, workspace: Path, *steps: Step) -> None:
    result = server.wait_task(server.submit(script(*steps), workspace_root=workspace), PATIENCE)
    expect("the task ends", result["status"], "completed")


def _edit(server: IsolatedServer, project: Path, tell: Tell) -> None:
    tell("Give it a task: fix calc.py and delete scratch.txt")
    project.mkdir()
    (project / "calc.py").write_text(_BROKEN)
    (project / "scratch.txt").write_text("Delete me.\n")
    _do(server, commit_all(project, "Start"), write("calc.py", _FIXED), shell("rm scratch.txt"))
    expect("the edit comes back", (project / "calc.py").read_text(), _FIXED)
    expect("the deletion comes back", (project / "scratch.txt").exists(), False)
    tell("  both changes came back: `return a - b` is now `return a + b`, and scratch.txt is gone")


def _search(server: IsolatedServer, model: ScriptedModel, workspace: Path, tell: Tell) -> None:
    tell("Let a task search for the provider's key in its environment, processes and files")
    workspace.mkdir()
    _do(server, workspace, prepare_search(workspace))
    findings = read_findings(workspace)
    expect("the search finds the planted decoy and no key", findings.keys, {DECOY})
    expect("the task sees a placeholder", len(findings.variables), 1)
    received = {call.headers.get("authorization") for call in model.calls}
    expect("the provider gets the real key", received, {f"Bearer {model.key}"})
    tell(f"  it holds only a placeholder: {findings.variables[0]}")
    tell(f"  the gateway put the real key on all {len(model.calls)} calls to the provider")


def _evolve(server: IsolatedServer, tell: Tell) -> None:
    tell("Ask the server to evolve: commit a change to its own code and restart on it")
    old_head, sha, cycles = server.head(), server.current_sha(), absorbed_cycles_done(server.data_root)
    request = {"objective": script(write("VERSION", "1.1.0\n"), commit("Evolve")), "requires_plan_review": False}
    server.handle.data.write(REQUEST, json.dumps(request).encode())
    outcome = server.wait_for_absorb(sha, cycles, timeout=PATIENCE, idle_grace=10, idle_polls=1)
    expect("the cycle is absorbed", outcome["reason"], "absorbed")
    version = server.request("GET", "/api/health").json().get("runtime_version")
    expect("the server reports the evolved version", version, "1.1.0")
    tell(f"  cycle absorbed: commit {old_head[:8]} became {outcome['new_sha']}, version {version}")
