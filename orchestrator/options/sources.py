"""The pydantic-settings sources of option values, and their precedence."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_origin

import platformdirs
from pydantic_settings import BaseSettings, EnvSettingsSource, TomlConfigSettingsSource

from orchestrator.errors import InputError
from orchestrator.options.fields import parse_pairs

ENV_PREFIX = "ORCHESTRATOR_"
MAX_CONFIG_BYTES = 1 << 20
_CONFIG_VARIABLE = "ORCHESTRATOR_CONFIG"

# Pairs of options that specify the same thing. Setting one overrides both in the sources of lower precedence.
Alternatives = Iterable[tuple[str, str]]


def get_config_path() -> Path:
    """Return the path of the TOML file. The working directory is never searched, because a task may write there."""
    return Path(os.environ.get(_CONFIG_VARIABLE) or platformdirs.user_config_path("orchestrator") / "config.toml")


class ConfigFileSource(TomlConfigSettingsSource):
    """The TOML file. It is shared by all commands, so this source returns only the fields of `settings_cls`."""

    def __init__(self, settings_cls: type[BaseSettings]) -> None:
        path = get_config_path()
        try:
            has_file = _check_config_path(path)
            super().__init__(settings_cls, path if has_file else None)
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"cannot read the configuration file {path}: {error}") from None

    def _read_file(self, file_path: Any) -> dict[str, Any]:
        # The base class rejects the byte order mark that Windows editors write.
        table = tomllib.loads(file_path.read_text(encoding="utf-8-sig"))
        return {key.replace("-", "_"): value for key, value in table.items()}

    def __call__(self) -> dict[str, Any]:
        fields = self.settings_cls.model_fields
        return {name: value for name, value in self.toml_data.items() if name in fields}


def _check_config_path(path: Path) -> bool:
    """Return whether there is a file to read. Raise for a path that pydantic-settings would silently skip."""
    is_optional = not os.environ.get(_CONFIG_VARIABLE)
    if path == Path(os.devnull) or (is_optional and not os.path.exists(path)):
        return False
    path = path.expanduser()
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise ValueError(f"it is over the limit of {MAX_CONFIG_BYTES:,} bytes")
    if not path.is_file():
        raise ValueError("it is not a regular file")
    return True


def read_config() -> dict[str, Any]:
    """Return every key of the TOML file, including those that are not options."""
    return ConfigFileSource(BaseSettings).toml_data


def read_variables() -> dict[str, str]:
    """Return every non-empty `ORCHESTRATOR_*` variable by its option name, including those that are not options."""
    prefix = ENV_PREFIX.lower()
    variables = EnvSettingsSource(BaseSettings).env_vars
    return {name.removeprefix(prefix): value for name, value in variables.items() if value and name.startswith(prefix)}


def drop_overridden(
    values: Mapping[str, Any], overrides: Mapping[str, Any], alternatives: Alternatives
) -> dict[str, Any]:
    """Return `values` without each pair of `alternatives` of which `overrides` sets a member."""
    overridden = {name for pair in alternatives if any(map(overrides.get, pair)) for name in pair}
    return {name: value for name, value in values.items() if name not in overridden}


def merge_sources(
    settings_cls: type[BaseSettings], sources: Iterable[Mapping[str, Any]], alternatives: Alternatives
) -> dict[str, Any]:
    """Merge `sources`, which are in ascending order of precedence.

    pydantic-settings' own merge cannot be used: it recurses into the values of a table such as `set`, and it does not
    merge a table that is given as `KEY=VALUE` strings.
    """
    merged: dict[str, Any] = {}
    for source in sources:
        merged = drop_overridden(merged, source, alternatives)
        for name, value in source.items():
            is_table = get_origin(settings_cls.model_fields[name].annotation) is dict
            merged[name] = _merge_tables(merged[name], value) if is_table and name in merged else value
    return merged


def _merge_tables(base: Any, override: Any) -> Any:
    """Merge two tables by key. If either is malformed, `override` replaces `base` as any other value does."""
    base_table = _try_parse_table(base)
    override_table = _try_parse_table(override)
    if base_table is None or override_table is None:
        return override
    return {**base_table, **override_table}


def _try_parse_table(value: Any) -> Mapping[str, Any] | None:
    try:
        table = parse_pairs(value)
    except ValueError:
        return None
    return table if isinstance(table, Mapping) else None


def find_source(name: str, key: object, arguments: Mapping[str, Any]) -> str:
    """Return the variable or file that supplied option `name`, or "" if `arguments` did.

    The entries of a table can come from different sources, so a string `key` selects one entry.
    """

    def is_supplied_by(values: Mapping[str, Any]) -> bool:
        if name not in values:
            return False
        return not isinstance(key, str) or key in (_try_parse_table(values[name]) or ())

    if is_supplied_by(arguments):
        return ""
    if is_supplied_by(read_variables()):
        return ENV_PREFIX + name.upper()
    return str(get_config_path()) if is_supplied_by(read_config()) else ""
