"""`accepts`: whether the installed callable takes a keyword."""

import functools
import inspect
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import MethodType
from typing import Any, cast

from compat._registry.catalogue.parameters import Parameters, of_signature
from compat._registry.kwargs_uses import SUPER, Call, uses_of_kwargs
from compat._registry.names import is_known
from compat._registry.symbols import owner_of, resolve, unknown_name
from compat._utils.compiling import constant_when_compiled
from compat._utils.errors import InvalidType, InvalidValue, Unsupported

_AUTOGRAD_MODULES = ("torch.autograd.function", "torch._C")  # compiled from torch 2.14
# The homes of `object`, `Module` and `Tensor`, whose constructors show `**kwargs` and refuse them.
_TAKE_NO_KEYWORDS = ("builtins", "torch.nn.modules.module", "torch._C")
_PYBIND_SIGNATURE = re.compile(r"\w+\((\) -> |(\*, )?\w+: |\*args, \*\*kwargs\)\s+Overloaded)")


@constant_when_compiled
def accepts(name: str, keyword: str) -> bool:
    """Whether the installed function, method or class takes that keyword.

    False if the name or its package is absent, or if `**kwargs` would drop it unread. Raises
    NotImplementedError if only compiled code without a signature could tell.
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
    if isinstance(found, type):
        return _class_takes(found, keyword)
    return bool(_takes(_receivers(found, name), keyword))


def _takes(receivers: Iterable[Any], keyword: str) -> bool | None:
    """Follow the keyword down a chain of overrides. None if nothing reads or refuses it."""
    verdict = None
    named: list[Any] = []  # `Base.__init__(self, **kwargs)` skips the bases in between
    for function in receivers:
        if named and function not in named:
            continue
        parameters = _parameters(function)
        if parameters is None:
            return _docstring_lists(function, keyword)
        if keyword in (*parameters.keywords - {"self", "cls"}, *_former_names(function)):
            return True
        if not parameters.more_keywords:
            return False
        if issubclass(getattr(function, "__objclass__", object), dict):
            return True
        function = _called_function(function)
        uses = uses_of_kwargs(function)
        if uses is None:
            raise _cannot_tell(function, keyword)
        calls = [use for use in uses if isinstance(use, Call)]
        if keyword in uses or not all(_calls_a_base(function, call) for call in calls):
            return True
        if not calls:
            return None
        named = _named_bases(function, calls)
        verdict = False  # if no base is left to take it
    return verdict


def _calls_a_base(function: Any, call: Call) -> bool:
    is_constructor = call.method in ("__new__", "__init__")
    return call.method == function.__name__ and (call.holder == SUPER or is_constructor)


def _named_bases(function: Any, calls: list[Call]) -> list[Any]:
    """The methods that calls such as `Base.__init__(self, **kwargs)` reach."""
    holders = (inspect.unwrap(function).__globals__.get(call.holder) for call in calls)
    return [getattr(base, function.__name__) for base in holders if isinstance(base, type)]


def _called_function(function: Any) -> Any:
    """The function behind a `partial` or a callable object."""
    while isinstance(function, functools.partial):
        function = function.func
    is_object = not hasattr(function, "__name__") and not hasattr(function, "__wrapped__")
    return function.__call__ if is_object else function


def _docstring_lists(function: Any, keyword: str) -> bool:
    """For compiled code. pybind11's docstring has the whole signature, and torch's a part."""
    docstring = (function.__doc__ or "").strip()
    if _PYBIND_SIGNATURE.match(docstring):
        return any(f"{start}{keyword}: " in docstring for start in ("(", ", "))
    signature = re.match(r"[\w.]+\([^\0]*?(\n\n|$)", docstring)
    if signature and re.search(rf"[(\s]{keyword}=", signature[0]):
        return True
    raise _cannot_tell(function, keyword)


def _cannot_tell(function: Any, keyword: str) -> Unsupported:
    name = getattr(function, "__qualname__", function)
    return Unsupported(
        f"Cannot tell whether {name} takes {keyword!r}: no signature lists its keywords, and its "
        "code cannot be read. Install its package with the .py files if it has any, or make the "
        "call and catch TypeError."
    )


def _class_takes(cls: type, keyword: str) -> bool:
    finisher = getattr(cls, "__post_init__", None)  # transformers' configs give it what is no field
    parameters = _parameters(finisher) if finisher else None
    finishers = _definitions(cls, "__post_init__")
    if parameters and parameters.more_keywords and _takes(finishers, keyword):
        return True
    is_pydantic = isinstance(getattr(cls, "__signature__", None), inspect.Signature)
    # Python gives every keyword to both methods, so either can refuse it.
    verdicts = {
        _takes(filter(inspect.isfunction, _definitions(cls, "__new__")), keyword),
        _takes([cls] if is_pydantic else _definitions(cls, "__init__"), keyword),
    }
    return True in verdicts and False not in verdicts


def _definitions(cls: type, method: str) -> list[Any]:
    """The method, and then those that it overrides. Those of `object` take no keywords."""
    skipped = _TAKE_NO_KEYWORDS if method in ("__new__", "__init__") else ()
    bases = [base for base in cls.__mro__[:-1] if base is dict or base.__module__ not in skipped]
    return [getattr(base, method) for base in bases if method in vars(base)]


def _parameters(function: Any) -> Parameters | None:
    is_hashable = isinstance(function, Hashable)  # pybind11's methods are not
    return _read_parameters(function) if is_hashable else _read_parameters.__wrapped__(function)


@functools.cache
def _read_parameters(function: Callable[..., Any]) -> Parameters | None:
    try:
        return of_signature(inspect.signature(function))
    except (TypeError, ValueError):
        return None


def _receivers(function: Any, name: str) -> Iterator[Any]:
    """A function, and then the methods that it overrides."""
    if _is_autograd_apply(function):
        yield from _autograd_receivers(function.__self__)
        return
    yield function
    owner = getattr(function, "__self__", None) or owner_of(name)
    cls = owner if isinstance(owner, type) else type(owner)
    yield from _definitions(cls, function.__name__)[1:]


def _former_names(function: Any) -> Iterator[str]:
    """Old keywords that transformers' `deprecate_kwarg` still takes, outside the signature."""
    while function is not None:
        if inspect.isfunction(function) and "old_name" in function.__code__.co_freevars:
            yield inspect.getclosurevars(function).nonlocals["old_name"]
        function = getattr(function, "__wrapped__", None)


def _is_autograd_apply(function: object) -> bool:
    owner = getattr(function, "__self__", None)
    if not isinstance(owner, type) or getattr(function, "__name__", None) != "apply":
        return False
    definers = [base for base in owner.__mro__ if "apply" in vars(base)]
    return bool(definers) and definers[0].__module__ in _AUTOGRAD_MODULES


def _autograd_receivers(owner: Any) -> list[Any]:
    """The `forward` that gets the keywords of `owner.apply`, if this torch passes any on."""
    has_setup = owner.setup_context.__module__ not in _AUTOGRAD_MODULES  # and so no `ctx`
    if not _passes_keywords(has_setup):
        return []
    return [owner.forward if has_setup else MethodType(owner.forward, owner)]


@functools.cache
def _passes_keywords(has_setup: bool) -> bool:
    """Whether `apply` passes keywords on. torch added that for each style in its own release."""
    import torch

    class Classic(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, value: int) -> int:
            return value

    class WithSetup(torch.autograd.Function):
        @staticmethod
        def forward(value: int) -> int:
            return value

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: Any) -> None: ...

    try:
        cast(Any, WithSetup if has_setup else Classic).apply(value=0)  # which torch leaves untyped
    except TypeError:
        return False
    return True
