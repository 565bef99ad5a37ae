"""Harbor's agent interface over a server that the environment mounts."""

from collections.abc import Mapping
from functools import partial
from inspect import signature
from typing import Any

from harbor.agents.base import BaseAgent
from harbor.agents.capabilities import AgentCapabilities
from harbor.agents.installed.base import NonZeroAgentExitCodeError, UnknownApiError
from harbor.environments.base import BaseEnvironment
from harbor.models.agent.context import AgentContext, ModelUsage

from orchestrator.aio import in_thread
from orchestrator.batch.attempt.fairness import Fairness
from orchestrator.errors import InputError
from orchestrator.harbor.server import TrialServer, server_options
from orchestrator.network.calls import usage_of, use_by_model
from orchestrator.waiting import Cancelled

_HARBORS = {*signature(BaseAgent.__init__).parameters, "override_setup_timeout_sec"}


class MountedOuroboros(BaseAgent):
    """The environment boots its server as it starts."""

    capabilities = AgentCapabilities(atif=True)

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**{name: value for name, value in arguments.items() if name in _HARBORS})
        self._given = {name: value for name, value in arguments.items() if name not in _HARBORS}
        self._server: TrialServer | None = None
        self._seconds: float | None = None

    @staticmethod
    def name() -> str:
        return "ouroboros"

    def version(self) -> str | None:
        return self._server.version if self._server else None

    @classmethod
    def preflight(cls, kwargs: Mapping[str, Any] | None = None, env: Mapping[str, str] | None = None) -> None:
        server_options({name: value for name, value in (kwargs or {}).items() if name not in _HARBORS})

    def server(self, of_environment: Mapping[str, Any], seconds: float | None) -> TrialServer:
        """For the environment to start. `seconds` is Harbor's time for the agent."""
        options = server_options({**of_environment, **self._given}, self.model_name, self.extra_env)
        self._server, self._seconds = TrialServer(options), seconds
        return self._server

    async def setup(self, environment: BaseEnvironment) -> None:
        if not self._server:
            raise InputError("this agent runs only in our environment", hint="--env orchestrator.harbor:Environment")

    async def run(self, instruction: str, environment: BaseEnvironment, context: AgentContext) -> None:
        assert self._server
        ruling = await in_thread(partial(self._server.work, instruction, self._seconds, self.logs_dir.parent.name))
        # Harbor goes by an error's name to tell whether the reward is valid, and whether to try again.
        if ruling.fairness is Fairness.UNFAIR:
            raise UnknownApiError(ruling.reason)
        if ruling.fairness is Fairness.CRASHED:
            raise NonZeroAgentExitCodeError(ruling.reason)

    def populate_context_post_run(self, context: AgentContext) -> None:
        if not (self._server and (result := self._server.result)):
            return
        self._server.save(self.logs_dir)
        usage, calls = usage_of(result.calls), result.calls
        context.n_input_tokens, context.n_output_tokens = usage["prompt_tokens"], usage["completion_tokens"]
        context.n_cache_tokens, context.cost_usd = sum(call.cache_read_tokens for call in calls), usage["cost_usd"]
        context.model_usage = {
            model: ModelUsage(
                n_input_tokens=use.prompt_tokens,
                n_cache_tokens=sum(call.cache_read_tokens for call in calls if call.answered_by == model),
                n_output_tokens=use.completion_tokens,
                cost_usd=use.cost_usd,
            )
            for model, use in use_by_model(calls).items()
        }
        ending = "cancelled" if isinstance(result.error, Cancelled) else result.ending.name.lower()
        context.metadata = {"ending": ending, "reason": result.reason, "model": result.models.main}
        context.metadata |= {"cost_final": usage["cost_final"], "attestation": self._server.attestation}
