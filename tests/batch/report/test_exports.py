import csv
import json
import subprocess
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from orchestrator.batch.records import Evidence
from orchestrator.batch.report import write_reports
from orchestrator.errors import InputError
from orchestrator.text import printable
from tests.batch.report.runs import HOSTILE, attempt, write_run
from tests.support.files import evidence_path


def csv_rows(reports):
    with reports.csv.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_junit_has_a_case_for_each_task_and_passes_only_what_passed(tmp_path):
    outcomes = ["passed", "failed", "timeout", "error", "completed", "cancelled"]
    attempts = [
        attempt(outcome, outcome, {Evidence.CHECK_LOG: b"x" * 99_999 + b"\xff the end"}) for outcome in outcomes
    ]
    folder = write_run(tmp_path / "run", [attempt("passed", "error"), *attempts], tasks={"waiting": "digest"})
    suite = ElementTree.parse(write_reports(folder).junit).find("testsuite")
    assert {case.get("name"): [child.tag for child in case] for case in suite} == {
        "passed": [],
        "failed": ["failure"],
        "timeout": ["failure"],
        "error": ["error"],
        "completed": ["skipped"],
        "cancelled": ["skipped"],
        "waiting": ["skipped"],
    }
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["7", "2", "1", "3"]
    assert "the end" in suite[1][0].text
    assert len(suite[1][0].text) < 9000


def test_csv_keeps_ids_and_leaves_unknown_cost_empty(tmp_path):
    folder = write_run(tmp_path / "run", [attempt("007", cost_usd=None), attempt("../x", cost_usd=0, check_exit=-9)])
    rows = [(row["id"], row["cost_usd"], row["check_exit"]) for row in csv_rows(write_reports(folder))]
    assert rows == [("007", "", ""), ("../x", "0.0", "-9")]
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


pieces = [HOSTILE, "\n", "\r", "\t", " ", ";", ",", '"', "`", "=A1", "+", "-", "@", "\ufffe", "&", "<b>", "# ", "\x9b"]


@settings(max_examples=30, deadline=None)
@given(st.lists(st.sampled_from(pieces), min_size=1, max_size=6).map("".join))
def test_any_text_stays_text(tmp_path_factory, text):
    attempts = [
        attempt(text, "failed", dict.fromkeys(Evidence, text), reason=text, tags=(text,), host=text, commit=text),
        attempt("other", "error", reason=text, models={text: {"calls": 1}}),
    ]
    folder = write_run(
        tmp_path_factory.mktemp("runs") / "<i>", attempts, settings={text: text}, commit=text, model=text
    )
    reports = write_reports(folder)

    assert len(ElementTree.parse(reports.junit).findall(".//testcase")) == 2
    for separator in ",;\t":
        with reports.csv.open(encoding="utf-8-sig", newline="") as file:
            cells = [cell for row in csv.reader(file, delimiter=separator) for cell in row]
        assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))]
    rendered = MarkdownIt().render(reports.markdown.read_text("utf-8"))
    assert not [tag for tag in ("<img", "<a ", "<b>", "<i>", "<script", "<h1") if tag in rendered]
    page = reports.page.read_text("utf-8")
    assert (page.count("</script>"), page.count("<img"), page.count("<i>")) == (3, 0, 0)
    for path in (reports.page, reports.junit, reports.csv, reports.markdown):
        assert printable(content := path.read_text("utf-8")) == content


def test_the_job_summary_stays_short(tmp_path):
    folder = write_run(tmp_path / "run", [attempt(str(n), "failed", reason="x" * 5000) for n in range(100)])
    text = write_reports(folder).markdown.read_text("utf-8")
    assert "and 75 more" in text
    assert len(text) < 10_000


def test_a_link_in_a_run_folder_is_not_followed(tmp_path):
    record, files = attempt("a", "failed", {Evidence.ANSWER: ""})
    folder = write_run(tmp_path / "run", [(record, files)])
    (tmp_path / "private").write_text("canary")
    evidence_path(folder, record, Evidence.CHECK_LOG).symlink_to(tmp_path / "private")
    assert "canary" not in write_reports(folder).junit.read_text()


def test_an_unwritable_place_is_named(tmp_path):
    folder = write_run(tmp_path / "run", [attempt("a")])
    (folder / "report.html").mkdir()
    with pytest.raises(InputError, match=r"cannot write .*report\.html"):
        write_reports(folder)
    assert not list(folder.glob(".*"))


def predictions(path):
    return [json.loads(line) for line in path.read_text("ascii").splitlines()]


def test_predictions_have_one_patch_a_task_in_each_file_and_git_applies_them(tmp_path):
    def adding(name, line):
        return b"diff --git a/%b b/%b\nnew file mode 100644\n--- /dev/null\n+++ b/%b\n@@ -0,0 +1 @@\n+%b\n" % (
            *[name] * 3,
            line,
        )

    patch = b"# Left out: big (9 bytes)\n" + adding(b"latin", b"\xe9") + adding(b"dos", "é diff --git \r".encode())
    attempts = [
        attempt("a__b-1", "failed", {Evidence.PATCH: patch}),
        attempt("a__b-1", "error", {Evidence.PATCH: adding(b"kept", b"x")}, repeat=1, work_kept=True),
        attempt("idle", "completed"),
        attempt("unfair", "error", {Evidence.PATCH: patch}),
    ]
    reports = write_reports(write_run(tmp_path / "run", attempts, repeat=2, model="big"))

    assert [path.name for path in reports.predictions] == ["predictions.jsonl", "predictions-2.jsonl"]
    (first, idle), (second,) = map(predictions, reports.predictions)
    assert idle == {"instance_id": "idle", "model_name_or_path": "big", "model_patch": ""}
    assert (first["instance_id"], reports.partial_predictions) == ("a__b-1", ["a__b-1 #1"])
    (work := tmp_path / "work").mkdir()
    for row in first, second:
        subprocess.run(["git", "apply"], input=row["model_patch"].encode(), cwd=work, check=True, capture_output=True)
    assert {path.name: path.read_bytes() for path in work.iterdir()} == {
        "dos": "é diff --git \r\n".encode(),
        "kept": b"x\n",
    }


def test_the_mean_reward_is_in_every_output(tmp_path):
    attempts = [
        attempt("part", "failed", reward=0.5, rewards={"style": -2, HOSTILE: 1}),
        attempt("plain"),
        attempt("late", "timeout"),
        attempt("above", reward=3.5, rewards={"style": 4}),
        attempt("lost", "error", reward=9),
        attempt("unchecked", "completed"),
    ]
    reports = write_reports(write_run(tmp_path / "run", attempts))

    assert (reports.summary.reward, reports.summary.rewards) == (1.25, {"style": 1, HOSTILE: 1})
    assert "**Reward:** mean 1.25 (of the 4 with a score, ` style ` 1, " in reports.markdown.read_text("utf-8")
    assert "Mean reward <b>1.25 " in reports.page.read_text("utf-8")
    assert ElementTree.parse(reports.junit).find("testsuite/properties/property").attrib == {
        "name": "reward",
        "value": "1.25",
    }
    rows = csv_rows(reports)
    assert [row["reward"] for row in rows] == ["0.5", "1.0", "0.0", "3.5", "", ""]
    assert json.loads(rows[3]["rewards"]) == {"style": 4}


def test_huge_rewards_do_not_overflow(tmp_path):
    attempts = [attempt(id, reward=1e308, repeat=turn) for id in "ab" for turn in (0, 1)]
    assert write_reports(write_run(tmp_path / "run", attempts, repeat=2)).summary.reward == 1e308
