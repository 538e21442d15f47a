"""Quantises activations in one pass, each row as `reference.encode` would a matrix of its own."""

import triton
import triton.language as tl
from torch import Tensor

from compat._backends.kernels.configs import Tiles, power_of_two_from
from compat._backends.kernels.launch import Repeat, launch
from compat._backends.kernels.scheduler import span
from compat._quant import reference
from compat._quant.formats import ELEMENTS, Format

_E4M3_MAX = tl.constexpr(ELEMENTS["e4m3"].max)
_E2M1_MAX = tl.constexpr(ELEMENTS["e2m1"].max)
_LARGEST_MULTIPLIER = tl.constexpr(reference.LARGEST_MULTIPLIER)
_INFINITY_BITS = tl.constexpr(0x7F800000)
_AT_ONCE = 4096  # elements, for four warps


@triton.jit
def _amax(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Along the last axis, and whether it is finite. As bits, a NaN is the largest of all."""
    bits = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1, keep_dims=True)
    return bits.to(tl.float32, bitcast=True), bits < _INFINITY_BITS


@triton.jit
def _multiplier(amax: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return tl.where(amax > 0, tl.minimum(tl.div_rn(LIMIT, amax), _LARGEST_MULTIPLIER), 1.0)


@triton.jit
def _e2m1(values: tl.tensor) -> tl.tensor:
    size = tl.abs(values)
    qdata = (values < 0).to(tl.int32) << 3
    qdata += (size > 0.25).to(tl.int32) + (size > 1.25) + (size > 2.5) + (size > 5.0)
    return qdata + (size >= 0.75) + (size >= 1.75) + (size >= 3.5)


@triton.jit(do_not_specialize=["rows"])
def _quantize_rows(
    x: tl.tensor,
    qdata: tl.tensor,
    block_scales: tl.tensor,
    row_scales: tl.tensor,
    rows: tl.int32,
    k: tl.int32,
    line_bytes: tl.int32,
    blocks: tl.int32,
    SCALE: tl.constexpr,
    LIMIT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    for tile in range(tl.program_id(0), tl.cdiv(rows, HEIGHT), tl.num_programs(0)):
        down, across = span(tile * HEIGHT, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
        exists = down < rows
        values = tl.load(x + down * k + across, exists & (across < k), 0).to(tl.float32)
        if row_scales is not None:
            amax, is_finite = _amax(values)
            whole = _multiplier(amax, LIMIT)
            inverse = tl.div_rn(1.0, whole)
            tl.store(row_scales + down, tl.where(is_finite, inverse, float("nan")), exists)
        if SCALE == "float32":
            scaled = values * whole
        elif SCALE == "e8m0":
            values = values.reshape(HEIGHT, WIDTH // 32, 32)
            amax, is_finite = _amax(values)
            scales = ((amax * (1 / _E4M3_MAX)).to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
            multiplier = ((254 - scales) << 23).to(tl.float32, bitcast=True)
            scaled = (values * tl.where(is_finite, multiplier, float("nan"))).reshape(HEIGHT, WIDTH)
            scales = tl.where(is_finite, scales, 0xFF).reshape(HEIGHT, WIDTH // 32)
        else:
            values = values.reshape(HEIGHT, WIDTH // 16, 16)
            scales = _amax(values)[0] * (whole * (1 / _E2M1_MAX))[:, :, None]
            scales = tl.minimum(scales, _E4M3_MAX).to(tl.float8e4nv)
            multiplier = tl.div_rn(1.0, scales.to(tl.float32) * inverse[:, :, None])
            halves = _e2m1(values * tl.minimum(multiplier, 3.4028234663852886e38))
            first, second = tl.split(halves.reshape(HEIGHT, WIDTH // 2, 2))
            scaled = first | (second << 4)
            scales = scales.to(tl.uint8, bitcast=True).reshape(HEIGHT, WIDTH // 16)
        places = tl.arange(0, scaled.shape[1])[None, :]
        rounded = scaled.to(qdata.dtype.element_ty)
        tl.store(qdata + down * line_bytes + places, rounded, exists & (places < line_bytes))
        if block_scales is not None:
            which = tl.arange(0, scales.shape[1])[None, :]
            tl.store(block_scales + down * blocks + which, scales, exists & (which < blocks))


def quantize_rows(
    x: Tensor, qdata: Tensor, block_scales: Tensor | None, row_scales: Tensor | None, format: Format
) -> Repeat:
    """`codes` and `block_scales` are as long as the weight's, and get zeros where x has ended."""
    width = power_of_two_from(qdata.shape[1] * format.elements_per_byte)
    warps = min(max(width // _AT_ONCE, 1) * 4, 16)
    tiles = Tiles(max(_AT_ONCE // width, 1), width, 1, warps, stages=1, programs_per_unit=64)
    sizes = (*x.shape, qdata.shape[1], 0 if block_scales is None else block_scales.shape[1])
    operands = (x, qdata, block_scales, row_scales)
    return launch(
        _quantize_rows, tiles, x.device, operands, *sizes, format.scale, format.scaled_max
    )
