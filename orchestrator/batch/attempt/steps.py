"""One attempt: environment, set-up, agent, what it left, was the test fair?, check, record."""

import logging
import shutil
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Protocol, TypeVar

from orchestrator.agent import AgentEnvironment, Assignment, Ending, Result, Session, Spent, Timeouts, ending_by
from orchestrator.batch.attempt import files
from orchestrator.batch.attempt.changes import ChangeLog, Listing, list_files
from orchestrator.batch.attempt.check.answer import judge_answer
from orchestrator.batch.attempt.check.checker import Checked, Checker
from orchestrator.batch.attempt.check.verifier import Verifier, workplace
from orchestrator.batch.attempt.fairness import Fairness, Ruling, rule
from orchestrator.batch.attempt.job import SLEPT, Job
from orchestrator.batch.attempt.patch import make_patch
from orchestrator.batch.attempt.verdict import Verdict, judge_agent, judge_both, judge_error
from orchestrator.batch.attempt.work import AgentWork, WorkNotes, changes_in, digest_of_given, digest_of_staged
from orchestrator.batch.events import LaneChanged, Notice, Phase
from orchestrator.batch.records import KEPT_WORK, SCRATCH, UNREADABLE, Attempt, Evidence, Outcome
from orchestrator.batch.tasks.harbor import HarborTask, read_task
from orchestrator.environment.task import TaskEnvironment, TaskImage, Workplace
from orchestrator.errors import BuildError, InputError, OrchestratorError, SandboxDied, SandboxError
from orchestrator.files.disk import DiskFull
from orchestrator.files.durable import sync_tree
from orchestrator.files.tree import MAX_BYTES, Tree, remove_tree
from orchestrator.network.audit import refused_hosts
from orchestrator.network.calls import usage_of
from orchestrator.options import SandboxOptions
from orchestrator.sandbox.commands import CheckImage
from orchestrator.text import one_line
from orchestrator.trajectory.atif import keep_trajectory
from orchestrator.waiting import Cancelled, cancel_on, raise_if_cancelled
from orchestrator.workspace.copy import WORKSPACES

log = logging.getLogger(__name__)
T = TypeVar("T")
_SETUP_MARK = "ORCHESTRATOR_SETUP"
# A server that one set-up has started would keep its port from the next one's.
_END_SETUP = f"grep -lsxz {_SETUP_MARK}={{}} /proc/[0-9]*/environ | cut -d/ -f3 | xargs -r kill -9"
_LONGEST_SLEEP = 5.0


@dataclass(frozen=True)
class LaneContext:
    """What a lane works with on the host where it runs. `folder` is on that host's disk, and outlives a kill."""

    index: int
    folder: Path
    tell: Callable[[LaneChanged | Notice | Spent], None]
    timeouts: Timeouts
    options: SandboxOptions

    def enter(self, phase: Phase, task_id: str = "") -> None:
        self.tell(LaneChanged(self.index, phase, task_id))

    def notice(self, text: str) -> None:
        self.tell(Notice(f"lane {self.index}: {text}"))


class Sessions(Protocol):
    """Where an attempt gets its session: a `Lane`."""

    shares_session: bool

    def prepare(self, after: str, attempt: str) -> None: ...
    def session(self) -> AbstractContextManager[Session]: ...
    def session_in(self, place: Workplace) -> AbstractContextManager[Session]: ...
    def new_log(self, environment: AgentEnvironment) -> str: ...
    def replace_session(self) -> None: ...
    def check_image(self) -> CheckImage: ...


@dataclass(frozen=True)
class _Worked:
    """The agent's part of an attempt: its verdict, the fields that it settles, and any work still to check."""

    checked: Checked
    fields: Mapping[str, Any]
    work: AgentWork | None = None


def run_attempt(job: Job, sessions: Sessions, lane: LaneContext, evidence: Path) -> Attempt:
    steps, worked = _Steps(job, sessions, lane, evidence), None
    evidence.mkdir(parents=True, exist_ok=True)
    try:
        given = steps.stage()
        worked = steps.earlier_work(given) or steps.new_work(given)
        checked = steps.check(worked.work) if worked.work else worked.checked
    except (Exception, Cancelled) as error:
        checked = Checked(steps.broken_off(error))
    verdict, clock, fields = checked.verdict, steps.clock, dict(worked.fields if worked else usage_of([]))
    if clock.slept and verdict.outcome is not Outcome.CANCELLED:
        verdict, fields = Verdict(Outcome.ERROR, SLEPT), fields | {"crashed": False}
    fields |= {"started_at": clock.started_at, "seconds": round(clock.seconds, 3), "host": socket.gethostname()}
    fields |= {"check_exit": checked.exit_code, "reward": checked.reward if verdict.outcome.scored else None}
    fields |= {"rewards": checked.rewards, "task_fault": steps.is_tasks_fault and verdict.outcome is Outcome.ERROR}
    _collect(lambda: remove_tree(steps.scratch))
    sync_tree(evidence)
    lane.enter(Phase.IDLE)
    return job.answer(lane.index, verdict.outcome, verdict.reason, **fields)


