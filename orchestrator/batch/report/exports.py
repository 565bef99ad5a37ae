"""The reports that other programs read: JUnit XML, CSV, Markdown and SWE-bench's predictions."""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import TextIO
from xml.sax.saxutils import escape, quoteattr

from orchestrator.batch.records import ATTEMPTS, Attempt, Evidence, Outcome
from orchestrator.batch.report import words
from orchestrator.batch.report.comparison import Comparison
from orchestrator.batch.report.evidence import excerpt
from orchestrator.batch.report.summary import Run, Summary, headline, reward_of
from orchestrator.files.tree import Tree
from orchestrator.text import one_line, printable

JUNIT_OUTPUT_BYTES = 4 << 20
MARKDOWN_ROWS = 25
MAX_PATCH = 256 << 20
PREDICTIONS = "predictions.jsonl"

# `completed` is skipped, because CI would show a bare test case as a pass.
_JUNIT_TAGS = {
    Outcome.FAILED: "failure",
    Outcome.TIMEOUT: "failure",
    Outcome.ERROR: "error",
    Outcome.COMPLETED: "skipped",
    Outcome.CANCELLED: "skipped",
}


def write_junit(run: Run, summary: Summary, out: TextIO) -> None:
    """A test case for each task and repeat. Of held-out attempts, only the last generation's are among them."""
    attempts, waiting = run.current, run.exams_not_run(run.last_generations.items()) + run.not_run()
    tags = [_JUNIT_TAGS.get(attempt.outcome) for attempt in attempts] + ["skipped"] * len(waiting)
    totals = (
        f'name={_attribute(run.name)} tests="{len(tags)}" failures="{tags.count("failure")}" '
        f'errors="{tags.count("error")}" skipped="{tags.count("skipped")}" '
        f'time="{sum(attempt.seconds for attempt in attempts):.3f}"'
    )
    out.write(f'<?xml version="1.0" encoding="UTF-8"?>\n<testsuites>\n<testsuite {totals}>\n')
    values = {"model": summary.model, "rules": words.mixed_rules(summary)}
    if summary.headline.reward is not None and run.has_rewards:
        values["reward"] = str(summary.headline.reward)
    out.write(_properties(values))
    room = min(8192, JUNIT_OUTPUT_BYTES // (tags.count("failure") + tags.count("error") or 1))
    for attempt in attempts:
        own = _properties(
            {"reward": "" if attempt.reward is None else str(attempt.reward), "revision": attempt.revision or ""}
        )
        out.write(_case(run.label(attempt.key), attempt.seconds, own + _problem(run, attempt, room)))
    for key in waiting:
        out.write(_case(run.label(key), 0, '<skipped message="not run"/>'))
    out.write("</testsuite>\n</testsuites>\n")


def _properties(values: dict[str, str]) -> str:
    given = "".join(f'<property name="{name}" value={_attribute(text)}/>' for name, text in values.items() if text)
    return given and f"<properties>{given}</properties>\n"


def _case(name: str, seconds: float, body: str) -> str:
    return f'<testcase classname="orchestrator" name={_attribute(name)} time="{seconds:.3f}">{body}</testcase>\n'


def _problem(run: Run, attempt: Attempt, room: int) -> str:
    if not (tag := _JUNIT_TAGS.get(attempt.outcome)):
        return ""
    message = _attribute(one_line(f"{attempt.outcome}{_late(attempt)}: {headline(attempt)}".removesuffix(": ")))
    if tag == "skipped":
        return f"<skipped message={message}/>"
    output, _ = excerpt(run.folder, attempt, Evidence.CHECK_LOG, room) or (attempt.reason[:room], 0)
    body = escape(_legal(f"{output}\nevidence: {ATTEMPTS}/{attempt.attempt}"))
    return f'<{tag} type="{attempt.outcome}" message={message}>{body}</{tag}>'


def _late(attempt: Attempt) -> str:
    return " (out of time)" if attempt.timed_out else ""


def _legal(text: str) -> str:
    """XML has no way to hold these two, nor the control characters that `printable` spells out."""
    return printable(text).replace("\ufffe", r"\ufffe").replace("\uffff", r"\uffff")


def _attribute(text: str) -> str:
    return quoteattr(_legal(text))


def write_csv(run: Run, out: TextIO) -> None:
    """A row for each task and repeat, with the ledger's fields. An unknown value is an empty cell."""
    columns = list(dict.fromkeys(["id", "repeat", "outcome", *Attempt.model_fields, "model"]))
    # Without the mark, Excel reads the file in a local code page.
    out.write("\ufeff")
    # With every text quoted, a spreadsheet that splits on semicolons cannot start a formula in mid-cell.
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(columns)
    for attempt in run.standing:
        row = attempt.model_dump(mode="json") | {
            "tags": ", ".join(attempt.tags),
            "reason": one_line(attempt.reason, 1000),
            "model": run.model,
            "reward": reward_of(attempt),
        }
        row |= {name: json.dumps(value) if value else None for name, value in row.items() if isinstance(value, dict)}
        writer.writerow(_cell(row[column]) for column in columns)


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    # A spreadsheet runs a cell that starts with one of these, and may start a cell after a separator or line break.
    return re.sub(r"(^|[;\t\n])(?=[\s\"]*[=+@-])", r"\1'", printable(value))


def predicted(run: Run) -> dict[str, list[Attempt]]:
    """The attempts whose work counts, by the name of their file. SWE-bench takes one patch a task from each."""
    lineages = {lane: index for index, lane in enumerate(run.last_generations)}
    files: dict[str, list[Attempt]] = defaultdict(list, {PREDICTIONS: []})
    for attempt in run.current:
        if attempt.outcome.scored or attempt.work_kept:
            turn = attempt.repeat + (lineages[attempt.lane] * run.turns if attempt.held_out else 0)
            files[f"predictions-{turn + 1}.jsonl" if turn else PREDICTIONS].append(attempt)
    return files


def has_patches(run: Run) -> bool:
    return any(Tree(run.folder).exists(_patch_path(attempt)) for attempt in run.current)


def _patch_path(attempt: Attempt) -> str:
    return f"{ATTEMPTS}/{attempt.attempt}/{Evidence.PATCH}"


def write_predictions(run: Run, attempts: list[Attempt], out: TextIO) -> list[str]:
    """Returns the tasks whose patch has lost a file that is not UTF-8: JSON cannot hold it, and altered it is wrong."""
    partial = []
    for attempt in attempts:
        patch = Tree(run.folder).read(_patch_path(attempt), MAX_PATCH) or b""
        # What comes before the first file is our own note.
        _, *files = re.split(b"(?m)^(?=diff --git )", patch)
        texts = [text for file in files if (text := file.decode(errors="replace")).encode() == file]
        if len(texts) < len(files):
            partial.append(run.label(attempt.key))
        row = {"instance_id": attempt.id, "model_name_or_path": run.model or run.name, "model_patch": "".join(texts)}
        out.write(json.dumps(row) + "\n")
    return partial


def markdown(run: Run, summary: Summary, comparison: Comparison | None = None) -> str:
    """A job summary. Its lists are cut short, as GitHub drops one of more than 1 MiB."""
    facts = [*words.facts(summary, _code).items(), *(("Answered", line) for line in words.uses(summary, _code))]
    facts += [("Gate", words.gate(summary.gate))] if summary.gate else []
    lines = [f"### Run {_code(run.name)}", "", *(f"- **{label}:** {text}" for label, text in facts), ""]
    if comparison:
        lines += _table(words.ranking(comparison, _code))
        lines += [f"**Against {_code(comparison.before.name)}:** {words.verdict(comparison)}", ""]
        for label, ids in words.changes(comparison).items():
            lines += _list(label, ids)
    misses = [attempt for attempt in run.current if _JUNIT_TAGS.get(attempt.outcome) == "failure"]
    lines += _list("Not passed", [f"{run.label(a.key)}: {headline(a) or a.outcome}{_late(a)}" for a in misses])
    revised = [f"{one_line(each.task, 100)}: {words.revised(each)}" for each in words.revised_first(summary)]
    lines += _list("Rescored or redone", revised)
    if steps := words.steps(summary, MARKDOWN_ROWS, _code):
        lines += ["#### Evolution", "", *(f"- **{label}:** {text}" for label, text in steps.items()), ""]
    lines += _list("Causes of errors", [f"{n} x {why}" for why, n in summary.errors.items()])
    return "\n".join(lines) + "\n"


def _table(rows: list[list[str]]) -> list[str]:
    # A bar ends a cell even inside a code span, and renderers differ on how to escape one.
    lines = [f"| {' | '.join(cell.replace('|', '¦') for cell in row)} |" for row in rows]
    return [lines[0], "|---" * len(rows[0]) + "|", *lines[1:], ""] if rows else []


def _list(title: str, items: list[str]) -> Iterator[str]:
    if total := len(items):
        yield from (f"<details><summary>{title} ({total:,})</summary>", "")
        yield from (f"- {_code(item)}" for item in items[:MARKDOWN_ROWS])
        if total > MARKDOWN_ROWS:
            yield f"- and {total - MARKDOWN_ROWS:,} more"
        yield from ("", "</details>", "")


def _code(text: str) -> str:
    """A code span, the one place where Markdown makes no link, mention or tag of anything."""
    line = one_line(text)
    fence = "`" * (max(map(len, re.findall("`+", line)), default=0) + 1)
    return f"{fence} {line} {fence}"
