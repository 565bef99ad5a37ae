"""An Ouroboros server as the agent of one of Harbor's trials, in our own types. Its calls block."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from uuid import uuid4

from orchestrator.agent import Assignment, Budget, Result
from orchestrator.batch.attempt.fairness import Ruling, rule
from orchestrator.batch.options import RunOptions
from orchestrator.batch.records import Evidence, Mode
from orchestrator.batch.runner import for_agent
from orchestrator.environment.task import TaskEnvironment, Workplace
from orchestrator.errors import InputError
from orchestrator.files.tree import Tree, remove_tree
from orchestrator.ouroboros.agent import OuroborosAgent
from orchestrator.ouroboros.api.task_fields import TASK_FIELDS
from orchestrator.ouroboros.boot.inputs import Inputs
from orchestrator.ouroboros.options import LaunchOptions
from orchestrator.ouroboros.policy.providers import OPENROUTER, provider_table
from orchestrator.ouroboros.policy.slots import MAIN
from orchestrator.ouroboros.session import ImageSession
from orchestrator.trajectory.atif import keep_trajectory
from orchestrator.waiting import poll

_OPTIONS = {*LaunchOptions.model_fields, *Budget.model_fields, "server", "cost_wait", "timeout"}
_FILES = Evidence.CALLS, Evidence.TRAJECTORY, Evidence.SERVER_LOG, Evidence.ANSWER
# All trials of a job measure the same code and settings, even if those are edited meanwhile.
_prepared: list[tuple[RunOptions, OuroborosAgent]] = []
_preparing = threading.Lock()


def server_options(given: Mapping[str, Any], model: str | None = None, env: Mapping[str, str] = {}) -> RunOptions:
    """`model` is Harbor's `PROVIDER/MODEL`, or the server's own `PROVIDER::MODEL`."""
    if of_a_run := sorted(given.keys() & RunOptions.model_fields.keys() - _OPTIONS):
        raise InputError(f"the option {of_a_run[0]} belongs to `orchestrator run`; here Harbor runs the job")
    options = RunOptions(**{**given, "agent": "ouroboros", "mode": Mode.FRESH})
    policy = options.policy
    if not (options.paths.repo or options.code.snapshot):
        raise InputError("no clone was named", hint="--ak repo=DIR, or --ak snapshot=NAME")
    main = {MAIN: _model_of(model, options)} if model else {}
    try:
        fields = {name: TASK_FIELDS.checked(name, value) for name, value in options.selection.server.items()}
    except ValueError as error:
        raise InputError(f"'server' {error}") from None
    options = options.replace(set={**policy.set, **main}, env={**policy.env, **env}, server=fields)
    return for_agent(options, has_folders=True)


def _model_of(model: str, options: RunOptions) -> str:
    provider, _, name = model.partition("/")
    if "::" in model or provider == OPENROUTER:
        return model.removeprefix(f"{OPENROUTER}/")
    if not name or provider not in (table := provider_table(options.policy.providers)):
        known = ", ".join(provider_table(options.policy.providers))
        raise InputError("the model must be PROVIDER/MODEL, with a provider that the server has", hint=known)
    return f"{table[provider].name}::{name}"


def _prepare(options: RunOptions) -> OuroborosAgent:
    # A plain wait for the lock could not be cancelled.
    poll(lambda: _preparing.acquire(blocking=False) or None, float("inf"))
    try:
        if not (agent := next((agent for known, agent in _prepared if known == options), None)):
            agent = OuroborosAgent.prepare(Inputs.of(options), options.timeouts, options.budget)
            _prepared.append((options, agent))
        return agent
    finally:
        _preparing.release()


class TrialServer:
    """It is started with its environment, does one task, and ends. `result` is there even after a cancellation."""

    def __init__(self, options: RunOptions) -> None:
        self.options, self.version = options, ""
        self.result: Result | None = None

    def start(self, place: Workplace) -> TaskEnvironment:
        agent = _prepare(self.options)
        server = agent.start_in(place)
        self._session = ImageSession(server, agent.session_settings(lambda _: None, shared=False))
        self.attestation = server.attestation
        self.version = f"{self.attestation.get('runtime_version')}+{self.attestation['repo_head'][:12]}"
        return server.environment

    def work(self, instruction: str, seconds: float | None, trial: str) -> Ruling:
        options, environment = self.options, self._session.environment
        seconds, folder = seconds or options.timeouts.timeout, environment.inner.service().workdir
        cap, fields = options.budget.max_cost, options.selection.server
        assignment = Assignment(uuid4().hex[:16], instruction, folder, seconds, cap, server=fields, has_grace=False)
        self.result = result = self._session.work(assignment)
        self._files = files = environment.inner.folder.path / "evidence" / trial
        files.mkdir(parents=True)
        with (files / Evidence.CALLS).open("wb") as file:
            environment.calls.write(file)
        keep_trajectory(files / Evidence.TRAJECTORY, files / Evidence.CALLS, result.profile, instruction)
        for name, text in (Evidence.SERVER_LOG, environment.logs()), (Evidence.ANSWER, result.answer):
            (files / name).write_bytes(text.encode(errors="replace"))
        return rule(result, seconds)

    def save(self, logs: Path) -> None:
        """After Harbor has copied the container's logs there, so that a task cannot replace these."""
        for entry in Tree(self._files).entries(_FILES):
            if Tree(logs).is_folder(entry.path):
                remove_tree(logs / entry.path)
            Tree(logs).put(entry)
