"""`nn.Linear`, `te.Linear` and `te.LayerNormLinear`, each through its own `forward`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from compat._backends.lora.arithmetic import Projection, Update, added, projected
from compat._backends.lora.forwards.subclasses import Forward, Updates, around_te
from compat._registry.symbols import resolve
from compat._wrapping import has_foreign_forward

_RETURNS_NORMED = "return_layernorm_output"


def linear(
    layer: nn.Module, forward: Forward, updates: Updates, /, *args: Any, **kwargs: Any
) -> Any:
    is_torch = isinstance(layer, nn.Linear)
    is_stock = type(layer).forward is (nn.Linear if is_torch else resolve("Linear")).forward
    if not (is_torch or is_stock):
        return _te_subclass(layer, forward, updates, *args, **kwargs)
    # Other code may keep the base's output, which must then stay as it is.
    owns_output = is_stock and not torch.compiler.is_compiling() and not has_foreign_forward(layer)
    return around_product(forward, updates[""], owns_output, *args, **kwargs)


@around_te("Linear")
def _te_subclass(_: nn.Module, forward: Forward, updates: Updates, /, *args: Any, **kw: Any) -> Any:
    return around_product(forward, updates[""], True, *args, **kw)


@around_te("LayerNormLinear")
def normed_linear(layer: Any, forward: Forward, updates: Updates, /, *args: Any, **kw: Any) -> Any:
    return behind_norm(layer, forward, updates[""], *args, **kw)


def around_product(
    forward: Forward, updates: Sequence[Update], owns_output: bool, /, *args: Any, **kwargs: Any
) -> Any:
    if args and isinstance(args[0], Tensor):
        x, projections = projected(args[0], updates, owns_output, True)
        output = forward(x, *args[1:], **kwargs)
    else:
        x = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        projections = projected(x, updates, owns_output, False)[1]
        output = forward(*args, **kwargs)
    return with_updates(output, projections)


def with_updates(output: Any, projections: Sequence[Projection]) -> Any:
    if not isinstance(output, (tuple, list)):
        return added(output, projections)
    rebuild = getattr(output, "_make", type(output))  # a named tuple stays one
    return rebuild((added(output[0], projections), *output[1:]))


def behind_norm(
    layer: nn.Module, forward: Forward, updates: Sequence[Update], /, *args: Any, **kwargs: Any
) -> Any:
    """TE hands out the normalised input on request, and takes its gradient back."""
    if not updates:
        return forward(*args, **kwargs)
    state = vars(layer)
    is_wanted, state[_RETURNS_NORMED] = state[_RETURNS_NORMED], True
    try:
        out, *bias, normed = forward(*args, **kwargs)
    finally:
        state[_RETURNS_NORMED] = is_wanted
    out = added(out, projected(normed, updates, not has_foreign_forward(layer), False)[1])
    others = (*bias, normed) if is_wanted else bias
    return (out, *others) if others else out
