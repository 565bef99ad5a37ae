"""Which variables enter a sandbox, beside those of its image."""

import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase

from orchestrator.errors import SettingsError
from orchestrator.ouroboros.policy.decisions import NOT_ALLOWED
from orchestrator.ouroboros.policy.secrets import is_secret_name, secrets_in
from orchestrator.ouroboros.policy.slots import LOCAL_FLAGS
from orchestrator.text import one_line

RESERVED = frozenset(
    {
        "PATH",
        "HOME",
        "OUROBOROS_APP_ROOT",
        "OUROBOROS_REPO_DIR",
        "OUROBOROS_DATA_DIR",
        "OUROBOROS_SETTINGS_PATH",
        "OUROBOROS_SETTINGS_SHA256",
        "OUROBOROS_USER_FILES_ROOT",
        "OUROBOROS_DELIVERABLES_ROOT",
        "OUROBOROS_SERVER_HOST",
        "OUROBOROS_SERVER_PORT",
        "OUROBOROS_HOST_SERVICE_PORT",
    }
)
RESERVED_REASON = "the sandbox has its own paths and ports"
# A live server exports these to the programs that it starts, and they would override the run's settings.
_STALE = frozenset(
    {
        *LOCAL_FLAGS,
        "OUROBOROS_URL",
        "OUROBOROS_MANAGED_BY_LAUNCHER",
        "OUROBOROS_PRESENTATION",
        "OUROBOROS_BOOT_RUNTIME_MODE",
        "OUROBOROS_REVIEWER_SLOTS",
        "OUROBOROS_NETWORK_PASSWORD",
        "GITHUB_TOKEN",
        "GITHUB_REPO",
    }
)
# Not the locale: the image may lack the host's, and a score must not depend on it.
_ALWAYS = ("TZ", "OUROBOROS_PREFLIGHT_TEST_WORKERS")
_UNLESS_AUTHORITATIVE = ("OUROBOROS_*", "TOTAL_BUDGET")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")
_NOT_TEXT = re.compile("[\x00\ud800-\udfff]")
_HOST_PATH = re.compile(r":?/|~(/|$)")  # TZ=:/etc/localtime is one too
AUTHORITATIVE = "the settings are authoritative"


def named_by_caller(env: Mapping[str, str | None], host_env: Mapping[str, str]) -> dict[str, str]:
    """The caller's variables, with the host's value wherever the caller gave none."""
    named = {}
    for name, given in env.items():
        if not _NAME.fullmatch(name):
            # What follows "=" may be a key that was meant as the value.
            raise SettingsError(f"{one_line(name.partition('=')[0], 40)!r} in env is not a variable's name")
        if name in RESERVED:
            raise SettingsError(f"env cannot set {name}: {RESERVED_REASON}")
        value = host_env.get(name) if given is None else given
        if value is None:
            raise SettingsError(f"env names {name}, which is not exported", hint=f"--env {name}=VALUE")
        if not isinstance(value, str) or _NOT_TEXT.search(value):
            raise SettingsError(f"the value of {name} in env must be UTF-8 text without NUL")
        named[name] = value
    return named


def withheld(
    name: str, value: str, *, patterns: Sequence[str], allow_secret: Collection[str], authoritative: bool
) -> str:
    """Why one of the host's variables stays out, or "" if it passes."""
    if not _matches(name, _ALWAYS):
        if not _matches(name, (*_UNLESS_AUTHORITATIVE, *patterns)):
            return NOT_ALLOWED
        if authoritative:
            return AUTHORITATIVE
    if name in RESERVED:
        return RESERVED_REASON
    if name in _STALE:
        return "it describes a live server"
    if name not in allow_secret and (is_secret_name(name) or secrets_in(name, value)):
        return "it looks like a secret"
    if _HOST_PATH.match(value):
        return "a path on the host"
    if not _NAME.fullmatch(name) or _NOT_TEXT.search(value):
        return "not a variable that a container can take"
    return ""


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
