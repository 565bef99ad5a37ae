"""`orchestrator doctor`: checks this machine, and with `--repo` a checkout."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from orchestrator.cli.flags import GroupedCommand, json_flag, option_flags
from orchestrator.cli.output import emit, say
from orchestrator.doctor.checkout import CheckoutChecks
from orchestrator.doctor.machine import MachineChecks, get_remedy
from orchestrator.errors import InfrastructureError, InputError, OrchestratorError
from orchestrator.options import SandboxOptions
from orchestrator.ouroboros.options import CodeChoice, Options
from orchestrator.text import one_line

_NAME_WIDTH = 10


class _Findings:
    """Prints each finding as it is made, or keeps them all for JSON."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self.by_name: dict[str, Any] = {}

    def run_check(self, check: Callable[[], str]) -> OrchestratorError | None:
        """Record what `check` finds, and return its error if it fails."""
        name = _get_check_name(check)
        try:
            self.by_name[name] = check()
        except OrchestratorError as error:
            if not self._as_json:
                say(f"FAIL {name:{_NAME_WIDTH}} {one_line(error.cause, 400)}")
            return error
        if not self._as_json:
            say(f"ok   {name:{_NAME_WIDTH}} {self.by_name[name]}")
        return None


def _get_check_name(check: Callable[[], str]) -> str:
    return check.__name__.removeprefix("check_").replace("_", "-")


def _check_machine(options: SandboxOptions, findings: _Findings) -> None:
    with ExitStack() as stack:
        for check in MachineChecks(options, stack).list_checks():
            if error := findings.run_check(check):
                name = _get_check_name(check)
                error.hint = error.hint or get_remedy(name, options)
                findings.by_name["failed"] = {"check": name, "cause": error.cause, "remedy": error.hint}
                raise error


def _check_checkout(clone: Path, options: Options, findings: _Findings, *, with_evolution: bool) -> None:
    errors: dict[str, OrchestratorError] = {}
    with tempfile.TemporaryDirectory(prefix="orchestrator-") as scratch, ExitStack() as stack:
        checks = CheckoutChecks(clone, options, Path(scratch), stack)
        for check in checks.list_checks(with_evolution=with_evolution):
            if error := findings.run_check(check):
                errors[_get_check_name(check)] = error
                if check in (checks.check_checkout, checks.check_boot):
                    break
    if not errors:
        return
    name, first_error = next(iter(errors.items()))
    findings.by_name["failed"] = {"check": name, "cause": first_error.cause, "remedy": first_error.hint}
    findings.by_name["failures"] = {name: error.cause for name, error in errors.items()}
    if len(errors) == 1:
        raise first_error
    raise InfrastructureError(
        f"{len(errors)} features do not work with {clone}", details={name: str(error) for name, error in errors.items()}
    )


@click.command(cls=GroupedCommand)
@click.option("--repo", "clone", type=click.Path(path_type=Path), help="An Ouroboros clone to try each feature on.")
@click.option("--evolve", is_flag=True, help="With --repo, also run an evolution cycle, which takes minutes.")
@option_flags(Options, only={*SandboxOptions.model_fields, *CodeChoice.model_fields} - {"snapshot"})
@json_flag
def doctor(options: Options, clone: Path | None, evolve: bool, as_json: bool) -> None:
    """Check this machine by running a real sandbox, and with --repo that checkout, feature by feature.

    It calls nothing but mocks of its own, and uses none of your keys or server settings.
    """
    if evolve and not clone:
        raise InputError("--evolve needs a checkout to evolve", hint="--repo CLONE")
    findings = _Findings(as_json)
    try:
        _check_machine(options, findings)
        if clone:
            _check_checkout(clone, options, findings, with_evolution=evolve)
    finally:
        if as_json:
            emit(findings.by_name)
