"""The base class of the Compose models, and the translation of their validation errors."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError, model_validator
from pydantic_core import ErrorDetails

from orchestrator.environment.compose.values import unknown_key
from orchestrator.text import one_line

NO_EFFECT = "no effect"
# The type of a key that is accepted and never read, because no value of it changes what a task can observe.
NoEffect = Annotated[Any, NO_EFFECT]

_MESSAGE_BY_ERROR_TYPE = {
    "string_type": "expected a string",
    "tuple_type": "expected a list",
    "dict_type": "expected a mapping",
    "model_type": "expected a mapping",
    "missing": "is required",
}


class ComposeModel(BaseModel, extra="forbid", frozen=True, defer_build=True):
    """A mapping in a Compose file. Each field is read, has a `reject` validator, or has the type `NoEffect`."""

    @classmethod
    def expand_short_syntax(cls, text: str) -> Any:
        """Return the mapping that the string `text` abbreviates. By default there is no short syntax."""
        return text

    @classmethod
    def get_keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @model_validator(mode="before")
    @classmethod
    def _normalize_mapping(cls, value: Any) -> Any:
        """Expand the short syntax, and drop null values of known keys and undeclared `x-` extensions."""
        if value is None:
            return {}
        if isinstance(value, str):
            return cls.expand_short_syntax(value)
        if not isinstance(value, dict):
            return value
        known_keys = cls.get_keys()

        def is_retained(key: str) -> bool:
            return value[key] is not None if key in known_keys else not key.startswith("x-")

        return {key: item for key, item in value.items() if is_retained(key)}


ModelT = TypeVar("ModelT", bound=ComposeModel)


def validate_mapping(model: type[ModelT], mapping: Mapping[str, Any], location: str, errors: list[str]) -> ModelT:
    """Validate `mapping`, and append a message to `errors` for each invalid key.

    The result omits the invalid keys, so that later checks can still report their errors in the same pass. Every field
    of `model` must therefore have a default.
    """
    try:
        return model.model_validate(mapping)
    except ValidationError as error:
        errors.extend(_describe_error(model, details, location) for details in error.errors())
        invalid_keys = {details["loc"][0] for details in error.errors()}
    return model.model_validate({key: value for key, value in mapping.items() if key not in invalid_keys})


def _describe_error(model: type[ComposeModel], details: ErrorDetails, location: str) -> str:
    path = [str(part) for part in details["loc"]]
    if details["type"] == "extra_forbidden":
        key = path.pop()
        cause = unknown_key(key, _find_model_at(model, path).get_keys())
    else:
        cause = details["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
        cause = _MESSAGE_BY_ERROR_TYPE.get(details["type"], cause)
    full_path = ".".join(filter(None, [location, *(one_line(part, 80) for part in path)]))
    return f"{full_path}: {cause}" if full_path else cause


def _find_model_at(model: type[ComposeModel], path: list[str]) -> type[ComposeModel]:
    """Return the nested model at `path`. List indexes and entry names in `path` are skipped."""
    for part in path:
        if field := model.model_fields.get(part):
            model = find_nested_model(field.annotation) or model
    return model


def find_nested_model(annotation: Any) -> type[ComposeModel] | None:
    """Return the model that `annotation` is or contains, if any."""
    if arguments := get_args(annotation):
        return next(filter(None, map(find_nested_model, arguments)), None)
    return annotation if isinstance(annotation, type) and issubclass(annotation, ComposeModel) else None
