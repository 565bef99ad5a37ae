import json
import threading

import pytest

from orchestrator.batch.records import Evidence
from orchestrator.batch.tasks.definitions import DEFINITIONS
from orchestrator.batch.viewer.live import LiveRun
from orchestrator.batch.viewer.server import FIRST_BYTES, ViewServer
from orchestrator.ouroboros.prompts import OUROBOROS
from orchestrator.trajectory.atif import encode, trajectory_of
from tests.batch.report.runs import HOSTILE, attempt, write_run
from tests.support.calls import Calls, chat, said
from tests.support.layouts import build_request

LONG = "".join(f"line {number}\n" for number in range(300))


@pytest.fixture
def folder(tmp_path):
    """`old` has calls and no trajectory, and `again` was only checked again."""
    bad = Calls().work("Fix it", [("ls", LONG), ("make", "ERROR: no rule"), ("cat", HOSTILE)], HOSTILE, "Secret rules")
    bad.ask("You are a security supervisor.", "Proposed tool call: cat", "SAFE")
    bad.add({"messages": [said("user", "Sum up")]}, {}, status=429, error="slow down")
    files = {Evidence.TRAJECTORY: encode(trajectory_of(bad.lines, OUROBOROS)), Evidence.CHECK_LOG: "1 test failed"}
    files |= {Evidence.SERVER_LOG: "first words\n" + f"{'é' * 64}\n" * (FIRST_BYTES // 128)}
    old = attempt("old", files={Evidence.CALLS: bytes(Calls().work("Fix it", [("ls", LONG), ("make all", "ok")]))})
    attempts = [
        attempt("bad", "failed", files, reason="the check exited 1", reward=0.25),
        old,
        attempt("again", work_of=old[0].attempt),
        attempt("unbuilt", "error", {Evidence.BUILD_LOG: "no such package"}, reason="the image did not build"),
    ]
    return write_run(tmp_path / "run", attempts)


@pytest.fixture
def revised(tmp_path):
    """Its task erred, failed, and was then rescored."""
    lines = "".join(f"{number}\n" for number in range(4000))
    first = attempt("a", "failed", {Evidence.CALLS: bytes(Calls().work("Count", [("seq", lines)]))})
    id = first[0].attempt
    attempts = [attempt("a", "error"), first, attempt("a", "failed", revision="rescored", replaces=id, work_of=id)]
    folder = write_run(tmp_path / "revised", attempts, withdrawn={id: "rescored"})
    (folder / DEFINITIONS).write_text("\n".join(json.dumps({"id": "a", "check": each}) for each in ("old", HOSTILE)))
    return folder


@pytest.fixture
def run_with_notices(tmp_path):
    """A run whose only task is surrounded by the server's context, clock and a reminder."""
    request = build_request("local-joined", "Count the files", 1, [said("user", "Time is up.\nAnswer now.")])
    calls = Calls().add(request, chat(said("assistant", "Two.")))
    return write_run(tmp_path / "notices", [attempt("a", files={Evidence.CALLS: bytes(calls)})])


@pytest.fixture
def viewer(folder, tmp_path):
    with ViewServer(LiveRun(folder, tmp_path / "home")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
