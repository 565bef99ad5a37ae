"""What a call costs, from a table of dollars for a million tokens."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeVar

T = TypeVar("T")
_CONNECTION = re.compile(r"@[^:/]*::|::")


class TokenCounts(NamedTuple):
    """`prompt` includes the cached tokens."""

    prompt: int = 0
    completion: int = 0
    cache_read: int = 0
    cache_write: int = 0


def price_for(provider: str, model: str, prices: Mapping[str, T]) -> T | None:
    """Under `provider::model`, else under the model's own name, else under the longest pattern that matches either."""
    table = {_CONNECTION.sub("/", key, 1): price for key, price in prices.items()}
    names = f"{provider}/{model}", model
    patterns = sorted((key for key in table if any(fnmatchcase(name, key) for name in names)), key=len, reverse=True)
    return next((table[key] for key in (*names, *patterns) if key in table), None)


def cost_of(tokens: TokenCounts, price: Mapping[str, float | None]) -> float:
    """Cached tokens cost as much as other input, unless they have a rate of their own."""
    uncached = max(0, tokens.prompt - tokens.cache_read - tokens.cache_write)
    counts = {"input": uncached, "output": tokens.completion, **tokens._asdict()}
    rates = {name: price["input"] if rate is None else rate for name, rate in price.items()}
    return sum(counts[name] * (rate or 0) for name, rate in rates.items()) / 1e6
