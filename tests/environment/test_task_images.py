import json
import os
import secrets
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from click.testing import CliRunner

from orchestrator import BuildError
from orchestrator.cli.main import main
from orchestrator.engine import images
from orchestrator.engine.connection import connect
from orchestrator.image.base import base_image
from orchestrator.image.dockerfile import AHEAD, Dockerfile, ensure_image, holding, prepare_ahead
from orchestrator.image.task import builders, fetch
from orchestrator.image.task.store import ImageStore
from orchestrator.waiting import Cancelled, cancel_on, poll
from tests.support.registry import SIZE, registry


@pytest.fixture
def store(options, monkeypatch):
    monkeypatch.setenv("DOCKER_BUILDKIT", "0")
    yield (store := ImageStore(connect(), options.state.home))
    # The container of a cancelled build takes a moment to go.
    assert poll(lambda: (store.prune(), not store.present())[1] or None, 60)


@pytest.fixture
def address():
    with registry() as address:
        yield address


@pytest.fixture
def builds(monkeypatch):
    seen = []
    monkeypatch.setattr(fetch, "run_build", lambda *given: seen.append(given[1].tag) or builders.run_build(*given))
    return seen


def source(folder, text):
    folder.mkdir()
    (folder / "Dockerfile").write_text(text)
    (folder / "data").write_text(secrets.token_hex())
    return Dockerfile(folder)


def has(name):
    return images.find(connect(), name) is not None


def test_one_build_for_all_lanes_and_copies_and_prune_takes_its_base_too(tmp_path, options, store, builds, address):
    first = source(tmp_path / "a", f"FROM {address}/base\nCOPY data /\n")
    copy = Dockerfile(shutil.copytree(first.context, tmp_path / "b"))
    with ThreadPoolExecutor(6) as pool:
        (image,) = set(pool.map(lambda each: ensure_image(each, options), [first, copy] * 3))
    assert len(builds) == 1
    (copy.context / "data").write_text("edited")
    assert ensure_image(copy, options) != image

    def cli(*words):
        return json.loads(CliRunner().invoke(main, ["image", *words, "--json"], catch_exceptions=False).stdout)

    listed = {row["tag"]: row["kind"] for row in cli("ls") if row["kind"].startswith("task")}
    assert listed == {f"{address}/base": "task-pulled", **dict.fromkeys(builds, "task-built")}
    assert store.prune(3600) == []
    ensure_image(f"{address}/base:same", options)
    assert store.prune() == [*builds, f"{address}/base", f"{address}/base:same"]
    assert not has(image)


def test_a_failure_has_its_log_sees_no_key_and_is_remembered(tmp_path, options, store, builds, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-canary")
    text = f"FROM {base_image(options.state)}\nARG OPENAI_API_KEY N={secrets.token_hex()}\nRUN env; seq 500; exit 3\n"
    failing = source(tmp_path / "a", text)
    for _ in range(2):
        with pytest.raises(BuildError, match="code: 3") as caught:
            ensure_image(failing, options)
        assert "\nPATH=" in caught.value.log
        assert "\n1\n" in caught.value.log
        assert "canary" not in caught.value.log
    assert len(builds) == 1
    assert [each.origin for each in store.present()] == ["unnamed"]


def test_what_cannot_be_fetched(tmp_path, options, store, address):
    for wanted, cause in [
        (f"{address}/absent", "cannot pull the image"),
        ("../containers", "not the name of an image"),
        (Dockerfile(tmp_path), "Dockerfile is missing"),
        (source(tmp_path / "a", "FROM scratch\nBOGUS\n"), "unknown instruction"),
    ]:
        with pytest.raises(BuildError, match=cause):
            ensure_image(wanted, options)


def test_the_budget_evicts_the_least_recently_used_of_ours(options, store, address):
    options = options.replace(image_budget=SIZE * 7 // 2)
    users, held, old, used, new = (f"{address}/{name}" for name in ("users", "held", "old", "used", "new"))
    images.pull(connect(), users)
    try:
        with holding(held, options):
            for name in users, f"{users}:other", used, old, used, new:
                ensure_image(name, options)
            assert list(filter(has, [users, held, old, used, new])) == [users, held, used, new]
            assert store.prune() == [used, new]
        assert has(f"{users}:other")
    finally:
        images.remove(connect(), f"{users}:other")
        images.remove(connect(), users)


@pytest.mark.parametrize(("budget", "ahead"), [(1 << 30, AHEAD), (SIZE // 2, 1)])
def test_images_are_made_ready_a_few_ahead(options, store, address, budget, ahead):
    options, names, taken = options.replace(image_budget=budget), [f"{address}/n{n}" for n in range(9)], []

    def sources():
        for name in names:
            taken.append(name)
            yield name

    def waits_at(count):
        return poll(lambda: len(taken) > count or None, 60) and not poll(lambda: has(names[count]) or None, 0.4)

    with prepare_ahead(sources(), options):
        assert waits_at(ahead)
        assert all(map(has, names[:ahead]))
        with holding(names[0], options):
            assert waits_at(ahead + 1)
            assert has(names[0])
            assert has(names[ahead])


def step_runs(mark):
    return any(mark in row["Command"] and row["State"] == "running" for row in connect().api.containers())


def ends(is_running):
    return poll(lambda: not is_running() or None, 60)


def test_a_build_ends_when_it_is_cancelled_times_out_or_loses_its_controller(tmp_path, options, store):
    mark = secrets.token_hex()
    endless = source(tmp_path / "a", f"FROM {base_image(options.state)}\nRUN sleep 600 || echo {mark}\n")
    cancel = threading.Event()
    threading.Thread(target=lambda: (poll(lambda: step_runs(mark) or None, 60), cancel.set())).start()
    with pytest.raises(Cancelled), cancel_on(cancel):
        ensure_image(endless, options)
    assert ends(lambda: step_runs(mark))

    with pytest.raises(BuildError, match=r"did not end within 0\.5 s"):
        ensure_image(replace(endless, timeout=0.5), options)
    assert ends(lambda: step_runs(mark))

    with controller(endless) as process:
        assert poll(lambda: step_runs(mark) or None, 60)
        process.kill()
    assert ends(lambda: step_runs(mark))


def controller(wanted):
    code = "import sys; from orchestrator.image.dockerfile import *; "
    code += "ensure_image(Dockerfile(Path(sys.argv[1])), SandboxOptions())"
    return subprocess.Popen([sys.executable, "-c", code, wanted.context])


def test_buildkit_gets_a_copy_and_no_key_and_ends_with_the_controller(tmp_path, options, store, monkeypatch):
    """The program is a stand-in, since not every machine has buildx."""
    (program := tmp_path / "docker").write_text(
        '#!/bin/sh\n[ "$2" = --help ] && exec echo --progress\n'
        f'for last; do :; done; cd {tmp_path}; (env; echo "$@"; ls "$last") >seen; exec 9>alive; sleep 600\n'
    )
    program.chmod(0o755)
    os.mkfifo(tmp_path / "alive")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-canary")
    monkeypatch.delenv("DOCKER_BUILDKIT")
    wanted = source(tmp_path / "environment", "FROM scratch\n")
    with controller(wanted) as process, open(tmp_path / "alive") as alive:
        process.kill()
        assert alive.read() == ""
    seen = (tmp_path / "seen").read_text()
    assert "DOCKER_BUILDKIT=1" in seen
    assert set(seen.splitlines()[-2:]) == {"Dockerfile", "data"}
    assert "canary" not in seen
    assert str(wanted.context) not in seen
