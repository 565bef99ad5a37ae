"""Whatever bytes a sandbox or a user gives us, the answer is a value or an error of ours.

`FUZZ_EXAMPLES=20000` searches longer, and from a fresh seed.
"""

import contextlib
import gzip
import io
import json
import os
import re
import tarfile
import tempfile
from pathlib import Path

from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from orchestrator.batch import records
from orchestrator.batch.report import write_reports
from orchestrator.batch.tasks import load_tasks
from orchestrator.errors import InputError, NotReady
from orchestrator.files.tree import Tree
from orchestrator.network.gateway.record import parts, prompts, replies
from orchestrator.ouroboros.boot import readiness
from orchestrator.ouroboros.evolution import campaign, owner_state
from orchestrator.ouroboros.options import Options
from orchestrator.sandbox import data_root
from orchestrator.sandbox.http import Reply
from orchestrator.snapshots import export

LONG = int(os.environ.get("FUZZ_EXAMPLES", 0))
fuzz = settings(max_examples=LONG or 40, derandomize=not LONG, suppress_health_check=list(HealthCheck))

ODD = [
    "",
    " ",
    "\0",
    "\ud800",
    "..",
    "/",
    "~x",
    "²",
    "1e999",
    "nan",
    "-1",
    "9" * 400,
    "é" * 300,
    "[",
    "http://[",
    "a::",
]
scalars = st.one_of(
    st.sampled_from([*ODD, None, True, 0, -1, 10**400, 1e308, float("nan"), float("inf"), "0001-01-01T00:00:00+23:00"]),
    st.text(max_size=6),
    st.integers(),
)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(ODD), inner, max_size=2),
    max_leaves=4,
)


def like(good, *more_keys):
    """A valid object with a few fields replaced, as JSON."""
    changes = st.dictionaries(st.sampled_from([*good, *more_keys]), values, max_size=3)
    return changes.map(lambda change: json.dumps(good | change).encode())


@st.composite
def damaged(draw, valid):
    data = bytearray(draw(valid))
    for _ in range(draw(st.sampled_from([0, 0, 0, 1, 3]))):
        at = draw(st.integers(0, len(data)))
        junk = st.binary(max_size=3) | st.sampled_from([b'"', b",", b"\n", b"\r", b"]", b"{", b"\xef\xbb\xbf", b"\\"])
        data[at : at + draw(st.sampled_from([0, 1, 9, len(data)]))] = draw(junk)
    return bytes(data)


def lines(rows):
    return st.lists(rows, min_size=1, max_size=3).map(lambda found: b"\n".join(found) + b"\n")


@contextlib.contextmanager
def folder_with(files):
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Tree(Path(folder)).write(name, content)
        yield Path(folder)


CAMPAIGN = {"status": "active", "absorbed_cycles_done": 1, "transaction_history": [{"cycle_outcome": "no_op"}], "n": 1}


@fuzz
@given(damaged(like(CAMPAIGN, "source", "active_transaction")))
def test_state_files(content):
    with folder_with(dict.fromkeys((campaign.STATE, campaign.CAMPAIGN, campaign.COUNTER), content)) as root:
        summary = campaign.campaign_summary(root)
        assert json.loads(json.dumps(summary, ensure_ascii=False, allow_nan=False).encode()) == summary
        assert re.fullmatch(r"(campaign|no|cycle)_\w+", campaign.absorb_idle_reason(summary))
        owner_state.seed_owner_state(root)
        assert campaign.read_state(root, campaign.STATE)["owner_chat_id"] == 1


@fuzz
@given(
    damaged(
        st.lists(st.sampled_from([*ODD[4:], "heads", "main"]), max_size=3)
        .map("/".join)
        .map(lambda name: f"ref: refs/{name}\n".encode())
    ),
    damaged(st.just(b"a" * 40 + b" refs/heads/main\n")),
)
@example(f"ref: refs/{'é' * 200}".encode(), b"")
def test_head(head, packed):
    with folder_with({f"{data_root.GIT}/HEAD": head, f"{data_root.GIT}/packed-refs": packed}) as root:
        assert re.fullmatch("([0-9a-f]{40})?", data_root.head(Tree(root)))


@fuzz
@given(damaged(like({"supervisor_ready": True, "workers_total": 1, "workers_alive": 1}, "supervisor_error")))
def test_replies(body):
    reply = Reply(200, body)
    assert json.loads(json.dumps(reply.json(), ensure_ascii=False, allow_nan=False).encode()) == reply.json()
    with contextlib.suppress(NotReady):
        assert not re.search("[\0-\x1f]", readiness.explain_not_ready(reply))


REPLY = {"model": "m", "choices": [{"message": {"content": "a"}}], "usage": {"prompt_tokens": 1, "cost": 1}}


@fuzz
@given(damaged(lines(like(REPLY, "error", "content", "output", "type", "index", "delta"))), st.booleans())
def test_a_providers_reply(content, is_stream):
    reader = replies.ReplyReader(is_stream=is_stream)
    reader.feed(content.replace(b"\n", b"\ndata: ") if is_stream else content)
    reply = reader.finish()[0]
    whole = reply if isinstance(reply, dict) else {}
    assert isinstance(replies.error_of(reply), str) and replies.is_empty(whole) in (True, False)
    assert 0 <= (replies.stated_cost(whole) or 0) < float("inf")
    assert min(replies.tokens_of(whole) or [0]) >= 0


