"""Decodes a tile of a quantized weight to 16 bits, rounded as `dequantize` rounds it.

A line is a row of the weight as it is stored, along which the blocks run. A new format adds a
branch to `decode` or `_scales`.

    packing  (lines, line_bytes, blocks, global scales) of each matrix
    place    (offs_line, mask_line, chunk): a column of lines, and which LENGTH elements of each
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
_MINUS_ZEROS = tl.constexpr(0x80008000 - 2**32)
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
        "HAS_BF16X2": gpu is not None and gpu.vendor == "cuda",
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
def load_scales(
    scales: tl.tuple, place: tl.tuple, LENGTH: tl.constexpr, SCALE_BLOCK: tl.constexpr
) -> tl.tensor:
    """`[lines,blocks]`, as they are stored."""
    offs_line, mask_line, chunk = place
    scales_ptr, lines, blocks, _, _ = scales
    if SCALE_BLOCK is None:
        offs_s = tl.zeros((1, 1), tl.int32)
    elif SCALE_BLOCK >= LENGTH:
        offs_s = tl.full((1, 1), chunk // (SCALE_BLOCK // LENGTH), tl.int32)
    else:
        offs_s = chunk * (LENGTH // SCALE_BLOCK) + tl.arange(0, LENGTH // SCALE_BLOCK)[None, :]
    return tl.load(scales_ptr + (offs_s * lines + offs_line), mask_line & (offs_s < blocks), 0)


@triton.jit
def _factors(
    stored: tl.tensor, scales: tl.tuple, offs_line: tl.tensor, FORMAT: tl.tuple
) -> tl.tensor:
    """Those scales in FP32, times any global one."""
    factors = _scales(stored, FORMAT[1], FORMAT[5])
    if FORMAT[4] is not None:
        factors *= global_factors(scales, offs_line)
    return factors


@triton.jit
def decode(
    qdata: tl.tensor,
    stored: tl.tensor,
    scales: tl.tuple,
    offs_line: tl.tensor,
    dtype: tl.constexpr,
    FORMAT: tl.tuple,
) -> tl.tensor:
    """The values of `[lines,bytes]` of qdata with `[lines,blocks]` of stored scales."""
    factors = _factors(stored, scales, offs_line, FORMAT)
    ELEMENT: tl.constexpr = FORMAT[0]
    PER_BYTE: tl.constexpr = FORMAT[2]
    HAS_FP8_CVT: tl.constexpr = FORMAT[5]
    HAS_BF16X2: tl.constexpr = FORMAT[6]
    lines: tl.constexpr = qdata.shape[0]
    blocks: tl.constexpr = factors.shape[1]
    if PER_BYTE == 2:
        pairs = qdata.reshape(lines, blocks, qdata.shape[1] // blocks).to(tl.int32)
        if dtype == tl.bfloat16 and HAS_BF16X2:
            low, high = _bf16_pairs(pairs, factors[:, :, None], ELEMENT, FORMAT[1])
        else:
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
def _bf16_pairs(
    pairs: tl.tensor, factors: tl.tensor, ELEMENT: tl.constexpr, SCALE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """As `_nibbles` times the factors, on both halves of a register at once."""
    halves = pairs * 0x1001 & 0x000F000F  # a nibble in each
    if ELEMENT == "int4":  # 128 + nibble, less 136
        values = _fma_x2(halves | 0x43004300, 0x3F803F80, 0xC308C308 - 2**32)
    else:  # the bits move to their places, times 2^126
        values = _fma_x2(halves * 0x1040 & (0x81C081C0 - 2**32), 0x7E807E80, _MINUS_ZEROS)
    leading = _twice(factors)
    if SCALE == "e8m0" or SCALE == "bfloat16":
        values = _fma_x2(values, leading, _MINUS_ZEROS)
    else:  # the factor takes two BF16 terms
        rest = _twice(factors - (leading << 16).to(tl.float32, bitcast=True))
        values = _fma_x2(values, leading, _fma_x2(values, rest, _MINUS_ZEROS))
    low, high = tl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [values], (tl.bfloat16, tl.bfloat16), True, 1
    )
    return low, high


@triton.jit
def _twice(value: tl.tensor) -> tl.tensor:
    """An FP32 as BF16, in both halves of a register."""
    return tl.inline_asm_elementwise(
        "cvt.rn.bf16x2.f32 $0, $1, $1;", "=r,f", [value], tl.int32, True, 1
    )


@triton.jit
def _fma_x2(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(
        "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, True, 1
    )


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
