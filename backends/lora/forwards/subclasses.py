"""Runs an adapter directly around TE's `forward`, inside whatever a subclass does before and after.

For the length of the call the layer has a class with one more base, between its own and TE's, which
the subclass's `super().forward` reaches first.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from compat._backends.lora.arithmetic import Update
from compat._errors import Unsupported
from compat._registry.symbols import resolve

Updates = Mapping[str, Sequence[Update]]
Forward = Callable[..., Any]
_INTERCEPT = "_compat_intercept"
# A call changes its layer for a moment, so threads take turns. Kept here, as locks do not copy.
_locks: "WeakKeyDictionary[nn.Module, Any]" = WeakKeyDictionary()


def lock_of(layer: nn.Module) -> Any:
    return _locks.get(layer) or _locks.setdefault(layer, threading.RLock())


def may_reach_te(layer: nn.Module, class_name: str) -> bool:
    """False if the layer overrides TE's `forward`, and no method of its names `super().forward`."""
    te_class, classes = resolve(class_name), type(layer).__mro__
    forward = inspect.unwrap(type(layer).forward)
    is_decorated = not inspect.isfunction(forward) or forward.__name__ != "forward"
    if type(layer).forward is te_class.forward or is_decorated:
        return True
    members = (value for cls in classes[: classes.index(te_class)] for value in vars(cls).values())
    methods = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return any({"super", "forward"} <= _names_in(method.__code__) for method in methods)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(value) for value in code.co_consts if isinstance(value, CodeType))
    return set(code.co_names).union(*inner)


def around_te(class_name: str) -> Callable[[Forward], Forward]:
    """The function decorated gets TE's own `forward`, and the arguments that were meant for it."""

    def decorate(run: Forward) -> Forward:
        def adapted(layer: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():  # as TE keeps its own modules out of the graph
                return torch.compiler.disable(adapted)(layer, forward, *args, **kwargs)
            te_class = resolve(class_name)
            with lock_of(layer):
                if type(layer).forward is te_class.forward:
                    return run(layer, forward, *args, **kwargs)
                return _through_subclass(run, te_class, layer, forward, *args, **kwargs)

        return adapted

    return decorate


def _through_subclass(
    run: Forward,
    te_class: type,
    layer: nn.Module,
    forward: Forward,
    updates: Updates,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    own: Any = type(layer)
    was_reached = False

    def intercept(te_forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal was_reached
        was_reached = True
        return run(layer, te_forward, updates, *args, **kwargs)

    vars(layer)[_INTERCEPT] = intercept
    object.__setattr__(layer, "__class__", _intercepting(own, te_class))
    try:
        output = forward(*args, **kwargs)
    finally:
        object.__setattr__(layer, "__class__", own)
        del vars(layer)[_INTERCEPT]
    if not was_reached:
        raise Unsupported(
            f"{own.__name__}.forward does not reach TE's through super().forward, so LoRA cannot "
            "be added to it. Call remove_lora, and leave this layer out of the targets."
        )
    return output


@functools.cache
def _intercepting(own: type, te_class: Any) -> type:
    class Intercept(te_class):  # type: ignore[misc]
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            return vars(self)[_INTERCEPT](super().forward, *args, **kwargs)

    return type(own.__name__, (own, Intercept), {})
