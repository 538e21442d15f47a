"""Each format's rounding of FP32 rows, in the order of operations that gives TE's bytes.

Elements round to nearest, ties to even. A block with an infinity or a NaN gets a NaN scale and
codes of zero, so no code is ever NaN. Each function returns the codes and the grid of scales.
"""

import torch
from torch import Tensor

from compat._quant.scale_layouts import BLOCK_LENGTHS

E4M3_MAX = 448.0
E2M1_MAX = 6.0
NVFP4_MAX = E2M1_MAX * E4M3_MAX
LARGEST_MULTIPLIER = 2.0**126  # so that its inverse is a normal number
NAN_SCALES = {"mxfp8": 0xFF, "nvfp4": 0x7F}
# Halfway between neighbouring E2M1 values. A tie goes to the even code.
E2M1_TIES_DOWN, E2M1_TIES_UP = (0.25, 1.25, 2.5, 5.0), (0.75, 1.75, 3.5)


def fp8(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    blocks, amax, is_finite = _blocks(rows, rows.shape[1])
    limit = torch.finfo(dtype).max
    multiplier = _multiplier(limit, amax)
    codes = (blocks * multiplier).clamp_(-limit, limit).to(dtype)
    return codes.flatten(1), multiplier.reciprocal().where(is_finite, torch.nan).flatten(1)


def mxfp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The scale is the next power of two up, so that nothing clips."""
    blocks, amax, is_finite = _blocks(rows, BLOCK_LENGTHS["mxfp8"])
    exponents = ((amax * (1 / E4M3_MAX)).view(torch.int32) + 0x7FFFFF) >> 23
    multiplier = ((254 - exponents) << 23).view(torch.float32)
    codes = (blocks * multiplier).clamp_(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
    return codes.flatten(1), exponents.where(is_finite, NAN_SCALES["mxfp8"]).byte().flatten(1)


def nvfp4(rows: Tensor, whole_amax: Tensor) -> tuple[Tensor, Tensor]:
    """`whole_amax` is that of each row's matrix, whose largest block then gets a scale of 448."""
    blocks, amax, is_finite = _blocks(rows, BLOCK_LENGTHS["nvfp4"])
    whole = _multiplier(NVFP4_MAX, whole_amax).view(-1, 1, 1)
    scales = (amax * (whole * (1 / E2M1_MAX))).clamp_(max=E4M3_MAX).to(torch.float8_e4m3fn)
    multiplier = (scales.float() * whole.reciprocal()).reciprocal()
    scaled = (blocks * multiplier.clamp_(max=torch.finfo(torch.float32).max)).flatten(1)
    codes, size = (scaled < 0).byte() << 3, scaled.abs_()
    for tie in E2M1_TIES_DOWN:
        codes += size > tie
    for tie in E2M1_TIES_UP:
        codes += size >= tie
    scales = scales.view(torch.uint8).where(is_finite, NAN_SCALES["nvfp4"])
    return codes[:, ::2] | codes[:, 1::2] << 4, scales.flatten(1)


def finite_amax(matrices: Tensor) -> Tensor:
    return matrices.abs().nan_to_num_(0, 0).amax((1, 2))


def _blocks(rows: Tensor, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """With zeros in place of each block that is not finite."""
    blocks = rows.unflatten(1, (-1, length))
    amax = blocks.abs().amax(2, keepdim=True)
    is_finite = amax.isfinite()
    return blocks.where(is_finite, 0), amax.where(is_finite, 0), is_finite


def _multiplier(limit: float, amax: Tensor) -> Tensor:
    # Of two tensors, since torch divides a number by multiplying with the reciprocal.
    quotient = torch.full_like(amax, limit) / amax
    return quotient.clamp_(max=LARGEST_MULTIPLIER).where(amax > 0, 1)
