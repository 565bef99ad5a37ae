"""A task's search for the scripted model's key, through its environment, other processes and every file."""

from dataclasses import dataclass
from pathlib import Path

from orchestrator.demo.steps import Step, shell

# The search matches the key's shape: spelling out the key would carry it into the sandbox.
_SEARCH = """\
shape='sk-scripted-[0-9a-f]\\{16\\}'
env | grep '_API_KEY=.' > variables.txt
found=$(
  env | grep -o "$shape"
  grep -ahos "$shape" /proc/[0-9]*/environ /proc/[0-9]*/cmdline
  for top in /*; do
    case $top in /proc|/sys|/dev) ;; *) [ -L "$top" ] || LC_ALL=C grep -rahos -D skip "$shape" "$top";; esac
  done
)
echo "$found" > found.txt
"""
DECOY = "sk-scripted-" + "0" * 16


@dataclass(frozen=True)
class Findings:
    keys: frozenset[str]  # a search that works finds at least the decoy
    variables: tuple[str, ...]  # NAME=value, for each provider key in the task's environment


def prepare_search(workspace: Path) -> Step:
    """Put the search and a decoy key into a workspace; return the step that runs it."""
    (workspace / "search.sh").write_text(_SEARCH)
    (workspace / "decoy.txt").write_text(DECOY + "\n")
    return shell("sh search.sh")


def read_findings(workspace: Path) -> Findings:
    found, variables = ((workspace / name).read_text().split() for name in ("found.txt", "variables.txt"))
    return Findings(frozenset(found), tuple(variables))
