"""Ouroboros as the agent of a benchmark."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from orchestrator.agent import Budget, Models, Spent, Timeouts, warn_if_it_fails
from orchestrator.environment.task import TaskEnvironment, Workplace
from orchestrator.errors import OrchestratorError
from orchestrator.image.build import helper_images
from orchestrator.ouroboros.boot.in_image import ImageServer, additions
from orchestrator.ouroboros.boot.inputs import Inputs
from orchestrator.ouroboros.boot.template import Template
from orchestrator.ouroboros.policy import models
from orchestrator.ouroboros.policy.owner_secrets import MCP_SERVERS
from orchestrator.ouroboros.policy.plan import Plan
from orchestrator.ouroboros.policy.secrets import without_secrets
from orchestrator.ouroboros.policy.settings import fingerprint
from orchestrator.ouroboros.policy.values import unpacked
from orchestrator.ouroboros.presets import get_instruction_suffix
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.ouroboros.session import ImageSession, OuroborosSession, SessionSettings
from orchestrator.pool import Pool
from orchestrator.sandbox.commands import CheckImage
from orchestrator.sandbox.limits import how_many_fit_in_memory
from orchestrator.text import portless

_BOOT_SECONDS = 180


class OuroborosAgent:
    def __init__(self, template: Template, timeouts: Timeouts, budget: Budget) -> None:
        """`template` is as the user gave it. The servers get `pinned`, whose models the checkout has resolved."""
        self.template, self.timeouts, self.budget = template, timeouts, budget
        resolved = template.resolve()
        plan = resolved.plan if models.has_named_fallback(template.plan) else models.disable_fallback(resolved.plan)
        if budget.max_cost:
            models.require_prices(plan, budget.price)
        self.models = Models(
            models.get_main_model(plan), models.get_fallback_models(plan), models.get_callable_models(plan)
        )
        self.pinned = replace(resolved, plan=plan, for_a_run=True)
        self._pool: Pool[IsolatedServer] | None = None
        self._instruction_suffix = get_instruction_suffix(template.inputs.options.policy.preset)

    @classmethod
    def prepare(cls, inputs: Inputs, timeouts: Timeouts, budget: Budget) -> Self:
        """Check the settings, then build the images."""
        cls._check(plan := inputs.plan(), budget)
        template = Template(inputs, plan, inputs.build_image(plan))
        helper_images(inputs.options)
        return cls(template, timeouts, budget)

    @classmethod
    def _check(cls, plan: Plan, budget: Budget) -> None:
        if budget.max_cost:
            models.require_prices(plan, budget.price)

    def describe(self) -> dict[str, Any]:
        """A variable's value is kept only as a digest."""
        described = self.template.describe()
        described["model"] = self.models.main
        described["grants"] = dict(self.pinned.plan.grants)
        described["conditions"] = {
            f"env {name}": fingerprint(portless(value))
            for name, value in without_secrets(self.template.plan.env).items()
            # This differs from one machine to the next, and is the only host variable that passes unasked.
            if name != "TZ"
        }
        if self._instruction_suffix:
            described["conditions"]["instruction suffix"] = self._instruction_suffix
        plan = self.template.plan
        if plan.settings.get(MCP_SERVERS) and MCP_SERVERS not in plan.allowed_secrets:
            rows = json.dumps(unpacked(plan.settings[MCP_SERVERS]), sort_keys=True)
            described["conditions"]["mcp_servers"] = fingerprint(portless(rows))
        if snapshot := self.template.inputs.snapshot:
            described["snapshot"]["sha256"] = snapshot.digest()
        return described

    def check_image(self) -> CheckImage:
        return self.template.check_image()

    @contextmanager
    def start_ahead(self, lanes: int, total: int) -> Iterator[None]:
        limits = self.template.inputs.options.limits
        # A server's time to live would run down while it waited.
        size, limit = 0 if limits.ttl else max(2, lanes), max(lanes + 1, how_many_fit_in_memory(limits))
        self._pool = pool = Pool(partial(IsolatedServer.of, self.pinned), size, total=total, limit=limit)
        try:
            yield
        finally:
            self._pool = None
            warn_if_it_fails(pool.close)

    def open(self, on_spent: Callable[[Spent], None], *, shared: bool = False) -> OuroborosSession:
        server = self._pool.acquire() if self._pool else IsolatedServer.of(self.pinned).start()
        return OuroborosSession(server, self.session_settings(on_spent, shared=shared), self.release)

    def open_in(self, place: Workplace, on_spent: Callable[[Spent], None]) -> ImageSession:
        return ImageSession(self.start_in(place), self.session_settings(on_spent, shared=False))

    def session_settings(self, on_spent: Callable[[Spent], None], *, shared: bool) -> SessionSettings:
        # A snapshot brings along what its server had spent of the budget.
        shared |= self.template.inputs.snapshot is not None
        return SessionSettings(self.timeouts, self.budget, self.models, on_spent, shared, self._instruction_suffix)

    def start_in(self, place: Workplace, past: Path | None = None) -> ImageServer:
        def start(template: Template, seconds: float) -> ImageServer:
            environment = TaskEnvironment.start(place, template.inputs.options, additions(template))
            with ExitStack() as unless_ready:
                unless_ready.callback(warn_if_it_fails, environment.inner.stop)
                (server := ImageServer(template, environment)).start(seconds, past)
                unless_ready.pop_all()
            return server

        return self.pinned.boot(start, _BOOT_SECONDS)

    def release(self, server: IsolatedServer) -> None:
        """A pool removes a server in the background."""
        if not self._pool:
            warn_if_it_fails(server.stop)
            return
        try:
            server.check()
        except OrchestratorError:
            # It may have died of a full disk, on which its attempt has yet to be recorded.
            warn_if_it_fails(server.stop)
        finally:
            self._pool.release(server)
