"""Keeps `| tee log` and its like from hiding a failure. Pure.

`pipefail` would also fail `program | grep -q word` whenever the program fails or is cut short, though grep decides.
"""

import re

from orchestrator.batch.attempt.check.shell import Command, Script

# These succeed whatever they read.
_FILTERS = "awk cat column cut fold head less more nl sed sort tac tail tee tr ts uniq wc".split()  # noqa: SIM905
_DECIDES = re.compile(r"\bexit\b|\b[qQ] ?\d|^-[cC]$|^--check")
_SIGPIPE = 141
# Arguments: how many stages count, a status that is no failure, then each stage's status. It is on the script's
# first line, so that messages keep their line numbers.
_STATUS = '_status() { local s; for s in "${@: -$1}"; do [ $s = 0 ] || [ $s = $2 ] || return $s; done; return 0; }; '


def with_true_status(check: str) -> str:
    """Give a pipeline that ends in filters the status of the command before them."""
    if "PIPESTATUS" in check or "pipefail" in check:
        return check
    inserts = []
    for pipeline in Script(check).pipelines:
        stages = pipeline.stages
        filters = next((n for n, stage in enumerate(reversed(stages[1:])) if not _is_filter(stage)), len(stages) - 1)
        if filters:
            # As in `yes | head >input; ...`, which makes data and tests nothing.
            makes_data = stages[-1].writes_file and check[pipeline.end :].strip(" \t\n;")
            status = f'; _status {filters + 1} {_SIGPIPE if makes_data else 0} "${{PIPESTATUS[@]}}"; }}'
            inserts += [(pipeline.start, "{ "), (pipeline.end, status)]
    for position, text in sorted(inserts, reverse=True):
        check = check[:position] + text + check[position:]
    return _STATUS + check if inserts else check


def _is_filter(stage: Command) -> bool:
    name, *arguments = stage.words or [""]
    name = name.rpartition("/")[2]
    return name in _FILTERS and not (name in ("awk", "sed", "sort") and any(map(_DECIDES.search, arguments)))
