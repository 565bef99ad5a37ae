"""The HTML report: one file that needs no network and no other file."""

import hashlib
import json
import zlib
from base64 import b64encode
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from itertools import chain
from typing import Any, NamedTuple, TextIO

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from orchestrator.batch.records import ATTEMPTS, Attempt, Outcome
from orchestrator.batch.report import words
from orchestrator.batch.report.comparison import Comparison, conditions
from orchestrator.batch.report.evidence import Recording, details
from orchestrator.batch.report.scoreboard import Scoreboard, row_marks
from orchestrator.batch.report.summary import Run, Summary, headline, summarize
from orchestrator.text import one_line, printable
from orchestrator.trajectory.conversation import Conversation

# What evidence may add to the page, compressed, and how much of it is read to fill that.
EVIDENCE_BYTES = 16 << 20
READ_BYTES = 256 << 20
# The excerpt of one file shrinks from the first towards the second as a run grows.
LONGEST_EXCERPT = 256 << 10
SHORTEST_EXCERPT = 2 << 10
# How much of all trajectories is read, which bounds the time that a report takes.
TRAJECTORY_BYTES = 512 << 20

_STYLES = ("page.css", "scoreboard.css", "attempt.css")
# One module, in this order.
_SCRIPTS = ("elements.js", "conversation.js", "findings.js", "attempt.js", "page.js")
_NO_ROOM = Conversation(note="The conversation is left out to keep this page small.")


class _Row(NamedTuple):
    """`role` is empty for an attempt that stands, else why it does not."""

    run: Run
    attempt: Attempt
    role: str
    change: str


class _Embedded(NamedTuple):
    blobs: dict[int, str]
    cut: int
    left_out: int


def write_page(
    out: TextIO, run: Run, summary: Summary, before: Run | None = None, comparison: Comparison | None = None
) -> None:
    rows = _rows(run, before, comparison)
    _render(out, run, summary, comparison, map(_data, rows), _embed(rows))


def write_served_page(out: TextIO, run: Run, unfinished: list[Attempt], version: str) -> None:
    """The same page with no evidence in it. It asks its server for that, and whether the run's `version` is new."""
    under_way = {"outcome": "unfinished", "time": "", "cost": ""}
    rows = [_data(_Row(run, attempt, "", "")) | under_way for attempt in unfinished]
    _render(
        out, run, summarize(run), None, chain(rows, map(_data, _rows(run, None, None))), _Embedded({}, 0, 0), version
    )


@cache
def compiled_page() -> Template:
    """With its parts. That is most of the time that a small run's reports take."""
    environment = Environment(
        loader=PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["line"] = one_line
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return {name: environment.get_template(name) for name in environment.list_templates(["html"])}["page.html"]


def _render(
    out: TextIO,
    run: Run,
    summary: Summary,
    comparison: Comparison | None,
    rows: Iterable[dict[str, Any]],
    evidence: _Embedded,
    version: str = "",
) -> None:
    assets, scripts = files(__package__) / "assets", (*_SCRIPTS, "served.js") if version else _SCRIPTS
    style, script = ("".join((assets / name).read_text("utf-8") for name in names) for names in (_STYLES, scripts))
    policy = f"default-src 'none'; base-uri 'none'; style-src {_hash(style)}; script-src {_hash(script)}"
    out.writelines(
        compiled_page().generate(
            manifest=run.manifest,
            summary=summary,
            comparison=comparison,
            conditions=conditions(run),
            scoreboard=Scoreboard(run, summary),
            rows=rows,
            evidence=evidence,
            version=version,
            words=words,
            style=Markup(style),
            script=Markup(script),
            policy=f"{policy}; connect-src 'self'" if version else policy,
        )
    )


def _hash(source: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _rows(run: Run, before: Run | None, comparison: Comparison | None) -> list[_Row]:
    change: dict[str, str] = {}
    if comparison:
        change = dict.fromkeys(comparison.improved, "improved") | dict.fromkeys(comparison.regressed, "regressed")
    rows = [_Row(run, a, "", change.get(a.id, "") if run.is_current(a) else "") for a in run.standing]
    rows += [_Row(run, a, role, "") for a in run.attempts if (role := run.role(a))]
    if before:
        rows += [_Row(before, a, "before", change[a.id]) for a in before.current if a.id in change]
    return rows


def _data(row: _Row) -> dict[str, Any]:
    """A row for the page's script, less what is empty."""
    attempt = row.attempt
    data = {
        # A run that was copied and continued has attempts in common with the one before.
        "key": f"before.{attempt.attempt}" if row.role == "before" else attempt.attempt,
        "id": printable(attempt.id),
        "repeat": attempt.repeat,
        "outcome": attempt.outcome,
        "reason": one_line(headline(attempt), 160),
        "tags": [one_line(tag, 60) for tag in attempt.tags],
        "seconds": round(attempt.seconds, 1),
        "time": words.duration(attempt.seconds),
        "usd": attempt.cost_usd,
        "cost": words.money(attempt.cost_usd, attempt.cost_final),
        "generation": attempt.generation,
        "heldOut": attempt.held_out or None,
        "timedOut": attempt.timed_out or None,
        "crashed": attempt.crashed or None,
        **row_marks(row.run, attempt),
        "role": row.role,
        "change": row.change,
        "folder": f"{one_line(row.run.name)}/{ATTEMPTS}/{attempt.attempt}",
    }
    return {name: value for name, value in data.items() if value not in (None, "", [])}


def _embed(rows: list[_Row]) -> _Embedded:
    """Each row's details, deflated, for as many as fit. What changed or went wrong comes first."""
    weights = [_weight(row) for row in rows]
    blobs: dict[int, str] = {}
    room, unread, shares, cut = EVIDENCE_BYTES, READ_BYTES, sum(weights), 0
    unparsed = TRAJECTORY_BYTES
    for index in sorted(range(len(rows)), key=lambda index: -weights[index]):
        # Compression about makes up for an attempt having several files.
        limit = min(max(room * weights[index] // shares, SHORTEST_EXCERPT), LONGEST_EXCERPT)
        shares -= weights[index]
        run, attempt, conversation = rows[index].run, rows[index].attempt, _NO_ROOM
        if unparsed > 0:
            recording = Recording(run.folder, attempt)
            conversation, unparsed = recording.conversation(2 * limit), unparsed - len(recording.data)
        shown = details(run, attempt, limit, conversation)
        raw = json.dumps(shown).encode()
        blob = b64encode(zlib.compress(raw, 3)).decode()
        room, unread = room - len(blob), unread - len(raw)
        if room < 0 or unread < 0:
            break
        blobs[index] = blob
        cut += sum(file["omitted"] > 0 for file in shown["files"])
    return _Embedded(blobs, cut, len(rows) - len(blobs))


def _weight(row: _Row) -> int:
    """How likely a reader is to open it."""
    if row.change:
        return 5
    return 1 if row.attempt.outcome in (Outcome.PASSED, Outcome.COMPLETED) else 4
