"""Griffe extension that adapts the package's classes for the API reference."""

import ast
from collections.abc import Mapping, Sequence
from typing import Any

import griffe


class ApiExtension(griffe.Extension):
    """Hide internal members, and document the attributes that `option`, `Field` and `threaded` declare.

    Args:
        internal_members: The member names to hide, by class name.
    """

    def __init__(self, internal_members: Mapping[str, Sequence[str]]) -> None:
        self._internal_members = internal_members

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        for name in self._internal_members.get(cls.name, ()):
            cls.members.pop(name, None)
        for name, member in list(cls.members.items()):
            # An attribute with no type, value or docstring would be rendered as a bare name.
            if isinstance(member, griffe.Attribute) and not (member.annotation or member.value or member.docstring):
                del cls.members[name]

    def on_attribute_instance(self, *, node: Any, attr: griffe.Attribute, **_: Any) -> None:
        if attr.labels == {"instance-attribute"}:
            # Its value is an expression in `__init__`, which means nothing outside that method.
            attr.value = None
        call = getattr(node, "value", None)
        if not isinstance(call, ast.Call):
            return
        function_name = ast.unparse(call.func)
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        if function_name == "option":
            default, description, *_ = call.args
            _set_documentation(attr, ast.literal_eval(description), default)
        elif function_name == "Field" and "description" in keywords:
            _set_documentation(attr, ast.literal_eval(keywords["description"]), keywords.get("default"))
        elif function_name == "threaded":
            method = ast.unparse(call.args[0])
            _set_documentation(attr, f"The coroutine version of [`{method}`][orchestrator.{method}].", None)
            attr.labels = {"async"}


def _set_documentation(attribute: griffe.Attribute, description: str, default: ast.expr | None) -> None:
    attribute.docstring = griffe.Docstring(description, parent=attribute)
    attribute.value = ast.unparse(default) if default else None
