"""Requests in each layout in which a server surrounds a task with context, facts and a clock."""

from tests.support.calls import TOOLS, runs, said

SYSTEM = "Be useful."
RULE = "\n\n---\n\n"
END_MARKER = "[END SYSTEM NOTICE]"
CONTEXT_NOTICE = f"[SYSTEM NOTICE]\nMemory, up to {END_MARKER}.{RULE}Nothing yet."
SCHEMA_NOTICE = "[SYSTEM NOTICE]\nTool schemas."


def make_status_rows(second):
    """Return the context facts and the clock that end a request sent at `second`."""
    return [f"[CONTEXT_FACTS] {60 - second} s left", f"[Time: 2027-01-02T09:00:{second:02}Z]"]


def _to_messages(*texts):
    return [said("user", text) for text in texts]


def _to_blocks(*texts, kind="text"):
    return said("user", [{"type": kind, "text": text} for text in texts])


# Each maps a task and its trailing status rows to the opening user messages.
LAYOUTS = {
    "messages": lambda task, rows: [_to_blocks(task, *rows)],
    "openrouter": lambda task, rows: _to_messages(task, *rows),
    "custom-tools": lambda task, rows: _to_messages(SCHEMA_NOTICE, CONTEXT_NOTICE, task, *rows),
    "responses": lambda task, rows: [_to_blocks(text, kind="input_text") for text in (CONTEXT_NOTICE, task, *rows)],
    "local": lambda task, rows: _to_messages(f"{CONTEXT_NOTICE}\n{END_MARKER}\n\n{task}", *rows),
    "local-joined": lambda task, rows: _to_messages(RULE.join([f"{CONTEXT_NOTICE}\n{END_MARKER}\n\n{task}", *rows])),
    "local-joined-blocks": lambda task, rows: [_to_blocks(task, RULE, RULE.join(rows))],
    "local-paged": lambda task, rows: _to_messages(
        CONTEXT_NOTICE, RULE.join([f"[SYSTEM NOTICE continues]\nMore.\n{END_MARKER}\n\n{task}", *rows])
    ),
}


def build_request(layout, task, second, later_messages=()):
    """Build an agent round whose first-round status rows date from `second`."""
    messages = [*LAYOUTS[layout](task, make_status_rows(second)), *later_messages]
    if layout == "messages":
        return {"system": SYSTEM, "messages": messages, "tools": TOOLS}
    if layout == "responses":
        return {"instructions": SYSTEM, "input": messages, "tools": TOOLS}
    return {"messages": [said("system", SYSTEM), *messages], "tools": TOOLS}


def build_tool_round(second):
    """Return a tool call, its result and the status rows that follow it."""
    result = said("tool", "exit_code=0") | {"tool_call_id": "c1"}
    return [runs("c1", "ls"), result, *_to_messages(*make_status_rows(second))]


def build_safety_question(command, second):
    """Build a question whose timestamp and nonce depend on `second`."""
    question = f'{{"now": "2027-01-02T09:00:{second:02}+00:00"}}\n<call nonce="{second:016x}">{command}</call>'
    return {"messages": [said("system", "You are the Safety Supervisor."), said("user", question)]}
