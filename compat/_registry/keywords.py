"""`accepts`: whether the installed callable takes a keyword."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

from compat._errors import InvalidType, InvalidValue
from compat._registry.catalogue.parameters import Parameters, of_signature
from compat._registry.compiling import constant_when_compiled
from compat._registry.names import is_known, unknown_name
from compat._registry.symbols import resolve

_PASSED_ON = "**"


@constant_when_compiled
def accepts(name: str, keyword: str) -> bool:
    """Whether the installed function, method or class has a use for that keyword.

    False if the name or its package is absent. A keyword that would only fall into `**kwargs`,
    never to be read, does not count.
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
    for function in _constructors(found) if isinstance(found, type) else (found,):
        parameters = _parameters(function)
        if parameters is None:  # compiled code; pybind11 puts its signature in the docstring
            return any(f"{start}{keyword}: " in (function.__doc__ or "") for start in ("(", ", "))
        uses = _uses_of_kwargs(function) if parameters.more_keywords else set()
        if keyword in (*parameters.keywords, *uses, *_former_names(function)):
            return True
        if _PASSED_ON not in uses:
            break
    return False


@functools.cache
def _parameters(function: Callable[..., Any]) -> Parameters | None:
    try:
        return of_signature(inspect.signature(function))
    except (TypeError, ValueError):
        return None


def _constructors(cls: type) -> Iterator[Any]:
    """Each may hand its `**kwargs` on to the next."""
    if isinstance(getattr(cls, "__signature__", None), inspect.Signature):  # pydantic's
        yield cls
    for base in cls.__mro__[:-1]:
        if constructor := vars(base).get("__init__") or vars(base).get("__new__"):
            yield getattr(constructor, "__func__", constructor)


@functools.cache
def _uses_of_kwargs(function: Callable[..., Any]) -> set[str]:
    """The keys that it reads from its `**kwargs`."""
    try:
        source = inspect.getsource(function)
    except (OSError, TypeError):
        return set()
    name = [*inspect.signature(function).parameters][-1]
    reads = re.findall(rf"""\b{name}(?:\.pop\(|\.get\(|\[)\s*["'](\w+)["']""", source)
    is_passed_on = source.count(f"**{name}") > 1
    return {*reads, _PASSED_ON} if is_passed_on else set(reads)


def _former_names(function: Any) -> Iterator[str]:
    """Those that transformers' `deprecate_kwarg` still takes, and may keep out of the signature."""
    while function is not None:
        if inspect.isfunction(function) and "old_name" in function.__code__.co_freevars:
            yield inspect.getclosurevars(function).nonlocals["old_name"]
        function = getattr(function, "__wrapped__", None)
