"""What the server changed between two of its commits, and why. Git runs in its sandbox, so all of it is untrusted."""

import re
from typing import Any

from orchestrator.ouroboros.evolution.campaign import CAMPAIGN, read_state, transactions
from orchestrator.sandbox.handle import Handle
from orchestrator.sandbox.spec import REPO

MAX_COMMITS = 100
MAX_DIFF = 1 << 20
MAX_OBJECTIVE = 8000
_MAX_SUBJECT = 300
_SECONDS = 60
# With no work tree and no index, no `.gitattributes` that the server has committed can hide a change.
_GIT = (
    f"LC_ALL=C GIT_INDEX_FILE=/no/index git --git-dir={REPO}/.git --bare --no-replace-objects -c core.quotePath=false"
)
_DIFF = "diff-tree -r -M --no-ext-diff --no-textconv --no-color"


def changes_between(environment: Handle, parent: str, commit: str) -> tuple[dict[str, Any], bytes]:
    """Fields of a generation's record, and the start of its diff. What git cannot tell is left out."""

    def git(arguments: str) -> str | None:
        done = environment.exec(f"{_GIT} {arguments}", cwd="/", timeout=_SECONDS)
        return None if done.exit_code else done.stdout

    if not all(re.fullmatch("[0-9a-f]{40}", each) for each in (parent, commit)):
        return {}, b""
    span = f"{parent}..{commit}"
    log = git(f"log -z -n {MAX_COMMITS} --no-show-signature --format='%H %s' {span}") or ""
    lines = [line for line in log.split("\0", MAX_COMMITS)[:MAX_COMMITS] if line]
    commits = [{"commit": line[:40], "subject": line[41 : 41 + _MAX_SUBJECT]} for line in lines]
    fields: dict[str, Any] = {"commits": commits, "objective": _objective(environment, [line[:40] for line in lines])}
    if len(commits) == MAX_COMMITS:
        fields["commits_omitted"] = max(0, _number(git(f"rev-list --count {span}") or "", "") - MAX_COMMITS)
    if (totals := git(f"{_DIFF} --shortstat {parent} {commit}")) is not None:
        nouns = {"files_changed": " file", "insertions": " insertion", "deletions": " deletion"}
        fields |= {name: _number(totals, noun) for name, noun in nouns.items()}
    diff = (git(f"{_DIFF} -p {parent} {commit} | head -c {MAX_DIFF + 1}") or "").encode()
    return fields | {"diff_cut": len(diff) > MAX_DIFF}, diff[:MAX_DIFF]


def _number(text: str, noun: str) -> int:
    return int(found[1]) if (found := re.search(rf"(\d{{1,12}}){noun}", text[:200])) else 0


def _objective(environment: Handle, commits: list[str]) -> str:
    """The campaign has only its latest, which after a rollback is that of code that is gone."""
    campaign = read_state(environment.data.root, CAMPAIGN)
    absorbed = [each.get("commit_sha") for each in transactions(campaign) if each.get("cycle_outcome") == "absorbed"]
    objective = campaign.get("objective")
    if not (absorbed and absorbed[-1] in commits and isinstance(objective, str)):
        return ""
    return objective[:MAX_OBJECTIVE].encode(errors="replace").decode()
