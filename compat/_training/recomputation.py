"""`recompute`: TE's checkpoint where FP8 state must be replayed, and torch's elsewhere."""

import inspect
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from compat._registry.signatures import adapt
from compat._registry.symbols import resolve
from compat._te.checkpointing import (
    StashedScales,
    delayed_autocasts,
    lacks_stashed_scales,
    without_unneeded_transposes,
)
from compat._te.objects import fp8_is_enabled, holds_te_modules
from compat._utils.errors import InvalidType, Unsupported
from compat._utils.torch import NORMS_WITH_STATISTICS

_Result = TypeVar("_Result")
# A closure can hold the whole model, which is too slow to walk again for every layer.
_WITH_BUFFERS: "WeakKeyDictionary[nn.Module, WeakSet[nn.Module]]" = WeakKeyDictionary()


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
        result = _with_te(partial(_GuardedCall(fn), *args, **kwargs))
    elif torch.compiler.is_compiling():  # the compiler applies side effects once
        result = _with_torch(partial(_warning_unless_traced, fn), args, kwargs)
    else:
        with _warn_of_inner_autocast():
            result = _with_torch(_GuardedCall(fn), args, kwargs)
    if not torch.compiler.is_compiling():
        _thread.last_module = id(module)
    return result


def was_just_recomputed(module: nn.Module) -> bool:
    """Whether the call of the module that has just ended went through `recompute`."""
    last, _thread.last_module = _thread.last_module, None
    return last == id(module) or _thread.is_inside_te


def _module_behind(fn: Any) -> nn.Module | None:
    """The module that `fn` runs. transformers passes a layer's method inside a partial."""
    if isinstance(fn, partial):
        # Before 5.23 that is `super().__call__`, which Dynamo cannot look into.
        is_opaque = torch.compiler.is_compiling() and len(fn.args) == 0
        holders = [None if is_opaque else _module_behind(fn.func), *fn.args[:1]]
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


def _warning_unless_traced(fn: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    """After a graph break, as on a TE module, the checkpoint runs eagerly."""
    if torch.compiler.is_compiling():
        return fn(*args, **kwargs)
    with _warn_of_inner_autocast():
        return fn(*args, **kwargs)


@contextmanager
def _warn_of_inner_autocast() -> Iterator[None]:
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
def _inside_te() -> Iterator[None]:
    _thread.is_inside_te = True
    try:
        yield
    finally:
        _thread.is_inside_te = False


@contextmanager
def _recording(scales: StashedScales) -> Iterator[None]:
    with _inside_te(), scales.taking(), without_unneeded_transposes():
        yield


@contextmanager
def _replaying(scales: StashedScales) -> Iterator[None]:
    scales.put_first()
    # TE enters an autocast for the replay. As the outermost, on exit it would reduce the amaxes
    # of every module over all ranks, once for each recomputed block.
    with _inside_te(), adapt("autocast")(enabled=False):
        try:
            yield
        except LookupError as error:
            if not lacks_stashed_scales(error):
                raise
            raise Unsupported(
                "This TE kept no delayed scales for the recomputation. Keep the module in training "
                "mode, and enter TE's autocast outside compat.recompute."
            ) from error


class _GuardedCall(Generic[_Result]):
    """Calls `fn`, and guards its modules' buffers from the second call on."""

    def __init__(self, fn: Callable[..., _Result]) -> None:
        self._fn, self._has_run = fn, False

    def __call__(self, /, *args: Any, **kwargs: Any) -> _Result:
        if not self._has_run:
            self._has_run = True
            return self._fn(*args, **kwargs)
        with _guard_buffers(self._fn, (*args, *kwargs.values())):
            return self._fn(*args, **kwargs)


@contextmanager
def _guard_buffers(fn: Any, arguments: Iterable[Any]) -> Iterator[None]:
    """In the second run, give norms copies of their statistics, and warn of other writes."""
    roots = [*_modules_in(fn), *(value for value in arguments if isinstance(value, nn.Module))]
    watched = []
    with ExitStack() as restore:
        for module in {module for root in roots for module in _modules_with_buffers(root)}:
            buffers = dict(module.named_buffers(recurse=False))
            if not isinstance(module, NORMS_WITH_STATISTICS):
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
