"""`accepts`: whether the installed callable takes a keyword."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from compat._errors import InvalidType, InvalidValue
from compat._registry.absence import unknown_name
from compat._registry.catalogue.parameters import Parameters, of_signature
from compat._registry.compiling import constant_when_compiled
from compat._registry.names import is_known
from compat._registry.symbols import resolve

# Uses of `**kwargs`, beside reading a key.
_TO_THE_BASE, _ANY = "<base>", "<any>"


@constant_when_compiled
def accepts(name: str, keyword: str) -> bool:
    """Whether the installed function, method or class takes that keyword.

    False if the name or its package is absent, or if `**kwargs` would drop it unread.
    """
    if not (isinstance(keyword, str) and keyword.isidentifier()):
        raise InvalidValue(f"{keyword!r} cannot be a keyword. Pass a name, such as 'bias'.")
    found = resolve(name, None)
    if found is None:
        if is_known(name):
            return False
        raise InvalidValue(unknown_name(name))
    if not callable(found):
        raise InvalidType(f"{name!r} is not callable here: it is a {type(found).__name__}.")
    for function in _constructors(found) if isinstance(found, type) else _receivers(found):
        parameters = _parameters(function)
        if parameters is None:  # compiled code; pybind11 puts its signature in the docstring
            return any(f"{start}{keyword}: " in (function.__doc__ or "") for start in ("(", ", "))
        uses = _uses_of_kwargs(function) if parameters.more_keywords else set()
        if keyword in (*parameters.keywords - {"self", "cls"}, *uses, *_former_names(function)):
            return True
        if _ANY in uses or _TO_THE_BASE not in uses:
            return _ANY in uses
    return False


@functools.cache
def _parameters(function: Callable[..., Any]) -> Parameters | None:
    try:
        return of_signature(inspect.signature(function))
    except (TypeError, ValueError):
        return None


def _receivers(function: Any) -> list[Any]:
    """An autograd function's `apply` shows `**kwargs`, but takes at most its `forward`'s."""
    origin = [getattr(function, each, None) for each in ("__module__", "__qualname__")]
    if origin != ["torch.autograd.function", "Function.apply"]:
        return [function]
    owner = function.__self__
    if owner.setup_context.__module__ != function.__module__:  # its own, so there is no `ctx`
        return [owner.forward]
    return [MethodType(owner.forward, owner)] if _apply_takes_keywords() else []


@functools.cache
def _apply_takes_keywords() -> bool:
    """Older releases of torch take none, unless the function has a `setup_context`."""
    import torch

    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, value: int) -> int:
            return value

    try:
        Identity.apply(value=0)
    except TypeError:
        return False
    return True


def _constructors(cls: type) -> Iterator[Any]:
    """Each may hand its `**kwargs` on to the next."""
    finisher = getattr(cls, "__post_init__", None)
    if finisher and (parameters := _parameters(finisher)) and parameters.more_keywords:
        yield finisher  # transformers' configs give it all that is no field
    if isinstance(getattr(cls, "__signature__", None), inspect.Signature):  # pydantic's
        yield cls
    for base in cls.__mro__[:-1]:
        constructor = vars(base).get("__init__") or vars(base).get("__new__")
        if constructor and not base.__module__.startswith("torch."):  # whose only refuse them
            yield getattr(constructor, "__func__", constructor)


@functools.cache
def _uses_of_kwargs(function: Callable[..., Any]) -> set[str]:
    """The keys that it reads from its `**kwargs`, and what else it does with them."""
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return {_ANY}
    name, uses = [*inspect.signature(function).parameters][-1], {}
    for node in ast.walk(definition):  # from the outside in
        match node:
            case (
                ast.Call(ast.Attribute(holder, "pop" | "get"), [ast.Constant(str(key)), *_])
                | ast.Subscript(holder, ast.Constant(str(key)))
                | ast.Compare(ast.Constant(str(key)), _, [holder])
            ):
                uses[holder] = key
            case ast.Call(ast.Attribute(_, "__init__"), keywords=keywords):
                uses |= {each.value: _TO_THE_BASE for each in keywords if each.arg is None}
            case ast.Name():
                uses.setdefault(node, _ANY)
    return {use for node, use in uses.items() if getattr(node, "id", None) == name}


def _former_names(function: Any) -> Iterator[str]:
    """Those that transformers' `deprecate_kwarg` still takes, and may keep out of the signature."""
    while function is not None:
        if inspect.isfunction(function) and "old_name" in function.__code__.co_freevars:
            yield inspect.getclosurevars(function).nonlocals["old_name"]
        function = getattr(function, "__wrapped__", None)
