"""Defines our `torch.library` operators so that they also take a `QuantizedWeight`.

A traced graph holds plain tensors only. So such an operator has a twin, `NAME_quantized`, which
takes a weight's qdata in its place and its other parts at the end, and rebuilds the weight.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from compat._backends.quantized.handlers import HANDLERS
from compat._backends.quantized.weight import VARIANTS, QuantizedWeight
from compat._quant.packed import Packed
from compat._utils.torch import tree_map_only

Function = Callable[..., Any]
# `torch.library.custom_op` would import Dynamo, which takes seconds, on the first call.
LIBRARY = torch.library.Library("compat", "DEF")


def define_operator(
    schema: str,
    real: Function,
    fake: Function,
    *,
    tags: Sequence[torch.Tag] = (),
    takes_quantized: bool = True,
) -> Function:
    """Define `compat::NAME` from a schema such as `"NAME(Tensor x) -> Tensor"`.

    To take a quantized weight, its first argument must have the result's dtype, and no plain
    argument may have one-byte elements.
    """
    name, _, signature = schema.partition("(")
    LIBRARY.define(schema, tags=tags)
    LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"compat::{name}", fake, lib=LIBRARY)
    operator: Function = getattr(torch.ops.compat, name).default
    if takes_quantized:
        signature = signature.replace(") -> ", ", Tensor?[] parts, int[] metadata) -> ")
        real, fake = partial(_rebuild_weights, real), partial(_rebuild_weights, fake)
        twin = define_operator(f"{name}_quantized({signature}", real, fake, takes_quantized=False)
        HANDLERS[f"compat::{name}"] = partial(_flatten_weights, twin)
    return operator


def _flatten_weights(twin: Function, *arguments: Any) -> Any:
    parts: list[Tensor | None] = []
    metadata: list[int] = []

    def flatten(weight: QuantizedWeight) -> Tensor:
        parts.extend((weight._scales, weight._global_scale))
        metadata.extend((weight._k, VARIANTS.index(weight._format), int(weight._k_last)))
        return weight._qdata

    return twin(*tree_map_only(QuantizedWeight, flatten, arguments), parts, metadata)


def _rebuild_weights(function: Function, *twin_arguments: Any) -> Any:
    *arguments, parts, metadata = twin_arguments
    parts, metadata = iter(parts), iter(metadata)

    def rebuild(tensor: Tensor) -> Tensor:
        if tensor.itemsize > 1:
            return tensor
        scales, global_scale = next(parts), next(parts)
        k, variant, k_last = next(metadata), next(metadata), next(metadata)
        packed = Packed(tensor, scales, global_scale, k, VARIANTS[variant])
        return QuantizedWeight(packed, arguments[0].dtype, bool(k_last))

    return function(*tree_map_only(Tensor, rebuild, arguments))
