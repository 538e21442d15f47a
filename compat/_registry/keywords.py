"""`accepts`: whether the installed callable takes a keyword."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterable, Iterator
from types import MethodType
from typing import Any, cast

from compat._registry.catalogue.parameters import Parameters, of_signature
from compat._registry.names import is_known
from compat._registry.symbols import resolve, unknown_name
from compat._utils.compiling import constant_when_compiled
from compat._utils.errors import InvalidType, InvalidValue

_HOMES = ("torch.autograd.function", "torch._C")  # it is compiled code from torch 2.14


def is_autograd_apply(function: object) -> bool:
    owner = getattr(function, "__self__", None)
    if not isinstance(owner, type) or getattr(function, "__name__", None) != "apply":
        return False
    definers = [base for base in owner.__mro__ if "apply" in vars(base)]
    return bool(definers) and definers[0].__module__ in _HOMES


def keyword_receivers(owner: Any) -> list[Any]:
    """The `forward` that gets the keywords of `owner.apply`, if this torch passes any on."""
    has_setup = owner.setup_context.__module__ not in _HOMES  # and so no `ctx`
    if not _passes_keywords(has_setup):
        return []
    return [owner.forward if has_setup else MethodType(owner.forward, owner)]


@functools.cache
def _passes_keywords(has_setup: bool) -> bool:
    """torch learnt to for each kind of function in a different release."""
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


# Uses of `**kwargs`, beside reading a key.
_TO_THE_BASE, _ANY = "<base>", "<any>"
# The homes of `object`, `Module` and `Tensor`, whose constructors show `**kwargs` and refuse them.
_TAKE_NO_KEYWORDS = ("builtins", "torch.nn.modules.module", "torch._C")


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
    if isinstance(found, type):
        return _class_takes(found, keyword)
    return bool(_takes(_receivers(found, name), keyword))


def _takes(receivers: Iterable[Any], keyword: str) -> bool | None:
    """Each may hand its `**kwargs` on to the next. None if nothing reads or refuses the keyword."""
    verdict = None
    named: list[Any] = []  # `Base.__init__(self, **kwargs)` passes over the bases between
    for function in receivers:
        if named and function not in named:
            continue
        parameters = _parameters(function)
        if parameters is None:  # compiled code; pybind11 puts its signature in the docstring
            return any(f"{start}{keyword}: " in (function.__doc__ or "") for start in ("(", ", "))
        uses = _uses_of_kwargs(function) if parameters.more_keywords else set()
        known = (*parameters.keywords - {"self", "cls"}, *uses, *_former_names(function))
        if keyword in known or _ANY in uses:
            return True
        named = [*filter(callable, uses)]
        if not named and _TO_THE_BASE not in uses:
            return None if parameters.more_keywords else False
        verdict = False  # if no base is left to take it
    return verdict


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
    """The method, and then those that it overrides."""
    passed_over = _TAKE_NO_KEYWORDS if method in ("__new__", "__init__") else ()
    bases = [base for base in cls.__mro__ if base is dict or base.__module__ not in passed_over]
    return [getattr(base, method) for base in bases if method in vars(base)]


@functools.cache
def _parameters(function: Callable[..., Any]) -> Parameters | None:
    try:
        return of_signature(inspect.signature(function))
    except (TypeError, ValueError):
        return None


def _receivers(function: Any, name: str) -> Iterator[Any]:
    """A function, and then the methods that it overrides."""
    if is_autograd_apply(function):
        yield from keyword_receivers(function.__self__)
        return
    yield function
    outer = name.rpartition(".")[0]
    owner = getattr(function, "__self__", None) or (resolve(outer, None) if outer else None)
    cls = owner if isinstance(owner, type) else type(owner)
    yield from _definitions(cls, function.__name__)[1:]


@functools.cache
def _uses_of_kwargs(function: Callable[..., Any]) -> set[object]:
    """The keys that it reads from its `**kwargs`, and what else it does with them."""
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return {_ANY}
    name = [*inspect.signature(function).parameters][-1]
    uses: dict[ast.AST, object] = {}
    for node in ast.walk(definition):  # from the outside in
        match node:
            case (
                ast.Call(ast.Attribute(holder, "pop" | "get"), [ast.Constant(str(key)), *_])
                | ast.Subscript(holder, ast.Constant(str(key)))
                | ast.Compare(ast.Constant(str(key)), _, [holder])
            ):
                uses[holder] = key
            case ast.Call(ast.Attribute(holder, method), keywords=keywords):
                use = _base_called(function, holder, method)
                uses |= {each.value: use for each in keywords if each.arg is None}
            case ast.Name():
                uses.setdefault(node, _ANY)
    return {use for node, use in uses.items() if getattr(node, "id", None) == name}


def _base_called(function: Callable[..., Any], holder: ast.expr, method: str) -> object:
    """The use that `holder.method(**kwargs)` makes: the base's own method, if the call names it."""
    if method != function.__name__:
        return _ANY
    spelling = ast.unparse(holder)
    if spelling.startswith("super("):
        return _TO_THE_BASE
    if method not in ("__new__", "__init__"):
        return _ANY
    base = inspect.unwrap(function).__globals__.get(spelling)
    return getattr(base, method) if isinstance(base, type) else _TO_THE_BASE


def _former_names(function: Any) -> Iterator[str]:
    """Those that transformers' `deprecate_kwarg` still takes, and may keep out of the signature."""
    while function is not None:
        if inspect.isfunction(function) and "old_name" in function.__code__.co_freevars:
            yield inspect.getclosurevars(function).nonlocals["old_name"]
        function = getattr(function, "__wrapped__", None)
