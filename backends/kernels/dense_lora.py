"""A dense LoRA adapter's kernels. Each is bound by its one pass over a wide `[M,N]` tensor.

All operands are contiguous. `xa` is `[M,R]`, B is `[N,R]` and A is `[R,N]`. `BLOCK_K` covers R.
"""

import triton
import triton.language as tl

from compat._backends.kernels.loaders import arange64


@triton.jit(do_not_specialize=["M"])
def add(
    out_ptr: tl.tensor,
    xa_ptr: tl.tensor,
    lora_ptr: tl.tensor,
    scale: tl.float32,
    M: tl.int32,
    N: tl.int32,
    R: tl.constexpr,
    IS_B: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """`out += scale * xa @ B.T`, or `@ A`. It starts at the last rows, which are still in L2."""
    offs_r, tiles_n = tl.arange(0, BLOCK_K), tl.cdiv(N, BLOCK_N)
    num_tiles = tl.cdiv(M, BLOCK_M) * tiles_n
    for step in range(tl.program_id(0), num_tiles, tl.num_programs(0)):
        tile = num_tiles - 1 - step
        offs_m = arange64(tile // tiles_n * BLOCK_M, BLOCK_M)[:, None]
        offs_n = (tile % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
        out_ptrs, mask = out_ptr + offs_m * N + offs_n, (offs_m < M) & (offs_n < N)
        out = tl.load(out_ptrs, mask, 0)
        a = tl.load(xa_ptr + offs_m * R + offs_r[None, :], (offs_m < M) & (offs_r < R), 0)
        at = offs_n * R + offs_r[:, None] if IS_B else offs_r[:, None] * N + offs_n
        b = tl.load(lora_ptr + at, (offs_r[:, None] < R) & (offs_n < N), 0)
        tl.store(out_ptrs, out + scale * tl.dot(a, b), mask)


@triton.jit(do_not_specialize=["M"])
def dgrad_wgrad(
    grad_ptr: tl.tensor,
    xa_ptr: tl.tensor,
    lora_b_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    M: tl.int32,
    N: tl.int32,
    splits_m: tl.int32,
    R: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Partial sums of B's wgrad and of `xa`'s gradient, in one pass over `grad`.

    `partials` gets `[splits_m,N,R]` of `grad.T @ xa`, and then `[splits_n,M,R]` of `grad @ B`.
    """
    offs_r, splits_n = tl.arange(0, BLOCK_K)[None, :], tl.cdiv(N, BLOCK_N)
    size_m = tl.cdiv(M, splits_m * BLOCK_M) * BLOCK_M
    for tile in range(tl.program_id(0), splits_m * splits_n, tl.num_programs(0)):
        split_m, split_n = tile // splits_n, tl.cast(tile % splits_n, tl.int64)
        columns = tile % splits_n * BLOCK_N + tl.arange(0, BLOCK_N)
        offs_n, b_rows = columns[None, :], columns[:, None]
        b_at, b_mask = b_rows * R + offs_r, (b_rows < N) & (offs_r < R)
        b = tl.load(lora_b_ptr + b_at, b_mask, 0)
        dxa_ptr = partials_ptr + (splits_m * N + split_n * M) * R
        acc = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
        for off_m in range(split_m * size_m, tl.minimum(split_m * size_m + size_m, M), BLOCK_M):
            offs_m = arange64(off_m, BLOCK_M)[:, None]
            grad = tl.load(grad_ptr + offs_m * N + offs_n, (offs_m < M) & (offs_n < N), 0)
            xa_at, xa_mask = offs_m * R + offs_r, (offs_m < M) & (offs_r < R)
            tl.store(dxa_ptr + xa_at, tl.dot(grad, b), xa_mask)
            acc = tl.dot(grad.T, tl.load(xa_ptr + xa_at, xa_mask, 0), acc)
        tl.store(partials_ptr + split_m * N * R + b_at, acc, b_mask)


@triton.jit(do_not_specialize=["M"])
def reduce_partials(
    partials_ptr: tl.tensor,
    dlora_b_ptr: tl.tensor,
    dxa_ptr: tl.tensor,
    scale: tl.float32,
    M: tl.int32,
    N: tl.int32,
    splits_m: tl.int32,
    splits_n: tl.int32,
    R: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Reduces `dgrad_wgrad`'s partial sums, in a fixed order."""
    _reduce(dlora_b_ptr, partials_ptr, splits_m, N * R, scale, BLOCK_M, BLOCK_N)
    _reduce(dxa_ptr, partials_ptr + splits_m * N * R, splits_n, M * R, scale, BLOCK_M, BLOCK_N)


@triton.jit
def _reduce(
    out_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    splits: tl.tensor,
    size: tl.tensor,
    scale: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    for chunk in range(tl.program_id(0), tl.cdiv(size, BLOCK_N), tl.num_programs(0)):
        at = arange64(chunk * BLOCK_N, BLOCK_N)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for off_s in range(0, splits, BLOCK_M):
            offs_s = arange64(off_s, BLOCK_M)[:, None]
            acc += tl.load(partials_ptr + offs_s * size + at, (offs_s < splits) & (at < size), 0)
        tl.store(out_ptr + at, scale * tl.sum(acc, 0), at < size)
