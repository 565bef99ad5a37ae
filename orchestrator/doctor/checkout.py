"""Tries each feature on an Ouroboros checkout, against the scripted model."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from orchestrator.demo import ScriptedModel, echo, say, script, shell, write
from orchestrator.doctor.errors import require_equal
from orchestrator.doctor.scoring import score_task_directory, score_with_key, score_with_local_model
from orchestrator.errors import InfrastructureError, OrchestratorError
from orchestrator.options import SandboxOptions
from orchestrator.ouroboros.api.client import PAUSED, RunningServer
from orchestrator.ouroboros.api.state import is_idle
from orchestrator.ouroboros.boot.inputs import Inputs
from orchestrator.ouroboros.boot.template import Template
from orchestrator.ouroboros.evolution.campaign import NO_CHAT_TURN
from orchestrator.ouroboros.options import Options
from orchestrator.ouroboros.policy.keys.credentials import handled_names
from orchestrator.ouroboros.policy.providers import BUILT_IN, provider_table
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.waiting import poll

_TASK_TIMEOUT = 300
_CYCLE_TIMEOUT = 3600
_TASK_COST_CAP = 5
_ENDLESS_TASK = script(say("too late", after=3600), title="Wait for the model.")
_COMMIT_ON_BRANCH = 'git branch candidate/doctor "$(git commit-tree -p HEAD -m Probe "HEAD^{tree}")"'
_RESTART = """
    curl -s -H 'Content-Type: application/json' -d '{"cmd": "/restart"}' 127.0.0.1:8765/api/command
    while curl -sm 5 -o /dev/null 127.0.0.1:8765/api/health; do sleep 0.05; done"""


class CheckoutChecks:
    """Each check returns its finding, or raises. All but the first two go on after a failure."""

    def __init__(self, clone: Path, options: Options, scratch: Path, stack: ExitStack) -> None:
        stack.enter_context(_hide_server_variables())
        self._clone = clone
        self._scratch = scratch
        self._model = stack.enter_context(ScriptedModel())
        # The user's limits and images apply, but not the settings and keys that are meant for their own runs.
        self._option_values = {name: getattr(options, name) for name in SandboxOptions.model_fields}
        # The scripted settings suit every version, so a note about those that this one ignores would mislead.
        self._option_values |= {"untracked": options.code.untracked, "repo": clone, "quiet": True}
        self._inputs = Inputs(clone, None, options)
        # With evolution on, the boot also shows whether the server accepts its seeded state.
        settings = self._model.settings(evolve=True) | {"OUROBOROS_POST_TASK_EVOLUTION_CADENCE": "off"}
        self._server = self._make_server("data", settings | {"OUROBOROS_PER_TASK_COST_USD": _TASK_COST_CAP})
        stack.callback(self._server.stop)

    def list_checks(self, *, with_evolution: bool) -> list[Callable[[], str]]:
        checks = [
            self.check_checkout,
            self.check_boot,
            self.check_probe,
            self.check_task,
            self.check_cancel,
            self.check_cost_cap,
            self.check_restart,
            self.check_resume,
            self.check_anthropic,
            self.check_openai,
            self.check_openrouter,
            self.check_ollama,
            self.check_task_image,
        ]
        return [*checks, self.check_evolution] if with_evolution else checks

    def check_checkout(self) -> str:
        return f"commit {self._inputs.build_image(None).head[:12]} builds"

    def check_boot(self) -> str:
        attestation = self._server.start().attestation
        return f"version {attestation['runtime_version']} is ready, and accepts its git directory and state"

    def check_probe(self) -> str:
        inputs = Inputs(self._clone, self._server.settings_path, self._server.options)
        plan = inputs.plan()
        facts = Template(inputs, plan, inputs.build_image(plan)).resolve().facts
        assert facts is not None
        if failures := facts.list_warnings(()):
            raise InfrastructureError("; ".join(failures))
        if facts.errors:
            return f"the checkout does not tell its {' or '.join(facts.errors)}; built-in tables are used instead"
        return f"the checkout names {len(facts.setting_names)} settings, {len(facts.slot_names)} slots and its seed"

    def check_task(self) -> str:
        server = self._get_running_server()
        workspace = self._make_workspace("task")
        steps = write("note.txt", "written\n"), shell("env >variables.txt; echo ran"), echo()
        task = server.wait_task(server.submit(script(*steps), workspace_root=workspace), _TASK_TIMEOUT)
        require_equal("the task's status", task.get(PAUSED) or task["status"], "completed")
        require_equal("the files that came back", sorted(os.listdir(workspace)), ["note.txt", "variables.txt"])
        variables = (workspace / "variables.txt").read_text()
        require_equal("whether the task saw the key", self._model.key in variables, False)
        return "a task wrote a file and ran a command; its edits came back, and it saw no key"

    def check_cancel(self) -> str:
        server = self._get_running_server()
        task_id = self._start_endless_task(server, "cancel")
        server.cancel_task(task_id)
        require_equal("the cancelled task's status", server.wait_task(task_id, _TASK_TIMEOUT)["status"], "cancelled")
        return "a running task is cancelled"

    def check_cost_cap(self) -> str:
        server = self._get_running_server()
        steps = [{**write(f"{index}.txt", "x"), "cost": 2 * _TASK_COST_CAP} for index in range(4)]
        workspace = self._make_workspace("cost-cap")
        task = server.wait_task(server.submit(script(*steps), workspace_root=workspace), _TASK_TIMEOUT)
        require_equal("the reason for which a task over its cap ended", "budget" in str(task.get("reason_code")), True)
        return f"a task at its cost cap ends ({task['reason_code']})"

    def check_restart(self) -> str:
        server = self._get_running_server()
        self._require_idle(server)
        require_equal("the exit code of the wait for a restart", server.exec(_RESTART, timeout=180).exit_code, 0)
        require_equal("whether the server came back", server.wait_for_health(), True)
        return "the server restarts in place"

    def check_resume(self) -> str:
        server = self._get_running_server()
        task_id = self._start_endless_task(server, "resume")
        require_equal("the exit code of a commit", server.exec(_COMMIT_ON_BRANCH, cwd="/repo").exit_code, 0)
        snapshot = server.snapshot("doctor", folder=self._scratch / "snapshots")
        server.stop()
        for successor in server, IsolatedServer(snapshot, None, server.settings_path, options=server.options):
            with successor:
                status = successor.wait_task(task_id, _TASK_TIMEOUT)["status"]
                require_equal("the status of the interrupted task", status, "cancelled")
                self._require_idle(successor)
                subject = successor.exec("git log -1 --format=%s candidate/doctor", cwd="/repo").stdout.strip()
                require_equal("the commit on a side branch", subject, "Probe")
        return "after a stop and from a snapshot, commits are kept and the interrupted task is cancelled"

    def check_anthropic(self) -> str:
        return self._score_with_key("anthropic")

    def check_openai(self) -> str:
        return self._score_with_key("openai")

    def check_openrouter(self) -> str:
        return self._score_with_key("openrouter")

    def check_ollama(self) -> str:
        return score_with_local_model("ollama", self._scratch / "ollama", self._option_values)

    def check_task_image(self) -> str:
        return score_task_directory(self._scratch / "task-image", self._option_values)

    def check_evolution(self) -> str:
        with self._make_server("evolving", self._model.settings(evolve=True)) as server:
            server.handle.data.write(NO_CHAT_TURN, b"")
            base, sha = server.head(), server.current_sha()
            server.wait_task(server.submit("Look around.", workspace_root=self._make_workspace("evolution")))
            outcome = server.wait_for_absorb(sha, 0, timeout=_CYCLE_TIMEOUT, idle_grace=5, idle_polls=2)
            if not outcome["absorbed"]:
                cause = f"no evolution cycle was absorbed: {outcome['reason']} {outcome.get('detail', '')}".strip()
                raise server.handle.explain(InfrastructureError(cause))
            return f"a cycle was absorbed: commit {base[:8]} became {server.head()[:8]}"

    def _make_server(self, name: str, settings: dict[str, object]) -> IsolatedServer:
        settings_path = self._scratch / f"{name}.json"
        settings_path.write_text(json.dumps(settings))
        values = {name: value for name, value in self._option_values.items() if name != "repo"}
        return IsolatedServer(self._clone, self._scratch / name, settings_path, options=Options.of(**values))

    def _get_running_server(self) -> IsolatedServer:
        """Return the shared server, started anew if an earlier check has left it dead or stopped."""
        try:
            self._server.check()
        except OrchestratorError:
            self._server.stop()
            self._server.start()
        return self._server

    def _make_workspace(self, name: str) -> Path:
        workspace = self._scratch / f"workspace-{name}"
        workspace.mkdir()
        return workspace

    def _start_endless_task(self, server: IsolatedServer, name: str) -> str:
        """Submit a task, and return its id once it is waiting for the model."""
        calls = self._model.calls
        start = len(calls)
        task_id = server.submit(_ENDLESS_TASK, workspace_root=self._make_workspace(name))
        has_called = poll(lambda: any(call.kind == "task" for call in calls[start:]) or None, _TASK_TIMEOUT)
        require_equal("whether the task called the model", has_called, True)
        return task_id

    def _require_idle(self, server: IsolatedServer) -> None:
        routes = RunningServer(server.handle)
        require_equal("whether the server became idle", poll(lambda: is_idle(routes.state()) or None, 60), True)

    def _score_with_key(self, provider_name: str) -> str:
        self._server.stop()
        return score_with_key(provider_table()[provider_name], self._scratch / provider_name, self._option_values)


@contextmanager
def _hide_server_variables() -> Iterator[None]:
    """Remove the user's keys and server settings from the environment, so that no call reaches a real provider."""
    redirect_names = (name for provider in BUILT_IN for name in provider.redirect_names)
    names = {*handled_names(provider_table()), *redirect_names, "TOTAL_BUDGET"}
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name in names or name.startswith("OUROBOROS_")}
    try:
        yield
    finally:
        os.environ.update(hidden)
