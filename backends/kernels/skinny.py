"""LoRA's grouped GEMMs, which have one side as narrow as a rank. They are bound by memory.

They have main loops of their own, on many small programs, and do more in each pass over the wide
operand: they permute it, or take a dgrad with the wgrad.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from compat._backends import problem
from compat._backends.kernels import configs
from compat._backends.kernels.launch import Launch
from compat._backends.kernels.loaders import (
    load_rows,
    load_weight,
    open_rows,
    open_weight,
    store_rows,
    store_weight,
)
from compat._backends.kernels.mainloops import finished
from compat._backends.kernels.operands import Layout
from compat._backends.kernels.scheduler import block_e, count_tiles, find_group, group_rows
from compat._registry.kernel_support import triton_overwrites_running_operands


class SkinnyGemm:
    """`xa = scale * x[token_ids] @ lora_a` by group."""

    def __init__(self, device: torch.device, lora_a: Layout) -> None:
        E, K, R = lora_a[:3]
        config = configs.for_rank(configs.SKINNY_GEMM, R, problem.gpu_at(device))
        sizes = {"E": E, "K": K, "R": R, "strides": lora_a.strides, "BLOCK_E": block_e(E)}
        sizes["MUST_WAIT"] = triton_overwrites_running_operands()
        self._launch, self._rank = Launch(_skinny_gemm_kernel, config, device, None, **sizes), R

    def __call__(
        self,
        x: Tensor,  # [T,K], or [M,K] without `token_ids`
        token_ids: Tensor | None,  # [M]
        lora_a: Tensor,  # [E,K,R]
        offs: Tensor,  # [E]
        scale: float,
        permuted: Tensor | None = None,  # [M,K]: gets `x[token_ids]`
    ) -> Tensor:
        M = (x if token_ids is None else token_ids).shape[0]
        xa = x.new_empty(M, self._rank)
        self._launch(x, token_ids, lora_a, offs, permuted, xa, scale, M)
        return xa


class SkinnyWgrad:
    """`out[e] = wide[token_ids].T @ narrow` over the rows of each group e, in this layout.

    `with_dgrad` plans it to be given `lora_b`, in the same layout. The same pass then also gives
    partial sums of `wide[token_ids] @ lora_b`: one for each of `splits` runs of columns.
    """

    def __init__(self, device: torch.device, out: Layout, *, with_dgrad: bool = False) -> None:
        E, N, R = out[:3]
        config = configs.for_rank(
            configs.SKINNY_WGRAD_AND_DGRAD if with_dgrad else configs.SKINNY_WGRAD,
            R,
            problem.gpu_at(device),
        )
        sizes = {"E": E, "N": N, "R": R, "strides": out.strides}
        self._launch = Launch(_skinny_wgrad_kernel, config, device, None, **sizes)
        self.splits = triton.cdiv(N, config.block_m)

    def __call__(
        self,
        wide: Tensor,  # [T,N], or [M,N] without `token_ids`
        token_ids: Tensor | None,  # [M]
        narrow: Tensor,  # [M,R]
        offs: Tensor,  # [E]
        out: Tensor,  # [E,N,R]
        lora_b: Tensor | None = None,  # [E,N,R]
        partials: Tensor | None = None,  # [splits,M,R] in FP32
    ) -> Tensor:
        self._launch(wide, token_ids, narrow, offs, out, lora_b, partials, narrow.shape[0])
        return out


@triton.jit(do_not_specialize=["M", "E"], do_not_specialize_on_alignment=["offs_ptr"])
def _skinny_gemm_kernel(
    x_ptr: tl.tensor,
    token_ids_ptr: tl.tensor,
    lora_a_ptr: tl.tensor,
    offs_ptr: tl.tensor,
    permuted_ptr: tl.tensor,
    xa_ptr: tl.tensor,
    scale: tl.float32,
    M: tl.int32,
    E: tl.int32,
    K: tl.int32,
    R: tl.int32,
    strides: tl.tuple,
    MUST_WAIT: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    counts, ends = count_tiles(offs_ptr, E, M, R, BLOCK_E, BLOCK_M, BLOCK_N)
    tiles_r = tl.cdiv(R, BLOCK_N)
    for tile in range(tl.program_id(0), tl.sum(counts, 0), tl.num_programs(0)):
        group, local_tile = find_group(tile, counts, ends)
        start, size = group_rows(offs_ptr, group, E, M)
        rows, off_r = (start, size, local_tile // tiles_r * BLOCK_M), local_tile % tiles_r * BLOCK_N
        x = open_rows(x_ptr, token_ids_ptr, rows, K, BLOCK_M)
        lora_a = open_weight(lora_a_ptr, None, group, (off_r, R), strides, BLOCK_N)
        if permuted_ptr is not None:  # by the first tile of these rows
            own = (start, tl.where(off_r == 0, size, 0), rows[2])
            permuted = open_rows(permuted_ptr, None, own, K, BLOCK_M)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for off_k in range(0, K, BLOCK_K):
            a = load_rows(x, off_k, K, BLOCK_K)
            acc = tl.dot(a, load_weight(lora_a, off_k, K, BLOCK_K, False), acc)
            if permuted_ptr is not None:
                store_rows(permuted, a, off_k, K)
                if MUST_WAIT:
                    acc = finished(acc)
        store_rows(open_rows(xa_ptr, None, rows, R, BLOCK_M), acc * scale, off_r, R)


@triton.jit(do_not_specialize=["M", "E"], do_not_specialize_on_alignment=["offs_ptr"])
def _skinny_wgrad_kernel(
    wide_ptr: tl.tensor,
    token_ids_ptr: tl.tensor,
    narrow_ptr: tl.tensor,
    offs_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lora_b_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    M: tl.int32,
    E: tl.int32,
    N: tl.int32,
    R: tl.int32,
    strides: tl.tuple,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    tiles_r = tl.cdiv(R, BLOCK_N)
    tiles_per_group = tl.cdiv(N, BLOCK_M) * tiles_r
    for tile in range(tl.program_id(0), E * tiles_per_group, tl.num_programs(0)):
        group = tl.cast(tile // tiles_per_group, tl.int32)
        start, size = group_rows(offs_ptr, group, E, M)
        split = tl.cast(tile % tiles_per_group // tiles_r, tl.int32)
        off_n, off_r = split * BLOCK_M, tl.cast(tile % tiles_r * BLOCK_N, tl.int32)
        if lora_b_ptr is not None:
            matrix = open_weight(lora_b_ptr, None, group, (off_r, R), strides, BLOCK_N)
            lora_b = load_weight(matrix, off_n, N, BLOCK_M, False)
            partial_ptr = partials_ptr + split.to(tl.int64) * M * R
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for off_k in range(0, size, BLOCK_K):
            rows = (start, size, off_k)
            a = load_rows(open_rows(wide_ptr, token_ids_ptr, rows, N, BLOCK_K), off_n, N, BLOCK_M)
            b = load_rows(open_rows(narrow_ptr, None, rows, R, BLOCK_K), off_r, R, BLOCK_N)
            if lora_b_ptr is not None:
                store_rows(
                    open_rows(partial_ptr, None, rows, R, BLOCK_K), tl.dot(a, lora_b), off_r, R
                )
            acc = tl.dot(a.T, b, acc)
        matrix = open_weight(out_ptr, None, group, (off_r, R), strides, BLOCK_N)
        store_weight(matrix, acc, off_n, N, False)
