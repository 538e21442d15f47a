"""What follows a quantised product's sum in either kernel."""

import triton
import triton.language as tl

from compat._backends.grouped_gemm.kernels.blocks import weight_block

_RANKS_AT_ONCE = tl.constexpr(16)


@triton.jit
def add_low_rank(
    total: tl.tensor,
    low: tl.tensor,
    factor: tl.tensor,
    group: tl.tensor,
    down: tl.tensor,
    in_group: tl.tensor,
    columns: tl.tensor,
    rank: tl.tensor,
    n: tl.tensor,
    RANK_LAST: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Adds `low[down] @ factor[group][:, columns]` to a tile, or to a tile's transpose."""
    if low is not None:
        for first in tl.range(0, rank, _RANKS_AT_ONCE, num_stages=1):
            terms = first + tl.arange(0, _RANKS_AT_ONCE)
            a = tl.load(low + down[:, None] * rank + terms[None, :], in_group[:, None], 0)
            b = weight_block(factor, group, terms, columns, columns < n, rank, n, RANK_LAST)
            total = tl.dot(b.T, a.T, total) if IS_TRANSPOSED else tl.dot(a, b, total)
    return total
