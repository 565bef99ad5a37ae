"""Reads a calls file in linear time. To put each request together, as `read_calls` does, takes quadratic time."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from orchestrator.network.calls import ModelCall
from orchestrator.network.gateway.record.prompts import Json, objects
from orchestrator.trajectory.messages import (
    ChatMessage,
    message_of_reply,
    messages_in,
    separate_notices,
    tool_definition,
)

# A bound on memory, counted in JSON values, which take about a hundred bytes each. A small file can stand for a huge
# trajectory, since a request names an earlier message by its number, so each use of a message counts too.
MAX_VALUES = 5_000_000
_BYTES_A_VALUE, _VALUES_A_MESSAGE = 100, 20
_CONTENT = b', "request": '
_UNREADABLE = (ValueError, RecursionError, LookupError, TypeError, AttributeError)
_Ranges = list[list[int]]


class Exchange(NamedTuple):
    """One call. In its request, `history` items go up to the model's last turn, and the `latest` messages follow.

    `earlier` is what is new in the history, or all of it in the first call of a thread.
    """

    call: ModelCall
    reply: ChatMessage
    earlier: list[ChatMessage]
    latest: list[ChatMessage]
    history: int | None = None
    tools: Iterable[Json] = ()


class CallsReader:
    """`cut_at` is the first line whose messages could not be read, or 0."""

    def __init__(self) -> None:
        self.cut_at = 0
        self._parts: list[Any] = []
        self._messages: dict[tuple[int, bool], tuple[list[ChatMessage], int]] = {}
        self._threads: set[str] = set()
        self._room = MAX_VALUES

    def read(self, lines: Iterable[bytes]) -> Iterator[Exchange]:
        for number, line in enumerate(filter(bytes.strip, lines), 1):
            call, (head, found, _) = None, line.partition(_CONTENT)
            try:
                call = ModelCall.model_validate(json.loads(head + b"}" if found else head))
                exchange = self._exchange(call, line)
            except _UNREADABLE:
                # Later requests count the parts of this one, so they cannot be read either.
                self._room, exchange = -1, None
            if not exchange:
                self.cut_at = self.cut_at or number
            if call:
                yield exchange or Exchange(call, ChatMessage("assistant"), [], [])

    def _spend(self, values: int) -> None:
        self._room -= values
        if self._room < 0:
            raise ValueError("past the limit")

    def _exchange(self, call: ModelCall, line: bytes) -> Exchange | None:
        self._spend(line.count(b",") + line.count(b"[") + line.count(b"{"))
        row = json.loads(line)
        reply = message_of_reply(row.get("reply"))
        if not (packed := row.get("request")):
            return Exchange(call, reply, [], []) if call.refused else None
        new_from = len(self._parts) if call.thread in self._threads else 0
        self._threads.add(call.thread)
        self._parts += packed["new"]
        places = {name: [[at, at + 1]] if isinstance(at, int) else at for name, at in packed["parts"].items()}

        system = places.get("system") or places.get("instructions") or []
        earlier = [m for number in self._numbers(system, new_from) for m in self._message(number, is_system=True)]
        history, latest = self._split(places.get("messages") or places.get("input") or [])
        earlier += [message for number in self._numbers(history, new_from) for message in self._message(number)]
        offered = self._numbers(places.get("tools") or places.get("functions") or [], 0)
        tools = (tool_definition(tool) for number in offered for tool in objects(self._parts[number]))
        return Exchange(call, reply, earlier, latest, sum(end - start for start, end in history), tools)

    def _split(self, ranges: _Ranges) -> tuple[_Ranges, list[ChatMessage]]:
        """The ranges up to the model's last turn, and the messages after it."""
        before, after = [list(each) for each in ranges], []
        while before:
            start, end = before[-1]
            if end <= start:
                before.pop()
            elif (messages := self._message(end - 1))[0].role == "assistant":
                break
            else:
                after.append(messages)
                before[-1][1] -= 1
        return before, list(chain.from_iterable(reversed(after)))

    def _numbers(self, ranges: _Ranges, least: int) -> Iterator[int]:
        return chain.from_iterable([range(max(start, least), min(end, len(self._parts))) for start, end in ranges])

    def _message(self, number: int, *, is_system: bool = False) -> list[ChatMessage]:
        if (key := (number, is_system)) not in self._messages:
            part = self._parts[number]
            item = {"role": "system", "content": [part]} if is_system else part
            messages = list(chain.from_iterable(map(separate_notices, messages_in(item))))
            size = sum(len(m.text) + len(m.reasoning) + len(m.answers) + len(str(m.tool_uses)) for m in messages)
            self._messages[key] = messages, size // _BYTES_A_VALUE + _VALUES_A_MESSAGE * len(messages)
        messages, values = self._messages[key]
        self._spend(values)
        return messages
