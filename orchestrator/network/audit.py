"""The calls that left a sandbox or were refused, read from the gateway's standard output. Pure."""

import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from orchestrator.text import one_line

Row = dict[str, Any]
# How each line from the egress proxy starts.
EGRESS = "egress"
_MOST_HOSTS = 50


def audit_row(seconds: float, method: str, host: str, target: str, status: int, size: int, *, refused: bool) -> Row:
    if not target.startswith("/"):
        # A proxy is sent a whole URL, or for a tunnel just the host.
        authority, slash, path = target.split("://", 1)[-1].partition("/")
        host, target = host or authority.rpartition("@")[2], slash + path
    return {
        "time": datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds"),
        "method": one_line(method, 20),
        "host": one_line(host.lower().removesuffix(":443").removesuffix(":80"), 260),
        "path": one_line(target.partition("?")[0], 500),
        "status": status,
        "bytes": size,
        "refused": refused,
    }


def _parse(line: str) -> Row:
    if line.startswith(EGRESS):
        _, seconds, result, status, size, method, url = line.split(" ")
        return audit_row(float(seconds), method, "", url, int(status), int(size), refused="DENIED" in result)
    *fields, refused = json.loads(line)
    return audit_row(*fields, refused=refused)


def read_audit(log: bytes) -> list[Row]:
    rows = []
    for line in log.decode(errors="replace").split("\n"):
        # A rotated log starts in mid-line.
        with suppress(ValueError, LookupError, TypeError):
            rows.append(_parse(line))
    return rows


def refused_hosts(rows: Sequence[Row], since: float = 0) -> list[str]:
    """The first hosts that were refused, from a Unix time on. A provider that was refused only a path is none."""
    reached = {"", *(row["host"] for row in rows if not row["refused"])}
    refused = (row for row in rows if row["refused"] and datetime.fromisoformat(row["time"]).timestamp() >= since)
    return list(dict.fromkeys(row["host"] for row in refused if row["host"] not in reached))[:_MOST_HOSTS]
