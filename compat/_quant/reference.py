"""The reference encoder and decoder of every format, in plain torch, on any device.

The order of operations is TE's, and so are the bytes. Elements round to nearest, ties to even. A
block with an infinity or a NaN gets a NaN scale and elements of zero, so no element is ever NaN.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from compat._quant.formats import ELEMENTS, Format
from compat._registry.precision import FP8_DTYPE_NAMES

FP8_DTYPES = {element: getattr(torch, name) for element, name in FP8_DTYPE_NAMES.items()}
MAX_MULTIPLIER = 2.0**126  # so that its inverse is a normal number
NAN_SCALES = {"e8m0": 0xFF, "e4m3": 0x7F}
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_NIBBLE_VALUES = {"e2m1": (*_E2M1, *(-value for value in _E2M1)), "int4": tuple(range(-8, 8))}
# Halfway between neighboring E2M1 values. A tie goes to the even bit pattern.
_E2M1_TIES_DOWN, _E2M1_TIES_UP = (0.25, 1.25, 2.5, 5.0), (0.75, 1.75, 3.5)
# What the bytes of a scale stand for. The last, left out here, is NaN in both.
_SCALE_VALUES = {
    "e8m0": [2.0 ** (byte - 127) for byte in range(255)],
    "ue5m3": [(byte % 8 + 8 * (byte > 7)) * 2.0 ** (max(byte // 8, 1) - 18) for byte in range(255)],
}


def encode(format: Format, rows: Tensor, amax: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The qdata and the scales of FP32 `[R,K]`, for a format whose blocks lie within a row.

    K is whole blocks. With a global scale, `amax` is `[R]`: that of each row's matrix. With
    `tile_rows`, the rows are those of one matrix.
    """
    blocks = rows.unflatten(1, (-1, format.block_size or rows.shape[1]))
    block_amax = blocks.abs().amax(2, keepdim=True)
    if (tile := format.tile_rows) > 1:
        tiles = F.pad(block_amax, (0, 0, 0, 0, 0, -len(rows) % tile)).unflatten(0, (-1, tile))
        block_amax = tiles.amax(1).repeat_interleave(tile, 0)[: len(rows)]
    is_finite = block_amax.isfinite()
    blocks, block_amax = blocks.where(is_finite, 0), block_amax.where(is_finite, 0)
    element_max = ELEMENTS[format.element].max
    if format.element == "int4":
        scales = _int4_scales(blocks).to(scale_dtype(format))
        blocks, multiplier = blocks / scales.where(scales > 0, 1), blocks.new_ones(())
    elif format.has_fnuz_variant:
        multiplier = _multiplier(element_max, block_amax)
        scales = multiplier.reciprocal()
    elif format.scale == "e8m0":  # the next power of two up, so that nothing clips
        exponents = ((block_amax * (1 / element_max)).view(torch.int32) + 0x7FFFFF) >> 23
        multiplier, scales = ((254 - exponents) << 23).view(torch.float32), exponents.byte()
    else:
        assert amax is not None
        global_multiplier = _multiplier(format.scaled_max, amax).view(-1, 1, 1)
        scales = cast(block_amax * (global_multiplier * (1 / element_max)), format.scale)
        multiplier = (scales.float() * global_multiplier.reciprocal()).reciprocal()
        multiplier.clamp_(max=torch.finfo(torch.float32).max)
        scales = scales.view(torch.uint8)
    scales = scales.where(is_finite, NAN_SCALES.get(format.scale, math.nan))
    return cast((blocks * multiplier).flatten(1), format.element), scales.flatten(1)


def decode(
    format: Format, qdata: Tensor, scales: Tensor, global_scale: Tensor | None, columns: int
) -> Tensor:
    """FP32 `[R,columns]` from its bytes, its grid of scales and any `[R,1]` of global scales."""
    values = widen(qdata, format.element)[:, :columns]
    if format.block is None:
        return values.mul_(scales)
    block_rows, block_columns = format.block
    factors = scales.float() if scales.is_floating_point() else widen(scales, format.scale)
    if global_scale is not None:  # in the order of each kind's own library, so that it rounds alike
        kind = format.global_kind
        factors = factors / global_scale if kind == "divisor" else factors * global_scale
        factors = factors * (1 / format.scaled_max) if kind == "amax" else factors
    factors = factors.repeat_interleave(min(block_rows, len(values)), 0)[: len(values)]
    if block_columns < columns:
        factors = factors.repeat_interleave(block_columns, 1)[:, :columns]
    return values.mul_(factors)


def scale_dtype(format: Format) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, format.scale_dtype)
    return dtype


def from_amax(format: Format, amax: Tensor) -> Tensor:
    """The global scale, as the format holds it."""
    if format.global_kind == "divisor":
        return _multiplier(format.scaled_max, amax)
    return amax / format.scaled_max if format.global_kind == "factor" else amax


def to_amax(format: Format, global_scale: Tensor) -> Tensor:
    if format.global_kind == "divisor":
        return format.scaled_max / global_scale
    return global_scale * format.scaled_max if format.global_kind == "factor" else global_scale


def cast(scaled: Tensor, element: str) -> Tensor:
    """Rounds FP32, which it overwrites. Of two 4-bit elements, the first is the low half-byte."""
    if element in FP8_DTYPES:
        return scaled.clamp_(-ELEMENTS[element].max, ELEMENTS[element].max).to(FP8_DTYPES[element])
    if element == "int4":
        nibbles = scaled.round_().clamp_(-8, 7).add_(8).byte()
    else:
        nibbles, magnitude = (scaled < 0).byte() << 3, scaled.abs_()
        for tie in _E2M1_TIES_DOWN:
            nibbles += magnitude > tie
        for tie in _E2M1_TIES_UP:
            nibbles += magnitude >= tie
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4


def widen(data: Tensor, kind: str) -> Tensor:
    """A matrix of bytes that hold elements or scales of this kind, in FP32."""
    if kind in FP8_DTYPES:
        table = torch.arange(256, device=data.device).byte().view(FP8_DTYPES[kind]).float()
    elif kind in _NIBBLE_VALUES:
        pairs = [(low, high) for high in _NIBBLE_VALUES[kind] for low in _NIBBLE_VALUES[kind]]
        table = data.new_tensor(pairs, dtype=torch.float32)
    else:
        table = data.new_tensor([*_SCALE_VALUES[kind], math.nan], dtype=torch.float32)
    return table.index_select(0, data.flatten().int()).view(len(data), -1)


def _int4_scales(blocks: Tensor) -> Tensor:
    """The least that keep a block within -8 to 7.

    They have one bit less than BF16, so that BF16 values give the same scales again.
    """
    low, high = blocks.aminmax(dim=2, keepdim=True)
    bits = torch.maximum(high * (1 / 7), low * (-1 / 8)).abs_().view(torch.int32)
    return ((bits + 0x10000) & ~0x1FFFF).view(torch.float32)


def _multiplier(limit: float, amax: Tensor) -> Tensor:
    # Of two tensors, since torch divides a number by multiplying with the reciprocal.
    quotient = torch.full_like(amax, limit) / amax
    return quotient.clamp_(max=MAX_MULTIPLIER).where(amax > 0, 1)
