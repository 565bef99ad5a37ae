"""Command-line flags, generated from the option declarations."""

from collections.abc import Callable, Collection
from enum import Enum
from functools import wraps
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from orchestrator.errors import InputError
from orchestrator.options import SandboxOptions
from orchestrator.options.sources import ENV_PREFIX, get_config_path, read_config, read_variables

Command = Callable[..., Any]
json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class GroupedFlag(click.Option):
    """A flag that `GroupedCommand` lists under `heading`."""

    def __init__(self, *args: Any, heading: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.heading = heading


class GroupedCommand(click.Command):
    """A command whose `--help` has one section per option group, after the command's own flags."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                heading = parameter.heading if isinstance(parameter, GroupedFlag) else "Options"
                sections.setdefault(heading, []).append(row)
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)


def _make_flag(name: str, field: FieldInfo, heading: str) -> Callable[[Command], Command] | None:
    """Return the decorator that adds the flag for `field`, or None if its values are too structured for a flag."""
    annotation = field.annotation
    origin = get_origin(annotation)
    type_arguments = get_args(annotation)
    if origin is tuple and isinstance(type_arguments[0], type) and issubclass(type_arguments[0], BaseModel):
        return None
    flag_name = name.replace("_", "-")
    declaration = f"--{flag_name}"
    attributes: dict[str, Any] = {"default": None, "metavar": "VALUE"}
    if annotation is bool:
        attributes = {"is_flag": True, "default": None}
        if field.default:
            declaration += f"/--no-{flag_name}"
    elif origin in (tuple, list, dict):
        attributes = {"multiple": True, "metavar": "ITEM"}
    elif origin is Literal:
        attributes = {"type": click.Choice(type_arguments)}
    elif isinstance(annotation, type) and issubclass(annotation, Enum):
        attributes = {"type": click.Choice([member.value for member in annotation])}
    elif Path.__name__ in repr(annotation):
        attributes = {"type": click.Path()}
    return click.option(declaration, name, cls=GroupedFlag, heading=heading, help=field.description, **attributes)


def option_flags(
    options_class: type[SandboxOptions], only: Collection[str] | None = None
) -> Callable[[Command], Command]:
    """Add a flag for each field of `options_class`, or for those in `only`, and pass the command `options`."""
    flags = {}
    for group in options_class.get_groups():
        heading = group.model_config.get("title") or group.__name__
        for name, field in group.model_fields.items():
            if (only is None or name in only) and (flag := _make_flag(name, field, heading)):
                flags[name] = flag

    def decorate_command(command: Command) -> Command:
        @wraps(command)
        def run_with_options(**arguments: Any) -> Any:
            flag_values = {name: arguments.pop(name, None) for name in flags}
            overrides = {name: value for name, value in flag_values.items() if value not in (None, ())}
            _reject_unknown_options(options_class)
            return command(options=options_class(**overrides), **arguments)

        decorated: Command = run_with_options
        # click lists the flag that was added last first.
        for add_flag in reversed(flags.values()):
            decorated = add_flag(decorated)
        return decorated

    return decorate_command


def _reject_unknown_options(options_class: type[SandboxOptions]) -> None:
    """Raise InputError if the TOML file or a variable sets an option that no command has."""
    source_by_name = dict.fromkeys(read_config(), str(get_config_path()))
    # Other programs use this prefix too, so only a variable that resembles an option is checked.
    for name in read_variables():
        if options_class.find_similar_name(name):
            source_by_name[name] = ENV_PREFIX + name.upper()
    unknown_names = source_by_name.keys() - options_class.model_fields.keys()
    if not unknown_names:
        return
    from orchestrator.ouroboros.options import Options  # slow to import, and rarely needed

    unknown_names -= Options.model_fields.keys()
    if unknown_names:
        unknown_names -= _list_parameter_names()
    if unknown_names:
        name = min(unknown_names)
        cause = f"there is no option {name}, which {source_by_name[name]} sets"
        raise InputError(cause, hint=options_class.find_similar_name(name))


def _list_parameter_names() -> set[str | None]:
    """Return the parameter names of all commands. This imports every command's module."""
    context = click.get_current_context().find_root()
    assert isinstance(context.command, click.Group)
    commands = (context.command.get_command(context, name) for name in context.command.list_commands(context))
    return {parameter.name for command in commands if command for parameter in command.params}
