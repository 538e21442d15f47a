"""Sorts tokens by expert, and moves rows into that order (permute) and back (unpermute).

A slot is one of a token's top-k, numbered `token * top_k + j`, so there are M = T * top_k. Each has
a row in the sorted order, or row -1 if its id names no expert here. The results are deterministic.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from compat._backends.kernels import configs
from compat._backends.kernels.launch import Launch
from compat._backends.kernels.loaders import arange64
from compat._backends.kernels.scheduler import block_e

_COUNTS_AT_ONCE = 2**13


class Routing(NamedTuple):
    offs: Tensor  # [E]
    probs: Tensor | None  # [M]: each row's router weight
    row_ids: Tensor | None = None  # [T,top_k]: each slot's row. None if the rows came sorted
    token_ids: Tensor | None = None  # [M]: each row's token


class Sort:
    """A stable counting sort. Each program counts a run of slots, and then places that run."""

    def __init__(self, device: torch.device, experts: int, top_k: int) -> None:
        bins = block_e(experts)
        sizes = {"E": experts, "TOP_K": top_k, "BLOCK_E": bins, "BLOCK_M": _COUNTS_AT_ONCE // bins}
        self._count = Launch(_histogram_kernel, configs.SORT, device, None, **sizes)
        self._place = Launch(_sort_kernel, configs.SORT, device, None, **sizes)
        self._experts, self._counts = experts, self._count.programs * bins

    def __call__(self, topk_ids: Tensor, topk_weights: Tensor) -> Routing:
        M, offs = topk_ids.numel(), topk_ids.new_empty(self._experts, dtype=torch.int32)
        counts, probs = offs.new_empty(self._counts), topk_weights.new_empty(M)
        routing = Routing(offs, probs, offs.new_empty(*topk_ids.shape), offs.new_empty(M))
        self._count(topk_ids, counts, M)
        self._place(topk_ids, topk_weights, counts, *routing, M)
        return routing


class Permute:
    """Copies each token to its rows, or with `unpermute` gives each token the sum of its rows."""

    def __init__(self, device: torch.device, n: int, top_k: int, unpermute: bool) -> None:
        config = configs.PERMUTE
        self._launch = Launch(
            _permute_kernel, config, device, N=n, UNPERMUTE=unpermute, TOP_K=top_k
        )
        self._n, self._rows_per_token = n, 1 if unpermute else top_k

    def __call__(self, source: Tensor, row_ids: Tensor) -> Tensor:
        tokens = row_ids.shape[0]
        out = source.new_empty(tokens * self._rows_per_token, self._n)
        self._launch(source, row_ids, out, tokens)
        return out


class SumPartials:
    """`out = scale * partials.sum(0)`, in a fixed order, with zeros for rows in no group.

    `partials` is `[splits,M,width]`. With `row_ids`, `out` is in the order of the slots.
    """

    def __init__(self, device: torch.device, experts: int, width: int) -> None:
        self._launch = Launch(_sum_partials_kernel, configs.SUM, device, E=experts, WIDTH=width)

    def __call__(
        self,
        partials: Tensor,
        offs: Tensor,
        row_ids: Tensor | None,
        out: Tensor,
        scale: float = 1.0,
    ) -> Tensor:
        self._launch(partials, offs, row_ids, out, scale, *partials.shape[:2])
        return out


@triton.jit
def _run_of_slots(M: tl.tensor, BLOCK_N: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where this program's slots begin and end, and how many programs have any."""
    length = tl.cdiv(M, tl.num_programs(0) * BLOCK_N) * BLOCK_N
    begin = tl.program_id(0) * length
    return begin, tl.minimum(begin + length, M), tl.cdiv(M, length)


