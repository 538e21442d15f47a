"""Reads one source file, with griffe, into facts whose references are still dotted paths."""

import ast
import functools
import re
from pathlib import Path
from typing import NamedTuple

import griffe

from compat._registry.catalogue.parameters import spell
from compat._registry.catalogue.records import Fact, model_of
from tools.catalogue.runtime_view import LEGACY, OPEN, OPTIONAL, REPLACEMENT, SERVED, RuntimeView

_EXTENSIONS = griffe.Extensions(RuntimeView())
_DATACLASSES = {"dataclasses.dataclass": (), "pydantic.dataclasses.dataclass": ("~",)}
_STRICT = "huggingface_hub.dataclasses.strict"
_KINDS = {
    griffe.ParameterKind.positional_only: "positional-only",
    griffe.ParameterKind.positional_or_keyword: "positional or keyword",
    griffe.ParameterKind.var_positional: "variadic positional",
    griffe.ParameterKind.keyword_only: "keyword-only",
    griffe.ParameterKind.var_keyword: "variadic keyword",
}


class Module(NamedTuple):
    facts: dict[str, Fact]  # by qualified name; "copy" is a value that was assigned another name
    stars: list[str]
    exports: list[str] | None
    served: list[str]
    legacy: dict[str, str]
    lazy_folder: str | None  # where a lazy module finds the `__all__` lists that it offers
    optional: tuple[str, ...] = ()  # the module's tokens `name?test`
    replacement: str | None = None  # the module that importing this one gives


@functools.cache  # most files are the same in the next release
def read_module(name: str, is_package: bool, source: bytes) -> Module:
    *outer, own = name.split(".")
    parent = None
    for package in outer:
        parent = griffe.Module(package, filepath=Path(package, "__init__.py"), parent=parent)
    file = Path(own, "__init__.py") if is_package else Path(f"{own}.py")
    read = griffe.visit(own, file, source.decode(), extensions=_EXTENSIONS, parent=parent)
    exports = None if read.exports is None else [str(export) for export in read.exports]
    module = Module({}, [], exports, [], {}, None)
    for key, member in read.members.items():
        if key.endswith("/*"):
            module.stars.append(member.target_path)
        elif key == OPEN:
            module = module._replace(lazy_folder=ast.literal_eval(member.value))
        elif key == REPLACEMENT:
            module = module._replace(replacement=_path(member.value))
        elif key.startswith(SERVED):
            module.served.append(key.removeprefix(SERVED))
        elif key.startswith(OPTIONAL):
            token = f"{key.removeprefix(OPTIONAL)}?{ast.literal_eval(member.value)}"
            module = module._replace(optional=(*module.optional, token))
        elif key.startswith(LEGACY):
            module.legacy[key.removeprefix(LEGACY)] = ast.literal_eval(member.value)
        elif not key.startswith("__"):
            module.facts.update(_facts(key, member))
    return module


def _facts(name, member):
    if member.is_alias:
        yield name, Fact("from", (member.target_path,))
    elif member.is_function:
        yield name, _function(member)
    elif member.is_class:
        yield name, Fact("class", tuple(map(_path, member.bases)))
        for key, inner in member.members.items():
            yield from _facts(f"{name}.{key}", inner)
        made_by = {decorator.callable_path for decorator in member.decorators} & _DATACLASSES.keys()
        if made_by and "__init__" not in member.members:
            tokens = ("+", *_fields(member), *_DATACLASSES[made_by.pop()])
            yield f"{name}.__init__", Fact("method", tokens)
        yield from ((f"{name}.{key}", fact) for key, fact in _generated_members(member))
    elif isinstance(member.value, griffe.ExprName | griffe.ExprAttribute):
        yield name, Fact("copy", (_path(member.value),))
    elif member.value is not None or "property" in member.labels:  # not a bare annotation
        yield name, Fact("value")


def _generated_members(cls):
    """What a class gets from its `__slots__` and its decorators."""
    slots = cls.members.get("__slots__")
    names = re.findall(r"'(\w+)'", str(slots.value)) if slots else []
    for decorator in cls.decorators:
        if decorator.callable_path in _DATACLASSES and "slots=True" in str(decorator.value):
            names += [field for field in _fields(cls) if not field.endswith("=")]
        # A model's config inherits it.
        elif decorator.callable_path == _STRICT and not model_of(cls.path):
            yield "validate", Fact("method")
    yield from ((name, Fact("value")) for name in names)


def _path(expression):
    return getattr(expression, "canonical_path", str(expression))


def _function(function):
    is_bound = function.parent.is_class and "staticmethod" not in function.labels
    parameters = [
        (param.name, _KINDS[param.kind], param.default is not None) for param in function.parameters
    ]
    takes_self = is_bound and parameters and not parameters[0][1].startswith("variadic")
    tokens = list(spell(parameters[1:] if takes_self else parameters))
    for decorator in function.decorators:
        called = decorator.callable_path.rpartition(".")[2]
        if called == "deprecate_kwarg":
            call = ast.parse(str(decorator.value), mode="eval").body
            given = dict(zip(("old_name", "version", "new_name"), call.args, strict=False))
            given |= {keyword.arg: keyword.value for keyword in call.keywords}
            if "new_name" in given:
                tokens.append(f"{given['old_name'].value}>{given['new_name'].value}")
        elif called in ("filter_out_non_signature_kwargs", "as_validated_field"):
            tokens.append("**others")
    return Fact(
        "method" if is_bound and "classmethod" not in function.labels else "def", (*tokens,)
    )


def _fields(dataclass):
    for name, member in dataclass.members.items():
        is_field = not member.is_alias and "instance-attribute" in member.labels
        if not is_field or member.annotation is None:
            continue
        has_default = member.value is not None
        if isinstance(member.value, griffe.ExprCall) and _path(member.value).endswith(".field"):
            options = {
                getattr(option, "name", ""): str(option) for option in member.value.arguments
            }
            if options.get("init") == "init=False":
                continue
            has_default = "default" in options or "default_factory" in options
        yield name + "=" * has_default