class _Steps:
    def __init__(self, job: Job, sessions: Sessions, lane: LaneContext, evidence: Path) -> None:
        self._job, self._sessions, self._lane, self._evidence = job, sessions, lane, evidence
        self.scratch = lane.folder / SCRATCH / job.attempt
        self.staged, self._work = self.scratch / "workspace", self.scratch / "work"
        self._under = f"{job.attempt}/{job.folder_name}"
        self._path = f"{WORKSPACES}/{self._under}"
        self.clock, self.is_tasks_fault = _Clock(), False
        self._harbor: HarborTask | None = None

    def stage(self) -> str:
        """Returns the digest of all that the agent is given."""
        self.keep(Evidence.TASK, (task := self._job.task).instruction)
        raise_if_cancelled()
        self.scratch.mkdir(0o700, parents=True)
        if task.folder:
            self._harbor = read_task(task.folder, task.variables)
            return ""
        return digest_of_given(task, digest_of_staged(task, files.stage(self._job, self.staged)))

    def earlier_work(self, given: str) -> _Worked | None:
        """The work that an earlier attempt has kept, if the agent would now be given the same."""
        if not (earlier := self._job.earlier):
            return None
        folder = self._evidence.with_name(earlier.attempt)
        work = AgentWork.load(folder, self.scratch / "earlier")
        if not (work and work.notes.given == given):
            if self._job.check_only:
                raise SandboxError("the kept work is damaged or no longer fits the task, so the agent must work again")
            return None
        # The record of model calls stays with the attempt that paid for them.
        for name in KEPT_WORK, Evidence.PATCH, Evidence.ANSWER, Evidence.SERVER_LOG, Evidence.SETUP_LOG:
            if file := Tree(folder).open(name):
                with file, (self._evidence / name).open("wb") as copy:
                    shutil.copyfileobj(file, copy)
        fields = usage_of([]) | earlier.model_dump(
            include={"image_id", "agent_seconds", "timed_out", "commit", "generation"}
        )
        fields |= {"work_kept": True, "work_of": earlier.work_of or earlier.attempt}
        return _Worked(Checked(Verdict(work.notes.outcome, work.notes.reason)), fields, work)

    def new_work(self, given: str) -> _Worked:
        """Have the agent work. Whatever goes wrong, what it has spent is in the answer."""
        job, task, lane, sessions = self._job, self._job.task, self._lane, self._sessions
        seconds, staging = task.timeout or lane.timeouts.timeout, self.clock.seconds
        commit, image, result, ruling, work, kept = "", "", Result(), Ruling(Fairness.UNFAIR), None, False
        sessions.prepare(job.after, job.attempt)
        self.clock = _Clock(already=staging)
        lane.enter(Phase.STARTING, task.id)
        try:
            with self._session() as session, self._tidying(environment := session.environment):
                commit = environment.head()
                image = environment.inner.service().image if isinstance(environment, TaskEnvironment) else ""
                before, began = {} if self._harbor else self._set_up(environment), time.time()
                lane.enter(Phase.WORKING, task.id)
                result = session.work(self._assignment(seconds, environment))
                self._keep_result(result, environment)
                left, unreadable = (before, "") if self._harbor else self._what_it_left(environment, before)

                limits, obstacles = _obstacles(environment, began, result)
                wrecked = bool(unreadable) or (".git/HEAD" in before and ".git/HEAD" not in left)
                ruling = rule(result, seconds, hit_a_limit=bool(limits) or wrecked)
                verdict = judge_agent(result, ruling, is_last_try=job.is_last_try)
                if ruling.fairness is not Fairness.COUNTS or self.clock.slept:
                    checked = Checked(_explained(verdict, obstacles))
                elif unreadable:
                    checked = Checked(Verdict(Outcome.FAILED, unreadable))
                elif self._harbor and isinstance(environment, TaskEnvironment):
                    checked = self._verify(self._harbor, environment, verdict, obstacles)
                else:
                    notes = WorkNotes(given=given, path=self._path, obstacles=obstacles, **verdict._asdict())
                    checked, work = Checked(verdict), AgentWork(self._work, notes)
                    kept = work.keep(self._evidence)
            if result.error or result.ending is Ending.CRASHED:
                sessions.replace_session()
        except (Exception, Cancelled) as error:
            checked, work = Checked(self.broken_off(error)), None
        fields = {"commit": commit, "agent_seconds": result.seconds, "timed_out": result.ending is Ending.OUT_OF_TIME}
        fields |= {"crashed": ruling.fairness is Fairness.CRASHED, "work_kept": kept, "image_id": image}
        return _Worked(checked, fields | usage_of(result.calls), work)

    @cancel_on(None)
    def check(self, work: AgentWork) -> Checked:
        """It runs even if the lane has been cancelled: the agent's work is paid for."""
        task, lane, verdict = self._job.task, self._lane, Verdict(work.notes.outcome, work.notes.reason)
        if not task.is_checked:
            verdict = Verdict(verdict.outcome, verdict.reason or "it has no check")
            return Checked(_explained(verdict, work.notes.obstacles))
        lane.enter(Phase.CHECKING, task.id)
        answer = Tree(self._evidence).read(Evidence.ANSWER, MAX_BYTES) or b""
        if task.is_scored_on_its_answer:
            checked = Checked(judge_answer(answer.decode(errors="replace"), task.expected))
        else:
            image = TaskImage(task.own_image, lane.options) if task.own_image else self._sessions.check_image()
            limits, home, seconds = lane.options.limits, lane.options.state.home, lane.timeouts.check_timeout
            checker = Checker(image, limits, home, seconds, self.scratch, answer)
            checked = checker.check(self._job, work, self.staged)
        return self._concluded(verdict, checked, work.notes.obstacles)

    @cancel_on(None)
    def _verify(self, task: HarborTask, live: TaskEnvironment, verdict: Verdict, obstacles: list[str]) -> Checked:
        """The check of a task folder, whose work is the container itself."""
        lane = self._lane
        lane.enter(Phase.CHECKING, self._job.task.id)
        checked = Verifier(task, lane.options, lane.timeouts.check_timeout, self.scratch).verify(live)
        self.is_tasks_fault = checked.verdict.outcome is Outcome.ERROR
        return self._concluded(verdict, checked, obstacles)

    def _concluded(self, agent: Verdict, checked: Checked, obstacles: list[str]) -> Checked:
        self.keep(Evidence.CHECK_LOG, checked.log)
        return checked._replace(verdict=_explained(judge_both(agent, checked.verdict), obstacles))

    def _session(self) -> AbstractContextManager[Session]:
        if harbor := self._harbor:
            return self._sessions.session_in(workplace(harbor, harbor.agent.user, harbor.agent.network))
        image = self._job.task.own_image
        return self._sessions.session_in(Workplace.of(image)) if image else self._sessions.session()

    def _assignment(self, seconds: float, environment: AgentEnvironment) -> Assignment:
        job, task, harbor = self._job, self._job.task, self._harbor
        attached = [f"{self._path}/{path.name}" for path in task.attachments]
        own = attached, task.server, task.is_scored_on_its_answer
        given = Assignment(job.attempt, task.instruction, self._path, seconds, job.allowance, *own)
        if not (harbor and isinstance(environment, TaskEnvironment)):
            return given
        folder = environment.inner.service().workdir
        return replace(
            given, folder=folder, has_grace=False, solution=harbor.solution, solution_env=harbor.solution_env
        )

    def _tidying(self, environment: AgentEnvironment) -> ExitStack:
        job, at_the_end = self._job, ExitStack()
        at_the_end.callback(files.discard, environment.workspaces, job.attempt)
        at_the_end.callback(_collect, lambda: self.keep(Evidence.SERVER_LOG, self._sessions.new_log(environment)))
        if job.task.setup and self._sessions.shares_session:
            at_the_end.callback(_collect, lambda: environment.exec(_END_SETUP.format(job.attempt)))
        return at_the_end

    def _keep_result(self, result: Result, environment: AgentEnvironment) -> None:
        self.keep(Evidence.ANSWER, result.answer)
        if result.error:
            self.broken_off(result.error)
        if result.calls:
            with (self._evidence / Evidence.CALLS).open("wb") as file:
                environment.calls.write(file)
        target, calls = self._evidence / Evidence.TRAJECTORY, self._evidence / Evidence.CALLS
        keep_trajectory(target, calls, result.profile, self._job.task.description)

    def _set_up(self, environment: AgentEnvironment) -> Listing:
        """Returns the workspace as the agent gets it."""
        task, workspaces = self._job.task, environment.workspaces
        self._work.mkdir()
        files.copy_in(self.staged, workspaces, self._under)
        original = list_files(workspaces, self._under)
        if isinstance(environment, TaskEnvironment):
            environment.send(self._under)
        if not task.setup:
            return original
        self._lane.enter(Phase.SETUP, task.id)
        command = ["env", f"{_SETUP_MARK}={self._job.attempt}", "bash", "-c", task.setup, "setup"]
        done = environment.exec(command, cwd=self._path, timeout=self._lane.timeouts.setup_timeout)
        self.keep(Evidence.SETUP_LOG, done.output)
        if done.timed_out:
            raise SandboxError("the set-up did not end in time")
        if done.exit_code:
            last = "".join(done.stderr.strip().splitlines()[-1:])
            raise SandboxError(one_line(f"the set-up exited {done.exit_code}{last and ': '}{last}"))
        return self._record(changes_in(self._work)[0], environment, original)

    def _record(self, changes: ChangeLog, environment: AgentEnvironment, before: Listing) -> Listing:
        if isinstance(environment, TaskEnvironment):
            environment.fetch(self._under)
        return changes.record(environment.workspaces, self._under, before)

    def _what_it_left(self, environment: AgentEnvironment, before: Listing) -> tuple[Listing, str]:
        """The workspace now, or why it cannot be read, which is the agent's doing."""
        changes = changes_in(self._work)[1]
        try:
            left = self._record(changes, environment, before)
        except DiskFull:
            raise
        except SandboxError as error:
            if isinstance(error, SandboxDied) and ending_by(error) is not Ending.AT_LIMIT:
                raise
            why = error.cause.replace(str(environment.workspaces.root), "the workspace")
            return before, one_line(f"{UNREADABLE}: {why}")
        try:
            self.keep(Evidence.PATCH, make_patch(self.staged, changes, self.scratch / "patch"))
        except (OrchestratorError, OSError) as error:
            self.keep(Evidence.PATCH, f"# No patch: {judge_error(error).reason}\n")
        return left, ""

    def keep(self, kind: Evidence, content: str | bytes) -> None:
        if content:
            with (self._evidence / kind).open("ab") as file:
                file.write(content.encode(errors="replace") if isinstance(content, str) else content)

    def broken_off(self, error: BaseException) -> Verdict:
        """Logs the error, too."""
        if isinstance(error, OrchestratorError):
            with suppress(OSError):
                self.is_tasks_fault = bool(self._job.task.folder) and isinstance(error, InputError)
                if isinstance(error, BuildError):
                    self.is_tasks_fault = bool(self._job.task.image or self._job.task.folder) and bool(error.log)
                    self.keep(Evidence.BUILD_LOG, error.log)
                self.keep(Evidence.SERVER_LOG, f"\n{error}\n")
        elif not isinstance(error, OSError | Cancelled):
            log.error("attempt %s went wrong", self._job.attempt, exc_info=error)
        return judge_error(error)


