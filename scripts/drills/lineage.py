"""Writes the tasks of a lineage with one broken generation, and verifies the invariants of its run directory."""

import json
from collections.abc import Iterator
from pathlib import Path

from orchestrator.batch.evolve.backup import ROLLBACKS
from orchestrator.batch.evolve.generations import Generations
from orchestrator.batch.records import ATTEMPTS, Attempt, Evidence
from orchestrator.ouroboros.options import Options
from orchestrator.snapshots.snapshot import Snapshot
from scripts.drills.plan import Step
from tests.support.cycles import GOOD, NO_IMPORT, steering


def write_tasks(path: Path, step: Step) -> list[str]:
    """Write the tasks of `step` to `path` and return their ids. One task's cycle commits an invalid import."""
    task_ids = [f"task-{index}" for index in range(step.tasks)]
    broken_task_id = task_ids[step.number % step.tasks]
    lines = []
    for task_id in task_ids:
        cycle_command = NO_IMPORT if task_id == broken_task_id else GOOD
        task = steering(task_id, cycle_command, check="true")
        lines.append(json.dumps(task) + "\n")
    path.write_text("".join(lines))
    return task_ids


def read_rollbacks(run_directory: Path) -> list[dict[str, object]]:
    path = Generations(run_directory, 0).lineage / ROLLBACKS
    if not path.exists():
        return []
    return [json.loads(line) for line in path.read_text().splitlines()]


def find_violations(
    run_directory: Path, scored_attempts: list[Attempt], options: Options, unpack_directory: Path
) -> Iterator[str]:
    generations = Generations(run_directory, 0)
    rollbacks = read_rollbacks(run_directory)
    broken_commits = {row["commit"] for row in rollbacks if "no_such_module" in f"{row['cause']}{row['output']}"}
    commit_by_generation = {}
    for number in generations.numbers():
        snapshot = Snapshot.open(generations.path(number), options)
        snapshot.copy_data(unpack_directory / str(number))
        commit_by_generation[number] = snapshot.head
    saved_broken_commits = broken_commits & set(commit_by_generation.values())
    if saved_broken_commits:
        yield f"a commit that does not boot became a generation: {saved_broken_commits}"
    # A scored task may be missing from the data root only if its work was reused or a rollback restored the data.
    reverted_attempts = {row["after"] for row in rollbacks if row["data_restored"]}
    optional_ids = {scored.id for scored in scored_attempts if scored.work_of or scored.attempt in reverted_attempts}
    for index, attempt in enumerate(scored_attempts):
        if attempt.generation not in commit_by_generation:
            yield f"generation {attempt.generation}, which ran {attempt.id}, was not saved"
        answer_path = run_directory / ATTEMPTS / (attempt.work_of or attempt.attempt) / Evidence.ANSWER
        recorded_ids = _parse_recorded_task_ids(answer_path.read_text())
        scored_ids = [scored.id for scored in scored_attempts[: index + 1]]
        expected_ids = [task_id for task_id in scored_ids if task_id in recorded_ids or task_id not in optional_ids]
        if recorded_ids != expected_ids and not attempt.work_of:
            yield f"at {attempt.id} the data root listed the tasks {recorded_ids}, expected {expected_ids}"


def _parse_recorded_task_ids(answer: str) -> list[str]:
    """Return the ids in an `answer` that contains `diary: ID ID.`"""
    _, _, suffix = answer.partition("diary:")
    id_list, _, _ = suffix.partition(".")
    return id_list.split()
