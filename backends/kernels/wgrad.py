"""The K-grouped GEMM, which does every wgrad.

Each group's output is `[K,N]`, so here `BLOCK_M` runs along K, and `BLOCK_K` along the rows.
"""

from functools import cache, partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from compat._backends import problem
from compat._backends.kernels import configs
from compat._backends.kernels.launch import Launch
from compat._backends.kernels.loaders import (
    load_rows,
    open_rows,
    open_weight,
    store_weight,
    subtile,
)
from compat._backends.kernels.operands import (
    Layout,
    Weight,
    access_for,
    rows_descriptor,
    weight_descriptor,
)
from compat._backends.kernels.scheduler import (
    block_e,
    group_rows,
    nth_tile,
    rank_groups,
    swizzle,
    tiles_before,
)


class Wgrad:
    """`out[e] = a[rows of e].T @ b[rows of e]`, planned for these layouts and any number of rows.

    An empty group gives zeros. `out` may be in FP32, and with `accumulates` is added to.
    """

    def __init__(
        self, device: torch.device, a: Layout, b: Layout, out: Layout, *, accumulates: bool = False
    ) -> None:
        # The same GEMM, but added to matrices of a given layout.
        self.accumulating = cache(partial(Wgrad, device, a, b, accumulates=True))
        self._swaps = out.k_last
        if self._swaps:  # as the transpose, whose rows are contiguous
            a, b, out = b, a, out.mT
        gpu, itemsize = problem.gpu_at(device), a.dtype.itemsize
        access = access_for(gpu, a, b, out)
        config = configs.choose(gpu, configs.Variant("wgrad", access, itemsize, out.k, out.n))
        epilogue_n = min(config.epilogue_n * itemsize // out.dtype.itemsize, config.block_n)
        descriptors: dict[str, Any] = {}
        if access == "tma":
            descriptors = {
                "a": rows_descriptor(a, config.block_k, config.block_m),
                "b": rows_descriptor(b, config.block_k, config.block_n),
                "out": weight_descriptor(out, config.block_m, epilogue_n),
            }
        self._launch = Launch(
            _wgrad_kernel,
            config,
            device,
            descriptors,
            E=out.groups,
            K=out.k,
            N=out.n,
            stride_a=a.strides[1],
            stride_b=b.strides[1],
            out_strides=out.strides,
            ACCUMULATE=accumulates,
            ALIGNED=out.is_aligned,
            PRECISION=configs.input_precision(a.dtype),
            FLATTEN=access == "tma",
            BLOCK_E=block_e(out.groups),
            EPILOGUE_N=epilogue_n,
        )

    def __call__(self, a: Tensor, b: Tensor, offs: Tensor, out: Weight) -> None:
        if self._swaps:
            a, b = b, a
        self._launch(a, b, offs, out.data, out.table, a.shape[0])


@triton.jit(do_not_specialize=["M", "E"], do_not_specialize_on_alignment=["offs_ptr"])
def _wgrad_kernel(
    a: tl.tensor,
    b: tl.tensor,
    offs_ptr: tl.tensor,
    out: tl.tensor,
    table_ptr: tl.tensor,
    M: tl.int32,
    E: tl.int32,
    K: tl.int32,
    N: tl.int32,
    stride_a: tl.tensor,
    stride_b: tl.tensor,
    out_strides: tl.tuple,
    ACCUMULATE: tl.constexpr,
    ALIGNED: tl.constexpr,
    PRECISION: tl.constexpr,
    FLATTEN: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EPILOGUE_N: tl.constexpr,
) -> None:
    tiles_per_group = tl.cdiv(K, BLOCK_M) * tl.cdiv(N, BLOCK_N)
    _, sizes = group_rows(offs_ptr, tl.arange(0, BLOCK_E), E, M)
    ranks = rank_groups(sizes)
    schedule = (offs_ptr, ranks, tiles_per_group, M, E, K, N)
    inputs = (a, b, stride_a, stride_b, K, N)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    if FLATTEN:
        # One loop over every K step of every tile, so that loads run ahead across tiles. Triton can
        # flatten the nest itself, but then counts the steps serially, which costs about 3%.
        before = tiles_before(tl.minimum(ranks, E) * tiles_per_group)
        after = tiles_before(tl.minimum(ranks + 1, E) * tiles_per_group)
        # An empty group takes one step, which loads zeros.
        steps = tl.sum((after - before) * tl.maximum(tl.cdiv(sizes, BLOCK_K), 1), 0)
        wave, group, start, size, off_m, off_n, off_k = 0, 0, 0, 0, 0, 0, 0
        for _step in range(steps):
            if off_k == 0:
                group, start, size, off_m, off_n = _locate(wave, schedule, BLOCK_M, BLOCK_N)
                wave += 1
            acc = _add_rows(acc, inputs, (start, size, off_k), off_m, off_n, PRECISION, BLOCK_K)
            is_last = off_k + BLOCK_K >= size
            off_k = tl.where(is_last, 0, off_k + BLOCK_K)
            if is_last:
                at = (group, off_m, off_n, K, N)
                _store(acc, out, table_ptr, out_strides, at, ACCUMULATE, ALIGNED, EPILOGUE_N)
                acc = tl.zeros_like(acc)
    else:
        for wave in range(tiles_before(E * tiles_per_group)):
            group, start, size, off_m, off_n = _locate(wave, schedule, BLOCK_M, BLOCK_N)
            acc = tl.zeros_like(acc)
            for off_k in range(0, size, BLOCK_K):
                acc = _add_rows(acc, inputs, (start, size, off_k), off_m, off_n, PRECISION, BLOCK_K)
            at = (group, off_m, off_n, K, N)
            _store(acc, out, table_ptr, out_strides, at, ACCUMULATE, ALIGNED, EPILOGUE_N)


@triton.jit
def _locate(
    wave: tl.tensor, schedule: tl.tuple, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """The group of this program's tile in a wave, that group's rows, and the tile's corner."""
    offs_ptr, ranks, tiles_per_group, M, E, K, N = schedule
    tile = nth_tile(wave)
    group = tl.sum(tl.where(ranks == tile // tiles_per_group, tl.arange(0, ranks.shape[0]), 0), 0)
    start, size = group_rows(offs_ptr, group, E, M)
    off_m, off_n = swizzle(tile % tiles_per_group, K, N, BLOCK_M, BLOCK_N)
    return group, start, size, off_m, off_n


@triton.jit
def _add_rows(
    acc: tl.tensor,
    inputs: tl.tuple,
    rows: tl.tuple,
    off_m: tl.tensor,
    off_n: tl.tensor,
    PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    a, b, stride_a, stride_b, K, N = inputs
    left = load_rows(open_rows(a, None, rows, stride_a, BLOCK_K), off_m, K, acc.shape[0])
    right = load_rows(open_rows(b, None, rows, stride_b, BLOCK_K), off_n, N, acc.shape[1])
    return tl.dot(left.T, right, acc, input_precision=PRECISION)


@triton.jit
def _store(
    acc: tl.tensor,
    out: tl.tensor,
    table_ptr: tl.tensor,
    strides: tl.tuple,
    at: tl.tuple,
    ACCUMULATE: tl.constexpr,
    ALIGNED: tl.constexpr,
    EPILOGUE_N: tl.constexpr,
) -> None:
    group, off_m, off_n, K, N = at
    for first in tl.static_range(0, acc.shape[1], EPILOGUE_N):
        columns = (off_n + first, N)
        matrix = open_weight(out, table_ptr, group, columns, strides, EPILOGUE_N, ALIGNED)
        store_weight(matrix, subtile(acc, first, EPILOGUE_N), off_m, K, ACCUMULATE)
