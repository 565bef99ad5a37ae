"""What 0.1.0 left on users' disks opens and continues. make_0_1_0.py shows how each thing was made.

These tests use only the documented API and commands, so that a change inside the package cannot make them pass.
"""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator import IsolatedServer, Snapshot
from orchestrator.demo import echo, script, shell

ARCHIVE = Path(__file__).with_name("0.1.0.tar.gz")
ORCHESTRATOR = Path(sys.executable).with_name("orchestrator")
REPORTS = "report.html", "junit.xml", "results.csv", "summary.md"


@pytest.fixture
def old(tmp_path, model, monkeypatch):
    """The archive's content, as the current folder, with the reference server of 0.1.0 in `clone`. Gives its facts."""
    (top := tmp_path / "old").mkdir()
    monkeypatch.chdir(top)
    subprocess.run(["tar", "-xzpf", ARCHIVE, "--no-same-owner"], check=True)
    subprocess.run(["git", "clone", "-q", "clone.bundle", "clone"], check=True)
    facts = read_json("facts.json")
    for settings in Path("settings.json"), Path("evolve-settings.json"):
        text = settings.read_text().replace(f":{facts['model']['port']}", f":{model.port}")
        settings.write_text(text.replace(facts["model"]["key"], model.key))
    return facts


def read_json(path):
    return json.loads(Path(path).read_text())


