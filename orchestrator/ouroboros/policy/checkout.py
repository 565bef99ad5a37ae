"""What a checkout says about its settings. It is untrusted: it can label a model, narrow a grant or add a refusal."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BaseModel, StringConstraints

from orchestrator.ouroboros.policy.slots import CLAUDE_SLOTS, is_slot_name, read_slots
from orchestrator.text import one_line

_StateFileName = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]{0,100}\.json$")]


class CheckoutFacts(BaseModel, frozen=True):
    """The answers of `images/runtime/probe.py`. A field is empty if the checkout could not give it.

    Attributes:
        slot_names: the settings that choose a model.
        effective_settings: every setting that the checkout knows, with its defaults applied.
        normalized: the values that a boot would change, and which v6.102.0 would write back to the file.
        setting_names: the names that the checkout reads from a settings file.
        custom_secrets: the given names that the checkout treats as an owner's secrets.
        owner_state: the files under `state/`, by name, that give a new data root an owner.
        errors: why each unanswered question failed, by topic.
    """

    slot_names: tuple[str, ...] = ()
    effective_settings: dict[str, Any] = {}
    normalized: dict[str, Any] = {}
    setting_names: frozenset[str] = frozenset()
    custom_secrets: tuple[str, ...] = ()
    owner_state: dict[_StateFileName, str] = {}
    errors: dict[str, str] = {}

    def get_slots(self) -> dict[str, str]:
        """Return the effective models of each slot that is in use."""
        return read_slots(self.effective_settings, filter(is_slot_name, self.slot_names))

    def get_normalized_slots(self) -> dict[str, str]:
        """Return the part of `normalized` that may be written into the settings: models, never a key or a URL."""
        return {
            name: value
            for name, value in self.normalized.items()
            if isinstance(value, str) and (is_slot_name(name) or name in CLAUDE_SLOTS)
        }

    def list_warnings(self, given_names: Iterable[str]) -> list[str]:
        """Name each question that failed in the checkout's own code, and each of `given_names` that it ignores."""
        warnings = [
            f"the checkout could not be asked for its {one_line(topic, 40)}: {one_line(cause, 300)}"
            for topic, cause in self.errors.items()
            if not cause.startswith("LookupError: the checkout has no ")
        ]
        if self.setting_names and (ignored := sorted(set(given_names) - self.setting_names)):
            warnings.append(f"the checkout has no setting {one_line(', '.join(ignored), 300)}")
        return warnings
