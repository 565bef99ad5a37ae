"""The constants and functions that the probe imports, with Ouroboros' names and signatures."""

from refserver.owner import seed_owner_state
from refserver.settings import DEFAULT_MODELS as MODEL_SETTING_KEYS
from refserver.settings import DEFAULTS as SETTINGS_DEFAULTS
from refserver.settings import apply_runtime_provider_defaults, is_custom_secret_setting_key, load_settings

__all__ = [
    "MODEL_SETTING_KEYS",
    "SETTINGS_DEFAULTS",
    "apply_runtime_provider_defaults",
    "is_custom_secret_setting_key",
    "load_settings",
    "seed_owner_state",
]
