"""`recompute`: TE's checkpoint where FP8 state must be replayed, and torch's elsewhere."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from compat._errors import InvalidType
from compat._registry.adapting import adapt
from compat._registry.symbols import resolve
from compat._registry.te_objects import fp8_is_enabled, holds_te_modules

_Result = TypeVar("_Result")


class _ThreadState(threading.local):
    is_inside_te = False


_thread = _ThreadState()


def recompute(fn: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    """`fn(*args, **kwargs)`, keeping no activations: the backward pass runs it again.

    The second run has the same random numbers, autocast, FP8 recipe and scales. No input needs to
    require a gradient.
    """
    if not callable(fn):
        raise InvalidType(f"recompute takes a module or a function first, not {type(fn).__name__}.")
    # A checkpoint inside TE's would end the outer one's replay of the scales.
    if not torch.is_grad_enabled() or _thread.is_inside_te:
        return fn(*args, **kwargs)
    if fp8_is_enabled() or (
        (module := _module_behind(fn)) is not None and holds_te_modules(module)
    ):
        return _with_te(partial(fn, *args, **kwargs))
    return _with_torch(fn, args, kwargs)


def _module_behind(fn: Any) -> nn.Module | None:
    """transformers hands over a layer's `forward` or `__call__` inside a partial."""
    if isinstance(fn, partial):
        holders = [_module_behind(fn.func), *fn.args[:1]]
    else:
        holders = [fn, getattr(fn, "__self__", None)]
    for holder in holders:
        if isinstance(holder, nn.Module):
            return holder
    return None


def _with_torch(fn: Callable[..., _Result], args: tuple[Any, ...], kwargs: Any) -> _Result:
    # torch finds the GPU whose random state to keep among the positional arguments alone.
    count, keys = len(args), tuple(kwargs)
    values = [*args, *kwargs.values()]
    if not torch.compiler.is_compiling() and torch.cuda.is_initialized():
        values.append(torch.empty(0, device="cuda"))

    def run(*values: Any) -> _Result:
        return fn(*values[:count], **{key: values[count + at] for at, key in enumerate(keys)})

    result: _Result = checkpoint(run, *values, use_reentrant=False)
    return result


def _with_te(run: Callable[[], _Result]) -> _Result:
    result: _Result = resolve("transformer_engine.pytorch.checkpoint")(
        run, use_reentrant=False, context_fn=lambda: (_inside(), _replaying())
    )
    return result


@contextmanager
def _inside() -> Iterator[None]:
    _thread.is_inside_te = True
    try:
        yield
    finally:
        _thread.is_inside_te = False


@contextmanager
def _replaying() -> Iterator[None]:
    # TE enters an autocast for the replay. As the outermost, on exit it would reduce the amaxes
    # of every module over all ranks, once for each recomputed block.
    with _inside(), adapt("autocast")(enabled=False):
        yield
