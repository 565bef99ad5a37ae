"""Tasks that name an image or a whole folder, from the file to a cluster's worker."""

import json
from dataclasses import replace

import pytest

from orchestrator.batch.attempt.job import Job
from orchestrator.batch.cluster.controller.file_server import FileServer, Transfers
from orchestrator.batch.cluster.worker.file_client import FileClient, RemoteLane
from orchestrator.batch.options import Selection
from orchestrator.batch.store.inputs import FrozenInputs
from orchestrator.batch.tasks import Task, load_tasks, task_digests
from orchestrator.batch.tasks.batch import gather
from orchestrator.batch.tasks.digest import Contents
from orchestrator.batch.tasks.hiding import Places
from orchestrator.errors import InputError
from orchestrator.files.digest import listing


@pytest.fixture
def env(tmp_path):
    (tmp_path / "env/repo/.git/refs").mkdir(parents=True)
    for name in "Dockerfile", "repo/.git/HEAD", "repo/.git/index":
        (tmp_path / "env" / name).write_text("x")
    (tmp_path / "env/link").symlink_to("/nowhere")
    (tmp_path / "env/Dockerfile").chmod(0o666)
    (tmp_path / "env/repo").chmod(0o710)
    return tmp_path / "env"


def file_of(root, *rows):
    lines = (json.dumps({"id": str(n), "description": "d"} | row) for n, row in enumerate(rows))
    (root / "tasks.jsonl").write_text("\n".join(lines))
    return root / "tasks.jsonl"


def test_an_image_is_a_folder_or_a_name(env):
    names = ["debian", "org/app:1.2", "localhost:5000/a/b@sha256:ab12"]
    tasks = load_tasks(file_of(env.parent, *({"image": image, "solution": "ls"} for image in ["env", *names])))
    assert [(task.image, task.solution) for task in tasks] == [(image, "ls") for image in (env, *names)]


@pytest.mark.parametrize("image", ["./gone", "/gone", "gone/", "env/gone", "env/repo", "env/Dockerfile", "My Image"])
def test_a_path_with_no_dockerfile_is_a_fault(env, image):
    with pytest.raises(InputError, match="line 1: 'image'"):
        load_tasks(file_of(env.parent, {"image": image}))


def test_a_solution_is_judged_as_a_command(tmp_path):
    with pytest.raises(InputError, match="'solution' is Python"):
        load_tasks(file_of(tmp_path, {"solution": "import os"}))


def test_the_runs_image_is_for_tasks_that_name_none(env, tmp_path):
    places = Places(tmp_path / "run", tmp_path / "clone", False, {}, ())
    batch = gather(file_of(tmp_path, {}, {"image": "own"}), Selection(image=str(env)), places)
    assert [task.image for task in batch.tasks] == [env, "own"]


def test_what_counts_in_a_digest(env):
    plain = Task("a", "d")
    changes = {}, {"image": "a"}, {"image": "b"}, {"image": env}, {"folder": env}, {"variables": {"A": "1"}}
    assert len({task_digests([replace(plain, **change)])["a"] for change in changes}) == len(changes)
    assert task_digests([replace(plain, solution="ls")]) == task_digests([plain])
    before = task_digests([task := replace(plain, folder=env)])
    (env / "repo/.git/index").write_text("git status was here")
    assert task_digests([task]) == before
    (env / "repo/.git/HEAD").write_text("another")
    assert task_digests([task]) != before


def test_a_folder_reaches_a_worker_as_it_is(env, tmp_path):
    for name in "frozen", "scratch", "worker":
        (tmp_path / name).mkdir()
    task = FrozenInputs(Contents(), tmp_path / "frozen").take(Task("a", "d", image=env, folder=env))
    transfers = Transfers(FileServer(tmp_path / "scratch"))
    files = FileClient(lambda request: transfers.answer(request, tmp_path, ""), tmp_path / "home", tmp_path / "worker")
    arrived = RemoteLane(0, transfers, files, {})._localised(Job("1", task)).task
    for copy in task.folder, task.image, arrived.folder, arrived.image:
        assert copy != env
        assert (copy.name, listing(copy, modes=True)) == ("env", listing(env, modes=True))
