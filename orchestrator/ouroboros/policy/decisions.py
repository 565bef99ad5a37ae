"""The record of what happened to one input, and why."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["setting", "env", "provider"]
Verdict = Literal["passed", "dropped", "placeholder", "granted"]
ALLOWED, NOT_ALLOWED = "on the allowlist", "not on the allowlist"


@dataclass(frozen=True)
class Decision:
    """The verdict on one setting, variable or provider, with its reason. It never contains a secret."""

    kind: Kind
    name: str
    verdict: Verdict
    reason: str
