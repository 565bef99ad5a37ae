"""Tells secrets from other values, and makes the placeholders that stand for keys."""

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from orchestrator.ouroboros.policy.values import MAX_DEPTH, too_deep, unpacked

_TOKEN_COUNT = re.compile(
    r"(MAX|MIN|NUM|TOTAL|INPUT|OUTPUT|PROMPT|COMPLETION|CONTEXT|REASONING|BUDGET|WINDOW|RESERVED?)_?TOKENS"
    r"|TOKENS?_?(LIMIT|BUDGET|COUNT|CAP|PER_)|TOKENIZER"
)
_SECRET_NAME = re.compile(
    r"TOKEN|SECRET|PASSW(OR)?D|PASSPHRASE|(API|ACCESS|PRIVATE)_?KEY"
    r"|(CREDENTIALS?|AUTHORIZATION|COOKIE|_KEY|_PASS|_PWD|_PAT|(^|_)(AUTH|DSN|BEARER)|WEBHOOK(_URL)?)$"
)
_USER_INFO = re.compile(r"(https?)?://([^/\s?#]*)@", re.IGNORECASE)
_PARAMETER = re.compile(r"(?:[?&]|(?<!\S)--)([\w-]+)=([^&\s#]+)")
# A header or a variable as one argument of a command: `Authorization: Bearer x`, `API_KEY=x`.
_ASSIGNMENT = re.compile(r"""(?:^|["']|(?<!\S)(?:-[A-Za-z]|--[\w-]{1,40})[ =])(\w[\w-]{0,80})(?:: ?|=)([^"'\n]+)""")
_AUTH_SCHEME = re.compile(r"^(Bearer|Basic|Token) +", re.IGNORECASE)
# Credentials that their issuers mark, so that they can be known under any name.
_MARKED = re.compile(
    r"(?<![\w-])(?:(?:gh[pousr]_|github_pat_|glpat-|xox[abprs]-|sk-(?:ant|or|proj)-|sk_live_|pypi-AgE)[\w-]{20,}"
    r"|(?:hf|npm)_[A-Za-z0-9]{34,}|AIza[\w-]{35}|\d{8,10}:AA[\w-]{33})(?![\w-])"
    r"|(?:hooks\.slack\.com/\w+|discord(?:app)?\.com/api/webhooks)/[\w/-]{16,}"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----\s*[A-Za-z0-9+/]{16,}",
    re.ASCII,
)
_PLACEHOLDER = re.compile(r"placeholder\.[\w.-]+\.not-a-key")


def is_secret_name(name: str) -> bool:
    """Whether a setting, variable, header or field of this name is likely to hold a secret."""
    return bool(_SECRET_NAME.search(_TOKEN_COUNT.sub("", name.upper().replace("-", "_"))))


def placeholder(name: str) -> str:
    """A constant for each key name. None contains another, so the gateway can tell them apart."""
    return f"placeholder.{name}.not-a-key"


def is_placeholder(value: object) -> bool:
    return isinstance(value, str) and bool(_PLACEHOLDER.fullmatch(value))


def secrets_in(name: str, value: object) -> set[str]:
    """The secrets in one setting: by its name, by a name nested in it, by its form, or as a part of a URL."""
    return {found for found in _search(value, is_secret_name(name), 0) if found and not is_placeholder(found)}


def secrets_among(values: Mapping[str, Any]) -> set[str]:
    return {secret for name, value in values.items() for secret in secrets_in(name, value)}


def without_secrets(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not secrets_in(name, value)}


def _search(value: object, secret: bool, depth: int) -> Iterator[str]:
    if depth > MAX_DEPTH:
        raise too_deep()
    value = unpacked(value)
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _search(item, secret or is_secret_name(str(name)), depth + 1)
    elif isinstance(value, list | tuple):
        for before, item in pairwise(["", *value]):
            follows_flag = isinstance(before, str) and before.startswith("--") and "=" not in before
            yield from _search(item, secret or (follows_flag and is_secret_name(before)), depth + 1)
    elif secret and value is not None and not isinstance(value, bool):
        yield str(value).strip()
    elif isinstance(value, str):
        yield from _embedded(value)


def _embedded(value: str) -> Iterator[str]:
    yield from _MARKED.findall(value)
    for web, user_info in _USER_INFO.findall(value):
        user, _, password = user_info.partition(":")
        # Over HTTP a lone user name is usually a token; over SSH it is just "git".
        yield password or (user if web else "")
    for name, found in _PARAMETER.findall(value):
        if name.lower() == "key" or is_secret_name(name):
            yield found
    for name, found in _ASSIGNMENT.findall(value):
        if is_secret_name(name):
            yield _AUTH_SCHEME.sub("", found.strip())
