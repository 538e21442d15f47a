"""How the kernels share out work: which tile comes next, and which rows belong to its group.

Each kernel is persistent: a fixed number of programs take the output's tiles in turn, and find
them from the offsets on the GPU. Offsets are clamped as they are read, so wrong ones can give
wrong values but never an access out of bounds.
"""

import triton
import triton.language as tl

from compat._backends.kernels.configs import power_of_two_from

# Tiles that run together form a band several tiles tall, so that they share operands in L2.
_TALLEST_BAND = tl.constexpr(16)
_ZEROS_AT_ONCE = tl.constexpr(4096)
_LEAST_SLOTS = 128


@triton.jit
def group_rows(
    offs: tl.tensor, group: tl.tensor, groups: tl.tensor, rows: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The first row and the size of a group, or of a vector of groups."""
    start = tl.load(offs + group - 1, (group > 0) & (group < groups), 0)
    end = tl.load(offs + group, group < groups, 0)
    start = tl.minimum(tl.maximum(start, 0), rows).to(tl.int32)
    end = tl.minimum(tl.maximum(end, 0), rows).to(tl.int32)
    return start, tl.maximum(end - start, 0)


@triton.jit
def tile_corner(
    tile: tl.tensor, height: tl.tensor, width: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first row and column of a matrix's tile, counting down each band before across it."""
    down = tl.cdiv(height, HEIGHT)
    band = tl.cdiv(down, tl.cdiv(down, _TALLEST_BAND))  # even, since a thin last one shares little
    per_band = band * tl.cdiv(width, WIDTH)
    top = tile // per_band * band
    tall = tl.minimum(down - top, band)
    within = tile % per_band
    return (top + within % tall) * HEIGHT, within // tall * WIDTH


@triton.jit
def count_tiles(
    offs: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    SLOTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """How many tiles each group has in an `[M,N]` output, and the running total."""
    _, sizes = group_rows(offs, tl.arange(0, SLOTS), groups, rows)
    counts = tl.cdiv(sizes, HEIGHT) * tl.cdiv(n, WIDTH)
    return counts, tl.cumsum(counts, 0)


@triton.jit
def find_group(
    tile: tl.tensor, counts: tl.tensor, totals: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The group that a tile is in, and the tile's number within it."""
    passed = totals <= tile
    group, first = tl.reduce((passed.to(tl.int32), tl.where(passed, counts, 0)), 0, _add_pairs)
    return group, tile - first


@triton.jit
def _add_pairs(
    a0: tl.tensor, a1: tl.tensor, b0: tl.tensor, b1: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return a0 + b0, a1 + b1


@triton.jit
def span(first: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    return (first + tl.arange(0, LENGTH)).to(tl.int64)


@triton.jit
def halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Storing half a tile at a time leaves shared memory for one more pipeline stage."""
    left, right = tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))
    return left, right


@triton.jit
def add_bias(
    total: tl.tensor, bias: tl.tensor, group: tl.tensor, column: tl.tensor, n: tl.tensor
) -> tl.tensor:
    if bias is not None:
        columns = column + tl.arange(0, total.shape[1])
        total += tl.load(bias + group.to(tl.int64) * n + columns, columns < n, 0)[None, :]
    return total


@triton.jit
def zero_unused_rows(
    out: tl.tensor, offs: tl.tensor, groups: tl.tensor, rows: tl.tensor, n: tl.tensor
) -> None:
    used = tl.minimum(tl.maximum(tl.load(offs + groups - 1), 0), rows)
    first = used.to(tl.int64) * n
    count = (rows - used).to(tl.int64) * n
    for chunk in range(tl.program_id(0), tl.cdiv(count, _ZEROS_AT_ONCE), tl.num_programs(0)):
        at = tl.cast(chunk, tl.int64) * _ZEROS_AT_ONCE + tl.arange(0, _ZEROS_AT_ONCE)
        tl.store(out + first + at, 0, at < count)


def slots(groups: int) -> int:
    """The length of the kernels' vectors over groups; the floor spares most models a compile."""
    return max(_LEAST_SLOTS, power_of_two_from(groups))
