"""A server at work on the tasks of a benchmark, in its sandbox or in a task's own image."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ParamSpec, TypeVar

from orchestrator.agent import Assignment, Budget, Models, Price, Result, Spent, Timeouts, ending_by, warn_if_it_fails
from orchestrator.environment.transfer import CopyFailed
from orchestrator.errors import InfrastructureError, LimitExceeded, OrchestratorError, SandboxDied, SandboxUnreachable
from orchestrator.network.calls import CallRecord
from orchestrator.ouroboros.api.client import Routes, RunningServer, TaskRecord, completed, has_ended, is_settled
from orchestrator.ouroboros.api.endings import classify_ending, is_reflecting
from orchestrator.ouroboros.api.state import is_idle
from orchestrator.ouroboros.api.task_fields import body_of
from orchestrator.ouroboros.boot.in_image import ImageServer
from orchestrator.ouroboros.policy.plan import Plan
from orchestrator.ouroboros.policy.providers import LOCAL
from orchestrator.ouroboros.policy.values import count, field_of
from orchestrator.ouroboros.prompts import OUROBOROS
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.text import one_line
from orchestrator.waiting import Cancelled, cancel_on, poll

_TOOLLESS_SETTING, _TOOLLESS_SECONDS = "OUROBOROS_FINALIZATION_GRACE_SEC", 120
_HEALTH_TIMEOUT = 30
_IDLE_SECONDS = 60
_FREE = Price(input=0, output=0)
P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class SessionSettings:
    """With `shared`, other tasks have drawn on the server's budget too."""

    timeouts: Timeouts
    budget: Budget
    models: Models
    on_spent: Callable[[Spent], None]
    shared: bool
    instruction_suffix: str = ""


class _Session:
    def __init__(
        self, running: Routes, calls: CallRecord, plan: Plan, attestation: Mapping[str, Any], settings: SessionSettings
    ) -> None:
        self._running, self._calls, self._plan, self._attestation = running, calls, plan, attestation
        self._settings, prices = settings, {f"{LOCAL}::*": _FREE, **settings.budget.price}
        self._prices = {model: price.model_dump() for model, price in prices.items()}
        calls.begin(settings.budget.max_cost, self._prices)

    def work(self, assignment: Assignment) -> Result:
        assignment = replace(assignment, instruction=assignment.instruction + self._settings.instruction_suffix)
        task_id, seconds = assignment.id, assignment.seconds
        toolless = count(self._plan.effective.get(_TOOLLESS_SETTING) or _TOOLLESS_SECONDS)
        body = completed(body_of(assignment, math.ceil(seconds) + toolless), self._attestation)
        began, task, at_deadline = time.monotonic(), TaskRecord(), None
        self._calls.begin(assignment.allowance, self._prices, assignment.id)
        try:
            self._running.create(body)
            if not is_settled(task := self._watch(task_id, seconds, is_settled)):
                at_deadline = self._calls.calls()
                grace = self._settings.timeouts.grace or toolless * assignment.has_grace
                task = self._watch(task_id, grace, is_settled) or task
            if not is_settled(task) and not self._running.wait_for_health(_HEALTH_TIMEOUT):
                raise SandboxUnreachable("the server stopped answering during the task")
            has_worked = any(call.answered_by for call in self._calls.calls())
            result = Result(*classify_ending(task, is_budget_shared=self._settings.shared, has_worked=has_worked))
        except (OrchestratorError, Cancelled) as error:
            result = Result(ending_by(error), one_line(getattr(error, "cause", "")), error=error)
            if isinstance(error, Cancelled):
                self._calls.forward_no_more()
        took = round(time.monotonic() - began, 3)
        with suppress(OrchestratorError, Cancelled):
            task = self._await_cost(task_id, task) if has_ended(task) else self._cancel(task_id)
        self._count_spending()
        # Until a task has ended, its result is a placeholder.
        result = replace(result, answer=field_of(task, "result") if has_ended(task) else "", seconds=took)
        version = self._attestation.get("runtime_version") or OUROBOROS.version
        result = replace(result, profile=OUROBOROS._replace(version=version))
        return replace(result, models=self._settings.models, calls=self._calls.calls(), calls_at_deadline=at_deadline)

    def close(self) -> None:
        with suppress(OSError):
            self._calls.forward_no_more()
            self._count_spending()

    def _count_spending(self) -> None:
        for call in self._calls.read():
            self._settings.on_spent(Spent.on(call))

    def _counting(self, probe: Callable[P, T]) -> Callable[P, T]:
        """`probe`, and spending is reported each time that it is called."""

        def look(*arguments: P.args, **keywords: P.kwargs) -> T:
            self._count_spending()
            return probe(*arguments, **keywords)

        return look

    def _watch(self, task_id: str, timeout: float, until: Callable[[TaskRecord], bool]) -> TaskRecord:
        return self._running.watch(task_id, timeout, self._counting(until))

    @cancel_on(None)
    def _cancel(self, task_id: str) -> TaskRecord:
        return self._running.cancel(task_id)

    def _await_cost(self, task_id: str, task: TaskRecord) -> TaskRecord:
        def is_final(task: TaskRecord) -> bool:
            return not (self._calls.has_open_calls or is_reflecting(task))

        return task if is_final(task) else self._watch(task_id, self._settings.timeouts.cost_wait, is_final)


class OuroborosSession(_Session):
    _running: RunningServer

    def __init__(
        self, server: IsolatedServer, settings: SessionSettings, release: Callable[[IsolatedServer], None]
    ) -> None:
        super().__init__(RunningServer(server.handle), server.handle.calls, server.plan, server.attestation, settings)
        self.server, self.environment, self._release = server, server.handle, release

    def is_reusable(self) -> bool:
        with suppress(InfrastructureError):
            return bool(poll(self._counting(lambda: is_idle(self._running.state()) or None), _IDLE_SECONDS))
        return False

    def close(self) -> None:
        super().close()
        self._release(self.server)


class ImageSession(_Session):
    """It takes one task, after which its server is gone. `keep` is then given the server, to save its data root."""

    def __init__(
        self, server: ImageServer, settings: SessionSettings, keep: Callable[[ImageServer], None] | None = None
    ) -> None:
        environment, plan = server.environment, server.template.plan
        super().__init__(Routes(server), environment.calls, plan, server.attestation, settings)
        self._server, self.environment, self._keep = server, environment, keep

    def work(self, assignment: Assignment) -> Result:
        folder = self._server.make_workspace(assignment.folder)
        result = super().work(replace(assignment, folder=folder))
        # If the agent has wrecked its container or its data root, its lineage stays as it was.
        with cancel_on(None), suppress(SandboxDied, CopyFailed, LimitExceeded):
            self._server.kill()
            self._server.tidy_workspace(folder)
            if self._keep:
                self._keep(self._server)
        return result

    def is_reusable(self) -> bool:
        return False

    def close(self) -> None:
        super().close()
        warn_if_it_fails(self.environment.inner.stop)
