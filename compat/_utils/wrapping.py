"""Wraps one module's `forward`, in a way that can be undone, copied and pickled.

A forward hook would not do: Dynamo sets no guard on a module that has no hooks, so it would reuse
a graph traced for an unwrapped module, and drop the hook in silence.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeGuard

from torch import nn

_WRAPPERS = "_compat_wrappers"


def wrap_forward(
    module: nn.Module, wrapper: Callable[..., Any], *, innermost: bool = False
) -> Callable[[], None]:
    """Calls become `wrapper(module, forward, *args, **kwargs)`. Returns what undoes that."""
    if _WRAPPERS not in vars(module):
        vars(module)["forward"] = partial(_forward, module, vars(module).get("forward"))
    others = wrappers_of(module)
    vars(module)[_WRAPPERS] = (wrapper, *others) if innermost else (*others, wrapper)
    return partial(unwrap_forward, module, wrapper)


def unwrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    others = list(wrappers_of(module))
    others.remove(wrapper)
    vars(module)[_WRAPPERS] = tuple(others)
    forward = vars(module).get("forward")
    if others or not _is_ours(forward):  # a later patch still calls ours
        return
    del vars(module)[_WRAPPERS], vars(module)["forward"]
    _, previous = forward.args
    if previous:
        vars(module)["forward"] = previous


def wrappers_of(module: nn.Module) -> tuple[Callable[..., Any], ...]:
    return tuple(vars(module).get(_WRAPPERS, ()))


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether something else, such as Accelerate, has put a `forward` on this instance."""
    forward = vars(module).get("forward")
    return forward is not None and not (_is_ours(forward) and forward.args[1] is None)


def _is_ours(forward: object) -> "TypeGuard[partial[Any]]":
    return isinstance(forward, partial) and forward.func is _forward


def _forward(module: nn.Module, previous: Any, /, *args: Any, **kwargs: Any) -> Any:
    # The class is read on each call, since `use_te` can change it.
    forward = partial(type(module).forward, module) if previous is None else previous
    for wrapper in getattr(module, _WRAPPERS):
        forward = partial(wrapper, module, forward)
    return forward(*args, **kwargs)
