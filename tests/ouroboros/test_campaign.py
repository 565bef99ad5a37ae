import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.errors import SandboxUnreachable
from orchestrator.files.tree import Tree
from orchestrator.ouroboros.api.client import RunningServer
from orchestrator.ouroboros.api.state import supervisor_state_is_ready
from orchestrator.ouroboros.evolution import cycles
from orchestrator.ouroboros.evolution.campaign import (
    CAMPAIGN,
    COUNTER,
    REQUEST,
    STATE,
    absorb_idle_reason,
    absorbed_cycles_done,
    campaign_summary,
    summarise,
)
from orchestrator.ouroboros.evolution.owner_state import seed_owner_state
from orchestrator.sandbox.http import Reply

READY = {"supervisor_ready": True, "workers_total": 1, "workers_alive": 1, "sha": "old"}
JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("cycle_outcome"), inner),
)
KEYS = st.sampled_from(["status", "transaction_history", "active_transaction", "absorbed_cycles_done", "n", *READY])


@given(st.dictionaries(KEYS, JSON))
def test_any_state_gives_a_typed_answer(state):
    assert absorb_idle_reason(summarise(state, state)).startswith(("campaign_", "no_", "cycle_"))
    assert supervisor_state_is_ready(state) in (True, False)


def test_ready_needs_a_living_worker_and_no_error():
    assert supervisor_state_is_ready(READY)
    for change in {"supervisor_ready": False}, {"workers_total": 0}, {"workers_alive": 0}, {"supervisor_error": "x"}:
        assert not supervisor_state_is_ready(READY | change)


def test_seeding_keeps_other_state_and_can_open_a_campaign(tmp_path):
    root = tmp_path / "new"
    assert (campaign_summary(root)["present"], absorbed_cycles_done(root)) == (False, 0)
    seed_owner_state(root)
    Tree(root).write(STATE, b'{"kept": 1}')
    seed_owner_state(root, evolution_enabled=True)
    state = json.loads((root / STATE).read_text())
    assert {"kept": 1, "owner_chat_id": 1, "evolution_mode_enabled": True}.items() <= state.items()
    assert state["session_id"] and state["evolution_owner_stopped"] is False
    assert campaign_summary(root) == {
        "present": True,
        "status": "active",
        "source": "benchmark",
        "active_transaction": False,
        "absorbed_cycles_done": 0,
        "history_len": 0,
        "newest_outcome": "",
        "post_task_counter": 0,
    }


def history(first, outcome):
    return [{"transaction_id": f"t{index}", "cycle_outcome": outcome} for index in range(first, first + 50)]


ACTIVE = {"status": "active", "transaction_history": history(0, "absorbed")}


@pytest.mark.parametrize(
    ("files", "state", "reason"),
    [
        ({CAMPAIGN: ACTIVE | {"absorbed_cycles_done": 1}}, READY | {"sha": "new"}, "absorbed"),
        ({CAMPAIGN: ACTIVE | {"absorbed_cycles_done": 1}}, None, "timeout"),
        ({CAMPAIGN: ACTIVE}, READY, "cycle_not_enqueued"),
        ({CAMPAIGN: ACTIVE | {"transaction_history": history(1, "no_op")}}, READY, "cycle_no_op"),
        ({CAMPAIGN: ACTIVE | {"transaction_history": history(1, "abandoned")}}, READY, "cycle_not_absorbed"),
        ({CAMPAIGN: {"status": "paused", "active_transaction": {}}}, READY, "campaign_paused"),
        ({CAMPAIGN: ACTIVE | {"active_transaction": {}}}, READY | {"sha": "new"}, "timeout"),
        ({CAMPAIGN: ACTIVE}, READY | {"evolution_enabled": True}, "timeout"),
        ({CAMPAIGN: ACTIVE}, READY | {"running_count": 1}, "timeout"),
        ({CAMPAIGN: {}, REQUEST: {}}, READY, "timeout"),
        ({CAMPAIGN: {}, COUNTER: {"n": 1}}, READY, "no_promotion"),
        ({CAMPAIGN: {}}, READY, "no_decision"),
    ],
)
def test_the_absorb_wait_gives_up_only_on_proof(files, state, reason, tmp_path):
    """The campaign starts with a full history. `files` and `state` are what the server shows from then on."""
    data = Tree(tmp_path)
    data.write(CAMPAIGN, json.dumps(ACTIVE).encode())

    def request(*_, **__):
        for name, content in files.items():
            data.write(name, json.dumps(content).encode())
        if state is None:
            raise SandboxUnreachable("re-executing")
        return Reply(200, json.dumps(state).encode())

    handle = SimpleNamespace(data=data, request=request)
    result = cycles.wait_for_absorb(RunningServer(handle), "old", 0, 0.8 if reason == "timeout" else 30, 0.5, 1)
    assert (result["reason"], result["absorbed"]) == (reason, reason == "absorbed")
    assert set(result) == {"absorbed", "new_sha", "cycles", "reason", "campaign"}
