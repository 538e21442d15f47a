"""The M-grouped GEMM kernel: a scheduler, loaders, one of three main loops, and an epilogue.

`gemm.Gemm` describes its arguments. Whatever is None there is compiled out.
"""

import triton
import triton.language as tl

from compat._backends.kernels.decoders import open_scales
from compat._backends.kernels.dequant import dequant_mainloop
from compat._backends.kernels.epilogues import store_activation, store_linear
from compat._backends.kernels.loaders import open_rows, open_weight, split_halves, zero_unused_rows
from compat._backends.kernels.mainloops import add_lora, block_scaled_mainloop, mainloop, rescale
from compat._backends.kernels.scheduler import count_tiles, find_group, group_rows, swizzle


@triton.jit(
    do_not_specialize=["M", "tile_begin", "tile_end", "group_begin", "group_end", "E"],
    do_not_specialize_on_alignment=["global_ptr", "bias_ptr", "probs_ptr", "offs_ptr"],
)
def gemm_kernel(
    x: tl.tensor,
    x_block_scales_ptr: tl.tensor,
    x_row_scales_ptr: tl.tensor,
    token_ids_ptr: tl.tensor,
    weight: tl.tensor,
    table_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    global_ptr: tl.tensor,
    weight2: tl.tensor,
    table2_ptr: tl.tensor,
    xa: tl.tensor,
    lora_b: tl.tensor,
    bias_ptr: tl.tensor,
    probs_ptr: tl.tensor,
    preact: tl.tensor,
    out: tl.tensor,
    unused_ptr: tl.tensor,  # `out` again, if its rows in no group are to be zeroed
    offs_ptr: tl.tensor,
    M: tl.int32,
    tile_begin: tl.int32,
    tile_end: tl.int32,
    group_begin: tl.tensor,  # the groups that `weight` holds, if not all
    group_end: tl.tensor,
    E: tl.int32,
    K: tl.int32,
    N: tl.int32,  # of one half, if gate and up are halves
    R: tl.int32,
    stride_x: tl.tensor,
    weight_strides: tl.tuple,
    lora_strides: tl.tuple,
    packing: tl.tuple,  # of a quantized weight, as in `decoders`
    LOOP: tl.constexpr,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    PER_BYTE: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    GLOBAL: tl.constexpr,
    HAS_FP8_CVT: tl.constexpr,
    HAS_BF16X2: tl.constexpr,
    MUST_WAIT: tl.constexpr,
    PRECISION: tl.constexpr,
    K_LAST: tl.constexpr,
    ALIGNED: tl.constexpr,
    JOINT: tl.constexpr,
    LORA_IN_LOOP: tl.constexpr,
    FLATTEN: tl.constexpr,
    ACT: tl.constexpr,
    PAIRING: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EPILOGUE_N: tl.constexpr,
) -> None:
    HALVES: tl.constexpr = PAIRING == "halves"
    APART: tl.constexpr = HALVES and not JOINT  # up has loads and MMAs of its own
    counts, ends = count_tiles(offs_ptr, E, M, N, BLOCK_E, BLOCK_M, BLOCK_N, group_begin, group_end)
    first, last = tile_begin + tl.program_id(0), tl.minimum(tile_end, tl.sum(counts, 0))
    tl.assume(K > 0)
    for tile in tl.range(first, last, tl.num_programs(0), flatten=FLATTEN):
        group, local_tile = find_group(tile, counts, ends)
        start, size = group_rows(offs_ptr, group, E, M)
        off_m, off_n = swizzle(local_tile, size, N, BLOCK_M, BLOCK_N)
        rows, columns, up_columns = (start, size, off_m), (off_n, N), (off_n + N, 2 * N)

        # Loaders.
        a = open_rows(x, token_ids_ptr, rows, stride_x, BLOCK_M)
        if LOOP != "dequant":
            slot = group if group_begin is None else group - group_begin
            b = open_weight(
                weight, table_ptr, slot, columns, weight_strides, BLOCK_N, ALIGNED, JOINT
            )
            if weight2 is not None:
                b2 = open_weight(
                    weight2, table2_ptr, group, columns, weight_strides, BLOCK_N, ALIGNED
                )
            elif APART:
                b2 = open_weight(
                    weight, table_ptr, slot, up_columns, weight_strides, BLOCK_N, ALIGNED
                )
            loaders = (a, b, b2) if APART else (a, b)
        if xa is not None:
            lora = (
                open_rows(xa, None, rows, R, BLOCK_M),
                open_weight(lora_b, None, group, columns, lora_strides, BLOCK_N, True, JOINT),
                open_weight(lora_b, None, group, up_columns, lora_strides, BLOCK_N),
            )

        # The main loop. With halves, it leaves gate's tile in `acc` and up's in `acc2`.
        acc2 = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        if LOOP == "dequant":  # on the tile's transpose
            scales = open_scales(scales_ptr, global_ptr, group, packing, GLOBAL)
            acc = dequant_mainloop(
                a, (weight, scales, group, packing), columns, K,
                (ELEMENT, SCALE, PER_BYTE, SCALE_BLOCK, GLOBAL, HAS_FP8_CVT, HAS_BF16X2),
                K_LAST, JOINT, MUST_WAIT, BLOCK_M, BLOCK_N, BLOCK_K,
            )  # fmt: skip
        else:
            acc = tl.zeros((BLOCK_M, 2 * BLOCK_N if JOINT else BLOCK_N), tl.float32)
            if SCALE_BLOCK is None:
                acc, acc2 = mainloop(
                    acc, acc2, loaders, lora if LORA_IN_LOOP else None, K, R, 0,
                    K_LAST, PRECISION, BLOCK_K,
                )  # fmt: skip
            else:
                lines, _, blocks, _ = packing
                strides = (tl.cast(blocks, tl.int64) * lines, lines, 1)
                scales = (
                    open_rows(x_block_scales_ptr, None, rows, blocks, BLOCK_M),
                    open_weight(scales_ptr, None, group, columns, strides, BLOCK_N, True, JOINT),
                )
                acc = block_scaled_mainloop(
                    acc, loaders, scales, packing, K, SCALE, PER_BYTE, SCALE_BLOCK, BLOCK_K
                )
            if weight2 is not None and not HALVES:  # up's part of a pair's dgrad
                acc, _ = mainloop(acc, acc2, (a, b2), None, K, R, 1, K_LAST, PRECISION, BLOCK_K)
            if x_row_scales_ptr is not None:
                acc = rescale(
                    acc, x_row_scales_ptr, scales_ptr, global_ptr, (group, rows, columns), packing,
                    GLOBAL, JOINT,
                )  # fmt: skip
        if xa is not None and not LORA_IN_LOOP:
            acc = add_lora(acc, lora[0], lora[1], R, LOOP == "dequant")
            if APART:
                acc2 = add_lora(acc2, lora[0], lora[2], R, False)
        if LOOP == "dequant":
            acc = acc.T
        if JOINT:
            acc, acc2 = split_halves(acc)

        # The epilogue.
        if ACT is None:
            store_linear(acc, (group, rows, off_n), bias_ptr, probs_ptr, out, N, EPILOGUE_N)
        else:
            store_activation(
                acc, acc2, (group, rows, off_n), bias_ptr, probs_ptr, preact, out, N,
                (ACT, PAIRING, LIMIT, ALPHA, OFFSET), EPILOGUE_N,
            )  # fmt: skip
    if unused_ptr is not None:  # noqa: SIM102 (the first test is made by the compiler)
        if tile_begin == 0:
            zero_unused_rows(unused_ptr, offs_ptr, E, M, N)