@triton.jit
def _load_ids(
    topk_ids_ptr: tl.tensor, slots: tl.tensor, M: tl.tensor, E: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    ids = tl.load(topk_ids_ptr + slots, slots < M, -1)
    is_valid = (ids >= 0) & (ids < E)
    return tl.where(is_valid, ids, 0).to(tl.int32), is_valid


@triton.jit(do_not_specialize=["M", "E"], do_not_specialize_on_alignment=["topk_ids_ptr"])
def _histogram_kernel(
    topk_ids_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    M: tl.int32,
    E: tl.int32,
    BLOCK_E: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    begin, end, _ = _run_of_slots(M, BLOCK_N)
    counts = tl.zeros((BLOCK_E,), tl.int32)
    for first in range(begin, end, BLOCK_N):
        ids, is_valid = _load_ids(topk_ids_ptr, first + tl.arange(0, BLOCK_N), M, E)
        counts += tl.histogram(ids, BLOCK_E, is_valid)
    tl.store(counts_ptr + tl.program_id(0) * BLOCK_E + tl.arange(0, BLOCK_E), counts)


@triton.jit(
    do_not_specialize=["M", "E"],
    do_not_specialize_on_alignment=["topk_ids_ptr", "topk_weights_ptr"],
)
def _sort_kernel(
    topk_ids_ptr: tl.tensor,
    topk_weights_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    offs_ptr: tl.tensor,
    probs_ptr: tl.tensor,
    row_ids_ptr: tl.tensor,
    token_ids_ptr: tl.tensor,
    M: tl.int32,
    E: tl.int32,
    TOP_K: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    begin, end, programs = _run_of_slots(M, BLOCK_N)
    offs_e, offs_n = tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_N)
    totals, earlier = tl.zeros((BLOCK_E,), tl.int32), tl.zeros((BLOCK_E,), tl.int32)
    for first in range(0, programs, BLOCK_M):
        others = (first + tl.arange(0, BLOCK_M))[:, None]
        counts = tl.load(counts_ptr + others * BLOCK_E + offs_e[None, :], others < programs, 0)
        totals += tl.sum(counts, 0)
        earlier += tl.sum(tl.where(others < tl.program_id(0), counts, 0), 0)
    ends = tl.cumsum(totals, 0)
    if tl.program_id(0) == 0:
        tl.store(offs_ptr + offs_e, ends, offs_e < E)

    next_rows = ends - totals + earlier  # by expert
    for first in range(begin, end, BLOCK_N):
        slots = first + offs_n
        ids, is_valid = _load_ids(topk_ids_ptr, slots, M, E)
        probs = tl.load(topk_weights_ptr + slots, slots < M)
        is_ahead = (ids[:, None] == tl.where(is_valid, ids, -1)) & (offs_n < offs_n[:, None])
        rows = tl.gather(next_rows, ids, 0) + tl.sum(is_ahead.to(tl.int32), 1)
        tl.store(row_ids_ptr + slots, tl.where(is_valid, rows, -1), slots < M)
        tl.store(token_ids_ptr + rows, slots // TOP_K, is_valid)
        tl.store(probs_ptr + rows, probs, is_valid)
        next_rows += tl.histogram(ids, BLOCK_E, is_valid)


@triton.jit(do_not_specialize=["T"])
def _permute_kernel(
    source_ptr: tl.tensor,
    row_ids_ptr: tl.tensor,
    out_ptr: tl.tensor,
    T: tl.int32,
    N: tl.int32,
    UNPERMUTE: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    tiles_n = tl.cdiv(N, BLOCK_N)
    for tile in range(tl.program_id(0), tl.cdiv(T, BLOCK_M) * tiles_n, tl.num_programs(0)):
        offs_t = arange64(tile // tiles_n * BLOCK_M, BLOCK_M)[:, None]
        offs_n = arange64(tile % tiles_n * BLOCK_N, BLOCK_N)[None, :]
        at, mask = offs_t * N + offs_n, (offs_t < T) & (offs_n < N)
        acc = (
            tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            if UNPERMUTE
            else tl.load(source_ptr + at, mask)
        )
        for j in tl.static_range(TOP_K):
            row = tl.load(row_ids_ptr + offs_t * TOP_K + j, offs_t < T, -1).to(tl.int64)
            if UNPERMUTE:
                ptrs = source_ptr + row * N + offs_n
                acc += tl.load(ptrs, mask & (row >= 0), 0, eviction_policy="evict_first")
            else:
                tl.store(out_ptr + row * N + offs_n, acc, mask & (row >= 0))
        if UNPERMUTE:
            tl.store(out_ptr + at, acc, mask)


@triton.jit(do_not_specialize=["splits", "M", "E"], do_not_specialize_on_alignment=["offs_ptr"])
def _sum_partials_kernel(
    partials_ptr: tl.tensor,
    offs_ptr: tl.tensor,
    row_ids_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale: tl.float32,
    splits: tl.int32,
    M: tl.int32,
    E: tl.int32,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    size = tl.cast(M, tl.int64) * WIDTH
    used = tl.minimum(tl.load(offs_ptr + E - 1), M).to(tl.int64) * WIDTH
    for chunk in range(tl.program_id(0), tl.cdiv(size, BLOCK_N), tl.num_programs(0)):
        at = tl.cast(chunk, tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
        source = at if row_ids_ptr is None else tl.load(row_ids_ptr + at, at < size, -1)
        is_used = (source >= 0) & (source < used)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for first in range(0, splits, BLOCK_M):
            offs_s = arange64(first, BLOCK_M)[:, None]
            acc += tl.load(partials_ptr + offs_s * size + source, (offs_s < splits) & is_used, 0)
        tl.store(out_ptr + at, tl.sum(acc, 0) * scale, at < size)
