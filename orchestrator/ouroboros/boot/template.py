"""What a server is made from, once its inputs have been read: an image and a plan, and the sandbox that they make."""

import math
import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar

from orchestrator.files.tree import Tree
from orchestrator.image.build import BROWSERS, Image
from orchestrator.network import egress
from orchestrator.network.topology import PRIVATE
from orchestrator.options import State
from orchestrator.ouroboros.api.client import Reachable
from orchestrator.ouroboros.boot.attestation import VERSION, attest
from orchestrator.ouroboros.boot.data_root import clear_leftovers
from orchestrator.ouroboros.boot.guards import refuse_stray_keys
from orchestrator.ouroboros.boot.inputs import LAYOUT, Inputs
from orchestrator.ouroboros.boot.probe import resolve_plan
from orchestrator.ouroboros.boot.readiness import ReadinessProbe, WorkerStalled
from orchestrator.ouroboros.evolution.campaign import STATE
from orchestrator.ouroboros.evolution.owner_state import complete_legacy_seed, write_owner_state
from orchestrator.ouroboros.policy.checkout import CheckoutFacts
from orchestrator.ouroboros.policy.plan import Plan
from orchestrator.ouroboros.policy.values import is_on
from orchestrator.sandbox.commands import CheckImage
from orchestrator.sandbox.data_root import OURS
from orchestrator.sandbox.limits import cores_of_one
from orchestrator.sandbox.spec import DATA, FILES, HOME, REPO, Spec

T = TypeVar("T")
PROGRAM = "server.py"
SETTINGS = "settings.json"
_STARTS_FOR_A_STALLED_WORKER = 3
_PORT = 8765
_FIXED_ENV = {
    "OUROBOROS_APP_ROOT": f"{HOME}/Ouroboros",
    "OUROBOROS_REPO_DIR": REPO,
    "OUROBOROS_DATA_DIR": DATA,
    "OUROBOROS_USER_FILES_ROOT": f"{DATA}/user_files",
    "OUROBOROS_DELIVERABLES_ROOT": f"{DATA}/user_files/Deliverables",
    "OUROBOROS_SERVER_HOST": "127.0.0.1",
    "OUROBOROS_SERVER_PORT": str(_PORT),
    "OUROBOROS_HOST_SERVICE_PORT": "8767",
}
_DEPENDENCIES = f"{OURS}/dependencies"
_SKIPPED = "python -m pip install -q -r FILE, while the image satisfies FILE"
# Every boot imports these, and the last one again in each worker that was forked before it.
_BOOT_LIBRARIES = ("starlette.applications", "uvicorn", "mcp", "playwright_stealth")
# A worker spends over a second of its first task importing these. Forked from a server that has them, it does not.
_TASK_LIBRARIES = ("openai", "openai.resources", "httpcore")
_WITH_OWN_CLIENT = ("anthropic", "gigachat")
EVOLUTION = "OUROBOROS_POST_TASK_EVOLUTION"


@cache
def _note_once(state: State, warning: str) -> None:
    state.note(warning)


def _install_if_changed(commit: str, python: str, data: str) -> str:
    """A sandbox wrote the changed requirements, so they are installed in one, and not by a build with a network."""
    return f"""
        state=unchanged
        if ! git --no-optional-locks diff --quiet {commit} -- 'requirements*'; then
            state=installed
            for file in {shlex.join(LAYOUT.requirements)}; do
                [ -f "$file" ] || continue
                {python} -m pip install -q -r "$file" || state=missing
                break
            done
        fi
        echo $state >{data}/{_DEPENDENCIES}"""


