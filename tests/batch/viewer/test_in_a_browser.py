import json

import pytest

from orchestrator.batch.records import Evidence
from orchestrator.batch.report import page, write_reports
from orchestrator.network.calls import CallRecord, make_record_folder
from orchestrator.network.gateway.record.recorder import Recorder
from orchestrator.text import printable
from tests.batch.report.runs import HOSTILE, attempt, write_run
from tests.support.browser import chromium
from tests.support.calls import TOOLS, Calls, chat, runs, said
from tests.support.files import evidence_path

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared_browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def browser(shared_browser):
    yield shared_browser
    # Other tests' containers change the machine's network, and the page then asks again.
    assert [each for each in shared_browser.problems() if "ERR_NETWORK_CHANGED" not in each.get("text", "")] == []
    shared_browser.open("about:blank")


@pytest.fixture(params=["file", "served"])
def address(request, folder):
    return write_reports(folder).page.as_uri() if request.param == "file" else request.getfixturevalue("viewer").url


def until(browser, selector, text):
    browser.wait(f"document.querySelector({json.dumps(selector)})?.textContent.includes({json.dumps(text)})")


def open_row(browser, number, title):
    browser.click(f"#table tbody tr:nth-child({number}) button")
    until(browser, "dialog[open] #attempt-title", title)


def current_turns(browser):
    return browser.js("[...document.querySelectorAll('.current')].map(node => node.closest('.turn').dataset.turn)")


def test_an_attempt_shows_its_causes_beside_its_conversation(browser, address):
    browser.open(address)
    open_row(browser, 1, "reward 0.25")
    assert browser.texts("#reason") == ["the check exited 1"]
    assert browser.texts("#file pre") == ["m: 429: slow down", "1 test failed", "run cmd: make\nERROR: no rule"]
    assert browser.texts(".thread > summary b") == ["safety-1", "other-1"]
    assert browser.texts("[data-turn='main.5'] .output, [data-turn='main.6'] > .said") == [printable(HOSTILE)] * 2
    assert browser.texts("img") == []

    assert "line 150" not in browser.texts("[data-turn='main.3']")[0]
    browser.click("[data-turn='main.3'] .fold")
    assert "line 150" in browser.texts("[data-turn='main.3']")[0]
    for expected in "main.4", "other-1.2":
        browser.press("e")
        assert current_turns(browser) == [expected]
    browser.click(".lane.tools .wrong")
    assert current_turns(browser) == ["main.4"]
    browser.press("/", *"CAT", "Enter")
    assert (browser.texts("#hits"), current_turns(browser)) == (["2 of 2"], ["safety-1.2"])

    for title in "old", "again", "unbuilt":
        browser.click("#forward")
        until(browser, "#attempt-title", title)
        assert ("cmd: make all" in browser.texts("#turns .code")) == (title != "unbuilt")
    assert browser.texts("#file pre") == ["no such package"]


def test_report_shows_the_task_apart_from_notices(browser, run_with_notices):
    browser.open(write_reports(run_with_notices).page.as_uri())
    open_row(browser, 1, "a")
    until(browser, ".turn.user > .said", "Count the files")
    assert browser.texts(".turn.user > .said, .turn.notice > .said") == ["Count the files", "Time is up.\nAnswer now."]
    labels = [header.rpartition(" · ")[2] for header in browser.texts(".turn.system > header")[1:]]
    assert labels == ["context", "context", "clock"]


def test_a_link_leads_to_a_turn_of_two_attempts_side_by_side(browser, address):
    browser.open(address)
    open_row(browser, 1, "bad")
    browser.js("document.getElementById('beside').focus()")
    browser.press("ArrowDown")
    until(browser, ".pane + .pane h2", "old")
    browser.click("#difference")
    assert current_turns(browser) == ["main.4", "main.4"]
    link = browser.js("document.querySelector(`[data-turn='safety-1.3'] a`).href")
    browser.open("about:blank")
    browser.open(link, width=375)
    until(browser, ".current", "SAFE")
    assert browser.js("document.querySelector('.current').checkVisibility()")
    assert browser.js("document.querySelector('dialog').scrollWidth") <= 375
    assert len(browser.texts(".pane")) == 2


def test_a_rescored_attempt_shows_its_check_and_the_old_one_is_not_called_retried(browser, revised):
    browser.open(write_reports(revised).page)
    assert browser.texts("#views button")[-3:] == ["rescored1", "replaced1", "retried1"]
    open_row(browser, 1, "rescored")
    assert browser.texts("#file pre") == [printable(HOSTILE)]
    assert browser.texts("#siblings button") == ["failed", "retried · error", "replaced · failed"]


def test_the_file_stays_small_and_says_what_it_lacks(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "EVIDENCE_BYTES", 4000)
    calls = Calls().work("Task", [(f"step {number}", "x" * 9000) for number in range(100)], "The end.")
    browser.open(write_reports(write_run(tmp_path / "run", [attempt("a", files={Evidence.CALLS: bytes(calls)})])).page)
    open_row(browser, 1, "a")
    assert "Task" in browser.texts("#turns .said")
    assert "of 103 turns are left out. `orchestrator view` shows all" in browser.texts("#turns .gap")[0]
    assert browser.texts("#turns .said")[-1] == "The end."


def test_the_viewer_searches_everything_and_cuts_nothing(browser, viewer):
    browser.open(viewer.url)
    browser.click("#query")
    browser.press(*"line 150", "Enter")
    until(browser, "#searched", "Found in 3 of 4 attempts")
    browser.click("#found a")
    until(browser, "dialog[open] mark.current", "line 150")
    browser.click("[data-file='server.log']")
    assert not browser.texts("#file")[0].startswith("first words")
    browser.click("#source button")
    until(browser, "#file", "first words")


def test_the_viewer_follows_an_attempt_from_its_first_call_to_its_score(browser, viewer, folder, tmp_path):
    record, _ = attempt("new", "failed", reason="wrong")
    (calls := tmp_path / "home/sandboxes/engine/calm-otter/calls").parent.mkdir(parents=True)
    make_record_folder(calls)
    CallRecord(calls).begin(None, {}, record.attempt)
    (task := evidence_path(folder, record, Evidence.TASK)).parent.mkdir()
    task.write_text("Make something")
    browser.open(viewer.url)
    open_row(browser, 1, "unfinished")

    request = json.dumps({"model": "m", "messages": [said("user", "Make something")], "tools": TOOLS}).encode()
    call, _ = Recorder(calls).begin({"provider": "p"}, "/chat/completions", request, web_search=False)
    until(browser, "#turns", "waiting")
    assert browser.texts(".wrong") == []
    call.hear(json.dumps(chat(runs("c1", "make"))).encode())
    call.end(200)
    until(browser, "#file", "Running now")
    assert browser.texts("#turns .code") == ["cmd: make"]

    with (folder / "results.jsonl").open("a") as ledger:
        ledger.write(record.model_dump_json() + "\n")
    until(browser, "#reason", "wrong")
    assert browser.texts("#table tbody button")[-1] == "new"
    assert "2 failed" in browser.texts("#outcomes .legend span")
