"""Loads and stores that kernels share, with TMA on Hopper and with pointers elsewhere."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

try:
    from triton.tools.ragged_tma import create_ragged_descriptor
    from triton.tools.ragged_tma import load_ragged as load_ragged
    from triton.tools.ragged_tma import store_ragged as store_ragged
    from triton.tools.tensor_descriptor import TensorDescriptor
except ImportError:  # an older Triton, which then is never asked for TMA
    load_ragged = store_ragged = None

_ZEROS_BLOCK = tl.constexpr(4096)


def descriptor(tensor: Tensor | None, *block: int) -> Any:
    return None if tensor is None else TensorDescriptor.from_tensor(tensor, list(block))


def ragged_descriptor(tensor: Tensor | None, *block: int) -> Any:
    """For `load_ragged` and `store_ragged`, which keep within one group's rows in hardware."""
    return None if tensor is None else create_ragged_descriptor(tensor, list(block))


@triton.jit
def arange64(start: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    return (start + tl.arange(0, LENGTH)).to(tl.int64)


@triton.jit
def load_weight(
    weight_ptr: tl.tensor,
    group: tl.tensor,
    offs_k: tl.tensor,
    offs_n: tl.tensor,
    mask_n: tl.tensor,
    K: tl.tensor,
    N: tl.tensor,
    K_LAST: tl.constexpr,
) -> tl.tensor:
    """The `[offs_k, offs_n]` block of a group's contiguous weight."""
    weight_ptr += group.to(tl.int64) * K * N
    at = offs_n[None, :] * K + offs_k[:, None] if K_LAST else offs_k[:, None] * N + offs_n[None, :]
    return tl.load(weight_ptr + at, (offs_k[:, None] < K) & mask_n[None, :], 0)


@triton.jit
def store_tile(
    out: tl.tensor,
    tile: tl.tensor,
    rows: tl.tuple,
    off_n: tl.tensor,
    N: tl.tensor,
    stride: tl.tensor,
    TMA: tl.constexpr,
) -> None:
    """Stores those rows of a tile that are in its group, unless `out` is None."""
    start, size, off_m = rows
    if out is not None:
        if TMA:
            store_ragged(out, start, size, [off_m, off_n], tile.to(out.dtype))
        else:
            offs_m = arange64(start + off_m, tile.shape[0])[:, None]
            offs_n = arange64(tl.multiple_of(off_n, 16), tile.shape[1])[None, :]
            mask = (offs_m < start + size) & (offs_n < N)
            tl.store(out + offs_m * stride + offs_n, tile, mask)


@triton.jit
def split_halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A tile's left and right half. Storing them in turn frees shared memory for one more stage."""
    left, right = tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))
    return left, right


@triton.jit
def zero_unused_rows(
    out_ptr: tl.tensor, offs_ptr: tl.tensor, E: tl.tensor, M: tl.tensor, N: tl.tensor
) -> None:
    used = tl.minimum(tl.maximum(tl.load(offs_ptr + E - 1), 0), M)
    first = used.to(tl.int64) * N
    count = (M - used).to(tl.int64) * N
    for chunk in range(tl.program_id(0), tl.cdiv(count, _ZEROS_BLOCK), tl.num_programs(0)):
        at = tl.cast(chunk, tl.int64) * _ZEROS_BLOCK + tl.arange(0, _ZEROS_BLOCK)
        tl.store(out_ptr + first + at, 0, at < count)
