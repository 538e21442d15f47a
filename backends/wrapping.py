"""Wraps one module's `forward`, in a way that can be undone, copied and pickled.

A forward hook would not do: Dynamo sets no guard on a module that has no hooks, so it would reuse
a graph traced for an unwrapped module, and drop the hook in silence.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

_WRAPPER = "_compat_wrapper"


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Calls become `wrapper(module, forward, args, kwargs)`."""
    if _WRAPPER not in vars(module):
        vars(module)["forward"] = partial(_forward, module, vars(module).get("forward"))
    vars(module)[_WRAPPER] = wrapper


def unwrap_forward(module: nn.Module) -> None:
    forward = vars(module)["forward"]
    if not _is_ours(forward):  # wrapped again since, by someone who holds on to ours
        vars(module)[_WRAPPER] = None
        return
    del vars(module)[_WRAPPER], vars(module)["forward"]
    if earlier := forward.args[1]:
        vars(module)["forward"] = earlier


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether something else, such as Accelerate, has put a `forward` on this instance."""
    forward = vars(module).get("forward")
    return forward is not None and not (_is_ours(forward) and forward.args[1] is None)


def _is_ours(forward: object) -> bool:
    return isinstance(forward, partial) and forward.func is _forward


def _forward(module: nn.Module, earlier: Any, /, *args: Any, **kwargs: Any) -> Any:
    # The class is read on each call, since `use_te` can change it.
    forward = partial(type(module).forward, module) if earlier is None else earlier
    wrapper = getattr(module, _WRAPPER)
    return forward(*args, **kwargs) if wrapper is None else wrapper(module, forward, args, kwargs)
