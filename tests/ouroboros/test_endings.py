"""What a task's record says about how it ended, or why it will not go on."""

import pytest

from orchestrator.agent import Ending
from orchestrator.ouroboros.api.endings import classify_ending
from orchestrator.ouroboros.api.pauses import PauseKind, find_pause, is_held_at_boot

EXHAUSTED = {"status": "failed", "reason_code": "budget_exhausted"}
TASK_CAP = {"resource_limit": {"scope": "root"}}
ENDLESS_SLEEP = {"sleep": {"tasks": [], "runs": [], "wake_at": "", "any_mail": True}}


def make_queued(reason_code, **fields):
    return {"status": "scheduled", "reason_code": reason_code, **fields}


def make_waiting(**fields):
    return {"status": "running", "owner_wait": {"state": "waiting", **fields}}


def make_paused(reason_code, **fields):
    return make_queued(reason_code, paused="yes", **fields)


@pytest.mark.parametrize(
    ("record", "is_shared", "has_worked", "expected"),
    [
        ({"status": "completed", "reason_code": "final_message"}, False, True, Ending.ANSWERED),
        ({"status": "failed", "reason_code": "round_limit"}, False, True, Ending.GAVE_UP),
        ({"status": "completed", "reason_code": "deadline_local"}, False, True, Ending.OUT_OF_TIME),
        ({"status": "failed", "reason_code": "deadline_exhausted"}, False, True, Ending.OUT_OF_TIME),
        ({}, False, True, Ending.OUT_OF_TIME),
        ({"status": "failed", "reason_code": "provider_unavailable"}, False, True, Ending.CRASHED),
        ({"status": "failed", "outcome_axes": {"execution": {"status": "infra_failed"}}}, False, True, Ending.CRASHED),
        ({"status": "cancelled", "outcome_axes": [1], "reason_code": 5}, False, True, Ending.CRASHED),
        (EXHAUSTED, False, True, Ending.GAVE_UP),
        (EXHAUSTED, True, True, Ending.FAULT),
        (EXHAUSTED | TASK_CAP, True, True, Ending.GAVE_UP),
        (make_paused("budget_exhausted"), False, False, Ending.FAULT),
        (make_paused("budget_paused", **TASK_CAP), True, True, Ending.GAVE_UP),
        (make_paused("budget_paused", **TASK_CAP), False, False, Ending.FAULT),
        (make_paused("budget_paused"), False, True, Ending.GAVE_UP),
        (make_paused("budget_paused"), True, True, Ending.FAULT),
        (make_paused("owner_paused"), False, True, Ending.GAVE_UP),
        (make_paused("awaiting_moon"), False, True, Ending.FAULT),
    ],
)
def test_record_is_classified_by_its_status_and_reason_code(record, is_shared, has_worked, expected):
    assert classify_ending(record, is_budget_shared=is_shared, has_worked=has_worked)[0] is expected


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (make_queued("budget_paused"), PauseKind.BUDGET),
        (make_queued("authority_paused"), PauseKind.OWNER),
        (make_queued("owner_restart_hold"), PauseKind.OWNER),
        ({"status": "running", "reason_code": "saved_work_hold", "current_stop": {"state": "held"}}, PauseKind.OWNER),
        (make_waiting(reason="owner"), PauseKind.OWNER),
        (make_queued("model_sleeping", resource_limit=ENDLESS_SLEEP), PauseKind.SLEEP),
        (make_waiting(reason="sleep", **ENDLESS_SLEEP), PauseKind.SLEEP),
        (make_queued("awaiting_moon"), PauseKind.UNKNOWN),
        ({"status": "hibernating"}, PauseKind.UNKNOWN),
    ],
)
def test_pause_that_nobody_will_end_is_found(record, expected):
    assert find_pause(record).kind is expected


@pytest.mark.parametrize(
    "record",
    [
        {},
        make_queued(""),
        {"status": "cancelled", "reason_code": "budget_paused"},
        {"status": "running", "reason_code": "model_sleeping", "current_stop": {}},
        make_queued("authority_paused", resource_limit={"auto_resume": True}),
        make_queued("model_sleeping", resource_limit={"sleep": {"wake_at": "2027-01-01T00:00:00+00:00"}}),
        make_waiting(reason="sleep", sleep={"tasks": ["child"]}),
        make_waiting(reason="owner", wait_deadline_at="2027-01-01T00:00:00+00:00"),
        make_waiting(reason="review"),
        make_waiting(reason="owner", state="resumed"),
    ],
)
def test_wait_that_ends_by_itself_is_no_pause(record):
    assert find_pause(record) is None


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ({"status": "running", "reason_code": "saved_work_hold"}, True),
        ({"status": "scheduled", "reason_code": "owner_restart_hold"}, True),
        ({"status": "running", "reason_code": "awaiting_moon"}, False),
        ({"status": "running"}, False),
        ({"status": "scheduled"}, False),
    ],
)
def test_held_task_is_recognized_at_boot_also_if_it_reads_as_running(task, expected):
    assert is_held_at_boot(task) is expected
