"""The grouped GEMM, for fprop and dgrad: with TMA on Hopper, and with masked loads anywhere."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from compat._backends.kernels import configs, loaders
from compat._backends.kernels.configs import TileConfig
from compat._backends.kernels.epilogues import add_bias
from compat._backends.kernels.launch import Repeat, launch
from compat._backends.kernels.loaders import arange64, split_halves, store_ragged, zero_unused_rows
from compat._backends.kernels.scheduler import block_e, count_tiles, find_group, group_rows, swizzle
from compat._backends.layout import is_transposed
from compat._backends.problem import Problem


class Gemm(NamedTuple):
    """`out = x @ weight + bias` by group, with zeros past the last offset."""

    x: Tensor  # [M,K], each row contiguous
    weight: Tensor  # [E,K,N], of any strides
    offs: Tensor  # [E]
    bias: Tensor | None  # [E,N]
    out: Tensor  # [M,N]

    def launch(self) -> Repeat:
        problem = Problem.of(self.x, len(self.weight), self.out.shape[1])
        stored = self.weight.mT if is_transposed(self.weight) else self.weight
        access = configs.access_for(problem, self.x, stored, self.out)
        return self.launch_with(configs.for_gemm(problem, access), tma=access == "tma")

    def launch_with(self, config: TileConfig, tma: bool) -> Repeat:
        x, weight, offs, bias, out = self
        M, (E, K, N) = len(x), weight.shape
        if not tma:
            strides, precision = (x.stride(0), *weight.stride()), configs.input_precision(x.dtype)
            constants = (M, E, K, N, *strides, precision, block_e(E))
            return launch(_gemm_kernel, config, x.device, self, *constants)
        if k_last := is_transposed(weight):
            weight_desc = loaders.descriptor(weight.mT, 1, config.block_n, config.block_k)
        else:
            weight_desc = loaders.descriptor(weight, 1, config.block_k, config.block_n)
        x_desc = loaders.descriptor(x, config.block_m, config.block_k)
        out_desc = loaders.ragged_descriptor(out, config.block_m, config.block_n // 2)
        operands = (x_desc, weight_desc, out_desc, out, bias, offs)
        constants = (M, E, K, N, k_last, block_e(E))
        repeat = launch(_gemm_tma_kernel, config, x.device, operands, *constants)
        return lambda x, weight, offs, bias, out: repeat(x, weight, out, out, bias, offs)


@triton.jit(do_not_specialize=["M", "E"])
def _gemm_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    offs_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    M: tl.int32,
    E: tl.int32,
    K: tl.tensor,
    N: tl.tensor,
    stride_xm: tl.tensor,
    stride_we: tl.tensor,
    stride_wk: tl.tensor,
    stride_wn: tl.tensor,
    PRECISION: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    counts, ends = count_tiles(offs_ptr, E, M, N, BLOCK_E, BLOCK_M, BLOCK_N)
    for tile in range(tl.program_id(0), tl.sum(counts, 0), tl.num_programs(0)):
        group, local_tile = find_group(tile, counts, ends)
        start, size = group_rows(offs_ptr, group, E, M)
        off_m, off_n = swizzle(local_tile, size, N, BLOCK_M, BLOCK_N)
        offs_m = arange64(start + off_m, BLOCK_M)[:, None]
        offs_n = arange64(off_n, BLOCK_N)[None, :]
        mask_m, mask_n = offs_m < start + size, offs_n < N
        offs_k = tl.arange(0, BLOCK_K)
        a_ptrs = x_ptr + offs_m * stride_xm + offs_k[None, :]
        b_ptrs = weight_ptr + group.to(tl.int64) * stride_we + offs_n * stride_wn
        b_ptrs += offs_k[:, None].to(tl.int64) * stride_wk
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for off_k in range(0, K, BLOCK_K):
            a = tl.load(a_ptrs, mask_m & (offs_k[None, :] < K - off_k), 0)
            b = tl.load(b_ptrs, mask_n & (offs_k[:, None] < K - off_k), 0)
            acc = tl.dot(a, b, acc, input_precision=PRECISION)
            a_ptrs += BLOCK_K
            b_ptrs += BLOCK_K * tl.cast(stride_wk, tl.int64)
        acc = add_bias(acc, bias_ptr, group, off_n, N)
        tl.store(out_ptr + offs_m * N + offs_n, acc, mask_m & mask_n)
    zero_unused_rows(out_ptr, offs_ptr, E, M, N)


@triton.jit(do_not_specialize=["M", "E", "K", "N"])
def _gemm_tma_kernel(
    x_desc: tl.tensor_descriptor,
    weight_desc: tl.tensor_descriptor,
    out_desc: tl.tensor_descriptor,
    out_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    offs_ptr: tl.tensor,
    M: tl.int32,
    E: tl.int32,
    K: tl.int32,
    N: tl.int32,
    K_LAST: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    counts, ends = count_tiles(offs_ptr, E, M, N, BLOCK_E, BLOCK_M, BLOCK_N)
    tl.assume(K > 0)
    # Flattened, the next tile's loads start while this one is being stored.
    for tile in tl.range(tl.program_id(0), tl.sum(counts, 0), tl.num_programs(0), flatten=True):
        group, local_tile = find_group(tile, counts, ends)
        start, size = group_rows(offs_ptr, group, E, M)
        off_m, off_n = swizzle(local_tile, size, N, BLOCK_M, BLOCK_N)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for off_k in range(0, K, BLOCK_K):
            if K_LAST:
                b = weight_desc.load([group, off_n, off_k]).reshape(BLOCK_N, BLOCK_K).T
            else:
                b = weight_desc.load([group, off_k, off_n]).reshape(BLOCK_K, BLOCK_N)
            # Rows of the next group may be read here; the ragged store drops their results.
            acc = tl.dot(x_desc.load([start + off_m, off_k]), b, acc)
        left, right = split_halves(add_bias(acc, bias_ptr, group, off_n, N).to(out_desc.dtype))
        store_ragged(out_desc, start, size, [off_m, off_n], left)
        store_ragged(out_desc, start, size, [off_m, off_n + BLOCK_N // 2], right)
    zero_unused_rows(out_ptr, offs_ptr, E, M, N)
