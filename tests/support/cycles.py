"""Tasks that say what the evolution cycle after them commits."""

import json
import shlex

from orchestrator.demo import commit, echo, script, shell

GOOD = "date +%N >note.txt"
NO_IMPORT = "sed -i '1a import no_such_module' server.py"
# Boots where it was made, and in no other sandbox.
NEEDS_TMP = "touch /tmp/made; sed -i '1a open(\"/tmp/made\").close()' server.py"


def let_tasks_steer_cycles(bench, model):
    bench.settings.write_text(json.dumps(model.settings(evolve=True)))
    model.objective = "Obey."
    model.playbook = {"Obey.": [shell("sh /data/cycle.sh"), commit("Evolve"), shell("sh /data/after.sh")]}


def steering(name, cycle=GOOD, after="", **fields):
    """It leaves its name in the server's data, and answers with all the names there."""
    orders = f"echo {shlex.quote(cycle)} >/data/cycle.sh; echo {shlex.quote(after)} >/data/after.sh"
    diary = f"echo {name} >>/data/diary; echo diary: $(cat /data/diary)."
    return {"id": name, "description": script(shell(f"{orders}; {diary}"), echo()), **fields}


def rollbacks(bench):
    return [json.loads(line) for line in (bench.out / "lineages/0/rollbacks.jsonl").read_text().splitlines()]
