"""Keeps the second run of a recomputed function from updating its modules' buffers again."""

import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

# A closure can hold the whole model, which is too slow to walk again for every layer.
_WITH_BUFFERS: "WeakKeyDictionary[nn.Module, WeakSet[nn.Module]]" = WeakKeyDictionary()


@contextmanager
def second_run(fn: Any, arguments: Iterable[Any]) -> Iterator[None]:
    """Norms update copies of their running statistics. Any other buffer that changes warns."""
    roots = [*_modules_in(fn), *(value for value in arguments if isinstance(value, nn.Module))]
    watched = []
    with ExitStack() as restore:
        for module in {module for root in roots for module in _modules_with_buffers(root)}:
            buffers = dict(module.named_buffers(recurse=False))
            if not isinstance(module, _NormBase):
                watched += [
                    (f"{type(module).__name__}.{name}", buffer, buffer._version)
                    for name, buffer in buffers.items()
                    if not buffer.is_inference()
                ]
            elif module.training:
                restore.callback(module._buffers.update, buffers)
                module._buffers.update({name: buffer.clone() for name, buffer in buffers.items()})
        try:
            yield
        finally:  # torch ends the second run early, with an exception
            if changed := {name for name, buffer, version in watched if buffer._version != version}:
                warnings.warn(
                    f"Recomputation writes {', '.join(sorted(changed))} a second time in each "
                    "step. If that is a counter or a running value, it is now wrong: update it "
                    "outside the recomputed function.",
                    stacklevel=1,
                )


def _modules_in(fn: Any) -> list[nn.Module]:
    """The modules that a callable is, is bound to, or names."""
    if isinstance(fn, nn.Module):
        return [fn]
    if isinstance(fn, partial):
        bound = [value for value in fn.args if isinstance(value, nn.Module)]
        return bound or _modules_in(fn.func)
    if inspect.isfunction(fn):
        named = [fn.__globals__.get(name) for name in fn.__code__.co_names]
        named += [*(fn.__defaults__ or ()), *_closure_values(fn)]
    else:
        named = [getattr(fn, "__self__", None)]
    return [value for value in named if isinstance(value, nn.Module)]


def _closure_values(fn: Any) -> Iterator[Any]:
    for cell in fn.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # a variable that is not assigned
            continue


def _modules_with_buffers(root: nn.Module) -> Iterable[nn.Module]:
    if root not in _WITH_BUFFERS:
        _WITH_BUFFERS[root] = WeakSet(module for module in root.modules() if module._buffers)
    return _WITH_BUFFERS[root]
