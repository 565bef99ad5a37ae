"""Records every model call in a folder that no sandbox sees, and holds calls to the allowance that the host sets.

An event has the number of its `record` and `call`, and the fields of `network.calls.ModelCall` that have become known.
Requests and replies go to a file of their own, in which the event gives their place, so that following costs little.
"""

import json
import os
import threading
import time
from pathlib import Path
from typing import Any

from ..config import CONTENT, EVENTS, ORDERS, Orders, RouteConfig
from . import prompts, replies
from .parts import Parts
from .prices import TokenCounts, cost_of, price_for
from .prompts import CallRefused, Json

# For one record: an attempt, or outside a run the life of a sandbox.
MAX_CALLS = 50_000
MAX_CONTENT = 256 << 20
_MAX_REFUSALS = 1000
_SECONDS_BETWEEN_SIGNS = 1
# For a reply that counts no tokens. Text has about four bytes to a token, so this errs on the high side.
_BYTES_TO_A_TOKEN = 3


def _append(path: Path, line: bytes) -> int:
    """Returns where the line starts."""
    try:
        with path.open("ab") as file:
            file.write(line + b"\n")
            return file.tell() - len(line) - 1
    except OSError as error:
        # A call that is not recorded would be neither paid for nor judged.
        os.write(2, f"cannot record model calls: {error}\n".encode())
        os._exit(1)


class _Tally:
    """The state of one record."""

    def __init__(self, number: int) -> None:
        self.number, self.parts = number, Parts()
        self.calls = self.refusals = self.stored = 0
        self.spent, self.unpriced = 0.0, False


class Recorder:
    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.RLock()
        self._orders: Orders = {"record": 0, "allowance": None, "prices": {}}
        self._orders_read, self._tally = 0, _Tally(0)

    def begin(self, route: RouteConfig, path: str, body: bytes, *, web_search: bool) -> tuple["OpenCall", bytes]:
        """The call, and the body to forward. Raises `CallRefused`."""
        # One at a time, which also bounds the memory that parsing takes.
        with self._lock:
            self._read_orders()
            tally, request = self._tally, {}
            try:
                request = prompts.parse(body)
                changed = self._admit(route, path, request, web_search=web_search)
            except CallRefused as refusal:
                self.refuse(route, request, refusal)
                raise
            call = OpenCall(self, tally, route, request, len(body))
            call.tell(**call.opening, request=self.store(tally, request, packed=True))
            return call, json.dumps(changed).encode() if changed else body

    def refuse(self, route: RouteConfig, request: Json, refusal: CallRefused) -> None:
        with self._lock:
            self._read_orders()
            self._tally.refusals += 1
            if self._tally.refusals <= _MAX_REFUSALS:
                call = OpenCall(self, self._tally, route, request, 0)
                call.tell(**call.opening, status=refusal.status, refused=refusal.why, error=str(refusal), cost_usd=0)

    def _admit(self, route: RouteConfig, path: str, request: Json, *, web_search: bool) -> Json | None:
        tally, allowance = self._tally, self._orders["allowance"]
        if not web_search and prompts.asks_for_the_web(request):
            raise CallRefused(403, "web", "the sandbox may not use the provider's web search; --web-search allows it")
        if tally.number and tally.calls >= MAX_CALLS:
            raise CallRefused(403, "size", f"an attempt may make {MAX_CALLS:,} model calls")
        if allowance is None:
            return None
        if tally.unpriced or round(tally.spent, 9) >= allowance:
            raise CallRefused(402, "cap", "the task has ended, or the run has reached its spending cap")
        if not route["states_cost"] and self.price(route, model := str(request.get("model"))) is None:
            raise CallRefused(
                403, "price", f"the run has a spending cap, and no --price for {route['provider']}::{model}"
            )
        # The other formats always count their tokens.
        return prompts.with_usage(request if path.endswith("/completions") else request | {"stream": False})

    def _read_orders(self) -> None:
        with (self._folder / ORDERS).open("rb") as file:
            file.seek(self._orders_read)
            for line in (line for line in file if line.endswith(b"\n")):
                self._orders, self._orders_read = json.loads(line), self._orders_read + len(line)
        if self._orders["record"] != self._tally.number:
            self._tally = _Tally(self._orders["record"])

    def price(self, route: RouteConfig, model: str) -> dict[str, float | None] | None:
        return price_for(route["provider"], model, self._orders["prices"])

    def store(self, tally: _Tally, content: Any, *, packed: bool = False) -> tuple[int, int] | None:
        """Its place and length, or None past the limit."""
        with self._lock:
            if tally.stored >= MAX_CONTENT or tally.calls > MAX_CALLS or tally is not self._tally:
                return None
            text = tally.parts.pack(content) if packed else json.dumps(content).encode()
            tally.stored += len(text)
            return _append(self._folder / CONTENT.format(tally.number), text), len(text)

    def tell(self, tally: _Tally, call: int, fields: Json) -> None:
        with self._lock:
            if "cost_usd" in fields:
                tally.spent += fields["cost_usd"] or 0
                tally.unpriced |= fields["cost_usd"] is None
            if tally.number or call <= MAX_CALLS:
                _append(self._folder / EVENTS, json.dumps({"record": tally.number, "call": call, **fields}).encode())


