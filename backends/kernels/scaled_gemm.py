"""Quantised rows by a quantised weight, on matrix units that take the format as it is."""

import triton
import triton.language as tl
from torch import Tensor

from compat._backends.kernels.configs import Tiles
from compat._backends.kernels.epilogues import add_low_rank
from compat._backends.kernels.launch import Repeat, launch
from compat._backends.kernels.loaders import read_in_blocks, store_tile, written_in_blocks
from compat._backends.kernels.scheduler import (
    add_bias,
    count_tiles,
    find_group,
    group_rows,
    halves,
    slots,
    span,
    tile_corner,
    zero_unused_rows,
)
from compat._quant.formats import FORMATS, Format

_NVFP4_MAX = tl.constexpr(FORMATS["nvfp4"].scaled_max)


@triton.jit
def _dot_scaled(
    a: tl.tensor,
    of_a: tl.tensor,
    b: tl.tensor,
    of_b: tl.tensor,
    total: tl.tensor,
    SCALE: tl.constexpr,
) -> tl.tensor:
    if SCALE == "e8m0":
        total = tl.dot_scaled(a, of_a, "e4m3", b, of_b, "e4m3", total)
    else:
        of_a, of_b = of_a.to(tl.float8e4nv, bitcast=True), of_b.to(tl.float8e4nv, bitcast=True)
        total = tl.dot_scaled(a, of_a, "e2m1", b, of_b, "e2m1", total)
    return total


@triton.jit(do_not_specialize=["rows", "groups"])
def _scaled_product(
    x: tl.tensor,
    x_blocks: tl.tensor,
    x_rows: tl.tensor,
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
    line_bytes: tl.int32,
    n: tl.int32,
    rank: tl.int32,
    blocks: tl.int32,
    SCALE: tl.constexpr,
    PER_BYTE: tl.constexpr,
    BLOCK: tl.constexpr,
    RANK_LAST: tl.constexpr,
    TMA: tl.constexpr,
    SLOTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    BYTES: tl.constexpr = DEPTH // PER_BYTE
    FLATTENS: tl.constexpr = TMA and low is None  # Triton flattens a loop with one loop inside
    counts, totals = count_tiles(offs, groups, rows, n, SLOTS, HEIGHT, WIDTH)
    tl.assume(line_bytes > 0)
    for tile in tl.range(tl.program_id(0), tl.sum(counts, 0), tl.num_programs(0), flatten=FLATTENS):
        group, within = find_group(tile, counts, totals)
        start, size = group_rows(offs, group, groups, rows)
        row, column = tile_corner(within, size, n, HEIGHT, WIDTH)
        down, columns = span(start + row, HEIGHT), span(column, WIDTH)
        in_group, in_width = down < start + size, columns < n
        own_scales = scales + group.to(tl.int64) * blocks * n
        total = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for first in range(0, line_bytes, BYTES):
            if TMA:
                a = x.load([start + row, first])
                b = qdata.load([group, column, first]).reshape(WIDTH, BYTES).T
            else:
                places = first + tl.arange(0, BYTES)
                exist = places < line_bytes
                at = down[:, None] * line_bytes + places[None, :]
                a = tl.load(x + at, in_group[:, None] & exist[None, :], 0.0)
                at = (group.to(tl.int64) * n + columns[None, :]) * line_bytes + places[:, None]
                b = tl.load(qdata + at, in_width[None, :] & exist[:, None], 0.0)
            if SCALE == "float32":
                total = tl.dot(a, b, total)
            else:
                which = first // BYTES * (DEPTH // BLOCK) + tl.arange(0, DEPTH // BLOCK)[None, :]
                at = down[:, None] * blocks + which
                of_a = tl.load(x_blocks + at, in_group[:, None] & (which < blocks), 0)
                at = which * n + columns[:, None]
                of_b = tl.load(own_scales + at, in_width[:, None] & (which < blocks), 0)
                total = _dot_scaled(a, of_a, b, of_b, total, SCALE)

        if SCALE == "float32":
            total *= tl.load(x_rows + down, in_group, 0)[:, None]
            total *= tl.load(own_scales + columns, in_width, 0)[None, :]
        elif amax is not None:
            of_rows = tl.load(x_rows + down, in_group, 0)
            total *= (of_rows * (tl.load(amax + group) * (1 / _NVFP4_MAX)))[:, None]
        place = (group, down, in_group, columns)
        total = add_low_rank(total, low, factor, *place, rank, n, RANK_LAST, False)
        total = add_bias(total, bias, group, column, n)
        if TMA:
            left, right = halves(total.to(out.dtype))
            store_tile(out, left, (start, size, row), column, n, n, TMA)
            store_tile(out, right, (start, size, row), column + WIDTH // 2, n, n, TMA)
        else:
            store_tile(out, total, (start, size, row), column, n, n, TMA)
    zero_unused_rows(out_pointer, offs, groups, rows, n)


def scaled_product(
    x: Tensor,
    x_blocks: Tensor | None,
    x_rows: Tensor | None,
    qdata: Tensor,
    scales: Tensor,
    amax: Tensor | None,
    low: Tensor | None,
    factor: Tensor | None,
    bias: Tensor | None,
    offs: Tensor,
    out: Tensor,
    format: Format,
    rank_last: bool,
    tiles: Tiles,
    has_tma: bool,
) -> Repeat:
    """`x @ weight + low @ factor + bias` by group, for x as `quantize_rows` leaves it."""
    left, right, result = x, qdata, out
    if has_tma:  # Hopper, so FP8
        left = read_in_blocks(x, [tiles.height, tiles.depth])
        right = read_in_blocks(qdata, [1, tiles.width, tiles.depth])
        result = written_in_blocks(out, [tiles.height, tiles.width // 2])
    operands = (left, x_blocks, x_rows, right, scales, amax, low, factor, bias, offs, result, out)
    rank = 0 if low is None else low.shape[1]
    sizes = (len(x), len(qdata), qdata.shape[2], out.shape[1], rank, scales.shape[1])
    described = (format.scale, format.elements_per_byte, format.block_size)
    constants = (*described, rank_last, has_tma, slots(len(qdata)))
    repeat = launch(_scaled_product, tiles, x.device, operands, *sizes, *constants)
    return lambda *tensors: repeat(*tensors, tensors[-1])
