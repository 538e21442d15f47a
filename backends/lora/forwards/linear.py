"""`nn.Linear`, `te.Linear` and `te.LayerNormLinear`, each through its own `forward`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from compat._backends.lora.arithmetic import Update, added, projected
from compat._backends.lora.forwards.subclasses import Forward, Updates, around_te
from compat._errors import Unsupported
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
    in_place = is_stock and not torch.compiler.is_compiling() and not has_foreign_forward(layer)
    return around_product(forward, updates[""], in_place, *args, **kwargs)


@around_te("Linear")
def _te_subclass(_: nn.Module, forward: Forward, updates: Updates, /, *args: Any, **kw: Any) -> Any:
    return around_product(forward, updates[""], True, *args, **kw)


@around_te("LayerNormLinear")
def normed_linear(layer: Any, forward: Forward, updates: Updates, /, *args: Any, **kw: Any) -> Any:
    return behind_norm(layer, forward, updates[""], *args, **kw)


def around_product(
    forward: Forward, updates: Sequence[Update], in_place: bool, /, *args: Any, **kwargs: Any
) -> Any:
    if args and isinstance(args[0], Tensor):
        x, lows = projected(args[0], updates, in_place)
        output = forward(x, *args[1:], **kwargs)
    else:
        x = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        lows, output = projected(x, updates, False)[1], forward(*args, **kwargs)
    out = output[0] if isinstance(output, (tuple, list)) else output
    for low, update in zip(lows, updates, strict=True):
        if not isinstance(out, Tensor) or out.shape != (*low.shape[:-1], update.b.shape[0]):
            raise Unsupported(
                f"{type(update.owner).__name__}.forward does not return its linear product first, "
                "so LoRA cannot be added to it. Call remove_lora, and leave this layer out of the "
                "targets."
            )
    adapted = added(out, lows, updates, in_place)
    if output is out:
        return adapted
    rebuild = getattr(output, "_make", type(output))  # a named tuple stays one
    return rebuild((adapted, *output[1:]))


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
    out = added(out, projected(normed, updates, False)[1], updates, not has_foreign_forward(layer))
    others = (*bias, normed) if is_wanted else bias
    return (out, *others) if others else out
