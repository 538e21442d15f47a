"""Loads and stores that kernels share, which run with TMA on Hopper and on pointers elsewhere."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from compat._backends.kernels.scheduler import span

try:
    from triton.tools.ragged_tma import create_ragged_descriptor, store_ragged
    from triton.tools.tensor_descriptor import TensorDescriptor
except ImportError:  # an older Triton, which then is never asked for TMA
    store_ragged = None


@triton.jit
def weight_block(
    weight: tl.tensor,
    group: tl.tensor,
    terms: tl.tensor,
    columns: tl.tensor,
    in_width: tl.tensor,
    k: tl.tensor,
    n: tl.tensor,
    K_LAST: tl.constexpr,
) -> tl.tensor:
    """A `[terms, columns]` block of a weight that is stored `[E,N,K]` or `[E,K,N]`."""
    weight += group.to(tl.int64) * k * n
    at = columns[None, :] * k + terms[:, None] if K_LAST else terms[:, None] * n + columns[None, :]
    return tl.load(weight + at, (terms[:, None] < k) & in_width[None, :], 0)


@triton.jit
def store_tile(
    out: tl.tensor,
    tile: tl.tensor,
    corner: tl.tuple,
    column: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    TMA: tl.constexpr,
) -> None:
    start, size, row = corner
    if out is not None:
        if TMA:
            store_ragged(out, start, size, [row, column], tile.to(out.dtype))
        else:
            down = span(start + row, tile.shape[0])[:, None]
            across = span(tl.multiple_of(column, 16), tile.shape[1])[None, :]
            exists = (down < start + size) & (across < width)
            tl.store(out + down * stride + across, tile, exists)


def read_in_blocks(tensor: Tensor, block: Sequence[int]) -> Any:
    return TensorDescriptor.from_tensor(tensor, list(block))


def written_in_blocks(tensor: Tensor, block: Sequence[int]) -> Any:
    return create_ragged_descriptor(tensor, list(block))
