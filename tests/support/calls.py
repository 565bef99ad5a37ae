"""Writes calls files as the gateway and `CallRecord` do, with no gateway."""

import json
from datetime import UTC, datetime, timedelta

from orchestrator.network.calls import ModelCall
from orchestrator.network.gateway.record import prompts, replies
from orchestrator.network.gateway.record.parts import Parts

TOOLS = [{"type": "function", "function": {"name": "run", "parameters": {}}}]
_START = datetime(2027, 1, 2, 9, tzinfo=UTC)


class Calls:
    """Each call starts two seconds after the last, and takes one."""

    def __init__(self):
        self.lines, self._parts = [], Parts()

    def add(self, request, reply, **fields):
        number, whole = len(self.lines) + 1, reply if isinstance(reply, dict) else {}
        known = {"call": number, "started_at": _START + timedelta(seconds=2 * number), "model": "m", "seconds": 1}
        known |= {"thread": prompts.thread_of(request), "has_tools": prompts.has_tools(request), "status": 200}
        if fields.get("status", 200) == 200:
            known |= {"answered_by": "m", "prompt_tokens": 100, "completion_tokens": 10, "cost_usd": 0.01}
            known |= {"empty": replies.is_empty(whole), "finish": replies.finish_of(whole)}
        head = json.dumps(ModelCall(**{"cost_usd": 0} | known | fields).model_dump(mode="json")).encode()[:-1]
        texts = self._parts.pack(request), json.dumps(reply).encode()
        self.lines.append(b'%s, "request": %s, "reply": %s}\n' % (head, *texts))
        return self

    def ask(self, system, user, answer):
        return self.add({"messages": [said("system", system), said("user", user)]}, chat(said("assistant", answer)))

    def work(self, task, rounds, answer="done", system="Be useful."):
        """A conversation in which each round is a command and its output. With no `answer`, it is broken off."""
        messages = [said("system", system), said("user", task)]
        for number, (command, output) in enumerate(rounds):
            self.add({"messages": messages, "tools": TOOLS}, chat(turn := runs(f"c{number}", command)))
            messages += [turn, {"role": "tool", "tool_call_id": f"c{number}", "content": output}]
        return self.add({"messages": messages, "tools": TOOLS}, chat(said("assistant", answer))) if answer else self

    def __bytes__(self):
        return b"".join(self.lines)


def said(role, content):
    return {"role": role, "content": content}


def runs(id, command):
    function = {"name": "run", "arguments": json.dumps({"cmd": command})}
    return said("assistant", None) | {"tool_calls": [{"id": id, "type": "function", "function": function}]}


def chat(message, finish="stop"):
    return {"choices": [{"message": message, "finish_reason": finish}]}
