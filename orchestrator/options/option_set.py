"""The pydantic-settings base class of every set of options."""

import threading
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, cast

from pydantic import ValidationError, field_validator
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, InitSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from orchestrator.errors import InputError
from orchestrator.options.fields import Group, check_text
from orchestrator.options.sources import (
    ENV_PREFIX,
    Alternatives,
    ConfigFileSource,
    drop_overridden,
    find_source,
    merge_sources,
)

GroupT = TypeVar("GroupT", bound=Group)
# In older pydantic releases, two threads that use a deferred model for the first time can corrupt its validator.
_schema_lock = threading.Lock()


class OptionSet(BaseSettings):
    """Options from keyword arguments, `ORCHESTRATOR_*` variables and the TOML file, in that order of precedence.

    A subclass inherits its fields from `Group` classes, and exposes each group as a property.

    Raises:
        InputError: An option is unknown or invalid, or the TOML file cannot be read.
    """

    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX,
        env_ignore_empty=True,
        # The field types parse lists and tables, which are not always JSON.
        enable_decoding=False,
        extra="forbid",
        frozen=True,
        validate_default=False,
        hide_input_in_errors=True,
        defer_build=True,
    )
    alternatives: ClassVar[Alternatives] = ()

    def __init__(self, /, **arguments: Any) -> None:
        self._initialize(super().__init__, arguments)

    @classmethod
    def of(cls, /, **values: Any) -> Self:
        """Create options without reading environment variables or the TOML file.

        Args:
            **values: Options by name. The others have their defaults.

        Returns:
            The options.

        Raises:
            InputError: An option is unknown or invalid.
        """
        options = cls.__new__(cls)
        options._initialize(super(BaseSettings, options).__init__, values)
        return options

    def replace(self, /, **changes: Any) -> Self:
        """Copy the options with some values changed. Defaults that depend on a changed option are derived again.

        Args:
            **changes: The new values by name.

        Returns:
            The copy.

        Raises:
            InputError: An option is unknown or invalid.
        """
        # A default factory reads the environment, which may have changed since this object was created.
        retained = {
            name: getattr(self, name)
            for name, field in type(self).model_fields.items()
            if name in self.model_fields_set or field.default_factory
        }
        return self.of(**drop_overridden(retained, changes, self.alternatives) | changes)

    def values(self, **traits: str) -> dict[str, Any]:
        """Return the options by name, filtered by their declared `traits`, as in `values(score="value")`."""
        selected = {}
        for name, field in type(self).model_fields.items():
            assert isinstance(field.json_schema_extra, dict)
            if traits.items() <= field.json_schema_extra.items():
                selected[name] = getattr(self, name)
        return selected

    def extract_group(self, group: type[GroupT]) -> GroupT:
        """Return the options of `group` alone, so that code which stores or sends them cannot leak the others."""
        values = {name: getattr(self, name) for name in group.model_fields}
        return cast(GroupT, group.model_construct(self.model_fields_set & values.keys(), **values))

    @classmethod
    def get_groups(cls) -> list[type[Group]]:
        """Return the groups that declare the fields, those of a subclass before those of its base."""
        return [base for base in cls.__mro__ if Group in base.__bases__]

    @classmethod
    def find_similar_name(cls, name: str) -> str:
        """Return the option of which `name` is probably a misspelling, or ""."""
        matches = get_close_matches(name, cls.model_fields, n=1, cutoff=0.8)
        return matches[0] if matches else ""

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        sources = [ConfigFileSource(settings_cls), env_settings, init_settings]
        merged = merge_sources(settings_cls, [source() for source in sources], cls.alternatives)
        return (InitSettingsSource(settings_cls, merged),)

    if not TYPE_CHECKING:  # A visible `__setattr__` would make type checkers accept assignment to any name.

        def __setattr__(self, name: str, value: object) -> None:
            # pydantic's error for a frozen model quotes `value`, which may be a secret.
            raise AttributeError(f"options are immutable; use replace({name}=...)")

    @field_validator("*", mode="before")
    @classmethod
    def _check_encoding(cls, value: Any) -> Any:
        check_text(value)
        return value

    def _initialize(self, initializer: Callable[..., None], arguments: Mapping[str, Any]) -> None:
        """Call `initializer` with `arguments`, and translate validation errors to one `InputError`."""
        cls = type(self)
        with _schema_lock:
            cls.model_rebuild()
        # BaseSettings would interpret an unknown name such as `_env_file` as one of its own parameters.
        messages = [cls._describe_unknown_name(name) for name in arguments if name not in cls.model_fields]
        try:
            initializer(**{name: value for name, value in arguments.items() if name in cls.model_fields})
        except ValidationError as error:
            messages += [_describe_error(details, arguments) for details in error.errors()]
        if messages:
            raise InputError("; ".join(messages))

    @classmethod
    def _describe_unknown_name(cls, name: str) -> str:
        similar_name = cls.find_similar_name(name)
        suggestion = f"; did you mean {similar_name}?" if similar_name else ""
        return f"there is no option {name}{suggestion}"


def _describe_error(details: ErrorDetails, arguments: Mapping[str, Any]) -> str:
    """Format the option, cause and source of a validation error. Its input is omitted, because it may be a secret."""
    name, *path = details["loc"]
    is_table_row = len(path) > 1 and isinstance(path[0], int)
    subject = f"{name} ({path[1]})" if is_table_row else name
    cause = details["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    source = find_source(str(name), path[0] if path else None, arguments)
    suffix = f" (from {source})" if source else ""
    return f"bad option {subject}: {cause}{suffix}"
