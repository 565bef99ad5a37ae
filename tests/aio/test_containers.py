"""`orchestrator.aio` on the engine, and an `Environment` in a pool."""

import asyncio
import itertools
import json
import threading
from contextlib import suppress

import anyio
import pytest

from orchestrator import Environment, EnvironmentSpec, InputError, Pool, RunOptions, Service, aio
from orchestrator.batch.events import RunEnded
from orchestrator.demo import say, script, shell
from orchestrator.image.base import base_image
from orchestrator.sandbox.limits import how_many_fit_in_memory
from tests.support.engine import leftovers

SLEEPERS = "cat /proc/[0-9]*/cmdline | tr '\\0' '\\n' | grep -cx 'slee[p]'"


@pytest.fixture
def image(options):
    return base_image(options.state)


async def cancel(task):
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


def test_a_cancelled_command_has_ended_and_a_cancelled_block_has_stopped(image, options):
    async def main():
        environment, heard = aio.Environment(image, options), []
        with anyio.CancelScope() as block:
            async with environment:
                with anyio.CancelScope() as command:

                    async def hear(content, is_error):
                        heard.append((content, is_error, threading.current_thread()))
                        command.cancel()

                    await environment.exec("setsid sleep 600 & echo up >&2; sleep 600", on_output=hear)
                assert heard == [(b"up\n", True, threading.current_thread())]
                for step in range(30):
                    await asyncio.sleep(step / 10_000, task := asyncio.create_task(environment.exec("sleep 600")))
                    await cancel(task)
                assert (await environment.exec(SLEEPERS)).stdout == "0\n"
                block.cancel()
                await environment.exec("sleep 600")
        assert block.cancelled_caught and leftovers(options) == []

    anyio.run(main)


@pytest.mark.parametrize("kind", ["environment", "server"])
def test_a_start_that_is_cancelled_at_any_moment_leaves_nothing(kind, image, reference, settings_file, options):
    async def main():
        if kind == "server":
            await (sandbox := aio.IsolatedServer(reference, None, settings_file, options=options)).prepare()
        else:
            sandbox = aio.Environment(image, options)
        for step in itertools.count():
            with suppress(TimeoutError):
                await asyncio.wait_for(sandbox.start(), 0.02 * (10 if kind == "server" else 3) ** step)
                break
            assert not sandbox.is_running and leftovers(options) == []
        await sandbox.check()
        await sandbox.stop()
        assert step and leftovers(options) == []

    asyncio.run(main())


def test_a_cancelled_submit_or_command_does_not_go_on_in_the_server(reference, settings_file, options):
    async def main():
        async with aio.IsolatedServer(reference, None, settings_file, options=options) as server:
            for moment, command in (0.003, "sleep 600"), (0.02, "sleep 600"), (0.3, "trap '' TERM; sleep 600"):
                await asyncio.sleep(moment, task := asyncio.create_task(server.exec(command)))
                await cancel(task)
                assert (await server.exec(SLEEPERS)).stdout == "0\n", moment

            await asyncio.sleep(0, task := asyncio.create_task(server.submit(script(shell("sleep 600")))))
            await cancel(task)
            (record,) = (await server.request("GET", "/api/tasks")).json()["tasks"]
            assert (await server.wait_task(record["task_id"], 60))["status"] == "cancelled"
            assert (await server.wait_task(await server.submit(script(say("4"))), 60))["result"] == "4"

    asyncio.run(main())


def test_a_cancelled_run_records_its_attempt_and_leaves_nothing(reference, settings_file, model, options, tmp_path):
    tasks, events = tmp_path / "tasks.jsonl", []
    tasks.write_text(json.dumps({"id": "slow", "description": script(shell("sleep 600")), "check": "true"}))
    given = RunOptions(repo=reference, settings=settings_file, out=tmp_path / "run", quiet=True)

    async def main():
        task = asyncio.create_task(aio.run(tasks, given, events.append))
        while not (task.done() or any(call.kind == "task" for call in model.calls)):
            await asyncio.sleep(0.02)
        await cancel(task)
        assert leftovers(options) == []

    asyncio.run(main())
    assert isinstance(events[-1], RunEnded)
    assert json.loads((tmp_path / "run/results.jsonl").read_text())["outcome"] == "cancelled"


def test_a_pool_gives_back_what_its_factory_made_and_a_cancelled_lease_stops_it(image, options):
    class Mine(aio.Environment):
        pass

    async def main():
        async with aio.Pool(lambda: Mine(image, options), size=0) as pool:
            with anyio.CancelScope() as scope:
                async with pool.lease() as environment:
                    assert type(environment) is Mine and (await environment.exec("echo hi")).stdout == "hi\n"
                    scope.cancel()
                    await environment.exec("sleep 600")
            assert scope.cancelled_caught and leftovers(options) == []
            with anyio.move_on_after(0.05):
                await pool.acquire()
        assert leftovers(options) == []
        with pytest.raises(InputError, match=r"must return an aio\.Environment"):
            await aio.Pool(lambda: Environment(image, options)).start()

    asyncio.run(main())


def test_a_pool_of_environments_fits_in_memory_and_replaces_one_whose_files_have_changed(image, options, tmp_path):
    (note := tmp_path / "note").write_text("old")
    spec = EnvironmentSpec({"main": Service(image, files={"/note": note}, memory=64 << 20)})
    with Pool(lambda: Environment(spec, options), size=1, total=2) as pool:
        assert pool.limit == how_many_fit_in_memory(options.replace(memory="64m").limits)
        pool.wait_until_full()
        (waiting,) = pool.ready
        with pool.lease() as first:
            assert first is waiting
            first.write_file("/mark", "")
        pool.wait_until_full()
        note.write_text("new")
        with pool.lease() as second:
            assert second.exec("cat /note /mark").stdout == "new"
    assert leftovers(options) == []