class OpenCall:
    def __init__(self, recorder: Recorder, tally: _Tally, route: RouteConfig, request: Json, size: int) -> None:
        tally.calls += 1
        self._recorder, self._tally, self._route, self._number, self._size = recorder, tally, route, tally.calls, size
        self._model = str(request.get("model") or "")[:200]
        self._began = self._heard = self._told = time.monotonic()
        self._silent = 0.0
        self._reader = replies.ReplyReader(is_stream=False)
        self.opening = {"started_at": time.time(), "provider": route["provider"], "model": self._model}
        self.opening |= {"thread": prompts.thread_of(request), "has_tools": prompts.has_tools(request)}

    def tell(self, **fields: Any) -> None:
        self._recorder.tell(self._tally, self._number, fields)

    def expect(self, content_type: str) -> None:
        self._reader = replies.ReplyReader.from_content_type(content_type)

    def hear(self, chunk: bytes) -> None:
        if self._reader.feed(chunk) and (now := self._end_silence()) > self._told + _SECONDS_BETWEEN_SIGNS:
            self._told = now
            self.tell(silent_seconds=round(self._silent, 3))

    def _end_silence(self) -> float:
        now = time.monotonic()
        self._silent, self._heard = max(self._silent, now - self._heard), now
        return now

    def end(self, status: int, fault: str = "") -> None:
        """`fault` is what broke the call off. Status 0 means that the provider gave none."""
        reply, flaw = self._reader.finish()
        error = replies.error_of(reply) or fault or flaw or ("" if status < 300 else json.dumps(reply)[:1000])
        whole = reply if isinstance(reply, dict) else {}
        if not error and not whole.keys() & {"choices", "content", "output", "data", "usage", "done"}:
            error = f"the reply is no answer: {json.dumps(reply)[:1000]}"
        tokens, cost = replies.tokens_of(whole), replies.stated_cost(whole)
        answered = 200 <= status < 300 and not (error and replies.is_empty(whole))
        if estimated := answered and tokens is None:
            tokens = TokenCounts(self._size // _BYTES_TO_A_TOKEN, len(json.dumps(reply)) // _BYTES_TO_A_TOKEN)
        if cost is None and tokens and (price := self._recorder.price(self._route, self._model)):
            cost = cost_of(tokens, price)
        self.tell(
            **self.opening,
            status=status,
            error=error,
            seconds=round(self._end_silence() - self._began, 3),
            silent_seconds=round(self._silent, 3),
            answered_by=str(whole.get("model") or self._model)[:200] if answered else "",
            finish=replies.finish_of(whole),
            empty=replies.is_empty(whole),
            **{f"{name}_tokens": count for name, count in (tokens or TokenCounts())._asdict().items()},
            estimated=estimated,
            # A provider's fault must not stop a run for want of a price.
            cost_usd=cost if answered and not error else cost or 0,
            reply=self._recorder.store(self._tally, reply),
        )
