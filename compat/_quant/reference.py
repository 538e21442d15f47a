"""The reference encoder and decoder of every format, in plain torch, on any device.

The order of operations is TE's, and so are the bytes. Elements round to nearest, ties to even. A
block with an infinity or a NaN gets a NaN scale and elements of zero, so no element is ever NaN.
"""

import math

import torch
from torch import Tensor

from compat._quant.formats import ELEMENTS, Format
from compat._registry.precision import FP8_DTYPE_NAMES

FP8_DTYPES = {element: getattr(torch, name) for element, name in FP8_DTYPE_NAMES.items()}
MAX_MULTIPLIER = 2.0**126  # so that its inverse is a normal number
NAN_SCALES = {"e8m0": 0xFF, "e4m3": 0x7F}
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# Halfway between neighboring E2M1 values. A tie goes to the even bit pattern.
_E2M1_TIES_DOWN, _E2M1_TIES_UP = (0.25, 1.25, 2.5, 5.0), (0.75, 1.75, 3.5)
# What the bytes of a scale stand for. The last, left out here, is NaN in both.
_SCALE_VALUES = {
    "e8m0": [2.0 ** (byte - 127) for byte in range(255)],
    "ue5m3": [(byte % 8 + 8 * (byte > 7)) * 2.0 ** (max(byte // 8, 1) - 18) for byte in range(255)],
}


def encode(format: Format, rows: Tensor, amax: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The qdata and the scales of FP32 `[R,K]`, for a format whose blocks lie within a row.

    K is whole blocks. With a global scale, `amax` is `[R]`: that of each row's matrix.
    """
    blocks = rows.unflatten(1, (-1, format.block_size or rows.shape[1]))
    block_amax = blocks.abs().amax(2, keepdim=True)
    is_finite = block_amax.isfinite()
    blocks, block_amax = blocks.where(is_finite, 0), block_amax.where(is_finite, 0)
    element_max = ELEMENTS[format.element].max
    if format.has_float_scales:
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
    format: Format, qdata: Tensor, scales: Tensor, amax: Tensor | None, columns: int
) -> Tensor:
    """FP32 `[R,columns]` from its bytes, its grid of scales and any `[R,1]` of global amax."""
    values = widen(qdata, format.element)[:, :columns]
    if format.block is None:
        return values.mul_(scales)
    block_rows, block_columns = format.block
    factors = scales if format.has_float_scales else widen(scales, format.scale)
    if amax is not None:
        factors = factors * amax * (1 / format.scaled_max)
    factors = factors.repeat_interleave(min(block_rows, len(values)), 0)[: len(values)]
    if block_columns < columns:
        factors = factors.repeat_interleave(block_columns, 1)[:, :columns]
    return values.mul_(factors)


def cast(scaled: Tensor, element: str) -> Tensor:
    """Rounds FP32, which it overwrites. Of two FP4 elements, the first is the low half-byte."""
    if element in FP8_DTYPES:
        return scaled.clamp_(-ELEMENTS[element].max, ELEMENTS[element].max).to(FP8_DTYPES[element])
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
    elif kind == "e2m1":
        signed = [*_E2M1, *(-value for value in _E2M1)]
        pairs = [(low, high) for high in signed for low in signed]
        table = data.new_tensor(pairs, dtype=torch.float32)
    else:
        table = data.new_tensor([*_SCALE_VALUES[kind], math.nan], dtype=torch.float32)
    return table.index_select(0, data.flatten().int()).view(len(data), -1)


def _multiplier(limit: float, amax: Tensor) -> Tensor:
    # Of two tensors, since torch divides a number by multiplying with the reciprocal.
    quotient = torch.full_like(amax, limit) / amax
    return quotient.clamp_(max=MAX_MULTIPLIER).where(amax > 0, 1)
