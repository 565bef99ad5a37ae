"""A lane makes one attempt at a time. Its kind decides which session each attempt gets."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from orchestrator.agent import Agent, AgentEnvironment, Session
from orchestrator.batch.attempt.job import Answer, Job, Work
from orchestrator.batch.attempt.steps import LaneContext, run_attempt
from orchestrator.batch.records import Outcome
from orchestrator.environment.task import Workplace
from orchestrator.sandbox.commands import CheckImage
from orchestrator.waiting import cancel_on

_LOG_LINES = 20_000
_LOG_MARK = 4096


class Lane:
    """Gives each task a new session."""

    shares_session = False

    def __init__(self, context: LaneContext, agent: Agent) -> None:
        self.context, self._agent = context, agent
        self._session: Session | None = None
        self._log_seen = ""

    def do(self, work: Work, evidence: Path) -> Answer:
        """Whatever goes wrong is an outcome. An attempt leaves its files in a folder of its own under `evidence`."""
        if not isinstance(work, Job):
            return work.answer(self.context.index, Outcome.COMPLETED)
        attempt = run_attempt(work, self, self.context, evidence / work.attempt)
        if not attempt.outcome.scored:
            self._close_session()
        return attempt

    def prepare(self, after: str, attempt: str) -> None:
        """Do what belongs between two attempts, and to the time of neither."""

    @contextmanager
    def session(self) -> Iterator[Session]:
        self._session = self._agent.open(self.context.tell)
        try:
            yield self._session
        finally:
            self._close_session()

    @contextmanager
    def session_in(self, place: Workplace) -> Iterator[Session]:
        self._log_seen = ""
        with closing(self._agent.open_in(place, self.context.tell)) as session:
            yield session

    def check_image(self) -> CheckImage:
        return self._agent.check_image()

    def replace_session(self) -> None:
        self._close_session()

    def new_log(self, environment: AgentEnvironment) -> str:
        """Its output since the last call."""
        log = environment.logs(_LOG_LINES)
        new = log.partition(self._log_seen)[2] if self._log_seen and self._log_seen in log else log
        self._log_seen = log[-_LOG_MARK:]
        return new

    def close(self) -> None:
        self._close_session()

    def _close_session(self) -> None:
        session, self._session, self._log_seen = self._session, None, ""
        if session:
            with cancel_on(None):
                session.close()


class SharedLane(Lane):
    """Gives every task the same session, and replaces one that has died or stays busy."""

    shares_session = True

    def prepare(self, after: str, attempt: str) -> None:
        if self._session and not self._session.is_reusable():
            self._close_session()

    @contextmanager
    def session(self) -> Iterator[Session]:
        self._session = self._session or self._agent.open(self.context.tell, shared=True)
        yield self._session
