"""The host's side of the gateway's record of model calls."""

import io
import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import BaseModel, Field

from orchestrator.network.gateway.config import CONTENT, EVENTS, ORDERS, Orders
from orchestrator.network.gateway.record.parts import unpack
from orchestrator.network.gateway.record.prices import TokenCounts, cost_of, price_for

_Place = tuple[int, int] | None
_LABEL = "label"
_MAX_EVENT_BYTES = 1 << 16


class ModelCall(BaseModel, frozen=True):
    """One call. Its texts come from a sandbox or a provider, so they are untrusted."""

    call: int = Field(description="Its number in the record, from 1.")
    started_at: datetime
    provider: str = ""
    model: str = Field(default="", description="The one that was asked for.")
    thread: str = Field(default="", description="Shared by the rounds of a conversation, and by tries at a question.")
    has_tools: bool = False
    status: int | None = Field(default=None, description="None while it is open; 0 if the provider sent none.")
    error: str = ""
    refused: str = Field(default="", description="Why the gateway did not forward it.")
    seconds: float = 0
    silent_seconds: float = Field(default=0, description="The longest that the provider said nothing.")
    answered_by: str = ""
    finish: str = ""
    empty: bool = Field(default=False, description="The reply has neither text nor a call of a tool.")
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    estimated: bool = Field(default=False, description="The provider counted no tokens, so they follow the bytes.")
    cost_usd: float | None = None


class ModelUse(BaseModel, frozen=True):
    """What one model answered. A cost of None is unknown."""

    calls: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cost_usd: float | None = 0.0

    @classmethod
    def of(cls, calls: Sequence[ModelCall]) -> "ModelUse":
        costs = [call.cost_usd for call in calls]
        return cls(
            calls=len(calls),
            prompt_tokens=sum(call.prompt_tokens for call in calls),
            completion_tokens=sum(call.completion_tokens for call in calls),
            cost_usd=None if None in costs else round(sum(filter(None, costs)), 9),
        )


def use_by_model(calls: Sequence[ModelCall]) -> dict[str, ModelUse]:
    answered = defaultdict(list)
    for call in calls:
        if call.answered_by:
            answered[call.answered_by].append(call)
    return {model: ModelUse.of(own) for model, own in answered.items()}


def find_agent_model(calls: Sequence[ModelCall]) -> str:
    """Return the model that answered most rounds of the agent's conversation, which is the first with tools, or ""."""
    rounds = [call for call in calls if call.has_tools]
    models = Counter(call.answered_by for call in rounds if call.answered_by and call.thread == rounds[0].thread)
    return max(models, key=models.__getitem__, default="")


def make_record_folder(folder: Path) -> None:
    folder.mkdir()
    for name in ORDERS, EVENTS:
        (folder / name).touch()


