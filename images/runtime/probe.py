"""Asks an Ouroboros checkout what it makes of a settings file, and writes the answers as one JSON object.

Usage: `python probe.py OUTPUT_FILE`, in the repo, in a container with no network and no key. A question that the
checkout cannot answer, because it lacks the module or fails in it, is left out and named under `errors`.
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

# A later version may move a name, so each is looked up in all of these.
MODULES = (
    "ouroboros.config",
    "ouroboros.provider_models",
    "ouroboros.server_runtime",
    "ouroboros.secret_masking",
    "ouroboros.settings_defaults",
    "devtools.benchmarks.common.server_runner",
)


def find_attribute(name: str) -> Any:
    for module_name in MODULES:
        try:
            module = import_module(module_name)
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise
            continue
        if hasattr(module, name):
            return getattr(module, name)
    raise LookupError(f"the checkout has no {name}")


def get_models() -> dict[str, Any]:
    """Load the settings as a boot does. `normalized` has the values that a boot would write back to the file."""
    settings, _, changed_names = find_attribute("apply_runtime_provider_defaults")(find_attribute("load_settings")())
    slot_names = list(find_attribute("MODEL_SETTING_KEYS"))
    return {
        "slot_names": slot_names,
        "effective_settings": {name: settings.get(name) for name in find_attribute("SETTINGS_DEFAULTS")},
        "normalized": {name: settings.get(name) for name in changed_names},
    }


def get_setting_names() -> dict[str, Any]:
    known_names = list(find_attribute("SETTINGS_DEFAULTS"))
    is_custom_secret = find_attribute("is_custom_secret_setting_key")
    given_names = json.loads(Path(os.environ["OUROBOROS_SETTINGS_PATH"]).read_bytes())
    custom_secrets = [name for name in given_names if is_custom_secret(name, known_setting_keys=known_names)]
    return {"setting_names": known_names, "custom_secrets": custom_secrets}


def get_owner_state() -> dict[str, Any]:
    """Seed an empty data root with the checkout's own function, and return the files that it wrote."""
    root = Path(tempfile.mkdtemp())
    find_attribute("seed_owner_state")(root)
    files = (path for path in (root / "state").iterdir() if path.suffix == ".json")
    return {"owner_state": {path.name: path.read_text() for path in files}}


def main() -> None:
    output_path = Path(sys.argv[1])
    sys.path[0] = os.getcwd()
    answers: dict[str, Any] = {"errors": {}}
    # The names come first, since loading the settings may rewrite the file.
    questions: dict[str, Callable[[], dict[str, Any]]] = {
        "setting names": get_setting_names,
        "models": get_models,
        "owner state": get_owner_state,
    }
    for topic, ask in questions.items():
        try:
            answers |= ask()
        except (Exception, SystemExit) as error:
            answers["errors"][topic] = f"{type(error).__name__}: {error}"[:300]
    output_path.write_text(json.dumps(answers, default=str))


if __name__ == "__main__":
    main()
