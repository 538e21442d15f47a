"""Products with one side as narrow as a rank. Reading the other side is their whole cost."""

import triton
import triton.language as tl
from torch import Tensor

from compat._backends.kernels.configs import Tiles, power_of_two_from
from compat._backends.kernels.launch import Repeat, launch
from compat._backends.kernels.loaders import weight_block
from compat._backends.kernels.scheduler import count_tiles, find_group, group_rows, slots, span
from compat._backends.problem import gpu_of
from compat._registry.kernel_support import has_small_shared_memory

_PROJECT = Tiles(64, 16, 128, warps=4, stages=3, programs_per_unit=4)
_OUTER = Tiles(128, 16, 64, warps=4, stages=3, programs_per_unit=4)
_WIDEST = 64


@triton.jit
def _source_rows(tokens: tl.tensor, down: tl.tensor, in_group: tl.tensor) -> tl.tensor:
    if tokens is not None:
        down = tl.load(tokens + down, in_group, 0).to(tl.int64)
    return down


@triton.jit(do_not_specialize=["rows", "groups"])
def _project(
    x: tl.tensor,
    tokens: tl.tensor,
    factor: tl.tensor,
    ends: tl.tensor,
    gathered: tl.tensor,
    low: tl.tensor,
    rows: tl.int32,
    groups: tl.int32,
    k: tl.int32,
    rank: tl.int32,
    scale: tl.float32,
    K_LAST: tl.constexpr,
    SLOTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    counts, totals = count_tiles(ends, groups, rows, rank, SLOTS, HEIGHT, WIDTH)
    for tile in range(tl.program_id(0), tl.sum(counts, 0), tl.num_programs(0)):
        group, within = find_group(tile, counts, totals)
        start, size = group_rows(ends, group, groups, rows)
        across = tl.cdiv(rank, WIDTH)
        down = span(start + within // across * HEIGHT, HEIGHT)
        columns = span(within % across * WIDTH, WIDTH)
        in_group, in_width = down < start + size, columns < rank
        source = x + _source_rows(tokens, down, in_group)[:, None] * k
        total = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for term in range(0, k, DEPTH):
            terms = span(term, DEPTH)
            exists = in_group[:, None] & (terms[None, :] < k)
            block = tl.load(source + terms[None, :], exists, 0)
            if gathered is not None:
                is_first = within % across == 0
                tl.store(gathered + down[:, None] * k + terms[None, :], block, exists & is_first)
            narrow = weight_block(factor, group, terms, columns, in_width, k, rank, K_LAST)
            total = tl.dot(block, narrow, total)
        at = down[:, None] * rank + columns[None, :]
        tl.store(low + at, total * scale, in_group[:, None] & in_width[None, :])


@triton.jit(do_not_specialize=["rows", "groups", "wide_stride", "narrow_stride"])
def _outer(
    wide: tl.tensor,
    tokens: tl.tensor,
    narrow: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    groups: tl.int32,
    n: tl.int32,
    rank: tl.int32,
    wide_stride: tl.int32,
    narrow_stride: tl.int32,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    across = tl.cdiv(rank, WIDTH)
    per_group = tl.cdiv(n, HEIGHT) * across
    for tile in range(tl.program_id(0), groups * per_group, tl.num_programs(0)):
        group = tl.cast(tile // per_group, tl.int64)
        start, size = group_rows(ends, group, groups, rows)
        features = span(tile % per_group // across * HEIGHT, HEIGHT)
        columns = span(tile % across * WIDTH, WIDTH)
        in_height, in_width = features < n, columns[None, :] < rank
        total = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for term in range(0, size, DEPTH):
            down = span(start + term, DEPTH)
            in_group = down < start + size
            source = wide + _source_rows(tokens, down, in_group)[:, None] * n
            a = tl.load(source + features[None, :], in_group[:, None] & in_height[None, :], 0)
            at = down[:, None] * rank + columns[None, :]
            total = tl.dot(a.T, tl.load(narrow + at, in_group[:, None] & in_width, 0), total)
        at = group * n * rank + features[:, None] * wide_stride + columns[None, :] * narrow_stride
        tl.store(out + at, total, in_height[:, None] & in_width)


def project(
    x: Tensor,
    tokens: Tensor | None,
    factor: Tensor,
    ends: Tensor,
    gathered: Tensor | None,
    low: Tensor,
    k_last: bool,
    scale: float,
) -> Repeat:
    """`low = scale * x[tokens] @ factor` by group. `gathered` gets `x[tokens]` on the way."""
    rows, rank = low.shape
    sizes = (rows, len(ends), x.shape[1], rank)
    operands = (x, tokens, factor, ends, gathered, low)
    tiles = _for_rank(_PROJECT, rank, x)
    return launch(_project, tiles, x.device, operands, *sizes, scale, k_last, slots(len(ends)))


def outer(
    wide: Tensor, tokens: Tensor | None, narrow: Tensor, ends: Tensor, out: Tensor, rank_last: bool
) -> Repeat:
    """`wide[tokens].T @ narrow` for each group, stored `[E,N,r]` or `[E,r,N]`."""
    (rows, rank), n = narrow.shape, wide.shape[1]
    numbers = (rows, len(ends), n, rank, *((rank, 1) if rank_last else (1, n)))
    operands = (wide, tokens, narrow, ends, out)
    return launch(_outer, _for_rank(_OUTER, rank, wide), wide.device, operands, *numbers)


def _for_rank(tiles: Tiles, rank: int, operand: Tensor) -> Tiles:
    width = min(power_of_two_from(rank), _WIDEST)
    if width > tiles.width and has_small_shared_memory(gpu_of(operand)):
        # With asynchronous copies, which AMD's TE can switch on, every stage has a buffer.
        tiles = tiles._replace(stages=2)
    return tiles._replace(width=width, warps=8 if width == _WIDEST else tiles.warps)
