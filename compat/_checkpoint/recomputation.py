"""`recompute`: TE's checkpoint where FP8 state must be replayed, and torch's elsewhere."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from compat._checkpoint.side_effects import second_run
from compat._errors import InvalidType, Unsupported
from compat._registry.adapting import adapt
from compat._registry.symbols import resolve
from compat._registry.te_objects import fp8_is_enabled, holds_te_modules
from compat._registry.te_recompute import (
    StashedScales,
    delayed_autocasts,
    lacks_stashed_scales,
    without_unneeded_transposes,
)

_Result = TypeVar("_Result")


class _ThreadState(threading.local):
    is_inside_te = False
    last_module: int | None = None  # the id of the module whose first run ended last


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
    module = _module_behind(fn)
    needs_te = fp8_is_enabled() or (module is not None and holds_te_modules(module))
    if needs_te:
        result = _with_te(partial(_Runs(fn), *args, **kwargs))
    elif torch.compiler.is_compiling():  # the compiler applies side effects once
        result = _with_torch(fn, args, kwargs)
    else:
        with _warning_of_inner_autocast():
            result = _with_torch(_Runs(fn), args, kwargs)
    if not torch.compiler.is_compiling():
        _thread.last_module = id(module)
    return result


def was_just_recomputed(module: nn.Module) -> bool:
    """Whether the call of the module that has just ended went through `recompute`."""
    last, _thread.last_module = _thread.last_module, None
    return last == id(module) or _thread.is_inside_te


class _Runs(Generic[_Result]):
    """Calls `fn`, and guards its modules' buffers from the second call on."""

    def __init__(self, fn: Callable[..., _Result]) -> None:
        self._fn, self._has_run = fn, False

    def __call__(self, /, *args: Any, **kwargs: Any) -> _Result:
        if not self._has_run:
            self._has_run = True
            return self._fn(*args, **kwargs)
        with second_run(self._fn, (*args, *kwargs.values())):
            return self._fn(*args, **kwargs)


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


@contextmanager
def _warning_of_inner_autocast() -> Iterator[None]:
    before = delayed_autocasts()
    yield
    if set(map(id, delayed_autocasts())) - set(map(id, before)):
        warnings.warn(
            "The recomputed function enters TE's autocast itself, under delayed scaling. Its "
            "second run will use later scales than its first, and update them again, so gradients "
            "will be off. Enter the autocast outside compat.recompute.",
            stacklevel=4,
        )


def _with_te(run: Callable[[], _Result]) -> _Result:
    scales = StashedScales()
    result: _Result = resolve("transformer_engine.pytorch.checkpoint")(
        run, use_reentrant=False, context_fn=lambda: (_recording(scales), _replaying(scales))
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
def _recording(scales: StashedScales) -> Iterator[None]:
    with _inside(), scales.taking(), without_unneeded_transposes():
        yield


@contextmanager
def _replaying(scales: StashedScales) -> Iterator[None]:
    scales.put_first()
    # TE enters an autocast for the replay. As the outermost, on exit it would reduce the amaxes
    # of every module over all ranks, once for each recomputed block.
    with _inside(), adapt("autocast")(enabled=False):
        try:
            yield
        except LookupError as error:
            if not lacks_stashed_scales(error):
                raise
            raise Unsupported(
                "This TE kept no delayed scales for the recomputation. Keep the module in training "
                "mode, and enter TE's autocast outside compat.recompute."
            ) from error
