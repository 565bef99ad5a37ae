"""Makes 0.1.0.tar.gz with the code of that release. It needs root, for a host name of its own.

    python tests/formats/make_0_1_0.py CHECKOUT

CHECKOUT is at 0.1.0, and has the `.venv` that its `scripts/demo` or `scripts/test` makes. The archive stands for what
users have on their disks: when a test of it fails, mend the code, and do not make the archive again.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

ARCHIVE = Path(__file__).resolve().with_name("0.1.0.tar.gz")
HOST = "made-by-0-1-0"
FORWARDED = 48123
EVOLVE = "echo kept >evolved.txt && git add evolved.txt && git commit -qm Evolve && echo remembered >/data/memo"
EDIT = "echo draft >draft.txt && echo edited >>evolved.txt"


def put(name, text, mode=0o644):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    Path(name).chmod(mode)


def put_tasks(name, *tasks):
    put(name, "".join(json.dumps(task) + "\n" for task in tasks))


def run(status, *arguments):
    done = subprocess.run([Path(sys.executable).with_name("orchestrator"), "run", "--lanes", "1", *arguments])
    assert done.returncode == status, arguments


def make_inputs(model):
    from orchestrator.demo import echo, reference_clone, script, shell

    clone = reference_clone(Path("../clone").resolve())
    subprocess.run(["git", "-C", clone, "bundle", "create", "-q", Path.cwd() / "clone.bundle", "--all"], check=True)
    put("settings.json", json.dumps(model.settings()))
    put("evolve-settings.json", json.dumps(model.settings(evolve=True)))

    put("project/src/deep/seed.txt", "40\n")
    put("project/bin/add", "#!/bin/sh\necho $(($(cat seed) + $1)) >sum\n", 0o755)
    Path("project/seed").symlink_to("src/deep/seed.txt")
    Path("project/empty").mkdir()
    put("project/inside.sh", "test -s sum\n")
    put("hidden/expect.sh", 'sh inside.sh && test "$(cat sum)" = "$(cat answers/$1)"\n')
    sums = {"right": 1, "007": 2, "wrong": 3, "later": 4, "later-wrong": 5}
    for name, number in sums.items():
        put(f"hidden/answers/{name}", "0" if "wrong" in name else str(40 + number))
    shared = {"workspace": "project", "check_files": ["hidden/expect.sh", "hidden/answers", "project/inside.sh"]}
    extras = {"007": {"setup": "touch prepared", "timeout": "10m", "tags": ["naïve"]}}
    put_tasks(
        "fresh.jsonl",
        *(
            {"id": name, "description": script(shell(f"bin/add {number}")), "check": f"sh expect.sh {name}"}
            | shared
            | extras.get(name, {})
            for name, number in sums.items()
        ),
    )

    def diarist(name):
        return {
            "id": name,
            "description": script(shell(f"echo {name} >>/data/diary; echo $(cat /data/diary)."), echo()),
        }

    put_tasks("evolve.jsonl", *map(diarist, "abc"))
    evolved = {"setup": "git -C /repo rev-list --count HEAD >commits", "check": "test $(cat commits) -gt 1"}
    put_tasks("held-out.jsonl", *(diarist(name) | evolved for name in "xy"))
    sees = {"setup": "cat /repo/evolved.txt /repo/draft.txt /data/memo >seen"}
    sees["check"] = 'test "$(echo $(cat seen))" = "kept edited draft remembered"'
    put_tasks("from-snapshot.jsonl", *(diarist(name) | sees for name in ("first", "second")))
    return clone


def make_server_state(clone, data_root, commands, snapshot=None):
    """Returns what a test should find again."""
    from orchestrator import IsolatedServer
    from orchestrator.demo import say, script

    with IsolatedServer(clone, data_root, "settings.json") as server:
        task = server.submit(script(say("an old answer")))
        assert server.wait_task(task, 120)["status"] == "completed"
        assert server.exec(commands).exit_code == 0
        facts = {"task": task, "head": server.head()}
        if snapshot:
            saved = server.snapshot(snapshot, folder="snapshots")
            saved.export(f"{snapshot}.tar.gz")
            facts["id"] = saved.id
    return facts


def make():
    from orchestrator.demo import ScriptedModel

    with ScriptedModel() as model:
        clone = make_inputs(model)
        facts = {
            "model": {"port": model.port, "key": model.key},
            "forward_port": FORWARDED,
            "snapshot": make_server_state(clone, None, f"{EVOLVE} && {EDIT}", "saved"),
            "data_root": make_server_state(clone, "data-root", f"{EVOLVE} && {EDIT}"),
        }
        put("facts.json", json.dumps(facts, indent=2))
        plain, evolving = ["--settings", "settings.json"], ["--settings", "evolve-settings.json", "--mode", "evolve"]
        forward, held_out = ["--forward-port", str(FORWARDED)], ["--held-out", "held-out.jsonl"]
        run(1, "fresh.jsonl", "--repo", clone, *plain, *forward, "--limit", "3", "--out", "runs/fresh")
        run(1, "evolve.jsonl", "--repo", clone, *evolving, *held_out, "--limit", "2", "--out", "runs/evolve")
        saved = ["--snapshot", "snapshots/saved"]
        run(0, "from-snapshot.jsonl", *saved, *plain, "--limit", "1", "--out", "runs/from-snapshot")


def main(checkout):
    venv = Path(checkout).resolve() / ".venv"
    if socket.gethostname() != HOST:
        # A run records its host's name, and the variables that it passes on.
        env = {name: value for name, value in os.environ.items() if name == "PATH" or name.startswith("DOCKER_")}
        named = ["unshare", "--uts", "sh", "-c", f'hostname {HOST} && exec "$@"', "sh"]
        os.execvpe("unshare", [*named, venv / "bin/python", "-B", __file__, checkout], env)
    assert (Path(sys.prefix), version("orchestrator")) == (venv, "0.1.0"), "this is not a checkout of 0.1.0"
    os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix="fixture-") as scratch:
        os.environ.update(ORCHESTRATOR_HOME=f"{scratch}/home", ORCHESTRATOR_CONFIG=os.devnull)
        os.mkdir(top := f"{scratch}/top")
        os.chdir(top)
        make()
        anonymous = ["--owner=0", "--group=0", "--numeric-owner", "--sort=name"]
        subprocess.run(["tar", *anonymous, "-I", "gzip -9n", "-cf", "../archive", "."], check=True)
        shutil.copyfile("../archive", ARCHIVE)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 2 else sys.exit(__doc__)
