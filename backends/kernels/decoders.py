"""Decodes a tile of a quantized weight to 16 bits, rounded as `dequantize` rounds it.

A line is a row of the weight as it is stored, along which the blocks run. A new format adds a
branch to `decode` or `_scales`.

    packing  (lines, line_bytes, blocks, global scales) of each matrix
    FORMAT   see `format_constants`
"""

from typing import Any

import triton
import triton.language as tl

from compat._environment.report import Gpu
from compat._quant.formats import FORMATS, Format
from compat._registry.kernel_support import converts_ocp_fp8

# An element's bits, moved to an FP32's places, give its value over a power of two.
_E2M1_BITS = tl.constexpr(0x81C00000 - 2**32)
_E4M3_BITS = tl.constexpr(0x87F00000 - 2**32)
_INT4_BITS = tl.constexpr(0x4B000000)  # 2^23, whose last bit is worth 1
_NVFP4_MAX = tl.constexpr(FORMATS["nvfp4"].scaled_max)


def format_constants(format: Format | None, gpu: Gpu | None) -> dict[str, Any]:
    """A kernel's arguments that make up `FORMAT`, in its order."""
    return {
        "ELEMENT": format and format.element,
        "SCALE": format and format.scale,
        "PER_BYTE": format and format.elements_per_byte,
        "SCALE_BLOCK": format and format.block_size,
        "GLOBAL": format and format.global_kind,
        "HAS_FP8_CVT": converts_ocp_fp8(gpu),
    }


@triton.jit
def open_scales(
    scales_ptr: tl.tensor,
    global_ptr: tl.tensor,
    group: tl.tensor,
    packing: tl.tuple,
    GLOBAL: tl.constexpr,
) -> tl.tuple:
    """A matrix's scales, and the global factors of the two halves of its lines."""
    lines, _, blocks, count = packing
    first, second = 1.0, 1.0
    if global_ptr is not None:
        first = _global_factor(global_ptr + group * count, GLOBAL)
        second = _global_factor(global_ptr + group * count + count - 1, GLOBAL)
    return scales_ptr + group.to(tl.int64) * blocks * lines, lines, blocks, first, second


@triton.jit
def global_factors(scales: tl.tuple, offs_line: tl.tensor) -> tl.tensor:
    _, lines, _, first, second = scales
    return tl.where(offs_line < lines // 2, first, second)


@triton.jit
def load_factors(
    scales: tl.tuple,
    offs_line: tl.tensor,
    mask_line: tl.tensor,
    chunk: tl.tensor,
    LENGTH: tl.constexpr,
    FORMAT: tl.tuple,
) -> tl.tensor:
    """`[lines,blocks]` in FP32, for the `chunk`th `LENGTH` elements of a column of lines."""
    SCALE_BLOCK: tl.constexpr = FORMAT[3]
    scales_ptr, lines, blocks, _, _ = scales
    if SCALE_BLOCK is None:
        offs_s = tl.zeros((1, 1), tl.int32)
    elif SCALE_BLOCK >= LENGTH:
        offs_s = tl.full((1, 1), chunk // (SCALE_BLOCK // LENGTH), tl.int32)
    else:
        offs_s = chunk * (LENGTH // SCALE_BLOCK) + tl.arange(0, LENGTH // SCALE_BLOCK)[None, :]
    stored = tl.load(scales_ptr + (offs_s * lines + offs_line), mask_line & (offs_s < blocks), 0)
    factors = _scales(stored, FORMAT[1], FORMAT[5])
    if FORMAT[4] is not None:
        factors *= global_factors(scales, offs_line)
    return factors


@triton.jit
def decode(
    qdata: tl.tensor,
    factors: tl.tensor,
    dtype: tl.constexpr,
    ELEMENT: tl.constexpr,
    HAS_FP8_CVT: tl.constexpr,
) -> tl.tensor:
    """The values of `[lines,bytes]` of qdata with `[lines,blocks]` of factors."""
    lines: tl.constexpr = qdata.shape[0]
    blocks: tl.constexpr = factors.shape[1]
    if ELEMENT == "e2m1" or ELEMENT == "int4":
        pairs = qdata.reshape(lines, blocks, qdata.shape[1] // blocks).to(tl.int32)
        low = _nibbles(pairs, 0, ELEMENT) * factors[:, :, None]
        high = _nibbles(pairs, 4, ELEMENT) * factors[:, :, None]
        values = tl.join(low.to(dtype), high.to(dtype)).reshape(lines, 2 * qdata.shape[1])
    else:
        spread = tl.broadcast_to(factors[:, :, None], (lines, blocks, qdata.shape[1] // blocks))
        values = (_fp8(qdata, ELEMENT, HAS_FP8_CVT) * spread.reshape(qdata.shape)).to(dtype)
    return values


@triton.jit
def _global_factor(global_ptr: tl.tensor, GLOBAL: tl.constexpr) -> tl.tensor:
    factor = tl.load(global_ptr)
    if GLOBAL == "amax":
        factor *= 1 / _NVFP4_MAX
    elif GLOBAL == "divisor":
        factor = tl.div_rn(1.0, factor)
    return factor


@triton.jit
def _scales(stored: tl.tensor, SCALE: tl.constexpr, HAS_FP8_CVT: tl.constexpr) -> tl.tensor:
    if SCALE == "e8m0":  # 0 is the subnormal 2^-127, and 0xFF is NaN
        bits = stored.to(tl.int32) << 23 | ((stored == 0) | (stored == 0xFF)).to(tl.int32) << 22
        values = bits.to(tl.float32, bitcast=True)
    elif SCALE == "e4m3":
        values = _fp8(stored, "e4m3", HAS_FP8_CVT)
        if not HAS_FP8_CVT:
            values = tl.where(stored == 0x7F, float("nan"), values)
    else:
        values = stored.to(tl.float32)
    return values


@triton.jit
def _nibbles(pairs: tl.tensor, SHIFT: tl.constexpr, ELEMENT: tl.constexpr) -> tl.tensor:
    if ELEMENT == "int4":
        bits = (pairs >> SHIFT) & 0xF | _INT4_BITS
        values = bits.to(tl.float32, bitcast=True) - (2.0**23 + 8)
    else:
        bits = ((pairs << (28 - SHIFT)) >> 6) & _E2M1_BITS
        values = bits.to(tl.float32, bitcast=True) * 2.0**126
    return values


@triton.jit
def _fp8(qdata: tl.tensor, ELEMENT: tl.constexpr, HAS_FP8_CVT: tl.constexpr) -> tl.tensor:
    if ELEMENT == "e4m3fnuz":
        values = qdata.to(tl.float8e4b8, bitcast=True).to(tl.float32)
    elif HAS_FP8_CVT:
        values = qdata.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        bits = (qdata.to(tl.int8, bitcast=True).to(tl.int32) << 20) & _E4M3_BITS
        values = bits.to(tl.float32, bitcast=True) * 2.0**120
    return values
