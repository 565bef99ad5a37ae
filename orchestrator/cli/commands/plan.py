"""`orchestrator plan`: the policy's decisions, with no engine and no secret."""

import textwrap
from dataclasses import asdict

import click

from orchestrator.cli.flags import GroupedCommand, json_flag, option_flags
from orchestrator.cli.output import emit, say, table
from orchestrator.image.clone.source import open_source
from orchestrator.ouroboros.options import LaunchOptions
from orchestrator.ouroboros.policy.decisions import NOT_ALLOWED
from orchestrator.ouroboros.policy.plan import Plan

_HEADINGS = {"provider": "PROVIDER", "setting": "SETTING", "env": "VARIABLE"}


@click.command("plan", cls=GroupedCommand)
@option_flags(LaunchOptions)
@json_flag
def plan(options: LaunchOptions, as_json: bool) -> None:
    """Show which settings, variables and providers a server would be given, and why.

    It starts nothing and prints no secret. With --repo it also checks the clone.
    """
    made = options.policy.plan(options.paths.settings)
    if options.paths.repo and not options.code.snapshot:
        withheld = [
            path.resolve() for path in (options.paths.settings, options.policy.from_live) if path and made.keyed_file
        ]
        with open_source(options.paths.repo, options.code.untracked, withheld) as source:
            source.check_content(withheld)
    if as_json:
        emit(_as_data(made))
    else:
        _show(made)


def _as_data(made: Plan) -> dict[str, object]:
    # The values of settings and variables are left out: the caller may have let a secret in.
    return {
        "settings_sha256": made.settings_sha256,
        "source_sha256": made.source_sha256,
        "routes": [{"origin": one.origin, "upstream": one.upstream, "calls": one.calls} for one in made.routes],
        "grants": made.grants,
        "env": made.env_names,
        "decisions": [asdict(decision) for decision in made.decisions],
    }


def _show(made: Plan) -> None:
    for kind, heading in _HEADINGS.items():
        decisions = [decision for decision in made.decisions if decision.kind == kind]
        if rows := [(one.name, one.verdict, one.reason) for one in decisions if one.reason != NOT_ALLOWED]:
            table([(heading, "VERDICT", "WHY"), *rows])
        # A shell or a live file has dozens of these, which would bury the rest.
        if unlisted := [one.name for one in decisions if one.reason == NOT_ALLOWED]:
            summary = f"{heading.title()}s dropped as {NOT_ALLOWED}: {', '.join(unlisted)}"
            say(textwrap.fill(summary, 110, subsequent_indent="  "))
        if decisions:
            say()
    calls = [(route.upstream, ", ".join(route.calls)) for route in made.routes]
    table([("UPSTREAM", "CALLS LET THROUGH"), *dict.fromkeys(calls)])
    say()
    table([("settings sha256", made.settings_sha256), ("source sha256", made.source_sha256 or "no file")])
