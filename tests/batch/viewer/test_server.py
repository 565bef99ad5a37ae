import http.client
import json
from urllib.parse import urlencode

import pytest
from click.testing import CliRunner

from orchestrator.batch.records import Evidence, read_attempts
from orchestrator.batch.viewer import search
from orchestrator.cli.main import main
from tests.support.files import contents, evidence_path


def get(viewer, path, headers=None, method="GET"):
    """A path that does not begin with a slash is under the token."""
    connection = http.client.HTTPConnection(*viewer.server_address)
    connection.request(method, path if path.startswith("/") else f"/{viewer.token}/{path}", headers=headers or {})
    with connection.getresponse() as reply:
        return reply.status, reply.read().decode(), reply.headers


def attempts_of(folder):
    return {each.id: each for each in read_attempts(folder)}


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("", {}, 200),
        ("", {"Host": "localhost:8000"}, 200),
        ("", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
        ("/", {}, 403),
        ("/%C3%A9/version", {}, 403),
        ("", {"Host": "rebound.test"}, 403),
        ("", {"Host": "127.0.0.1.rebound.test"}, 403),
        ("version", {"Origin": "http://127.0.0.1:1"}, 403),
        ("version", {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "script"}, 403),
        ("attempts/../manifest.json", {}, 404),
        ("search?text=a&start=x", {}, 404),
    ],
)
def test_who_gets_an_answer(viewer, path, headers, status):
    answer, body, sent = get(viewer, path, headers)
    assert (answer, viewer.token in body, viewer.server_address[0]) == (status, False, "127.0.0.1")
    assert (sent["X-Content-Type-Options"], sent["Content-Security-Policy"]) == ("nosniff", "frame-ancestors 'none'")


def test_files_come_whole_as_text_and_no_link_is_followed(viewer, folder, tmp_path):
    bad, before = attempts_of(folder)["bad"], contents(folder)
    _, body, headers = get(viewer, f"attempts/{bad.attempt}/server.log")
    assert body == evidence_path(folder, bad, Evidence.SERVER_LOG).read_text()
    assert headers["Content-Type"] == "text/plain; charset=utf-8"
    assert contents(folder) == before
    (tmp_path / "private").write_text("private")
    evidence_path(folder, bad, Evidence.ANSWER).symlink_to(tmp_path / "private")
    assert get(viewer, f"attempts/{bad.attempt}/answer.txt")[0] == 404


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ({"text": "MAKE all"}, {"old": ["main.4"], "again": ["main.4"]}),
        ({"text": 'onerror="document'}, {"bad": ["main.5", "main.6"]}),
        ({"text": "429: slow"}, {"bad": ["other-1.2"]}),
        ({"text": "secret rules"}, {}),
        ({"text": "secret rules", "system": "true"}, {"bad": ["main.1"]}),
        ({"text": ".*"}, {}),
    ],
)
def test_a_search_goes_through_all_attempts_in_steps(viewer, folder, monkeypatch, query, found):
    monkeypatch.setattr(search, "_SECONDS_A_STEP", 0)
    steps = [json.loads(get(viewer, "search?" + urlencode(query | {"start": start}))[1]) for start in range(4)]
    assert [(step["next"], step["total"]) for step in steps] == [(1, 4), (2, 4), (3, 4), (4, 4)]
    ids = {each.attempt: each.id for each in read_attempts(folder)}
    assert {ids[a["attempt"]]: [hit["turn"] for hit in a["turns"]] for step in steps for a in step["found"]} == found


def test_a_damaged_ledger_is_named_and_the_viewer_goes_on(viewer, folder):
    good = (folder / "results.jsonl").read_bytes()
    (folder / "results.jsonl").write_bytes(good + b"{\n")
    status, body, _ = get(viewer, "")
    assert (status, "line 5, is damaged" in body) == (500, True)
    (folder / "results.jsonl").write_bytes(good)
    assert get(viewer, "")[0] == 200


def invoke(*line, status=0):
    result = CliRunner().invoke(main, list(map(str, line)))
    assert result.exit_code == status, result.output
    return result.output


def test_show_prints_the_cause_and_nothing_that_a_terminal_acts_on(folder):
    printed = invoke("show", folder, "bad")
    for part in "Reward 0.25", "run (failed)\n  > cmd: make\n  < ERROR: no rule", "other-1: 429: slow down", r"\x1b[2J":
        assert part in printed
    assert printed.endswith("Check output\n  1 test failed\n\nfailed: the check exited 1\n")
    assert "\x1b" not in printed
    assert "line 150" not in printed
    full = invoke("show", folder, attempts_of(folder)["bad"].attempt[:8], "--full")
    assert all(part in full for part in ("line 150", "Proposed tool call: cat", "first words"))
    assert "Build log\n  no such package" in invoke("show", folder, "unbuilt")


def test_show_names_the_check_and_what_was_rescored_and_fits_a_screen(revised):
    printed = invoke("show", revised, "a")
    assert printed.startswith("a: failed, rescored (")
    assert "Check\n  =1+1 </script>" in printed and "\x1b" not in printed
    assert "(error, retried), " in printed and printed.endswith("(failed, replaced)\n")
    assert "  < 3999\n" in printed and printed.count("\n") < 100
    assert "=1+1" not in invoke("show", revised, list(read_attempts(revised))[1].attempt)


def test_show_prints_the_task_and_notices_whole_and_one_line_for_context(run_with_notices):
    output = invoke("show", run_with_notices, "a")
    assert "main.3 · user · at 0.0s\n  │ Count the files\nmain.4 · context: [CONTEXT_FACTS]" in output
    assert "\nmain.5 · clock: [Time: " in output
    assert "main.6 · notice · at 0.0s\n  │ Time is up.\n  │ Answer now.\n" in output


def test_a_trajectory_is_made_from_the_calls_if_it_is_missing_or_damaged(folder):
    assert json.loads(invoke("show", folder, "old", "--json"))["steps"][-1]["message"] == "done"
    for name in "old", "bad":
        evidence_path(folder, attempts_of(folder)[name], Evidence.TRAJECTORY).write_text("[" * 5000)
    assert "cmd: make all" in invoke("show", folder, "old")
    assert "trajectory.json is damaged" in invoke("show", folder, "bad")
    assert "no trajectory that can be read" in invoke("show", folder, "bad", "--json", status=2)


def test_bad_input_is_named(folder, viewer):
    assert "nope is neither a task nor an attempt" in invoke("show", folder, "nope", status=2)
    assert "is not a run folder" in invoke("view", folder / "attempts", status=2)
    assert f"has runs in it\n  try: one such as {folder}" in invoke("view", folder.parent, status=2)
    assert "cannot listen on port" in invoke("view", folder, "--port", viewer.server_address[1], status=2)
