"""16-bit rows by a quantised weight, which is decoded in registers, a tile at a time.

It computes each tile's transpose, since only a matrix instruction's left operand can stay in
registers. That also makes a group of few rows cheap. The sum runs along either side of the weight.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from compat._backends.kernels.configs import Tiles
from compat._backends.kernels.epilogues import add_low_rank
from compat._backends.kernels.launch import Repeat, launch
from compat._backends.kernels.loaders import read_in_blocks, store_tile, written_in_blocks
from compat._backends.kernels.scheduler import (
    count_tiles,
    find_group,
    group_rows,
    slots,
    span,
    tile_corner,
    zero_unused_rows,
)
from compat._quant.formats import FORMATS, Format
from compat._registry.kernel_support import triton_overwrites_running_operands

# An E2M1 code's bits, moved to an FP32's places, give its value over 2^126. Its block's scale has
# room to make up 2^118 of that, and the rest waits for the end. Both 16-bit types hold it exactly.
_E2M1_BITS = tl.constexpr(0x81C00000 - 2**32)
_NVFP4_IN_SCALES = tl.constexpr(2.0**118)
_NVFP4_AT_THE_END = tl.constexpr(2.0**8 / FORMATS["nvfp4"].scaled_max)
_E4M3_BITS = tl.constexpr(0x87F00000 - 2**32)


@triton.jit
def _e4m3(qdata: tl.tensor, CONVERTS: tl.constexpr) -> tl.tensor:
    if CONVERTS:
        values = qdata.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        bits = (qdata.to(tl.int8, bitcast=True).to(tl.int32) << 20) & _E4M3_BITS
        values = bits.to(tl.float32, bitcast=True) * 2.0**120
    return values


@triton.jit
def _decode_fp8(
    qdata: tl.tensor,
    scales: tl.tensor,
    dtype: tl.constexpr,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    CONVERTS: tl.constexpr,
) -> tl.tensor:
    lines: tl.constexpr = qdata.shape[0]
    blocks: tl.constexpr = scales.shape[1]
    if SCALE == "e8m0":  # NaN becomes infinity, and is NaN again once it meets its zeros
        scales = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    factors = tl.broadcast_to(scales[:, :, None], (lines, blocks, qdata.shape[1] // blocks))
    if ELEMENT == "e4m3fnuz":
        elements = qdata.to(tl.float8e4b8, bitcast=True).to(tl.float32)
    else:
        elements = _e4m3(qdata, CONVERTS)
    return (elements * factors.reshape(qdata.shape)).to(dtype)


@triton.jit
def _decode_nvfp4(
    qdata: tl.tensor, scales: tl.tensor, dtype: tl.constexpr, CONVERTS: tl.constexpr
) -> tl.tensor:
    lines: tl.constexpr = qdata.shape[0]
    blocks: tl.constexpr = scales.shape[1]
    factors = _e4m3(scales, CONVERTS)
    if not CONVERTS:
        factors = tl.where(scales == 0x7F, float("nan"), factors)
    factors = (factors * _NVFP4_IN_SCALES)[:, :, None]
    pairs = qdata.reshape(lines, blocks, 8).to(tl.int32)
    first = (((pairs << 28) >> 6) & _E2M1_BITS).to(tl.float32, bitcast=True) * factors
    second = (((pairs << 24) >> 6) & _E2M1_BITS).to(tl.float32, bitcast=True) * factors
    return tl.join(first.to(dtype), second.to(dtype)).reshape(lines, blocks * 16)


@triton.jit
def _decode(
    qdata: tl.tensor,
    scales: tl.tensor,
    dtype: tl.constexpr,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    CONVERTS: tl.constexpr,
) -> tl.tensor:
    """`[lines, bytes]` of qdata with `[lines, blocks]` of scales. A new format adds a branch."""
    if ELEMENT == "e2m1":
        tl.static_assert(SCALE == "e4m3")
        values = _decode_nvfp4(qdata, scales, dtype, CONVERTS)
    else:
        values = _decode_fp8(qdata, scales, dtype, ELEMENT, SCALE, CONVERTS)
    return values


@triton.jit(do_not_specialize=["rows", "groups"])
def _decoding_product(
    x: tl.tensor,
    qdata: tl.tensor,
    scales: tl.tensor,
    amax: tl.tensor,
    low: tl.tensor,
    factor: tl.tensor,
    bias: tl.tensor,
    offs: tl.tensor,
    out: tl.tensor,
    out_pointer: tl.tensor,
    rows: tl.int32,
    groups: tl.int32,
    k: tl.int32,
    n: tl.int32,
    rank: tl.int32,
    line_bytes: tl.int32,
    blocks: tl.int32,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    PER_BYTE: tl.constexpr,
    BLOCK: tl.constexpr,
    CONVERTS: tl.constexpr,
    ALONG_BLOCKS: tl.constexpr,
    RANK_LAST: tl.constexpr,
    TMA: tl.constexpr,
    MUST_WAIT: tl.constexpr,
    SLOTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # A line is a row of the weight as it is stored. A step takes a LENGTH of each of LINES.
    LINES: tl.constexpr = WIDTH if ALONG_BLOCKS else DEPTH
    LENGTH: tl.constexpr = DEPTH if ALONG_BLOCKS else WIDTH
    BYTES: tl.constexpr = LENGTH // PER_BYTE
    all_lines = n if ALONG_BLOCKS else k
    counts, totals = count_tiles(offs, groups, rows, n, SLOTS, HEIGHT, WIDTH)
    tl.assume(k > 0)
    for tile in range(tl.program_id(0), tl.sum(counts, 0), tl.num_programs(0)):
        group, within = find_group(tile, counts, totals)
        start, size = group_rows(offs, group, groups, rows)
        row, column = tile_corner(within, size, n, HEIGHT, WIDTH)
        down = span(start + row, HEIGHT)
        in_group = down < start + size
        own_scales = scales + group.to(tl.int64) * blocks * all_lines
        total = tl.zeros((WIDTH, HEIGHT), tl.float32)
        for term in range(0, k, DEPTH):
            line = tl.multiple_of(column if ALONG_BLOCKS else term, LINES)
            part = (term if ALONG_BLOCKS else column) // LENGTH
            lines = line + tl.arange(0, LINES)[:, None]
            if TMA:
                a = x.load([start + row, term])
                block = qdata.load([group, line, part * BYTES]).reshape(LINES, BYTES)
            else:
                terms = term + tl.arange(0, DEPTH)[None, :]
                a = tl.load(x + down[:, None] * k + terms, in_group[:, None] & (terms < k), 0)
                places = part * BYTES + tl.arange(0, BYTES)[None, :]
                at = (group.to(tl.int64) * all_lines + lines) * line_bytes + places
                block = tl.load(qdata + at, (lines < all_lines) & (places < line_bytes), 0.0)
            if BLOCK is None:
                factors = tl.load(own_scales + lines, lines < all_lines, 0)
            else:
                which = part * (LENGTH // BLOCK) + tl.arange(0, LENGTH // BLOCK)[None, :]
                exist = (lines < all_lines) & (which < blocks)
                factors = tl.load(own_scales + (which * all_lines + lines), exist, 0)
            values = _decode(block, factors, a.dtype, ELEMENT, SCALE, CONVERTS)
            total = tl.dot(values if ALONG_BLOCKS else values.T, a.T, total)
            if MUST_WAIT:  # an empty use of the sum, so that the product has ended before it
                total = tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, True, 1)

        if amax is not None:
            total *= tl.load(amax + group) * _NVFP4_AT_THE_END
        columns = span(column, WIDTH)
        place = (group, down, in_group, columns)
        total = add_low_rank(total, low, factor, *place, rank, n, RANK_LAST, True)
        if bias is not None:
            total += tl.load(bias + group.to(tl.int64) * n + columns, columns < n, 0)[:, None]
        store_tile(out, total.T, (start, size, row), column, n, n, TMA)
    zero_unused_rows(out_pointer, offs, groups, rows, n)


def decoding_product(
    x: Tensor,
    qdata: Tensor,
    scales: Tensor,
    amax: Tensor | None,
    low: Tensor | None,
    factor: Tensor | None,
    bias: Tensor | None,
    offs: Tensor,
    out: Tensor,
    format: Format,
    along_blocks: bool,
    rank_last: bool,
    converts: bool,
    tiles: Tiles,
    has_tma: bool,
) -> Repeat:
    """`x @ weight + low @ factor + bias` by group. `converts`: the GPU can widen E4M3."""
    left, right, result = x, qdata.view(torch.uint8), out
    if has_tma:
        lines, length = (tiles.width, tiles.depth) if along_blocks else (tiles.depth, tiles.width)
        left = read_in_blocks(x, [tiles.height, tiles.depth])
        right = read_in_blocks(right, [1, lines, length // format.elements_per_byte])
        result = written_in_blocks(out, [tiles.height, tiles.width])
    operands = (left, right, scales, amax, low, factor, bias, offs, result, out)
    rank = 0 if low is None else low.shape[1]
    sizes = (len(x), len(qdata), x.shape[1], out.shape[1], rank, qdata.shape[2], scales.shape[1])
    described = (format.element, format.scale, format.elements_per_byte, format.block_size)
    constants = (*described, converts, along_blocks, rank_last, has_tma)
    last = (triton_overwrites_running_operands(), slots(len(qdata)))
    repeat = launch(_decoding_product, tiles, x.device, operands, *sizes, *constants, *last)
    if qdata.is_cpu:  # the interpreter reads each operand's dtype again, and a GPU only its address
        return lambda x, qdata, *rest: repeat(x, qdata.view(torch.uint8), *rest, rest[-1])
    return lambda *tensors: repeat(*tensors, tensors[-1])
