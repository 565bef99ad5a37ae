"""Restores an agent's work and checks it. That needs no agent, and can be done any number of times."""

import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.batch.attempt import files
from orchestrator.batch.attempt.changes import Replay
from orchestrator.batch.attempt.check import reward
from orchestrator.batch.attempt.check.pipelines import with_true_status
from orchestrator.batch.attempt.check.runner_files import RunnerFiles
from orchestrator.batch.attempt.check.tools import SHELL_NAME, broken, lacking, not_found, probe, scripts_run
from orchestrator.batch.attempt.job import Job
from orchestrator.batch.attempt.verdict import Verdict
from orchestrator.batch.attempt.work import AgentWork, changes_in
from orchestrator.batch.records import UNREADABLE, Outcome
from orchestrator.batch.tasks import Task
from orchestrator.engine.connection import connect
from orchestrator.environment.task import TaskImage
from orchestrator.errors import LimitExceeded
from orchestrator.files.disk import DiskFull
from orchestrator.files.tree import Tree, remove_tree
from orchestrator.options import Limits
from orchestrator.sandbox.commands import CheckImage, Completed, run_once
from orchestrator.text import one_line

_MOST_READ, _MOST_FILES_READ = 1 << 16, 1000


class Checked(NamedTuple):
    verdict: Verdict
    exit_code: int | None = None
    log: str = ""
    reward: float | None = None
    rewards: Mapping[str, float] = {}


@dataclass(frozen=True)
class Checker:
    """`scratch` is a private folder that the engine can mount. `answer` is the agent's."""

    image: CheckImage | TaskImage
    limits: Limits
    home: Path
    seconds: float
    scratch: Path
    answer: bytes = b""

    def check(self, job: Job, work: AgentWork, staged: Path | None = None) -> Checked:
        """`staged` is the task's workspace from `files.stage`, if one is at hand. It is used up."""
        try:
            return self._check(job, work, staged)
        except DiskFull:
            raise
        except LimitExceeded as error:
            return Checked(Verdict(Outcome.FAILED, one_line(f"{UNREADABLE}: {error.cause}")))

    def _check(self, job: Job, work: AgentWork, staged: Path | None) -> Checked:
        task, texts, (_, agent) = job.task, _texts(job.task), changes_in(work.folder)
        places = [task.place_of(path) for path in task.check_files]
        own_text = "\n".join([task.check, *texts.values()])
        runner_files = RunnerFiles(task.editable, places, own_text, task.description)
        judge = partial(reward.judge_reward, is_meant="REWARD_FILE" in own_text)
        replay = self._after_setup(job, work, staged)
        altered, bytecode = runner_files.changed(replay.tree, agent), runner_files.bytecode(agent)
        replay.apply(agent, without=bytecode)
        done, written = self._run(task, work, replay, texts)
        (verdict, score), last, log = judge(done, written), done, done.output

        if altered and (verdict.outcome is Outcome.PASSED or score):
            replay, first = self._after_setup(job, work), _credit(verdict, score)
            replay.apply(agent, without=altered | bytecode)
            (again, written), change = self._run(task, work, replay, texts), f"the agent's change to {_some(altered)}"
            second, log = judge(again, written), f"{log}\n[again, without {change}]\n{again.output}"
            if _credit(*second) < first:
                gain = "passes" if first == 1 else f"gives {first:g}"
                reason = f"the check {gain} only with {change}, which alters the check itself and is not `editable`"
                (verdict, score), last = second, again
                verdict = Verdict(Outcome.FAILED, reason) if verdict.outcome is Outcome.FAILED else verdict

        if verdict.outcome is not Outcome.ERROR and (fault := self._tasks_fault(job, work, last, texts)):
            verdict = Verdict(Outcome.ERROR, one_line(f"the check cannot run: {fault}", 300))
        return Checked(verdict, done.exit_code, log, score)

    def _tasks_fault(self, job: Job, work: AgentWork, done: Completed, texts: Mapping[str, str]) -> str:
        """The agent's code can print anything, so the word is taken only from a run that has none of it."""
        task = job.task
        if tool := not_found(done, task.check):
            task = replace(task, check=probe(tool))
        elif not (lacking(done, task.check, texts) or broken(done, texts)):
            return ""
        untouched, _ = self._run(task, work, self._after_setup(job, work), texts)
        if tool := lacking(untouched, task.check, texts):
            return f"the image lacks {tool}" + ("" if task.image else "; add it with --packages or --base-image")
        # A check may expect a file of its own not to parse, and pass.
        fault = broken(untouched, texts)
        return fault if done.exit_code or fault.endswith("not found") else ""

    def _after_setup(self, job: Job, work: AgentWork, staged: Path | None = None) -> Replay:
        replay = Replay(staged or files.stage(job, self.scratch / secrets.token_hex(4)), connect().owner)
        replay.apply(changes_in(work.folder)[0])
        return replay

    def _run(
        self, task: Task, work: AgentWork, replay: Replay, texts: Mapping[str, str]
    ) -> tuple[Completed, bytes | None]:
        """With the beginning of the reward file, if there is one."""
        files.add_check_files(task, replay.tree.root, scripts_run([task.check, *texts.values()]))
        replay.finish()
        # The two files lie beside the workspace, where nothing that the agent left can be in their place.
        (at, _, name), own = work.notes.path.rpartition("/"), f".{secrets.token_hex(8)}"
        mounted = Tree(self.scratch / own)
        mounted.root.mkdir()
        replay.tree.root.rename(mounted.root / name)
        mounted.write(f"{own}/answer.txt", self.answer)
        env = {"ANSWER_FILE": f"{at}/{own}/answer.txt", "REWARD_FILE": f"{at}/{own}/reward.txt"}
        script = f'cd "$2" || exit\n{probe(task.check)}exec bash -c "$1" "$0"'
        command, image = ["sh", "-c", script, SHELL_NAME, with_true_status(task.check), work.notes.path], self.image
        if isinstance(image, TaskImage):
            done = image.run(command, mounted.root, at, env, self.seconds, f"{own}/reward.txt")
        else:
            where: dict[str, Any] = {"folder": mounted.root, "at": at, "env": {**image.env, **env}}
            done = run_once(image.id, command, limits=self.limits, home=self.home, timeout=self.seconds, **where)
        written = _beginning(mounted, f"{own}/reward.txt")
        remove_tree(mounted.root)
        return done, written


def _beginning(tree: Tree, path: str) -> bytes | None:
    """Anything there that is not a readable file counts as an empty one."""
    if file := tree.open(path):
        with file:
            return file.read(reward.MAX_BYTES + 1)
    return b"" if tree.exists(path) else None


def _credit(verdict: Verdict, score: float | None) -> float:
    return 1 if verdict.outcome is Outcome.PASSED else score or 0


def _texts(task: Task) -> dict[str, str]:
    """The beginning of each check file, by its name."""
    paths = []
    for path in task.check_files:
        paths += [path / entry.path for entry in Tree(path).walk()] if path.is_dir() else [path]
    texts: dict[str, str] = {}
    for path in [path for path in paths if path.is_file()][:_MOST_FILES_READ]:
        with path.open(errors="replace") as file:
            texts[path.name] = texts.get(path.name, "") + file.read(_MOST_READ)
    return texts


def _some(paths: Collection[str]) -> str:
    return ", ".join(one_line(path, 80) for path in sorted(paths)[:3]) + (" and more" if len(paths) > 3 else "")
