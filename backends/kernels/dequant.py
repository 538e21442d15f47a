"""The main loop for 16-bit rows by a quantized weight, which it decodes in registers.

It computes each tile's transpose, since only a matrix instruction's left operand can stay in
registers. That also makes a group of few rows cheap.

A line is a row of the weight as it is stored. With `K_LAST` there are N lines, and the scales'
blocks run along K, as in fprop. Without, there are K, and the blocks run along N, as in dgrad.
"""

import triton
import triton.language as tl

from compat._backends.kernels.decoders import decode, load_factors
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
    LINES: tl.constexpr = acc.shape[0] if K_LAST else x.shape[0]
    LENGTH: tl.constexpr = x.shape[0] if K_LAST else acc.shape[0]
    BYTES: tl.constexpr = LENGTH // PER_BYTE
    RUN: tl.constexpr = LINES // 2 if JOINT else LINES  # of adjacent lines
    qdata, scales, group, packing = weight
    lines, line_bytes, _, _ = packing
    off_line, end_line = columns if K_LAST else (off_k, lines)
    chunk = (off_k if K_LAST else columns[0]) // LENGTH

    strides = (tl.cast(lines, tl.int64) * line_bytes, 1, line_bytes)
    loader = open_weight(qdata, None, group, (off_line, end_line), strides, RUN, True, JOINT)
    q = load_weight(loader, chunk * BYTES, line_bytes, BYTES, True).T
    local_line = tl.arange(0, LINES)[:, None]
    offs_line = off_line + (local_line % RUN if JOINT else local_line)
    mask_line = offs_line < end_line
    if JOINT:
        offs_line += local_line // RUN * end_line
    factors = load_factors(scales, offs_line, mask_line, chunk, LENGTH, FORMAT)
    w = decode(q, factors, x.dtype, FORMAT[0], FORMAT[5])
    return tl.dot(w if K_LAST else w.T, x, acc)
