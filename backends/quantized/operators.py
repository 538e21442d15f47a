"""Lets our `torch.library` operators take quantised weights, also under `torch.compile`.

A traced graph holds plain tensors only. So each operator gets a twin that takes a weight's codes
in its place and its other parts at the end, and puts them together again.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from compat._backends.quantized.packed import Packed
from compat._backends.quantized.weight import OPERATIONS, QuantizedWeight

_library = torch.library.Library("compat", "FRAGMENT")


def take_quantized(operator: Any, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """The operator's first argument has the dtype of the product, and no other is of bytes."""
    name = f"{operator.name().removeprefix('compat::')}_quantized"
    arguments, _, result = str(operator._schema).partition("(")[2].rpartition(") -> ")
    _library.define(f"{name}({arguments}, Tensor?[] parts, int[] forms) -> {result}")
    _library.impl(name, partial(_put_together, real), "CompositeExplicitAutograd")
    torch.library.register_fake(f"compat::{name}", partial(_put_together, fake), lib=_library)
    OPERATIONS[operator] = partial(_taken_apart, getattr(torch.ops.compat, name).default)


def _taken_apart(twin: Any, *arguments: Any) -> Any:
    parts: list[Tensor | None] = []
    forms: list[int] = []

    def codes_of(weight: QuantizedWeight) -> Tensor:
        parts.extend((weight._scales, weight._amax))
        forms.extend((weight._k, int(weight._k_last)))
        return weight._codes

    return twin(*tree_map_only(QuantizedWeight, codes_of, arguments), parts, forms)


def _put_together(function: Callable[..., Any], *given: Any) -> Any:
    *arguments, parts, forms = given
    parts, forms = iter(parts), iter(forms)

    def whole(tensor: Tensor) -> Tensor:
        if tensor.itemsize > 1:
            return tensor
        packed = Packed(tensor, next(parts), next(parts), next(forms))
        return QuantizedWeight(packed, arguments[0].dtype, bool(next(forms)))

    return function(*tree_map_only(Tensor, whole, arguments))