class CallRecord:
    """Follows the record in `folder`. It holds the calls since the last `begin`, or all if there was none."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._offset = folder, 0
        self._orders = Orders(record=0, allowance=None, prices={})
        self._rows: dict[int, dict[str, Any]] = {}
        # By our clock: the gateway's may be that of a virtual machine.
        self._heard: dict[int, float] = {}

    @classmethod
    def find(cls, folder: Path, label: str) -> "CallRecord | None":
        """The record that another process has begun under this label, only to be read. None once it is gone."""
        try:
            number, _, found = (folder / _LABEL).read_text().partition(" ")
            if found != label:
                return None
            record = cls(folder)
            record._orders["record"] = int(number)
            record.read()
        except (OSError, ValueError):
            return None
        return record

    def follow(self) -> "CallRecord":
        """Return a second reader, whose `read` gives the calls that end from now on."""
        follower = CallRecord(self._folder)
        follower._orders["record"] = -1
        with (self._folder / EVENTS).open("rb") as file:
            start = file.seek(max(0, file.seek(0, io.SEEK_END) - _MAX_EVENT_BYTES))
            # The last line may still be incomplete.
            follower._offset = start + file.read().rfind(b"\n") + 1
        return follower

    def begin(self, allowance: float | None, prices: Mapping[str, Mapping[str, float | None]], label: str = "") -> None:
        """Start a new record. The gateway forwards no call once those in it have cost `allowance` dollars."""
        with suppress(OSError):  # only a viewer needs it
            (self._folder / _LABEL).write_text(f"{self._orders['record'] + 1} {label}")
        (self._folder / CONTENT.format(self._orders["record"])).unlink(missing_ok=True)
        table = {model: dict(price) for model, price in prices.items()}
        self._order(Orders(record=self._orders["record"] + 1, allowance=allowance, prices=table))
        self._rows, self._heard = {}, {}

    def forward_no_more(self) -> None:
        self._order(self._orders | {"allowance": 0})

    def _order(self, orders: Orders) -> None:
        self._orders = orders
        with (self._folder / ORDERS).open("a") as file:
            file.write(json.dumps(orders) + "\n")

    def read(self) -> list[ModelCall]:
        """Take in new events. Returns the calls that have ended, those of an earlier record too."""
        ended = []
        with (self._folder / EVENTS).open("rb") as file:
            file.seek(self._offset)
            for line in (line for line in file if line.endswith(b"\n")):
                self._offset += len(line)
                event = json.loads(line)
                if event.get("answered_by") and event["cost_usd"] is None:
                    event["cost_usd"] = self._cost(event)
                if event.pop("record") == self._orders["record"]:
                    self._rows.setdefault(event["call"], {}).update(event)
                    self._heard[event["call"]] = time.monotonic()
                    if "status" in event:
                        del self._heard[event["call"]]
                if "cost_usd" in event:
                    ended.append(ModelCall.model_validate(event))
        return ended

    def _cost(self, event: Mapping[str, Any]) -> float | None:
        """For a call that a server made as it booted, before the gateway had the prices."""
        price = price_for(event["provider"], event["model"], self._orders["prices"])
        return (
            cost_of(TokenCounts(*(event[f"{name}_tokens"] for name in TokenCounts._fields)), price) if price else None
        )

    @property
    def has_open_calls(self) -> bool:
        return bool(self._heard)

    def calls(self) -> list[ModelCall]:
        """As of the last `read`. An open call has been silent until now."""
        now, rows = time.monotonic(), dict(self._rows)
        for number, heard in self._heard.items():
            silent = round(max(rows[number].get("silent_seconds", 0), now - heard), 3)
            rows[number] = rows[number] | {"silent_seconds": silent}
        return [ModelCall.model_validate(row) for row in rows.values()]

    def write(self, target: BinaryIO) -> None:
        """Each call as a line of JSON, with its request and reply."""
        path = self._folder / CONTENT.format(self._orders["record"])
        with path.open("rb") if path.exists() else io.BytesIO() as content:

            def stored(place: _Place) -> bytes:
                content.seek(place[0] if place else 0)
                return (place and content.read(place[1])) or b"null"

            for call in self.calls():
                row, start = self._rows[call.call], json.dumps(call.model_dump(mode="json")).encode()[:-1]
                texts = stored(row.get("request")), stored(row.get("reply"))
                target.write(b'%s, "request": %s, "reply": %s}\n' % (start, *texts))


def read_calls(path: Path | str) -> Iterator[dict[str, Any]]:
    """The lines of an attempt's `calls.jsonl`, each with its `request` whole, as it was sent."""
    known: list[Any] = []
    with open(path, "rb") as lines:
        for call in map(json.loads, lines):
            yield call | {"request": call["request"] and unpack(call["request"], known)}


def usage_of(calls: Sequence[ModelCall]) -> dict[str, Any]:
    """The fields of an attempt's line. A cost is not final if the provider may charge more than the record shows."""
    total = ModelUse.of([call for call in calls if call.status is not None])
    unsure = any(not call.status or call.estimated for call in calls)
    fields = {"cost_final": not unsure, "models": use_by_model(calls), "agent_model": find_agent_model(calls)}
    return total.model_dump(exclude={"calls"}) | fields
