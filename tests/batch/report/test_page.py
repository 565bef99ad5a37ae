import random

import pytest

from orchestrator.batch.records import Evidence
from orchestrator.batch.report import page, write_reports
from orchestrator.text import printable
from tests.batch.report.runs import HOSTILE, attempt, write_run
from tests.support.browser import chromium

IDS = "#table tbody button"
DIFF = "diff --git a/f b/f\n--- a/f\n+++ b/f\n@@ -1 +1 @@\n-old\n+new\n"
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared_browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def browser(shared_browser):
    yield shared_browser
    assert shared_browser.problems() == []


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    files = {Evidence.PATCH: DIFF, Evidence.ANSWER: "héllo", Evidence.CHECK_LOG: "1 failed", Evidence.SERVER_LOG: "up"}
    attempts = [
        attempt("alpha", "error", reason="engine down", cost_usd=None),
        attempt("alpha", generation=0, cost_usd=2, tags=("Easy",)),
        attempt("beta", "failed", files, generation=1, cost_usd=None, reason="the check exited 1"),
        attempt("gamma", "completed", generation=1, cost_usd=1),
    ]
    folder = write_run(tmp_path_factory.mktemp("runs") / "run", attempts)
    return write_reports(folder, out=tmp_path_factory.mktemp("elsewhere")).page


def opened(browser):
    browser.wait("document.querySelector('dialog').open")


def test_the_page_shows_the_figures_and_loads_nothing_else(browser, report):
    browser.open(report)
    assert browser.texts(".figure") == ["50% 1 of 2", "10.0s", "at least $3.00"]
    assert browser.texts("#rate .dim") == ["95% interval 9.5% to 90.5%"]
    assert browser.texts("#errors td") == ["1", "engine down"]
    assert browser.texts(".plot .value") == ["100%", "0%"]
    assert [event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")] == [report.as_uri()]


def test_the_page_shows_the_range_the_models_the_rules_and_the_deadline(browser, tmp_path):
    use = {"calls": 3, "prompt_tokens": 1200, "completion_tokens": 40, "cost_usd": 0.5}
    late = attempt("a", rules=2, timed_out=True, models={"big": use})
    folder = write_run(tmp_path / "run", [late, attempt("b", "failed"), attempt("c", "error")], model="big")
    browser.open(write_reports(folder).page)
    assert browser.texts("#rate h2, #rate .figure") == [
        "Pass rate with big",
        "33.3% to 66.7% 1 of 3, 1 without a score",
    ]
    assert browser.texts("#models tbody th, #models td") == ["big", "3", "1,200", "40", "$0.50"]
    assert "two sets of rules" in browser.texts("#rules")[0]
    browser.click("[data-view='out of time']")
    assert browser.texts("#table tbody .badge") == ["passed", "out of time"]
    browser.click(IDS)
    opened(browser)
    assert "Model big 3 calls, 1,200 tokens in, 40 out, $0.50" in browser.texts("#facts span")
    assert browser.texts("#tabs button") == ["Overview"]


def test_filter_and_sort(browser, report):
    browser.open(report)
    assert browser.texts(IDS) == ["alpha", "beta", "gamma"]
    for expected in (["$1.00", "$2.00", "unknown"], ["$2.00", "$1.00", "unknown"]):
        browser.click("#table th:last-child button")
        assert browser.texts("#table td:last-child") == expected
    browser.press("/", *"easy")
    assert browser.texts(IDS) == ["alpha"]
    browser.click("[data-view=failed]")
    assert browser.texts("#shown") == ["No task matches."]


def test_evidence_opens_by_keyboard_alone(browser, report):
    browser.open(report)
    for _ in range(30):
        if browser.texts(f"{IDS}:focus"):
            break
        browser.press("Tab")
    browser.press("ArrowDown", "Enter")
    opened(browser)
    assert browser.texts("#tabs button") == ["Overview", "Diff", "Answer", "Check output", "Server log"]
    assert browser.texts("#file .removed, #file .added") == ["-old", "+new"]
    while not browser.texts("#tabs :focus"):
        browser.press("Tab")
    browser.press("ArrowRight")
    assert browser.texts("#file") == [DIFF.strip()]
    for expected in ("héllo", "1 failed", "up"):
        browser.press("ArrowRight")
        assert browser.texts("#file") == [expected]
    browser.press("Escape")
    assert browser.texts(f"{IDS}:focus") == ["beta"]


def test_dark_follows_the_system_and_the_button(browser, report):
    def brightness():
        return browser.js("+getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")

    browser.open(report, scheme="dark")
    assert brightness() < 50
    browser.click("#theme")
    assert brightness() > 200


def test_the_page_fits_a_phone(browser, report):
    browser.open(report, width=375)
    assert browser.js("document.documentElement.scrollWidth") <= 375


def test_hostile_text_is_shown_not_run(browser, tmp_path):
    hostile = attempt(HOSTILE, "failed", dict.fromkeys(Evidence, HOSTILE), reason=HOSTILE, tags=(HOSTILE,))
    browser.open(write_reports(write_run(tmp_path / "run", [hostile, attempt("__proto__")])).page)
    assert browser.texts(IDS) == [printable(HOSTILE), "__proto__"]
    browser.click(IDS)
    opened(browser)
    for kind in set(Evidence) - {Evidence.CALLS, Evidence.TRAJECTORY}:
        browser.click(f"[data-file='{kind}']")
        assert browser.texts("#file") == [printable(HOSTILE)]
    assert (browser.texts("img"), browser.js("document.title")) == ([], "run: 50% passed")


def test_a_comparison_opens_both_sides_of_a_regression(browser, tmp_path):
    before = write_run(tmp_path / "a", [attempt("same"), attempt("down", files={Evidence.ANSWER: "right"})])
    after = write_run(tmp_path / "b", [attempt("same"), attempt("down", "failed", {Evidence.ANSWER: "wrong"})])
    browser.open(write_reports(after, before=before).page)
    browser.click("[data-view=regressed]")
    assert browser.texts(IDS) == ["down"]
    browser.click(IDS)
    opened(browser)
    assert browser.texts("#file pre") == ["wrong"]
    browser.click("#siblings button:last-child")
    browser.wait("document.getElementById('source').textContent.startsWith('a/')")
    assert browser.texts("#file pre") == ["right"]


def test_a_large_run_keeps_failures_and_says_what_it_left_out(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "EVIDENCE_BYTES", 30_000)
    files = {Evidence.SERVER_LOG: random.Random(0).randbytes(20_000).hex() + " last words"}
    attempts = [attempt(f"t{n}", "failed" if n == 59 else "passed", files) for n in range(60)]
    report = write_reports(write_run(tmp_path / "run", attempts)).page
    assert report.stat().st_size < 100_000
    browser.open(report)
    assert "is left out, passes first" in browser.texts("#bounded")[0]
    browser.click("#next")
    assert browser.texts("#shown") == ["51 to 60 of 60"]
    for row, expected in (("last-child", "last words"), ("first-child", "Left out to keep this page small.")):
        browser.click(f"#table tbody tr:{row} button")
        opened(browser)
        browser.click("#tabs button:last-child")
        assert browser.texts("#file")[0].endswith(expected)
        browser.press("Escape")
