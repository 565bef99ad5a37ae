"""Asks a checkout what it makes of a plan, in a container with no network and no key."""

import hashlib
import json
from collections.abc import Mapping

from pydantic import ValidationError

from orchestrator.files.locks import locked, private_folder, scratch_folder
from orchestrator.files.tree import Tree
from orchestrator.files.untrusted_json import parse_json
from orchestrator.image.assets import ASSETS
from orchestrator.image.build import Image
from orchestrator.options import SandboxOptions
from orchestrator.ouroboros.policy import settings_file
from orchestrator.ouroboros.policy.checkout import CheckoutFacts
from orchestrator.ouroboros.policy.plan import Plan
from orchestrator.ouroboros.policy.secrets import without_secrets
from orchestrator.sandbox.commands import run_once
from orchestrator.sandbox.spec import HOME, REPO
from orchestrator.text import one_line

_TIMEOUT = 120
_MAX_ANSWER_BYTES = 4 << 20
_WORK_DIRECTORY = "/probe"
_COMMAND = f"cd {REPO} && exec python -B {_WORK_DIRECTORY}/probe.py {_WORK_DIRECTORY}/answer.json"
_PATHS = {
    "OUROBOROS_APP_ROOT": f"{HOME}/Ouroboros",
    "OUROBOROS_REPO_DIR": REPO,
    "OUROBOROS_DATA_DIR": f"{_WORK_DIRECTORY}/data",
    "OUROBOROS_SETTINGS_PATH": f"{_WORK_DIRECTORY}/settings.json",
}


def resolve_plan(plan: Plan, image: Image, options: SandboxOptions) -> tuple[Plan, CheckoutFacts]:
    """Fit `plan` to the checkout in `image`: its effective models, and only the providers that those use.

    The slots that a boot would normalize are written into the settings, so that no server needs to rewrite its file.

    Raises:
        SettingsError: the checkout takes a setting for a secret, or its main model has no granted provider.
    """
    while True:
        facts = ask_checkout(plan, image, options)
        narrowed = plan.narrow(facts)
        # Without a dropped provider's placeholder the server may choose other models. Each round drops at least one.
        if narrowed.routes == plan.routes:
            return narrowed.pin_slots(facts.get_normalized_slots()), facts
        plan = narrowed


def ask_checkout(plan: Plan, image: Image, options: SandboxOptions) -> CheckoutFacts:
    """Run the probe once for each image, settings and environment. A probe that was cut short is not cached."""
    settings = dict.fromkeys(plan.settings, "") | plan.publishable_settings
    files = {"probe.py": (ASSETS / "runtime/probe.py").read_bytes(), "settings.json": settings_file.serialise(settings)}
    env = without_secrets(plan.env) | _PATHS
    key = hashlib.sha256(b"\0".join([image.id.encode(), *files.values(), json.dumps(env).encode()])).hexdigest()
    cache = Tree(private_folder(options.state.home, "probes"))
    with locked(cache.root / f"{key}.lock"):
        if cached := cache.read(key, _MAX_ANSWER_BYTES):
            return CheckoutFacts.model_validate_json(cached)
        facts, failure = _run_probe(files, env, image, options)
        if failure:
            return CheckoutFacts(errors={"settings": failure})
        cache.write(key, facts.model_dump_json().encode(), 0o600)
        return facts


def _run_probe(
    files: Mapping[str, bytes], env: Mapping[str, str], image: Image, options: SandboxOptions
) -> tuple[CheckoutFacts, str]:
    """Return the probe's answer, and why there is none, or ""."""
    home = options.state.home
    with scratch_folder(private_folder(home, "scratch")) as scratch:
        for name, content in files.items():
            (scratch / name).write_bytes(content)
        completed = run_once(
            image.id,
            _COMMAND,
            folder=scratch,
            limits=options.limits,
            home=home,
            timeout=_TIMEOUT,
            at=_WORK_DIRECTORY,
            env=env,
        )
        answer = Tree(scratch).read("answer.json", _MAX_ANSWER_BYTES)
    if completed.exit_code or answer is None:
        return CheckoutFacts(), f"the probe exited with code {completed.exit_code}: {one_line(completed.stderr[-300:])}"
    try:
        return CheckoutFacts.model_validate(parse_json(answer)), ""
    except ValidationError as error:
        return CheckoutFacts(), f"the probe's answer is invalid: {error.errors()[0]['msg']}"