@fuzz
@given(
    damaged(lines(like({"model": "m", "messages": [{"role": "user", "content": "a"}]}, "tools", "input", "plugins")))
)
def test_a_tasks_model_call(content):
    with contextlib.suppress(prompts.CallRefused):
        request = prompts.parse(content)
        assert prompts.asks_for_the_web(request) in (True, False) and len(prompts.thread_of(request)) == 12
        assert parts.unpack(json.loads(parts.Parts().pack(request)), []) == request


TASK = {"id": "a", "description": "Do it.", "check": "true"}
CSV = st.lists(st.sampled_from([*ODD[4:], "a", '"', "\0"]), max_size=6).map(
    lambda cells: ("id,description,timeout,workspace,check_files,tags\n" + ",".join(cells)).encode()
)


@fuzz
@given(
    damaged(lines(like(TASK, "workspace", "timeout", "timeout_sec", "tags", "setup", "check_files", "metadata")) | CSV),
    st.sampled_from(["jsonl", "json", "csv", "tsv", "txt"]),
)
def test_task_files(content, suffix):
    with folder_with({f"tasks.{suffix}": content}) as folder:
        try:
            tasks = load_tasks(folder / f"tasks.{suffix}")
        except InputError as error:
            assert f"tasks.{suffix}".encode() in str(error).encode()
        else:
            assert all(task.id.encode() and task.description.encode() for task in tasks)


ATTEMPT = {"attempt": "a", "id": "a", "outcome": "passed", "checked": True, "started_at": "2026-01-01T00:00:00Z"}


@fuzz
@given(damaged(lines(like(ATTEMPT, *records.Attempt.model_fields))))
def test_a_runs_ledger(content):
    manifest = b'{"format": 1, "created_at": "2026-01-01T00:00:00Z", "tasks": {"a": ""}}'
    with folder_with({records.RESULTS: content, records.MANIFEST: manifest}) as folder:
        try:
            write_reports(folder)
        except InputError as error:
            assert re.search(r"results\.jsonl, line \d", str(error))


SETTINGS = {"OPENROUTER_API_KEY": "sk-or-" + "k" * 30, "OUROBOROS_MODEL": "vendor/model", "TOTAL_BUDGET": 5}
MORE_SETTINGS = """
    OPENAI_COMPATIBLE_BASE_URL OPENAI_COMPATIBLE_API_KEY OPENAI_BASE_URL ANTHROPIC_API_KEY MINIMAX_REGION
    MINIMAX_API_KEY LOCAL_MODEL_PORT USE_LOCAL_MAIN OUROBOROS_REVIEW_MODELS OUROBOROS_REVIEWER_SLOTS OUROBOROS_SUBAGENTS
"""


@fuzz
@given(damaged(like(SETTINGS, *MORE_SETTINGS.split())), st.booleans())
def test_settings_files(content, live):
    with folder_with({"settings.json": content}) as folder:
        path = folder / "settings.json"
        try:
            options = Options(from_live=path if live else None)
            plan = options.policy.plan(None if live else path, authoritative=False, expected_sha256="")
        except InputError as error:
            assert b"k" * 30 not in str(error).encode()
        else:
            assert isinstance(json.loads(plan.settings_bytes), dict)


SNAPSHOT = {"format": 1, "id": "0" * 16, "name": "n", "created": "2026-01-01T00:00:00Z"} | dict.fromkeys(
    ("head", "clone_head", "commit"), ""
)
NAMES = st.sampled_from(
    ["data/a", "data/a/b", "data/..", "data/../../x", "../x", "source/a", "data/" + "é" * 200, "data"]
)
KINDS = st.sampled_from(
    [tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE, b"x", b"L", b"S"]
)


@st.composite
def tars(draw):
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w") as tar:
        first = tarfile.TarInfo("snapshot.json")
        manifest = draw(st.just(json.dumps(SNAPSHOT).encode()) | like(SNAPSHOT))
        first.size = len(manifest)
        tar.addfile(first, io.BytesIO(manifest))
        for name in draw(st.lists(NAMES, max_size=4)):
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.mode = draw(KINDS), draw(st.sampled_from(["../..", "a", ""])), 0o6777
            fields = st.sampled_from(["mtime", "size", "path", "linkpath", "GNU.sparse.map", "GNU.sparse.size"])
            member.pax_headers = draw(st.dictionaries(fields, st.sampled_from(ODD[:3] + ODD[4:]), max_size=1))
            tar.addfile(member)
    return output.getvalue().rstrip(b"\0") + bytes(1536)


@fuzz
@given(damaged(damaged(tars()).map(lambda tar: gzip.compress(tar, 1, mtime=0))))
def test_snapshot_archives(content):
    with folder_with({"snapshot.tar.gz": content}) as folder:
        (folder / "target").mkdir()
        with contextlib.suppress(InputError), export.reading(folder / "snapshot.tar.gz") as (_, unpack):
            unpack(folder / "target")
        assert sorted(os.listdir(folder)) == ["snapshot.tar.gz", "target"]
        assert set(os.listdir(folder / "target")) <= {"data", "source"}
        for entry in Tree(folder / "target").walk():
            assert entry.is_folder or entry.is_link or (entry.is_file and not entry.stat.st_mode & 0o6002)
