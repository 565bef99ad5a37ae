import pytest

from orchestrator.demo import commit, script, write
from tests.demo.host import eventually

CAMPAIGN = "evolution_campaign.json"
REQUEST = "post_task_evolution_request.json"


@pytest.fixture
def evolving(boot, provider):
    def start(model="scripted"):
        server = boot(provider.settings(evolve=True, model=model)).ready()
        server.put("state.json", server.read("state.json") | {"owner_chat_id": 1})
        server.put("owner_restart_no_resume.flag", {})
        return server

    return start


def test_a_cycle_is_absorbed_and_its_code_runs(evolving, provider):
    provider.objective = script(write("VERSION", "1.0.1\n"), commit("Bump"))
    server = evolving()
    server.run("Anything")
    eventually(lambda: server.read(CAMPAIGN)["absorbed_cycles_done"] == 1)
    (transaction,) = server.ready().read(CAMPAIGN)["transaction_history"]
    assert (transaction["cycle_outcome"], transaction["commit_sha"][:8]) == ("absorbed", server.state()["sha"])
    assert server.call("/api/health").json()["runtime_version"] == "1.0.1"
    assert not server.state()["evolution_enabled"]
    assert [task["type"] for task in server.call("/api/tasks").json()["tasks"]] == ["task", "evolution"]


def test_without_the_flag_a_chat_turn_starts_another_cycle(evolving):
    server = evolving()
    server.run("Anything")
    eventually(lambda: server.read(CAMPAIGN)["absorbed_cycles_done"] == 1)
    # The boot has used the flag up, so the second restart is followed by a turn, and that by a third cycle.
    server.ready().run("Another")
    assert eventually(lambda: server.read(CAMPAIGN)["absorbed_cycles_done"] >= 3)


def test_a_cycle_without_a_commit_is_a_no_op(evolving):
    server = evolving("scripted-noop")
    server.put(REQUEST, {"objective": "SCRIPTED-CYCLE"})
    history = eventually(lambda: server.read(CAMPAIGN).get("transaction_history"))
    assert [entry["cycle_outcome"] for entry in history] == ["no_op"]


def test_a_model_that_declines_leaves_only_the_counter(evolving):
    server = evolving("scripted-decline")
    server.run("Anything")
    server.idle()
    assert server.read("post_task_evolution_counter.json") == {"n": 1}
    assert not {CAMPAIGN, REQUEST} & {path.name for path in (server.data / "state").iterdir()}


def test_a_failing_pip_step_pauses_the_campaign(evolving, provider):
    provider.objective = script(write("requirements-runtime.lock", "./no-such-folder\n"), commit("Depend"))
    server = evolving()
    server.run("Anything")
    eventually(lambda: server.read(CAMPAIGN)["status"] == "paused")
    assert server.read(CAMPAIGN)["active_transaction"]["cycle_outcome"] == "waiting_for_restart"
    assert server.state()["sha"] == ""
