"""Asks Harbor which keys and endpoints a trial's agents will use."""

import os
from collections.abc import Iterator, Mapping, Sequence

from harbor.agents.agent_auth_resolution import PROVIDERS
from harbor.agents.base import BaseAgent
from harbor.agents.installed.base import BaseInstalledAgent
from harbor.models.task.verifier_mode import task_has_any_shared_verifier
from harbor.trial.trial import Trial
from harbor.utils.env import resolve_env_vars

from orchestrator.errors import InputError
from orchestrator.harbor.keys import KnownProvider, ProviderKey, allow_hint, find_keys, other_secrets
from orchestrator.harbor.trial import TrialKeys
from orchestrator.ouroboros.policy.values import is_off

_PROVIDERS = [
    KnownProvider(name, row.api_key_candidate_names, row.base_url_candidate_names, row.base_url or "")
    for name, row in PROVIDERS.items()
] + [KnownProvider("anthropic", ["ANTHROPIC_AUTH_TOKEN"], ["ANTHROPIC_BASE_URL"])]
# Each makes its agent upload a file with a login.
_LOGIN_FILES = {
    "codex": ("CODEX_AUTH_JSON_PATH", "CODEX_FORCE_AUTH_JSON"),
    "gemini-cli": ("GEMINI_OAUTH_CREDS_PATH", "GEMINI_FORCE_OAUTH"),
}


def keys_of(
    trial: Trial | None, env: Mapping[str, str], of_task: Mapping[str, str], allowed: Sequence[str], *, verifies: bool
) -> TrialKeys:
    """`env` are the user's variables for the environment. One that only `verifies` has no agent in it."""
    agents = [each for each in (trial.agent, trial.user_agent) if each] if trial and not verifies else []
    inside = [each for each in agents if isinstance(each, BaseInstalledAgent)]
    of_verifier = _verifier_variables(trial) if trial else {}
    given = {**env, **{name: value for each in agents for name, value in each.extra_env.items()}}
    given |= of_verifier if verifies else {}
    sources = {**os.environ, **given}
    connections = [found for agent in inside for found in _connections(agent, sources, allowed)]
    keys = find_keys(_PROVIDERS, os.environ, given, connections=connections, asked=of_task.values(), allowed=allowed)
    if trial and not verifies and task_has_any_shared_verifier(trial.task.config):
        for key in find_keys(_PROVIDERS, os.environ, resolve_env_vars(trial.config.verifier.env), allowed=allowed):
            if key.value in of_verifier.values():
                cause = f"the verifier wants {key.name}, but model access ends before it runs in the agent's container"
                raise InputError(cause, hint=f'environment_mode = "separate" in [verifier]; or {allow_hint(key.name)}')
    # Without a route, the placeholder of a login would only make the agent fail later, and less clearly.
    has_route = any(key.base_url for key in keys)
    passed = {
        *of_task.values(),
        *(sources.get(name, "") for name in allowed),
        *(key.value for key in keys if has_route),
    }
    return TrialKeys(keys, other_secrets(sources, {each.strip() for each in passed}) if inside else ())


def _connections(agent: BaseAgent, sources: Mapping[str, str], allowed: Sequence[str]) -> Iterator[ProviderKey]:
    for name in _LOGIN_FILES.get(agent.name(), ()):
        if sources.get(name) and not is_off(sources[name]) and name not in allowed:
            raise InputError(f"{name} would copy a login into the task", hint=f"an API key; or {allow_hint(name)}")
    found = agent.model_connection
    if found.api_key or found.user_supplied_base_url:
        name, url = found.api_key_source_name or "API_KEY", found.inference_base_url or found.candidate_base_url
        yield ProviderKey(name, (found.api_key or "").strip(), found.provider or "", url or "")


def _verifier_variables(trial: Trial) -> dict[str, str]:
    if trial.config.verifier.disable or trial.config.install_only:
        return {}
    tables = [trial.task.config.verifier, *(step.verifier for step in trial.task.config.steps or ())]
    return dict(resolve_env_vars({k: v for each in (*tables, trial.config.verifier) for k, v in each.env.items()}))
