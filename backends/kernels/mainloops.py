"""The main loops for operands that the matrix units take as they are, and LoRA's update."""

import triton
import triton.language as tl

from compat._backends.kernels.decoders import global_factors, open_scales
from compat._backends.kernels.loaders import (
    load_row_factors,
    load_rows,
    load_weight,
    open_weight,
)

_BLOCK_R = tl.constexpr(16)


@triton.jit
def mainloop(
    acc: tl.tensor,
    acc2: tl.tensor,
    loaders: tl.tuple,
    lora: tl.tuple,
    K: tl.tensor,
    R: tl.tensor,
    part: tl.constexpr,
    K_LAST: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`acc += a @ b` for the loaders `(a, b)`. With a third loader, also `acc2 += a @ b2`.

    `lora` is None, or the like loaders of `xa` and B. They take the same loop's last steps, so the
    update is prefetched with the rest and needs no buffers of its own. `part` is `load_rows`'s.
    """
    padded_k = tl.cdiv(K, BLOCK_K) * BLOCK_K
    total_k = padded_k if lora is None else padded_k + R
    tl.assume(total_k > 0)
    for step_k in range(0, total_k, BLOCK_K):
        sources, off_k, end_k = loaders, step_k, K
        if lora is not None:  # noqa: SIM102 (the first test is made by the compiler)
            if step_k >= padded_k:
                sources = lora if len(loaders) == 3 else (lora[0], lora[1])
                off_k, end_k = step_k - padded_k, R
        a = load_rows(sources[0], off_k, end_k, BLOCK_K, part)
        b = load_weight(sources[1], off_k, end_k, BLOCK_K, K_LAST)
        if len(loaders) == 3:
            b2 = load_weight(sources[2], off_k, end_k, BLOCK_K, K_LAST)
        acc = tl.dot(a, b, acc, input_precision=PRECISION)
        if len(loaders) == 3:
            acc2 = tl.dot(a, b2, acc2, input_precision=PRECISION)
    return acc, acc2


@triton.jit
def block_scaled_mainloop(
    acc: tl.tensor,
    loaders: tl.tuple,
    scales: tl.tuple,
    packing: tl.tuple,
    K: tl.tensor,
    SCALE: tl.constexpr,
    PER_BYTE: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """`acc += a @ b` on qdata. `scales` has the like loaders of the blocks' scales.

    K is the number of bytes in a row of a, which is FP8 if the scales are E8M0, and else FP4.
    """
    A_BYTES: tl.constexpr = BLOCK_K if SCALE == "e8m0" else BLOCK_K // 2
    BYTES: tl.constexpr = BLOCK_K // PER_BYTE
    BLOCKS: tl.constexpr = BLOCK_K // SCALE_BLOCK
    _, line_bytes, blocks, _ = packing
    for step in range(tl.cdiv(line_bytes, BYTES)):
        a = load_rows(loaders[0], step * A_BYTES, K, A_BYTES)
        b = load_weight(loaders[1], step * BYTES, line_bytes, BYTES, True)
        a_scale = load_rows(scales[0], step * BLOCKS, blocks, BLOCKS)
        b_scale = load_weight(scales[1], step * BLOCKS, blocks, BLOCKS, False).T
        acc = _dot_scaled(a, a_scale, b, b_scale, acc, SCALE)
    return acc


@triton.jit
def rescale(
    acc: tl.tensor,
    x_row_scales_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    global_ptr: tl.tensor,
    tile: tl.tuple,
    packing: tl.tuple,
    GLOBAL: tl.constexpr,
    JOINT: tl.constexpr,
) -> tl.tensor:
    """Applies the scales that hold all along K: x's, and the weight's by line or its global one."""
    BLOCK_N: tl.constexpr = acc.shape[1] // 2 if JOINT else acc.shape[1]
    group, rows, columns = tile
    acc *= load_row_factors(x_row_scales_ptr, rows, acc.shape[0])
    if global_ptr is not None:
        local_n = tl.arange(0, acc.shape[1])[None, :]
        offs_line = columns[0] + local_n % BLOCK_N + local_n // BLOCK_N * columns[1]
        scales = open_scales(scales_ptr, global_ptr, group, packing, GLOBAL)
        acc *= global_factors(scales, offs_line)
    elif scales_ptr is not None:
        scales = open_weight(
            scales_ptr, None, group, columns, (packing[0], 0, 1), BLOCK_N, True, JOINT
        )
        acc *= load_weight(scales, 0, 1, 1, False)
    return acc


@triton.jit
def finished(acc: tl.tensor) -> tl.tensor:
    """An empty use of `acc`, which makes its MMA finish before the loop's next step."""
    return tl.inline_asm_elementwise("", "=f,0", [acc], tl.float32, True, 1)


@triton.jit
def add_lora(
    acc: tl.tensor, xa: tl.tuple, lora_b: tl.tuple, R: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """Adds `xa @ lora_b` to a tile or its transpose, where the main loop cannot."""
    for off_r in tl.range(0, R, _BLOCK_R, num_stages=1):
        a = load_rows(xa, off_r, R, _BLOCK_R)
        b = load_weight(lora_b, off_r, R, _BLOCK_R, False)
        acc = tl.dot(b.T, a.T, acc) if TRANSPOSED else tl.dot(a, b, acc)
    return acc


@triton.jit
def _dot_scaled(
    a: tl.tensor,
    a_scale: tl.tensor,
    b: tl.tensor,
    b_scale: tl.tensor,
    acc: tl.tensor,
    SCALE: tl.constexpr,
) -> tl.tensor:
    if SCALE == "e8m0":
        ELEMENT: tl.constexpr = "e4m3" if b.shape[0] == a.shape[1] else "e2m1"
        acc = tl.dot_scaled(a, a_scale, "e4m3", b, b_scale, ELEMENT, acc)
    else:
        a_scale = a_scale.to(tl.float8e4nv, bitcast=True)
        b_scale = b_scale.to(tl.float8e4nv, bitcast=True)
        acc = tl.dot_scaled(a, a_scale, "e2m1", b, b_scale, "e2m1", acc)
    return acc
