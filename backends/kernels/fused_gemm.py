"""The MoE block's grouped GEMM, with LoRA in the same accumulator and an activation epilogue."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from compat._backends.activations import Activation
from compat._backends.kernels import loaders
from compat._backends.kernels.configs import TileConfig
from compat._backends.kernels.epilogues import activate, glu
from compat._backends.kernels.launch import Repeat, launch, programs
from compat._backends.kernels.loaders import arange64, load_weight, split_halves, store_tile
from compat._backends.kernels.scheduler import block_e, count_tiles, find_group, group_rows, swizzle

# Programs share their operands in L2 only while they keep in step. Over a long launch they drift
# apart, and read three times as much from memory; a new launch lines them up again.
_K_PER_LAUNCH = 60_000  # summed over one program's tiles; under a millisecond on an H100
_NO_ACTIVATION = (None, "none", None, None, None)  # in place of an `Activation`'s fields


class FusedGemm(NamedTuple):
    """`preact = x @ weight + xa @ lora_b + bias` by group, and `out = activation(preact) * probs`.

    With no activation, `out` is the sum itself. Rows past the last offset are not written.
    """

    x: Tensor  # [M,K]
    weight: Tensor  # [E,K,N], or [E,N,K] with `k_last`
    xa: Tensor | None  # [M,R]
    lora_b: Tensor | None  # [E,R,N], or [E,N,R] with `k_last`
    bias: Tensor | None  # [E,N]
    offs: Tensor  # [E]
    probs: Tensor | None  # [M]; only with an activation
    out: Tensor  # [M,N], or [M,N/2] if the activation is gated
    preact: Tensor | None = None  # [M,N]; if gate and up are halves, a view of the left half
    preact_up: Tensor | None = None  # and of the right half

    def launch(
        self, k_last: bool, config: TileConfig, tma: bool, activation: Activation | None = None
    ) -> Repeat:
        (M, K), E, device = self.x.shape, len(self.weight), self.x.device
        N, R = self.weight.shape[1 if k_last else 2], 0 if self.xa is None else self.xa.shape[1]
        in_halves = activation is not None and activation.pairing == "halves"
        operands = self._as_descriptors(k_last, in_halves, config) if tma else self
        flags = (k_last, tma, *(activation or _NO_ACTIVATION), block_e(E))
        repeats = [
            launch(_fused_gemm_kernel, config, device, operands, M, E, K, N, R, begin, end, *flags)
            for begin, end in _tile_ranges(M, E, K, N, config, programs(config, device))
        ]

        def repeat_all(*tensors: Tensor | None) -> None:
            for repeat in repeats:
                repeat(*tensors)

        return repeat_all

    def _as_descriptors(self, k_last: bool, in_halves: bool, config: TileConfig) -> "FusedGemm":
        block_m, block_n, block_k = config.block_m, config.block_n, config.block_k

        def weight_descriptor(weight: Tensor | None) -> Any:
            if weight is not None and in_halves:  # one load takes the same columns of gate and up
                weight = weight.unflatten(1 if k_last else 2, (2, -1))
            columns = (2, block_n // 2) if in_halves else (block_n,)
            block = (*columns, block_k) if k_last else (block_k, *columns)
            return loaders.descriptor(weight, 1, *block)

        return self._replace(
            x=loaders.descriptor(self.x, block_m, block_k),
            weight=weight_descriptor(self.weight),
            xa=loaders.descriptor(self.xa, block_m, block_k),
            lora_b=weight_descriptor(self.lora_b),
            out=loaders.ragged_descriptor(self.out, block_m, block_n // 2),
            preact=loaders.ragged_descriptor(self.preact, block_m, block_n // 2),
            preact_up=loaders.ragged_descriptor(self.preact_up, block_m, block_n // 2),
        )


def _tile_ranges(
    M: int, E: int, K: int, N: int, config: TileConfig, num_programs: int
) -> list[tuple[int, int]]:
    """The tiles of each launch, in whole waves, for the most tiles that any routing can give."""
    max_tiles = (M // config.block_m + min(M, E)) * triton.cdiv(N, config.block_n)
    waves = triton.cdiv(max_tiles, num_programs)
    length = triton.cdiv(waves, triton.cdiv(waves * K, _K_PER_LAUNCH)) * num_programs
    return [(begin, begin + length) for begin in range(0, max_tiles, length)]


@triton.jit(do_not_specialize=["M", "E", "tile_begin", "tile_end"])
def _fused_gemm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    xa: tl.tensor,
    lora_b: tl.tensor,
    bias_ptr: tl.tensor,
    offs_ptr: tl.tensor,
    probs_ptr: tl.tensor,
    out: tl.tensor,
    preact: tl.tensor,
    preact_up: tl.tensor,
    M: tl.int32,
    E: tl.int32,
    K: tl.int32,
    N: tl.int32,
    R: tl.int32,
    tile_begin: tl.int32,
    tile_end: tl.int32,
    K_LAST: tl.constexpr,
    TMA: tl.constexpr,
    ACT: tl.constexpr,
    PAIRING: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    counts, ends = count_tiles(offs_ptr, E, M, N, BLOCK_E, BLOCK_M, BLOCK_N)
    padded_k = tl.cdiv(K, BLOCK_K) * BLOCK_K
    total_k = padded_k + R
    tl.assume(total_k > 0)
    tile_end = tl.minimum(tile_end, tl.sum(counts, 0))
    for tile in tl.range(tile_begin + tl.program_id(0), tile_end, tl.num_programs(0), flatten=TMA):
        group, local_tile = find_group(tile, counts, ends)
        start, size = group_rows(offs_ptr, group, E, M)
        off_m, off_n = swizzle(local_tile, size, N, BLOCK_M, BLOCK_N)
        offs_n, mask_n = _tile_columns(off_n, N, PAIRING, BLOCK_N)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        if TMA:
            # LoRA is the same loop's last step, so it needs no buffers of its own.
            for step_k in range(0, total_k, BLOCK_K):
                a_desc, b_desc, off_k = x, weight, step_k
                if xa is not None:  # noqa: SIM102 (the first test is made by the compiler)
                    if step_k >= padded_k:
                        a_desc, b_desc, off_k = xa, lora_b, step_k - padded_k
                b = _load_weight_tma(b_desc, group, off_k, off_n, K_LAST, PAIRING, BLOCK_N, BLOCK_K)
                acc = tl.dot(a_desc.load([start + off_m, off_k]), b, acc)
        else:
            offs_m = arange64(start + off_m, BLOCK_M)[:, None]
            coords = (group, offs_m, offs_m < start + size, offs_n, mask_n)
            if xa is not None:
                acc = _mainloop(acc, xa, lora_b, *coords, R, N, K_LAST, 16)
            acc = _mainloop(acc, x, weight, *coords, K, N, K_LAST, BLOCK_K)
        if bias_ptr is not None:
            acc += tl.load(bias_ptr + group.to(tl.int64) * N + offs_n, mask_n, 0)[None, :]

        rows, half_n = (start, size, off_m), tl.multiple_of(N // 2, 16)
        left, right = split_halves(acc)
        if PAIRING == "halves":
            store_tile(preact, left, rows, off_n // 2, half_n, N, TMA)
            store_tile(preact_up, right, rows, off_n // 2, half_n, N, TMA)
        else:
            store_tile(preact, left, rows, off_n, N, N, TMA)
            store_tile(preact, right, rows, off_n + BLOCK_N // 2, N, N, TMA)
        if ACT is not None:
            local_m = off_m + tl.arange(0, BLOCK_M)
            probs = tl.load(probs_ptr + start + local_m, local_m < size, 0).to(tl.float32)[:, None]
        if PAIRING == "none":
            if ACT is not None:
                left = activate(left, ACT, ALPHA)[0] * probs
                right = activate(right, ACT, ALPHA)[0] * probs
            store_tile(out, left, rows, off_n, N, N, TMA)
            store_tile(out, right, rows, off_n + BLOCK_N // 2, N, N, TMA)
        else:
            gate, up = left, right
            if PAIRING == "interleaved":
                gate, up = tl.split(acc.reshape(BLOCK_M, BLOCK_N // 2, 2))
            act = glu(gate, up, ACT, LIMIT, ALPHA, OFFSET)[0] * probs
            store_tile(out, act, rows, off_n // 2, half_n, half_n, TMA)


@triton.jit
def _tile_columns(
    off_n: tl.tensor, N: tl.tensor, PAIRING: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's columns and their mask. With halves, it takes the same columns of gate and up."""
    if PAIRING == "halves":
        local_n = tl.arange(0, BLOCK_N)
        in_half = tl.multiple_of(off_n // 2, BLOCK_N // 2) + local_n % (BLOCK_N // 2)
        half_n = tl.multiple_of(N // 2, 16)
        offs_n = (in_half + local_n // (BLOCK_N // 2) * half_n).to(tl.int64)
        mask_n = in_half < half_n
    else:
        offs_n = arange64(off_n, BLOCK_N)
        mask_n = offs_n < N
    return offs_n, mask_n


@triton.jit
def _mainloop(
    acc: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    group: tl.tensor,
    offs_m: tl.tensor,
    mask_m: tl.tensor,
    offs_n: tl.tensor,
    mask_n: tl.tensor,
    K: tl.tensor,
    N: tl.tensor,
    K_LAST: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    for off_k in range(0, K, BLOCK_K):
        offs_k = arange64(off_k, BLOCK_K)
        a = tl.load(x_ptr + offs_m * K + offs_k[None, :], mask_m & (offs_k[None, :] < K), 0)
        b = load_weight(weight_ptr, group, offs_k, offs_n, mask_n, K, N, K_LAST)
        acc = tl.dot(a, b, acc)
    return acc


@triton.jit
def _load_weight_tma(
    desc: tl.tensor_descriptor,
    group: tl.tensor,
    off_k: tl.tensor,
    off_n: tl.tensor,
    K_LAST: tl.constexpr,
    PAIRING: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    if K_LAST and PAIRING == "halves":
        b = desc.load([group, 0, off_n // 2, off_k]).reshape(BLOCK_N, BLOCK_K).T
    elif K_LAST:
        b = desc.load([group, off_n, off_k]).reshape(BLOCK_N, BLOCK_K).T
    elif PAIRING == "halves":
        b = desc.load([group, off_k, 0, off_n // 2]).reshape(BLOCK_K, BLOCK_N)
    else:
        b = desc.load([group, off_k, off_n]).reshape(BLOCK_K, BLOCK_N)
    return b
