"""click parameter types for arguments that are not options."""

import math
from pathlib import Path
from typing import Any

import click

from orchestrator.options.fields import MAX_SECONDS, checked_path


class PathType(click.Path):
    def __init__(self, **constraints: Any) -> None:
        super().__init__(path_type=Path, **constraints)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return super().convert(checked_path(value), param, ctx)
        except ValueError as error:
            self.fail(str(error), param, ctx)


class Name(click.types.StringParamType):
    """A non-empty name. An unset shell variable expands to an empty string, which is a prefix of every name."""

    name = "name"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not value.strip():
            self.fail("it is empty", param, ctx)
        return str(value)


class Amount(click.FloatRange):
    """A number from 0 to `MAX_SECONDS`. Unlike `click.FloatRange`, it rejects `nan`."""

    def __init__(self, *, above_zero: bool = False) -> None:
        super().__init__(0, MAX_SECONDS, min_open=above_zero)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if math.isnan(number):
            self.fail("it is not a number", param, ctx)
        return number


PATH = PathType()
FILE = PathType(dir_okay=False)
FOLDER = PathType(file_okay=False)
NAME = Name()
