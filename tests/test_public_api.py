"""The public API exports every type that it uses, and documents every name.

It consists of the names in `__all__` of `PUBLIC_MODULES`, and the members of those classes, except for members with a
leading underscore and those under `internal_members` in mkdocs.yml.
"""

import inspect
import re
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import yaml

import orchestrator
from orchestrator import aio, demo

ROOT = Path(__file__).parents[1]
PUBLIC_MODULES = [orchestrator, aio, demo]
EXPORTS_AND_ALIASES = [getattr(module, name) for module in PUBLIC_MODULES for name in module.__all__]
EXPORTS = [value for value in EXPORTS_AND_ALIASES if not typing.get_origin(value)]
INTERNAL_MEMBERS = yaml.safe_load((ROOT / "mkdocs.yml").read_text())["extra"]["internal_members"]
# The docstrings in these packages are not yet required to have Args and Returns sections.
PACKAGES_WITHOUT_SECTIONS = ("orchestrator.environment.", "orchestrator.network.")


def is_defined_in_package(value):
    """Check whether the package defines `value`. The example classes in this module count too."""
    return value.__module__.startswith("orchestrator.") or value.__module__ == __name__


def is_public_member(owner, name):
    if name in INTERNAL_MEMBERS.get(owner.__name__, ()):
        return False
    return name in ("__init__", "__enter__", "__aenter__") or not name.startswith("_")


def list_package_bases(exported):
    """Return a class and those of its bases that the package defines. A function has none."""
    return [base for base in getattr(exported, "__mro__", ()) if is_defined_in_package(base)]


def list_public_functions(exported):
    """Return a function itself, or the public methods and property getters of a class."""
    if not inspect.isclass(exported):
        return [inspect.unwrap(exported)]
    functions = []
    for base in list_package_bases(exported):
        for name, member in vars(base).items():
            if isinstance(member, property):
                member = member.fget
            elif isinstance(member, cached_property):
                member = member.func
            elif isinstance(member, classmethod | staticmethod):
                member = member.__func__
            # A function with another name is the default value of a field, not a method.
            if inspect.isfunction(member) and member.__name__ == name and is_public_member(base, name):
                functions.append(inspect.unwrap(member))
    return functions


def list_public_annotations(exported):
    """Return the annotations of the public parameters, results and fields of a class or function."""
    annotations = []
    for function in list_public_functions(exported):
        hints = typing.get_type_hints(function)
        annotations += [hint for name, hint in hints.items() if not name.startswith("_")]
    for base in list_package_bases(exported):
        hints = typing.get_type_hints(base)
        annotations += [hints[name] for name in inspect.get_annotations(base) if is_public_member(base, name)]
    return annotations


def find_classes(annotation):
    """Return the classes in an annotation, at any depth, including the bounds of type variables."""
    if isinstance(annotation, typing.TypeVar):
        children = [annotation.__bound__]
    elif isinstance(annotation, list):
        children = annotation
    elif origin := typing.get_origin(annotation):
        children = [origin, *typing.get_args(annotation)]
    else:
        return {annotation} if inspect.isclass(annotation) else set()
    return {found for child in children for found in find_classes(child)}


def find_unexported_types(exported):
    used_classes = find_classes(list_public_annotations(exported))
    return {used.__name__ for used in used_classes if is_defined_in_package(used) and used not in EXPORTS}


def test_every_type_in_a_public_signature_is_exported():
    unexported = {exported.__name__: names for exported in EXPORTS if (names := find_unexported_types(exported))}
    assert unexported == {}


def test_unexported_types_are_found_in_fields_callbacks_properties_and_bases():
    class FieldType: ...

    class CallbackType: ...

    class PropertyType: ...

    class PrivateType: ...

    class Base:
        def subscribe(self, callback: Callable[[CallbackType], None] | None) -> orchestrator.Reply: ...

    @dataclass
    class Example(Base):
        rows: dict[str, list[FieldType]]
        _cache: PrivateType

        @property
        def current(self) -> PropertyType: ...

    assert find_unexported_types(Example) == {"FieldType", "CallbackType", "PropertyType"}


def test_api_reference_lists_exactly_the_exported_names():
    pages = "".join(path.read_text() for path in (ROOT / "docs/api").glob("*.md"))
    documented = set(re.findall(r"^::: (\S+)", pages, re.M))
    # `aio.Pool` is documented under the name of its class, `AsyncPool`.
    documented = {name.replace("aio.Async", "aio.") for name in documented}
    expected = {f"{module.__name__}.{name}" for module in PUBLIC_MODULES for name in module.__all__}
    assert documented == expected


def find_docstring_gaps(function):
    """Return the parameters and sections that the docstring of a function lacks."""
    docstring = inspect.cleandoc(function.__doc__ or "")
    signature = inspect.signature(function)
    parameters = [name for name in signature.parameters if name not in ("self", "cls")]
    gaps = [name for name in parameters if not re.search(rf"^ +\**{name}: ", docstring, re.M)]
    has_result = signature.return_annotation not in (None, Iterator[None])
    if parameters and has_result and not re.search(r"^(Returns|Yields):$", docstring, re.M):
        gaps.append("Returns")
    return gaps


def test_public_docstrings_describe_all_parameters_and_the_result():
    functions = {function for exported in EXPORTS for function in list_public_functions(exported)}
    assert orchestrator.IsolatedServer.submit in functions
    gaps = {}
    for function in functions:
        if function.__name__.startswith("__") or function.__module__.startswith(PACKAGES_WITHOUT_SECTIONS):
            continue
        if missing := find_docstring_gaps(function):
            gaps[function.__qualname__] = missing
    assert gaps == {}
