"""Wraps one module's `forward`, in a way that can be undone, copied, pickled and compiled.

A forward hook would not do: Dynamo sets no guard on a module that has no hooks, so it would reuse
a graph traced for an unwrapped module, and drop the hook in silence. The new `forward` is a bound
method, since Dynamo guards any other callable by identity, and would compile each layer anew.

Wrappers go inside the offloading of Accelerate and of compressed-tensors, so they see inputs and
weights on their device, and outlast its removal.
"""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

_WRAPPERS = "_compat_wrappers"
_PATCH = "_compat_forward"  # also the name of the method's function
# Where those two keep what they call: a bound method, and a function.
_ACCELERATE, _COMPRESSED_TENSORS = "_old_forward", "_original_forward_func"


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
    state = vars(module)
    if _WRAPPERS not in state:
        state[_PATCH] = _Patch(module, replaced_forward(module))
        _set_forward(module, MethodType(_compat_forward, module))
    others = wrappers_of(module)
    state[_WRAPPERS] = (wrapper, *others) if innermost else (*others, wrapper)
    return partial(unwrap_forward, module, wrapper)


def unwrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    state, others = vars(module), list(wrappers_of(module))
    others.remove(wrapper)
    state[_WRAPPERS] = tuple(others)
    if others or not _is_ours(_get_forward(module)):  # a later patch still calls ours
        return
    previous = _previous(module)
    del state[_WRAPPERS]
    state.pop(_PATCH, None)
    _set_forward(module, previous)


def set_wrapper(
    module: nn.Module, wrapper: Callable[..., Any], is_wanted: bool, *, innermost: bool = False
) -> None:
    """Have the wrapper there once, or not at all."""
    if is_wanted and wrapper not in wrappers_of(module):
        wrap_forward(module, wrapper, innermost=innermost)
    elif not is_wanted and wrapper in wrappers_of(module):
        unwrap_forward(module, wrapper)


def set_forward_pre_hook(module: nn.Module, hook: Callable[..., None], is_wanted: bool) -> None:
    """Have the hook there once, or not at all. It needs no handle, which a copy would lack."""
    keys = [key for key, other in module._forward_pre_hooks.items() if other is hook]
    if is_wanted and not keys:
        module.register_forward_pre_hook(hook)
    for key in () if is_wanted else keys:
        del module._forward_pre_hooks[key]


def wrappers_of(module: nn.Module) -> tuple[Callable[..., Any], ...]:
    return tuple(vars(module).get(_WRAPPERS, ()))


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether something else, such as Accelerate, has put a `forward` on this instance."""
    forward = vars(module).get("forward")
    return forward is not None and not (_is_ours(forward) and _previous(module) is None)


def replaced_forward(module: nn.Module) -> Any:
    """What runs in place of the class's `forward`, other than our wrappers and offloading."""
    forward = _get_forward(module)
    if _is_ours(forward):
        return _previous(module)
    is_own = getattr(forward, "__func__", None) is type(module).forward
    return None if is_own and forward.__self__ is module else forward


def restore_forward(module: nn.Module) -> bool:
    """Put a device map's hook or our wrappers back on the instance. False if it has neither."""
    state = vars(module)
    if _ACCELERATE in state:
        state["forward"] = partial(_through_hook, module)
    elif wrappers_of(module):
        state[_PATCH] = state.get(_PATCH) or _Patch(module, None)  # which release 0.1.0 lacked
        state["forward"] = MethodType(_compat_forward, module)
    return "forward" in state


def _through_hook(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = module._hf_hook.pre_forward(module, *args, **kwargs)
    return module._hf_hook.post_forward(module, module._old_forward(*args, **kwargs))


def _get_forward(module: nn.Module) -> Any:
    state = vars(module)
    if _COMPRESSED_TENSORS in state:
        return MethodType(state[_COMPRESSED_TENSORS], module)
    return state.get(_ACCELERATE if _ACCELERATE in state else "forward")


def _set_forward(module: nn.Module, forward: Any) -> None:
    """None stands for the class's own."""
    state, method = vars(module), forward or MethodType(type(module).forward, module)
    outer = state.pop("forward", None)  # so that a pickle has it after the `_Patch`
    if _COMPRESSED_TENSORS in state:
        state[_COMPRESSED_TENSORS] = method.__func__
    elif state.pop(_ACCELERATE, None):
        state[_ACCELERATE] = method
    else:
        outer = forward
    if outer:
        state["forward"] = outer


def _is_ours(forward: object) -> bool:
    if isinstance(forward, partial):  # as release 0.1.0 pickled it
        return forward.func is _forward
    return getattr(forward, "__func__", None) is _compat_forward


def _previous(module: nn.Module) -> Any:
    state = vars(module)
    return state[_PATCH].previous if _PATCH in state else _get_forward(module).args[1]


def _compat_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return _forward(module, getattr(module, _PATCH).previous, *args, **kwargs)


def _forward(module: nn.Module, previous: Any, /, *args: Any, **kwargs: Any) -> Any:
    # The class is read on each call, since `use_te` can change it.
    forward = partial(type(module).forward, module) if previous is None else previous
    for wrapper in getattr(module, _WRAPPERS):
        forward = partial(wrapper, module, forward)
    return forward(*args, **kwargs)
