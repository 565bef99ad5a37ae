"""Scores the work on one of Harbor's task folders as Harbor does, in the container in which it was done."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from orchestrator.batch.attempt.check.checker import Checked
from orchestrator.batch.attempt.verdict import Verdict
from orchestrator.batch.records import Outcome
from orchestrator.batch.tasks.harbor import HarborEnvironment, HarborTask, parse_rewards
from orchestrator.batch.tasks.harbor.rewards import MAX_BYTES
from orchestrator.environment.container import TOOLS
from orchestrator.environment.spec import MAIN, NetworkPolicy
from orchestrator.environment.task import TaskEnvironment, Workplace
from orchestrator.environment.transfer import CopyFailed
from orchestrator.errors import LimitExceeded, LimitReached
from orchestrator.files.tree import remove_tree
from orchestrator.options import SandboxOptions
from orchestrator.text import one_line

_LOGS = dict.fromkeys(("/logs/agent", "/logs/verifier", "/logs/artifacts"), 0o777)
_REWARDS = "/logs/verifier/reward.json", "/logs/verifier/reward.txt"
_TEST = "/tests/test.sh"


class _NoReward(Exception):
    """Its arguments are why, and the verifier's output."""


def workplace(described: HarborEnvironment, user: str, network: NetworkPolicy | None) -> Workplace:
    each = described
    return Workplace(each.environment, user, each.workdir, _LOGS, each.upload, each.health_check, network)


@dataclass(frozen=True)
class Verifier:
    """`seconds` is for a task that names no time. `scratch` is a private folder."""

    task: HarborTask
    options: SandboxOptions
    seconds: float
    scratch: Path

    def verify(self, environment: TaskEnvironment) -> Checked:
        """With no reward, a try without the agent's work tells whose fault that is. To retry the agent's own would
        inflate a score."""
        try:
            return self._verify(environment)
        except _NoReward as missing:
            why, log = missing.args
        untouched = TaskEnvironment.start(workplace(self.task, self.task.agent.user, None), self.options)
        with untouched.inner:
            try:
                self._verify(untouched)
            except _NoReward:
                return Checked(Verdict(Outcome.ERROR, f"the task cannot be scored: {why}"), log=log)
        return Checked(Verdict(Outcome.FAILED, f"after the agent's work, {why}"), log=log, reward=0)

    def _verify(self, environment: TaskEnvironment) -> Checked:
        try:
            if not (own := self.task.verifier_environment):
                return self._run(environment)
            artifacts = self._collect(environment)
            separate = TaskEnvironment.start(workplace(own, "", None), self.options)
            with separate.inner:
                for target, saved in artifacts.items():
                    separate.inner.upload(saved, target, user=0)
                return self._run(separate)
        except LimitReached as error:
            if error.limit not in ("memory", "pids", "disk"):
                raise
            raise _NoReward(f"the container was stopped at its {error.limit} limit", "") from None
        except (CopyFailed, LimitExceeded) as error:
            raise _NoReward(one_line(error.cause, 300), "") from None

    def _collect(self, environment: TaskEnvironment) -> dict[str, Path]:
        """The artifacts by their paths. The other services are read once the agent's own container has ended."""
        inner, found = environment.inner, {}
        remove_tree(folder := self.scratch / "artifacts")
        for is_main in True, False:
            for hook in (each for each in self.task.collect if (each.service == MAIN) == is_main):
                command = [f"{TOOLS}/bash", "-c", hook.command]
                inner.exec(command, user=hook.user, timeout=hook.timeout, service=hook.service)
            for number, each in enumerate(self.task.artifacts):
                if (each.service == MAIN) == is_main:
                    with suppress(CopyFailed):
                        inner.download(each.source, folder / str(number), exclude=each.exclude, service=each.service)
                        found[inner.service(each.service).absolute(each.source)] = folder / str(number)
            inner.service().container.hang_up()
        return found

    def _run(self, environment: TaskEnvironment) -> Checked:
        role, inner = self.task.verifier, environment.inner
        inner.set_network(role.network)
        environment.as_root("rm", "-rf", *_REWARDS)
        environment.add_script(self.task.tests, _TEST)
        seconds = role.timeout or self.seconds
        done = environment.run_script(_TEST, "/logs/verifier/test-stdout.txt", role.user, role.env, seconds)
        if done.timed_out:
            raise _NoReward(f"the verifier did not end within {seconds:g} s", done.output)
        try:
            rewards = parse_rewards(*(_read(environment, path) for path in _REWARDS))
            counted = [rewards["reward"]] if "reward" in rewards else [*rewards.values()]
            reward = fmean(counted)
        except ValueError as error:
            raise _NoReward(one_line(str(error), 300), done.output) from None
        short = "its reward is " + one_line(", ".join(f"{each:g}" for each in counted), 100)
        verdict = Verdict(Outcome.PASSED) if set(counted) == {1} else Verdict(Outcome.FAILED, short)
        return Checked(verdict, done.exit_code, done.output, reward, {} if [*rewards] == ["reward"] else rewards)


def _read(environment: TaskEnvironment, path: str) -> bytes | None:
    with suppress(CopyFailed):
        return environment.inner.read_file(path, limit=MAX_BYTES)
    return None
