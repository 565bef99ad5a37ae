"""The report of an evolve run, from its folder alone."""

from xml.etree import ElementTree

import pytest

from orchestrator.batch.lineages import DIFF, RECORD, GenerationRecord
from orchestrator.batch.report import scoreboard, words, write_reports
from orchestrator.text import printable
from tests.batch.report.runs import HOSTILE, attempt, write_run
from tests.support.browser import chromium

CHANGES = f"diff --git a/f b/f\n--- a/f\n+++ b/f\n@@ -1 +1 @@\n-old\n+{HOSTILE}\n"


def evolved(folder, passes=("y", "xz"), kept=2):
    """`passes` has, for each generation, the held-out tasks that it passes."""
    attempts = [first := attempt("train", generation=0)]
    for number, passed in enumerate(passes):
        outcomes = {id: "passed" if id in passed else "failed" for id in "xyz"}
        attempts += [attempt(*pair, held_out=True, generation=number, commit=f"c{number}") for pair in outcomes.items()]
    write_run(folder, attempts, mode="evolve", held_out=dict.fromkeys("xyz", "digest"))
    for number in range(kept):
        (place := folder / f"lineages/0/generations/{number}").mkdir(parents=True)
        if number:
            commits = [{"commit": "b" * 40, "subject": HOSTILE}]
            fields = {"objective": HOSTILE, "files_changed": 1, "insertions": 1, "deletions": 1, "cost_usd": 2}
            record = GenerationRecord(parent="a" * 40, after=first[0].attempt, commits=commits, **fields)
            (place / RECORD).write_text(record.model_dump_json())
            (place / DIFF).write_text(CHANGES)
    (folder / "lineages/0/settled").write_text(first[0].attempt)
    return folder


def test_the_headline_and_the_gate_are_the_last_generations_held_out_score(tmp_path):
    reports = write_reports(evolved(tmp_path / "run"), min_pass_rate=0.7)
    summary, text = reports.summary, reports.markdown.read_text()
    assert (summary.pass_rate.value, summary.held_out.pass_rate.value) == (1, 2 / 3)
    assert summary.gate.reasons == ["the held-out pass rate, 66.7% (2 of 3), is below 70%"]
    assert text.splitlines()[2].startswith("- **Held-out pass rate:** 66.7% (2 of 3;")
    assert "Not passed (1)</summary>\n\n- ` y (held out): failed `" in text
    assert "**Generation 1:** 1 commit, 1 file +1 -1, $2.00; gained ` x `, ` z `; lost ` y `; objective: ``` =1" in text
    assert [case.get("name") for case in ElementTree.parse(reports.junit).iterfind(".//failure/..")] == ["y (held out)"]


def test_an_earlier_generation_does_not_stand_in_for_one_that_has_no_score_yet(tmp_path):
    summary = write_reports(evolved(tmp_path / "run", ["xyz"]), min_pass_rate=0.5).summary
    assert (words.rate(summary.headline.pass_rate), summary.gate.passed) == ("0% to 100%", False)


def test_each_lineage_counts_with_its_own_last_generation(tmp_path):
    story = [(0, 0, "failed"), (0, 3, "passed"), (1, 0, "passed"), (1, 1, "failed")]
    attempts = [attempt("x", outcome, held_out=True, lane=lane, generation=n) for lane, n, outcome in story]
    folder = write_run(tmp_path / "run", attempts, mode="evolve", lanes=2, held_out={"x": "digest"})
    summary = write_reports(folder).summary
    assert (summary.last_generations, summary.headline.pass_rate.value) == ({0: 3, 1: 1}, 0.5)
    assert [(step.gained, step.lost) for step in summary.evolution] == [([], []), (["x"], []), ([], []), ([], ["x"])]


def test_held_out_scores_are_what_is_compared(tmp_path):
    plain = write_run(tmp_path / "plain", [attempt(id) for id in "xyz"])
    for before in plain, evolved(tmp_path / "earlier", ["", "xyz"]):
        comparison = write_reports(evolved(tmp_path / f"after-{before.name}"), before=before).comparison
        assert (comparison.regressed, comparison.change.tasks) == (["y"], 3)


@pytest.mark.parametrize("content", [None, b"{", b" " * (2 << 20)], ids=["absent", "torn", "huge"])
def test_without_a_record_the_ledger_still_tells_the_commit_and_the_tasks(tmp_path, content):
    record = evolved(tmp_path / "run") / "lineages/0/generations/1" / RECORD
    record.write_bytes(content) if content else record.unlink()
    summary = write_reports(tmp_path / "run").summary
    assert words.steps(summary, 8) == {"Generation 1": "commit c1; gained x, z; lost y"}


def test_a_long_diff_is_cut_and_a_link_is_not_followed(tmp_path):
    generations = evolved(tmp_path / "run", kept=3) / "lineages/0/generations"
    (generations / "1" / DIFF).write_text("x" * scoreboard.LONGEST_DIFF + "the end")
    (tmp_path / "private").write_text("canary")
    (generations / "2" / DIFF).unlink()
    (generations / "2" / DIFF).symlink_to(tmp_path / "private")
    page = write_reports(tmp_path / "run").page.read_text()
    assert [text in page for text in ("This is the start of", "xthe end", "canary")] == [True, False, False]


@pytest.mark.slow
def test_the_page_shows_each_generation_and_its_text_stays_text(tmp_path):
    earlier = [evolved(tmp_path / name, ["", passes]) for name, passes in (("a", "xyz"), ("b", "x"))]
    with chromium() as browser:
        browser.open(write_reports(evolved(tmp_path / "run"), before=earlier, min_pass_rate=1).page, width=375)
        assert browser.texts("#rate h2, #rate .figure, #reward, #training .figure") == [
            "Held-out pass rate on generation 1",
            "66.7% 2 of 3",
            "Mean reward 0.667",
            "100%",
        ]
        assert browser.texts("#gate b, #runs tbody th") == ["Gate failed:", "a", "b", "run", "y", "z"]
        browser.click(".step:last-of-type summary")
        assert browser.texts(".step[open] dd") == [
            printable(HOSTILE),
            "train",
            "b" * 12 + " " + printable(HOSTILE),
            "x, z",
            "y",
        ]
        assert browser.texts(".step .removed, .step .added") == ["-old", "+" + printable(HOSTILE)]
        browser.click("[data-view=failed]")
        assert browser.texts("#table tbody .badge") == ["failed", "regressed", "held out"]
        assert browser.js("document.documentElement.scrollWidth") <= 375
        assert (browser.texts("img"), browser.problems()) == ([], [])
