"""The main loop for 16-bit rows by a quantized weight, which it decodes in registers.

It computes each tile's transpose, since only a matrix instruction's left operand can stay in
registers. That also makes a group of few rows cheap.

A line is a row of the weight as it is stored. With `K_LAST` there are N lines, and the scales'
blocks run along K, as in fprop. Without, there are K, and the blocks run along N, as in dgrad.
"""

import triton
import triton.language as tl

from compat._backends.kernels.decoders import decode, load_scales
from compat._backends.kernels.loaders import load_rows, load_weight, open_weight
from compat._backends.kernels.mainloops import finished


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
    """`[BLOCK_N, BLOCK_M]` for `columns`. With `JOINT`, up's follow gate's.

    A step decodes LENGTH elements from each of LINES lines.
    """
    acc = tl.zeros((2 * BLOCK_N if JOINT else BLOCK_N, BLOCK_M), tl.float32)
    LINES: tl.constexpr = acc.shape[0] if K_LAST else BLOCK_K
    LENGTH: tl.constexpr = BLOCK_K if K_LAST else acc.shape[0]
    BYTES: tl.constexpr = LENGTH // FORMAT[2]
    RUN: tl.constexpr = LINES // 2 if JOINT else LINES  # of adjacent lines
    qdata, scales, group, packing = weight
    lines, line_bytes, _, _ = packing
    strides = (tl.cast(lines, tl.int64) * line_bytes, 1, line_bytes)

    # Triton does not prefetch loads as narrow as these, so the loop takes them a step ahead.
    first = _locate(columns, tl.zeros_like(group), lines, LINES, LENGTH, K_LAST, JOINT)
    ahead = load_scales(scales, first[1], LENGTH, FORMAT[3])
    for off_k in range(0, K, BLOCK_K):
        x = load_rows(a, off_k, K, BLOCK_K).T
        span, place = _locate(columns, off_k, lines, LINES, LENGTH, K_LAST, JOINT)
        loader = open_weight(qdata, None, group, span, strides, RUN, True, JOINT)
        q = load_weight(loader, place[2] * BYTES, line_bytes, BYTES, True).T
        stored = ahead
        if FORMAT[3] is not None or not K_LAST:
            following = _locate(columns, off_k + BLOCK_K, lines, LINES, LENGTH, K_LAST, JOINT)
            ahead = load_scales(scales, following[1], LENGTH, FORMAT[3])
        w = decode(q, stored, scales, place[0], x.dtype, FORMAT)
        acc = tl.dot(w if K_LAST else w.T, x, acc)
        if MUST_WAIT:
            acc = finished(acc)
    return acc


@triton.jit
def _locate(
    columns: tl.tuple,
    off_k: tl.tensor,
    lines: tl.tensor,
    LINES: tl.constexpr,
    LENGTH: tl.constexpr,
    K_LAST: tl.constexpr,
    JOINT: tl.constexpr,
) -> tl.tuple:
    """A step's first line and the end of them all, and its `place` as in `decoders`."""
    off_line, end_line = columns if K_LAST else (off_k, lines)
    local_line = tl.arange(0, LINES)[:, None]
    offs_line = off_line + (local_line % (LINES // 2) if JOINT else local_line)
    mask_line = offs_line < end_line
    if JOINT:
        offs_line += local_line // (LINES // 2) * end_line
    chunk = (off_k if K_LAST else columns[0]) // LENGTH
    return (off_line, end_line), (offs_line, mask_line, chunk)
