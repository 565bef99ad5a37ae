"""Ouroboros as an agent that evolves between the tasks of a benchmark."""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.agent import Assignment, Budget, Result, Spent, Timeouts
from orchestrator.environment.task import Workplace
from orchestrator.errors import NotReady, OrchestratorError, SettingsError
from orchestrator.files.locks import private_folder, scratch_folder
from orchestrator.files.tree import Tree
from orchestrator.network.calls import usage_of
from orchestrator.ouroboros.agent import OuroborosAgent
from orchestrator.ouroboros.api.state import is_idle, supervisor_state_is_ready
from orchestrator.ouroboros.boot.inputs import LAYOUT
from orchestrator.ouroboros.boot.template import EVOLUTION, Template
from orchestrator.ouroboros.evolution.campaign import (
    CAMPAIGN,
    NO_CHAT_TURN,
    STATE,
    absorbed_cycles_done,
    end_requested_cycle,
    read_state,
)
from orchestrator.ouroboros.evolution.chat_turn import RestartWatcher, claim_restart_marker
from orchestrator.ouroboros.evolution.cycles import CycleStartMonitor, Observation
from orchestrator.ouroboros.evolution.history import changes_between
from orchestrator.ouroboros.evolution.owner_state import seed_owner_state
from orchestrator.ouroboros.policy.plan import Plan
from orchestrator.ouroboros.policy.values import field_of, is_on, text
from orchestrator.ouroboros.rollback import EarlierState, first_that_boots, is_boot_failure
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.ouroboros.session import ImageSession, OuroborosSession, SessionSettings
from orchestrator.sandbox.data_root import check_out, commit_at, drop_edits, head
from orchestrator.sandbox.spec import DATA
from orchestrator.snapshots.snapshot import Snapshot
from orchestrator.text import one_line
from orchestrator.waiting import poll

# As long as a start may take. A restart includes an install, to which the server gives 120 s.
RESTART_SECONDS = 180.0


class CycleNotFinished(NotReady):
    """The server is healthy, but a cycle has timed out or cannot start. A rollback would not help."""


class EvolvingAgent(OuroborosAgent):
    def __init__(self, template: Template, timeouts: Timeouts, budget: Budget) -> None:
        super().__init__(template, timeouts, budget)
        options = template.inputs.options
        options = options.replace(set={**options.policy.set, EVOLUTION: "false"})
        self._plan_without_evolution = replace(template.inputs, options=options).plan()
        self.snapshot = template.inputs.snapshot

    @classmethod
    def _check(cls, plan: Plan, budget: Budget) -> None:
        super()._check(plan, budget)
        if not is_on(plan.effective.get(EVOLUTION)):
            raise SettingsError("these settings turn evolution off", hint=f"--set {EVOLUTION}=true")
        for name, off, on in (("RUNTIME_MODE", "light", "advanced"), ("POST_TASK_EVOLUTION_CADENCE", "off", "llm")):
            if text(plan.effective.get(f"OUROBOROS_{name}")).lower() == off:
                raise SettingsError(f"OUROBOROS_{name}={off} turns evolution off", hint=f"--set OUROBOROS_{name}={on}")

    def fixed_at(self, snapshot: Path) -> OuroborosAgent:
        """The agent as one of its snapshots has it, with evolution off."""
        inputs = replace(self.template.inputs, source=Snapshot.open(snapshot, self.template.inputs.options))
        template = replace(self.template, inputs=inputs, plan=self._plan_without_evolution)
        return OuroborosAgent(template, self.timeouts, self.budget)

    def resume(self, data_root: Path, on_spent: Callable[[Spent], None]) -> "EvolvingSession":
        """A session that keeps its state in `data_root`, and continues from what is there."""
        data_root.mkdir(parents=True, exist_ok=True)
        data = Tree(data_root)
        # A snapshot may come from a server that had no owner. A new data root is seeded as the server starts.
        if data.exists(STATE):
            seed_owner_state(data_root)
        data.write(NO_CHAT_TURN, b"")
        claim_restart_marker(data)
        # What an interrupted cycle left uncommitted belongs to no generation.
        drop_edits(data)
        # A boot absorbs what such a cycle had committed, but would then start a second cycle.
        if commit := _of_open_cycle(data_root, "commit_sha"):
            end_requested_cycle(data)
            # After a failed import the server may move to its stable branch, which is not the last generation.
            if commit == commit_at(data, f"refs/heads/{LAYOUT.branch}") != head(data):
                check_out(data, LAYOUT.branch, commit)
        # A boot abandons a cycle that has not recorded its commit, and the next cycle would build on that commit.
        elif (base := _of_open_cycle(data_root, "base_head")) not in ("", head(data)):
            check_out(data, LAYOUT.branch, base)
        server = IsolatedServer.of(self.pinned, data_root).start()
        return EvolvingSession(server, self.session_settings(on_spent, shared=True), self.release)

    def resume_in(
        self,
        place: Workplace,
        data_root: Path,
        on_spent: Callable[[Spent], None],
        refill: Callable[[Callable[[Tree], object]], None],
    ) -> ImageSession:
        """For one task in its own image, on a copy of `data_root`. `refill` puts the copy back when the task has ended.

        The cycle that the task asks for is left to the next `resume`, so it sees neither that image nor its tests.
        """
        Tree(data_root).write(NO_CHAT_TURN, b"")
        server, settings = self.start_in(place, data_root), self.session_settings(on_spent, shared=True)
        return ImageSession(server, settings, lambda ended: refill(lambda data: ended.save_data(data.root)))

    @staticmethod
    def can_be_to_blame(error: OrchestratorError) -> bool:
        """Whether an error of `resume` or `await_quiet` can come from what the server has made of itself."""
        return is_boot_failure(error) and not isinstance(error, CycleNotFinished)

    def last_that_boots(self, data_root: Path, copies: Iterable[Callable[[Path], object]]) -> EarlierState | None:
        """`copies` write the data root's earlier states, newest first. Old code with today's data is preferred."""
        server = IsolatedServer.of(self.pinned, data_root)
        return first_that_boots(server, self._earlier_states(data_root, copies))

    def _earlier_states(self, root: Path, copies: Iterable[Callable[[Path], object]]) -> Iterator[EarlierState]:
        tried, newest = set(), None
        for fill in copies:
            with scratch_folder(private_folder(self.template.inputs.options.state.home, "scratch")) as copy:
                fill(copy)
                commit, cycles = head(Tree(copy)), absorbed_cycles_done(copy)
            if not newest:
                newest = commit, cycles
                # It may have absorbed a cycle since that copy.
                if (base := _of_open_cycle(root, "base_head")) not in ("", commit):
                    yield EarlierState(base, generation=max(cycles, absorbed_cycles_done(root)))
            # A generation's number never comes to stand for other code.
            generation = newest[1] + (commit != newest[0])
            if commit not in tried:
                tried.add(commit)
                yield EarlierState(commit, generation=generation)
            yield EarlierState(commit, fill, generation)


