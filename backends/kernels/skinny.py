"""LoRA's grouped GEMMs, which have one side as narrow as a rank. They are bound by memory."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from compat._backends.kernels.configs import SKINNY_GEMM, SKINNY_WGRAD, for_rank
from compat._backends.kernels.launch import Repeat, launch
from compat._backends.kernels.loaders import arange64, load_weight
from compat._backends.kernels.scheduler import block_e, count_tiles, find_group, group_rows
from compat._backends.problem import gpu_of


class SkinnyGemm(NamedTuple):
    """`xa = scale * x[token_ids] @ lora_a` by group. It can permute x in the same pass."""

    x: Tensor  # [T,K], or [M,K] without `token_ids`
    token_ids: Tensor | None  # [M]
    lora_a: Tensor  # [E,K,R], or [E,R,K] with `k_last`
    offs: Tensor  # [E]
    permuted: Tensor | None  # [M,K]: gets `x[token_ids]`
    xa: Tensor  # [M,R]

    def launch(self, k_last: bool, scale: float) -> Repeat:
        (M, R), E, K = self.xa.shape, len(self.offs), self.x.shape[1]
        config = for_rank(SKINNY_GEMM, R, gpu_of(self.x))
        constants = (M, E, K, R, scale, k_last, block_e(E))
        return launch(_skinny_gemm_kernel, config, self.x.device, self, *constants)


class SkinnyWgrad(NamedTuple):
    """`out[e] = wide[token_ids].T @ narrow` over the rows of each group e."""

    wide: Tensor  # [T,N], or [M,N] without `token_ids`
    token_ids: Tensor | None  # [M]
    narrow: Tensor  # [M,R]
    offs: Tensor  # [E]
    out: Tensor  # [E,R,N], or [E,N,R] with `rank_last`

    def launch(self, rank_last: bool) -> Repeat:
        (M, R), E, N = self.narrow.shape, len(self.offs), self.wide.shape[1]
        config = for_rank(SKINNY_WGRAD, R, gpu_of(self.wide))
        strides = (R, 1) if rank_last else (1, N)
        return launch(_skinny_wgrad_kernel, config, self.wide.device, self, M, E, N, R, *strides)


@triton.jit(do_not_specialize=["M", "E"])
def _skinny_gemm_kernel(
    x_ptr: tl.tensor,
    token_ids_ptr: tl.tensor,
    lora_a_ptr: tl.tensor,
    offs_ptr: tl.tensor,
    permuted_ptr: tl.tensor,
    xa_ptr: tl.tensor,
    M: tl.int32,
    E: tl.int32,
    K: tl.int32,
    R: tl.int32,
    scale: tl.float32,
    K_LAST: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    counts, ends = count_tiles(offs_ptr, E, M, R, BLOCK_E, BLOCK_M, BLOCK_N)
    for tile in range(tl.program_id(0), tl.sum(counts, 0), tl.num_programs(0)):
        group, local_tile = find_group(tile, counts, ends)
        start, size = group_rows(offs_ptr, group, E, M)
        tiles_r = tl.cdiv(R, BLOCK_N)
        offs_m = arange64(start + local_tile // tiles_r * BLOCK_M, BLOCK_M)
        offs_r = arange64(local_tile % tiles_r * BLOCK_N, BLOCK_N)
        mask_m, mask_r = offs_m < start + size, offs_r < R
        row_ptrs = x_ptr + _source_rows(token_ids_ptr, offs_m, mask_m)[:, None] * K
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for off_k in range(0, K, BLOCK_K):
            offs_k = arange64(off_k, BLOCK_K)
            mask = mask_m[:, None] & (offs_k[None, :] < K)
            a = tl.load(row_ptrs + offs_k[None, :], mask, 0)
            if permuted_ptr is not None:
                # Not `&`: Triton's interpreter broadcasts a scalar comparison as an integer.
                store_mask = tl.where(local_tile % tiles_r == 0, mask, False)
                tl.store(permuted_ptr + offs_m[:, None] * K + offs_k[None, :], a, store_mask)
            b = load_weight(lora_a_ptr, group, offs_k, offs_r, mask_r, K, R, K_LAST)
            acc = tl.dot(a, b, acc)
        at = offs_m[:, None] * R + offs_r[None, :]
        tl.store(xa_ptr + at, acc * scale, mask_m[:, None] & mask_r[None, :])


@triton.jit(do_not_specialize=["M", "E", "stride_n", "stride_r"])
def _skinny_wgrad_kernel(
    wide_ptr: tl.tensor,
    token_ids_ptr: tl.tensor,
    narrow_ptr: tl.tensor,
    offs_ptr: tl.tensor,
    out_ptr: tl.tensor,
    M: tl.int32,
    E: tl.int32,
    N: tl.int32,
    R: tl.int32,
    stride_n: tl.int32,
    stride_r: tl.int32,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    tiles_r = tl.cdiv(R, BLOCK_N)
    tiles_per_group = tl.cdiv(N, BLOCK_M) * tiles_r
    for tile in range(tl.program_id(0), E * tiles_per_group, tl.num_programs(0)):
        group = tl.cast(tile // tiles_per_group, tl.int64)
        start, size = group_rows(offs_ptr, group, E, M)
        offs_n = arange64(tile % tiles_per_group // tiles_r * BLOCK_M, BLOCK_M)
        offs_r = arange64(tile % tiles_r * BLOCK_N, BLOCK_N)
        mask_n, mask_r = offs_n < N, offs_r[None, :] < R
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for off_k in range(0, size, BLOCK_K):
            offs_m = arange64(start + off_k, BLOCK_K)
            mask_m = offs_m < start + size
            row_ptrs = wide_ptr + _source_rows(token_ids_ptr, offs_m, mask_m)[:, None] * N
            a = tl.load(row_ptrs + offs_n[None, :], mask_m[:, None] & mask_n[None, :], 0)
            at = offs_m[:, None] * R + offs_r[None, :]
            acc = tl.dot(a.T, tl.load(narrow_ptr + at, mask_m[:, None] & mask_r, 0), acc)
        at = group * N * R + offs_n[:, None] * stride_n + offs_r[None, :] * stride_r
        tl.store(out_ptr + at, acc, mask_n[:, None] & mask_r)


@triton.jit
def _source_rows(token_ids_ptr: tl.tensor, offs_m: tl.tensor, mask_m: tl.tensor) -> tl.tensor:
    if token_ids_ptr is not None:
        offs_m = tl.load(token_ids_ptr + offs_m, mask_m, 0).to(tl.int64)
    return offs_m
