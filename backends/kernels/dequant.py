"""The main loop for 16-bit rows by a quantized weight, which it decodes in registers.

It computes each tile's transpose, since only a matrix instruction's left operand can stay in
registers. That also makes a group of few rows cheap. A new format adds a branch to `_decode`.

A line is a row of the weight as it is stored. With `K_LAST` there are N lines, and the scales'
blocks run along K, as in fprop. Without, there are K, and the blocks run along N, as in dgrad.
"""

import triton
import triton.language as tl

from compat._backends.kernels.loaders import load_rows, load_weight, open_weight
from compat._backends.kernels.mainloops import finished
from compat._quant.formats import FORMATS

# An E2M1's bits, moved to an FP32's places, give its value over 2^126. Its block's scale has room
# to make up 2^118 of that, and the epilogue does the rest. Both 16-bit types hold it exactly.
_E2M1_BITS = tl.constexpr(0x81C00000 - 2**32)
_NVFP4_IN_SCALES = tl.constexpr(2.0**118)
NVFP4_IN_EPILOGUE = tl.constexpr(2.0**8 / FORMATS["nvfp4"].scaled_max)
_E4M3_BITS = tl.constexpr(0x87F00000 - 2**32)


@triton.jit
def dequant_mainloop(
    a: tl.tuple,
    weight: tl.tuple,
    columns: tl.tuple,
    K: tl.tensor,
    FORMAT: tl.tuple,
    K_LAST: tl.constexpr,
    JOINT: tl.constexpr,
    MUST_WAIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """`[BLOCK_N, BLOCK_M]` for `columns`. With `JOINT`, up's follow gate's."""
    acc = tl.zeros((2 * BLOCK_N if JOINT else BLOCK_N, BLOCK_M), tl.float32)
    for off_k in range(0, K, BLOCK_K):
        x = load_rows(a, off_k, K, BLOCK_K).T
        acc = _step(acc, x, weight, columns, off_k, FORMAT, K_LAST, JOINT)
        if MUST_WAIT:
            acc = finished(acc)
    return acc


@triton.jit
def _step(
    acc: tl.tensor,
    x: tl.tensor,
    weight: tl.tuple,
    columns: tl.tuple,
    off_k: tl.tensor,
    FORMAT: tl.tuple,
    K_LAST: tl.constexpr,
    JOINT: tl.constexpr,
) -> tl.tensor:
    """Decodes LENGTH elements from each of LINES lines, and multiplies."""
    PER_BYTE: tl.constexpr = FORMAT[2]
    SCALE_BLOCK: tl.constexpr = FORMAT[3]
    LINES: tl.constexpr = acc.shape[0] if K_LAST else x.shape[0]
    LENGTH: tl.constexpr = x.shape[0] if K_LAST else acc.shape[0]
    BYTES: tl.constexpr = LENGTH // PER_BYTE
    RUN: tl.constexpr = LINES // 2 if JOINT else LINES  # of adjacent lines
    qdata, scales_ptr, group, packing = weight
    lines, line_bytes, blocks = packing
    off_line, end_line = columns if K_LAST else (off_k, lines)
    chunk = (off_k if K_LAST else columns[0]) // LENGTH

    strides = (tl.cast(lines, tl.int64) * line_bytes, 1, line_bytes)
    loader = open_weight(qdata, None, group, (off_line, end_line), strides, RUN, True, JOINT)
    q = load_weight(loader, chunk * BYTES, line_bytes, BYTES, True).T
    scales_ptr += group.to(tl.int64) * blocks * lines
    local_line = tl.arange(0, LINES)[:, None]
    offs_line = off_line + (local_line % RUN if JOINT else local_line)
    mask_line = offs_line < end_line
    if JOINT:
        offs_line += local_line // RUN * end_line
    if SCALE_BLOCK is None:
        scales = tl.load(scales_ptr + offs_line, mask_line, 0)
    else:
        offs_s = chunk * (LENGTH // SCALE_BLOCK) + tl.arange(0, LENGTH // SCALE_BLOCK)[None, :]
        mask = mask_line & (offs_s < blocks)
        scales = tl.load(scales_ptr + (offs_s * lines + offs_line), mask, 0)
    w = _decode(q, scales, x.dtype, FORMAT[0], FORMAT[1], FORMAT[4])
    return tl.dot(w if K_LAST else w.T, x, acc)


@triton.jit
def _decode(
    qdata: tl.tensor,
    scales: tl.tensor,
    dtype: tl.constexpr,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    HAS_FP8_CVT: tl.constexpr,
) -> tl.tensor:
    """The values of `[lines,bytes]` of qdata with `[lines,blocks]` of scales."""
    if ELEMENT == "e2m1":
        tl.static_assert(SCALE == "e4m3")
        values = _decode_nvfp4(qdata, scales, dtype, HAS_FP8_CVT)
    else:
        values = _decode_fp8(qdata, scales, dtype, ELEMENT, SCALE, HAS_FP8_CVT)
    return values


@triton.jit
def _decode_fp8(
    qdata: tl.tensor,
    scales: tl.tensor,
    dtype: tl.constexpr,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    HAS_FP8_CVT: tl.constexpr,
) -> tl.tensor:
    lines: tl.constexpr = qdata.shape[0]
    blocks: tl.constexpr = scales.shape[1]
    if SCALE == "e8m0":  # NaN becomes infinity, and is NaN again once it meets its zeros
        scales = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    factors = tl.broadcast_to(scales[:, :, None], (lines, blocks, qdata.shape[1] // blocks))
    if ELEMENT == "e4m3fnuz":
        elements = qdata.to(tl.float8e4b8, bitcast=True).to(tl.float32)
    else:
        elements = _from_e4m3(qdata, HAS_FP8_CVT)
    return (elements * factors.reshape(qdata.shape)).to(dtype)


@triton.jit
def _decode_nvfp4(
    qdata: tl.tensor, scales: tl.tensor, dtype: tl.constexpr, HAS_FP8_CVT: tl.constexpr
) -> tl.tensor:
    lines: tl.constexpr = qdata.shape[0]
    blocks: tl.constexpr = scales.shape[1]
    factors = _from_e4m3(scales, HAS_FP8_CVT)
    if not HAS_FP8_CVT:
        factors = tl.where(scales == 0x7F, float("nan"), factors)
    factors = (factors * _NVFP4_IN_SCALES)[:, :, None]
    pairs = qdata.reshape(lines, blocks, 8).to(tl.int32)
    low = (((pairs << 28) >> 6) & _E2M1_BITS).to(tl.float32, bitcast=True) * factors
    high = (((pairs << 24) >> 6) & _E2M1_BITS).to(tl.float32, bitcast=True) * factors
    return tl.join(low.to(dtype), high.to(dtype)).reshape(lines, blocks * 16)


@triton.jit
def _from_e4m3(qdata: tl.tensor, HAS_FP8_CVT: tl.constexpr) -> tl.tensor:
    if HAS_FP8_CVT:
        values = qdata.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        bits = (qdata.to(tl.int8, bitcast=True).to(tl.int32) << 20) & _E4M3_BITS
        values = bits.to(tl.float32, bitcast=True) * 2.0**120
    return values
