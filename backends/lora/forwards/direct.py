"""The usual training call of a plain linear layer, by the shortest way to the same products.

A small layer's step waits for the host, and the general way takes that a tenth longer.
"""

from typing import Any

import torch
from torch import Tensor, nn

from compat._backends.lora import in_place
from compat._backends.lora.arithmetic import Update
from compat._backends.lora.forwards.linear import with_updates
from compat._registry.symbols import resolve


def is_direct(layer: nn.Module, forward: Any, x: Any, a: Tensor, b: Tensor) -> bool:
    return (
        isinstance(x, Tensor)
        and in_place.is_possible(x, a, b)
        and x.requires_grad
        and x.dtype == a.dtype == b.dtype
        and not a.is_meta
        and not torch._C._is_any_autocast_enabled()
        and getattr(forward, "func", None)
        is (nn.Linear if isinstance(layer, nn.Linear) else resolve("Linear")).forward
    )


def direct(
    layer: nn.Module, forward: Any, x: Tensor, a: Tensor, b: Tensor, scale: float, keywords: Any
) -> Any:
    x, low = in_place.project(x, a)
    out = forward(x, **keywords)
    if type(out) is Tensor and out.is_contiguous():
        return in_place.add(out, low, b, scale)
    return with_updates(out, [(Update(layer, a, b, scale), low, True)])