def cli(*arguments, status=0):
    done = subprocess.run([ORCHESTRATOR, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def files(*folders):
    return {path: path.read_bytes() for folder in folders for path in Path(folder).rglob("*") if path.is_file()}


def ledger(out):
    return [json.loads(line) for line in Path(out, "results.jsonl").read_text().splitlines()]


def answer(out, row):
    return Path(out, "attempts", row["attempt"], "answer.txt").read_text()


def reported(folder):
    """The ids and outcomes in a folder's reports, all of which must be there."""
    assert all(Path(folder, name).stat().st_size for name in REPORTS)
    with Path(folder, "results.csv").open(encoding="utf-8-sig", newline="") as table:
        return sorted((row["id"], row["outcome"]) for row in csv.DictReader(table))


def outcomes(rows):
    return sorted((row["id"], row["outcome"]) for row in rows)


def go_on(out, *arguments, status):
    """Continue a run, and see that nothing it had is lost or done again. Returns the old and the new attempts."""
    results, manifest = Path(out, "results.jsonl"), read_json(f"{out}/manifest.json")
    lines, before = results.read_bytes(), ledger(out)
    kept = files(f"{out}/attempts", *Path(out).glob("lineages/*/generations/*/data"))
    for name in REPORTS:
        Path(out, name).unlink()

    cli("run", *arguments, "--lanes", 1, "--out", out, status=status)

    after, now = ledger(out), read_json(f"{out}/manifest.json")
    assert results.read_bytes().startswith(lines)
    assert {path: path.read_bytes() for path in kept} == kept
    assert [name for name in ("created_at", "commit", "tree", "settings") if now[name] != manifest[name]] == []
    assert reported(out) == outcomes(after)
    cli("run", *arguments, "--lanes", 1, "--out", out, status=status)
    assert ledger(out) == after
    return before, after[len(before) :]


def fresh(old):
    return "fresh.jsonl", "--repo", "clone", "--settings", "settings.json", "--forward-port", old["forward_port"]


@pytest.mark.parametrize("name", ["fresh", "evolve", "from-snapshot"])
def test_a_run_is_reported_as_it_was(name, old):
    cli("report", f"runs/{name}", "--out", "again")
    assert reported("again") == reported(f"runs/{name}") == outcomes(ledger(f"runs/{name}"))


@pytest.mark.quick
def test_a_fresh_run_continues(old, options):
    before, added = go_on("runs/fresh", *fresh(old), status=1)
    assert outcomes(before) == [("007", "passed"), ("right", "passed"), ("wrong", "failed")]
    assert outcomes(added) == [("later", "passed"), ("later-wrong", "failed")]


@pytest.mark.parametrize(
    "change", ["chmod -x project/bin/add", "ln -sf bin/add project/seed", "echo 1 >hidden/answers/right"]
)
def test_the_old_digests_still_tell_that_a_task_has_changed(change, old, options):
    before = ledger("runs/fresh")
    subprocess.run(["sh", "-c", change], check=True)
    refusal = cli("run", *fresh(old), "--out", "runs/fresh", status=2).stderr
    assert "task right: its workspace or check files" in refusal
    assert ledger("runs/fresh") == before


def test_a_lineage_goes_on_from_its_generation(old, options):
    out, generations = "runs/evolve", "runs/evolve/lineages/0/generations"
    heads = [each.head for each in Snapshot.all(options, folder=generations)]
    arguments = "evolve.jsonl", "--repo", "clone", "--settings", "evolve-settings.json", "--mode", "evolve"

    before, added = go_on(out, *arguments, "--held-out", "held-out.jsonl", status=1)

    def scores(rows):
        return [(row["id"], row["generation"], row["outcome"]) for row in rows]

    exams = [(name, number, "passed" if number else "failed") for number in range(3) for name in "xy"]
    assert scores(before) == [("a", 0, "completed"), ("b", 1, "completed"), *exams]
    assert scores(added) == [("c", 2, "completed"), ("x", 3, "passed"), ("y", 3, "passed")]
    assert "a b c." in answer(out, added[0]) and "a b c y." in answer(out, added[2])
    *same, newest = [each.head for each in Snapshot.all(options, folder=generations)]
    assert same == heads and [row["commit"] for row in added] == [heads[2], newest, newest]
    subprocess.run(["git", "-C", "clone", "fetch", "-q", f"../{out}/lineages/0/evolved.bundle", "HEAD"], check=True)
    history = subprocess.check_output(["git", "-C", "clone", "rev-list", "--reverse", "FETCH_HEAD"], text=True)
    assert history.split() == [*heads, newest]


@pytest.mark.parametrize("snapshot", ["snapshots/saved", "saved.tar.gz"])
def test_a_run_from_a_snapshot_continues(snapshot, old, options):
    out = "runs/from-snapshot"
    recorded = read_json(f"{out}/manifest.json")["snapshot"]

    before, added = go_on(out, "from-snapshot.jsonl", "--snapshot", snapshot, "--settings", "settings.json", status=0)

    assert (outcomes(before), outcomes(added)) == ([("first", "passed")], [("second", "passed")])
    assert added[0]["commit"] == old["snapshot"]["head"]
    assert read_json(f"{out}/manifest.json")["snapshot"]["sha256"] == recorded["sha256"]


def assert_whole_and_working(server, facts):
    assert server.head() == facts["head"]
    found = server.exec("cat evolved.txt draft.txt /data/memo; git status --short; git fsck --no-dangling 2>&1")
    assert found.stdout == "kept\nedited\ndraft\nremembered\n M evolved.txt\n?? draft.txt\n"
    finished = server.wait_task(facts["task"], 30)
    assert (finished["status"], finished["result"]) == ("completed", "an old answer")
    assert "remembered" in server.wait_task(server.submit(script(shell("cat /data/memo"), echo())), 120)["result"]


@pytest.mark.parametrize("form", ["folder", "file"])
def test_a_snapshot_starts_with_its_commit_edits_and_data(form, old, options):
    if form == "folder":
        snapshot = Snapshot.open("snapshots/saved", options)
    else:
        snapshot = Snapshot.import_file("saved.tar.gz", options=options)
    assert (snapshot.name, snapshot.id, snapshot.head) == ("saved", old["snapshot"]["id"], old["snapshot"]["head"])
    assert "+kept" in snapshot.export_patch("evolved.patch").read_text()
    with IsolatedServer(snapshot, None, "settings.json", options=options) as server:
        assert server.attestation["snapshot"]["id"] == snapshot.id
        assert_whole_and_working(server, old["snapshot"])


def test_a_data_root_continues(old, options):
    with IsolatedServer("clone", "data-root", "settings.json", options=options) as server:
        assert_whole_and_working(server, old["data_root"])
        assert server.exec("git add -A && git commit -qm Later").exit_code == 0
        later = server.head()
    with IsolatedServer("clone", "data-root", "settings.json", options=options) as server:
        assert server.exec("git rev-parse HEAD HEAD^").stdout.split() == [later, old["data_root"]["head"]]
