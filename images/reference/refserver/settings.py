"""Reads the settings once, at boot, and exports them to the environment that workers inherit."""

import hashlib
import json
import logging
import os
import re
import sys
from collections.abc import Collection, Mapping

from . import files
from .providers import PROVIDERS

DEFAULT_MODELS = {
    "OUROBOROS_MODEL": "reference/default",
    "OUROBOROS_MODEL_FALLBACKS": "reference/fallback",
    "OUROBOROS_MODEL_LIGHT": "reference/light",
}
# Ouroboros reads these, and this server accepts them without effect.
_IGNORED_SETTINGS = (
    "MODEL_DEEP_SELF_REVIEW",
    "REVIEW_MODELS",
    "SCOPE_REVIEW_MODEL",
    "SCOPE_REVIEW_MODELS",
    "SUBAGENTS",
    "STARTER_SKILLS",
    "TASK_REVIEW_MODE",
    "CONTEXT_MODE",
    "CONTEXT_MODE_AUTO_LOW",
    "SAFETY_MODE",
    "MAIN_WEB_SEARCH",
    "SKILL_SOURCES",
    "MAX_ROUNDS",
    "TASK_ABS_CEILING_SEC",
)
DEFAULTS = {
    **DEFAULT_MODELS,
    **{f"OUROBOROS_{name}": "" for name in _IGNORED_SETTINGS},
    **{provider.key_setting: "" for provider in PROVIDERS.values()},
    "OUROBOROS_FINALIZATION_GRACE_SEC": "120",
    "OUROBOROS_MAX_WORKERS": "2",
    "OUROBOROS_PER_TASK_COST_USD": "50",
    "OUROBOROS_POST_TASK_EVOLUTION": "false",
    "OUROBOROS_POST_TASK_EVOLUTION_CADENCE": "llm",
    "OUROBOROS_REFERENCE_FAULT": "",
    "OUROBOROS_RUNTIME_MODE": "advanced",
    "OPENAI_API_SURFACE": "",
    "OPENAI_BASE_URL": "",
    "OPENAI_COMPATIBLE_BASE_URL": "",
    "OPENAI_COMPATIBLE_CONTINUE_UNCONFIRMED": "",
    "MCP_SERVERS": "",
    "TOTAL_BUDGET": "10",
}
DIGEST_VARIABLE = "OUROBOROS_SETTINGS_SHA256"


def export_settings() -> None:
    _verify_settings_digest()
    values, is_changed, _ = apply_runtime_provider_defaults(load_settings())
    os.environ.update(values)
    if is_changed and "writes-settings" in values["OUROBOROS_REFERENCE_FAULT"]:
        _rewrite_settings_file(values)


def load_settings() -> dict[str, str]:
    """Return the known settings. The file takes precedence over the environment, and that over the default."""
    stored = files.read_json(files.SETTINGS_PATH)
    return {key: str(stored.get(key, "")) or os.environ.get(key) or default for key, default in DEFAULTS.items()}


def apply_runtime_provider_defaults(values: Mapping[str, str]) -> tuple[dict[str, str], bool, list[str]]:
    """If exactly one direct provider is configured, select it for each model setting that has its default value.

    Returns:
        The updated `values`, whether any value changed, and the changed keys.
    """
    providers = list_configured_providers(values)
    if providers not in (["anthropic"], ["openai"]) or values["OPENAI_BASE_URL"]:
        return dict(values), False, []
    overrides = {}
    for key, default_model in DEFAULT_MODELS.items():
        if values[key] == default_model:
            model_name = default_model.replace("/", "-")
            overrides[key] = f"{providers[0]}::{model_name}"
    return {**values, **overrides}, bool(overrides), list(overrides)


def is_custom_secret_setting_key(key: str, *, known_setting_keys: Collection[str]) -> bool:
    return bool(re.fullmatch("(?!OUROBOROS_)[A-Z][A-Z0-9_]{2,}", key)) and key not in known_setting_keys


def list_configured_providers(values: Mapping[str, str]) -> list[str]:
    return [name for name, provider in PROVIDERS.items() if values[provider.url_setting or provider.key_setting]]


def is_enabled(name: str, default: str = "false") -> bool:
    return os.environ.get(name, default).lower() in ("1", "true", "yes", "on")


def _verify_settings_digest() -> None:
    if DIGEST_VARIABLE not in os.environ:
        return
    actual_digest = None
    if files.SETTINGS_PATH.is_file():
        actual_digest = hashlib.sha256(files.SETTINGS_PATH.read_bytes()).hexdigest()
    if actual_digest != os.environ[DIGEST_VARIABLE]:
        logging.error("%s does not have the digest in %s", files.SETTINGS_PATH, DIGEST_VARIABLE)
        sys.exit(2)


def _rewrite_settings_file(values: Mapping[str, str]) -> None:
    """Write the provider's defaults back to the file, as Ouroboros v6 does."""
    try:
        if DIGEST_VARIABLE in os.environ:
            raise PermissionError(f"{DIGEST_VARIABLE} is set")
        merged_settings = files.read_json(files.SETTINGS_PATH) | dict(values)
        files.SETTINGS_PATH.write_text(json.dumps(merged_settings, indent=2))
    except OSError as error:
        logging.error("cannot write the provider's defaults to %s: %s", files.SETTINGS_PATH, error)
        sys.exit(3)
