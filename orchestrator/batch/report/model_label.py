"""Names the model of a run by the gateway's record, which cannot be out of date as a setting's default can."""

import re
from collections import Counter
from collections.abc import Sequence

from orchestrator.batch.records import Attempt, Manifest


def get_model_label(manifest: Manifest, attempts: Sequence[Attempt]) -> str:
    """Return the model that answered the agent in most attempts, as the settings spell it if it is their main model."""
    configured = manifest.model or _find_model_setting(manifest)
    weights = Counter(attempt.agent_model for attempt in attempts if attempt.agent_model)
    if not weights:
        # Attempts of 0.2.0 have no `agent_model`. A safety check or a summary can read more tokens than the agent.
        for attempt in attempts:
            weights.update({model: use.prompt_tokens for model, use in attempt.models.items()})
        if not weights or any(is_same_model(configured, model) for model in weights):
            return configured
    answered = weights.most_common(1)[0][0]
    return configured if is_same_model(configured, answered) else answered


def is_same_model(configured: str, answered: str) -> bool:
    """Whether `answered` is the provider's spelling of `configured`, which may add a date or the tag `:latest`."""
    configured_name = configured.rpartition("::")[2]
    names = answered, re.sub(r"(-\d{4}-?\d\d-?\d\d|:latest)$", "", answered)
    return bool(configured_name) and _normalize_name(configured_name) in map(_normalize_name, names)


def _normalize_name(model: str) -> str:
    return re.sub(r"[\W_]", "", model.rpartition("/")[2].lower())


def _find_model_setting(manifest: Manifest) -> str:
    """A manifest of 0.1.0 names no model. Its settings may have one such as AGENT_MODEL, beside AGENT_MODEL_LIGHT."""
    values = [value for name, value in manifest.settings.items() if re.fullmatch("[A-Z]+_MODEL", name)]
    return values[0] if len(values) == 1 and isinstance(values[0], str) else ""
