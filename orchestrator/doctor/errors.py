"""The error of a check that found another value than it expected."""

from orchestrator.errors import InfrastructureError
from orchestrator.text import one_line


def require_equal(subject: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise InfrastructureError(f"{subject}: expected {expected!r}, got {one_line(repr(actual), 400)}")