def _of_open_cycle(data_root: Path, field: str) -> str:
    commit = field_of(read_state(data_root, CAMPAIGN), "active_transaction", field)
    return commit if re.fullmatch(r"[0-9a-f]{40}", commit) else ""


class EvolvingSession(OuroborosSession):
    _stalled_since: float | None = None
    _start_monitor: CycleStartMonitor
    # The calls that the last task has been charged for; None before the first.
    _charged: frozenset[int] | None = None

    def __init__(
        self, server: IsolatedServer, settings: SessionSettings, release: Callable[[IsolatedServer], None]
    ) -> None:
        super().__init__(server, settings, release)
        self._restart_watcher = RestartWatcher(self.environment.data)

    def close(self) -> None:
        self._restart_watcher.close()
        super().close()

    def work(self, assignment: Assignment) -> Result:
        result = super().work(assignment)
        self._charged = frozenset(call.call for call in result.calls if call.status is not None)
        return result

    def changes(self, parent: str, commit: str) -> tuple[dict[str, Any], bytes]:
        """What the cycles since the last task have changed and cost. Those of an earlier session are not counted."""
        fields, diff = changes_between(self.environment, parent, commit)
        self._count_spending()
        used = usage_of([call for call in self._calls.calls() if call.call not in (self._charged or ())])
        is_final = used["cost_final"] and self._charged is not None
        return fields | {"cost_usd": used["cost_usd"], "cost_final": is_final}, diff

    def await_quiet(self) -> int:
        """Wait until no cycle is running or on its way, and return how many have been absorbed.

        The decision to evolve is made before a workspace task ends, so a quiet server is proof that none is coming.
        """
        limit = self._settings.timeouts.evolve_timeout
        self._start_monitor = CycleStartMonitor()
        # One look is several reads, between which a cycle can pass from one sign to the next.
        if not poll(self._counting(lambda: (self._is_quiet() and self._is_quiet()) or None), limit, shortest=0.1):
            raise CycleNotFinished(f"an evolution cycle did not end within {limit:g} s", hint="--evolve-timeout")
        return absorbed_cycles_done(self.server.data_root)

    def _is_quiet(self) -> bool:
        seen, data = Observation.of(self._running), self.environment.data
        # In the middle of a boot, Ouroboros v7 would take a new flag for a restart that is still to come.
        if supervisor_state_is_ready(seen.state) and not data.exists(NO_CHAT_TURN):
            # The server has removed it, and in a virtual machine might not see one that the host has made again.
            self.environment.exec(["touch", f"{DATA}/{NO_CHAT_TURN}"])
        if seen.is_quiet and seen.in_cycle:
            reason = one_line(str(seen.campaign.get("pause_reason") or seen.campaign.get("status")))
            raise self.environment.explain(NotReady(f"the campaign stopped in the middle of a cycle: {reason}"))
        if self._start_monitor.is_blocked(seen):
            raise self.environment.explain(CycleNotFinished(f"an evolution cycle cannot start: {seen.server_reason}"))
        if supervisor_state_is_ready(seen.state) and not (seen.in_cycle and is_idle(seen.state)):
            self._stalled_since = None
        elif self._stalled_since is None:
            self._stalled_since = time.monotonic()
        elif time.monotonic() > self._stalled_since + RESTART_SECONDS:
            cause = f"the server did not restart within {RESTART_SECONDS:g} s"
            raise self.environment.explain(NotReady(cause, details={"evolution": seen.server_reason}))
        return seen.is_quiet
