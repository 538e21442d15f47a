"""The kernels for Hopper. TMA moves every tile, and bounds each group in hardware."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged, store_ragged
from triton.tools.tensor_descriptor import TensorDescriptor

from compat._backends.kernels.configs import Tiles
from compat._backends.kernels.launch import Repeat, launch
from compat._backends.kernels.scheduler import (
    add_bias,
    count_tiles,
    find_group,
    group_rows,
    halves,
    slots,
    tile_corner,
    zero_unused_rows,
)
from compat._backends.layout import is_transposed


@triton.jit(do_not_specialize=["rows", "groups", "k", "n"])
def _matmul(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    out_pointer: tl.tensor,
    bias: tl.tensor,
    offs: tl.tensor,
    rows: tl.int32,
    groups: tl.int32,
    k: tl.int32,
    n: tl.int32,
    TRANSPOSED: tl.constexpr,
    SLOTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    counts, totals = count_tiles(offs, groups, rows, n, SLOTS, HEIGHT, WIDTH)
    tl.assume(k > 0)
    # Flattened, the next tile's loads start while this one is being stored.
    for tile in tl.range(tl.program_id(0), tl.sum(counts, 0), tl.num_programs(0), flatten=True):
        group, within = find_group(tile, counts, totals)
        start, size = group_rows(offs, group, groups, rows)
        row, column = tile_corner(within, size, n, HEIGHT, WIDTH)
        total = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for term in range(0, k, DEPTH):
            if TRANSPOSED:
                block = weight.load([group, column, term]).reshape(WIDTH, DEPTH).T
            else:
                block = weight.load([group, term, column]).reshape(DEPTH, WIDTH)
            # Rows of the next group may be read here; the ragged store drops their results.
            total = tl.dot(x.load([start + row, term]), block, total)
        left, right = halves(add_bias(total, bias, group, column, n).to(out.dtype))
        store_ragged(out, start, size, [row, column], left)
        store_ragged(out, start, size, [row, column + WIDTH // 2], right)
    zero_unused_rows(out_pointer, offs, groups, rows, n)


@triton.jit(do_not_specialize=["rows", "groups", "k", "n"])
def _outer(
    left: tl.tensor_descriptor,
    right: tl.tensor_descriptor,
    offs: tl.tensor,
    out: tl.tensor_descriptor,
    rows: tl.int32,
    groups: tl.int32,
    k: tl.int32,
    n: tl.int32,
    SLOTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # One loop over every step of every tile, so that loads run ahead across tiles. Triton can
    # flatten the nest itself, but then counts the steps serially, which costs about 3%.
    program, programs = tl.program_id(0), tl.num_programs(0)
    per_group = tl.cdiv(k, HEIGHT) * tl.cdiv(n, WIDTH)
    slot = tl.arange(0, SLOTS)
    _, sizes = group_rows(offs, slot, groups, rows)
    own_before = tl.cdiv(tl.minimum(slot, groups) * per_group - program, programs)
    own_after = tl.cdiv(tl.minimum(slot + 1, groups) * per_group - program, programs)
    # An empty group takes one step, which loads zeros.
    steps = tl.sum((own_after - own_before) * tl.maximum(tl.cdiv(sizes, DEPTH), 1), 0)

    tile = program - programs
    group, start, size, row, column, term = 0, 0, 0, 0, 0, 0
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for _step in range(steps):
        if term == 0:
            tile += programs
            group = tile // per_group
            start, size = group_rows(offs, group, groups, rows)
            row, column = tile_corner(tile % per_group, k, n, HEIGHT, WIDTH)
        a = load_ragged(left, start, size, [term, row])
        b = load_ragged(right, start, size, [term, column])
        total = tl.dot(a.T, b, total)
        is_last = term + DEPTH >= size
        term = tl.where(is_last, 0, term + DEPTH)
        if is_last:
            first, second = halves(total.to(out.dtype))
            out.store([group, row, column], first.reshape(1, HEIGHT, WIDTH // 2))
            out.store([group, row, column + WIDTH // 2], second.reshape(1, HEIGHT, WIDTH // 2))
            total = tl.zeros((HEIGHT, WIDTH), tl.float32)


def matmul(
    x: Tensor, weight: Tensor, offs: Tensor, bias: Tensor | None, out: Tensor, tiles: Tiles
) -> Repeat:
    transposed = is_transposed(weight)
    if transposed:
        blocks = TensorDescriptor.from_tensor(weight.mT, [1, tiles.width, tiles.depth])
    else:
        blocks = TensorDescriptor.from_tensor(weight, [1, tiles.depth, tiles.width])
    rows = TensorDescriptor.from_tensor(x, [tiles.height, tiles.depth])
    results = create_ragged_descriptor(out, [tiles.height, tiles.width // 2])
    sizes = (x.shape[0], *weight.shape)
    operands = (rows, blocks, results, out, bias, offs)
    repeat = launch(_matmul, tiles, x.device, operands, *sizes, transposed, slots(weight.shape[0]))
    return lambda x, weight, offs, bias, out: repeat(x, weight, out, out, bias, offs)


def outer(left: Tensor, right: Tensor, offs: Tensor, out: Tensor, tiles: Tiles) -> Repeat:
    operands = (
        create_ragged_descriptor(left, [tiles.depth, tiles.height]),
        create_ragged_descriptor(right, [tiles.depth, tiles.width]),
        offs,
        TensorDescriptor.from_tensor(out, [1, tiles.height, tiles.width // 2]),
    )
    sizes = (left.shape[0], *out.shape)
    return launch(_outer, tiles, left.device, operands, *sizes, slots(out.shape[0]))
