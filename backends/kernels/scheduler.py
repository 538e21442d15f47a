"""The tile scheduler: which tile comes next, and which rows belong to its group.

Each kernel is persistent: a fixed number of programs take the output's tiles in turn, and find
them from the offsets on the GPU. Offsets are clamped as they are read, so wrong ones can give
wrong values but never an access out of bounds.
"""

import triton
import triton.language as tl

from compat._backends.kernels.configs import next_power_of_2

# Tiles that run together are up to GROUP_M tiles tall, so that they share operands in L2.
GROUP_M = tl.constexpr(16)
_MAX_RANKED = tl.constexpr(256)  # groups, since each is compared with all
_MIN_BLOCK_E = 128  # spares most models a compile of their own
# Programs share their operands in L2 only while they keep in step. Over a long launch they drift
# apart, and read three times as much from memory; a new launch lines them up again.
_K_PER_LAUNCH = 60_000  # summed over one program's tiles; under a millisecond on an H100


def tile_ranges(tiles: int, k: int, programs: int) -> list[tuple[int, int]]:
    """The tiles of each launch, in whole waves."""
    waves = -(-tiles // programs)
    if waves * k <= _K_PER_LAUNCH:
        return [(0, tiles)]
    launches = -(-waves * k // _K_PER_LAUNCH)
    length = -(-waves // launches) * programs
    return [(begin, min(begin + length, tiles)) for begin in range(0, tiles, length)]


def block_e(groups: int) -> int:
    """`BLOCK_E`: the length of a kernel's vectors over all groups."""
    return max(_MIN_BLOCK_E, next_power_of_2(groups))


@triton.jit
def group_rows(
    offs_ptr: tl.tensor, group: tl.tensor, E: tl.tensor, M: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The first row and the size of a group, or of a vector of groups."""
    start = tl.load(offs_ptr + group - 1, (group > 0) & (group < E), 0)
    end = tl.load(offs_ptr + group, group < E, 0)
    start = tl.minimum(tl.maximum(start, 0), M).to(tl.int32)
    end = tl.minimum(tl.maximum(end, 0), M).to(tl.int32)
    return start, tl.maximum(end - start, 0)


@triton.jit
def group_of_rows(offs_ptr: tl.tensor, offs_m: tl.tensor, E: tl.tensor) -> tl.tensor:
    """By binary search. Rows after the last group get the last."""
    group, count = tl.zeros(offs_m.shape, tl.int32), E
    while count > 1:
        half = count // 2
        group += tl.where(tl.load(offs_ptr + group + half - 1) <= offs_m, half, 0)
        count -= half
    return group


@triton.jit
def count_tiles(
    offs_ptr: tl.tensor,
    E: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    group_begin: tl.tensor = None,
    group_end: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor]:
    """How many tiles each group has in an `[M,N]` output, and their cumulative sum.

    With a range of groups, the others have none.
    """
    offs_e = tl.arange(0, BLOCK_E)
    _, sizes = group_rows(offs_ptr, offs_e, E, M)
    if group_begin is not None:
        sizes = tl.where((offs_e >= group_begin) & (offs_e < group_end), sizes, 0)
    counts = tl.cdiv(sizes, BLOCK_M) * tl.cdiv(N, BLOCK_N)
    return counts, tl.cumsum(counts, 0)


@triton.jit
def find_group(tile: tl.tensor, counts: tl.tensor, ends: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The group that a tile is in, and the tile's index within it, from `count_tiles`."""
    passed = ends <= tile
    group, first = tl.reduce((passed.to(tl.int32), tl.where(passed, counts, 0)), 0, _add_pairs)
    return group, tile - first


@triton.jit
def swizzle(
    tile: tl.tensor, M: tl.tensor, N: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's first row and column in an `[M,N]` matrix, in an L2-friendly order of tiles."""
    tiles_m = tl.cdiv(M, BLOCK_M)
    group_m = tl.cdiv(tiles_m, tl.cdiv(tiles_m, GROUP_M))  # evened out: a thin last one shares less
    tiles_per_swizzle = group_m * tl.cdiv(N, BLOCK_N)
    first_m = tile // tiles_per_swizzle * group_m
    size_m = tl.minimum(tiles_m - first_m, group_m)
    local_tile = tile % tiles_per_swizzle
    return (first_m + local_tile % size_m) * BLOCK_M, local_tile // size_m * BLOCK_N


@triton.jit
def rank_groups(sizes: tl.tensor) -> tl.tensor:
    """Each group's turn in a wgrad, where a tile takes as long as its group has rows.

    With the largest first, the tiles of one wave are alike, and the programs end together.
    """
    offs_e = tl.arange(0, sizes.shape[0])
    ranks = offs_e
    if sizes.shape[0] <= _MAX_RANKED:
        others, own = sizes[None, :], sizes[:, None]
        is_ahead = (others > own) | ((others == own) & (offs_e[None, :] < offs_e[:, None]))
        ranks = tl.sum(is_ahead.to(tl.int32), 1)
    return ranks


@triton.jit
def nth_tile(wave: tl.tensor) -> tl.tensor:
    """Every other wave runs backwards, so that no program always gets the longer tile."""
    pid, programs = tl.program_id(0), tl.num_programs(0)
    return wave * programs + tl.where(wave % 2 == 0, pid, programs - 1 - pid)


@triton.jit
def tiles_before(tile: tl.tensor) -> tl.tensor:
    """How many tiles `nth_tile` gives this program before that one."""
    wave = tile // tl.num_programs(0)
    return wave + (nth_tile(wave) < tile).to(tl.int32)


@triton.jit
def _add_pairs(
    a0: tl.tensor, a1: tl.tensor, b0: tl.tensor, b1: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return a0 + b0, a1 + b1
