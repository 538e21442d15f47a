"""The weight-only quantized GEMM: 16-bit rows by a weight that is decoded in registers.

It computes each tile's transpose, since only a matrix instruction's left operand can stay in
registers. That also makes a group of few rows cheap. A new format adds a branch to `_decode`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from compat._backends.kernels import configs, loaders
from compat._backends.kernels.epilogues import add_lora
from compat._backends.kernels.launch import Repeat, launch
from compat._backends.kernels.loaders import arange64, store_tile, zero_unused_rows
from compat._backends.kernels.scheduler import block_e, count_tiles, find_group, group_rows, swizzle
from compat._backends.problem import gpu_of
from compat._quant.formats import FORMATS, Format
from compat._registry.kernel_support import converts_ocp_fp8, triton_overwrites_running_operands

# An E2M1's bits, moved to an FP32's places, give its value over 2^126. Its block's scale has room
# to make up 2^118 of that, and the epilogue does the rest. Both 16-bit types hold it exactly.
_E2M1_BITS = tl.constexpr(0x81C00000 - 2**32)
_NVFP4_IN_SCALES = tl.constexpr(2.0**118)
_NVFP4_IN_EPILOGUE = tl.constexpr(2.0**8 / FORMATS["nvfp4"].scaled_max)
_E4M3_BITS = tl.constexpr(0x87F00000 - 2**32)


class DequantGemm(NamedTuple):
    """`out = x @ weight + xa @ lora_b + bias` by group, with zeros past the last offset.

    A line is a row of the weight as it is stored. With `k_blocked` there are N, and the scales'
    blocks run along K, as in fprop. Without, there are K, and the blocks run along N, as in dgrad.
    """

    x: Tensor  # [M,K]
    qdata: Tensor  # [E,lines,line_bytes]
    scales: Tensor  # [E,blocks,lines]
    amax: Tensor | None  # [E]
    xa: Tensor | None  # [M,R]
    lora_b: Tensor | None  # [E,R,N], or [E,N,R] with `rank_last`
    bias: Tensor | None  # [E,N]
    offs: Tensor  # [E]
    out: Tensor  # [M,N]

    def launch(self, format: Format, k_blocked: bool, rank_last: bool, tma: bool) -> Repeat:
        (M, K), N, (E, _, line_bytes) = self.x.shape, self.out.shape[1], self.qdata.shape
        R, blocks = 0 if self.xa is None else self.xa.shape[1], self.scales.shape[1]
        config = configs.for_dequant(M, E, tma)
        operands = self._replace(qdata=self.qdata.view(torch.uint8))
        if tma:
            block_m, block_n, block_k = config.block_m, config.block_n, config.block_k
            lines, length = (block_n, block_k) if k_blocked else (block_k, block_n)
            block_bytes = length // format.elements_per_byte
            operands = self._replace(
                x=loaders.descriptor(self.x, block_m, block_k),
                qdata=loaders.descriptor(operands.qdata, 1, lines, block_bytes),
                out=loaders.ragged_descriptor(self.out, block_m, block_n),
            )
        sizes = (M, E, K, N, R, line_bytes, blocks)
        of_format = (format.element, format.scale, format.elements_per_byte, format.block_size)
        has_cvt, must_wait = converts_ocp_fp8(gpu_of(self.x)), triton_overwrites_running_operands()
        constants = (*sizes, *of_format, has_cvt, k_blocked, rank_last, tma, must_wait, block_e(E))
        # The kernel takes `out` a second time, always as a pointer.
        device = self.x.device
        repeat = launch(_dequant_gemm_kernel, config, device, (*operands, self.out), *constants)

        def repeat_interpreted(*tensors: Tensor) -> None:
            """The interpreter reads each operand's dtype again, and a GPU only its address."""
            op = DequantGemm(*tensors)
            repeat(*op._replace(qdata=op.qdata.view(torch.uint8)), op.out)

        return repeat_interpreted if self.qdata.is_cpu else lambda *op: repeat(*op, op[-1])


