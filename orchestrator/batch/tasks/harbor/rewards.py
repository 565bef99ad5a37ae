"""The files in which a verifier leaves its rewards."""

import json
import math

from orchestrator.batch.tasks.faults import quoted

MAX_BYTES = 1 << 20


def parse_rewards(json_bytes: bytes | None, text_bytes: bytes | None) -> dict[str, float]:
    """From reward.json if there is one, even a faulty one, else from reward.txt. A ValueError names the cause."""
    name, content = ("reward.txt", text_bytes) if json_bytes is None else ("reward.json", json_bytes)
    if content is None:
        raise ValueError("the verifier wrote neither reward.json nor reward.txt")
    if not content.strip():
        raise ValueError(f"{name} is empty")
    if len(content) > MAX_BYTES:
        raise ValueError(f"{name} is over the limit of {MAX_BYTES:,} bytes")
    try:
        text = content.decode()
        rewards = {"reward": float(text)} if json_bytes is None else json.loads(text, parse_int=float)
    except (ValueError, RecursionError):
        kind = "a number" if json_bytes is None else "JSON"
        raise ValueError(f"{name} is not {kind}: {quoted(content[:400].decode(errors='replace'))}") from None
    if not isinstance(rewards, dict):
        raise ValueError(f'{name} is not an object such as {{"reward": 1}}')
    for key, value in rewards.items():
        if not (isinstance(value, float | bool) and math.isfinite(value)):
            what = "a list or an object" if isinstance(value, list | dict) else quoted(value)
            raise ValueError(f"{quoted(key)} in {name} is {what}, not a finite number")
    return {key: float(value) for key, value in rewards.items()}
