"""Words for the shell to complete."""

from contextlib import suppress

import click

from orchestrator.errors import OrchestratorError
from orchestrator.options import SandboxOptions


def sandbox_names(context: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    """From the state folder alone, since an engine that does not answer would hold up the prompt."""
    with suppress(OrchestratorError):
        home = context.params.get("home")
        records = (SandboxOptions(home=home) if home else SandboxOptions()).state.home.glob("sandboxes/*/*/record.json")
        return sorted(name for record in records if (name := record.parent.name).startswith(typed))
    return []
