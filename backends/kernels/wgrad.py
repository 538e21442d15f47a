"""The grouped wgrad: with TMA on Hopper, and with masked loads anywhere.

Each group's output is `[K,N]`, so here `BLOCK_M` runs along K, and `BLOCK_K` along the rows.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from compat._backends.kernels import configs, loaders
from compat._backends.kernels.configs import TileConfig
from compat._backends.kernels.launch import Repeat, launch
from compat._backends.kernels.loaders import arange64, load_ragged, split_halves
from compat._backends.kernels.scheduler import block_e, group_rows, swizzle
from compat._backends.problem import Problem


class Wgrad(NamedTuple):
    """`out[e] = a[rows of e].T @ b[rows of e]`, with zeros for an empty group."""

    a: Tensor  # [M,K], each row contiguous
    b: Tensor  # [M,N], likewise
    offs: Tensor  # [E]
    out: Tensor  # [E,K,N]

    def launch(self) -> Repeat:
        problem = Problem.of(self.a, len(self.offs), self.b.shape[1])
        access = configs.access_for(problem, self.a, self.b, self.out)
        return self.launch_with(configs.for_wgrad(problem, access), tma=access == "tma")

    def launch_with(self, config: TileConfig, tma: bool) -> Repeat:
        a, b, offs, out = self
        M, (E, K, N) = len(a), out.shape
        if not tma:
            constants = (M, E, K, N, a.stride(0), b.stride(0), configs.input_precision(a.dtype))
            return launch(_wgrad_kernel, config, a.device, self, *constants)
        a_desc = loaders.ragged_descriptor(a, config.block_k, config.block_m)
        b_desc = loaders.ragged_descriptor(b, config.block_k, config.block_n)
        out_desc = loaders.descriptor(out, 1, config.block_m, config.block_n // 2)
        operands = (a_desc, b_desc, offs, out_desc)
        return launch(_wgrad_tma_kernel, config, a.device, operands, M, E, K, N, block_e(E))


@triton.jit(do_not_specialize=["M", "E"])
def _wgrad_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    offs_ptr: tl.tensor,
    out_ptr: tl.tensor,
    M: tl.int32,
    E: tl.int32,
    K: tl.tensor,
    N: tl.tensor,
    stride_a: tl.tensor,
    stride_b: tl.tensor,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    tiles_per_group = tl.cdiv(K, BLOCK_M) * tl.cdiv(N, BLOCK_N)
    for tile in range(tl.program_id(0), E * tiles_per_group, tl.num_programs(0)):
        group = tl.cast(tile // tiles_per_group, tl.int64)
        start, size = group_rows(offs_ptr, group, E, M)
        off_m, off_n = swizzle(tile % tiles_per_group, K, N, BLOCK_M, BLOCK_N)
        offs_m, offs_n = arange64(off_m, BLOCK_M)[:, None], arange64(off_n, BLOCK_N)[None, :]
        mask_m, mask_n = offs_m < K, offs_n < N
        offs_k = tl.arange(0, BLOCK_K)
        a_ptrs = a_ptr + arange64(start, BLOCK_K)[None, :] * stride_a + offs_m
        b_ptrs = b_ptr + arange64(start, BLOCK_K)[:, None] * stride_b + offs_n
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for off_k in range(0, size, BLOCK_K):
            a = tl.load(a_ptrs, mask_m & (offs_k[None, :] < size - off_k), 0)
            b = tl.load(b_ptrs, mask_n & (offs_k[:, None] < size - off_k), 0)
            acc = tl.dot(a, b, acc, input_precision=PRECISION)
            a_ptrs += BLOCK_K * tl.cast(stride_a, tl.int64)
            b_ptrs += BLOCK_K * tl.cast(stride_b, tl.int64)
        tl.store(out_ptr + (group * K + offs_m) * N + offs_n, acc, mask_m & mask_n)


@triton.jit(do_not_specialize=["M", "E", "K", "N"])
def _wgrad_tma_kernel(
    a_desc: tl.tensor_descriptor,
    b_desc: tl.tensor_descriptor,
    offs_ptr: tl.tensor,
    out_desc: tl.tensor_descriptor,
    M: tl.int32,
    E: tl.int32,
    K: tl.int32,
    N: tl.int32,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    HALF_N: tl.constexpr = BLOCK_N // 2
    # One loop over every K step of every tile, so that loads run ahead across tiles. Triton can
    # flatten the nest itself, but then counts the steps serially, which costs about 3%.
    pid, num_programs = tl.program_id(0), tl.num_programs(0)
    tiles_per_group = tl.cdiv(K, BLOCK_M) * tl.cdiv(N, BLOCK_N)
    offs_e = tl.arange(0, BLOCK_E)
    _, sizes = group_rows(offs_ptr, offs_e, E, M)
    # How many tiles this program has done before each group, and after it.
    before = tl.cdiv(tl.minimum(offs_e, E) * tiles_per_group - pid, num_programs)
    after = tl.cdiv(tl.minimum(offs_e + 1, E) * tiles_per_group - pid, num_programs)
    # An empty group takes one step, which loads zeros.
    steps = tl.sum((after - before) * tl.maximum(tl.cdiv(sizes, BLOCK_K), 1), 0)

    tile = pid - num_programs
    group, start, size, off_m, off_n, off_k = 0, 0, 0, 0, 0, 0
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for _step in range(steps):
        if off_k == 0:
            tile += num_programs
            group = tile // tiles_per_group
            start, size = group_rows(offs_ptr, group, E, M)
            off_m, off_n = swizzle(tile % tiles_per_group, K, N, BLOCK_M, BLOCK_N)
        a = load_ragged(a_desc, start, size, [off_k, off_m])
        b = load_ragged(b_desc, start, size, [off_k, off_n])
        acc = tl.dot(a.T, b, acc)
        is_last = off_k + BLOCK_K >= size
        off_k = tl.where(is_last, 0, off_k + BLOCK_K)
        if is_last:
            left, right = split_halves(acc.to(out_desc.dtype))
            out_desc.store([group, off_m, off_n], left.reshape(1, BLOCK_M, HALF_N))
            out_desc.store([group, off_m, off_n + HALF_N], right.reshape(1, BLOCK_M, HALF_N))
            acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
