"""Whether an attempt counts. Pure, and decided before the check: to retry only failures would inflate a score."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from orchestrator.agent import Ending, Models, Result
from orchestrator.network.calls import ModelCall
from orchestrator.text import one_line

_AGENTS_DOING = re.compile(
    r"context.?(length|window|limit|size)|too.(long|large)|too many (\w+ )?tokens|max(imum)? (\w+ ){0,3}(length|tokens)"
    r"|token limit|content.?(filter|policy|management|exists.risk)|moderation|flagged|usage polic|safety|sensitive",
    re.I,
)
# Some providers send these with status 400.
_ACCOUNT = re.compile(r"credit|balance|billing|quota|rate.?limit|usage limit|api.?key|overloaded", re.I)
_MAY_BE_A_REFUSAL = frozenset({200, 400, 403, 422})
_FILTERED = frozenset({"content_filter", "refusal", "blacklist", "sensitive"})


class Fairness(Enum):
    COUNTS = auto()
    UNFAIR = auto()  # an `error`, and tried again
    CRASHED = auto()  # tried again, and `failed` if every try ends so
    CAPPED = auto()  # cut short by the run's spending cap


class Ruling(NamedTuple):
    fairness: Fairness
    reason: str = ""


def rule(result: Result, seconds: float, *, hit_a_limit: bool = False) -> Ruling:
    """`seconds` is the working time. With `hit_a_limit`, a process has met a limit, or the workspace is wrecked."""
    calls, ending = result.calls, result.ending
    if ending is Ending.FAULT:
        return Ruling(Fairness.UNFAIR, result.reason)
    if any(call.refused == "cap" for call in calls):
        return Ruling(Fairness.CAPPED, "the run reached its spending cap")
    failures, refusals = _not_made_good(calls, result.models)
    if unfair := _outage(failures, calls) or _stall(result, seconds) or _unnamed_fallback(calls, result.models):
        return Ruling(Fairness.UNFAIR, unfair)
    if refusals:
        return Ruling(Fairness.COUNTS, f"a call to {_name(refusals[-1])} was refused: {_words(refusals[-1])}")
    last_round = next((call for call in reversed(calls) if call.has_tools and call.answered_by), None)
    counts = ending is Ending.OUT_OF_TIME or hit_a_limit
    if last_round and last_round.empty and _stayed_empty(last_round, calls, ending):
        empty = f"the replies of {_name(last_round)} stayed empty"
        return Ruling(Fairness.COUNTS, f"{result.reason}; {empty}") if counts else Ruling(Fairness.CRASHED, empty)
    if ending is Ending.CRASHED and not counts:
        return Ruling(Fairness.CRASHED, result.reason)
    return Ruling(Fairness.COUNTS, "" if ending is Ending.ANSWERED else result.reason)


def _plain(model: str) -> str:
    """A server respells a name for its provider, such as 4.6 as 4-6."""
    return re.sub(r"\[.*\]$|[\W_]", "", model.rpartition("::")[2].lower())


def _name(call: ModelCall) -> str:
    return one_line(call.model, 80) or "the provider"


def _words(call: ModelCall) -> str:
    return one_line(call.error.removeprefix(f"{call.status}: ") or call.finish, 300)


def _is_good(call: ModelCall) -> bool:
    return bool(call.answered_by) and not call.error and not (call.empty and call.finish in _FILTERED)


def _not_made_good(calls: Sequence[ModelCall], models: Models) -> tuple[list[ModelCall], list[ModelCall]]:
    """The calls that the provider failed, and those that it refused, which no retry on the same model made good.

    A task can call a model that does not exist, so only those of the settings matter, and that of the first call.
    """
    ours = set(map(_plain, (models.main, *models.fallbacks, *models.others, *(call.model for call in calls[:1]))))
    working = {call.model for call in calls if _is_good(call)}
    bad: dict[tuple[str, str], list[ModelCall]] = {}
    for call in calls:
        if _is_good(call):
            bad.pop((call.model, call.thread), None)
        elif call.refused == "size" or (call.status is not None and not call.refused and _plain(call.model) in ours):
            bad.setdefault((call.model, call.thread), []).append(call)
    # The last try tells: a provider that was down and then refused the request has had its say.
    last = [tries[-1] for tries in bad.values()]
    refused = {call.call for call in last if _is_refusal(call, model_works=call.model in working)}
    return [call for call in last if call.call not in refused], [call for call in last if call.call in refused]


def _is_refusal(call: ModelCall, *, model_works: bool) -> bool:
    """Whether the provider turned down what the agent sent. A model that never answered may just not exist."""
    if call.status == 413 or not call.error:
        return True
    if call.status not in _MAY_BE_A_REFUSAL or _ACCOUNT.search(call.error):
        return False
    return bool(_AGENTS_DOING.search(call.error)) or (call.status in (400, 422) and model_works)


def _outage(failures: Sequence[ModelCall], calls: Sequence[ModelCall]) -> str:
    if not failures:
        return ""
    failed = failures[0]
    later = (call for call in calls if call.call > failed.call and call.thread == failed.thread and _is_good(call))
    instead = "".join(f", and {_name(call)} answered instead" for call in list(later)[:1])
    return f"the provider failed a call to {_name(failed)}{instead} ({failed.status or 'no answer'}: {_words(failed)})"


def _stall(result: Result, seconds: float) -> str:
    if result.ending is not Ending.OUT_OF_TIME or not result.needs_model:
        return ""
    calls = result.calls if result.calls_at_deadline is None else result.calls_at_deadline
    if not calls:
        return "the agent had made no model call by its deadline"
    slowest = max(calls, key=lambda call: call.silent_seconds)
    if slowest.silent_seconds >= seconds / 2:
        return f"a call to {_name(slowest)} was silent for {slowest.silent_seconds:.0f} of the task's {seconds:g} s"
    return ""


def _unnamed_fallback(calls: Sequence[ModelCall], models: Models) -> str:
    """Another model that takes over after a bad round. After a good one, the agent has chosen to switch."""
    named = set(map(_plain, (models.main, *models.fallbacks)))
    bad_rounds: dict[str, ModelCall] = {}
    for call in (call for call in calls if call.has_tools and call.status is not None):
        if not _is_good(call) or call.empty:
            bad_rounds.setdefault(call.thread, call)
        elif (bad := bad_rounds.pop(call.thread, None)) and bad.model != call.model and _plain(call.model) not in named:
            return f"{_name(call)} answered in place of {_name(bad)}, and the settings name no such fallback"
    return ""


def _stayed_empty(last: ModelCall, calls: Sequence[ModelCall], ending: Ending) -> bool:
    """An agent that has worked and then ends without a word has answered."""
    worked = any(call.thread == last.thread and call.answered_by and not call.empty for call in calls)
    return ending is not Ending.AT_LIMIT and not (worked and ending is Ending.ANSWERED)