def _obstacles(environment: AgentEnvironment, since: float, result: Result) -> tuple[list[str], list[str]]:
    """The limits that it has run into; and those with the hosts that it was refused, which may explain a failure."""
    wait = 0 if result.ending is Ending.ANSWERED else 0.25
    limits = list((_collect(lambda: environment.breaches(since, wait=wait)) or {}).values())
    hosts = _collect(lambda: refused_hosts(environment.audit(), since))
    return limits, [*limits, *([f"it was refused {', '.join(hosts)}"] if hosts else [])]


def _explained(verdict: Verdict, obstacles: list[str]) -> Verdict:
    if verdict.outcome in (Outcome.PASSED, Outcome.CANCELLED):
        return verdict
    return Verdict(verdict.outcome, one_line("; ".join(filter(None, [verdict.reason, *obstacles])), 700))


def _collect(step: Callable[[], T]) -> T | None:
    """Missing evidence must neither hide the first error nor let an agent escape its score."""
    with cancel_on(None), suppress(OrchestratorError):
        return step()
    return None


class _Clock:
    def __init__(self, already: float = 0) -> None:
        self.started_at = datetime.now(UTC) - timedelta(seconds=already)
        self._wall, self._awake = time.time() - already, time.monotonic() - already

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._awake

    @property
    def slept(self) -> bool:
        """The monotonic clock stands still while the host sleeps; an agent's deadline follows the other one."""
        return time.time() - self._wall - self.seconds > _LONGEST_SLEEP
