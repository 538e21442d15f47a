"""Sorting a batch's choices by expert, and moving rows between the two orders.

A choice is one of a token's top-k, numbered `token * top_k + j`. Each has a row in the sorted
order, or the row -1 if it names no expert held here. Nothing is summed through atomics.
"""

import triton
import triton.language as tl
from torch import Tensor

from compat._backends.kernels.configs import Tiles
from compat._backends.kernels.launch import Repeat, launch
from compat._backends.kernels.scheduler import span

_SORT = Tiles(1, 4096, 1, warps=16, stages=1, programs_per_unit=2)
_MOVE = Tiles(8, 256, 1, warps=4, stages=1, programs_per_unit=12)


@triton.jit(do_not_specialize=["choices", "experts"])
def _sort(
    index: tl.tensor,
    weights: tl.tensor,
    ends: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    row_weights: tl.tensor,
    choices: tl.int32,
    experts: tl.int32,
    TOP_K: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Each expert's program reads all choices twice, which spares the programs any exchange.
    for expert in range(tl.program_id(0), experts, tl.num_programs(0)):
        earlier = tl.zeros((WIDTH,), tl.int32)
        for first in range(0, choices, WIDTH):
            at = first + tl.arange(0, WIDTH)
            chosen = tl.load(index + at, at < choices, -1)
            earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
        end = tl.sum(earlier, 0)
        for first in range(0, choices, WIDTH):
            at = first + tl.arange(0, WIDTH)
            chosen = tl.load(index + at, at < choices, -1)
            is_own = chosen == expert
            row = end + tl.cumsum(is_own.to(tl.int32), 0) - 1
            is_elsewhere = ((chosen < 0) | (chosen >= experts)) & (at < choices) & (expert == 0)
            tl.store(rows + at, tl.where(is_own, row, -1), is_own | is_elsewhere)
            tl.store(tokens + row, at // TOP_K, is_own)
            tl.store(row_weights + row, tl.load(weights + at, is_own), is_own)
            end += tl.sum(is_own.to(tl.int32), 0)
        tl.store(ends + expert, end)


@triton.jit(do_not_specialize=["count"])
def _move(
    by_token: tl.tensor,
    rows: tl.tensor,
    by_row: tl.tensor,
    bias: tl.tensor,
    index: tl.tensor,
    weights: tl.tensor,
    count: tl.int32,
    n: tl.int32,
    SUMS: tl.constexpr,
    TOP_K: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    across = tl.cdiv(n, WIDTH)
    for tile in range(tl.program_id(0), tl.cdiv(count, HEIGHT) * across, tl.num_programs(0)):
        down = span(tile // across * HEIGHT, HEIGHT)[:, None]
        columns = span(tile % across * WIDTH, WIDTH)[None, :]
        own, exists = by_token + down * n + columns, (down < count) & (columns < n)
        values = tl.zeros((HEIGHT, WIDTH), tl.float32) if SUMS else tl.load(own, exists)
        for choice in tl.static_range(TOP_K):
            row = tl.load(rows + down * TOP_K + choice, down < count, -1).to(tl.int64)
            if SUMS:
                values += tl.load(by_row + row * n + columns, exists & (row >= 0), 0)
                if bias is not None:
                    expert = tl.load(index + down * TOP_K + choice, row >= 0, 0).to(tl.int64)
                    weight = tl.load(weights + down * TOP_K + choice, row >= 0, 0).to(tl.float32)
                    values += weight * tl.load(bias + expert * n + columns, exists & (row >= 0), 0)
            else:
                tl.store(by_row + row * n + columns, values, exists & (row >= 0))
        if SUMS:
            tl.store(own, values, exists)


def sort(
    index: Tensor, weights: Tensor, ends: Tensor, rows: Tensor, tokens: Tensor, row_weights: Tensor
) -> Repeat:
    """Gives each expert's end, each choice's row, and each row's token and weight. It is stable."""
    sizes = (index.numel(), len(ends), index.shape[1])
    operands = (index, weights, ends, rows, tokens, row_weights)
    return launch(_sort, _SORT, index.device, operands, *sizes)


def move(
    by_token: Tensor,
    rows: Tensor,
    by_row: Tensor,
    bias: Tensor | None,
    index: Tensor | None,
    weights: Tensor | None,
    sums: bool,
) -> Repeat:
    """Gives each token the sum of its rows, or else copies each token to its rows.

    With a bias, the sum also gets `weights * bias[index]` for each choice that has a row.
    """
    operands = (by_token, rows, by_row, bias, index, weights)
    return launch(_move, _MOVE, rows.device, operands, *by_token.shape, sums, rows.shape[1])
