"""Finds the secrets in a settings file that no pattern of names reveals: custom keys, and what MCP rows carry."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from orchestrator.ouroboros.policy.secrets import is_placeholder, secrets_in
from orchestrator.ouroboros.policy.slots import CLAUDE_SLOTS
from orchestrator.ouroboros.policy.values import is_off, is_on, unpacked

MCP_SERVERS = "MCP_SERVERS"
# Ouroboros stores a skill's secret under any upper-case name that is not one of its settings.
_CUSTOM_NAME = re.compile(r"[A-Z][A-Z0-9_]{2,}")
_SETTING_PREFIXES = ("OUROBOROS_", "LOCAL_MODEL_", "USE_LOCAL_")
_SETTING_NAMES = frozenset(
    {
        *CLAUDE_SLOTS,
        "GIGACHAT_AUTH_URL",
        "GIGACHAT_PROFANITY_CHECK",
        "GITHUB_REPO",
        "MCP_ENABLED",
        MCP_SERVERS,
        "MCP_TOOL_TIMEOUT_SEC",
        "TOTAL_BUDGET",
    }
)
_HEADER_FLAGS = ("-H", "--header", "--headers")
_HEADER_FIELDS = ("headers", "header")
_PUBLIC_HEADERS = ("accept", "content-type", "user-agent")
# A token in a URL's path or a positional argument: 20 or more letters and digits, with some of each, or a UUID.
_OPAQUE_TOKEN = re.compile(
    r"(?<![A-Za-z0-9])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{20,}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
)


def can_be_secret(value: object) -> bool:
    """Whether `value` is more than a JSON number, a flag, a placeholder or nothing."""
    if isinstance(value, str):
        return bool(value.strip()) and not (is_on(value) or is_off(value) or is_placeholder(value))
    return isinstance(value, dict | list) and bool(value)


def find_setting_secrets(name: str, value: object, provider_names: Collection[str]) -> set[str]:
    """Return the secrets in one setting. `provider_names` are the settings of the providers that the gateway knows."""
    found = secrets_in(name, value)
    is_known = name in _SETTING_NAMES or name in provider_names or name.startswith(_SETTING_PREFIXES)
    if not is_known and _CUSTOM_NAME.fullmatch(name) and can_be_secret(value):
        found.add(str(value).strip())
    if name == MCP_SERVERS:
        found.update(filter(None, _find_mcp_secrets(unpacked(value))))
    return found


def _find_mcp_secrets(node: Any) -> Iterator[str]:
    """Yield every header value and opaque token. `secrets_in` has already bounded the depth of `node`."""
    if isinstance(node, Mapping):
        for field, child in node.items():
            if field in _HEADER_FIELDS and isinstance(child, Mapping):
                yield from (_get_header_secret(f"{name}:{value}") for name, value in child.items())
            yield from _find_mcp_secrets(child)
    elif isinstance(node, list):
        for index, child in enumerate(node):
            if index and node[index - 1] in _HEADER_FLAGS:
                yield _get_header_secret(str(child))
            yield from _find_mcp_secrets(child)
    elif isinstance(node, str):
        yield from _OPAQUE_TOKEN.findall(node)


def _get_header_secret(header: str) -> str:
    name, _, value = header.partition(":")
    return "" if name.strip().lower() in _PUBLIC_HEADERS else value.strip()
