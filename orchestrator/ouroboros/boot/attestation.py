"""The record of what is running, and the check that it is what was asked for."""

import os
import time
from collections.abc import Mapping
from typing import Any

from orchestrator.errors import RuntimeAttestationRefused, SandboxUnreachable
from orchestrator.ouroboros.api.client import Reachable
from orchestrator.sandbox.data_root import OURS
from orchestrator.sandbox.spec import REPO
from orchestrator.text import one_line

# The repo's VERSION file, copied here just before the server starts.
VERSION = f"{OURS}/version"
_OVERRIDE = "OBO_ALLOW_EVOLVED_VOLUME"


def attest(handle: Reachable, identity: Mapping[str, Any]) -> dict[str, Any]:
    """Upstream's record, about the sandbox's own repo, with `identity` added."""
    try:
        health = handle.request("GET", "/api/health", timeout=10)
        http_error = "" if health.status == 200 else f"status {health.status}"
        running = str(health.json().get("runtime_version") or "").strip()
    except SandboxUnreachable as error:
        http_error, running = error.cause, ""
    version = handle.data.text(VERSION)
    head = handle.head()
    faults = {
        "runtime_unreachable": http_error,
        "runtime_version_absent": not running,
        "commit_unavailable": not head,
        "runtime_skew": version and running != version,
    }
    reason = next((name for name, found in faults.items() if found), "")
    override = os.environ.get(_OVERRIDE, "").strip().lower() in ("1", "true", "yes")
    record = {
        "schema": "ouroboros.benchmark.runtime_attestation.v1",
        "checked_at_unix": time.time(),
        "base_url": f"http://{handle.address}",
        "runtime_version": running,
        "repo_dir": REPO,
        "repo_head": head,
        "repo_version": version,
        "expected_version": "",
        "http_error": http_error,
        "override_env": _OVERRIDE,
        "override_set": override,
        "override_waives": ["runtime_skew"],
        "overridden": override and reason == "runtime_skew",
        "reason": reason,
        "ok": not reason,
        **identity,
    }
    if reason and not record["overridden"]:
        refusal = RuntimeAttestationRefused(
            f"the server in sandbox {handle.name} is not provably the code of its repo ({reason})",
            details={"it reports": one_line(running or http_error), "its VERSION": one_line(version)},
        )
        refusal.attestation = record
        raise handle.explain(refusal)
    return record
