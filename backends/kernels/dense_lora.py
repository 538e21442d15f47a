"""A dense adapter's kernels. Each moves its wide operand once, and that is its whole cost.

All operands are contiguous. `DEPTH` is the rank as the tiles hold it.
"""

import triton
import triton.language as tl

from compat._backends.kernels.scheduler import span


@triton.jit(do_not_specialize=["rows"])
def add(
    wide: tl.tensor,
    low: tl.tensor,
    factor: tl.tensor,
    scale: tl.float32,
    rows: tl.int32,
    width: tl.int32,
    RANK: tl.constexpr,
    IS_B: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`wide += scale * low @ factor`, from the last row up: those were written last, into L2."""
    ranks, per_row = tl.arange(0, DEPTH), tl.cdiv(width, WIDTH)
    count = tl.cdiv(rows, HEIGHT) * per_row
    for step in range(tl.program_id(0), count, tl.num_programs(0)):
        tile = count - 1 - step
        down = span(tile // per_row * HEIGHT, HEIGHT)[:, None]
        across = (tile % per_row * WIDTH + tl.arange(0, WIDTH))[None, :]
        at, exists = wide + down * width + across, (down < rows) & (across < width)
        block = tl.load(at, exists, 0)
        left = tl.load(low + down * RANK + ranks[None, :], (down < rows) & (ranks < RANK), 0)
        offsets = across * RANK + ranks[:, None] if IS_B else ranks[:, None] * width + across
        right = tl.load(factor + offsets, (ranks[:, None] < RANK) & (across < width), 0)
        tl.store(at, block + scale * tl.dot(left, right), exists)


@triton.jit(do_not_specialize=["rows"])
def sweep(
    grad: tl.tensor,
    low: tl.tensor,
    b: tl.tensor,
    parts: tl.tensor,
    rows: tl.int32,
    width: tl.int32,
    bands: tl.int32,
    RANK: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """In one pass, partial sums of `grad.T @ low` and of `grad @ b`.

    `parts` gets one of the first for each band of rows, then one of the second for each strip of
    columns.
    """
    ranks, strips = tl.arange(0, DEPTH)[None, :], tl.cdiv(width, WIDTH)
    tall = tl.cdiv(rows, bands * HEIGHT) * HEIGHT
    for tile in range(tl.program_id(0), bands * strips, tl.num_programs(0)):
        band, strip = tile // strips, tl.cast(tile % strips, tl.int64)
        columns = tile % strips * WIDTH + tl.arange(0, WIDTH)
        across, along = columns[None, :], columns[:, None]
        offsets, in_b = along * RANK + ranks, (along < width) & (ranks < RANK)
        factor = tl.load(b + offsets, in_b, 0)
        by_strip = parts + (bands * width + strip * rows) * RANK
        total = tl.zeros((WIDTH, DEPTH), tl.float32)
        for first in range(band * tall, tl.minimum(band * tall + tall, rows), HEIGHT):
            down = span(first, HEIGHT)[:, None]
            block = tl.load(grad + down * width + across, (down < rows) & (across < width), 0)
            at, in_low = down * RANK + ranks, (down < rows) & (ranks < RANK)
            tl.store(by_strip + at, tl.dot(block, factor), in_low)
            total = tl.dot(block.T, tl.load(low + at, in_low, 0), total)
        tl.store(parts + band * width * RANK + offsets, total, in_b)


@triton.jit
def _sum_into(
    out: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    scale: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    for chunk in range(tl.program_id(0), tl.cdiv(size, WIDTH), tl.num_programs(0)):
        at = span(chunk * WIDTH, WIDTH)
        total = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for first in range(0, count, HEIGHT):
            down = span(first, HEIGHT)[:, None]
            total += tl.load(parts + down * size + at, (down < count) & (at < size), 0)
        tl.store(out + at, scale * tl.sum(total, 0), at < size)


@triton.jit(do_not_specialize=["rows"])
def finish(
    parts: tl.tensor,
    b_grad: tl.tensor,
    low_grad: tl.tensor,
    scale: tl.float32,
    rows: tl.int32,
    width: tl.int32,
    bands: tl.int32,
    strips: tl.int32,
    RANK: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Adds up `sweep`'s partial sums, in a fixed order."""
    _sum_into(b_grad, parts, bands, width * RANK, scale, HEIGHT, WIDTH)
    _sum_into(low_grad, parts + bands * width * RANK, strips, rows * RANK, scale, HEIGHT, WIDTH)
