"""What the parts of the demo share: their checks and options."""

from collections.abc import Callable
from typing import Any, TypeVar

from orchestrator.errors import InfrastructureError
from orchestrator.options import SandboxOptions

Tell = Callable[[str], None]
Kind = TypeVar("Kind", bound=SandboxOptions)


def expect(claim: str, seen: object, wanted: object) -> None:
    if seen != wanted:
        raise InfrastructureError(
            f"the demo could not confirm that {claim}", details={"expected": repr(wanted), "seen": repr(seen)}
        )


def own_options(kind: type[Kind], sandbox_options: SandboxOptions, **values: Any) -> Kind:
    """The user's limits and images apply, but not the settings, keys and filters that are meant for their own runs."""
    return kind.of(**sandbox_options.values() | values)
