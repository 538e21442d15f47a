"""Hands a quantised weight, and rows quantised to match, to TE's GEMMs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compat._backends.grouped_gemm.padding import PaddedGroups
from compat._backends.quantized import rounding
from compat._backends.quantized.packed import Packed
from compat._backends.quantized.te_exchange import to_te
from compat._registry import scale_layouts
from compat._registry.kernel_support import GemmLibrary
from compat._registry.te_recipes import quantize_groups, rowwise_quantizer, unscaled_fp8

Multiply = Callable[[list[Any], list[Any], list[Tensor]], None]  # weights, rows and results


def fp8_product(x: Tensor, packed: Packed, groups: PaddedGroups, multiply: Multiply) -> Tensor:
    """TE takes one scale a tensor. So it multiplies bare codes, and the scales come after."""
    n, rows = packed.codes.shape[1], groups.spread(x).float()
    rows = scale_layouts.padded(rows, len(rows), packed.codes.shape[2])
    codes, row_scales = rounding.fp8(rows, packed.codes.dtype)
    weights = [groups.matrix(packed.codes[each].view(torch.uint8)) for each in groups.experts]
    out = rows.new_empty(len(rows), groups.rounded(n))
    results = list(out.split(groups.sizes))
    multiply(unscaled_fp8(weights), unscaled_fp8(list(codes.split(groups.sizes))), results)
    for expert, result in zip(groups.experts, results, strict=True):
        result[:, :n] *= packed.scales[expert]
    return groups.gathered(out.mul_(row_scales), n)


def microscaled_product(
    x: Tensor, packed: Packed, groups: PaddedGroups, multiply: Multiply, library: GemmLibrary
) -> Tensor:
    n, quantizer = packed.codes.shape[1], rowwise_quantizer(packed.format)
    used = _padded(packed, groups.experts, groups.rounded(n), groups.rounded(packed.k))
    weights = to_te(used, x.dtype, library.swizzles_scales)
    rows = quantize_groups(
        groups.spread(x), groups.sizes, quantizer, library.wants_contiguous_groups
    )
    out = x.new_empty(sum(groups.sizes), groups.rounded(n))
    multiply(weights, rows, list(out.split(groups.sizes)))
    return groups.gathered(out, n)


def _padded(packed: Packed, experts: list[int], n: int, k: int) -> Packed:
    count, lines, length = packed.codes.shape
    if (len(experts), n, k) == (count, lines, packed.k):
        return packed
    larger = Packed.zeros(packed.format, len(experts), n, k, packed.codes.device)
    for place, expert in enumerate(experts):
        larger.codes[place, :lines, :length] = packed.codes[expert]
    larger.scales[:, : packed.scales.shape[1], :lines] = packed.scales[experts]
    return larger._replace(amax=None if packed.amax is None else packed.amax[experts])
