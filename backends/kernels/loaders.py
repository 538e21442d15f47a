"""Loads and stores of tiles: by TMA if the operand is a descriptor, and else through pointers.

`open_*` does what a tile needs once, and gives a loader, which `load_*` takes in each K step.

    rows     (start, size, off_m): a group's first row and size, and the tile's first row in it
    columns  (off_n, end_n): the tile's first column, and the end of those that exist
"""

import triton
import triton.language as tl

from compat._backends.kernels.operands import HIGH_BITS, LOW_BITS

try:
    from triton.tools.ragged_tma import to_ragged_indices
except ImportError:  # an older Triton, which then is never given a descriptor
    to_ragged_indices = None

_ZEROS_BLOCK = tl.constexpr(4096)


@triton.jit
def arange64(start: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    return (start + tl.arange(0, LENGTH)).to(tl.int64)


@triton.jit
def row_offsets(rows: tl.tuple, BLOCK_M: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's rows, and which of them are in its group."""
    start, size, off_m = rows
    return arange64(start + off_m, BLOCK_M), off_m + tl.arange(0, BLOCK_M) < size


@triton.jit
def load_row_factors(factors_ptr: tl.tensor, rows: tl.tuple, BLOCK_M: tl.constexpr) -> tl.tensor:
    """A column with a number for each row, in FP32, or ones if there are none."""
    if factors_ptr is None:
        factors = tl.full((BLOCK_M,), 1, tl.float32)
    else:
        offs_m, mask_m = row_offsets(rows, BLOCK_M)
        factors = tl.load(factors_ptr + offs_m, mask_m, 0).to(tl.float32)
    return factors[:, None]


@triton.jit
def open_rows(
    x: tl.tensor, token_ids_ptr: tl.tensor, rows: tl.tuple, stride: tl.tensor, BLOCK_M: tl.constexpr
) -> tl.tuple:
    """With `token_ids`, the rows are gathered from x's. Hopper's TMA cannot do that."""
    if isinstance(x, tl.tensor):
        offs_m, mask_m = row_offsets(rows, BLOCK_M)
        if token_ids_ptr is not None:
            offs_m = tl.load(token_ids_ptr + offs_m, mask_m, 0).to(tl.int64)
        loader = (x + offs_m[:, None] * stride, mask_m[:, None])
    else:
        wrap, end, row = to_ragged_indices(rows[0], rows[1], rows[2])
        loader = (x, wrap, end, row)
    return loader


@triton.jit
def load_rows(
    loader: tl.tuple, off_k: tl.tensor, K: tl.tensor, BLOCK_K: tl.constexpr, part: tl.constexpr = 0
) -> tl.tensor:
    """Columns of the `part`th run of K in each row, with zeros outside it and outside the group."""
    if isinstance(loader[0], tl.tensor):
        row_ptrs, mask_m = loader
        offs_k = (off_k + tl.arange(0, BLOCK_K))[None, :]
        tile = tl.load(row_ptrs + (part * K + offs_k), mask_m & (offs_k < K), 0.0)
    else:
        desc, wrap, end, row = loader
        if len(desc.block_shape) == 5:
            tile = desc.load([wrap, end, part, row, off_k])
        else:
            tile = desc.load([wrap, end, row, off_k])
        tile = tile.reshape(tile.numel // BLOCK_K, BLOCK_K)
    return tile


@triton.jit
def store_rows(
    loader: tl.tuple, tile: tl.tensor, off_n: tl.tensor, N: tl.tensor, part: tl.constexpr = 0
) -> None:
    """The reverse of `load_rows`."""
    if isinstance(loader[0], tl.tensor):
        row_ptrs, mask_m = loader
        offs_n = (off_n + tl.arange(0, tile.shape[1]))[None, :]
        tl.store(row_ptrs + (part * N + offs_n), tile, mask_m & (offs_n < N))
    else:
        desc, wrap, end, row = loader
        block = tile.to(desc.dtype).reshape(desc.block_shape)
        if len(desc.block_shape) == 5:
            desc.store([wrap, end, part, row, off_n], block)
        else:
            desc.store([wrap, end, row, off_n], block)


@triton.jit
def open_weight(
    weight: tl.tensor,
    table_ptr: tl.tensor,
    group: tl.tensor,
    columns: tl.tuple,
    strides: tl.tuple,
    BLOCK_N: tl.constexpr,
    ALIGNED: tl.constexpr = True,
    JOINT: tl.constexpr = False,
) -> tl.tuple:
    """A group's matrix, stacked in `weight` or at the address in `table`.

    With `JOINT`, a load takes these columns of gate and then of up, which begins at `end_n`.
    """
    off_n, end_n = columns
    if isinstance(weight, tl.tensor):
        if table_ptr is None:
            matrix_ptr = weight + group.to(tl.int64) * strides[0]
        else:
            matrix_ptr = tl.load(table_ptr + group).to(weight.dtype)
            if ALIGNED:
                matrix_ptr = tl.multiple_of(matrix_ptr, 16)
        local_n = tl.arange(0, 2 * BLOCK_N if JOINT else BLOCK_N)[None, :]
        offs_n = off_n + (local_n % BLOCK_N if JOINT else local_n)
        mask_n = offs_n < end_n
        if JOINT:
            offs_n += local_n // BLOCK_N * end_n
        loader = (matrix_ptr + offs_n.to(tl.int64) * strides[2], mask_n, strides[1])
    elif table_ptr is None:
        loader = (weight, tl.zeros_like(group), group, off_n)
    else:
        distance = (tl.load(table_ptr + group) - tl.load(table_ptr)).to(tl.uint64)
        low = (distance & (2**HIGH_BITS - 1)) >> LOW_BITS
        loader = (weight, (distance >> HIGH_BITS).to(tl.int32), low.to(tl.int32), off_n)
    return loader


@triton.jit
def load_weight(
    loader: tl.tuple, off_k: tl.tensor, K: tl.tensor, BLOCK_K: tl.constexpr, K_LAST: tl.constexpr
) -> tl.tensor:
    """`[BLOCK_K, BLOCK_N]` of a matrix, with zeros outside it."""
    if isinstance(loader[0], tl.tensor):
        column_ptrs, mask_n, stride_k = loader
        offs_k = (off_k + tl.arange(0, BLOCK_K))[:, None]
        tile = tl.load(column_ptrs + offs_k.to(tl.int64) * stride_k, mask_n & (offs_k < K), 0.0)
    else:
        desc, high, low, off_n = loader
        RANK: tl.constexpr = len(desc.block_shape)
        if desc.block_shape[RANK - 3] == 2:  # gate and up at once
            tile = desc.load((high, low, 0, off_n, off_k)[5 - RANK :])
        elif K_LAST:
            tile = desc.load((high, low, off_n, off_k)[4 - RANK :])
        else:
            tile = desc.load((high, low, off_k, off_n)[4 - RANK :])
        if K_LAST:
            tile = tile.reshape(tile.numel // BLOCK_K, BLOCK_K).T
        else:
            tile = tile.reshape(BLOCK_K, tile.numel // BLOCK_K)
    return tile


@triton.jit
def store_weight(
    loader: tl.tuple, tile: tl.tensor, off_k: tl.tensor, K: tl.tensor, ACCUMULATE: tl.constexpr
) -> None:
    """The reverse of `load_weight`. No two tiles overlap, so accumulating is deterministic."""
    if isinstance(loader[0], tl.tensor):
        column_ptrs, mask_n, stride_k = loader
        offs_k = (off_k + tl.arange(0, tile.shape[0]))[:, None]
        ptrs, mask = column_ptrs + offs_k.to(tl.int64) * stride_k, mask_n & (offs_k < K)
        if ACCUMULATE:
            tile += tl.load(ptrs, mask, 0.0)
        tl.store(ptrs, tile, mask)
    else:
        desc, high, low, off_n = loader
        block = tile.to(desc.dtype).reshape(desc.block_shape)
        at = (high, low, off_k, off_n)[4 - len(desc.block_shape) :]
        if ACCUMULATE:
            desc.atomic_add(at, block)
        else:
            desc.store(at, block)


@triton.jit
def split_halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    left, right = tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))
    return left, right


@triton.jit
def subtile(tile: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """`WIDTH` columns from `FIRST` on."""
    for _ in tl.static_range(4):
        if tile.shape[1] > WIDTH:
            tile = split_halves(tile)[2 * FIRST // tile.shape[1] % 2]
    tl.static_assert(tile.shape[1] == WIDTH)
    return tile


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
