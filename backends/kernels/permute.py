"""Sorts tokens by expert, and moves rows into that order (permute) and back (unpermute).

A slot is one of a token's top-k, numbered `token * top_k + j`, so there are M = T * top_k. Each has
a row in the sorted order, or row -1 if its id names no expert here. Nothing uses atomics.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from compat._backends.kernels.configs import PERMUTE, SORT
from compat._backends.kernels.launch import Repeat, launch
from compat._backends.kernels.loaders import arange64


class Sort(NamedTuple):
    """Sorts the slots by expert, stably, and writes the last four tensors."""

    topk_ids: Tensor  # [T,top_k]
    topk_weights: Tensor  # [T,top_k]
    offs: Tensor  # [E]
    row_ids: Tensor  # [T,top_k]: each slot's row
    token_ids: Tensor  # [M]: each row's token
    probs: Tensor  # [M]: each row's router weight

    def launch(self) -> Repeat:
        (T, top_k), E = self.topk_ids.shape, len(self.offs)
        return launch(_sort_kernel, SORT, self.offs.device, self, T * top_k, E, top_k)


class Permute(NamedTuple):
    """Copies each token to its rows, or with `unpermute` gives each token the sum of its rows.

    With a bias, that sum also gets `topk_weights * bias[topk_ids]` for each slot that has a row.
    """

    tokens: Tensor  # [T,N]
    row_ids: Tensor  # [T,top_k]
    rows: Tensor  # [M,N]
    bias: Tensor | None = None  # [E,N]
    topk_ids: Tensor | None = None  # [T,top_k]
    topk_weights: Tensor | None = None  # [T,top_k]

    def launch(self, unpermute: bool = False) -> Repeat:
        (T, N), top_k = self.tokens.shape, self.row_ids.shape[1]
        return launch(_permute_kernel, PERMUTE, self.rows.device, self, T, N, unpermute, top_k)


@triton.jit(do_not_specialize=["M", "E"])
def _sort_kernel(
    topk_ids_ptr: tl.tensor,
    topk_weights_ptr: tl.tensor,
    offs_ptr: tl.tensor,
    row_ids_ptr: tl.tensor,
    token_ids_ptr: tl.tensor,
    probs_ptr: tl.tensor,
    M: tl.int32,
    E: tl.int32,
    TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # Each expert's program reads all slots twice, so that programs need not communicate.
    for expert in range(tl.program_id(0), E, tl.num_programs(0)):
        earlier = tl.zeros((BLOCK_N,), tl.int32)
        for first in range(0, M, BLOCK_N):
            slots = first + tl.arange(0, BLOCK_N)
            ids = tl.load(topk_ids_ptr + slots, slots < M, -1)
            earlier += ((ids >= 0) & (ids < expert)).to(tl.int32)
        end = tl.sum(earlier, 0)
        for first in range(0, M, BLOCK_N):
            slots = first + tl.arange(0, BLOCK_N)
            ids = tl.load(topk_ids_ptr + slots, slots < M, -1)
            is_own = ids == expert
            rows = end + tl.cumsum(is_own.to(tl.int32), 0) - 1
            has_no_expert = ((ids < 0) | (ids >= E)) & (slots < M) & (expert == 0)
            tl.store(row_ids_ptr + slots, tl.where(is_own, rows, -1), is_own | has_no_expert)
            tl.store(token_ids_ptr + rows, slots // TOP_K, is_own)
            tl.store(probs_ptr + rows, tl.load(topk_weights_ptr + slots, is_own), is_own)
            end += tl.sum(is_own.to(tl.int32), 0)
        tl.store(offs_ptr + expert, end)


@triton.jit(do_not_specialize=["T"])
def _permute_kernel(
    tokens_ptr: tl.tensor,
    row_ids_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    topk_ids_ptr: tl.tensor,
    topk_weights_ptr: tl.tensor,
    T: tl.int32,
    N: tl.int32,
    UNPERMUTE: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    tiles_n = tl.cdiv(N, BLOCK_N)
    for tile in range(tl.program_id(0), tl.cdiv(T, BLOCK_M) * tiles_n, tl.num_programs(0)):
        offs_t = arange64(tile // tiles_n * BLOCK_M, BLOCK_M)[:, None]
        offs_n = arange64(tile % tiles_n * BLOCK_N, BLOCK_N)[None, :]
        token_ptrs, mask = tokens_ptr + offs_t * N + offs_n, (offs_t < T) & (offs_n < N)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32) if UNPERMUTE else tl.load(token_ptrs, mask)
        for j in tl.static_range(TOP_K):
            row = tl.load(row_ids_ptr + offs_t * TOP_K + j, offs_t < T, -1).to(tl.int64)
            if UNPERMUTE:
                acc += tl.load(rows_ptr + row * N + offs_n, mask & (row >= 0), 0)
                if bias_ptr is not None:
                    expert = tl.load(topk_ids_ptr + offs_t * TOP_K + j, row >= 0, 0).to(tl.int64)
                    prob = tl.load(topk_weights_ptr + offs_t * TOP_K + j, row >= 0, 0)
                    prob = prob.to(tl.float32)
                    acc += prob * tl.load(bias_ptr + expert * N + offs_n, mask & (row >= 0), 0)
            else:
                tl.store(rows_ptr + row * N + offs_n, acc, mask & (row >= 0))
        if UNPERMUTE:
            tl.store(token_ptrs, acc, mask)
