"""Decides when to ask the server about a task. A request costs it about 15 ms, and the gateway's record nothing."""

import time

from orchestrator.network.calls import CallRecord

_TOOL_CALL_FINISH_REASONS = ("tool_calls", "tool_use", "function_call")
_MIN_INTERVAL, _INITIAL_INTERVAL, _MAX_INTERVAL = 0.05, 0.3, 2.0


class RequestPacer:
    """Requests are frequent just after the model has given a final answer or failed, and then back off."""

    def __init__(self, calls: CallRecord) -> None:
        self._calls = calls.follow()
        self._interval = _INITIAL_INTERVAL
        self._due_at = 0.0
        self._is_task_ending = False

    def is_due(self) -> bool:
        """Return whether to make a request now. If so, the next one is scheduled."""
        now = time.monotonic()
        for call in self._calls.read():
            # A call without tools is a safety check in mid-task, and a reflection after the final answer.
            if call.has_tools or call.error:
                self._is_task_ending = call.finish not in _TOOL_CALL_FINISH_REASONS
            if self._is_task_ending:
                self._interval = _MIN_INTERVAL
                self._due_at = min(self._due_at, now + _MIN_INTERVAL)
        if now < self._due_at:
            return False
        self._due_at = now + self._interval
        self._interval = min(1.3 * self._interval, _MAX_INTERVAL)
        return True
