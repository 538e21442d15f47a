"""The GEMM of quantized rows by a quantized weight, on matrix units that take the format."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from compat._backends.kernels import configs, loaders
from compat._backends.kernels.epilogues import add_bias, add_lora
from compat._backends.kernels.launch import Repeat, launch
from compat._backends.kernels.loaders import arange64, split_halves, store_tile, zero_unused_rows
from compat._backends.kernels.scheduler import block_e, count_tiles, find_group, group_rows, swizzle
from compat._quant.formats import FORMATS, Format

_NVFP4_MAX = tl.constexpr(FORMATS["nvfp4"].scaled_max)


class ScaledGemm(NamedTuple):
    """`out = x @ weight + xa @ lora_b + bias` by group, with zeros past the last offset."""

    x: Tensor  # [M,row_bytes]; this and its scales are from `QuantizeRows`
    x_block_scales: Tensor | None  # [M,blocks]
    x_row_scales: Tensor | None  # [M]
    qdata: Tensor  # [E,N,row_bytes]
    scales: Tensor  # [E,blocks,N]
    amax: Tensor | None  # [E]
    xa: Tensor | None  # [M,R]
    lora_b: Tensor | None  # [E,R,N], or [E,N,R] with `rank_last`
    bias: Tensor | None  # [E,N]
    offs: Tensor  # [E]
    out: Tensor  # [M,N]

    def launch(self, format: Format, rank_last: bool, tma: bool) -> Repeat:
        (M, N), (E, _, row_bytes) = self.out.shape, self.qdata.shape
        R, blocks = 0 if self.xa is None else self.xa.shape[1], self.scales.shape[1]
        config, operands = configs.for_scaled(M, E, tma), self
        if tma:  # Hopper, so FP8
            operands = self._replace(
                x=loaders.descriptor(self.x, config.block_m, config.block_k),
                qdata=loaders.descriptor(self.qdata, 1, config.block_n, config.block_k),
                out=loaders.ragged_descriptor(self.out, config.block_m, config.block_n // 2),
            )
        of_format = (format.scale, format.elements_per_byte, format.block_size)
        constants = (M, E, row_bytes, N, R, blocks, *of_format, rank_last, tma, block_e(E))
        # The kernel takes `out` a second time, always as a pointer.
        device = self.x.device
        repeat = launch(_scaled_gemm_kernel, config, device, (*operands, self.out), *constants)
        return lambda *op: repeat(*op, op[-1])


@triton.jit(do_not_specialize=["M", "E"])
def _scaled_gemm_kernel(
    x: tl.tensor,
    x_block_scales_ptr: tl.tensor,
    x_row_scales_ptr: tl.tensor,
    qdata: tl.tensor,
    scales_ptr: tl.tensor,
    amax_ptr: tl.tensor,
    xa_ptr: tl.tensor,
    lora_b_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    offs_ptr: tl.tensor,
    out: tl.tensor,
    out_ptr: tl.tensor,
    M: tl.int32,
    E: tl.int32,
    row_bytes: tl.int32,
    N: tl.int32,
    R: tl.int32,
    blocks: tl.int32,
    SCALE: tl.constexpr,
    PER_BYTE: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    RANK_LAST: tl.constexpr,
    TMA: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    BYTES: tl.constexpr = BLOCK_K // PER_BYTE
    FLATTEN: tl.constexpr = TMA and xa_ptr is None  # Triton flattens only with one loop inside
    counts, ends = count_tiles(offs_ptr, E, M, N, BLOCK_E, BLOCK_M, BLOCK_N)
    tl.assume(row_bytes > 0)
    for tile in tl.range(tl.program_id(0), tl.sum(counts, 0), tl.num_programs(0), flatten=FLATTEN):
        group, local_tile = find_group(tile, counts, ends)
        start, size = group_rows(offs_ptr, group, E, M)
        off_m, off_n = swizzle(local_tile, size, N, BLOCK_M, BLOCK_N)
        offs_m, offs_n = arange64(start + off_m, BLOCK_M), arange64(off_n, BLOCK_N)
        mask_m, mask_n = offs_m < start + size, offs_n < N
        group_scales_ptr = scales_ptr + group.to(tl.int64) * blocks * N
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for off_k in range(0, row_bytes, BYTES):
            if TMA:
                a = x.load([start + off_m, off_k])
                b = qdata.load([group, off_n, off_k]).reshape(BLOCK_N, BYTES).T
            else:
                offs_k = off_k + tl.arange(0, BYTES)
                mask_k = offs_k < row_bytes
                at = offs_m[:, None] * row_bytes + offs_k[None, :]
                a = tl.load(x + at, mask_m[:, None] & mask_k[None, :], 0.0)
                at = (group.to(tl.int64) * N + offs_n[None, :]) * row_bytes + offs_k[:, None]
                b = tl.load(qdata + at, mask_n[None, :] & mask_k[:, None], 0.0)
            if SCALE == "float32":
                acc = tl.dot(a, b, acc)
            else:
                off_s = off_k // BYTES * (BLOCK_K // SCALE_BLOCK)
                offs_s = off_s + tl.arange(0, BLOCK_K // SCALE_BLOCK)[None, :]
                at = offs_m[:, None] * blocks + offs_s
                a_scale = tl.load(x_block_scales_ptr + at, mask_m[:, None] & (offs_s < blocks), 0)
                at = offs_s * N + offs_n[:, None]
                b_scale = tl.load(group_scales_ptr + at, mask_n[:, None] & (offs_s < blocks), 0)
                acc = _dot_scaled(a, a_scale, b, b_scale, acc, SCALE)

        if SCALE == "float32":
            acc *= tl.load(x_row_scales_ptr + offs_m, mask_m, 0)[:, None]
            acc *= tl.load(group_scales_ptr + offs_n, mask_n, 0)[None, :]
        elif amax_ptr is not None:
            row_scales = tl.load(x_row_scales_ptr + offs_m, mask_m, 0)
            acc *= (row_scales * (tl.load(amax_ptr + group) * (1 / _NVFP4_MAX)))[:, None]
        coords = (group, offs_m, mask_m, offs_n)
        acc = add_lora(acc, xa_ptr, lora_b_ptr, *coords, R, N, RANK_LAST, False)
        acc = add_bias(acc, bias_ptr, group, off_n, N)
        if TMA:
            left, right = split_halves(acc.to(out.dtype))
            store_tile(out, left, (start, size, off_m), off_n, N, N, TMA)
            store_tile(out, right, (start, size, off_m), off_n + BLOCK_N // 2, N, N, TMA)
        else:
            store_tile(out, acc, (start, size, off_m), off_n, N, N, TMA)
    zero_unused_rows(out_ptr, offs_ptr, E, M, N)


@triton.jit
def _dot_scaled(
    a: tl.tensor,
    a_scale: tl.tensor,
    b: tl.tensor,
    b_scale: tl.tensor,
    acc: tl.tensor,
    SCALE: tl.constexpr,
) -> tl.tensor:
    if SCALE == "e8m0":
        acc = tl.dot_scaled(a, a_scale, "e4m3", b, b_scale, "e4m3", acc)
    else:
        a_scale = a_scale.to(tl.float8e4nv, bitcast=True)
        b_scale = b_scale.to(tl.float8e4nv, bitcast=True)
        acc = tl.dot_scaled(a, a_scale, "e2m1", b, b_scale, "e2m1", acc)
    return acc
