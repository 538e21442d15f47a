"""The block's large products, with a low-rank term in the same accumulator and the gate after it.

One kernel serves every GPU. On Hopper its operands are TMA descriptors, and elsewhere pointers.
"""

from functools import partial
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from compat._backends.activations import Gate
from compat._backends.kernels.configs import Tiles
from compat._backends.kernels.epilogues import curve, gated
from compat._backends.kernels.launch import Repeat, launch, programs
from compat._backends.kernels.loaders import (
    read_in_blocks,
    store_tile,
    weight_block,
    written_in_blocks,
)
from compat._backends.kernels.scheduler import (
    count_tiles,
    find_group,
    group_rows,
    halves,
    slots,
    span,
    tile_corner,
)

# Programs share their operands in L2 only while they keep in step. Over a long launch they drift
# apart, and read three times as much from memory; a new launch lines them up again.
_TERMS_PER_LAUNCH = 60_000  # that one program sums, which takes an H100 under a millisecond


@triton.jit
def _columns(
    column: tl.tensor, n: tl.tensor, PAIRING: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's columns, and which exist. Of a weight in halves it takes the same from each."""
    if PAIRING == "halves":
        place = tl.arange(0, WIDTH)
        within = tl.multiple_of(column // 2, WIDTH // 2) + place % (WIDTH // 2)
        half = tl.multiple_of(n // 2, 16)
        columns, exist = (within + place // (WIDTH // 2) * half).to(tl.int64), within < half
    else:
        columns = span(column, WIDTH)
        exist = columns < n
    return columns, exist


@triton.jit
def _add_by_pointers(
    total: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    group: tl.tensor,
    down: tl.tensor,
    in_group: tl.tensor,
    columns: tl.tensor,
    in_width: tl.tensor,
    k: tl.tensor,
    n: tl.tensor,
    K_LAST: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    for term in range(0, k, DEPTH):
        terms = span(term, DEPTH)
        a = tl.load(x + down * k + terms[None, :], in_group & (terms[None, :] < k), 0)
        b = weight_block(weight, group, terms, columns, in_width, k, n, K_LAST)
        total = tl.dot(a, b, total)
    return total


@triton.jit
def _block_by_tma(
    weight: tl.tensor_descriptor,
    group: tl.tensor,
    term: tl.tensor,
    column: tl.tensor,
    K_LAST: tl.constexpr,
    PAIRING: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    if K_LAST and PAIRING == "halves":
        block = weight.load([group, 0, column // 2, term]).reshape(WIDTH, DEPTH).T
    elif K_LAST:
        block = weight.load([group, column, term]).reshape(WIDTH, DEPTH).T
    elif PAIRING == "halves":
        block = weight.load([group, term, 0, column // 2]).reshape(DEPTH, WIDTH)
    else:
        block = weight.load([group, term, column]).reshape(DEPTH, WIDTH)
    return block


@triton.jit(do_not_specialize=["rows", "groups", "begin", "end"])
def _product(
    x: tl.tensor,
    weight: tl.tensor,
    low: tl.tensor,
    factor: tl.tensor,
    bias: tl.tensor,
    ends: tl.tensor,
    row_weights: tl.tensor,
    out: tl.tensor,
    kept: tl.tensor,
    kept_up: tl.tensor,
    rows: tl.int32,
    groups: tl.int32,
    k: tl.int32,
    n: tl.int32,
    rank: tl.int32,
    begin: tl.int32,
    end: tl.int32,
    K_LAST: tl.constexpr,
    TMA: tl.constexpr,
    FUNCTION: tl.constexpr,
    PAIRING: tl.constexpr,
    LIMIT: tl.constexpr,
    SHARPNESS: tl.constexpr,
    OFFSET: tl.constexpr,
    SLOTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    counts, totals = count_tiles(ends, groups, rows, n, SLOTS, HEIGHT, WIDTH)
    base_terms = tl.cdiv(k, DEPTH) * DEPTH
    all_terms = base_terms + rank
    tl.assume(all_terms > 0)
    end = tl.minimum(end, tl.sum(counts, 0))
    for tile in tl.range(begin + tl.program_id(0), end, tl.num_programs(0), flatten=TMA):
        group, within = find_group(tile, counts, totals)
        start, size = group_rows(ends, group, groups, rows)
        row, column = tile_corner(within, size, n, HEIGHT, WIDTH)
        columns, in_width = _columns(column, n, PAIRING, WIDTH)
        total = tl.zeros((HEIGHT, WIDTH), tl.float32)
        if TMA:
            # The low-rank term is the same loop's last step, so it needs no buffers of its own.
            for term in range(0, all_terms, DEPTH):
                left, right, at = x, weight, term
                if low is not None:  # noqa: SIM102 (the first test is made by the compiler)
                    if term >= base_terms:
                        left, right, at = low, factor, term - base_terms
                block = _block_by_tma(right, group, at, column, K_LAST, PAIRING, WIDTH, DEPTH)
                total = tl.dot(left.load([start + row, at]), block, total)
        else:
            down = span(start + row, HEIGHT)[:, None]
            place = (group, down, down < start + size, columns, in_width)
            if low is not None:
                total = _add_by_pointers(total, low, factor, *place, rank, n, K_LAST, 16)
            total = _add_by_pointers(total, x, weight, *place, k, n, K_LAST, DEPTH)
        if bias is not None:
            total += tl.load(bias + group.to(tl.int64) * n + columns, in_width, 0)[None, :]

        corner, half = (start, size, row), tl.multiple_of(n // 2, 16)
        first, second = halves(total)
        if PAIRING == "halves":
            store_tile(kept, first, corner, column // 2, half, n, TMA)
            store_tile(kept_up, second, corner, column // 2, half, n, TMA)
        else:
            store_tile(kept, first, corner, column, n, n, TMA)
            store_tile(kept, second, corner, column + WIDTH // 2, n, n, TMA)
        if FUNCTION is not None:
            own = row + tl.arange(0, HEIGHT)
            share = tl.load(row_weights + start + own, own < size, 0).to(tl.float32)[:, None]
        if PAIRING == "none":
            if FUNCTION is not None:
                first = curve(first, FUNCTION, SHARPNESS)[0] * share
                second = curve(second, FUNCTION, SHARPNESS)[0] * share
            store_tile(out, first, corner, column, n, n, TMA)
            store_tile(out, second, corner, column + WIDTH // 2, n, n, TMA)
        else:
            if PAIRING == "interleaved":
                first, second = tl.split(total.reshape(HEIGHT, WIDTH // 2, 2))
            value = gated(first, second, FUNCTION, LIMIT, SHARPNESS, OFFSET)[0] * share
            store_tile(out, value, corner, column // 2, half, half, TMA)


def product(
    x: Tensor,
    weight: Tensor,
    low: Tensor | None,
    factor: Tensor | None,
    bias: Tensor | None,
    ends: Tensor,
    row_weights: Tensor | None,
    out: Tensor,
    kept: Tensor | None,
    kept_up: Tensor | None,
    k_last: bool,
    gate: Gate | None,
    tiles: Tiles,
    has_tma: bool,
) -> Repeat:
    """`x @ weight + low @ factor + bias` by group, then any gate and the rows' weights.

    `kept` gets the gate's input. For a gate in halves, it and `kept_up` are a buffer's two halves.
    """
    factors: list[Any] = [x, weight, low, factor]
    results: list[Any] = [out, kept, kept_up]
    if has_tma:
        in_halves = gate is not None and gate.pairing == "halves"
        left = partial(read_in_blocks, block=[tiles.height, tiles.depth])
        right = partial(_weight_descriptor, k_last=k_last, in_halves=in_halves, tiles=tiles)
        result = partial(written_in_blocks, block=[tiles.height, tiles.width // 2])
        makers: list[Any] = [left, right, left, right]
        factors = [None if t is None else make(t) for make, t in zip(makers, factors, strict=True)]
        results = [None if t is None else result(t) for t in results]
    operands = (*factors, bias, ends, row_weights, *results)
    n = weight.shape[1 if k_last else 2]
    sizes = (len(x), len(weight), x.shape[1], n, 0 if low is None else low.shape[1])
    epilogue = gate or (None, "none", None, None, None)
    constants = (k_last, has_tma, *epilogue, slots(len(weight)))
    repeats = [
        launch(_product, tiles, x.device, operands, *sizes, *stretch, *constants)
        for stretch in _stretches(*sizes[:4], tiles, programs(tiles, x.device))
    ]

    def repeat(*tensors: Tensor | None) -> None:
        for each in repeats:
            each(*tensors)

    return repeat


def _stretches(
    rows: int, groups: int, k: int, n: int, tiles: Tiles, at_once: int
) -> list[tuple[int, int]]:
    """The tiles of each launch, in whole waves, for the most tiles that any routing can give."""
    most = (rows // tiles.height + min(rows, groups)) * triton.cdiv(n, tiles.width)
    waves = triton.cdiv(most, at_once)
    length = triton.cdiv(waves, triton.cdiv(waves * k, _TERMS_PER_LAUNCH)) * at_once
    return [(begin, begin + length) for begin in range(0, most, length)]


def _weight_descriptor(weight: Tensor, k_last: bool, in_halves: bool, tiles: Tiles) -> Any:
    width = [2, tiles.width // 2] if in_halves else [tiles.width]
    if in_halves:
        weight = weight.unflatten(1 if k_last else 2, (2, -1))
    block = [1, *width, tiles.depth] if k_last else [1, tiles.depth, *width]
    return read_in_blocks(weight, block)
