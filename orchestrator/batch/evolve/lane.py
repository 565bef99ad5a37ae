"""A lane with one evolving server, its lineage, which learns only from attempts that were scored."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from orchestrator.agent import Session
from orchestrator.batch.attempt.job import Answer, Finish, Job, Work
from orchestrator.batch.attempt.lane import Lane, SharedLane
from orchestrator.batch.attempt.steps import LaneContext
from orchestrator.batch.attempt.verdict import judge_error
from orchestrator.batch.events import Phase
from orchestrator.batch.evolve.backup import BUNDLE, ROLLBACKS, Backup, Remote
from orchestrator.batch.evolve.checkpoint import Checkpoint
from orchestrator.batch.evolve.generations import Generations
from orchestrator.batch.records import Attempt, Outcome
from orchestrator.environment.task import Workplace
from orchestrator.errors import DataRootError, InputError, OrchestratorError, SandboxDied, SandboxError
from orchestrator.files.tree import Tree, remove_tree
from orchestrator.ouroboros.evolving import EvolvingAgent, EvolvingSession
from orchestrator.sandbox.commits import at_once
from orchestrator.snapshots.snapshot import Snapshot
from orchestrator.waiting import Cancelled


class EvolvingLane(SharedLane):
    _agent: EvolvingAgent
    _session: EvolvingSession | None

    def __init__(
        self, context: LaneContext, agent: EvolvingAgent, remote: Remote | None, *, has_held_out: bool
    ) -> None:
        super().__init__(context, agent)
        self._generations = Generations(context.folder, context.index)
        self._checkpoint = Checkpoint(self._generations.lineage)
        self._backup = remote and Backup(self._generations, remote)
        self._has_held_out = has_held_out
        self._generation: int | None = None
        self._announced = 0

    def do(self, work: Work, evidence: Path) -> Answer:
        self._generation = None
        if self._backup:
            self._backup.fetch(work.against if isinstance(work, Job) else None)
        if isinstance(work, Job) and work.against is not None:
            return Lane(self.context, self._agent.fixed_at(self._generations.path(work.against))).do(work, evidence)
        if isinstance(work, Job) and work.replaces:
            # A score changes nothing that the lineage has learned.
            return Lane(self.context, self._agent).do(work, evidence)
        answer = super().do(work, evidence) if isinstance(work, Job) else self._finish(work)
        # Kept work may be scored later, on another worker, and the lineage then goes on from this state.
        if self._backup and (answer.outcome.scored or (isinstance(answer, Attempt) and answer.work_kept)):
            try:
                self._backup.store(self._session.environment.while_paused if self._session else at_once)
            except SandboxDied:
                # Of the cycle that has followed the task, which is no reason to lose the task's score.
                self._backup.store(at_once)
        if isinstance(answer, Attempt) and not answer.work_of:
            return answer.model_copy(update={"generation": self._generation})
        return answer

    def prepare(self, after: str, attempt: str) -> None:
        checkpoint, latest = self._checkpoint, self._checkpoint.attempt
        if after and not latest:
            raise SandboxError(f"the lineage's state is missing from {checkpoint.folder}")
        if latest != after or not checkpoint.data_root.exists():
            # Or the task would be scored by a server that remembers it, and may have evolved from it.
            self._close_session()
            checkpoint.restore()
        if not (latest or self._session) and self._agent.snapshot:
            checkpoint.refill(self._agent.snapshot.restore)
        session, generation = self._working_session(after)
        checkpoint.save(attempt, session.environment.while_paused)
        if self._backup and not self._generations.path(generation).exists():
            # Its record is of the changes since that one.
            self._backup.fetch(self._generations.before(generation))
        try:
            # After the copy, so that no crash can take the lineage back to before a generation that has been kept.
            self._generations.keep(generation, session.server, session.changes, after)
        except DataRootError as error:
            # It holds a secret that the caller has let in, and no later try would differ.
            if self._has_held_out:
                raise
            self.context.notice(f"generation {generation} has no snapshot: {error.cause}")
        if self._backup:
            self._backup.store()
        self._generation = generation

    @contextmanager
    def session_in(self, place: Workplace) -> Iterator[Session]:
        self._close_session()
        checkpoint = self._checkpoint
        with closing(
            self._agent.resume_in(place, checkpoint.data_root, self.context.tell, checkpoint.refill)
        ) as session:
            yield session

    def close(self) -> None:
        """Let the lineage end its last cycle, unless the lane is cancelled."""
        try:
            with suppress(Cancelled):
                if self._session:
                    self._await_quiet(self._session)
        except OrchestratorError as error:
            self.context.notice(error.cause)
        finally:
            self._close_session()
            self.context.enter(Phase.IDLE)
        if self._backup:
            self._backup.store(at_once)
            remove_tree(self._generations.lineage)

    def _finish(self, finish: Finish) -> Answer:
        """End the last cycle, and keep the generation that it has made."""
        try:
            self.prepare(finish.after, secrets.token_hex(8))
            return finish.answer(self.context.index, Outcome.COMPLETED)
        except (OrchestratorError, OSError, Cancelled) as error:
            return finish.answer(self.context.index, *judge_error(error))
        finally:
            self._close_session()
            self.context.enter(Phase.IDLE)

    def _working_session(self, after: str) -> tuple[EvolvingSession, int]:
        """A quiet server and its generation. One that has failed gets a new sandbox before it is given up."""
        for is_last_try in False, True:
            try:
                return self._quiet_session()
            except OrchestratorError as error:
                if not (self._checkpoint.latest and self._agent.can_be_to_blame(error)):
                    raise
                self._close_session()
                if is_last_try:
                    self._roll_back(error, after)
                else:
                    self.context.notice(f"starting the server again: {error.cause}")
        return self._quiet_session()

    def _quiet_session(self) -> tuple[EvolvingSession, int]:
        self._session = session = self._session or self._agent.resume(self._checkpoint.data_root, self.context.tell)
        return session, self._await_quiet(session)

    def _roll_back(self, failure: OrchestratorError, after: str) -> None:
        data = Tree(self._checkpoint.data_root)
        if not (state := self._agent.last_that_boots(data.root, self._earlier_copies())):
            raise failure
        record = state.rollback(data, failure).model_copy(update={"after": after})
        record.append_to(Tree(self._generations.lineage), ROLLBACKS)
        if state.fill:
            self._checkpoint.refill(partial(state.write, failed=data))
        else:
            state.apply(data)
        self._announced = -1
        self.context.notice(f"{record.commit[:12] or 'the server'} does not boot ({failure.cause}); see {ROLLBACKS}")

    def _earlier_copies(self) -> Iterator[Callable[[Path], object]]:
        yield self._checkpoint.write_to
        for number in reversed(self._generations.numbers()):
            if self._backup:
                self._backup.fetch(number)
            yield Snapshot.open(self._generations.path(number), self._agent.template.inputs.options).copy_data

    def _await_quiet(self, session: EvolvingSession) -> int:
        self.context.enter(Phase.EVOLVING)
        if (generation := session.await_quiet()) > self._announced:
            self._announced = generation
            self.context.notice(f"generation {generation} is {session.server.head()[:12]}")
            # A lineage that is back at its first commit may have nothing else.
            with suppress(InputError):
                session.server.export_bundle(self._checkpoint.folder / BUNDLE)
        return generation