@triton.jit(do_not_specialize=["M", "E"])
def _dequant_gemm_kernel(
    x: tl.tensor,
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
    K: tl.int32,
    N: tl.int32,
    R: tl.int32,
    line_bytes: tl.int32,
    blocks: tl.int32,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    PER_BYTE: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    HAS_FP8_CVT: tl.constexpr,
    K_BLOCKED: tl.constexpr,
    RANK_LAST: tl.constexpr,
    TMA: tl.constexpr,
    MUST_WAIT: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # Each K step decodes LENGTH elements from each of LINES lines.
    LINES: tl.constexpr = BLOCK_N if K_BLOCKED else BLOCK_K
    LENGTH: tl.constexpr = BLOCK_K if K_BLOCKED else BLOCK_N
    BYTES: tl.constexpr = LENGTH // PER_BYTE
    lines = N if K_BLOCKED else K
    counts, ends = count_tiles(offs_ptr, E, M, N, BLOCK_E, BLOCK_M, BLOCK_N)
    tl.assume(K > 0)
    for tile in range(tl.program_id(0), tl.sum(counts, 0), tl.num_programs(0)):
        group, local_tile = find_group(tile, counts, ends)
        start, size = group_rows(offs_ptr, group, E, M)
        off_m, off_n = swizzle(local_tile, size, N, BLOCK_M, BLOCK_N)
        offs_m = arange64(start + off_m, BLOCK_M)
        mask_m = offs_m < start + size
        group_scales_ptr = scales_ptr + group.to(tl.int64) * blocks * lines
        acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
        for off_k in range(0, K, BLOCK_K):
            off_line = tl.multiple_of(off_n if K_BLOCKED else off_k, LINES)
            chunk = (off_k if K_BLOCKED else off_n) // LENGTH
            offs_line = off_line + tl.arange(0, LINES)[:, None]
            if TMA:
                a = x.load([start + off_m, off_k])
                q = qdata.load([group, off_line, chunk * BYTES]).reshape(LINES, BYTES)
            else:
                offs_k = off_k + tl.arange(0, BLOCK_K)[None, :]
                a = tl.load(x + offs_m[:, None] * K + offs_k, mask_m[:, None] & (offs_k < K), 0)
                offs_q = chunk * BYTES + tl.arange(0, BYTES)[None, :]
                at = (group.to(tl.int64) * lines + offs_line) * line_bytes + offs_q
                q = tl.load(qdata + at, (offs_line < lines) & (offs_q < line_bytes), 0.0)
            if SCALE_BLOCK is None:
                scales = tl.load(group_scales_ptr + offs_line, offs_line < lines, 0)
            else:
                off_s = chunk * (LENGTH // SCALE_BLOCK)
                offs_s = off_s + tl.arange(0, LENGTH // SCALE_BLOCK)[None, :]
                mask = (offs_line < lines) & (offs_s < blocks)
                scales = tl.load(group_scales_ptr + (offs_s * lines + offs_line), mask, 0)
            w = _decode(q, scales, a.dtype, ELEMENT, SCALE, HAS_FP8_CVT)
            acc = tl.dot(w if K_BLOCKED else w.T, a.T, acc)
            if MUST_WAIT:  # an empty use of `acc`, which makes the MMA finish before the next step
                acc = tl.inline_asm_elementwise("", "=f,0", [acc], tl.float32, True, 1)

        if amax_ptr is not None:
            acc *= tl.load(amax_ptr + group) * _NVFP4_IN_EPILOGUE
        offs_n = arange64(off_n, BLOCK_N)
        coords = (group, offs_m, mask_m, offs_n)
        acc = add_lora(acc, xa_ptr, lora_b_ptr, *coords, R, N, RANK_LAST, True)
        if bias_ptr is not None:
            acc += tl.load(bias_ptr + group.to(tl.int64) * N + offs_n, offs_n < N, 0)[:, None]
        store_tile(out, acc.T, (start, size, off_m), off_n, N, N, TMA)
    zero_unused_rows(out_ptr, offs_ptr, E, M, N)


@triton.jit
def _decode(
    qdata: tl.tensor,
    scales: tl.tensor,
    dtype: tl.constexpr,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    HAS_FP8_CVT: tl.constexpr,
) -> tl.tensor:
    """The values of `[lines,bytes]` of qdata with `[lines,blocks]` of scales."""
    if ELEMENT == "e2m1":
        tl.static_assert(SCALE == "e4m3")
        values = _decode_nvfp4(qdata, scales, dtype, HAS_FP8_CVT)
    else:
        values = _decode_fp8(qdata, scales, dtype, ELEMENT, SCALE, HAS_FP8_CVT)
    return values


@triton.jit
def _decode_fp8(
    qdata: tl.tensor,
    scales: tl.tensor,
    dtype: tl.constexpr,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    HAS_FP8_CVT: tl.constexpr,
) -> tl.tensor:
    lines: tl.constexpr = qdata.shape[0]
    blocks: tl.constexpr = scales.shape[1]
    if SCALE == "e8m0":  # NaN becomes infinity, and is NaN again once it meets its zeros
        scales = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    factors = tl.broadcast_to(scales[:, :, None], (lines, blocks, qdata.shape[1] // blocks))
    if ELEMENT == "e4m3fnuz":
        elements = qdata.to(tl.float8e4b8, bitcast=True).to(tl.float32)
    else:
        elements = _from_e4m3(qdata, HAS_FP8_CVT)
    return (elements * factors.reshape(qdata.shape)).to(dtype)


@triton.jit
def _decode_nvfp4(
    qdata: tl.tensor, scales: tl.tensor, dtype: tl.constexpr, HAS_FP8_CVT: tl.constexpr
) -> tl.tensor:
    lines: tl.constexpr = qdata.shape[0]
    blocks: tl.constexpr = scales.shape[1]
    factors = _from_e4m3(scales, HAS_FP8_CVT)
    if not HAS_FP8_CVT:
        factors = tl.where(scales == 0x7F, float("nan"), factors)
    factors = (factors * _NVFP4_IN_SCALES)[:, :, None]
    pairs = qdata.reshape(lines, blocks, 8).to(tl.int32)
    low = (((pairs << 28) >> 6) & _E2M1_BITS).to(tl.float32, bitcast=True) * factors
    high = (((pairs << 24) >> 6) & _E2M1_BITS).to(tl.float32, bitcast=True) * factors
    return tl.join(low.to(dtype), high.to(dtype)).reshape(lines, blocks * 16)


@triton.jit
def _from_e4m3(qdata: tl.tensor, HAS_FP8_CVT: tl.constexpr) -> tl.tensor:
    if HAS_FP8_CVT:
        values = qdata.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        bits = (qdata.to(tl.int8, bitcast=True).to(tl.int32) << 20) & _E4M3_BITS
        values = bits.to(tl.float32, bitcast=True) * 2.0**120
    return values
