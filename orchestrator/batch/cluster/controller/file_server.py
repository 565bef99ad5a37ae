"""The controller's side of moving files: what workers may fetch, and where what they send may go."""

import re
import secrets
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import IO

from orchestrator.batch.attempt.files import add_check_files
from orchestrator.batch.attempt.job import Job
from orchestrator.batch.cluster.messages import CodeUnderTest, Fetch, LookUp, Store, TaskFileNames
from orchestrator.batch.cluster.transfer import CHUNK, SENT_WHOLE, pack, stage_whole, unpack
from orchestrator.batch.evolve.backup import RECORDS, LineagePart, leaving_out
from orchestrator.batch.evolve.checkpoint import CHUNKED, DATA_ROOT, SPARE, Checkpoint, chunks_of
from orchestrator.batch.evolve.generations import Generations
from orchestrator.batch.lineages import GENERATIONS, LINEAGES
from orchestrator.batch.records import ATTEMPTS, KEPT_WORK, SCRATCH, Evidence
from orchestrator.batch.tasks.paths import paths_of
from orchestrator.errors import InputError, LimitExceeded, SandboxError
from orchestrator.files.digest import digest
from orchestrator.files.disk import require_room
from orchestrator.files.durable import sync, sync_tree
from orchestrator.files.tree import MAX_BYTES, Tree, remove_tree
from orchestrator.image.clone.source import Untracked, open_source
from orchestrator.ouroboros.boot.inputs import require_server
from orchestrator.snapshots import chunks
from orchestrator.snapshots.manifest import SnapshotManifest
from orchestrator.snapshots.snapshot import is_snapshot
from orchestrator.text import one_line
from orchestrator.workspace.repository import git_paths, give_repository
from orchestrator.workspace.rules import is_git_name

MAX_EVIDENCE = 1 << 30
# What is sent for a lineage's own folder has only the files that lie directly in it.
_LINEAGE_PART = re.compile(
    rf"(/{DATA_ROOT}|/before\.\d{{1,9}}\.[0-9a-z-]{{1,64}}\{CHUNKED}|/{GENERATIONS}/\d{{1,9}})?", re.ASCII
)
_SENT_LATER = (DATA_ROOT, f"{SPARE}.*", f"{GENERATIONS}/{SPARE}.*", f"{GENERATIONS}/*/*")
_EVIDENCE = re.compile(rf"{ATTEMPTS}/[0-9a-z-]{{1,64}}")
Filler = Callable[[Path], None]


class FileServer:
    """Folders are named for their content. Each is packed anew when a host asks, so none takes up the disk for long."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self._names: dict[object, str] = {}
        self._makers: dict[str, Callable[[], IO[bytes]]] = {}
        self.locks: defaultdict[object, threading.Lock] = defaultdict(threading.Lock)

    def offer_code(self, clone: Path, untracked: Untracked, withheld: tuple[Path, ...]) -> CodeUnderTest:
        """The server under test as it stands now, with nothing of its clone's remotes, settings or hooks."""
        if is_snapshot(clone):
            name = f"snapshot-{SnapshotManifest.load(clone).id}"
            self._makers[name] = partial(pack, clone, self.scratch)
            return CodeUnderTest(name)
        objects = self.scratch / "source"
        with open_source(clone, untracked, withheld) as source:
            source.check_content(withheld)
            require_server(clone, has_server=source.read("server.py") is not None)
            source.write_objects(objects, source.commit)
        name = f"{source.head}-{source.commit}"
        self._makers[name] = partial(pack, objects, self.scratch)
        return CodeUnderTest(name, source.head, source.commit)

    def look_up(self, job: Job) -> TaskFileNames:
        task, workspace, checks = job.task, "", ""
        if task.workspace:
            workspace = self._offer((task.workspace, job.hidden), partial(_fill_workspace, task.workspace, job.hidden))
        if task.check_files:
            places = tuple((path, task.place_of(path)) for path in task.check_files)
            checks = self._offer(places, partial(add_check_files, task))
        others = {each: self._offer(each, partial(stage_whole, each.path)) for each in paths_of(task, *SENT_WHOLE)}
        return TaskFileNames(workspace, checks, others)

    def make(self, name: str) -> IO[bytes]:
        return self._makers[name]()

    def _offer(self, key: object, fill: Filler) -> str:
        def make(name: str) -> IO[bytes]:
            with self._staged(fill) as stage:
                if digest(stage, modes=True) != name:
                    self._names = {key: other for key, other in self._names.items() if other != name}
                    raise InputError("the task's files have changed since the run began")
                return pack(stage, self.scratch)

        with self.locks[key]:
            if not (name := self._names.get(key)):
                with self._staged(fill) as stage:
                    name = self._names[key] = digest(stage, modes=True)
                self._makers[name] = partial(make, name)
            return name

    @contextmanager
    def _staged(self, fill: Filler) -> Iterator[Path]:
        stage = Path(tempfile.mkdtemp(dir=self.scratch))
        try:
            fill(stage)
            yield stage
        finally:
            remove_tree(stage)


