import re

import click
import pytest
from click.testing import CliRunner

from orchestrator.cli.main import COMMANDS, main

MAX_FLAGS_PER_SECTION = 14


def get_flags_by_heading(command_name):
    output = CliRunner().invoke(main, [command_name, "--help"]).output
    sections = re.findall(r"^(\w[\w ]*):\n((?:  .*\n)+)", output, re.M)
    return {heading: re.findall(r"^  (?:-\w, )?(--[\w-]+)", body, re.M) for heading, body in sections}


def test_run_help_lists_every_flag_once_under_its_heading():
    flags_by_heading = get_flags_by_heading("run")
    assert flags_by_heading["Budget"] == ["--max-cost", "--price"]
    assert "--memory" in flags_by_heading["Resource limits"]
    assert "--json" in flags_by_heading["Options"]
    parameters = main.get_command(click.Context(main), "run").params
    expected = [parameter.opts[0] for parameter in parameters if isinstance(parameter, click.Option)]
    assert sorted(flag for flags in flags_by_heading.values() for flag in flags) == sorted([*expected, "--help"])


@pytest.mark.parametrize("command_name", COMMANDS)
def test_help_sections_are_short(command_name):
    assert max(map(len, get_flags_by_heading(command_name).values())) <= MAX_FLAGS_PER_SECTION