@dataclass(frozen=True)
class Template:
    """A server that is `for_a_run` is sure to get a task, and ends with its controller.

    `facts` is None until `resolve` has fitted the plan to the checkout. `stall_count` counts the starts that failed.
    """

    inputs: Inputs
    plan: Plan
    image: Image
    for_a_run: bool = False
    facts: CheckoutFacts | None = None
    stall_count: int = 0

    def resolve(self) -> Self:
        """Ask the checkout about the plan, unless that has been done, and print what is left out of it."""
        if self.facts is not None:
            return self
        options = self.inputs.options
        plan, facts = resolve_plan(self.plan, self.image, options)
        for warning in (*plan.warnings, *facts.list_warnings(plan.publishable_settings)):
            _note_once(options.state, warning)
        return replace(self, plan=plan, facts=facts)

    def _early_imports(self, ahead: bool) -> list[str]:
        will_import = any(route.provider not in _WITH_OWN_CLIENT for route in self.plan.routes)
        return [*_BOOT_LIBRARIES, *(_TASK_LIBRARIES if will_import and (ahead or self.for_a_run) else ())]

    def identity(self) -> dict[str, Any]:
        """What a result can be traced to. It holds no secret."""
        return {
            "commit": self.image.head,
            "tree": self.image.tree,
            "image_id": self.image.id,
            "dependencies_sha256": self.image.dependencies_sha256,
            "source_settings_sha256": self.plan.source_sha256,
            "settings_sha256": self.plan.settings_sha256,
            "grants": dict(self.plan.grants),
            "env": self.plan.env_names,
            "egress": egress.policy(self.inputs.options.network),
            **({"snapshot": self.inputs.snapshot.identity()} if self.inputs.snapshot else {}),
        }

    def describe(self) -> dict[str, Any]:
        """Return `identity` with the settings, and the names of those whose value may be a secret."""
        settings = self.plan.publishable_settings
        withheld_names = sorted(self.plan.settings.keys() - settings.keys())
        return {**self.identity(), "settings": settings, "withheld_settings": withheld_names}

    def attest(self, handle: Reachable, *, ahead: bool) -> dict[str, Any]:
        """The attestation of a sandbox that has booted from `spec`."""
        identity: dict[str, Any] = {"snapshot": None, "browser": self.inputs.options.build.browser, **self.identity()}
        identity["boot_shortcuts"] = {"early_imports": self._early_imports(ahead), "skipped_command": _SKIPPED}
        if self.inputs.snapshot:
            if (state := handle.data.text(_DEPENDENCIES)) not in ("unchanged", "installed"):
                state = "missing"
                self.inputs.options.state.note(
                    f"{handle.name} could not install its evolved requirements; try --allow-host pypi"
                )
            identity["snapshot"]["dependencies"] = state
        return attest(handle, identity)

    def variables(self) -> dict[str, str]:
        return {
            "OUROBOROS_PREFLIGHT_TEST_WORKERS": str(math.ceil(cores_of_one(self.inputs.options.limits))),
            # There is no index to ask, and waiting for one would slow every install.
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            # The server kills a `git status` that is slow, and the lock that it left would fail every commit.
            "GIT_OPTIONAL_LOCKS": "0",
            **({"PLAYWRIGHT_BROWSERS_PATH": BROWSERS} if self.inputs.options.build.browser else {}),
            **self.plan.env,
            **_FIXED_ENV,
            "OUROBOROS_SETTINGS_PATH": f"{FILES}/{SETTINGS}",
            "OUROBOROS_SETTINGS_SHA256": self.plan.settings_sha256,
        }

    def check_image(self) -> CheckImage:
        return CheckImage(self.image.id, self.variables())

    def seed(self, data: Tree, masks: Sequence[str] = ()) -> None:
        """Make a data root fit for a boot."""
        if self.inputs.snapshot:
            self.inputs.snapshot.restore(data, masks)
        clear_leftovers(data)
        data.make_folder("user_files/Deliverables")
        if data.exists(STATE):
            complete_legacy_seed(data)
        elif is_on(self.plan.effective.get(EVOLUTION)):
            write_owner_state(data, self.facts.owner_state if self.facts else {})

    def script(self, python: str, data: str, private: str, *, has_past: bool, ahead: bool) -> str:
        """The shell commands that start the server in its repo. One that `has_past` may have changed its own code."""
        steps = [_install_if_changed(self.image.commit, python, data)] if has_past or self.inputs.snapshot else []
        steps.append(f"[ ! -f VERSION ] || cat VERSION >{data}/{VERSION}")
        # `images/runtime/startup.py` takes its short cuts only for the process that is named here.
        steps += [f"echo $$ >{private}/server.pid", f"export SANDBOX_PRELOAD='{' '.join(self._early_imports(ahead))}'"]
        return "\n".join([*steps, f"exec {python} {PROGRAM}"])

    def boot(self, start: Callable[[Self, float], T], timeout: float) -> T:
        """Call `start` with the resolved template, and again if a worker stalls."""
        template = self.resolve()
        deadline = time.monotonic() + timeout
        while True:
            try:
                return start(template, timeout)
            except WorkerStalled:
                template = replace(template, stall_count=template.stall_count + 1)
                if template.stall_count == _STARTS_FOR_A_STALLED_WORKER or time.monotonic() > deadline:
                    raise
                timeout = math.ceil(deadline - time.monotonic())

    def spec(self, data_root: Path | None = None, *, ahead: bool = False) -> Spec:
        """With `ahead`, nobody is waiting yet, so the boot also does what would delay the first task."""
        masked, probe = self.inputs.file_to_mask(data_root), ReadinessProbe(self.stall_count)

        def seed(data: Tree) -> None:
            if masked:
                # An editor's copy of the file may have come since the inputs were read.
                refuse_stray_keys(data.root, masked, self.plan.secrets)
            self.seed(data, [masked] if masked else [])
            probe.begin(data)

        return Spec(
            ["sh", "-c", self.script("python", DATA, PRIVATE, has_past=bool(data_root), ahead=ahead)],
            _PORT,
            self.image,
            env=self.variables(),
            files={SETTINGS: self.plan.settings_bytes},
            routes=self.plan.routes,
            data_root=data_root,
            masks={masked: SETTINGS} if masked else {},
            off_limits=self.inputs.off_limits(None if masked else self.plan),
            seed=seed,
            probe=probe,
            attached=self.for_a_run,
        )
