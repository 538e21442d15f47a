"""Wraps one module's `forward`, in a way that can be undone, copied, pickled and compiled.

A forward hook would not do: Dynamo sets no guard on a module that has no hooks, so it would reuse
a graph traced for an unwrapped module, and drop the hook in silence. The new `forward` is a bound
method, since Dynamo guards any other callable by identity, and would compile each layer anew.

Wrappers go inside the hook of a device map, so they see inputs and weights on their device.
"""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

_WRAPPERS = "_compat_wrappers"
_PATCH = "_compat_forward"  # also the name of the method's function


class _Patch:
    """Holds the instance's earlier `forward`, and lets the method that replaced it be unpickled.

    A method unpickles as `getattr(module, name)`, while the module is still empty. This object
    comes before it in the module's state, and supplies that attribute until the state arrives.
    """

    def __init__(self, module: nn.Module, previous: Any) -> None:
        self.module, self.previous = module, previous

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_patch, (self.module, self.previous)


def _unpickle_patch(module: nn.Module, previous: Any) -> _Patch:
    vars(module).setdefault(_PATCH, MethodType(_compat_forward, module))
    return _Patch(module, previous)


def wrap_forward(
    module: nn.Module, wrapper: Callable[..., Any], *, innermost: bool = False
) -> Callable[[], None]:
    """Calls become `wrapper(module, forward, *args, **kwargs)`. Returns what undoes that."""
    state, slot = vars(module), _slot(module)
    if _WRAPPERS not in state:
        state[_PATCH] = _Patch(module, replaced_forward(module))
        state.pop(slot, None)
        state[slot] = MethodType(_compat_forward, module)
    others = wrappers_of(module)
    state[_WRAPPERS] = (wrapper, *others) if innermost else (*others, wrapper)
    return partial(unwrap_forward, module, wrapper)


def unwrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    state, others = vars(module), list(wrappers_of(module))
    others.remove(wrapper)
    state[_WRAPPERS] = tuple(others)
    if others or not _is_ours(state.get(slot := _slot(module))):  # a later patch still calls ours
        return
    previous = _previous(module)
    del state[_WRAPPERS], state[slot]
    state.pop(_PATCH, None)
    if previous or slot != "forward":
        state[slot] = previous or MethodType(type(module).forward, module)


def set_wrapper(
    module: nn.Module, wrapper: Callable[..., Any], is_wanted: bool, *, innermost: bool = False
) -> None:
    """Have the wrapper there once, or not at all."""
    if is_wanted and wrapper not in wrappers_of(module):
        wrap_forward(module, wrapper, innermost=innermost)
    elif not is_wanted and wrapper in wrappers_of(module):
        unwrap_forward(module, wrapper)


def wrappers_of(module: nn.Module) -> tuple[Callable[..., Any], ...]:
    return tuple(vars(module).get(_WRAPPERS, ()))


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether something else, such as Accelerate, has put a `forward` on this instance."""
    forward = vars(module).get("forward")
    return forward is not None and not (_is_ours(forward) and _previous(module) is None)


def replaced_forward(module: nn.Module) -> Any:
    """What runs in place of the class's `forward`, other than our wrappers and a device map."""
    forward = vars(module).get(_slot(module))
    if _is_ours(forward):
        return _previous(module)
    is_own = getattr(forward, "__func__", None) is type(module).forward
    return None if is_own and forward.__self__ is module else forward  # type: ignore[union-attr]


def _slot(module: nn.Module) -> str:
    """Accelerate's hook calls `_old_forward`, and moves that to `forward` when it is removed."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def _is_ours(forward: object) -> bool:
    if isinstance(forward, partial):  # as release 0.1.0 pickled it
        return forward.func is _forward
    return getattr(forward, "__func__", None) is _compat_forward


def _previous(module: nn.Module) -> Any:
    state = vars(module)
    return state[_PATCH].previous if _PATCH in state else state[_slot(module)].args[1]


def _compat_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return _forward(module, getattr(module, _PATCH).previous, *args, **kwargs)


def _forward(module: nn.Module, previous: Any, /, *args: Any, **kwargs: Any) -> Any:
    # The class is read on each call, since `use_te` can change it.
    forward = partial(type(module).forward, module) if previous is None else previous
    for wrapper in getattr(module, _WRAPPERS):
        forward = partial(wrapper, module, forward)
    return forward(*args, **kwargs)
