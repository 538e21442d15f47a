"""A dense LoRA adapter's kernels. Each is bound by its passes over wide tensors, such as `[M,N]`.

`shrink_expand` and `wgrads` make the fewest launches, and the others the fewest passes. Operands
are contiguous: `xa` is `[M,R]`, B `[N,R]` and A `[R,K]`. Without `BLOCK_R`, `BLOCK_K` covers R.
"""

import triton
import triton.language as tl

from compat._backends.kernels.loaders import arange64


@triton.jit(do_not_specialize=["M"])
def shrink_expand(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    first_ptr: tl.tensor,
    second_ptr: tl.tensor,
    xa_ptr: tl.tensor,
    scale: tl.float32,
    M: tl.int32,
    K: tl.int32,
    N: tl.int32,
    R: tl.constexpr,
    IS_FORWARD: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """`xa = x @ A.T`, then `out += scale * xa @ B.T`. Backward, it is `@ B` and then `@ A`.

    Programs to spare share a block of rows: each computes its `xa`, and takes some of its columns.
    """
    dtype = x_ptr.dtype.element_ty
    offs_r, tiles_m, splits = tl.arange(0, BLOCK_R), tl.cdiv(M, BLOCK_M), 1
    if out_ptr is not None:
        splits = tl.minimum(tl.maximum(tl.num_programs(0) // tiles_m, 1), tl.cdiv(N, BLOCK_N))
    for tile in range(tl.program_id(0), tiles_m * splits, tl.num_programs(0)):
        offs_m, split = arange64(tile // splits * BLOCK_M, BLOCK_M)[:, None], tile % splits
        acc = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
        for off_k in range(0, K, BLOCK_K):
            offs_k = off_k + tl.arange(0, BLOCK_K)
            x = tl.load(x_ptr + offs_m * K + offs_k, (offs_m < M) & (offs_k < K), 0)
            first = _load_factor(first_ptr, offs_k[:, None], offs_r[None, :], K, R, IS_FORWARD)
            acc = tl.dot(x, first.to(dtype), acc)
        xa = acc.to(dtype)
        tl.store(xa_ptr + offs_m * R + offs_r, xa, (offs_m < M) & (offs_r < R) & (split == 0))
        if out_ptr is not None:
            for off_n in tl.range(split * BLOCK_N, N, splits * BLOCK_N, num_stages=3):
                offs_n = (tl.multiple_of(off_n, BLOCK_N) + tl.arange(0, BLOCK_N))[None, :]
                out_ptrs, mask = out_ptr + offs_m * N + offs_n, (offs_m < M) & (offs_n < N)
                second = _load_factor(second_ptr, offs_n, offs_r[:, None], N, R, not IS_FORWARD)
                out = scale * tl.dot(xa, second.to(dtype))
                if ACCUMULATE:
                    out += tl.load(out_ptrs, mask, 0)
                tl.store(out_ptrs, out, mask)


@triton.jit
def _load_factor(
    lora_ptr: tl.tensor,
    offs_n: tl.tensor,
    offs_r: tl.tensor,
    N: tl.tensor,
    R: tl.constexpr,
    IS_A: tl.constexpr,
) -> tl.tensor:
    at = offs_r * N + offs_n if IS_A else offs_n * R + offs_r
    return tl.load(lora_ptr + at, (offs_n < N) & (offs_r < R), 0)


@triton.jit(do_not_specialize=["M"])
def wgrads(
    dlora_a_ptr: tl.tensor,
    dlora_b_ptr: tl.tensor,
    x_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    xa_ptr: tl.tensor,
    dxa_ptr: tl.tensor,
    scale: tl.float32,
    M: tl.int32,
    K: tl.int32,
    N: tl.int32,
    R: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """`scale * dxa.T @ x` and `scale * grad.T @ xa`. One program sums over all rows, in order."""
    tiles_a = tl.cdiv(K, BLOCK_N)
    for tile in range(tl.program_id(0), tiles_a + tl.cdiv(N, BLOCK_N), tl.num_programs(0)):
        offs_r = tl.arange(0, BLOCK_K)
        if tile < tiles_a:
            offs_k = tile * BLOCK_N + tl.arange(0, BLOCK_N)
            acc = scale * _sum_rows(x_ptr, dxa_ptr, offs_k, offs_r, M, K, R, BLOCK_M)
            mask = (offs_k[:, None] < K) & (offs_r < R)
            tl.store(dlora_a_ptr + offs_k[:, None] + offs_r * K, acc, mask)
        else:
            offs_n = (tile - tiles_a) * BLOCK_N + tl.arange(0, BLOCK_N)
            acc = scale * _sum_rows(grad_ptr, xa_ptr, offs_n, offs_r, M, N, R, BLOCK_M)
            mask = (offs_n[:, None] < N) & (offs_r < R)
            tl.store(dlora_b_ptr + offs_n[:, None] * R + offs_r, acc, mask)


@triton.jit
def _sum_rows(
    wide_ptr: tl.tensor,
    xa_ptr: tl.tensor,
    offs_n: tl.tensor,
    offs_r: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    R: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tensor:
    """`wide[:, offs_n].T @ xa`."""
    acc = tl.zeros((offs_n.shape[0], offs_r.shape[0]), tl.float32)
    for off_m in range(0, M, BLOCK_M):
        offs_m = arange64(off_m, BLOCK_M)[:, None]
        wide = tl.load(wide_ptr + offs_m * N + offs_n, (offs_m < M) & (offs_n < N), 0)
        xa = tl.load(xa_ptr + offs_m * R + offs_r, (offs_m < M) & (offs_r < R), 0)
        acc = tl.dot(wide.T, xa, acc)
    return acc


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
        b = _load_factor(lora_ptr, offs_n, offs_r[:, None], N, R, not IS_B)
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
