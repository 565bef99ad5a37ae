"""The fields of `POST /api/tasks` that a benchmark's task may give, and the body that a task becomes."""

import json
import logging
from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from orchestrator.agent import Assignment, ServerFields
from orchestrator.options.fields import Items
from orchestrator.ouroboros.api import attachments
from orchestrator.text import one_line

log = logging.getLogger(__name__)
# A flag or a cell holds a list or a table as JSON.
_FROM_JSON = BeforeValidator(lambda value: json.loads(value) if isinstance(value, str) else value)
_TABLE = Annotated[dict[str, Any], _FROM_JSON]
# The server drops a value of the wrong type without a word.
_TYPES: dict[str, Any] = {
    "disabled_tools": Items[str],
    # It refuses `shared` for a task with a workspace, which every task of a run has.
    "memory_mode": Literal["forked", "empty"],
    "answer_protocol": Literal["", "final_answer_line"],
    "service_teardown": Literal["stop", "keep"],
    "allowed_resources": _TABLE,
    "resource_policy": _TABLE,
    "acceptance_claims": Annotated[list[dict[str, Any] | str], _FROM_JSON],
    "context_requires_self_body_docs": bool,
    **dict.fromkeys(("context", "constraints", "expected_output", "project_id"), str),
}
# A task file may well have columns of these names that mean something else.
_COMMON: dict[str, Any] = {
    "metadata": _TABLE,
    **dict.fromkeys(("chat_id", "depth"), int),
    **dict.fromkeys(("actor_id", "source", "session_id"), str),
}
_NOT_FOR_A_TASK = {
    "description": "give the task's own 'description'",
    "attachments": "give the task's own 'attachments'",
    "executor_ref": "give the task an 'image'",
    **dict.fromkeys(("timeout", "timeout_sec", "deadline_at"), "give the task's own 'timeout'"),
    **dict.fromkeys(("workspace_root", "workspace_mode"), "give the task's own 'workspace'"),
    **dict.fromkeys(("task_id", "type", "parent_task_id", "root_task_id", "delegation_role"), "leave it out"),
}


@cache
def _adapter(name: str) -> TypeAdapter[Any]:
    if name in _NOT_FOR_A_TASK:
        raise ValueError(f"'{name}' is set by the run; {_NOT_FOR_A_TASK[name]}")
    if name in (known := _TYPES | _COMMON):
        return TypeAdapter(known[name])
    if near := get_close_matches(name[:100].lower(), known, 1, 0.8):
        raise ValueError(f"has no field '{one_line(name, 80)}'; did you mean '{near[0]}'?")
    log.warning("passing '%s' to the server, which ignores a field that it does not know", one_line(name, 80))
    return TypeAdapter(Any)


def _checked(name: str, value: object) -> Any:
    adapter = _adapter(name)
    try:
        return adapter.dump_python(adapter.validate_python(value), mode="json")
    except ValidationError as error:
        why = error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        raise ValueError(f"has a bad '{name}': {one_line(why)}") from None
    except RecursionError:
        raise ValueError(f"has a bad '{name}': it is nested too deeply") from None


TASK_FIELDS = ServerFields(frozenset(_TYPES), _checked)


def body_of(assignment: Assignment, timeout_sec: int) -> Mapping[str, Any]:
    body: dict[str, Any] = {"memory_mode": "forked"}
    if assignment.wants_final_answer:
        body["answer_protocol"] = "final_answer_line"
    # Those that the server would leave out are in the folder too, and the instruction names them.
    if taken := [path for path in assignment.attachments if not attachments.is_named_like_a_credential(path)]:
        body["attachments"] = taken[: attachments.MAX_FILES]
    body |= {**assignment.server, "description": assignment.instruction, "timeout_sec": timeout_sec}
    return body | {"task_id": assignment.id, "workspace_mode": "external", "workspace_root": assignment.folder}