def _fill_workspace(origin: Path, hidden: tuple[str, ...], stage: Path) -> None:
    """What a sandbox would get of it. A repository's own settings stay behind: a remote's URL may hold a token."""
    left_out = {*hidden, *git_paths(origin)[0]}
    Tree(origin).copy_to(Tree(stage), skip=lambda entry: entry.path in left_out or is_git_name(entry.name))
    if not hidden and (origin / ".git").exists():
        give_repository(stage, origin)


class Transfers:
    """Those of one link, on any thread. After `close`, nothing more of it reaches the run folder."""

    def __init__(self, files: FileServer) -> None:
        self._files = files
        self._open: dict[object, IO[bytes]] = {}
        self._closed = False

    def close(self) -> None:
        self._closed = True
        for packed in list(self._open.values()):
            packed.close()

    def answer(self, request: LookUp | Fetch | Store, run: Path, attempt: str) -> object:
        """`attempt` is what the lane of a `Store` is working on."""
        match request:
            case LookUp(job):
                return self._files.look_up(job)
            case Fetch(what, offset):
                return self._fetch(what, offset, run)
            case Store():
                self._store(request, run, attempt)
        return None

    def _fetch(self, what: str | LineagePart, offset: int, run: Path) -> bytes:
        if what not in self._open:
            self._open[what] = self._pack(what, run)
        self._open[what].seek(offset)
        chunk = self._open[what].read(CHUNK)
        if len(chunk) < CHUNK:
            self._open.pop(what).close()
        return chunk

    def _pack(self, what: str | LineagePart, run: Path) -> IO[bytes]:
        if isinstance(what, LineagePart):
            return self._lineage(what, run)
        return pack(run / what, self._files.scratch) if _EVIDENCE.fullmatch(what) else self._files.make(what)

    def _lineage(self, asked: LineagePart, run: Path) -> IO[bytes]:
        generations, scratch = Generations(run, asked.lane), self._files.scratch
        checkpoint = Checkpoint(generations.lineage)
        with self._files.locks[asked.lane]:
            if asked.part is None:
                return pack(generations.lineage, scratch, lambda e: any(fnmatchcase(e.path, p) for p in _SENT_LATER))
            latest = checkpoint.latest
            known = chunks_of(latest) if latest and latest.name == asked.checkpoint else ()
            if isinstance(asked.part, int):
                return pack(generations.path(asked.part), scratch, leaving_out(known, packs=asked.has_packs))
            with checkpoint.spare() as copy:
                if checkpoint.data_root.exists():
                    checkpoint.copy(Tree(checkpoint.data_root, unlock=True), copy)
                return pack(copy, scratch, leaving_out(known))

    def _store(self, request: Store, run: Path, attempt: str) -> None:
        lane, place, lineage = request.lane, request.place, f"{LINEAGES}/{request.lane}"
        is_evidence = bool(attempt) and place == f"{ATTEMPTS}/{attempt}"
        if not (is_evidence or (place.startswith(lineage) and _LINEAGE_PART.fullmatch(place, len(lineage)))):
            raise SandboxError(f"lane {lane} may not write {one_line(place)}")
        limit, scratch = MAX_EVIDENCE if is_evidence else MAX_BYTES, run / SCRATCH
        scratch.mkdir(exist_ok=True)
        with ExitStack() as stack:
            packed = self._open.pop((lane, place), None) or tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
            stack.callback(packed.close)
            if packed.tell() + len(request.chunk) > limit:
                raise LimitExceeded(f"{place} is over the limit of {limit:,} bytes")
            require_room(scratch, packed.tell() + 2 * len(request.chunk))
            packed.write(request.chunk)
            if len(request.chunk) == CHUNK:
                self._open[lane, place] = packed
                stack.pop_all()
                return
            draft = scratch / secrets.token_hex(8)
            stack.callback(remove_tree, draft)
            unpack(packed, draft, limit=limit)
            if is_evidence or place == lineage:
                _require_plain_files(draft, is_evidence)
            elif place.startswith(f"{lineage}/{GENERATIONS}"):
                Generations(run, lane).complete(draft)
            else:
                Checkpoint(run / lineage).complete(draft)
            if place == f"{lineage}/{DATA_ROOT}":
                copy, draft = draft, draft.with_suffix(".files")
                stack.callback(remove_tree, draft)
                chunks.restore(copy, draft)
            sync_tree(draft)
            with self._files.locks[lane]:
                if not self._closed:
                    _install(draft, run / place, merge=place == lineage)
                    if not is_evidence:
                        Checkpoint(run / lineage).tidy()


def _require_plain_files(folder: Path, is_evidence: bool) -> None:
    """Reports read these by name, so none may be a link."""
    for entry in Tree(folder).walk():
        if not (entry.is_file and entry.path in ((*Evidence, KEPT_WORK) if is_evidence else RECORDS)):
            raise SandboxError(f"a worker sent {one_line(entry.path)}, which has no place in a run folder")


def _install(draft: Path, target: Path, *, merge: bool) -> None:
    (target if merge else target.parent).mkdir(parents=True, exist_ok=True)
    if merge:
        for file in draft.iterdir():
            file.replace(target / file.name)
    else:
        old = draft.with_suffix(".old")
        if target.exists():
            target.rename(old)
        draft.rename(target)
        remove_tree(old)
    sync(target if merge else target.parent)
